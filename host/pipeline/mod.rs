//! The way of a message: pull, call, decide, store, settle.

mod driver;
mod errands;
mod health;
mod intake;
mod lease;
mod metrics;
mod monitor;
mod report;
mod workers;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use health::Health;
pub use metrics::{Labels, Meters, Metrics};
pub use report::Observer;

use crate::broker::Broker;
use crate::broker::provision::{Pass, Provisioner};
use crate::config::{self, Config};
use crate::execute::Plan;
use crate::model::Blocker;
use crate::sandbox::{Grants, GuestRuntime};
use crate::telemetry::Tracer;

/// What all the pipelines of a host share.
pub struct Services {
    pub config: Arc<Config>,
    pub broker: Broker,
    pub provisioner: Provisioner,
    pub guests: Arc<GuestRuntime>,
    pub grants: Grants,
    pub observer: Option<Observer>,
    pub tracer: Option<Tracer>,
    /// Once cancelled, pipelines finish what they hold.
    pub drain: CancellationToken,
}

pub struct Pipeline {
    pub name: String,
    pub settings: config::Pipeline,
    pub health: Health,
    /// Absent where nothing would read them.
    meters: Option<Meters>,
}

impl Pipeline {
    pub fn new(name: &str, settings: config::Pipeline, meters: Option<Meters>) -> Self {
        Self { name: name.into(), settings, health: Health::new(name), meters }
    }

    pub fn consumer(&self) -> &str {
        self.settings.consumer(&self.name)
    }

    /// Runs until it has drained. `first_pass` is [`Pass::Start`] while the file's changes are
    /// still to be applied.
    pub async fn run(
        self: Arc<Self>,
        plan: Arc<Plan>,
        services: Arc<Services>,
        first_pass: Pass,
    ) -> Result<(), Blocker> {
        self.health.loaded(&plan.handler.digest);
        driver::Driver::new(self, plan, services, first_pass).await?.run().await;
        Ok(())
    }
}

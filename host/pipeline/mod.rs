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

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use health::Health;
pub use metrics::{Labels, Meters, Metrics};
pub use report::Observer;

use crate::broker::Broker;
use crate::broker::provision::{Pass, Provisioner};
use crate::config::{self, Config};
use crate::execute::Plan;
use crate::model::{Blocker, HostStatus, Secret};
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
    pub health: Arc<Health>,
    /// Absent where nothing would read them.
    meters: Option<Arc<Meters>>,
}

impl Pipeline {
    pub fn new(name: &str, settings: config::Pipeline, meters: Option<Meters>) -> Self {
        let (health, meters) = (Arc::new(Health::new(name)), meters.map(Arc::new));
        Self { name: name.into(), settings, health, meters }
    }

    /// The same pipeline, with its counts, after a reload.
    pub fn with_settings(&self, settings: config::Pipeline) -> Self {
        let (health, meters) = (self.health.clone(), self.meters.clone());
        Self { name: self.name.clone(), settings, health, meters }
    }

    pub fn consumer(&self) -> &str {
        self.settings.consumer(&self.name)
    }

    pub fn status(&self, host: &str) -> HostStatus {
        HostStatus {
            usage: self.meters.as_ref().map(|meters| meters.usage()),
            ..self.health.status(host)
        }
    }

    fn loaded(&self, plan: &Plan) {
        self.health.loaded(&plan.handler.digest);
        self.meters.iter().for_each(|meters| meters.forget_usage());
    }
}

/// What a pipeline runs. A reload replaces it.
#[derive(Clone)]
pub struct Assignment {
    pub pipeline: Arc<Pipeline>,
    pub plan: Arc<Plan>,
    pub services: Arc<Services>,
}

/// Runs a pipeline until it has drained, for a shutdown or because the sender has gone. Each
/// assignment must read like the one before. `first_pass` is [`Pass::Start`] while the file's
/// changes are still to be applied.
pub async fn run(
    assignments: watch::Receiver<Assignment>,
    first_pass: Pass,
) -> Result<(), Blocker> {
    driver::Driver::new(assignments, first_pass).await?.run().await;
    Ok(())
}

/// What a host runs now.
#[derive(Clone)]
pub struct Roster {
    pub config: Arc<Config>,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub console_token: Option<Secret>,
    /// Absent until the host has its broker.
    pub services: Option<Arc<Services>>,
}

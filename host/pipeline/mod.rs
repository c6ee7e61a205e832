//! Runs a pipeline's flow against the real world: the broker, the workers and the clock.

mod announcements;
mod copies;
mod driver;
mod health;
mod lookups;
mod metrics;
mod monitor;
mod partitions;
mod report;
mod request_meters;
mod skips;
mod usage;
mod vigil;
mod workers;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use driver::run;
pub use health::Health;
pub use metrics::{Labels, Meters, Metrics};
pub use report::Observer;

use crate::broker::provision::Provisioner;
use crate::broker::{Broker, VersionStore};
use crate::config::{self, Config, ConfigError, Mode};
use crate::execute::Plan;
use crate::flow::{self, Budget};
use crate::ingress::Webhooks;
use crate::model::{Amount, CronReports, HostStatus, Secret};
use crate::sandbox::{Compiler, Grants, GuestRuntime};
use crate::stored::versions;
use crate::telemetry::Tracer;

/// What all the pipelines of a host share.
pub struct Services {
    pub config: Arc<Config>,
    pub broker: Broker,
    pub provisioner: Provisioner,
    pub compiler: Arc<Compiler>,
    pub guests: Arc<GuestRuntime>,
    pub grants: Grants,
    pub observer: Option<Observer>,
    pub tracer: Tracer,
    pub crons: CronReports,
    /// Once cancelled, pipelines finish what they hold.
    pub drain: CancellationToken,
}

impl Services {
    pub fn versions(&self, pipeline: &str) -> VersionStore {
        VersionStore::new(&self.broker, &self.config.namespace, pipeline)
    }
}

/// One pipeline of one reading of the config.
#[derive(Clone)]
pub struct Pipeline {
    pub name: String,
    pub settings: config::Pipeline,
    /// Its handler, as that reading found it.
    pub plan: Result<Arc<Plan>, ConfigError>,
    /// While a deploy tries a second version beside `plan`.
    pub canary: Option<Canary>,
    pub health: Arc<Health>,
    /// Absent where nothing would read them.
    pub meters: Option<Arc<Meters>>,
}

/// A version on trial, as this host has loaded it.
#[derive(Clone)]
pub struct Canary {
    pub plan: Arc<Plan>,
    pub terms: versions::Canary,
}

impl Pipeline {
    pub fn consumer(&self) -> &str {
        self.settings.consumer(&self.name)
    }

    /// Why its handler cannot be loaded. One that takes deploys can be mended by the next.
    pub fn mistake(&self) -> Option<ConfigError> {
        self.plan.as_ref().err().filter(|_| !self.settings.deploy).cloned()
    }

    pub fn status(&self, host: &str) -> HostStatus {
        HostStatus {
            consumer: self.settings.shared_consumer(&self.name),
            is_core: self.settings.mode == Mode::Core,
            usage: self.meters.as_ref().map(|meters| meters.gauge.lock().usage),
            ..self.health.status(host)
        }
    }

    fn loaded(&self, plan: &Plan) {
        let seal = self.settings.seal(&self.name, &plan.handler.settings.config);
        self.health.loaded(&plan.handler.digest, seal);
        self.health.watch(plan.handler.waits.clone(), &plan.pools);
        if let Some(meters) = &self.meters {
            meters.gauge.lock().follow(&plan.handler.digest, self.settings.limits);
        }
    }
}

/// All that a pipeline runs with, once its handler has loaded. A reload replaces it.
#[derive(Clone)]
pub struct PipelineSpec {
    pub pipeline: Arc<Pipeline>,
    pub plan: Arc<Plan>,
    pub services: Arc<Services>,
}

impl PipelineSpec {
    fn flow_settings(&self) -> flow::Settings {
        let (config, handler) = (&self.services.config, &self.plan.handler);
        let declared = config.streams.values().flat_map(|stream| &stream.subjects);
        let share = self.services.guests.budget.for_messages() / config.pipelines.len().max(1);
        flow::Settings {
            name: self.pipeline.name.clone(),
            role: flow::Role::Whole,
            namespace: config.namespace.clone(),
            pipeline: self.pipeline.settings.clone(),
            handler_digest: handler.digest.clone(),
            canary: self.pipeline.canary.as_ref().map(|Canary { terms, .. }| flow::Canary {
                id: terms.version.id,
                percent: terms.percent,
            }),
            mask: handler.settings.config.mask.clone(),
            declared_subjects: declared.map(ToString::to_string).collect(),
            drain_timeout: config.drain_timeout.0,
            parts_grace: crate::dead_letter::parts_grace(config.dlq.max_age.map(|age| age.0)),
            budget: Amount { bytes: share.min(Budget::USUAL.bytes), ..Budget::USUAL },
        }
    }
}

/// One reading of the config, with its handlers compiled and its secrets read.
#[derive(Clone)]
pub struct Roster {
    pub config: Arc<Config>,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub console_token: Option<Secret>,
    pub webhooks: Arc<Webhooks>,
    /// Absent until the host has its broker.
    pub services: Option<Arc<Services>>,
}

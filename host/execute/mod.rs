//! Messages in, outcomes out, with no broker.

mod outputs;

use std::sync::Arc;

use crate::config::{Config, ConfigError, GuestConfig, Mistake};
use crate::model::{Message, Namespace, Outcome, SizeLimits};
use crate::sandbox::{Compiler, Ending, Grants, GuestRuntime, Handler, Sandbox, Settings};
use outputs::OutputRules;

/// A pipeline's immutable settings and compiled handler.
pub struct Plan {
    pub handler: Arc<Handler>,
    outputs: OutputRules,
}

impl Plan {
    /// `secrets` is the pipeline's `config` table, from [`Config::guest_config`].
    pub async fn load(
        config: &Config,
        name: &str,
        secrets: GuestConfig,
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, ConfigError> {
        let pipeline = config.pipeline(name)?;
        let settings = Settings {
            pipeline: name.into(),
            limits: pipeline.limits,
            concurrency: pipeline.concurrency,
            reuse: pipeline.reuses_instances(),
            config: secrets,
            allow: pipeline.allow.clone(),
        };
        match Handler::load(&config.locate(&pipeline.handler), settings, compiler, guests).await {
            Ok(handler) => {
                Ok(Self::new(Arc::new(handler), &config.namespace, config.inbox_prefix().ok()))
            }
            Err(error) => Err(config.explain(Mistake::new(
                &["pipelines", name, "handler"],
                &error,
                error.help,
            ))),
        }
    }

    fn new(handler: Arc<Handler>, namespace: &Namespace, inbox_prefix: Option<String>) -> Self {
        Self { outputs: OutputRules::new(handler.clone(), namespace, inbox_prefix), handler }
    }
}

/// Runs one call at a time; a pipeline has up to `concurrency` of them.
pub struct Runner {
    plan: Arc<Plan>,
    sandbox: Sandbox,
}

impl Runner {
    pub fn new(plan: Arc<Plan>, grants: Grants) -> Self {
        Self { sandbox: Sandbox::new(plan.handler.clone(), grants), plan }
    }

    /// Must run on the guest runtime.
    pub async fn run(&mut self, message: &Message, sizes: &SizeLimits) -> Outcome {
        match self.sandbox.call(message).await {
            Ending::Returned(outputs) => match self.plan.outputs.check(message, outputs, sizes) {
                Ok(writes) => Outcome::Outputs(writes),
                Err(failure) => Outcome::Failed(failure),
            },
            Ending::Failed(failure) => Outcome::Failed(failure),
            Ending::Unavailable(failure) => Outcome::Unavailable(failure),
            Ending::HostFault(fault) => Outcome::HostFault(fault),
        }
    }
}

//! Messages in, outcomes out, with no broker.

mod outputs;

use std::sync::Arc;

use crate::config::{Config, ConfigError, GuestConfig, Mistake};
use crate::model::{Message, Namespace, Outcome, SizeLimits};
use crate::sandbox::{Compiler, Ending, Grants, GuestRuntime, Handler, Sandbox, Settings};
use outputs::OutputRules;

const MOST_KEPT_BYTES: usize = 8 << 20;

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
            takes_batches: pipeline.batch.is_some(),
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

    /// Gives the messages' outcomes, in order. A batch that breaks as a whole is halved until the
    /// guilty message is alone. Must run on the guest runtime.
    ///
    /// There are fewer outcomes than messages if the halves' outputs grow too large to keep.
    pub async fn run(&mut self, messages: &[Arc<Message>], sizes: &SizeLimits) -> Vec<Outcome> {
        let (mut outcomes, mut bytes) = (Vec::with_capacity(messages.len()), 0);
        let (mut next, mut later) = (Some(messages), Vec::new());
        while let Some(part) = next.filter(|_| bytes < MOST_KEPT_BYTES) {
            let endings = match self.sandbox.call(part).await {
                Ok(endings) => endings,
                Err(Ending::Failed(_)) if part.len() > 1 => {
                    let (first, second) = part.split_at(part.len() / 2);
                    later.push(second);
                    next = Some(first);
                    continue;
                }
                Err(ending) => vec![ending; part.len()],
            };
            for (message, ending) in part.iter().zip(endings) {
                let outcome = self.outcome(message, ending, sizes);
                bytes += outcome.weight();
                outcomes.push(outcome);
            }
            next = later.pop();
        }
        outcomes
    }

    fn outcome(&self, message: &Message, ending: Ending, sizes: &SizeLimits) -> Outcome {
        match ending {
            Ending::Returned(outputs) => self
                .plan
                .outputs
                .check(message, outputs, sizes)
                .map_or_else(Outcome::Failed, Outcome::Outputs),
            Ending::Failed(failure) => Outcome::Failed(failure),
            Ending::Unavailable(failure) => Outcome::Unavailable(failure),
            Ending::HostFault(fault) => Outcome::HostFault(fault),
        }
    }
}

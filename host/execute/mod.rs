//! Messages in, outcomes out, with no broker.

mod transact;

use std::path::Path;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::config::{Config, ConfigError, GuestConfig, Key, Mistake};
use crate::model::{
    Blocker, BlockerKind, Cause, Cost, Fence, Header, Message, Outcome, Outcomes, Output,
    SizeLimits, output_id,
};
use crate::postgres::Pool;
use crate::sandbox::{
    Compiler, Grants, GuestRuntime, Handler, OutputRules, Sandbox, Settings, Transactions,
};
use crate::telemetry::{Span, Tracer};

const MAX_KEPT_BYTES: usize = 8 << 20;

/// A pipeline's immutable settings and compiled handler.
pub struct Plan {
    pub handler: Arc<Handler>,
    /// One for each database that it may use.
    pub pools: Vec<Arc<Pool>>,
    /// The key of `once`.
    once: Option<Key>,
}

/// Why a handler is loaded.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Production,
    /// One call at a time, with no broker; with a file, in place of the pipeline's own.
    Rehearsal(Option<&'a Path>),
}

impl Plan {
    fn new(handler: Handler, config: &Config, guests: &GuestRuntime) -> Self {
        let Settings { config: secrets, pipeline, .. } = &handler.settings;
        let pools =
            secrets.databases.iter().map(|access| Pool::shared(access, guests.io())).collect();
        let once = config.pipelines.get(&**pipeline).and_then(|it| Some(it.once.clone()?.key));
        Self { handler: Arc::new(handler), pools, once }
    }

    /// For one runner.
    pub fn transactions(&self) -> Option<Arc<Transactions>> {
        Transactions::new(self.pools.iter().map(|pool| pool.clone() as _).collect())
    }

    /// Whether a call would end the same way under both.
    pub fn behaves_like(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.handler.settings, &other.handler.settings);
        self.handler.digest == other.handler.digest
            && self.once == other.once
            && (&own.config, &own.allow, own.limits, own.max_value)
                == (&theirs.config, &theirs.allow, theirs.limits, theirs.max_value)
    }

    /// `secrets` is the pipeline's `config` table, from [`Config::guest_config`].
    pub async fn load(
        config: &Config,
        name: &str,
        secrets: GuestConfig,
        purpose: Purpose<'_>,
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, ConfigError> {
        let pipeline = config.pipeline(name)?;
        let settings = settings(config, name, secrets, purpose)?;
        let handler = if let Purpose::Rehearsal(Some(file)) = purpose {
            let loaded = Handler::load(file, settings, compiler, guests).await;
            loaded.map_err(|error| ConfigError::plain(&error.to_string(), error.help))
        } else {
            let file = config.handler_file(pipeline).ok_or_else(|| {
                let fix = "run `caddis deploy`, or give it a `handler`";
                ConfigError::plain(&format!("nothing is deployed to pipeline `{name}`; {fix}"), "")
            })?;
            let loaded = Handler::load(&file, settings, compiler, guests).await;
            let key = ["pipelines", name, "handler"];
            loaded.map_err(|error| config.explain(Mistake::new(&key, &error, error.help)))
        };
        Ok(Self::new(handler?, config, guests))
    }

    /// For a deployed version: its digest, and its bytes, which are not awaited if it is in memory.
    pub async fn load_deployed(
        config: &Config,
        name: &str,
        secrets: GuestConfig,
        purpose: Purpose<'_>,
        (digest, wasm): (&str, impl Future<Output = Result<Vec<u8>, Blocker>>),
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, Blocker> {
        let settings = settings(config, name, secrets, purpose)
            .map_err(|error| BlockerKind::Handler.because(error.summary()))?;
        let handler = Handler::load_deployed(digest, wasm, settings, compiler, guests).await?;
        Ok(Self::new(handler, config, guests))
    }
}

fn settings(
    config: &Config,
    name: &str,
    secrets: GuestConfig,
    purpose: Purpose<'_>,
) -> Result<Settings, ConfigError> {
    let pipeline = config.pipeline(name)?;
    Ok(Settings {
        pipeline: name.into(),
        limits: pipeline.limits,
        concurrency: pipeline.concurrency,
        host_concurrency: config.pipelines.values().map(|each| each.concurrency).sum(),
        host_pipelines: config.pipelines.len(),
        takes_batches: pipeline.batch.is_some(),
        is_rehearsal: matches!(purpose, Purpose::Rehearsal(_)),
        reuse: pipeline.reuses_instances(),
        config: secrets,
        allow: pipeline.allow.clone(),
        reserved: config.reserved_subjects(),
        barred: config.barred_requests(pipeline),
        ids: output_id::base(&config.namespace, name),
        order_key: pipeline.order_key().cloned(),
        max_value: pipeline.state.map(|state| state.max_value),
        has_timers: pipeline.timers.is_some(),
        largest_timer: pipeline.largest_timer(),
    })
}

/// Runs one call at a time; a pipeline has up to `concurrency` of them.
pub struct Runner {
    plan: Arc<Plan>,
    sandbox: Sandbox,
    tracer: Option<Tracer>,
    transactions: Option<Arc<Transactions>>,
    fence: Fence,
}

impl Runner {
    pub fn new(plan: Arc<Plan>, grants: Grants, tracer: Option<Tracer>) -> Self {
        let (transactions, fence) = (grants.sql.clone(), grants.fence.clone());
        Self {
            sandbox: Sandbox::new(plan.handler.clone(), grants),
            plan,
            tracer,
            transactions,
            fence,
        }
    }

    /// Waits for the turn that a call would otherwise begin by waiting for.
    pub async fn take_turn(&mut self) {
        self.sandbox.take_turn().await;
    }

    /// What calls have used since this was last asked.
    pub fn take_cost(&mut self) -> Cost {
        std::mem::take(&mut self.sandbox.cost)
    }

    /// Gives the messages' outcomes, in order. A batch that breaks as a whole is halved until the
    /// guilty message is alone. Must run on the guest runtime.
    ///
    /// There are fewer outcomes than messages if the halves' outputs grow too large to keep, or
    /// once a message has timed out.
    pub async fn run(&mut self, messages: &[Arc<Message>], sizes: &Arc<SizeLimits>) -> Outcomes {
        let (mut outcomes, mut bytes) = (Outcomes::with_capacity(messages.len()), 0);
        let (mut next, mut later) = (Some(messages), Vec::new());
        let pipeline = &self.plan.handler.settings.pipeline;
        let spans = self.tracer.as_ref().map_or(Vec::new(), |it| it.attempts(pipeline, messages));
        while let Some(part) = next.filter(|_| bytes < MAX_KEPT_BYTES) {
            let own_spans = spans.get(outcomes.len()..).unwrap_or_default();
            let ended = match self.transactions.clone() {
                Some(it) => Box::pin(self.transact(&it, part, own_spans, sizes)).await,
                None => {
                    let called =
                        self.sandbox.call(part, trace(own_spans.first(), part.len()), sizes);
                    let called = called.await;
                    self.check_all(part, called, |index| own_spans.get(index), sizes)
                }
            };
            let Some(ended) = ended else {
                let (first, second) = part.split_at(part.len() / 2);
                later.push(second);
                next = Some(first);
                continue;
            };
            for mut outcome in ended {
                if let Outcome::Failed(failure) | Outcome::Unavailable(failure) = &mut outcome {
                    failure.handler_digest = Some(self.plan.handler.digest.clone());
                }
                if let Some(span) = spans.get(outcomes.len()) {
                    span.end(&outcome);
                }
                bytes += outcome.weight();
                outcomes.push(outcome);
            }
            // If every half hangs, the rest would take many timeouts with nothing to show.
            let has_hung = matches!(outcomes.last(), Some(Outcome::Failed(failure)) if failure.cause == Cause::Timeout);
            next = later.pop().filter(|_| !has_hung);
        }
        outcomes
    }

    /// `None` for a batch that has broken as a whole.
    fn check_all<'a>(
        &self,
        messages: &[Arc<Message>],
        called: Result<SmallVec<[Outcome<Output>; 1]>, Outcome<Output>>,
        span: impl Fn(usize) -> Option<&'a Span>,
        sizes: &SizeLimits,
    ) -> Option<Outcomes> {
        let unchecked = match called {
            Ok(unchecked) => unchecked,
            Err(Outcome::Failed(_)) if messages.len() > 1 => return None,
            Err(outcome) => smallvec![outcome; messages.len()],
        };
        let mut outcomes = Outcomes::with_capacity(messages.len());
        for (message, outcome) in messages.iter().zip(unchecked) {
            let trace = trace(span(outcomes.len()), 1);
            let rules =
                OutputRules { settings: &self.plan.handler.settings, input: message, sizes };
            let mut outcome = outcome.and_then(|outputs| rules.check(outputs, trace));
            if let Outcome::Outputs(_, Some(changes)) = &mut outcome {
                rules.add_trace_to_timers(&mut changes.timers, trace);
            }
            outcomes.push(self.hold(outcome));
        }
        Some(outcomes)
    }

    /// Counts its outputs against the budget until they are stored.
    fn hold(&self, mut outcome: Outcome) -> Outcome {
        let Outcome::Outputs(writes, changes) = &mut outcome else { return outcome };
        let timers = changes.as_mut().map_or(&mut [][..], |it| &mut it.timers);
        self.plan.handler.outputs.hold(writes, timers).map_or_else(Outcome::HostFault, |()| outcome)
    }
}

/// The headers for what is done on behalf of so many messages.
fn trace(span: Option<&Span>, messages: usize) -> &[Header] {
    span.map(|span| span.headers(messages)).unwrap_or_default()
}

//! Brings the broker's streams and consumers in line with the config, where that can lose nothing.

mod account;
mod adopt;
mod advice;
mod cautions;
mod consumer;
mod cron;
mod difference;
mod dry_run;
mod fit_consumers;
mod fit_streams;
mod needs;
mod outputs;
mod parking;
mod permissions;
mod plan;
mod prepare_consumers;
mod prepare_stores;
mod preview;
mod queue;
mod reload;
mod shortages;
mod source;
mod store_history;
mod stores;
mod stream;
mod stream_change;
mod visit;
mod widen;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use futures_util::future::{OptionFuture, join_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::sync::Semaphore;

pub use account::unless_denied;
pub use adopt::adoption_notes;
pub use cautions::cautions;
pub use difference::differences;
pub use needs::{Needs, Permissions};
pub use outputs::{OutputStream, check_outputs};
pub use permissions::{Lack, USER_INFO};
pub use prepare_stores::Stores;
pub use shortages::Shortage;
pub use source::check_source;
pub use stores::{StoreKind, StoreSpec};
pub use visit::{Resource, Visit};
pub use widen::{is_exposed, skips_on_purge};

use super::kv::bucket_stream;
use super::{ApiError, Broker, ConsumerInfo, StreamInfo};
use crate::config::{Config, Filter, Mode, Pipeline, Retention};
use crate::model::{Blocker, BlockerKind, subject};
use plan::Planned;

/// Creations and edits at once. Each costs a server files, and a cluster an election.
const MAX_CHANGES: usize = 64;

/// Another host made it first, and differently; or it is gone again.
const RACES: [ErrorCode; 4] = [
    ErrorCode::STREAM_NAME_EXIST,
    ErrorCode::CONSUMER_ALREADY_EXISTS,
    ErrorCode::CONSUMER_DOES_NOT_EXIST,
    ErrorCode::STREAM_NOT_FOUND,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Creates what is missing, applies safe changes and refuses the others.
    Start,
    /// Only creates what is missing, so that hosts with different files do not undo each other.
    Repair,
    /// As a repair, and at an operator's word it also makes a store that existed and has gone.
    Remake(StoreKind),
}

/// What one stream or consumer needs.
#[derive(Clone, Debug)]
pub enum Step {
    Nothing,
    Create {
        resource: Resource,
        what: String,
        call: String,
        body: Value,
        caution: Option<String>,
    },
    Update {
        resource: Resource,
        what: String,
        call: String,
        body: Value,
        changes: Vec<String>,
    },
    /// It differs in ways that do no harm, and is not ours to edit.
    Leave {
        what: String,
        changes: Vec<String>,
    },
}

/// What a pipeline pulls from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// Absent in core mode.
    pub consumer: Option<ConsumerInfo>,
    /// The consumer's stream, as it was read before the consumer.
    pub stream: Option<StreamInfo>,
    pub replays: Option<ConsumerInfo>,
    /// For an adopted consumer's advisories.
    pub advisories: Option<ConsumerInfo>,
    pub stores: Stores,
}

pub struct Provisioner {
    broker: Broker,
    config: Arc<Config>,
    /// Streams that the file has been applied to, which happens once.
    started: Mutex<HashSet<String>>,
    /// What existed when this host last asked.
    seen: Mutex<HashSet<Resource>>,
    changing: Semaphore,
    interests: Mutex<HashMap<String, outputs::Interest>>,
    /// How far each pipeline had come, for making its consumer again.
    progress: Mutex<HashMap<String, Progress>>,
}

#[derive(Clone, Copy)]
struct Progress {
    stream_created: Timestamp,
    floor: u64,
}

impl Progress {
    /// Whether a stream is the one that was seen, and not another of the same name.
    fn is_of(&self, stream: &StreamInfo) -> bool {
        stream.created == self.stream_created && stream.state.last_seq >= self.floor
    }
}

impl Provisioner {
    pub fn new(broker: Broker, config: Arc<Config>) -> Self {
        let (started, seen, progress, interests) = Default::default();
        Self {
            broker,
            config,
            started,
            seen,
            progress,
            interests,
            changing: Semaphore::new(MAX_CHANGES),
        }
    }

    /// The pipeline's consumer as it is now, if it exists. Refuses one that could lose messages.
    pub async fn observe(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<Option<ConsumerInfo>, Blocker> {
        let Some(live) = self.broker.consumer(&pipeline.stream, pipeline.consumer(name)).await?
        else {
            return Ok(None);
        };
        if consumer::hazard(pipeline, &live).is_some() {
            let source = self.broker.stream(&pipeline.stream).await?.ok_or_else(not_ready)?;
            consumer::check_hazards(pipeline, &live, source.config.retention)?;
        }
        if let Some(progress) = self.progress.lock().get_mut(name) {
            // 2.10 reports a floor of 0 until the first ack, wherever the consumer began.
            progress.floor = progress.floor.max(live.floor());
        }
        Ok(Some(live))
    }
}

impl Visit<'_> {
    /// Makes all that the file names. Returns the problems, and what each pipeline is blocked by.
    pub async fn start(&self) -> (Vec<Blocker>, Vec<Option<Blocker>>) {
        let mut problems = Vec::new();
        let streams = self.prepare_streams(None, Pass::Start, &mut problems).await;
        if let Err(blocker) = streams {
            let blockers = vec![Some(blocker.clone()); self.config.pipelines.len()];
            problems.push(blocker);
            return (problems, blockers);
        }
        let pipelines = self.config.pipelines.iter();
        let each = join_all(pipelines.map(|(name, it)| self.prepare(name, it, Pass::Start)));
        // New streams have outdated the account's figures, and new consumers will need its limits.
        let account = OptionFuture::from(self.config.provision.then(|| self.account()));
        let (each, _) = tokio::join!(each, account);
        // A pipeline that is blocked must still get its consumer.
        let ended = self.make_durables(&mut problems).await;
        problems.extend(ended.err());
        (problems, each.into_iter().map(Result::err).collect())
    }

    /// Makes the streams, and the consumers that outlive a host. `pass` is for the streams: a
    /// consumer is changed only by its own pipeline. Returns the problems.
    pub async fn prepare_all(&self, pass: Pass) -> Vec<Blocker> {
        let mut problems = Vec::new();
        let result = async {
            self.prepare_streams(None, pass, &mut problems).await?;
            self.make_durables(&mut problems).await
        };
        let ended = result.await.err();
        problems.extend(ended);
        problems
    }

    /// Comes before any pipeline pulls, since a consumer that starts at `new` would miss what came
    /// before it.
    async fn make_durables(&self, problems: &mut Vec<Blocker>) -> Result<(), Blocker> {
        let durables = self.config.consumers().filter(|(_, it)| it.mode == Mode::Durable);
        let each =
            join_all(durables.map(|(name, it)| self.prepare_consumer(name, it, Pass::Repair)));
        each.await.into_iter().try_for_each(|result| keep_going(result, problems).map(drop))
    }

    /// Makes all that one pipeline reads from and writes to.
    pub async fn prepare(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        let mut problems = Vec::new();
        let ended = self.prepare_streams(Some(name), pass, &mut problems).await;
        problems.into_iter().next().map_or(ended, Err)?;
        // An interest stream confirms a write and keeps nothing until it has a consumer.
        let fed = self.config.consumers().filter(|(reader, settings)| {
            let is_fed =
                |filters: &[Filter]| subject::any_overlap(filters, &pipeline.allow.publish);
            &***reader != name
                && self.config.streams.get(&settings.stream).is_some_and(|stream| {
                    stream.retention == Some(Retention::Interest) && is_fed(&stream.subjects)
                })
                && (settings.subjects.is_empty() || is_fed(&settings.subjects))
        });
        let fed = join_all(fed.map(|(name, it)| self.prepare_consumer(name, it, Pass::Repair)));
        let (fed, _, sources) = tokio::join!(
            fed,
            self.output_streams(pipeline),
            self.prepare_consumers(name, pipeline, pass)
        );
        fed.into_iter().try_for_each(|result| keep_going(result, &mut Vec::new()).map(drop))?;
        let sources = sources?;
        let sources = Sources { stores: self.prepare_stores(name, pipeline).await?, ..sources };
        let outputs = unless_denied(self.outputs(pipeline).await)?.unwrap_or_default();
        check_outputs(name, pipeline, &outputs).map(|()| sources)
    }

    /// For every stream, or those that one pipeline uses.
    async fn prepare_streams(
        &self,
        user: Option<&str>,
        pass: Pass,
        problems: &mut Vec<Blocker>,
    ) -> Result<(), Blocker> {
        let (plan, ()) = tokio::join!(self.plan_streams(user, pass), self.look_ahead(user));
        let plan = plan?;
        let each = join_all(plan.iter().map(|planned| self.prepare_stream(planned, pass))).await;
        each.into_iter().try_for_each(|result| keep_going(result, problems).map(drop))
    }

    async fn prepare_stream(&self, planned: &Planned, pass: Pass) -> Result<(), Blocker> {
        self.apply(planned.step()?).await?;
        if pass == Pass::Start {
            self.host.started.lock().insert(planned.spec.config.name.clone());
        }
        Ok(())
    }

    /// Asks which streams store the outputs, so that the answer is there when it is needed.
    async fn look_ahead(&self, user: Option<&str>) {
        let pipelines = self.config.pipelines.iter();
        let users = pipelines.filter(|(name, _)| user.is_none_or(|user| user == &***name));
        let grants = users.flat_map(|(_, pipeline)| &pipeline.allow.publish);
        join_all(grants.map(|grant| self.stream_names(grant))).await;
    }

    async fn apply(&self, step: Step) -> Result<(), Blocker> {
        let (resource, action, call, body, done) = match step {
            Step::Nothing => return Ok(()),
            Step::Leave { what, changes } => {
                tracing::warn!(
                    "{what} differs from the config, and keeps its settings on the broker: {}",
                    changes.join(", ")
                );
                return Ok(());
            }
            Step::Create { what, .. } if !self.config.provision => {
                return Err(not_provided(&what));
            }
            Step::Create { resource, what, call, body, caution } => {
                let caution = caution.map(|caution| format!(": {caution}")).unwrap_or_default();
                (resource, format!("create {what}"), call, body, format!("created {what}{caution}"))
            }
            Step::Update { resource, what, call, body, changes } => (
                resource,
                format!("update {what}"),
                call,
                body,
                format!("updated {what}: {}", changes.join(", ")),
            ),
        };
        let change = async {
            let _room = self.host.changing.acquire().await;
            let answer = self.broker.call_raw::<IgnoredAny>(&call, &body).await;
            self.note_change(&resource);
            answer?.map_err(|error| refusal(&action, &error))?;
            self.host.seen.lock().insert(resource);
            tracing::info!("{done}");
            Ok(())
        };
        self.changes.get(action.clone(), || change).await
    }
}

fn refusal(action: &str, error: &ApiError) -> Blocker {
    let kind =
        if RACES.contains(&error.err_code) { BlockerKind::Broker } else { BlockerKind::Conflict };
    let hint = match error.err_code {
        ErrorCode::STREAM_SUBJECT_OVERLAP => "; `caddis check` names that stream",
        ErrorCode::MAXIMUM_CONSUMERS_LIMIT => "; raise max_consumers of the stream or the account",
        ErrorCode::STREAM_MAX_BYTES_REQUIRED => {
            "; set `max_bytes`, or allow this user `$JS.API.INFO` so that Caddis can choose the \
             sizes"
        }
        _ => "",
    };
    kind.because(format!("the broker refuses to {action}: {}{hint}", error.description))
}

fn not_provided(what: &str) -> Blocker {
    let fix = "with provision = false an administrator must create it; `caddis check` prints its settings";
    BlockerKind::Missing.because(format!("{what} does not exist; {fix}"))
}

fn not_ready() -> Blocker {
    BlockerKind::Broker.because("the consumer is not ready yet")
}

fn no_source(stream: &str) -> Blocker {
    let table = match stream.strip_prefix(&bucket_stream("")) {
        Some(bucket) => format!("[buckets.{bucket}]"),
        None => format!("[streams.{stream}]"),
    };
    BlockerKind::Missing
        .because(format!("stream {stream} does not exist; declare it under {table}, or create it"))
}

/// Notes a problem with one resource, and passes on one with the broker, which would only repeat.
fn keep_going<T>(
    result: Result<T, Blocker>,
    problems: &mut Vec<Blocker>,
) -> Result<Option<T>, Blocker> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(blocker) if blocker.kind == BlockerKind::Broker => Err(blocker),
        Err(blocker) => {
            problems.push(blocker);
            Ok(None)
        }
    }
}

//! Brings the broker's streams and consumers in line with the config, where that can lose nothing.

mod account;
mod adopt;
mod advice;
mod cautions;
mod consumer;
mod difference;
mod dry_run;
mod fit_consumers;
mod fit_streams;
mod needs;
mod permissions;
mod plan;
mod preview;
mod reload;
mod source;
mod stream;
mod stream_change;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;

pub use account::unless_denied;
pub use adopt::adoption_notes;
pub use cautions::{cautions, skips_on_purge};
pub use difference::differences;
pub use needs::{Needs, Permissions};
pub use permissions::{Lack, USER_INFO};
pub use source::{check_outputs, check_source};

use super::kv::bucket_stream;
use super::resources::ConsumerConfig;
use super::{ApiError, Broker, ConsumerInfo, StreamInfo};
use crate::config::{Config, Mode, Pipeline, Retention, Start};
use crate::model::{Blocker, BlockerKind, subject};
use consumer::ConsumerSpec;
use plan::Planned;
use stream::StreamSpec;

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
}

/// What one stream or consumer needs.
#[derive(Clone, Debug)]
pub enum Step {
    Nothing,
    Create {
        what: String,
        call: String,
        body: Value,
        caution: Option<String>,
    },
    Update {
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
    pub stream_created: Timestamp,
    pub replays: Option<ConsumerInfo>,
    /// For an adopted consumer's advisories.
    pub advisories: Option<ConsumerInfo>,
}

pub struct Provisioner {
    broker: Broker,
    config: Arc<Config>,
    /// Streams that the file has been applied to, which happens once.
    started: Mutex<HashSet<String>>,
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
        Self { broker, config, started: Mutex::default(), progress: Mutex::default() }
    }

    /// Makes all that the file names before any pipeline pulls, since a consumer that starts at
    /// `new` would miss what came before it. `pass` is for the streams: a consumer is changed only
    /// by its own pipeline. Returns the problems.
    pub async fn prepare_all(&self, pass: Pass) -> Vec<Blocker> {
        let mut problems = Vec::new();
        let result = async {
            for planned in self.plan_streams(None, pass).await? {
                keep_going(self.prepare_stream(&planned, pass).await, &mut problems)?;
            }
            for (name, pipeline) in
                self.config.consumers().filter(|(_, pipeline)| pipeline.mode == Mode::Durable)
            {
                keep_going(
                    self.prepare_consumer(name, pipeline, Pass::Repair).await,
                    &mut problems,
                )?;
            }
            Ok(())
        };
        let ended = result.await.err();
        problems.extend(ended);
        problems
    }

    /// Makes all that one pipeline reads from and writes to.
    pub async fn prepare(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        for planned in self.plan_streams(Some(name), pass).await? {
            self.prepare_stream(&planned, pass).await?;
        }
        self.check_outputs(name, pipeline).await?;
        // An interest stream confirms a write and keeps nothing until it has a consumer.
        for (reader, settings) in self.config.consumers().filter(|(reader, _)| &***reader != name) {
            let is_fed = self.config.streams.get(&settings.stream).is_some_and(|stream| {
                stream.retention == Some(Retention::Interest)
                    && subject::any_overlap(&stream.subjects, &pipeline.allow.publish)
            });
            if is_fed {
                keep_going(
                    self.prepare_consumer(reader, settings, Pass::Repair).await,
                    &mut Vec::new(),
                )?;
            }
        }
        let mut sources = match pipeline.mode {
            Mode::Core => Sources::default(),
            _ => self.prepare_consumer(name, pipeline, pass).await?,
        };
        let replays = self.config.namespace.replay_stream();
        let reader = consumer::replay_reader(&self.config, name, pipeline);
        sources.replays = Some(self.prepare_reader(&replays, reader).await?);
        if pipeline.mode == Mode::Adopt {
            let stream = self.advisory_stream(name, pipeline).await?;
            let reader = adopt::advisory_reader(&self.config, name, pipeline);
            sources.advisories = Some(self.prepare_reader(&stream, reader).await?);
        }
        Ok(sources)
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

    /// The streams that the file declares or implies, or those of them that one pipeline uses.
    async fn specs(&self, user: Option<&str>) -> Result<Vec<StreamSpec>, Blocker> {
        let mut replicas = stream::declared_replicas(&self.config);
        let readers =
            self.config.consumers().filter(|(name, _)| user.is_none_or(|user| user == &***name));
        if self.config.provision {
            let sources: HashSet<&str> =
                readers.clone().map(|(_, pipeline)| &*pipeline.stream).collect();
            for source in sources {
                let live = keep_going(self.broker.stream(source).await, &mut Vec::new())?.flatten();
                replicas = replicas.max(live.map_or(1, |live| live.config.num_replicas));
            }
        }
        let mut specs = stream::specs(&self.config, user, replicas);
        for (name, pipeline) in readers.filter(|(_, pipeline)| pipeline.mode == Mode::Adopt) {
            let spec = self.advisory_spec(name, pipeline, replicas).await;
            specs.extend(keep_going(spec, &mut Vec::new())?.flatten());
        }
        Ok(specs)
    }

    async fn prepare_stream(&self, planned: &Planned, pass: Pass) -> Result<(), Blocker> {
        self.apply(planned.step()?).await?;
        if pass == Pass::Start {
            self.started.lock().insert(planned.spec.config.name.clone());
        }
        Ok(())
    }

    async fn check_outputs(&self, name: &str, pipeline: &Pipeline) -> Result<(), Blocker> {
        let streams = self.broker.streams_behind(&pipeline.allow.publish).await;
        check_outputs(name, &unless_denied(streams)?.unwrap_or_default())
    }

    fn spec<'a>(&'a self, name: &'a str, pipeline: &'a Pipeline) -> ConsumerSpec<'a> {
        ConsumerSpec { config: &self.config, name, pipeline }
    }

    async fn consumer_step(
        &self,
        name: &str,
        pipeline: &Pipeline,
        source: &StreamInfo,
        pass: Pass,
    ) -> Result<Step, Blocker> {
        check_source(name, pipeline, source)?;
        let (spec, retention) = (self.spec(name, pipeline), source.config.retention);
        let live = self.broker.consumer(&pipeline.stream, pipeline.consumer(name)).await?;
        if live.is_some() && pass == Pass::Repair {
            return Ok(Step::Nothing);
        }
        if pipeline.mode == Mode::Adopt {
            return spec.adoption(live.as_ref(), retention);
        }
        let restart = self.restart(name, pipeline, source).filter(|_| live.is_none());
        let mut wanted = spec.settings(restart.unwrap_or(pipeline.start));
        let mut caution = None;
        if live.as_ref().is_none_or(|live| !difference::all(&live.config, &wanted).is_empty()) {
            caution = self.fit_consumer(&mut wanted, source, Some(name)).await?;
            self.check_rivals(&wanted, source).await?;
        }
        let Some(live) = live else {
            let cautions = [caution, spec.caution(source).filter(|_| restart.is_none())];
            let caution = cautions.into_iter().flatten().reduce(|a, b| format!("{a}; {b}"));
            return Ok(consumer::creation(&pipeline.stream, &wanted, caution));
        };
        Ok(match (spec.change(&live, wanted, retention, &self.broker).await?, caution) {
            (Step::Nothing, Some(caution)) => Step::Leave {
                what: spec.what(),
                changes: vec![format!("max_ack_pending, but {caution}")],
            },
            (step, _) => step,
        })
    }

    /// Where a consumer that this host has seen before begins, if it is made again.
    fn restart(&self, name: &str, pipeline: &Pipeline, source: &StreamInfo) -> Option<Start> {
        let seen = *self.progress.lock().get(name)?;
        // A sequence would bring every value that was superseded since.
        if pipeline.mode == Mode::Ephemeral && pipeline.start == Start::LastPerSubject {
            return None;
        }
        let goes_on = seen.is_of(source) && source.config.retention != Retention::Workqueue;
        Some(if goes_on { Start::Sequence(seen.floor + 1) } else { Start::All })
    }

    async fn prepare_consumer(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        let source = self.broker.stream(&pipeline.stream).await?;
        let source = source.ok_or_else(|| no_source(&pipeline.stream))?;
        let is_remaking = |step: &Step| {
            matches!(step, Step::Create { .. })
                && pipeline.mode == Mode::Durable
                && self.progress.lock().contains_key(name)
        };
        let mut step = self.consumer_step(name, pipeline, &source, pass).await?;
        // A node that is catching up can deny a consumer that exists, and making it again then can
        // leave the cluster with one that never answers.
        for _ in 0..4 {
            if is_remaking(&step) && self.broker.is_clustered() {
                tokio::time::sleep(std::time::Duration::from_millis(750)).await;
                step = self.consumer_step(name, pipeline, &source, pass).await?;
            }
        }
        let had_vanished = is_remaking(&step);
        self.apply(step).await?;
        if had_vanished {
            let loss = match source.config.retention {
                Retention::Interest => "; an interest stream kept no messages for it meanwhile",
                _ => "",
            };
            let what = self.spec(name, pipeline).what();
            tracing::warn!(pipeline = name, "{what} had vanished, and was made again{loss}");
        }
        let live = self.observe(name, pipeline).await?.ok_or_else(not_ready)?;
        let mut progress = self.progress.lock();
        if !progress.get(name).is_some_and(|seen| seen.is_of(&source)) {
            progress.insert(
                name.into(),
                Progress { stream_created: source.created, floor: live.floor() },
            );
        }
        Ok(Sources { consumer: Some(live), stream_created: source.created, ..Sources::default() })
    }

    /// For the product's own consumers, which are made once and never changed.
    async fn reader_step(
        &self,
        stream: &StreamInfo,
        mut reader: ConsumerConfig,
    ) -> Result<Step, Blocker> {
        if self.broker.consumer(&stream.config.name, &reader.name).await?.is_some() {
            return Ok(Step::Nothing);
        }
        self.fit_consumer(&mut reader, stream, None).await?;
        Ok(consumer::creation(&stream.config.name, &reader, None))
    }

    async fn prepare_reader(
        &self,
        stream: &str,
        reader: ConsumerConfig,
    ) -> Result<ConsumerInfo, Blocker> {
        let name = reader.name.clone();
        if let Some(live) = self.broker.consumer(stream, &name).await? {
            return Ok(live);
        }
        let source = self.broker.stream(stream).await?.ok_or_else(not_ready)?;
        self.apply(self.reader_step(&source, reader).await?).await?;
        self.broker.consumer(stream, &name).await?.ok_or_else(not_ready)
    }

    async fn apply(&self, step: Step) -> Result<(), Blocker> {
        let (what, call, body, done) = match step {
            Step::Nothing => return Ok(()),
            Step::Leave { what, changes } => {
                tracing::warn!(
                    "{what} differs from the file, and its own settings apply: {}",
                    changes.join(", ")
                );
                return Ok(());
            }
            Step::Create { what, .. } if !self.config.provision => {
                return Err(not_provided(&what));
            }
            Step::Create { what, call, body, caution } => {
                let caution = caution.map(|caution| format!(": {caution}")).unwrap_or_default();
                (format!("create {what}"), call, body, format!("created {what}{caution}"))
            }
            Step::Update { what, call, body, changes } => (
                format!("update {what}"),
                call,
                body,
                format!("updated {what}: {}", changes.join(", ")),
            ),
        };
        if let Err(error) = self.broker.call_raw::<IgnoredAny>(&call, &body).await? {
            return Err(refusal(&what, &error));
        }
        tracing::info!("{done}");
        Ok(())
    }
}

fn refusal(action: &str, error: &ApiError) -> Blocker {
    let kind =
        if RACES.contains(&error.err_code) { BlockerKind::Broker } else { BlockerKind::Conflict };
    let hint = match error.err_code {
        ErrorCode::STREAM_SUBJECT_OVERLAP => "; `caddis check` names that stream",
        ErrorCode::MAXIMUM_CONSUMERS_LIMIT => "; raise max_consumers of the stream or the account",
        ErrorCode::STREAM_MAX_BYTES_REQUIRED => {
            "; set `max_bytes`, or let this user call the API's INFO, and Caddis chooses sizes"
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

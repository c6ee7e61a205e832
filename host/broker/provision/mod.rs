//! Brings the broker's streams and consumers in line with the config, where that can lose nothing.

mod adopt;
mod consumer;
mod difference;
mod needs;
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

pub use adopt::adoption_notes;
pub use difference::differences;
pub use needs::{Needs, Permissions};
pub use source::check_source;

use super::resources::ConsumerConfig;
use super::{Broker, ConsumerInfo, StreamInfo};
use crate::config::{Config, Mode, Pipeline, Retention, Start};
use crate::model::{Blocker, BlockerKind, subject};
use consumer::ConsumerSpec;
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
            for spec in self.specs(None).await? {
                keep_going(self.prepare_stream(&spec, pass).await, &mut problems)?;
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
        for spec in self.specs(Some(name)).await? {
            self.prepare_stream(&spec, pass).await?;
        }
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
        sources.replays = Some(
            self.prepare_reader(&replays, &consumer::replay_reader(&self.config, name, pipeline))
                .await?,
        );
        if pipeline.mode == Mode::Adopt {
            sources.advisories = Some(self.prepare_advisories(name, pipeline).await?);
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
        consumer::check_hazards(pipeline, &live)?;
        if let Some(progress) = self.progress.lock().get_mut(name) {
            // 2.10 reports a floor of 0 until the first ack, wherever the consumer began.
            progress.floor = progress.floor.max(live.floor());
        }
        Ok(Some(live))
    }

    /// What starting a host would do or refuse, changing nothing.
    pub async fn preview(&self) -> Result<Vec<Result<Step, Blocker>>, Blocker> {
        let mut steps = Vec::new();
        for spec in self.specs(None).await? {
            steps.push(match spec.config.num_replicas {
                replicas @ 2.. if self.broker.is_single_server() => Err(BlockerKind::Conflict
                    .because(format!(
                        "{} cannot have {replicas} replicas on a single server",
                        spec.what
                    ))),
                _ => self.stream_step(&spec, Pass::Start).await,
            });
        }
        for (name, pipeline) in self.config.consumers() {
            steps.push(match self.broker.stream(&pipeline.stream).await {
                Ok(None) if !self.config.streams.contains_key(&pipeline.stream) => {
                    Err(no_source(pipeline))
                }
                Ok(source) => {
                    self.consumer_step(name, pipeline, source.as_ref(), Pass::Start).await
                }
                Err(blocker) => Err(blocker),
            });
            if pipeline.mode == Mode::Adopt {
                steps.extend(
                    self.advisory_steps(name, pipeline)
                        .await
                        .map_or_else(|b| vec![Err(b)], |(_, s)| s.map(Ok).into()),
                );
            }
        }
        for (name, pipeline) in &self.config.pipelines {
            steps.push(
                self.reader_step(
                    &self.config.namespace.replay_stream(),
                    &consumer::replay_reader(&self.config, name, pipeline),
                )
                .await,
            );
        }
        Ok(steps)
    }

    /// The streams that the file declares or implies, or those of them that one pipeline uses.
    async fn specs(&self, user: Option<&str>) -> Result<Vec<StreamSpec>, Blocker> {
        let mut replicas = stream::declared_replicas(&self.config);
        if self.config.provision {
            let readers = self
                .config
                .consumers()
                .filter(|(name, _)| user.is_none_or(|user| user == &***name));
            let sources: HashSet<&str> = readers.map(|(_, pipeline)| &*pipeline.stream).collect();
            for source in sources {
                let live = keep_going(self.broker.stream(source).await, &mut Vec::new())?.flatten();
                replicas = replicas.max(live.map_or(1, |live| live.config.num_replicas));
            }
        }
        Ok(stream::specs(&self.config, user, replicas))
    }

    async fn stream_step(&self, spec: &StreamSpec, pass: Pass) -> Result<Step, Blocker> {
        match self.broker.stream(&spec.config.name).await? {
            None => Ok(spec.creation()),
            Some(_) if pass == Pass::Repair || self.started.lock().contains(&spec.config.name) => {
                Ok(Step::Nothing)
            }
            Some(live) => spec.change(&live, &self.config),
        }
    }

    async fn prepare_stream(&self, spec: &StreamSpec, pass: Pass) -> Result<(), Blocker> {
        self.apply(self.stream_step(spec, pass).await?).await?;
        if pass == Pass::Start {
            self.started.lock().insert(spec.config.name.clone());
        }
        Ok(())
    }

    async fn consumer_step(
        &self,
        name: &str,
        pipeline: &Pipeline,
        source: Option<&StreamInfo>,
        pass: Pass,
    ) -> Result<Step, Blocker> {
        if let Some(source) = source {
            check_source(name, pipeline, source)?;
        }
        let spec = ConsumerSpec { config: &self.config, name, pipeline };
        match (self.broker.consumer(&pipeline.stream, pipeline.consumer(name)).await?, source) {
            (Some(_), _) if pass == Pass::Repair => Ok(Step::Nothing),
            (live, _) if pipeline.mode == Mode::Adopt => spec.adoption(live.as_ref()),
            (Some(live), _) => spec.change(&live, &self.broker).await,
            (None, None) => Ok(spec.creation(pipeline.start, None)),
            (None, Some(source)) => Ok(match self.progress.lock().get(name) {
                None => spec.creation(pipeline.start, Some(source)),
                // A sequence would bring every value that was superseded since.
                Some(_)
                    if pipeline.mode == Mode::Ephemeral
                        && pipeline.start == Start::LastPerSubject =>
                {
                    spec.creation(pipeline.start, Some(source))
                }
                Some(seen)
                    if seen.is_of(source) && source.config.retention != Retention::Workqueue =>
                {
                    spec.creation(Start::Sequence(seen.floor + 1), None)
                }
                Some(_) => spec.creation(Start::All, None),
            }),
        }
    }

    async fn prepare_consumer(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        let source =
            self.broker.stream(&pipeline.stream).await?.ok_or_else(|| no_source(pipeline))?;
        self.apply(self.consumer_step(name, pipeline, Some(&source), pass).await?).await?;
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
    async fn reader_step(&self, stream: &str, reader: &ConsumerConfig) -> Result<Step, Blocker> {
        Ok(self
            .broker
            .consumer(stream, &reader.name)
            .await?
            .map_or_else(|| consumer::creation(stream, reader, None), |_| Step::Nothing))
    }

    async fn prepare_reader(
        &self,
        stream: &str,
        reader: &ConsumerConfig,
    ) -> Result<ConsumerInfo, Blocker> {
        self.apply(self.reader_step(stream, reader).await?).await?;
        self.broker.consumer(stream, &reader.name).await?.ok_or_else(not_ready)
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
            let code = error.err_code;
            let kind =
                if RACES.contains(&code) { BlockerKind::Broker } else { BlockerKind::Conflict };
            let hint = if code == ErrorCode::STREAM_SUBJECT_OVERLAP {
                "; `caddis check` names that stream"
            } else {
                ""
            };
            return Err(
                kind.because(format!("the broker refuses to {what}: {}{hint}", error.description))
            );
        }
        tracing::info!("{done}");
        Ok(())
    }
}

fn not_provided(what: &str) -> Blocker {
    let fix = "with provision = false an administrator must create it; `caddis check` prints its settings";
    BlockerKind::Missing.because(format!("{what} does not exist; {fix}"))
}

fn not_ready() -> Blocker {
    BlockerKind::Broker.because("the consumer is not ready yet")
}

fn no_source(pipeline: &Pipeline) -> Blocker {
    let stream = &pipeline.stream;
    BlockerKind::Missing.because(format!(
        "stream {stream} does not exist; declare it under [streams.{stream}], or create it"
    ))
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

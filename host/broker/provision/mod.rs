//! Brings the broker's streams and consumers in line with the config, where that can lose nothing.

mod consumer;
mod needs;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;

pub use needs::{Needs, Permissions};

use super::{Broker, ConsumerInfo, StreamInfo};
use crate::config::{Config, Pipeline, Retention, Start};
use crate::model::{Blocker, BlockerKind, subject};
use stream::StreamSpec;

/// Another host made it first, and differently; or it is gone again.
const RACES: [u32; 4] = [10058, 10148, 10149, 10059];
const SUBJECTS_OVERLAP: u32 = 10065;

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

pub struct Provisioner {
    broker: Broker,
    config: Arc<Config>,
    /// How far each pipeline had come, for making its consumer again.
    progress: Mutex<HashMap<String, Progress>>,
}

#[derive(Clone, Copy)]
struct Progress {
    stream_created: Timestamp,
    floor: u64,
}

impl Provisioner {
    pub fn new(broker: Broker, config: Arc<Config>) -> Self {
        Self { broker, config, progress: Mutex::default() }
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
            for (name, pipeline) in &self.config.pipelines {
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
    ) -> Result<ConsumerInfo, Blocker> {
        for spec in self.specs(Some(pipeline)).await? {
            self.prepare_stream(&spec, pass).await?;
        }
        // An interest stream confirms a write and keeps nothing until it has a consumer.
        for (reader, settings) in &self.config.pipelines {
            let is_fed = self.config.streams.get(&settings.stream).is_some_and(|stream| {
                stream.retention == Some(Retention::Interest)
                    && subject::any_overlap(&stream.subjects, &pipeline.allow.publish)
            });
            if is_fed && &**reader != name {
                keep_going(
                    self.prepare_consumer(reader, settings, Pass::Repair).await,
                    &mut Vec::new(),
                )?;
            }
        }
        self.prepare_consumer(name, pipeline, pass).await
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
        consumer::check_hazards(&pipeline.stream, &live.config)?;
        if let Some(progress) = self.progress.lock().get_mut(name) {
            progress.floor = live.floor();
        }
        Ok(Some(live))
    }

    /// What [`Self::prepare_all`] would do or refuse, changing nothing.
    pub async fn preview(&self) -> Result<Vec<Result<Step, Blocker>>, Blocker> {
        let mut steps = Vec::new();
        for spec in self.specs(None).await? {
            steps.push(self.stream_step(&spec, Pass::Start).await);
        }
        for (name, pipeline) in &self.config.pipelines {
            steps.push(match self.broker.stream(&pipeline.stream).await {
                Ok(None) if !self.config.streams.contains_key(&pipeline.stream) => {
                    Err(no_source(pipeline))
                }
                Ok(source) => {
                    self.consumer_step(name, pipeline, source.as_ref(), Pass::Start).await
                }
                Err(blocker) => Err(blocker),
            });
        }
        Ok(steps)
    }

    /// The streams that the file declares or implies, or those of them that one pipeline uses.
    async fn specs(&self, user: Option<&Pipeline>) -> Result<Vec<StreamSpec>, Blocker> {
        let mut replicas = stream::declared_replicas(&self.config);
        if self.config.dlq.replicas.is_none() && self.config.provision {
            let mut sources: Vec<_> =
                self.config.pipelines.values().map(|pipeline| &pipeline.stream).collect();
            sources.retain(|source| user.is_none_or(|user| user.stream == **source));
            sources.sort();
            sources.dedup();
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
            Some(_) if pass == Pass::Repair => Ok(Step::Nothing),
            Some(live) => spec.change(&live, &self.config),
        }
    }

    async fn prepare_stream(&self, spec: &StreamSpec, pass: Pass) -> Result<(), Blocker> {
        self.apply(self.stream_step(spec, pass).await?).await
    }

    async fn consumer_step(
        &self,
        name: &str,
        pipeline: &Pipeline,
        source: Option<&StreamInfo>,
        pass: Pass,
    ) -> Result<Step, Blocker> {
        let spec = consumer::ConsumerSpec { config: &self.config, name, pipeline };
        match (self.broker.consumer(&pipeline.stream, pipeline.consumer(name)).await?, source) {
            (Some(_), _) if pass == Pass::Repair => Ok(Step::Nothing),
            (Some(live), _) => spec.change(&live, &self.broker).await,
            (None, None) => Ok(spec.creation(pipeline.start)),
            (None, Some(source)) => Ok(spec.creation(match self.progress.lock().get(name) {
                None => pipeline.start,
                Some(seen)
                    if is_same(source, seen) && source.config.retention != Retention::Workqueue =>
                {
                    Start::Sequence(seen.floor + 1)
                }
                Some(_) => Start::All,
            })),
        }
    }

    async fn prepare_consumer(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<ConsumerInfo, Blocker> {
        let source =
            self.broker.stream(&pipeline.stream).await?.ok_or_else(|| no_source(pipeline))?;
        self.apply(self.consumer_step(name, pipeline, Some(&source), pass).await?).await?;
        let live = self.observe(name, pipeline).await?;
        let live =
            live.ok_or_else(|| BlockerKind::Broker.because("the consumer is not ready yet"))?;
        self.progress
            .lock()
            .insert(name.into(), Progress { stream_created: source.created, floor: live.floor() });
        Ok(live)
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
                let fix = "with provision = false an administrator must create it; `caddis check` prints its settings";
                return Err(BlockerKind::Missing.because(format!("{what} does not exist; {fix}")));
            }
            Step::Create { what, call, body } => {
                (format!("create {what}"), call, body, format!("created {what}"))
            }
            Step::Update { what, call, body, changes } => (
                format!("update {what}"),
                call,
                body,
                format!("updated {what}: {}", changes.join(", ")),
            ),
        };
        if let Err(error) = self.broker.call_raw::<IgnoredAny>(&call, &body).await? {
            let kind = if RACES.contains(&error.err_code) {
                BlockerKind::Broker
            } else {
                BlockerKind::Conflict
            };
            let hint = if error.err_code == SUBJECTS_OVERLAP {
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

/// Whether a stream is the one that was seen, and not another of the same name.
fn is_same(stream: &StreamInfo, seen: &Progress) -> bool {
    stream.created == seen.stream_created && stream.state.last_seq >= seen.floor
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

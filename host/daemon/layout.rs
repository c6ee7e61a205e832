//! Runs a pipeline by the layout that is on record, for as long as that is not its file's.
//!
//! Such a host helps with the old partitions. It becomes the copier only when no host with the old
//! file wants to, and then copies nothing: it waits until the queue is empty, and records its own layout.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::config::{Layout, Mode, Order};
use crate::model::{Blocker, BlockerKind};
use crate::pipeline::{Pipeline, Services};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Follower {
    /// What is on record, if that has partitions and is not the file's.
    other: Option<Layout>,
    has_seen_other: bool,
}

impl Follower {
    /// Before the pipeline starts. With a leader lease and no partitions, its flow reads the record
    /// itself, and with no order there is nothing that it could overtake.
    pub async fn read(&mut self, pipeline: &Pipeline, services: &Services) {
        let settings = &pipeline.settings;
        let must_know = self.has_seen_other
            || settings.partitions.is_some()
            || settings.order == Some(Order::Strict);
        self.other = None;
        if !must_know || settings.mode != Mode::Durable {
            return;
        }
        loop {
            match other_layout(pipeline, services).await {
                Ok(other) => return self.note(other, pipeline),
                Err(blocker) => pipeline.health.set_blocker(Some(blocker)),
            }
            sleep(LOOK_EVERY).await;
        }
    }

    fn note(&mut self, other: Option<Layout>, pipeline: &Pipeline) {
        if self.has_seen_other && other.is_none() {
            let (layout, pipeline) = (pipeline.settings.layout(), &pipeline.name);
            tracing::info!(pipeline, "the pipeline now runs with {layout}");
        }
        self.has_seen_other = other.is_some();
        self.other = other;
    }

    pub fn apply(&self, pipeline: Arc<Pipeline>) -> Arc<Pipeline> {
        let Some(other) = &self.other else { return pipeline };
        Arc::new(Pipeline { settings: pipeline.settings.closing(other), ..(*pipeline).clone() })
    }

    /// Returns when the pipeline must start again, with what it has found.
    pub async fn await_change(&self, pipeline: &Pipeline, services: &Services) -> Self {
        let settings = &pipeline.settings;
        let mut is_unread = !settings.has_one_active_host();
        loop {
            let blocker = pipeline.health.status("").blocker;
            let may_change = is_unread
                || settings.partitions.is_some()
                || self.other.is_some()
                || settings.has_one_active_host()
                    && blocker.is_some_and(|it| it.kind == BlockerKind::Conflict);
            if may_change
                && settings.mode == Mode::Durable
                && let Ok(other) = other_layout(pipeline, services).await
            {
                if other != self.other {
                    return Self { other, has_seen_other: true };
                }
                is_unread = false;
            }
            sleep(LOOK_EVERY).await;
        }
    }
}

async fn other_layout(pipeline: &Pipeline, services: &Services) -> Result<Option<Layout>, Blocker> {
    let recorded = services.broker.layout(&services.config.namespace, &pipeline.name).await?;
    Ok(recorded.filter(|layout| *layout != pipeline.settings.layout()))
}

//! Takes a consumer that was made elsewhere as it is, and reads its MAX_DELIVERIES advisories.

use super::consumer::{ConsumerSpec, check_hazards};
use super::stream::StreamSpec;
use super::{Pass, Provisioner, Step, difference};
use crate::broker::ConsumerInfo;
use crate::broker::advisories::max_deliveries_subject;
use crate::broker::resources::ConsumerConfig;
use crate::config::{Config, Pipeline};
use crate::model::{Blocker, BlockerKind, text};

impl ConsumerSpec<'_> {
    pub(super) fn adoption(&self, live: Option<&ConsumerInfo>) -> Result<Step, Blocker> {
        let what = self.what();
        let missing = || {
            BlockerKind::Missing.because(format!(
                "{what} does not exist, so there is nothing to adopt; check `consumer`"
            ))
        };
        let live = live.ok_or_else(missing)?;
        check_hazards(self.pipeline, live)?;
        let wanted = self.settings(self.pipeline.start);
        if self.config.states(self.name, "subjects") && wanted.filters() != live.config.filters() {
            let filters = live.config.filters();
            return Err(BlockerKind::Conflict.because(format!(
                "{what} reads {filters:?} and is adopted as it is; remove `subjects`"
            )));
        }
        let stated = difference::tuning(&live.config, &wanted)
            .into_iter()
            .filter(|(key, _)| self.config.states(self.name, key));
        let changes: Vec<String> = stated.map(|(_, change)| change).collect();
        Ok(if changes.is_empty() { Step::Nothing } else { Step::Leave { what, changes } })
    }
}

/// How an adopted consumer's settings change what the file says.
pub fn adoption_notes(pipeline: &Pipeline, live: &ConsumerInfo) -> Vec<String> {
    let mut notes = vec![format!(
        "ack deadlines are renewed within {}, the consumer's own wait",
        text::duration(live.ack_wait())
    )];
    if let Some(most) = live.max_deliver() {
        let attempts = most.min(pipeline.retry.max_attempts);
        notes.push(format!(
            "the consumer has max_deliver = {most}, so a message is dead-lettered after {}, and one that the \
             broker gives up on becomes a `max-deliveries` dead letter, even after crashes or an outage",
            text::count(attempts, "attempt")
        ));
    }
    if !live.config.backoff.is_empty() {
        notes.push(format!(
            "the consumer has a backoff of {}: its first entry replaces ack_wait, and later entries lengthen retry delays",
            difference::backoff(&live.config)
        ));
    }
    notes
        .extend(live.max_ack_pending().map(|most| {
            format!("at most {most} messages are unsettled at once, over all workers")
        }));
    notes
}

/// The consumer through which hosts share a pipeline's advisories.
pub(super) fn advisory_reader(config: &Config, name: &str, pipeline: &Pipeline) -> ConsumerConfig {
    ConsumerConfig {
        filter_subject: max_deliveries_subject(&pipeline.stream, pipeline.consumer(name)),
        ..ConsumerConfig::own(config, format!("{}-{name}-advisories", config.namespace), pipeline)
    }
}

impl Provisioner {
    /// The stream that captures the advisories, and the steps for it and its reader. A subject
    /// belongs to one stream, so where the user has one, that is it.
    pub(super) async fn advisory_steps(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<(String, [Step; 2]), Blocker> {
        let reader = advisory_reader(&self.config, name, pipeline);
        let (stream, first) = match self.broker.stream_names(&reader.filter_subject).await?.pop() {
            Some(theirs) => (theirs, Step::Nothing),
            None => {
                let replicas = self
                    .broker
                    .stream(&pipeline.stream)
                    .await?
                    .map_or(1, |source| source.config.num_replicas);
                let spec =
                    StreamSpec::advisories(&self.config, name, &reader.filter_subject, replicas);
                (spec.config.name.clone(), self.stream_step(&spec, Pass::Repair).await?)
            }
        };
        let second = self.reader_step(&stream, &reader).await?;
        Ok((stream, [first, second]))
    }

    pub(super) async fn prepare_advisories(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<ConsumerInfo, Blocker> {
        let (stream, [first, _]) = self.advisory_steps(name, pipeline).await?;
        self.apply(first).await?;
        self.prepare_reader(&stream, &advisory_reader(&self.config, name, pipeline)).await
    }
}

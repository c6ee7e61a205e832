//! Takes a consumer that was made elsewhere as it is, and reads its MAX_DELIVERIES advisories.

use super::consumer::{ConsumerSpec, check_hazards};
use super::stream::StreamSpec;
use super::{Step, Visit, difference};
use crate::broker::ConsumerInfo;
use crate::broker::advisories::max_deliveries_subject;
use crate::broker::resources::ConsumerConfig;
use crate::config::{Config, Pipeline, Retention};
use crate::model::{Blocker, BlockerKind, text};

impl ConsumerSpec<'_> {
    pub(super) fn adoption(
        &self,
        live: Option<&ConsumerInfo>,
        retention: Retention,
    ) -> Result<Step, Blocker> {
        let what = self.what();
        let missing = || {
            BlockerKind::Missing.because(format!(
                "{what} does not exist, so there is nothing to adopt; check `consumer`"
            ))
        };
        let live = live.ok_or_else(missing)?;
        check_hazards(self.pipeline, live, retention)?;
        let wanted = self.settings(self.pipeline.start);
        if self.config.states(self.name, "subjects") && wanted.filters() != live.config.filters() {
            let filters = live.config.filters();
            return Err(BlockerKind::Conflict.because(format!(
                "{what} has the filters {filters:?}, and Caddis does not change an adopted \
                 consumer; remove `subjects`"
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
    let mut notes =
        vec![format!("the consumer's own ack_wait of {} applies", text::duration(live.ack_wait()))];
    if let Some(most) = live.max_deliver() {
        let attempts = most.min(pipeline.retry.max_attempts);
        notes.push(format!(
            "the consumer has max_deliver = {most}, so a message is dead-lettered after {}, and \
             crashes and outages use up deliveries too. A message that the broker gives up on \
             becomes a `max-deliveries` dead letter",
            text::count(attempts, "attempt")
        ));
    }
    if !live.config.backoff.is_empty() {
        notes.push(format!(
            "the consumer has a backoff of {}: its first entry replaces ack_wait, and later entries lengthen retry delays",
            difference::backoff(&live.config)
        ));
    }
    if live.config.rest.get("replay_policy").is_some_and(|policy| policy == "original") {
        notes.push("the consumer delivers no faster than the messages were published".into());
    }
    notes.extend(
        live.max_ack_pending()
            .map(|most| format!("at most {most} messages are unacked at once, over all workers")),
    );
    notes
}

/// The consumer through which hosts share a pipeline's advisories.
pub(super) fn advisory_reader(config: &Config, name: &str, pipeline: &Pipeline) -> ConsumerConfig {
    ConsumerConfig {
        filter_subject: advisory_subject(name, pipeline),
        ..ConsumerConfig::own(config, format!("{}-{name}-advisories", config.namespace), pipeline)
    }
}

impl Visit<'_> {
    /// The stream that captures the advisories. A subject belongs to one stream, so where the user
    /// has one, that is it.
    pub(super) async fn advisory_stream(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<String, Blocker> {
        let existing = self.stream_names(&advisory_subject(name, pipeline)).await?.pop();
        Ok(existing.unwrap_or_else(|| self.config.namespace.advisory_stream(name)))
    }

    /// The stream to make, unless one captures the advisories already.
    pub(super) async fn advisory_spec(
        &self,
        name: &str,
        pipeline: &Pipeline,
        replicas: u64,
    ) -> Result<Option<StreamSpec>, Blocker> {
        let subject = advisory_subject(name, pipeline);
        let is_missing = self.stream_names(&subject).await?.is_empty();
        Ok(is_missing.then(|| StreamSpec::advisories(self.config, name, &subject, replicas)))
    }
}

pub(super) fn advisory_subject(name: &str, pipeline: &Pipeline) -> String {
    max_deliveries_subject(&pipeline.stream, pipeline.consumer(name))
}

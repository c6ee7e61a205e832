//! Whether the stream that a pipeline reads suits the pipeline's settings.

use crate::broker::StreamInfo;
use crate::broker::resources::{StreamConfig, limit};
use crate::config::{Ack, Discard, Pipeline};
use crate::model::{Blocker, BlockerKind};

impl StreamConfig {
    /// The setting by which the stream deletes a message while it keeps earlier ones, if it has one.
    pub fn deletes_from_middle(&self) -> Option<&'static str> {
        let is_on = |flag: &str| self.rest.get(flag).is_some_and(|value| *value == true);
        // Schedules and delete markers turn on the flags after them, so the cause comes first.
        let flags = ["allow_msg_schedules", "allow_msg_ttl", "allow_rollup_hdrs"];
        let refuses_instead = self.discard == Discard::New && is_on("discard_new_per_subject");
        let evicts_by_subject = limit(self.max_msgs_per_subject).is_some() && !refuses_instead;
        let flag = flags.into_iter().find(|flag| is_on(flag));
        flag.or(evicts_by_subject.then_some("max_msgs_per_subject"))
    }
}

/// Refuses a stream on which the pipeline called `name` could lose messages.
pub fn check_source(name: &str, pipeline: &Pipeline, source: &StreamInfo) -> Result<(), Blocker> {
    let refuse = |key: &str, why: &str| {
        let stream = &pipeline.stream;
        Err(BlockerKind::Conflict
            .because(format!("pipelines.{name}.{key} does not suit stream {stream}: {why}")))
    };
    if let Some((key, why)) = pipeline.unfit_for(source.config.retention) {
        return refuse(key, why);
    }
    match source.config.deletes_from_middle() {
        Some(setting) if pipeline.ack == Ack::All => {
            let why = format!(
                "with {setting} the stream deletes messages from its middle, and under ack = \"all\" the broker \
                 then takes the earlier ones as acked. Read a stream without that setting, or remove `ack`; \
                 if the consumer exists, `caddis check` then says how to replace it"
            );
            refuse("ack", &why)
        }
        _ => Ok(()),
    }
}

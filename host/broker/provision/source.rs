//! Whether the streams that a pipeline reads and writes suit it.

use crate::broker::StreamInfo;
use crate::broker::resources::{StreamConfig, limit};
use crate::config::{Ack, Discard, Pipeline};
use crate::model::{Blocker, BlockerKind};

/// What keeps people from deleting a message while earlier ones stay. A purge can name a subject.
pub(super) const NO_DELETIONS: [&str; 2] = ["deny_delete", "deny_purge"];

impl StreamConfig {
    /// Whether it may store subjects other than its own.
    pub fn is_fed(&self) -> bool {
        ["mirror", "sources", "subject_transform"].iter().any(|key| self.rest.contains_key(*key))
    }

    /// The setting by which the stream deletes a message while it keeps earlier ones, if it has one.
    pub fn deletes_from_middle(&self) -> Option<&'static str> {
        // Schedules and delete markers turn on the flags after them, so the cause comes first.
        let flags = ["allow_msg_schedules", "allow_msg_ttl", "allow_rollup_hdrs"];
        let refuses_instead = self.discard == Discard::New && self.is_on("discard_new_per_subject");
        let evicts_by_subject = limit(self.max_msgs_per_subject).is_some() && !refuses_instead;
        let flag = flags.into_iter().find(|flag| self.is_on(flag));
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
                "with {setting} the stream deletes messages from its middle. Under ack = \"all\", \
                 the broker then treats all earlier messages as acked. Read a stream without that \
                 setting, or remove `ack`; if the consumer exists, `caddis check` then says how \
                 to replace it"
            );
            refuse("ack", &why)
        }
        None if pipeline.ack == Ack::All
            && !NO_DELETIONS.iter().all(|it| source.config.is_on(it)) =>
        {
            let why = format!(
                "anyone may delete or purge messages from its middle. Under ack = \"all\", the \
                 broker then treats all earlier messages as acked. Forbid that permanently with \
                 `nats stream edit {} --deny-delete --deny-purge`, or remove `ack`; if the \
                 consumer exists, `caddis check` then says how to replace it",
                pipeline.stream
            );
            refuse("ack", &why)
        }
        _ => Ok(()),
    }
}

/// `other_way` ends the advice for a stream that stores without confirming.
pub fn check_confirms(stream: &StreamConfig, other_way: &str) -> Result<(), Blocker> {
    let name = &stream.name;
    let problem = if stream.is_on("no_ack") {
        format!(
            "has no_ack, so it confirms no write, and Caddis would send each again and again; \
             turn that off with `nats stream edit {name}`{other_way}"
        )
    } else if stream.is_on("sealed") {
        "is sealed, so it takes no more messages; delete it, or publish on other subjects".into()
    } else {
        return Ok(());
    };
    Err(BlockerKind::Conflict.because(format!("stream {name} {problem}")))
}

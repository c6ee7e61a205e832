//! A pipeline's durable consumer, and which changes to it are safe.

use serde_json::json;

use super::Step;
use crate::broker::resources::{ConsumerConfig, OWNER, duration, nanoseconds};
use crate::broker::{Broker, ConsumerInfo, Lookup};
use crate::config::{Config, Pipeline, Start};
use crate::model::{Blocker, BlockerKind, subject, text};

const PIPELINE: &str = "caddis.pipeline";
/// The `start` that the file had. A consumer that was made again really begins elsewhere.
const START: &str = "caddis.start";

pub struct ConsumerSpec<'a> {
    pub config: &'a Config,
    pub name: &'a str,
    pub pipeline: &'a Pipeline,
}

impl ConsumerSpec<'_> {
    fn what(&self) -> String {
        format!(
            "consumer `{}` of stream {}",
            self.pipeline.consumer(self.name),
            self.pipeline.stream
        )
    }

    fn call(&self) -> String {
        format!("CONSUMER.CREATE.{}.{}", self.pipeline.stream, self.pipeline.consumer(self.name))
    }

    /// The host decides on retries, so the server has no delivery limit and no backoff.
    pub fn settings(&self, start: Start) -> ConsumerConfig {
        let pipeline = self.pipeline;
        let mut settings = ConsumerConfig {
            durable_name: pipeline.consumer(self.name).into(),
            ack_policy: "explicit".into(),
            ack_wait: nanoseconds(pipeline.ack_wait.0),
            max_deliver: -1,
            max_ack_pending: pipeline.max_ack_pending as i64,
            metadata: [
                (OWNER, self.config.namespace.to_string()),
                (PIPELINE, self.name.into()),
                (START, pipeline.start.to_string()),
            ]
            .map(|(key, value)| (key.into(), value))
            .into(),
            ..ConsumerConfig::default()
        };
        match (pipeline.subjects.as_slice(), start) {
            ([], Start::LastPerSubject) => settings.filter_subject = ">".into(),
            ([one], _) => settings.filter_subject = one.to_string(),
            (many, _) => settings.filter_subjects = many.iter().map(ToString::to_string).collect(),
        }
        settings.deliver_policy = match start {
            Start::All | Start::New | Start::Last => start.to_string(),
            Start::LastPerSubject => "last_per_subject".into(),
            Start::Sequence(sequence) => {
                settings.opt_start_seq = sequence;
                "by_start_sequence".into()
            }
            Start::Time(time) => {
                settings.opt_start_time = Some(time);
                "by_start_time".into()
            }
        };
        settings
    }

    pub fn creation(&self, start: Start) -> Step {
        let body = json!({ "stream_name": &*self.pipeline.stream, "config": self.settings(start), "action": "create" });
        Step::Create { what: self.what(), call: self.call(), body }
    }

    pub async fn change(&self, live: &ConsumerInfo, broker: &Broker) -> Result<Step, Blocker> {
        let (old, wanted) = (&live.config, self.settings(self.pipeline.start));
        let refuse = |problem: String| {
            let next = live.floor() + 1;
            Err(BlockerKind::Conflict.because(format!(
                "{} {problem}. Restore the file, or give the pipeline a new `consumer` name; with `start = {next}` \
                 it goes on where this one is",
                self.what()
            )))
        };
        match old.metadata.get(OWNER) {
            Some(owner) if *owner != wanted.metadata[OWNER] => {
                return refuse(format!("belongs to namespace `{owner}`"));
            }
            None if self.config.provision => {
                return refuse("was not made by Caddis, which will not edit it".into());
            }
            _ => {}
        }
        let start_of =
            |c: &ConsumerConfig| (c.deliver_policy.clone(), c.opt_start_seq, c.opt_start_time);
        match old.metadata.get(START) {
            Some(start) if *start == wanted.metadata[START] => {}
            None if start_of(old) == start_of(&wanted) => {}
            start => {
                let (was, now) = (start.unwrap_or(&old.deliver_policy), self.pipeline.start);
                return refuse(format!(
                    "has start = {was}, and the file asks for {now}, but a consumer cannot be moved"
                ));
            }
        }

        let mut changes = Vec::new();
        let (from, to) = (old.filters(), wanted.filters());
        if from != to {
            let change = format!("subjects from {from:?} to {to:?}");
            if !self.config.provision {
                return refuse(format!(
                    "needs a change of {change}, and Caddis edits nothing with provision = false"
                ));
            }
            if let Some(sequence) = self.first_skipped(live, &from, &to, broker).await? {
                return refuse(format!(
                    "could skip messages, such as number {sequence}, by a change of {change}"
                ));
            }
            changes.push(change);
        }
        let time = |nanoseconds| text::duration(duration(nanoseconds)).to_string();
        for (key, was, now) in [
            ("ack_wait", time(old.ack_wait), time(wanted.ack_wait)),
            (
                "max_ack_pending",
                old.max_ack_pending.to_string(),
                wanted.max_ack_pending.to_string(),
            ),
            ("max_deliver", old.max_deliver.to_string(), wanted.max_deliver.to_string()),
            ("backoff", format!("{:?}", old.backoff), format!("{:?}", wanted.backoff)),
        ] {
            changes.extend((was != now).then(|| format!("{key} from {was} to {now}")));
        }
        if changes.is_empty() || !self.config.provision {
            check_hazards(&self.pipeline.stream, old)?;
            return Ok(if changes.is_empty() {
                Step::Nothing
            } else {
                Step::Leave { what: self.what(), changes }
            });
        }
        let mut next = old.clone();
        (next.filter_subject, next.filter_subjects) =
            (wanted.filter_subject, wanted.filter_subjects);
        (next.ack_wait, next.max_ack_pending) = (wanted.ack_wait, wanted.max_ack_pending);
        (next.max_deliver, next.backoff) = (wanted.max_deliver, wanted.backoff);
        let body =
            json!({ "stream_name": &*self.pipeline.stream, "config": next, "action": "update" });
        Ok(Step::Update { what: self.what(), call: self.call(), body, changes })
    }

    /// A consumer never goes back for a subject that is added, and forgets what waits on one that
    /// is removed.
    async fn first_skipped(
        &self,
        live: &ConsumerInfo,
        from: &[String],
        to: &[String],
        broker: &Broker,
    ) -> Result<Option<u64>, Blocker> {
        let first = async |filter: &str, from: u64| {
            let found =
                broker.stored_message(&self.pipeline.stream, Lookup::Next { filter, from }).await?;
            Ok(found.map(|message| message.sequence))
        };
        for added in to.iter().filter(|filter| !subject::any_covers(from, filter)) {
            if let Some(sequence) =
                first(added, 1).await?.filter(|found| *found <= live.delivered.stream_seq)
            {
                return Ok(Some(sequence));
            }
        }
        for removed in from.iter().filter(|filter| !subject::any_covers(to, filter)) {
            if let Some(sequence) = first(removed, live.floor() + 1).await? {
                return Ok(Some(sequence));
            }
        }
        Ok(None)
    }
}

/// Refuses settings under which pulling could lose a message.
pub fn check_hazards(stream: &str, live: &ConsumerConfig) -> Result<(), Blocker> {
    let hazard = if !live.deliver_subject.is_empty() {
        "is a push consumer".into()
    } else if live.ack_policy != "explicit" {
        format!("has ack policy `{}` in place of `explicit`", live.ack_policy)
    } else if live.max_deliver > 0 {
        format!(
            "has max_deliver = {} in place of -1, so the broker would give up on messages",
            live.max_deliver
        )
    } else if live.headers_only {
        "delivers headers only".into()
    } else {
        return Ok(());
    };
    Err(BlockerKind::Conflict.because(format!(
        "consumer `{}` of stream {stream} {hazard}; correct it, or give the pipeline another `consumer` name",
        live.durable_name
    )))
}

//! A pipeline's durable consumer, and which changes to it are safe.

use std::time::Duration;

use serde_json::json;

use super::{Step, difference};
use crate::broker::resources::{ConsumerConfig, OWNER, nanoseconds};
use crate::broker::{Broker, ConsumerInfo, Lookup, StreamInfo};
use crate::config::{
    Ack, Config, MAX_PENDING_FOR_ONE_HOST, Mode, Order, Pipeline, Retention, Start,
};
use crate::model::{Blocker, BlockerKind, subject, text};

const PIPELINE: &str = "caddis.pipeline";
/// The `start` that the file had. A consumer that was made again really begins elsewhere.
const START: &str = "caddis.start";

pub struct ConsumerSpec<'a> {
    pub config: &'a Config,
    pub name: &'a str,
    pub pipeline: &'a Pipeline,
}

impl ConsumerConfig {
    /// The host decides on retries, so the server has no delivery limit and no backoff.
    pub(super) fn own(config: &Config, name: String, pipeline: &Pipeline) -> Self {
        Self {
            durable_name: name.clone(),
            name,
            deliver_policy: "all".into(),
            ack_policy: Ack::Explicit.name().into(),
            ack_wait: nanoseconds(pipeline.ack_wait.0),
            max_deliver: -1,
            max_ack_pending: pipeline.max_ack_pending as i64,
            metadata: [(OWNER.into(), config.namespace.to_string())].into(),
            ..Self::default()
        }
    }
}

/// The consumer through which hosts share a pipeline's replays.
pub fn replay_reader(config: &Config, name: &str, pipeline: &Pipeline) -> ConsumerConfig {
    let own = ConsumerConfig::own(config, name.into(), pipeline);
    ConsumerConfig {
        filter_subject: config.namespace.replay_subject(name, "*"),
        max_ack_pending: -1,
        ..own
    }
}

pub fn creation(stream: &str, settings: &ConsumerConfig, caution: Option<String>) -> Step {
    Step::Create {
        what: format!("consumer `{}` of stream {stream}", settings.name),
        call: format!("CONSUMER.CREATE.{stream}.{}", settings.name),
        body: json!({ "stream_name": stream, "config": settings, "action": "create" }),
        caution,
    }
}

impl ConsumerSpec<'_> {
    pub fn what(&self) -> String {
        format!(
            "consumer `{}` of stream {}",
            self.pipeline.consumer(self.name),
            self.pipeline.stream
        )
    }

    pub fn settings(&self, start: Start) -> ConsumerConfig {
        let pipeline = self.pipeline;
        let mut settings =
            ConsumerConfig::own(self.config, pipeline.consumer(self.name).into(), pipeline);
        settings.metadata.extend([
            (PIPELINE.into(), self.name.into()),
            (START.into(), pipeline.start.to_string()),
        ]);
        settings.ack_policy = pipeline.ack.name().into();
        if pipeline.ack == Ack::None {
            (settings.ack_wait, settings.max_ack_pending) = (0, 0);
        }
        if pipeline.mode == Mode::Ephemeral {
            // A host that stops deletes it. This is for one that dies.
            settings.durable_name.clear();
            settings.inactive_threshold =
                nanoseconds(pipeline.ack_wait.0.max(Duration::from_secs(5)));
        }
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

    /// `source` is given where the consumer is new, and not one that is made again.
    pub fn creation(&self, start: Start, source: Option<&StreamInfo>) -> Step {
        let is_replay = |source: &&StreamInfo| {
            let (state, is_kept) = (&source.state, source.config.retention == Retention::Limits);
            is_kept
                && start == Start::All
                && self.pipeline.mode == Mode::Durable
                && state.messages > 0
                && state.consumer_count > 0
        };
        let caution = source.filter(is_replay).map(|source| {
            let stored = text::count(source.state.messages, "stored message");
            format!("it begins with the first of {stored}; a renamed pipeline needs its old name as `consumer` not to run them again")
        });
        creation(&self.pipeline.stream, &self.settings(start), caution)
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
                return refuse("was not made by Caddis, which will not edit it; mode = \"adopt\" takes it as it is".into());
            }
            _ => {}
        }
        if old.ack_policy != wanted.ack_policy {
            return refuse(format!(
                "has ack = {}, and the file asks for {}, but that cannot change",
                old.ack_policy, wanted.ack_policy
            ));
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
        if let Some(change) = difference::subjects(old, &wanted) {
            if !self.config.provision {
                return refuse(format!(
                    "needs a change of {change}, and Caddis edits nothing with provision = false"
                ));
            }
            let (from, to) = (old.filters(), wanted.filters());
            if let Some(sequence) = self.first_skipped(live, &from, &to, broker).await? {
                return refuse(format!(
                    "could skip messages, such as number {sequence}, by a change of {change}"
                ));
            }
            changes.push(change);
        }
        changes.extend(difference::tuning(old, &wanted).into_iter().map(|(_, change)| change));
        if changes.is_empty() || !self.config.provision {
            check_hazards(self.pipeline, live)?;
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
        let call = format!("CONSUMER.CREATE.{}.{}", live.stream_name, live.name);
        Ok(Step::Update { what: self.what(), call, body, changes })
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
        // The server may have looked ahead as far as the next message that the old filters match.
        let mut reached = u64::MAX;
        for filter in from {
            reached = reached
                .min(first(filter, live.delivered.stream_seq + 1).await?.unwrap_or(u64::MAX));
        }
        for added in to.iter().filter(|filter| !subject::any_covers(from, filter)) {
            if let Some(sequence) = first(added, 1).await?.filter(|found| *found < reached) {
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
pub fn check_hazards(pipeline: &Pipeline, live: &ConsumerInfo) -> Result<(), Blocker> {
    let (config, ack) = (&live.config, pipeline.ack.name());
    let hazard = if !config.deliver_subject.is_empty() {
        "is a push consumer, and Caddis only pulls".into()
    } else if config.ack_policy != ack {
        format!("has ack policy `{}` in place of `{ack}`", config.ack_policy)
    } else if config.max_deliver > 0 && pipeline.mode != Mode::Adopt {
        format!(
            "has max_deliver = {} in place of -1, so the broker would give up on messages",
            config.max_deliver
        )
    } else if config.headers_only {
        "delivers headers only".into()
    } else if pipeline.order == Some(Order::Strict) && config.max_ack_pending != 1 {
        format!("has max_ack_pending = {}, and order = \"strict\" needs 1", config.max_ack_pending)
    } else if pipeline.needs_every_pending()
        && live.max_ack_pending().is_none_or(|most| most > MAX_PENDING_FOR_ONE_HOST)
    {
        format!(
            "has max_ack_pending = {}, and an order key or ack = \"all\" needs 1 to {MAX_PENDING_FOR_ONE_HOST}",
            config.max_ack_pending
        )
    } else {
        return Ok(());
    };
    Err(BlockerKind::Conflict.because(format!(
        "consumer `{}` of stream {} {hazard}; correct it, or give the pipeline another `consumer` name",
        live.name, live.stream_name
    )))
}

//! A pipeline's durable consumer, and which changes to it are safe.

use std::time::Duration;

use serde_json::json;

use super::advice::replacement;
use super::{Resource, Step, difference};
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
        resource: Resource::consumer(stream, &settings.name),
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

    /// For a consumer that is new, and not one that is made again.
    pub fn caution(&self, source: &StreamInfo) -> Option<String> {
        let is_replay = source.config.retention == Retention::Limits
            && self.pipeline.start == Start::All
            && self.pipeline.mode == Mode::Durable
            && source.state.messages > 0
            && source.state.consumer_count > 0;
        is_replay.then(|| {
            let stored = text::count(source.state.messages, "stored message");
            format!(
                "it begins with the first of {stored}; if you renamed the pipeline, set \
                 `consumer` to its old name, or those messages run again"
            )
        })
    }

    pub async fn change(
        &self,
        live: &ConsumerInfo,
        wanted: ConsumerConfig,
        retention: Retention,
        broker: &Broker,
    ) -> Result<Step, Blocker> {
        let old = &live.config;
        let refuse_with = |problem: String, first_way: &str, skipped| {
            let way = replacement(self.pipeline, live, retention, skipped);
            Err(BlockerKind::Conflict
                .because(format!("{} {problem}. {first_way}, or {way}", self.what())))
        };
        let refuse = |problem| refuse_with(problem, "Undo the change in the config", None);
        match old.metadata.get(OWNER) {
            Some(owner) if *owner != wanted.metadata[OWNER] => {
                let way = format!("Set `namespace = \"{owner}\"`");
                return refuse_with(format!("belongs to namespace `{owner}`"), &way, None);
            }
            None if self.config.provision => {
                let problem = "was not made by Caddis, which will not edit it".into();
                return refuse_with(problem, "Use it unchanged with mode = \"adopt\"", None);
            }
            _ => {}
        }
        if old.ack_policy != wanted.ack_policy {
            return refuse(format!(
                "has ack = {}, and the file asks for {}, but a consumer's ack policy cannot change",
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
                    "has start = {was}, and the file asks for {now}, but the start of an existing \
                     consumer cannot change"
                ));
            }
        }

        let (mut next, mut changes) = (old.clone(), Vec::new());
        if let Some(change) = difference::subjects(old, &wanted) {
            if !self.config.provision {
                return refuse(format!(
                    "needs a change of {change}, and Caddis edits nothing with provision = false"
                ));
            }
            let (from, to) = (old.filters(), wanted.filters());
            if let Some(sequence) = self.first_skipped(live, &from, &to, broker).await? {
                let problem = format!(
                    "could skip messages, such as number {sequence}, by a change of {change}"
                );
                return refuse_with(problem, "Undo the change in the config", Some(sequence));
            }
            // A host looks at the consumer before it runs such a message, and others would overtake it.
            if let Some(Order::By(_)) = self.pipeline.order
                && let Some(added) = old.first_unwanted(&to)
            {
                return refuse(format!(
                    "cannot add the filter `{added}` without breaking the order of keys"
                ));
            }
            next.take_filters_of(&wanted);
            changes.push(change);
        } else if let (None, Some(wide)) = (old.widened_filters(), wanted.widened_filters()) {
            next.take_filters_of(&wanted);
            changes.push(format!(
                "filters to {wide:?}, so that a purge of one subject does not make it skip the \
                 messages of the others"
            ));
        }
        changes.extend(difference::tuning(old, &wanted).into_iter().map(|(_, change)| change));
        if changes.is_empty() || !self.config.provision {
            check_hazards(self.pipeline, live, retention)?;
            return Ok(if changes.is_empty() {
                Step::Nothing
            } else {
                Step::Leave { what: self.what(), changes }
            });
        }
        (next.ack_wait, next.max_ack_pending) = (wanted.ack_wait, wanted.max_ack_pending);
        (next.max_deliver, next.backoff) = (wanted.max_deliver, wanted.backoff);
        let body =
            json!({ "stream_name": &*self.pipeline.stream, "config": next, "action": "update" });
        let call = format!("CONSUMER.CREATE.{}.{}", live.stream_name, live.name);
        let resource = Resource::consumer(&live.stream_name, &live.name);
        Ok(Step::Update { resource, what: self.what(), call, body, changes })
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
            let found = broker
                .stored_position(&self.pipeline.stream, Lookup::Next { filter, from })
                .await?;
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

/// Refuses settings under which pulling could lose a message, or would get none.
pub fn check_hazards(
    pipeline: &Pipeline,
    live: &ConsumerInfo,
    retention: Retention,
) -> Result<(), Blocker> {
    let Some(Hazard { problem, can_be_edited }) = hazard(pipeline, live) else { return Ok(()) };
    let (stream, name) = (&live.stream_name, &live.name);
    let edit = if can_be_edited {
        format!("correct it with `nats consumer edit {stream} {name}`, or ")
    } else {
        String::new()
    };
    let way = replacement(pipeline, live, retention, None);
    Err(BlockerKind::Conflict
        .because(format!("consumer `{name}` of stream {stream} {problem}; {edit}{way}")))
}

pub struct Hazard {
    problem: String,
    can_be_edited: bool,
}

pub fn hazard(pipeline: &Pipeline, live: &ConsumerInfo) -> Option<Hazard> {
    let (config, ack) = (&live.config, pipeline.ack.name());
    let fixed = |problem| Some(Hazard { problem, can_be_edited: false });
    let editable = |problem| Some(Hazard { problem, can_be_edited: true });
    let pending = config.max_ack_pending;
    if !config.deliver_subject.is_empty() {
        fixed("is a push consumer, and Caddis only pulls".into())
    } else if config.ack_policy != ack {
        fixed(format!("has ack policy `{}` in place of `{ack}`", config.ack_policy))
    } else if config.rest.get("priority_policy").is_some_and(|policy| policy != "none") {
        fixed("has priority groups, which Caddis does not support".into())
    } else if config.max_deliver > 0 && pipeline.mode != Mode::Adopt {
        editable(format!(
            "has max_deliver = {} in place of -1, so the broker would give up on messages",
            config.max_deliver
        ))
    } else if config.headers_only {
        editable("delivers headers only".into())
    } else if pipeline.order == Some(Order::Strict) && pending != 1 {
        editable(format!("has max_ack_pending = {pending}, and order = \"strict\" needs 1"))
    } else if pipeline.needs_every_pending()
        && live.max_ack_pending().is_none_or(|most| most > MAX_PENDING_FOR_ONE_HOST)
    {
        editable(format!(
            "has max_ack_pending = {pending}, and an order key or ack = \"all\" needs 1 to {MAX_PENDING_FOR_ONE_HOST}"
        ))
    } else {
        None
    }
}

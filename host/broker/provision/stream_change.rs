//! Which changes to a stream are safe.

use serde_json::json;

use super::stream::StreamSpec;
use crate::broker::StreamInfo;
use crate::broker::resources::{OWNER, StreamConfig, duration, limit};
use crate::config::{Config, Discard, Retention};
use crate::model::{Blocker, BlockerKind, subject, text};

impl StreamSpec {
    /// The config that the stream is to have, and what differs in it.
    pub fn change(
        &self,
        live: &StreamInfo,
        file: &Config,
    ) -> Result<(StreamConfig, Vec<String>), Blocker> {
        let wanted = &self.config;
        let is_ours =
            live.config.metadata.get(OWNER).is_some_and(|owner| owner == file.namespace.as_str());
        let mut diff = Diff {
            spec: self,
            may_edit: is_ours && file.provision,
            applied: Vec::new(),
            refused: Vec::new(),
        };
        let (old, mut next) = (&live.config, live.config.clone());
        let widens = |old: i64, new: i64| {
            limit(new).is_none_or(|new| limit(old).is_some_and(|old| new >= old))
        };
        let amount =
            |value: &i64| limit(*value).map_or("no limit".into(), |value| value.to_string());
        let time = |value: &i64| {
            if *value > 0 {
                text::duration(duration(*value)).to_string()
            } else {
                "no limit".into()
            }
        };

        let mut subjects = wanted.subjects.clone();
        next.subjects.sort();
        subjects.sort();
        let keeps_all = old.subjects.iter().all(|subject| subject::any_covers(&subjects, subject));
        diff.field("subjects", &mut next.subjects, subjects, keeps_all, word);
        diff.field("retention", &mut next.retention, wanted.retention, false, word);
        diff.field("storage", &mut next.storage, wanted.storage, false, word);
        diff.field(
            "discard",
            &mut next.discard,
            wanted.discard,
            wanted.discard == Discard::New,
            word,
        );
        diff.field(
            "replicas",
            &mut next.num_replicas,
            wanted.num_replicas,
            wanted.num_replicas > old.num_replicas,
            word,
        );
        diff.field(
            self.age_key,
            &mut next.max_age,
            wanted.max_age,
            widens(old.max_age, wanted.max_age),
            time,
        );
        // A stream that refuses new messages when it is full deletes nothing to meet a limit.
        let refuses = next.discard == Discard::New;
        let holds = |old, new: i64, used: u64| widens(old, new) || refuses && used <= new as u64;
        let is_safe = holds(old.max_msgs, wanted.max_msgs, live.state.messages);
        diff.field("max_messages", &mut next.max_msgs, wanted.max_msgs, is_safe, amount);
        // Hosts keep a store of timers within its size, and need a moment to learn of a lower one.
        let is_half_empty = old.has_schedules() && live.state.bytes <= wanted.max_bytes as u64 / 2;
        let is_safe = holds(old.max_bytes, wanted.max_bytes, live.state.bytes)
            || self.store.is_some() && is_half_empty;
        diff.field("max_bytes", &mut next.max_bytes, wanted.max_bytes, is_safe, amount);
        let history = wanted.max_msgs_per_subject;
        let is_safe = history > 0 && widens(old.max_msgs_per_subject, history);
        diff.field("history", &mut next.max_msgs_per_subject, history, is_safe, amount);
        diff.field(
            "duplicate_window",
            &mut next.duplicate_window,
            wanted.duplicate_window,
            self.states("duplicate_window"),
            time,
        );
        diff.field(
            "description",
            &mut next.description,
            wanted.description.clone(),
            self.states("description"),
            word,
        );

        if diff.refused.is_empty() {
            return Ok((next, diff.applied));
        }
        let why = match (file.provision, is_ours) {
            (false, _) => "Caddis edits nothing with provision = false",
            (_, false) => "Caddis does not edit a stream that it did not make",
            _ => "that change could lose messages",
        };
        Err(BlockerKind::Conflict.because(format!(
            "{} differs from the file: {}; {why}. {}",
            self.what,
            diff.refused.join("; "),
            self.way_forward(old, file)
        )))
    }

    fn way_forward(&self, live: &StreamConfig, file: &Config) -> String {
        let (wanted, name) = (&self.config, &self.config.name);
        let is_queue = |config: &StreamConfig| config.retention == Retention::Workqueue;
        let is_fixed = self.states("storage") && wanted.storage != live.storage
            || self.states("retention") && is_queue(wanted) != is_queue(live);
        let change = if is_fixed {
            format!(
                "delete the stream and all its messages with `nats stream rm {name}`, since NATS \
                 cannot change that setting of an existing stream"
            )
        } else {
            format!("change the stream yourself with `nats stream edit {name}`")
        };
        // Of its own streams and of buckets, Caddis needs these settings whatever the file says.
        let is_beyond_file = !file.streams.contains_key(&**name)
            && (wanted.subjects != live.subjects
                || self.states("max_age") && wanted.max_age == 0 && live.max_age > 0
                || self.states("retention") && wanted.retention != live.retention
                || self.states("discard") && wanted.discard != live.discard);
        if is_beyond_file {
            format!("Caddis needs that setting, so {change}")
        } else {
            format!("Make the file match the stream, or {change}")
        }
    }
}

fn word<T: serde::Serialize>(value: &T) -> String {
    json!(value).to_string()
}

struct Diff<'a> {
    spec: &'a StreamSpec,
    may_edit: bool,
    applied: Vec<String>,
    refused: Vec<String>,
}

impl Diff<'_> {
    /// A key that the file leaves out returns to its default if that is safe, and otherwise stays.
    fn field<T: PartialEq>(
        &mut self,
        key: &str,
        live: &mut T,
        wanted: T,
        is_safe: bool,
        show: impl Fn(&T) -> String,
    ) {
        if *live == wanted {
            return;
        }
        if is_safe && self.may_edit {
            self.applied.push(format!("{key} from {} to {}", show(live), show(&wanted)));
            *live = wanted;
        } else if self.spec.states(key) {
            self.refused.push(format!(
                "its {key} is {}, and the file asks for {}",
                show(live),
                show(&wanted)
            ));
        }
    }
}

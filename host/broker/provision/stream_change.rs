//! Which changes to a stream are safe.

use serde_json::json;

use super::Step;
use super::stream::StreamSpec;
use crate::broker::StreamInfo;
use crate::broker::resources::{OWNER, duration, limit};
use crate::config::{Config, Discard};
use crate::model::{Blocker, BlockerKind, subject, text};

impl StreamSpec {
    pub fn change(&self, live: &StreamInfo, file: &Config) -> Result<Step, Blocker> {
        let (wanted, name) = (&self.config, &self.config.name);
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
        // A stream that refuses new messages when it is full deletes nothing to meet a limit.
        let holds = |old, new: i64, used: u64| {
            widens(old, new) || wanted.discard == Discard::New && used <= new as u64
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
        let is_safe = holds(old.max_msgs, wanted.max_msgs, live.state.messages);
        diff.field("max_messages", &mut next.max_msgs, wanted.max_msgs, is_safe, amount);
        let is_safe = holds(old.max_bytes, wanted.max_bytes, live.state.bytes);
        diff.field("max_bytes", &mut next.max_bytes, wanted.max_bytes, is_safe, amount);
        let history = wanted.max_msgs_per_subject;
        let is_safe = history > 0 && widens(old.max_msgs_per_subject, history);
        diff.field("history", &mut next.max_msgs_per_subject, history, is_safe, amount);
        let is_stated = |key| self.stated.contains(&key);
        diff.field(
            "duplicate_window",
            &mut next.duplicate_window,
            wanted.duplicate_window,
            is_stated("duplicate_window"),
            time,
        );
        diff.field(
            "description",
            &mut next.description,
            wanted.description.clone(),
            is_stated("description"),
            word,
        );

        let what = self.what.clone();
        if !diff.refused.is_empty() {
            let why = match (file.provision, is_ours) {
                (false, _) => "Caddis edits nothing with provision = false",
                (_, false) => "Caddis does not edit a stream that it did not make",
                _ => "that change could lose messages",
            };
            return Err(BlockerKind::Conflict.because(format!(
                "{what} differs from the file: {}; {why}. Make the file match the stream, or change the stream \
                 yourself, with `nats stream edit {name}` or by making a new one",
                diff.refused.join("; ")
            )));
        }
        if diff.applied.is_empty() {
            return Ok(Step::Nothing);
        }
        Ok(Step::Update {
            what,
            call: format!("STREAM.UPDATE.{name}"),
            body: json!(next),
            changes: diff.applied,
        })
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
        } else if self.spec.stated.contains(&key) {
            self.refused.push(format!(
                "its {key} is {}, and the file asks for {}",
                show(live),
                show(&wanted)
            ));
        }
    }
}

//! The streams that a config asks for, and which changes to them are safe.

use std::time::Duration;

use serde_json::json;

use super::Step;
use crate::broker::StreamInfo;
use crate::broker::kv::{bucket_stream, key_subject};
use crate::broker::resources::{OWNER, StreamConfig, duration, limit, nanoseconds};
use crate::config::{Bucket, Config, Discard, Period, Pipeline, Retention, Size, Stream};
use crate::model::{Blocker, BlockerKind, subject, text};

const DEFAULT_WINDOW: Duration = Duration::from_secs(120);
/// Long enough for a crash and a takeover between a dead letter and its term.
const DEAD_LETTER_WINDOW: Duration = Duration::from_secs(600);

pub struct StreamSpec {
    pub config: StreamConfig,
    /// The keys that the file sets or Caddis depends on. The others have their defaults.
    stated: Vec<&'static str>,
}

/// The most replicas that the file gives a source stream.
pub fn declared_replicas(config: &Config) -> u64 {
    let sources =
        config.pipelines.values().filter_map(|pipeline| config.streams.get(&pipeline.stream));
    sources.filter_map(|stream| stream.replicas).max().unwrap_or(1)
}

/// Every stream, or those that `user` touches.
pub fn specs(config: &Config, user: Option<&Pipeline>, source_replicas: u64) -> Vec<StreamSpec> {
    let streams = config.streams.iter().filter(|(name, stream)| {
        user.is_none_or(|user| {
            user.stream == **name || subject::any_overlap(&stream.subjects, &user.allow.publish)
        })
    });
    let buckets = config
        .buckets
        .iter()
        .filter(|(name, _)| user.is_none_or(|user| user.allow.has_bucket(name)));
    let mut specs: Vec<StreamSpec> =
        streams.map(|(name, stream)| StreamSpec::declared(name, stream)).collect();
    specs.extend(buckets.map(|(name, bucket)| StreamSpec::bucket(name, bucket)));
    specs.extend(StreamSpec::dead_letters(config, source_replicas));
    for spec in &mut specs {
        spec.config.metadata.insert(OWNER.into(), config.namespace.to_string());
    }
    specs
}

impl StreamSpec {
    fn new(name: String, subjects: Vec<String>) -> Self {
        let config = StreamConfig {
            name,
            subjects,
            num_replicas: 1,
            max_msgs: -1,
            max_bytes: -1,
            max_msgs_per_subject: -1,
            max_msg_size: -1,
            duplicate_window: nanoseconds(DEFAULT_WINDOW),
            ..StreamConfig::default()
        };
        Self { config, stated: vec!["subjects"] }
    }

    fn state<T>(
        &mut self,
        key: &'static str,
        value: Option<T>,
        field: impl FnOnce(&mut StreamConfig) -> &mut T,
    ) {
        if let Some(value) = value {
            *field(&mut self.config) = value;
            self.stated.push(key);
        }
    }

    fn state_limits(
        &mut self,
        replicas: Option<u64>,
        max_age: Option<Period>,
        max_bytes: Option<Size>,
    ) {
        self.state("replicas", replicas, |c| &mut c.num_replicas);
        self.state("max_bytes", max_bytes.map(|size| size.0 as i64), |c| &mut c.max_bytes);
        let max_age = max_age.map(|age| nanoseconds(age.0)).filter(|age| *age > 0);
        self.state("max_age", max_age, |c| &mut c.max_age);
        self.config.duplicate_window =
            self.config.duplicate_window.min(max_age.unwrap_or(i64::MAX));
    }

    fn declared(name: &str, stream: &Stream) -> Self {
        let mut spec =
            Self::new(name.into(), stream.subjects.iter().map(ToString::to_string).collect());
        spec.state("retention", stream.retention, |c| &mut c.retention);
        // Where a stream holds only unhandled messages, evicting one would lose it.
        if spec.config.retention != Retention::Limits {
            spec.config.discard = Discard::New;
        }
        spec.state_limits(stream.replicas, stream.max_age, stream.max_bytes);
        spec.state("storage", stream.storage, |c| &mut c.storage);
        spec.state("discard", stream.discard, |c| &mut c.discard);
        spec.state("max_messages", stream.max_messages.map(|most| most as i64), |c| {
            &mut c.max_msgs
        });
        spec.state("duplicate_window", stream.duplicate_window.map(|w| nanoseconds(w.0)), |c| {
            &mut c.duplicate_window
        });
        spec.state("description", stream.description.clone(), |c| &mut c.description);
        spec
    }

    fn bucket(name: &str, bucket: &Bucket) -> Self {
        let mut spec = Self::new(bucket_stream(name), vec![key_subject(name, ">")]);
        (spec.config.discard, spec.config.max_msgs_per_subject) = (Discard::New, 1);
        spec.config.rest.extend(
            ["allow_rollup_hdrs", "deny_delete", "allow_direct"]
                .map(|flag| (flag.into(), true.into())),
        );
        spec.state_limits(bucket.replicas, bucket.ttl, None);
        spec.state("history", bucket.history.map(|most| most as i64), |c| {
            &mut c.max_msgs_per_subject
        });
        spec
    }

    fn dead_letters(config: &Config, source_replicas: u64) -> [Self; 2] {
        let (namespace, dlq) = (&config.namespace, &config.dlq);
        let own = |name: String, subjects: String, description: &str, max_age: Option<Period>| {
            let mut spec = Self::new(name, vec![subjects]);
            spec.config.description = description.into();
            spec.config.num_replicas = source_replicas;
            spec.config.duplicate_window = nanoseconds(DEAD_LETTER_WINDOW);
            spec.state("retention", Some(Retention::Limits), |c| &mut c.retention);
            spec.state("discard", Some(Discard::New), |c| &mut c.discard);
            spec.state_limits(dlq.replicas, max_age, dlq.max_bytes);
            spec
        };
        let letters = own(
            namespace.dead_letter_stream(),
            namespace.dead_letter_subject("*"),
            "Caddis dead letters",
            dlq.max_age,
        );
        // Parts are stored before their letter, and must outlive it.
        let longer = dlq.max_age.map(|age| Period(2 * age.0));
        let mut parts = own(
            namespace.parts_stream(),
            namespace.parts_subject(">"),
            "Parts of large Caddis dead letters",
            longer,
        );
        // A part that is written again replaces itself.
        parts.config.max_msgs_per_subject = 1;
        [letters, parts]
    }

    pub fn creation(&self) -> Step {
        let name = &self.config.name;
        Step::Create {
            what: format!("stream {name}"),
            call: format!("STREAM.CREATE.{name}"),
            body: json!(self.config),
        }
    }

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
            "max_age",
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

        let what = format!("stream {name}");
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

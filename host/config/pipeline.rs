//! The `[pipelines.NAME]` table.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::stores::{switch, switch_schema};
use super::values::{ANY, between, causes_among};
use super::{
    Ack, Allow, Batch, Dedupe, Filter, Key, Mode, Order, Period, Rate, Redrive, Setting, Size,
    StateSettings, StreamName, TimerSettings,
};
use crate::model::{Cause, SharedConsumer, subject};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [pipelines.price]")]
pub struct Pipeline {
    /// The path of the .wasm component, relative to this file. With `deploy`, it is used only until
    /// the first deploy.
    pub handler: Option<PathBuf>,
    /// Lets `caddis deploy` replace the handler on running hosts.
    #[serde(default)]
    pub deploy: bool,
    /// The stream to read. Leave it out with mode = "core".
    #[serde(default)]
    pub stream: StreamName,
    /// The consumer's filter subjects. By default the pipeline reads the whole stream.
    #[serde(default)]
    pub subjects: Vec<Filter>,
    /// The name of the durable consumer, or of the queue group with mode = "core". The default is
    /// the pipeline's name.
    pub(super) consumer: Option<StreamName>,
    /// Which kind of consumer or subscription the pipeline reads from.
    #[serde(default)]
    pub mode: Mode,
    /// The deliver policy of a new consumer: "all", "new", "last", "last-per-subject", a sequence
    /// or a time.
    #[serde(default)]
    pub start: Start,
    /// The consumer's ack policy.
    #[serde(default)]
    pub ack: Ack,
    /// How soon the broker redelivers the messages of a host that has died. It does not limit how
    /// long a handler may run.
    #[serde(default = "seconds::<30>")]
    pub ack_wait: Period,
    /// The most unacked messages over all hosts, including those that wait for a retry.
    #[serde(default = "number::<20_000>", deserialize_with = "between::<_, _, 1, 10_000_000>")]
    #[schemars(range(min = 1, max = 10_000_000))]
    pub max_ack_pending: usize,
    /// How many calls of the handler run at once on each host.
    #[serde(default = "number::<16>", deserialize_with = "between::<_, _, 1, 2_000>")]
    #[schemars(range(min = 1, max = 2_000))]
    pub concurrency: usize,
    /// Whether each call starts with a "fresh" instance of the handler, or may "reuse" one with its
    /// memory.
    #[serde(default)]
    pub(super) instance: Instance,
    /// Runs messages in stream order: "strict" for all of them, or { key = "..." } for those with
    /// the same key.
    pub order: Option<Order>,
    /// Divides the keys into this many partitions, so that several hosts can work on them.
    #[serde(default, deserialize_with = "super::partitions::count")]
    #[schemars(range(min = 1, max = 256))]
    pub partitions: Option<u16>,
    /// The file's layout, while the pipeline has to run by another.
    #[serde(skip)]
    pub next_layout: Option<super::Layout>,
    /// Keeps a value for each order key. Each message changes that value exactly once.
    #[serde(default, deserialize_with = "switch")]
    #[schemars(schema_with = "switch_schema::<StateSettings>")]
    pub state: Option<StateSettings>,
    /// Lets the handler delay an output, and set reminders that call it again later.
    #[serde(default, deserialize_with = "switch")]
    #[schemars(schema_with = "switch_schema::<TimerSettings>")]
    pub timers: Option<TimerSettings>,
    /// Limits each key separately, so that a slow key does not delay the others.
    pub per_key: Option<super::PerKey>,
    /// Skips a message if one with the same key was handled before.
    pub dedupe: Option<Dedupe>,
    /// With `allow.sql`, commits the transaction only once for each message, or once for each key.
    #[serde(default, deserialize_with = "switch")]
    #[schemars(schema_with = "switch_schema::<super::Once>")]
    pub once: Option<super::Once>,
    /// Gives the handler several messages in one call.
    pub batch: Option<Batch>,
    /// The most messages that all hosts together handle in a period, evenly spaced.
    pub rate: Option<Rate>,
    /// The most messages that each host handles in a period, evenly spaced.
    pub rate_per_host: Option<Rate>,
    /// Replays dead letters automatically, after growing delays.
    pub redrive: Option<Redrive>,
    /// The time, memory and computing that one call of the handler may use.
    #[serde(default)]
    pub limits: Limits,
    /// How often a failed message is tried again, and after which delays.
    #[serde(default)]
    pub retry: Retry,
    /// The subjects, buckets, databases and HTTP origins that the handler may use. All others are
    /// denied.
    #[serde(default)]
    pub allow: Allow,
    /// Settings of your own, which the handler reads as text.
    #[serde(default)]
    pub(super) config: BTreeMap<String, Setting>,
}

fn seconds<const N: u64>() -> Period {
    Period::from_secs(N)
}

fn number<const N: usize>() -> usize {
    N
}

impl Pipeline {
    /// The consumer's name, for the pipeline called `name`.
    pub fn consumer<'a>(&'a self, name: &'a str) -> &'a str {
        self.consumer.as_deref().unwrap_or(name)
    }

    /// The consumer that all its hosts read, if they share one.
    pub fn shared_consumer(&self, name: &str) -> Option<SharedConsumer> {
        matches!(self.mode, Mode::Durable | Mode::Adopt).then(|| SharedConsumer {
            stream: self.stream.to_string(),
            name: self.consumer(name).into(),
        })
    }

    /// Whether a failed message can come again.
    pub fn has_retries(&self) -> bool {
        self.mode != Mode::Core && self.ack != Ack::None
    }

    /// Keeping order by key, or acking a prefix, is safe only for a host that holds every pending
    /// message of its consumer.
    pub fn needs_every_pending(&self) -> bool {
        self.ack == Ack::All || self.key().is_some()
    }

    /// Whether hosts must agree on one of them to be active.
    pub fn has_one_active_host(&self) -> bool {
        self.needs_every_pending() && self.mode == Mode::Durable
    }

    /// Each setting whose key is a token that no message of a stream with these subjects can have,
    /// and that problem in words.
    pub fn keys_beyond(&self, stored: &[impl AsRef<str>]) -> Vec<(&'static str, String)> {
        let filters = Vec::from_iter(self.subjects.iter().map(|filter| &**filter));
        let filters = if filters.is_empty() { vec![">"] } else { filters };
        let shared =
            |filter| stored.iter().filter_map(move |s| subject::intersection(filter, s.as_ref()));
        let read: Vec<String> = filters.into_iter().flat_map(shared).collect();
        let is_too_short = |index: usize| {
            !read.is_empty()
                && read.iter().all(|it| it.split('.').nth(index).is_none() && !it.ends_with('>'))
        };
        let order =
            self.key().map(|key| (if self.order.is_some() { "order" } else { "per_key" }, key));
        let dedupe = self.dedupe.as_ref().map(|dedupe| ("dedupe", &dedupe.key));
        let problem = |(setting, key): (&'static str, &Key)| {
            matches!(key, Key::Token(index) if is_too_short(*index)).then(|| {
                (
                    setting,
                    format!(
                        "no message has the key `{key}`, since the subjects are {}",
                        read.join(", ")
                    ),
                )
            })
        };
        let once = self.once.as_ref().map(|once| ("once", &once.key));
        order.into_iter().chain(dedupe).chain(once).filter_map(problem).collect()
    }

    pub fn batch_size(&self) -> usize {
        self.batch.map_or(1, |batch| batch.size)
    }

    pub fn reuses_instances(&self) -> bool {
        self.instance == Instance::Reuse
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Instance {
    #[default]
    Fresh,
    Reuse,
}

/// Where a new consumer begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub enum Start {
    #[default]
    All,
    New,
    Last,
    LastPerSubject,
    Sequence(u64),
    Time(Timestamp),
}

impl TryFrom<Value> for Start {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let written = match value {
            Value::String(text) => text,
            Value::Datetime(time) => time.to_string(),
            other => other.to_string(),
        };
        let words = [Self::All, Self::New, Self::Last, Self::LastPerSubject];
        if let Some(word) = words.into_iter().find(|word| word.to_string() == written) {
            Ok(word)
        } else if let Ok(sequence @ 1..) = written.parse() {
            Ok(Self::Sequence(sequence))
        } else if let Ok(time) = written.parse() {
            Ok(Self::Time(time))
        } else {
            Err(format!(
                "`{written}` is not a place to start; write \"all\", \"new\", \"last\", \
                 \"last-per-subject\", a sequence from 1, or a time with its zone, such as \
                 2026-01-31T09:00:00Z"
            ))
        }
    }
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::New => f.write_str("new"),
            Self::Last => f.write_str("last"),
            Self::LastPerSubject => f.write_str("last-per-subject"),
            Self::Sequence(sequence) => sequence.fmt(f),
            Self::Time(time) => time.fmt(f),
        }
    }
}

/// What one call may use.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Limits {
    /// How much one call may compute. One WebAssembly instruction uses about one unit.
    #[serde(deserialize_with = "between::<_, _, 1, ANY>")]
    #[schemars(range(min = 1))]
    pub fuel: u64,
    /// The most memory that one instance of the handler may use.
    pub memory: Size,
    /// How long one call may take, including its waits for I/O. Time spent waiting for a free CPU
    /// core does not count.
    pub timeout: Period,
    /// How long each HTTP request may take.
    pub http_timeout: Period,
    /// How long each request to a NATS service may take.
    pub request_timeout: Period,
    /// How many pipelines a message and its outputs may pass through. This stops publish loops.
    #[serde(deserialize_with = "between::<_, _, 1, 1_000_000_000>")]
    #[schemars(range(min = 1))]
    pub hops: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            fuel: 10_000_000_000,
            memory: Size(128 << 20),
            timeout: Period::from_secs(20),
            http_timeout: Period::from_secs(10),
            request_timeout: Period::from_secs(5),
            hops: 64,
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Retry {
    /// How often a message is tried before it becomes a dead letter. It takes the place of
    /// max_deliver.
    #[serde(deserialize_with = "between::<_, _, 1, 1_000_000_000>")]
    #[schemars(range(min = 1))]
    pub max_attempts: u32,
    /// How often a message is tried while the handler returns `unavailable` for it, and other
    /// messages succeed.
    #[serde(deserialize_with = "between::<_, _, 1, 1_000_000_000>")]
    #[schemars(range(min = 1))]
    pub max_unavailable_attempts: u32,
    /// The delay before the second attempt.
    pub initial_delay: Period,
    /// Each delay is this many times as long as the one before.
    #[schemars(range(min = 1, max = 1_000))]
    pub factor: f64,
    /// The longest delay between two attempts.
    pub max_delay: Period,
    /// Each delay is shortened at random by up to this fraction.
    #[schemars(range(min = 0, max = 1))]
    pub jitter: f64,
    /// A failure with one of these causes makes a dead letter at once, with no retry.
    #[serde(deserialize_with = "skippable_causes")]
    #[schemars(with = "Vec<String>", extend("items" = { "enum": SKIPPABLE }))]
    pub skip_retries_on: Vec<Cause>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: 10,
            max_unavailable_attempts: 300,
            initial_delay: Period::from_secs(1),
            factor: 2.0,
            max_delay: Period::from_secs(300),
            jitter: 0.2,
            skip_retries_on: vec![Cause::Output],
        }
    }
}

const SKIPPABLE: &[&str] = &["trap", "fuel", "memory", "timeout", "output"];

fn skippable_causes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Cause>, D::Error> {
    causes_among(from, SKIPPABLE)
}

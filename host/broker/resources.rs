//! Streams and consumers as the JetStream API describes them. Fields that Caddis does not know are
//! kept, since an update resets whatever it leaves out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::{Discard, Retention, Storage};
use crate::model::{Amount, ConsumerName, ConsumerSnapshot, Share, StreamSnapshot, subject};

/// Metadata that marks what Caddis made. Its value is the namespace.
pub const OWNER: &str = "caddis.namespace";
/// Metadata with a consumer's filters as the file has them, where the broker has wider ones.
pub const STATED_FILTERS: &str = "caddis.subjects";

pub fn nanoseconds(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos()).unwrap_or(i64::MAX)
}

pub fn duration(nanoseconds: i64) -> Duration {
    Duration::from_nanos(nanoseconds.try_into().unwrap_or(0))
}

/// The API writes "no limit" as 0 or -1.
pub fn limit(value: i64) -> Option<usize> {
    usize::try_from(value).ok().filter(|value| *value > 0)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamConfig {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    pub subjects: Vec<String>,
    pub retention: Retention,
    pub storage: Storage,
    pub discard: Discard,
    pub num_replicas: u64,
    pub max_age: i64,
    pub max_msgs: i64,
    pub max_bytes: i64,
    pub max_msgs_per_subject: i64,
    pub max_msg_size: i64,
    pub duplicate_window: i64,
    pub metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// The most that a stream's consumers may set, which is also what they get by default.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ConsumerLimits {
    pub inactive_threshold: i64,
    pub max_ack_pending: i64,
}

impl StreamConfig {
    pub fn consumer_limits(&self) -> ConsumerLimits {
        let limits = self.rest.get("consumer_limits");
        limits.and_then(|limits| ConsumerLimits::deserialize(limits).ok()).unwrap_or_default()
    }

    pub fn is_on(&self, flag: &str) -> bool {
        self.rest.get(flag).is_some_and(|value| *value == true)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct StreamInfo {
    pub config: StreamConfig,
    pub created: Timestamp,
    pub state: StreamState,
    pub cluster: Option<ClusterInfo>,
    /// The server's time when it answered.
    #[serde(default)]
    pub ts: Timestamp,
    /// Whether a leaf link may lie between it and this process.
    #[serde(skip)]
    pub is_far: bool,
}

impl StreamInfo {
    /// Without one, any replica answers for it, however far behind.
    pub fn has_leader(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| !cluster.leader.is_empty())
    }

    pub fn snapshot(&self, max_payload: usize, share: Share) -> StreamSnapshot {
        let Self { config, state, .. } = self;
        let keeps_acked = config.retention == Retention::Limits;
        // Eviction leaves a stream at its limit, unless acks empty it before anyone looks.
        let is_near = |used: u64, most: i64| {
            limit(most).is_some_and(|most| !keeps_acked || used >= (most - most / 10) as u64)
        };
        let is_at_limit = is_near(state.messages, config.max_msgs)
            || is_near(state.bytes.saturating_add(max_payload as u64), config.max_bytes);
        StreamSnapshot {
            first_sequence: state.first_seq,
            last_sequence: state.last_seq,
            share,
            has_limits: config.max_age > 0
                || config.max_msgs_per_subject > 0
                || config.discard == Discard::Old && (config.max_msgs > 0 || config.max_bytes > 0),
            drops_unwanted: config.retention == Retention::Interest,
            gaps: keeps_acked.then_some(state.num_deleted),
            max_age: (config.max_age > 0).then(|| duration(config.max_age)),
            is_evicting: config.discard == Discard::Old && is_at_limit,
            deletes_from_middle: config.deletes_from_middle().is_some(),
            max_reread: super::read::max_reread(self, max_payload),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct StreamState {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub first_ts: Timestamp,
    pub last_seq: u64,
    pub last_ts: Timestamp,
    pub consumer_count: u64,
    pub num_deleted: u64,
    pub num_subjects: u64,
    /// Sequences, when asked for.
    pub deleted: Vec<u64>,
    /// Counts by subject, when asked for.
    pub subjects: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConsumerConfig {
    pub name: String,
    /// Empty for an ephemeral consumer.
    #[serde(skip_serializing_if = "is_default")]
    pub durable_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub inactive_threshold: i64,
    pub deliver_policy: String,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_seq: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subject: String,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subjects: Vec<String>,
    pub ack_policy: String,
    pub ack_wait: i64,
    pub max_deliver: i64,
    pub max_ack_pending: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub backoff: Vec<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deliver_subject: String,
    #[serde(skip_serializing_if = "is_default")]
    pub headers_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub max_batch: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub max_expires: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub max_bytes: i64,
    pub metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl ConsumerConfig {
    /// What its pipeline reads: sorted, with `>` for the whole stream.
    pub fn filters(&self) -> Vec<String> {
        self.stated_filters().unwrap_or_else(|| self.filters_on_broker())
    }

    /// Those on the broker, if they are wider than what its pipeline reads.
    pub fn widened_filters(&self) -> Option<Vec<String>> {
        self.stated_filters().map(|_| self.filters_on_broker())
    }

    /// An edit by someone else leaves the metadata behind, and it then means nothing.
    fn stated_filters(&self) -> Option<Vec<String>> {
        let stated = self.metadata.get(STATED_FILTERS)?.split(' ');
        let mut wide: Vec<String> = stated.clone().map(subject::widen).collect();
        wide.sort();
        (wide == self.filters_on_broker()).then(|| stated.map(String::from).collect())
    }

    fn filters_on_broker(&self) -> Vec<String> {
        let mut filters = self.filter_subjects.clone();
        filters.extend(Some(self.filter_subject.clone()).filter(|filter| !filter.is_empty()));
        filters.sort();
        if filters.is_empty() { vec![">".into()] } else { filters }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct ConsumerInfo {
    pub stream_name: String,
    pub name: String,
    pub config: ConsumerConfig,
    pub created: Timestamp,
    pub delivered: Progress,
    pub ack_floor: Progress,
    /// Never delivered.
    #[serde(rename = "num_pending")]
    pub backlog: u64,
    /// Delivered and not settled, retries that wait included.
    #[serde(rename = "num_ack_pending")]
    pub unacked: u64,
    #[serde(default)]
    pub paused: bool,
    /// Absent on a single server.
    pub cluster: Option<ClusterInfo>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClusterInfo {
    pub name: String,
    pub leader: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Progress {
    pub consumer_seq: u64,
    pub stream_seq: u64,
    /// Absent if the server has restarted since.
    pub last_active: Option<Timestamp>,
}

impl ConsumerInfo {
    pub fn snapshot(&self) -> ConsumerSnapshot {
        let (config, most) = (&self.config, |value| limit(value).unwrap_or(usize::MAX));
        let name =
            ConsumerName { stream: self.stream_name.as_str().into(), name: self.name.clone() };
        ConsumerSnapshot {
            name: Arc::new(name),
            created: self.created,
            filters: config.filters().into(),
            widened_filters: config.widened_filters().map(Arc::from),
            ack_wait: self.ack_wait(),
            max_deliver: self.max_deliver(),
            max_ack_pending: self.max_ack_pending(),
            max_pull: Amount { messages: most(config.max_batch), bytes: most(config.max_bytes) },
            max_expires: (config.max_expires > 0).then(|| duration(config.max_expires)),
            inactive_threshold: self.inactive_threshold(),
            deliveries: self.delivered.consumer_seq,
            reached: self.delivered.stream_seq,
            rested_at: (self.unacked == 0
                && self.ack_floor.consumer_seq == self.delivered.consumer_seq.max(1))
            .then_some(self.ack_floor.stream_seq),
            floor: self.floor(),
            pending: self.unacked,
            backlog: self.backlog,
            is_paused: self.paused,
        }
    }

    /// The shortest time that the server waits for an ack.
    pub fn ack_wait(&self) -> Duration {
        duration(self.config.backoff.iter().copied().fold(self.config.ack_wait, i64::min))
    }

    pub fn inactive_threshold(&self) -> Option<Duration> {
        (self.config.inactive_threshold > 0).then(|| duration(self.config.inactive_threshold))
    }

    pub fn max_ack_pending(&self) -> Option<usize> {
        limit(self.config.max_ack_pending)
    }

    pub fn max_deliver(&self) -> Option<u32> {
        limit(self.config.max_deliver).map(|most| most.try_into().unwrap_or(u32::MAX))
    }

    /// Everything up to this stream sequence is settled.
    pub fn floor(&self) -> u64 {
        let settled = if self.unacked == 0 { self.delivered } else { self.ack_floor };
        settled.stream_seq.max(self.config.opt_start_seq.saturating_sub(1))
    }

    /// Whether the consumer reads every one of these subjects.
    pub fn reads_all(&self, subjects: &[String]) -> bool {
        let filters = self.config.filters();
        filters == [">"]
            || !subjects.is_empty() && subjects.iter().all(|s| subject::any_covers(&filters, s))
    }
}

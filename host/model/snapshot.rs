//! The broker's state at one moment, as far as it concerns one pipeline.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{Amount, Blocker, SizeLimits, Source};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub consumers: Vec<(Source, ConsumerSnapshot)>,
    pub stream_created: Timestamp,
    /// Read before the consumers. Absent in core mode, and while it has no leader.
    pub stream: Option<StreamSnapshot>,
    /// By `caddis pause`.
    pub is_paused: bool,
    pub paused_keys: super::PausedKeys,
    pub sizes: Arc<SizeLimits>,
    /// The name and the subjects of each stream behind the pipeline's grants, if they were read.
    pub outputs: Option<Vec<(String, Vec<String>)>>,
    /// The host's JetStream domain, where that is known. Empty for none.
    pub domain: Option<String>,
    /// Where the timer stream has a size limit, at which it would evict: the bytes that it may still
    /// take. An eighth of the limit is kept back, for timers that are firing or on their way.
    pub timer_room: Option<u64>,
    /// For a partition: the source had been copied up to this sequence before its consumer was read.
    pub copied_to: u64,
}

/// One look at the broker, for the copier and some partitions.
#[derive(Debug)]
pub struct PartitionsSnapshot {
    pub pipeline: Snapshot,
    /// Read before the consumers.
    pub queue: Option<StreamSnapshot>,
    pub queue_created: Timestamp,
    /// One for each partition that was asked about.
    pub consumers: Vec<Result<ConsumerSnapshot, Blocker>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerName {
    pub stream: Arc<str>,
    pub name: String,
}

#[derive(Clone, Debug, Default)]
pub struct ConsumerSnapshot {
    pub name: Arc<ConsumerName>,
    pub created: Timestamp,
    /// What the pipeline reads.
    pub filters: Arc<[String]>,
    /// What the broker delivers, where that can be more.
    pub widened_filters: Option<Arc<[String]>>,
    pub ack_wait: Duration,
    pub max_deliver: Option<u32>,
    pub max_ack_pending: Option<usize>,
    /// The most that one pull may ask for, and how long it may wait.
    pub max_pull: Amount,
    pub max_expires: Option<Duration>,
    /// The server deletes it once it has heard nothing for this long.
    pub inactive_threshold: Option<Duration>,
    /// The number of its latest delivery.
    pub deliveries: u64,
    /// The highest stream sequence that it has delivered.
    pub reached: u64,
    /// How far it had come at its last ack, if it has delivered nothing since.
    pub rested_at: Option<u64>,
    /// Everything up to this stream sequence is settled.
    pub floor: u64,
    /// Delivered and not settled.
    pub pending: u64,
    /// Never delivered.
    pub backlog: u64,
    /// By `nats consumer pause`.
    pub is_paused: bool,
}

impl ConsumerSnapshot {
    /// A server's restart shifts the time of creation by a moment.
    pub fn was_created_at(&self, time: Timestamp) -> bool {
        self.created.duration_since(time).as_secs() == 0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct StreamSnapshot {
    pub first_sequence: u64,
    pub last_sequence: u64,
    pub share: Share,
    /// Whether it has a limit by which it deletes messages.
    pub has_limits: bool,
    /// Whether it keeps only what some consumer waits for.
    pub drops_unwanted: bool,
    /// How many sequences are missing from its middle. `None` where acks remove messages too.
    pub gaps: Option<u64>,
    pub max_age: Option<Duration>,
    /// Whether a size limit may have been evicting its oldest messages.
    pub is_evicting: bool,
    /// Whether its settings delete messages other than the oldest.
    pub deletes_from_middle: bool,
    /// The weight of the largest message that can be read from it again without cutting a leaf link.
    pub max_reread: Option<usize>,
}

/// How much of a stream a pipeline reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Share {
    All,
    /// Its filters leave subjects out, but the stream has never been seen to hold one of those.
    AllSoFar,
    #[default]
    Part,
}

/// Messages that a stream deleted before it had delivered them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undelivered {
    pub certain: u64,
    /// They came and went unseen in a shared stream, so they may have been on other subjects.
    pub possible: u64,
}

//! The tables that describe storage: `[streams]`, `[buckets]` and `[dlq]`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{ANY, some_between};
use super::{Filter, Period, Size};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [streams.ORDERS]")]
pub struct Stream {
    /// The subjects that the stream stores.
    pub subjects: Vec<Filter>,
    /// The retention policy. The default is "limits".
    pub retention: Option<Retention>,
    /// Where the stream is stored. The default is the `storage` at the top of the file.
    pub storage: Option<Storage>,
    /// How many servers keep a copy of the stream. The default is 1.
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
    /// Whether a full stream deletes "old" messages or refuses "new" ones.
    pub discard: Option<Discard>,
    /// How long the stream keeps a message. By default there is no limit.
    pub max_age: Option<Period>,
    /// The most messages that the stream keeps. By default there is no limit.
    #[serde(default, deserialize_with = "some_between::<_, 1, ANY>")]
    pub max_messages: Option<u64>,
    /// The size limit of the stream. By default it has none.
    pub max_bytes: Option<Size>,
    /// How long the stream remembers a Nats-Msg-Id, so that an output that is sent again is stored
    /// once.
    pub duplicate_window: Option<Period>,
    /// The stream's description on the broker.
    pub description: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    #[default]
    Limits,
    Interest,
    Workqueue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    #[default]
    File,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Discard {
    #[default]
    Old,
    New,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [buckets.stock]")]
pub struct Bucket {
    /// How long a value is kept. By default it never expires.
    pub ttl: Option<Period>,
    /// How many revisions are kept for each key.
    #[serde(default, deserialize_with = "some_between::<_, 1, 64>")]
    #[schemars(range(min = 1, max = 64))]
    pub history: Option<u64>,
    /// The size limit of the bucket. A full bucket refuses writes.
    pub max_bytes: Option<Size>,
    /// How many servers keep a copy of the bucket. The default is 1.
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct DeadLetters {
    /// The size limit of the dead-letter stream. When it is full, pipelines wait and no dead letter
    /// is deleted.
    pub max_bytes: Option<Size>,
    /// The size limit of the stream in which replays wait for a host.
    pub max_replay_bytes: Option<Size>,
    /// How long a dead letter is kept.
    pub max_age: Option<Period>,
    /// How many servers keep a copy. The default is the most that any pipeline's stream has.
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
}

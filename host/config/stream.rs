//! The tables that describe storage: `[streams]`, `[buckets]` and `[dlq]`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{ANY, some_between};
use super::{Filter, Period, Size};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [streams.ORDERS]")]
pub struct Stream {
    /// What the stream stores.
    pub subjects: Vec<Filter>,
    pub retention: Option<Retention>,
    pub storage: Option<Storage>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
    /// What a full stream does: evict the old, or refuse the new.
    pub discard: Option<Discard>,
    pub max_age: Option<Period>,
    #[serde(default, deserialize_with = "some_between::<_, 1, ANY>")]
    pub max_messages: Option<u64>,
    pub max_bytes: Option<Size>,
    /// How long the stream remembers an output's id.
    pub duplicate_window: Option<Period>,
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
    /// How long a value lives.
    pub ttl: Option<Period>,
    /// Revisions kept for each key.
    #[serde(default, deserialize_with = "some_between::<_, 1, 64>")]
    #[schemars(range(min = 1, max = 64))]
    pub history: Option<u64>,
    /// A full bucket refuses writes.
    pub max_bytes: Option<Size>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct DeadLetters {
    pub max_bytes: Option<Size>,
    pub max_replay_bytes: Option<Size>,
    pub max_age: Option<Period>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    #[schemars(range(min = 1, max = 5))]
    pub replicas: Option<u64>,
}

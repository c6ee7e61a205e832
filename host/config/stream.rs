//! The tables that describe storage: `[streams]`, `[buckets]` and `[dlq]`.

use serde::{Deserialize, Serialize};

use super::values::{ANY, some_between};
use super::{Filter, Period, Size};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as [streams.ORDERS]")]
pub struct Stream {
    pub subjects: Vec<Filter>,
    pub retention: Option<Retention>,
    pub storage: Option<Storage>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    pub replicas: Option<u64>,
    pub discard: Option<Discard>,
    pub max_age: Option<Period>,
    #[serde(default, deserialize_with = "some_between::<_, 1, ANY>")]
    pub max_messages: Option<u64>,
    pub max_bytes: Option<Size>,
    pub duplicate_window: Option<Period>,
    pub description: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    #[default]
    Limits,
    Interest,
    Workqueue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    #[default]
    File,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Discard {
    #[default]
    Old,
    New,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as [buckets.stock]")]
pub struct Bucket {
    pub ttl: Option<Period>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 64>")]
    pub history: Option<u64>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    pub replicas: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct DeadLetters {
    pub max_bytes: Option<Size>,
    pub max_age: Option<Period>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 5>")]
    pub replicas: Option<u64>,
}

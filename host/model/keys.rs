//! What a host says about the keys of a pipeline with `per_key`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeysStatus {
    /// Parked messages of the keys that it owns. Absent while it does not know them.
    pub parked: Option<u64>,
    pub parked_keys: u64,
    /// The worst first.
    pub waiting_keys: Vec<WaitingKey>,
    /// Of the [`PausedKeys`] that it follows.
    pub pauses_revision: Option<u64>,
}

/// By `caddis pause --key`.
#[derive(Clone, Debug, Default)]
pub struct PausedKeys {
    /// 0 if none ever was.
    pub revision: u64,
    pub keys: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingKey {
    /// The start of its text. Absent for the messages that have no key.
    pub key: Option<String>,
    /// Its messages that are not in a call, parked or not.
    pub waiting: u64,
    pub parked: u64,
    pub why: Holdup,
    /// What the handler said of an outage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// Why a key's messages wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Holdup {
    Paused,
    Unavailable,
    Retry,
    Rate,
    /// It has as many messages in calls as it may.
    Concurrency,
    /// For a worker, or for the pipeline to run.
    Turn,
}

impl KeysStatus {
    pub const WORST: usize = 10;

    /// Of several owners together.
    pub fn merge<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut merged = Self::default();
        for one in all {
            merged.parked = merged.parked.into_iter().chain(one.parked).reduce(u64::saturating_add);
            merged.parked_keys = merged.parked_keys.saturating_add(one.parked_keys);
            let revisions = merged.pauses_revision.into_iter().chain(one.pauses_revision);
            merged.pauses_revision = revisions.min();
            merged.waiting_keys.extend(one.waiting_keys.iter().cloned());
        }
        merged.waiting_keys.sort_by(|a, b| (b.waiting, &a.key).cmp(&(a.waiting, &b.key)));
        merged.waiting_keys.truncate(Self::WORST);
        merged
    }
}

impl WaitingKey {
    pub fn name(&self) -> &str {
        self.key.as_deref().unwrap_or("(no key)")
    }
}

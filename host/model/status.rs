//! What a running host says about one of its pipelines.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Blocker;

/// From the least to the most telling: a pipeline shows the greatest state among its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// No host runs it.
    Stopped,
    Draining,
    Starting,
    /// Another host is the one that may be active.
    Standby,
    Running,
    Blocked,
    Paused,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    /// The machine's name and the process id.
    pub host: String,
    /// When its process started. In a container, that alone tells of a restart.
    #[serde(default)]
    pub started_at: Option<Timestamp>,
    pub state: State,
    pub blocker: Option<Blocker>,
    /// Absent where hosts share no consumer. It serves those whose config lacks the pipeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consumer: Option<SharedConsumer>,
    /// Whether it reads core NATS, and no stream.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_core: bool,
    /// The SHA-256 of the component, once it is loaded.
    pub handler_digest: Option<String>,
    /// Of the [`Seal`](super::Seal) on its settings. Hosts' tags differ even where their settings do not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settings_tag: Option<String>,
    /// Messages that this host holds now.
    pub held: usize,
    /// The partitions that this host has, in a pipeline with any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<Vec<u16>>,
    /// Present under `per_key`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<super::KeysStatus>,
    /// One for each database under `allow.sql`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub databases: Vec<super::PoolStatus>,
    /// Calls that wait for memory now.
    #[serde(default)]
    pub waiting_for_memory: usize,
    /// Messages that it has finished with since it started.
    pub settled: u64,
    /// Attempts that have failed since it started, whether retried or dead-lettered.
    pub failed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failing: Option<Failing>,
    /// Absent without `[admin]`.
    pub usage: Option<Usage>,
    /// Why it still runs the version from before its last reload.
    pub reload_error: Option<String>,
    /// How many subscriptions it needs on one connection, if the broker allows fewer.
    pub subscriptions_needed: Option<usize>,
    /// Unacked messages that the stream deleted. Each is told to one host.
    pub deleted_unacked: u64,
    /// Messages that the stream deleted before their delivery. Every host may see the same ones.
    pub deleted_backlog: u64,
    /// More of those, which may have been on subjects that the pipeline does not read.
    #[serde(default)]
    pub deleted_unseen: u64,
    /// Stored messages that the broker skipped. Every host may see the same ones.
    #[serde(default)]
    pub passed_over: u64,
    /// Core messages that this host had no room for.
    pub shed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedConsumer {
    pub stream: String,
    pub name: String,
}

/// The attempts that have failed on a host since one last succeeded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failing {
    pub attempts: u64,
    pub last_at: Timestamp,
    /// The cause, the code and the start of the reason.
    pub last_failure: String,
}

/// What calls have used since the handler or its limits last changed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub calls: u64,
    pub fuel: Measure,
    pub memory_bytes: Measure,
    pub seconds: Measure,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Measure {
    pub sum: f64,
    pub most: f64,
    /// 0 from a host of version 0.1.
    #[serde(default)]
    pub limit: f64,
    /// Attempts that the limit ended.
    #[serde(default)]
    pub over: u64,
}

impl Measure {
    pub fn add(&mut self, value: f64) {
        self.sum += value;
        self.most = self.most.max(value);
    }
}

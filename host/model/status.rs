//! What a running host says about one of its pipelines.

use std::fmt;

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
    pub state: State,
    pub blocker: Option<Blocker>,
    /// The SHA-256 of the component, once it is loaded.
    pub handler_digest: Option<String>,
    /// Messages that this host holds now.
    pub held: usize,
    /// Messages that it has finished with since it started.
    pub settled: u64,
    /// Unacked messages that the stream deleted. Each is told to one host.
    pub deleted_unacked: u64,
    /// Messages that the stream deleted before their delivery. Every host may see the same ones.
    pub deleted_backlog: u64,
    /// Core messages that this host had no room for.
    pub shed: u64,
}

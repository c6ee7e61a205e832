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
    Running,
    Blocked,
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
    /// Messages that the stream deleted before they were handled, as far as this host saw.
    pub deleted_by_stream: u64,
}

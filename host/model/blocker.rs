//! Why a pipeline makes no progress.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub kind: BlockerKind,
    /// The cause, and the fix where there is one.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BlockerKind {
    /// The handler cannot be loaded.
    Handler,
    /// The broker is unreachable or does not answer.
    Broker,
    /// The account lacks a permission.
    Denied,
    /// The config and the broker's state disagree.
    Conflict,
    /// A stream or consumer does not exist.
    Missing,
    /// A stream refuses writes.
    Full,
    /// The handler reports an outage.
    Unavailable,
    /// The host lacks the resources for a call.
    Host,
    MaxAckPending,
    /// To keep order, the host waits for messages that were delivered elsewhere.
    Takeover,
}

impl fmt::Display for BlockerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl BlockerKind {
    pub const ALL: [Self; 10] = [
        Self::Handler,
        Self::Broker,
        Self::Denied,
        Self::Conflict,
        Self::Missing,
        Self::Full,
        Self::Unavailable,
        Self::Host,
        Self::MaxAckPending,
        Self::Takeover,
    ];

    pub fn because(self, detail: impl Into<String>) -> Blocker {
        Blocker { kind: self, detail: detail.into() }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Blocker {}

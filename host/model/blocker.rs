//! Why a pipeline makes no progress.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub kind: BlockerKind,
    /// The cause, and the fix where there is one.
    pub detail: String,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BlockerKind {
    /// The handler cannot be loaded.
    Handler,
    /// The broker is unreachable, refuses the connection or does not answer.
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

impl BlockerKind {
    /// What an operator can do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Handler => {
                "Check that the handler's .wasm file and its secrets exist on this host."
            }
            Self::Broker => {
                "Check that nats-server can be reached, has a leader and accepts the host's credentials."
            }
            Self::Denied => {
                "Give the NATS user permission for that subject. `caddis check` lists all that it \
                 needs."
            }
            Self::Conflict => "Change the config or the broker so that they agree.",
            Self::Missing => "Create the stream, or declare it under [streams] and reload.",
            Self::Full => "Make room in the stream, or raise its limits.",
            Self::Unavailable => "Fix the service that the handler depends on.",
            Self::Host => "Lower `concurrency`, or give the machine more memory.",
            Self::MaxAckPending => "Fix the cause of the retries, or raise `max_ack_pending`.",
            Self::Takeover => "Wait for `ack_wait`, and stop any other worker on the consumer.",
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Blocker {
        Blocker { kind: self, detail: super::concealed::hide(detail.into()).into() }
    }
}

impl Blocker {
    pub fn unowned(partitions: &std::collections::BTreeSet<u16>) -> Self {
        let noun = if partitions.len() == 1 { "partition" } else { "partitions" };
        BlockerKind::Takeover.because(format!(
            "no host runs {noun} {}; if their owner has died, others take over within ack_wait",
            super::text::ranges(partitions.iter().copied())
        ))
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Blocker {}

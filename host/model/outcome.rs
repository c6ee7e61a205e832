//! How a call ended.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;

use super::Write;

/// How a call ended for one message. By default its outputs are checked, and have their ids.
#[derive(Clone, Debug)]
pub enum Outcome<O = Write> {
    Outputs(Vec<O>),
    Failed(Box<Failure>),
    /// Something that the handler needs is down.
    Unavailable(Box<Failure>),
    HostFault(HostFault),
}

impl<O> Outcome<O> {
    /// Turns its outputs into others, or into a failure.
    pub fn and_then<P>(
        self,
        check: impl FnOnce(Vec<O>) -> Result<Vec<P>, Box<Failure>>,
    ) -> Outcome<P> {
        match self {
            Self::Outputs(outputs) => check(outputs).map_or_else(Outcome::Failed, Outcome::Outputs),
            Self::Failed(failure) => Outcome::Failed(failure),
            Self::Unavailable(failure) => Outcome::Unavailable(failure),
            Self::HostFault(fault) => Outcome::HostFault(fault),
        }
    }
}

impl Outcome {
    /// The memory that its outputs take.
    pub fn weight(&self) -> usize {
        if let Self::Outputs(writes) = self { writes.iter().map(Write::weight).sum() } else { 0 }
    }

    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::HostFault(_))
    }
}

/// What a call used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub fuel: u64,
    pub memory_bytes: usize,
}

/// Why a message failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&str")]
pub enum Cause {
    Retry,
    Reject,
    Trap,
    Fuel,
    Memory,
    Timeout,
    Output,
    Malformed,
    MaxDeliveries,
}

impl Cause {
    pub const ALL: [Self; 9] = [
        Self::Retry,
        Self::Reject,
        Self::Trap,
        Self::Fuel,
        Self::Memory,
        Self::Timeout,
        Self::Output,
        Self::Malformed,
        Self::MaxDeliveries,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Reject => "reject",
            Self::Trap => "trap",
            Self::Fuel => "fuel",
            Self::Memory => "memory",
            Self::Timeout => "timeout",
            Self::Output => "output",
            Self::Malformed => "malformed",
            Self::MaxDeliveries => "max-deliveries",
        }
    }
}

impl From<Cause> for &str {
    fn from(cause: Cause) -> Self {
        cause.name()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Cause {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|cause| cause.name() == name)
            .ok_or_else(|| format!("the causes are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// A failure that is the message's or the handler's own. Its texts are bounded and hold no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub cause: Cause,
    pub code: String,
    pub reason: String,
    pub retry_after: Option<Duration>,
    pub backtrace: String,
    pub guest_output: String,
    /// Of the handler that failed, which a reload may have replaced since.
    pub handler_digest: Option<String>,
}

impl Failure {
    pub fn new(cause: Cause, code: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            cause,
            code: code.into(),
            reason: reason.into(),
            retry_after: None,
            backtrace: String::new(),
            guest_output: String::new(),
            handler_digest: None,
        }
    }
}

/// The host could not run the call. It has no [`Cause`], so it cannot become a dead letter.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct HostFault(pub String);

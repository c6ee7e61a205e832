//! How a call ended.

use std::time::Duration;

use serde::Serialize;
use smallvec::SmallVec;
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use super::{Changes, Id, Write};

/// How a call ended for one message. By default its outputs are checked, and have their ids.
#[derive(Clone, Debug)]
pub enum Outcome<O = Write> {
    Outputs(Vec<O>, Option<Box<Changes>>),
    /// Under `once`, another message has committed its key.
    Duplicate,
    Failed(Box<Failure>),
    /// Something that the handler needs is down.
    Unavailable(Box<Failure>),
    HostFault(HostFault),
}

/// One for each message of a call, which most often has only one.
pub type Outcomes = SmallVec<[Outcome; 1]>;

impl<O> Outcome<O> {
    /// Turns its outputs into others, or into a failure.
    pub fn and_then<P>(
        self,
        check: impl FnOnce(Vec<O>) -> Result<Vec<P>, Box<Failure>>,
    ) -> Outcome<P> {
        match self {
            Self::Outputs(outputs, changes) => check(outputs)
                .map_or_else(Outcome::Failed, |checked| Outcome::Outputs(checked, changes)),
            Self::Duplicate => Outcome::Duplicate,
            Self::Failed(failure) => Outcome::Failed(failure),
            Self::Unavailable(failure) => Outcome::Unavailable(failure),
            Self::HostFault(fault) => Outcome::HostFault(fault),
        }
    }
}

impl Outcome {
    /// The memory that its outputs and changes take.
    pub fn weight(&self) -> usize {
        let Self::Outputs(writes, changes) = self else { return 0 };
        writes.iter().map(Write::weight).sum::<usize>()
            + changes.as_ref().map_or(0, |changes| changes.weight())
    }

    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::HostFault(_))
    }

    /// Whether other keys' calls must wait too.
    pub fn holds_up_all(&self, is_per_key: bool) -> bool {
        if is_per_key { matches!(self, Self::HostFault(_)) } else { self.is_outage() }
    }
}

/// What a call used. Of several, as when a batch is halved, it is the most that any used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub fuel: u64,
    pub memory_bytes: usize,
    /// As `limits.timeout` counts it, so without waits for a core.
    pub time: Duration,
    /// A sum. A call on an instance that was reset or reused adds none.
    pub new_instances: u32,
}

/// Why a message failed.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(into = "&str")]
#[strum(serialize_all = "kebab-case", parse_err_ty = String, parse_err_fn = list_causes)]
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
    /// An array, so that tables by cause can be arrays too.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    pub fn name(self) -> &'static str {
        self.into()
    }
}

fn list_causes(_unknown: &str) -> String {
    format!("the causes are {}", Cause::ALL.map(Cause::name).join(", "))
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
    /// The fingerprints of the call's outputs that were stored, although another was refused.
    pub stored_outputs: Vec<Id>,
    /// Whether the handler stated it after it had sent a request or written to a bucket.
    pub has_acted: bool,
    /// Whether a database may have committed the call all the same.
    pub may_have_committed: bool,
}

impl Failure {
    /// If a reason ends with a place such as ` (at FILE:LINE)`: where that begins, and where FILE is.
    pub fn find_place(reason: &str) -> Option<(usize, std::ops::Range<usize>)> {
        let (rest, line) = reason.strip_suffix(')')?.rsplit_once(':')?;
        line.parse::<u32>().ok()?;
        let find = |words: &str| rest.rfind(words).map(|at| (at, at + words.len()));
        let (start, file) = find(" (at ").max(find(" (from the handler at "))?;
        Some((start, file..rest.len()))
    }

    /// For those outside, who have no business with the handler's files.
    pub fn reason_without_place(&self) -> &str {
        Self::find_place(&self.reason).map_or(&self.reason, |(start, _)| &self.reason[..start])
    }

    pub fn new(cause: Cause, code: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            cause,
            code: code.into(),
            reason: reason.into(),
            retry_after: None,
            backtrace: String::new(),
            guest_output: String::new(),
            handler_digest: None,
            stored_outputs: Vec::new(),
            has_acted: false,
            may_have_committed: false,
        }
    }
}

/// The host could not run the call. It has no [`Cause`], so it cannot become a dead letter.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct HostFault(pub String);

use std::error::Error as StdError;
use std::fmt;
use std::panic::Location;
use std::time::Duration;

use crate::Problem;
use crate::bindings::caddis::handler::types::Failure as HostFailure;
use crate::error::{ErrorKind, Verdict};

/// Why a handler failed, which decides what becomes of the message.
///
/// ```
/// use caddis_sdk::Failure;
/// use std::time::Duration;
///
/// let failure = Failure::retry("the invoice is not ready").code("too-early").after(Duration::from_secs(30));
/// assert!(failure.is_retry());
/// assert_eq!(failure.problem().code, "too-early");
/// ```
///
/// `?` makes one from any error. That is only possible because it is not a `std::error::Error` itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// See [`Failure::retry`].
    Retry(Problem),
    /// See [`Failure::unavailable`].
    Unavailable(Problem),
    /// See [`Failure::reject`].
    Reject(Problem),
}

impl Failure {
    /// This message may succeed later: spend an attempt and back off.
    #[track_caller]
    pub fn retry(reason: impl Into<String>) -> Self {
        Self::Retry(Problem::new(reason.into()))
    }

    /// This message can never succeed: dead-letter it now.
    #[track_caller]
    pub fn reject(reason: impl Into<String>) -> Self {
        Self::Reject(Problem::new(reason.into()))
    }

    /// Something the handler needs is down: pause, and spend no attempt.
    #[track_caller]
    pub fn unavailable(reason: impl Into<String>) -> Self {
        Self::Unavailable(Problem::new(reason.into()))
    }

    /// What `?` does, for the few errors that it cannot take, such as a borrowed one or a
    /// `Box<dyn Error + Send + Sync>`.
    ///
    /// The reason is the whole source chain. It means retry unless the chain holds an SDK
    /// [`Error`](crate::Error) that says otherwise.
    #[track_caller]
    pub fn from_error(error: &(dyn StdError + 'static)) -> Self {
        let mut texts = Vec::new();
        for link in std::iter::successors(Some(error), |&link| link.source()) {
            match link.downcast_ref::<Verdict>() {
                Some(verdict) => return Self::from_verdict(verdict, texts.join(": ")),
                None => texts.push(link.to_string()),
            }
        }
        Self::retry(texts.join(": "))
    }

    #[track_caller]
    fn from_verdict(verdict: &Verdict, reason: String) -> Self {
        let problem = Problem {
            code: verdict.code.clone(),
            retry_after_ms: verdict.retry_after.map(millis),
            ..Problem::new(reason)
        };
        match verdict.kind {
            ErrorKind::Payload | ErrorKind::BadData => Self::Reject(problem),
            ErrorKind::Unavailable => Self::Unavailable(problem),
            _ => Self::Retry(problem),
        }
    }

    /// Sets a short, stable label to group dead letters by, such as `card-declined`.
    #[must_use]
    pub fn code(mut self, code: impl Into<String>) -> Self {
        self.problem_mut().code = code.into();
        self
    }

    /// Replaces the next delay, up to the pipeline's `max_delay`. Ignored on a reject.
    #[must_use]
    pub fn after(mut self, delay: Duration) -> Self {
        self.problem_mut().retry_after_ms = Some(millis(delay));
        self
    }

    /// Whether this is a retry.
    pub fn is_retry(&self) -> bool {
        matches!(self, Self::Retry(_))
    }

    /// Whether this is a reject.
    pub fn is_reject(&self) -> bool {
        matches!(self, Self::Reject(_))
    }

    /// Whether this is an outage.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }

    /// The code, reason and delay.
    pub fn problem(&self) -> &Problem {
        let (Self::Retry(problem) | Self::Unavailable(problem) | Self::Reject(problem)) = self;
        problem
    }

    pub(crate) fn for_host(self, handler: &Location<'_>) -> HostFailure {
        match self {
            Self::Retry(problem) => HostFailure::Retry(problem.for_host(handler)),
            Self::Unavailable(problem) => HostFailure::Unavailable(problem.for_host(handler)),
            Self::Reject(problem) => HostFailure::Reject(problem.for_host(handler)),
        }
    }

    fn problem_mut(&mut self) -> &mut Problem {
        let (Self::Retry(problem) | Self::Unavailable(problem) | Self::Reject(problem)) = self;
        problem
    }
}

impl<E: Into<Box<dyn StdError>>> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::from_error(&*error.into())
    }
}

impl From<Failure> for HostFailure {
    #[track_caller]
    fn from(failure: Failure) -> Self {
        failure.for_host(Location::caller())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.problem().reason)
    }
}

fn millis(delay: Duration) -> u64 {
    delay.as_millis().try_into().unwrap_or(u64::MAX)
}

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use crate::http::Response;
use crate::requests::Reply;

/// An error from the SDK itself. Through `?` it becomes the right [`Failure`](crate::Failure),
/// however it has been wrapped on the way.
///
/// ```
/// use caddis_sdk::{ErrorKind, kv::Bucket};
///
/// let seen = Bucket::new("seen");
/// seen.create("A-1001", "")?;
/// assert_eq!(seen.create("A-1001", "").unwrap_err().kind(), ErrorKind::Conflict);
/// # Ok::<(), caddis_sdk::Error>(())
/// ```
#[derive(Debug)]
pub struct Error {
    text: String,
    verdict: Verdict,
    response: Option<Box<Response>>,
    reply: Option<Box<Reply>>,
}

/// What went wrong. Unless a case says otherwise, it means retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The message's payload does not parse. Means reject.
    Payload,
    /// A bucket, a database or a service is down or overloaded. Means unavailable.
    Unavailable,
    /// The pipeline's `allow` does not list what was used, or it has no `state` or `timers`.
    Denied,
    /// `create` found the key, or the revision was another.
    Conflict,
    /// A key, value, timer, request, response, row or setting is missing or malformed.
    Invalid,
    /// An HTTP response had a status outside 2xx, or a NATS service reported an error.
    Status,
    /// A database refused a value, or a row that breaks a constraint other than a foreign key.
    /// Means reject.
    BadData,
    /// A database refused a statement for another reason. See [`Error::sqlstate`].
    Refused,
    /// Anything else.
    Other,
}

/// The source of every [`Error`]. Boxing an `anyhow::Error` hides the type of its outermost error,
/// but never the types of that error's sources, so the classification travels here.
#[derive(Debug)]
pub(crate) struct Verdict {
    pub kind: ErrorKind,
    pub code: String,
    pub retry_after: Option<Duration>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, code: impl Into<String>, text: String) -> Self {
        Self {
            text,
            verdict: Verdict { kind, code: code.into(), retry_after: None },
            response: None,
            reply: None,
        }
    }

    pub(crate) fn with_response(mut self, response: Response) -> Self {
        self.verdict.retry_after = response.retry_after();
        self.response = Some(Box::new(response));
        self
    }

    pub(crate) fn with_reply(mut self, reply: Reply) -> Self {
        self.reply = Some(Box::new(reply));
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.verdict.kind
    }

    /// The stable label that a dead letter would carry, such as `kv-denied`.
    pub fn code(&self) -> &str {
        &self.verdict.code
    }

    /// The HTTP response, if its status is the error.
    pub fn response(&self) -> Option<&Response> {
        self.response.as_deref()
    }

    /// The NATS service's reply, if that reported the error.
    pub fn reply(&self) -> Option<&Reply> {
        self.reply.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.verdict)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.code)
    }
}

impl StdError for Verdict {}

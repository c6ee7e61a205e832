//! Requests to the NATS services that the pipeline is allowed.
//!
//! ```
//! use caddis_sdk::requests::{Reply, Request};
//!
//! caddis_sdk::testing::requests::respond(Reply::new("450"));
//!
//! let reply = Request::json("prices.get", &["tea"])?.send()?;
//! assert_eq!(reply.json::<u32>()?, 450);
//! # Ok::<(), caddis_sdk::Error>(())
//! ```
//!
//! A request is sent at once, even if the handler then fails.

use serde::{Deserialize, Serialize};

use crate::bindings::caddis::handler::requests::Error as HostError;
pub use crate::bindings::caddis::handler::requests::Reply;
use crate::http::OUTAGE_STATUSES;
use crate::json::{from_json, to_json};
use crate::message::without_bom;
use crate::{Error, ErrorKind, Header, header, host};

const ERROR: &str = "Nats-Service-Error";
const ERROR_CODE: &str = "Nats-Service-Error-Code";

/// A request to a service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Where the service listens.
    pub subject: String,
    /// The host removes those named `Nats-*` and `Caddis-*`.
    pub headers: Vec<Header>,
    /// What is asked.
    pub payload: Vec<u8>,
}

impl Request {
    /// A request of bytes or text.
    pub fn new(subject: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { subject: subject.into(), headers: Vec::new(), payload: payload.into() }
    }

    /// A request of JSON.
    pub fn json<T: Serialize + ?Sized>(
        subject: impl Into<String>,
        value: &T,
    ) -> Result<Self, Error> {
        Ok(Self::new(subject, to_json(value)?))
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header::new(name, value));
        self
    }

    /// Sends the request, and waits for the first reply.
    ///
    /// A reply with a `Nats-Service-Error-Code` is an error with a code like `request-404`, and
    /// [`Error::reply`] has it. Through `?`, no reply and the codes 429, 502, 503 and 504 mean
    /// unavailable, and other codes retry.
    pub fn send(&self) -> Result<Reply, Error> {
        let reply = host::requests::send(&self.subject, &self.headers, &self.payload);
        let reply = reply.map_err(|error| match error {
            HostError::Denied(detail) => self.error(ErrorKind::Denied, "denied", &detail),
            HostError::Invalid(detail) => self.error(ErrorKind::Invalid, "invalid", &detail),
            HostError::Unavailable(why) => self.error(ErrorKind::Unavailable, "unavailable", &why),
            HostError::Other(detail) => self.error(ErrorKind::Other, "other", &detail),
        })?;
        let Some(code) = reply.header(ERROR_CODE) else { return Ok(reply) };
        let is_outage = code.parse().is_ok_and(|code| OUTAGE_STATUSES.contains(&code));
        let kind = if is_outage { ErrorKind::Unavailable } else { ErrorKind::Status };
        let detail = format!("error {code}: {}", reply.header(ERROR).unwrap_or("no reason"));
        Err(self.error(kind, code, &detail).with_reply(reply))
    }

    fn error(&self, kind: ErrorKind, code: &str, detail: &str) -> Error {
        Error::new(
            kind,
            format!("request-{code}"),
            format!("request on {}: {detail}", self.subject),
        )
    }
}

impl Reply {
    /// A reply, for tests.
    pub fn new(payload: impl Into<Vec<u8>>) -> Self {
        Self { headers: Vec::new(), payload: payload.into() }
    }

    /// A service's report of an error, for tests.
    pub fn error(code: u16, reason: impl Into<String>) -> Self {
        Self::new("").with_header(ERROR, reason).with_header(ERROR_CODE, code.to_string())
    }

    /// Adds a header, for tests.
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header::new(name, value));
        self
    }

    /// The first header of this name, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        header::find(&self.headers, name)
    }

    /// Parses the payload. Through `?` an error means retry, since the message is not at fault.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        from_json(&self.payload).map_err(|error| invalid_reply("the expected JSON", &error))
    }

    /// The payload as UTF-8. Through `?` an error means retry.
    pub fn text(&self) -> Result<&str, Error> {
        str::from_utf8(without_bom(&self.payload)).map_err(|error| invalid_reply("text", &error))
    }
}

fn invalid_reply(expected: &str, error: &dyn std::error::Error) -> Error {
    let text = format!("the reply is not {expected}: {error}");
    Error::new(ErrorKind::Invalid, "request-invalid-reply", text)
}

//! Requests to the origins that the pipeline is allowed.
//!
//! ```
//! use caddis_sdk::http::{Request, Response};
//!
//! caddis_sdk::testing::http::respond(Response::new(200, "1.08"));
//!
//! let response = Request::get("https://rates.example.com/usd").send()?.error_for_status()?;
//! assert_eq!(response.json::<f64>()?, 1.08);
//! # Ok::<(), caddis_sdk::Error>(())
//! ```
//!
//! Redirects are returned, not followed.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::bindings::caddis::handler::http::Error as HostError;
pub use crate::bindings::caddis::handler::http::{Request, Response};
use crate::json::{from_json, to_json};
use crate::message::without_bom;
use crate::{Error, ErrorKind, Header, header, host};

pub(crate) const OUTAGE_STATUSES: [u16; 4] = [429, 502, 503, 504];

impl Request {
    /// A request with any method.
    pub fn new(method: impl Into<String>, url: impl Into<String>) -> Self {
        Self { method: method.into(), url: url.into(), headers: Vec::new(), body: Vec::new() }
    }

    /// A GET request.
    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    /// A POST request.
    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header::new(name, value));
        self
    }

    /// Adds `Authorization: Bearer <token>`.
    #[must_use]
    pub fn bearer(self, token: &str) -> Self {
        self.header("Authorization", format!("Bearer {token}"))
    }

    /// Sets the body.
    #[must_use]
    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// Sets a JSON body, and `Content-Type` unless there is one.
    pub fn json<T: Serialize + ?Sized>(mut self, value: &T) -> Result<Self, Error> {
        if header::find(&self.headers, "Content-Type").is_none() {
            self = self.header("Content-Type", "application/json");
        }
        Ok(self.body(to_json(value)?))
    }

    /// Sends the request.
    ///
    /// No answer and the statuses 429, 502, 503 and 504 are errors that mean unavailable through
    /// `?`, honouring `Retry-After`; [`Error::response`] still has the response. Every other status
    /// is `Ok`: see [`Response::error_for_status`].
    pub fn send(&self) -> Result<Response, Error> {
        let response = host::http::send(self).map_err(|error| self.error(error))?;
        if OUTAGE_STATUSES.contains(&response.status) {
            return Err(response.into_error(&self.describe()));
        }
        Ok(response)
    }

    fn error(&self, error: HostError) -> Error {
        let (kind, code, detail) = match error {
            HostError::Denied(detail) => (ErrorKind::Denied, "http-denied", detail),
            HostError::Invalid(detail) => (ErrorKind::Invalid, "http-invalid", detail),
            HostError::Unavailable(detail) => (ErrorKind::Unavailable, "http-unavailable", detail),
            HostError::Other(detail) => (ErrorKind::Other, "http-other", detail),
        };
        Error::new(kind, code, format!("{}: {detail}", self.describe()))
    }

    /// Names only the host, since any other part of a URL may hold a token.
    fn describe(&self) -> String {
        let rest = self.url.split_once("://").map_or(self.url.as_str(), |(_, rest)| rest);
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        format!("{} to {}", self.method, authority.rsplit('@').next().unwrap_or_default())
    }
}

impl Response {
    /// A response, for tests.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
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

    /// Fails on any status outside 2xx. Through `?` that means retry, with a code like `http-500`.
    pub fn error_for_status(self) -> Result<Self, Error> {
        if (200..300).contains(&self.status) {
            Ok(self)
        } else {
            Err(self.into_error("an HTTP request"))
        }
    }

    /// Parses the body. Through `?` an error means retry, since the message is not at fault.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        from_json(&self.body).map_err(|error| invalid_body("the expected JSON", &error))
    }

    /// The body as UTF-8. Through `?` an error means retry.
    pub fn text(&self) -> Result<&str, Error> {
        str::from_utf8(without_bom(&self.body)).map_err(|error| invalid_body("text", &error))
    }

    /// The wait that `Retry-After` asks for, in seconds or as a date still to come.
    pub fn retry_after(&self) -> Option<Duration> {
        let value = self.header("Retry-After")?.trim();
        match value.parse() {
            Ok(seconds) => Some(Duration::from_secs(seconds)),
            Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok(),
        }
    }

    fn into_error(self, request: &str) -> Error {
        let status = self.status;
        let kind = if OUTAGE_STATUSES.contains(&status) {
            ErrorKind::Unavailable
        } else {
            ErrorKind::Status
        };
        Error::new(kind, format!("http-{status}"), format!("{request} got status {status}"))
            .with_response(self)
    }
}

fn invalid_body(expected: &str, error: &dyn std::error::Error) -> Error {
    Error::new(
        ErrorKind::Invalid,
        "http-invalid-body",
        format!("the response is not {expected}: {error}"),
    )
}

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;

use crate::json::from_json;
use crate::{Error, ErrorKind, Header, Message, Output, Position, header};

/// ```
/// use caddis_sdk::Message;
///
/// let message = Message::new("readings", "[3, 4]").with_header("Unit", "kPa");
/// assert_eq!(message.json::<Vec<u32>>()?, [3, 4]);
/// assert_eq!(message.header("unit"), Some("kPa"));
/// # Ok::<(), caddis_sdk::Error>(())
/// ```
impl Message {
    /// A first attempt with an id of its own, for tests. Clone it to test a redelivery.
    pub fn new(subject: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: format!("{:032x}", NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            subject: subject.into(),
            headers: Vec::new(),
            payload: payload.into(),
            position: None,
            reply_to: None,
            attempt: 1,
            replays: 0,
        }
    }

    /// Adds a header, for tests.
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header::new(name, value));
        self
    }

    /// Gives it a position that was stored at this time, for tests.
    #[must_use]
    pub fn with_stored_at(mut self, time: SystemTime) -> Self {
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let stored_at_ns = nanos.try_into().unwrap_or(u64::MAX);
        self.position = Some(Position { stream_name: "TEST".into(), sequence: 1, stored_at_ns });
        self
    }

    /// When the broker stored it, which no backlog, retry or replay changes. `None` for core NATS.
    pub fn stored_at(&self) -> Option<SystemTime> {
        Some(UNIX_EPOCH + Duration::from_nanos(self.position.as_ref()?.stored_at_ns))
    }

    /// The answer to a core NATS request, or `None` if this message is not one.
    pub fn reply(&self, payload: impl Into<Vec<u8>>) -> Option<Output> {
        self.reply_to.as_ref().map(|subject| Output::new(subject, payload))
    }

    /// The first header of this name, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        header::find(&self.headers, name)
    }

    /// Parses the payload. Through `?`, an error rejects the message with code `invalid-json`.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        from_json(&self.payload).map_err(|error| {
            Error::new(
                ErrorKind::Payload,
                "invalid-json",
                format!("the payload is not the expected JSON: {error}"),
            )
        })
    }

    /// The payload as UTF-8. Through `?`, an error rejects the message with code `invalid-text`.
    pub fn text(&self) -> Result<&str, Error> {
        str::from_utf8(without_bom(&self.payload)).map_err(|error| {
            Error::new(
                ErrorKind::Payload,
                "invalid-text",
                format!("the payload is not text: {error}"),
            )
        })
    }
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

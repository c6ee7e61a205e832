use serde::Serialize;

use crate::json::to_json;
use crate::{Error, Header, Output, Result};

/// ```
/// use caddis_sdk::Output;
///
/// let output = Output::json("totals", &[900, 250])?.header("Currency", "EUR").dedupe_id("A-1001");
/// assert_eq!(output.payload, b"[900,250]");
/// # Ok::<(), caddis_sdk::Error>(())
/// ```
impl Output {
    /// An output of bytes or text.
    pub fn new(subject: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self {
            subject: subject.into(),
            headers: Vec::new(),
            payload: payload.into(),
            dedupe_id: None,
        }
    }

    /// An output of JSON.
    pub fn json<T: Serialize + ?Sized>(
        subject: impl Into<String>,
        value: &T,
    ) -> Result<Self, Error> {
        Ok(Self::new(subject, to_json(value)?))
    }

    /// Adds a header. The host removes those named `Nats-*` and `Caddis-*`.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header::new(name, value));
        self
    }

    /// Outputs that share a subject and this id are stored once within the stream's duplicate
    /// window, even when different messages caused them.
    #[must_use]
    pub fn dedupe_id(mut self, id: impl Into<String>) -> Self {
        self.dedupe_id = Some(id.into());
        self
    }
}

/// What a handler may return: a [`Result`] of `()`, `Output`, `Option<Output>` or `Vec<Output>`.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    label = "expected a `caddis_sdk::Result` of `()`, `Output`, `Option<Output>` or `Vec<Output>`"
)]
pub trait HandlerResult {
    /// The result as the host receives it.
    fn into_outputs(self) -> Result<Vec<Output>>;
}

impl HandlerResult for Result<()> {
    fn into_outputs(self) -> Result<Vec<Output>> {
        self.map(|()| Vec::new())
    }
}

impl HandlerResult for Result<Output> {
    fn into_outputs(self) -> Result<Vec<Output>> {
        self.map(|output| vec![output])
    }
}

impl HandlerResult for Result<Option<Output>> {
    fn into_outputs(self) -> Result<Vec<Output>> {
        self.map(Vec::from_iter)
    }
}

impl HandlerResult for Result<Vec<Output>> {
    fn into_outputs(self) -> Result<Vec<Output>> {
        self
    }
}

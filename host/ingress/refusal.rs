//! Why a request is not stored, and what its sender is told.

use std::borrow::Cow;

use http::StatusCode;

use crate::model::webhook::Ending;

/// The reason goes to the sender, the log and the status, so it repeats nothing of the request.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub ending: Ending,
    pub reason: Cow<'static, str>,
}

impl Refusal {
    pub fn new(ending: Ending, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { ending, reason: reason.into() }
    }
}

pub fn status(ending: Ending) -> StatusCode {
    match ending {
        Ending::Stored | Ending::Repeated => StatusCode::ACCEPTED,
        Ending::BadSignature | Ending::Stale => StatusCode::UNAUTHORIZED,
        Ending::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Ending::TooSlow => StatusCode::REQUEST_TIMEOUT,
        Ending::Malformed => StatusCode::BAD_REQUEST,
        Ending::NotFound => StatusCode::NOT_FOUND,
        Ending::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        Ending::Busy | Ending::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

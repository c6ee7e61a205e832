//! Dead letters and their stored format, which `docs/dead-letters.md` describes. There is no I/O here.

mod decode;
mod format;
mod replay;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

pub use decode::{Detail, Unreadable};
pub(crate) use format::Parts;
pub use replay::{Ending, Report};

use crate::model::{Failure, Id, IdBuilder, Message, PastFailure, Position};

/// As many as one call may return.
const MAX_STORED_OUTPUTS: usize = 10_000;

/// How long parts are kept for a letter that is not there, given the letters' `max_age`.
pub fn parts_grace(max_age: Option<Duration>) -> Duration {
    max_age.unwrap_or(Duration::MAX).clamp(Duration::from_secs(10), Duration::from_secs(600))
}

/// A failed message, whole, with the story of its failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    /// Its own id. It names the delivery, so that settling that twice stores one letter.
    pub key: String,
    /// Names its stored parts, if it has any. Two letters of one delivery share a `key`, so their
    /// parts must not go by that.
    pub parts: Option<Id>,
    /// Earlier dead letters of this message, oldest first.
    pub history: Vec<PastFailure>,
    /// The fingerprints of the outputs that were stored before it failed, which a replay leaves out.
    pub stored_outputs: Vec<Id>,
    pub pipeline: String,
    /// Text, so that causes which a later version adds can still be listed.
    pub cause: String,
    pub code: String,
    pub reason: String,
    pub attempts: u32,
    pub replays: u32,
    pub failed_at: Timestamp,
    pub handler_digest: String,
    pub backtrace: String,
    pub guest_output: String,
    pub id: String,
    /// Absent for a core NATS message.
    pub position: Option<Position>,
    /// Bytes, since a malformed message's subject may not be text.
    pub subject: Bytes,
    pub header_block: Bytes,
    pub payload: Bytes,
    /// The payload before anyone corrected it. Empty if nobody has.
    pub original_payload: Bytes,
}

impl DeadLetter {
    pub fn new(
        pipeline: &str,
        consumer: &str,
        handler_digest: &str,
        message: &Message,
        failure: &Failure,
        failed_at: Timestamp,
    ) -> Self {
        let replayed = message.replayed.as_deref();
        let earlier = replayed.iter().flat_map(|replay| &replay.stored_outputs);
        let stored_outputs = failure.stored_outputs.iter().chain(earlier);
        Self {
            stored_outputs: stored_outputs.copied().take(MAX_STORED_OUTPUTS).collect(),
            key: IdBuilder::default()
                .bytes(consumer)
                .id(replayed.map_or(message.id, |replay| replay.delivery))
                .finish()
                .to_string(),
            parts: None,
            history: replayed.map(|replay| replay.history.clone()).unwrap_or_default(),
            pipeline: pipeline.into(),
            cause: failure.cause.to_string(),
            code: failure.code.clone(),
            reason: failure.reason.clone(),
            attempts: message.attempt,
            replays: message.replays,
            failed_at,
            handler_digest: handler_digest.into(),
            backtrace: failure.backtrace.clone(),
            guest_output: failure.guest_output.clone(),
            id: message.id.to_string(),
            position: message.position.clone(),
            subject: Bytes::copy_from_slice(message.raw_subject()),
            header_block: message.header_block.clone(),
            payload: message.payload.clone(),
            original_payload: replayed.map(|it| it.original_payload.clone()).unwrap_or_default(),
        }
    }

    /// Replaces the payload. The first one is kept, however often it is corrected.
    pub fn correct(&mut self, payload: Bytes) {
        let before = std::mem::replace(&mut self.payload, payload);
        if self.original_payload.is_empty() && before != self.payload {
            self.original_payload = before;
        }
    }

    /// The message as its handler saw it.
    pub fn message(&self) -> Message {
        let (position, block) = (self.position.clone(), self.header_block.clone());
        let message =
            Message::decode(position, self.attempts, &self.subject, block, self.payload.clone());
        Message { id: self.id.parse().unwrap_or(message.id), replays: self.replays, ..message }
    }

    /// For a letter that was read whole. A timer has no subject, and has headers. The letter of a
    /// message that could not be read from its stream has neither.
    pub fn holds_message(&self) -> bool {
        !self.subject.is_empty() || !self.header_block.is_empty()
    }

    /// About the memory that holding it takes.
    pub fn weight(&self) -> usize {
        let texts = [&self.reason, &self.backtrace, &self.guest_output].map(String::len);
        let bytes = [&self.subject, &self.header_block, &self.payload, &self.original_payload]
            .map(Bytes::len);
        let lists = size_of_val(&*self.stored_outputs) + size_of_val(&*self.history);
        size_of::<Self>() + texts.iter().chain(&bytes).sum::<usize>() + lists
    }

    pub fn subject_text(&self) -> String {
        String::from_utf8_lossy(&self.subject).into_owned()
    }
}

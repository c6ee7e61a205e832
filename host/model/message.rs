//! What a handler receives and returns.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Cause, Failure, Header, Id, IdBuilder, KeyState, headers};

/// Where JetStream keeps a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub stream: Arc<str>,
    pub sequence: u64,
    pub stored_at_ns: u64,
}

impl Position {
    pub fn stored_at(&self) -> Timestamp {
        Timestamp::from_nanosecond(self.stored_at_ns.into()).unwrap_or_default()
    }

    /// The time is part of the id because sequences restart when a stream is made again.
    pub fn id(&self) -> Id {
        IdBuilder::default()
            .bytes(&*self.stream)
            .number(self.sequence)
            .number(self.stored_at_ns)
            .finish()
    }
}

#[derive(Clone, Debug)]
pub struct Message {
    pub id: Id,
    pub subject: String,
    pub headers: Vec<Header>,
    /// The headers as the broker sent them, which is what a dead letter keeps.
    pub header_block: Bytes,
    pub payload: Bytes,
    /// Absent for a core NATS message.
    pub position: Option<Position>,
    /// Present for a core NATS request.
    pub reply_to: Option<String>,
    pub attempt: u32,
    pub replays: u32,
    /// Present when the message cannot be shown to a handler.
    pub flaw: Option<Box<Flaw>>,
    pub replayed: Option<Arc<Replayed>>,
    /// Set before a call, in a pipeline that keeps records.
    pub state: Option<Box<KeyState>>,
}

/// What a message brings back from the dead-letter stream.
#[derive(Debug)]
pub struct Replayed {
    /// The id of the replay itself, which a new dead letter's id derives from.
    pub delivery: Id,
    pub history: Vec<PastFailure>,
    /// The stored parts to free once the replay is settled.
    pub parts: Option<Id>,
    /// The fingerprints of the outputs that earlier attempts stored.
    pub stored_outputs: Vec<Id>,
    /// The payload before anyone corrected it. Empty if nobody has.
    pub original_payload: Bytes,
}

/// The cause of the first entry in a rerun's history, whose `seq` is that in the message's stream.
pub const RERUN: &str = "rerun";

/// An earlier dead letter of the same message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastFailure {
    pub seq: u64,
    pub cause: String,
    pub code: String,
    pub reason: String,
    pub attempts: u32,
    pub failed_at: Timestamp,
    /// Names the command that replayed it.
    pub replay_run: String,
}

#[derive(Clone, Debug)]
pub struct Flaw {
    pub failure: Failure,
    pub raw_subject: Vec<u8>,
}

impl Message {
    /// The run of `caddis rerun` that sent it, also if it has been a dead letter since.
    pub fn rerun(&self) -> Option<&str> {
        let first = self.replayed.as_ref()?.history.first()?;
        (first.cause == RERUN).then_some(&first.replay_run)
    }

    /// Adds what sets this run of the message apart from its replays and reruns.
    pub fn identify(&self, builder: IdBuilder) -> IdBuilder {
        let builder = builder.id(self.id).number(self.replays.into());
        self.rerun().into_iter().fold(builder, IdBuilder::bytes)
    }

    /// Accepts any bytes: what does not decode is kept, with a [`Flaw`].
    pub fn decode(
        position: Option<Position>,
        attempt: u32,
        subject: &[u8],
        header_block: Bytes,
        payload: Bytes,
    ) -> Self {
        let text = str::from_utf8(subject).map_err(|_| "the subject is not UTF-8");
        let decoded = text.and_then(|_| headers::parse(&header_block));
        let flaw = decoded.as_ref().err().map(|reason| {
            Box::new(Flaw {
                failure: Failure::new(Cause::Malformed, "", *reason),
                raw_subject: subject.to_vec(),
            })
        });
        let mut message = Self {
            id: position.as_ref().map_or_else(Id::random, Position::id),
            subject: text.map_or_else(|_| String::from_utf8_lossy(subject).into(), String::from),
            headers: decoded.unwrap_or_default(),
            header_block,
            payload,
            position,
            reply_to: None,
            attempt,
            replays: 0,
            flaw,
            replayed: None,
            state: None,
        };
        // A handler that watches a bucket then sees an expired key as it sees a deleted one.
        if message.is_of_bucket()
            && let Some(reason) = message.marker_reason()
            && message.header(headers::KV_OPERATION).is_none()
        {
            let operation = if reason == "Remove" { "DEL" } else { "PURGE" };
            message.headers.push(Header::new(headers::KV_OPERATION, operation));
        }
        message
    }

    /// Whether it is only the server's note that a subject's last message has gone.
    pub fn is_delete_marker(&self) -> bool {
        self.marker_reason().is_some() && self.position.is_some() && !self.is_of_bucket()
    }

    fn marker_reason(&self) -> Option<&str> {
        self.payload.is_empty().then(|| self.header(headers::MARKER_REASON))?
    }

    fn is_of_bucket(&self) -> bool {
        self.subject.starts_with("$KV.")
    }

    /// Marks it for the dead-letter stream, without a call.
    pub fn with_flaw(self, failure: Failure) -> Self {
        Self {
            flaw: Some(Box::new(Flaw { failure, raw_subject: self.raw_subject().to_vec() })),
            ..self
        }
    }

    /// The first header with this name, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        headers::find(&self.headers, name)
    }

    /// How many pipelines it has passed through.
    pub fn hops(&self) -> u32 {
        self.header(headers::HOPS).and_then(|hops| hops.parse().ok()).unwrap_or(0)
    }

    pub fn raw_subject(&self) -> &[u8] {
        self.flaw.as_ref().map_or(self.subject.as_bytes(), |flaw| &flaw.raw_subject)
    }

    /// The message without its content, which its stream can supply again.
    pub fn stub(&self) -> Self {
        let empty =
            Self::decode(self.position.clone(), self.attempt, b"", Bytes::new(), Bytes::new());
        Self { id: self.id, replays: self.replays, ..empty }
    }

    /// The memory that holding this message takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.subject.len()
            + self.header_block.len()
            + headers::weight(&self.headers)
            + self.payload.len()
            + self.state.as_ref().map_or(0, |state| state.weight())
            + self.replayed.as_ref().map_or(0, |replayed| replayed.original_payload.len())
    }
}

/// A message that a handler asks to publish, before any check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub subject: String,
    pub headers: Vec<Header>,
    pub payload: Vec<u8>,
    pub dedupe_id: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_recipe_is_fixed() {
        let position = Position {
            stream: "ORDERS".into(),
            sequence: 7,
            stored_at_ns: 1_700_000_000_000_000_000,
        };
        assert_eq!(position.id().to_string(), "88772bec79f6513942904ce12e894192");
    }
}

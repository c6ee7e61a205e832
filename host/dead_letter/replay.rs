//! A replay is a dead letter in another envelope, on its way back to its pipeline.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::DeadLetter;
use super::format::Envelope;
use crate::model::headers::{EXPECTED_LAST_ON_SUBJECT, MESSAGE_ID};
use crate::model::{
    Cause, Failure, Header, Id, IdBuilder, Message, Namespace, PastFailure, RERUN, Replayed, Route,
    Write, text,
};

/// Where the dead letter is, until someone deletes it.
const LETTER: &str = "Caddis-Letter";
/// The letter's own id.
const KEY: &str = "Caddis-Key";
/// A corrected payload may leave the letter's parts with nothing that refers to them.
const PARTS: &str = "Caddis-Parts-Id";
const RUN: &str = "Caddis-Run";
pub(super) const HISTORY_KEPT: usize = 10;

/// What a host tells the command that queued a replay, before it acks that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The sequence of the letter that was replayed.
    pub letter: u64,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Handled,
    Skipped,
    /// With the sequence of the new letter.
    DeadLetter(u64),
}

impl Report {
    /// With the run to tell. A redrive has none.
    pub fn of(replayed: &Replayed, ending: Ending) -> Option<(Id, Self)> {
        let origin = replayed.history.last()?;
        Some((origin.replay_run.parse().ok()?, Self { letter: origin.seq, ending }))
    }

    pub fn encode(&self, run: Id, namespace: &Namespace) -> Write {
        let payload = serde_json::to_vec(self).unwrap_or_default();
        Write::new(namespace.report_subject(run), Vec::new(), payload.into(), Route::Core)
    }
}

impl DeadLetter {
    /// A message that has not failed, in the form that the replay queue takes.
    pub fn for_rerun(pipeline: &str, run: Id, message: &Message, now: Timestamp) -> Self {
        let none = Failure::new(Cause::Malformed, "", "");
        let letter = Self::new(pipeline, &run.to_string(), "", message, &none, now);
        Self { cause: RERUN.into(), ..letter }
    }

    pub fn replay_subject(&self, namespace: &Namespace) -> String {
        namespace.replay_subject(&self.pipeline, &self.key)
    }

    /// The same for every replay and every drop of the letter at this sequence.
    pub fn claim_id(&self, sequence: u64) -> Id {
        IdBuilder::default().bytes(&self.key).number(sequence).finish()
    }

    /// The mark with which a drop uses up that id.
    pub fn encode_drop(&self, sequence: u64, subject: &str) -> Write {
        let id = Header::new(MESSAGE_ID, self.claim_id(sequence).to_string());
        Write::new(subject.into(), vec![id], Default::default(), Route::Stored)
    }

    /// The writes that queue the letter at this sequence, in order: any parts, then the replay.
    pub fn encode_replay(
        &self,
        sequence: u64,
        run: &str,
        namespace: &Namespace,
        max_payload: usize,
    ) -> Vec<Write> {
        let mut envelope = Envelope {
            subject: self.replay_subject(namespace),
            id: self.claim_id(sequence).to_string(),
            headers: vec![
                Header::new(EXPECTED_LAST_ON_SUBJECT, "0"),
                Header::new(LETTER, sequence.to_string()),
                Header::new(KEY, &self.key),
                Header::new(RUN, run),
            ],
        };
        envelope.headers.extend(self.parts.map(|id| Header::new(PARTS, id.to_string())));
        self.encode_as(envelope, namespace, max_payload)
    }

    /// The sequence and the key of the letter that a delivered replay was made from.
    pub fn origin_of(replay: &Message) -> (u64, &str) {
        let sequence = replay.header(LETTER).and_then(|sequence| sequence.parse().ok());
        (sequence.unwrap_or(0), replay.header(KEY).unwrap_or_default())
    }

    /// The message to run, where this letter is the content of the delivered `replay`.
    pub fn into_replayed(self, replay: &Message) -> Message {
        let (original, mut history) = (self.message(), self.history);
        history.push(PastFailure {
            seq: Self::origin_of(replay).0,
            cause: self.cause,
            code: self.code,
            reason: text::clip(&self.reason, 200),
            attempts: self.attempts,
            failed_at: self.failed_at,
            replay_run: replay.header(RUN).unwrap_or_default().into(),
        });
        // The entry of a rerun stays, since ids derive from it.
        let first = usize::from(history[0].cause == RERUN);
        history.drain(first..history.len().saturating_sub(HISTORY_KEPT - first).max(first));
        let parts = self.parts.or_else(|| replay.header(PARTS)?.parse().ok());
        let Self { stored_outputs, original_payload, .. } = self;
        let replayed =
            Replayed { delivery: replay.id, history, parts, stored_outputs, original_payload };
        Message {
            attempt: replay.attempt,
            replays: self.replays.saturating_add(1),
            replayed: Some(Arc::new(replayed)),
            ..original
        }
    }
}

//! Replays: a dead letter's way back to its own pipeline, through a work queue.

use std::sync::Arc;

use super::{Detail, ReadError, Store};
use crate::broker::{Answer, Lookup, StoredMessage};
use crate::dead_letter::{DeadLetter, Envelope};
use crate::model::headers::{self, EXPECTED_LAST_ON_SUBJECT};
use crate::model::{
    Blocker, BlockerKind, Cause, Failure, Header, Id, IdBuilder, Message, PastFailure, Refusal,
    Replayed, text,
};

/// Where the dead letter is, until someone deletes it.
const LETTER: &str = "Caddis-Letter";
/// The letter's own id.
const KEY: &str = "Caddis-Key";
/// A corrected payload may leave the letter's parts with nothing that refers to them.
const PARTS: &str = "Caddis-Parts-Id";
const RUN: &str = "Caddis-Run";
const HISTORY_KEPT: usize = 10;

impl Store<'_> {
    fn replay_subject(&self, letter: &DeadLetter) -> String {
        self.namespace.replay_subject(&letter.pipeline, &letter.key)
    }

    /// Queues a whole letter for its pipeline, then deletes it. Doing this twice, at any time or
    /// from two places, queues it once. `run` lets whoever asked recognise new failures.
    ///
    /// Returns false, and keeps the letter, if its message is waiting there with another payload.
    pub async fn replay(
        &self,
        sequence: u64,
        letter: &DeadLetter,
        run: &str,
    ) -> Result<bool, Blocker> {
        let id = IdBuilder::default()
            .bytes(&letter.key)
            .number(sequence)
            .bytes(&letter.payload)
            .finish()
            .to_string();
        let mut envelope = Envelope {
            subject: self.replay_subject(letter),
            id: id.clone(),
            headers: vec![
                Header::new(EXPECTED_LAST_ON_SUBJECT, "0"),
                Header::new(LETTER, sequence.to_string()),
                Header::new(KEY, &letter.key),
                Header::new(RUN, run),
            ],
        };
        envelope.headers.extend(letter.parts.map(|id| Header::new(PARTS, id.to_string())));
        for write in letter.encode_as(envelope, self.namespace, self.broker.max_payload()) {
            let refusal = match self.broker.store(&write).await {
                Answer::Conflict => match self.waiting(letter).await? {
                    Some(other) if id_of(&other).as_ref() != Some(&id) => return Ok(false),
                    // An earlier try queued it.
                    _ => continue,
                },
                answer => answer.into_result(&write.subject).err(),
            };
            // Parts are written again to renew their age, which a full stream may refuse.
            let is_part = write.headers.is_empty();
            match refusal {
                None => {}
                Some(_) if is_part && self.part(&write.subject).await?.is_some() => {}
                Some(Refusal::ForNow(blocker)) => return Err(blocker),
                Some(Refusal::Never(reason)) => return Err(BlockerKind::Full.because(reason)),
            }
        }
        self.broker.delete_message(&self.namespace.dead_letter_stream(), sequence).await?;
        Ok(true)
    }

    async fn waiting(&self, letter: &DeadLetter) -> Result<Option<StoredMessage>, Blocker> {
        let subject = &self.replay_subject(letter);
        self.broker.stored_message(&self.namespace.replay_stream(), Lookup::Last { subject }).await
    }

    /// Deletes a letter, and its parts unless a replay that was cut short still needs them.
    pub async fn drop(&self, sequence: u64, letter: Option<&DeadLetter>) -> Result<(), Blocker> {
        self.broker.delete_message(&self.namespace.dead_letter_stream(), sequence).await?;
        let Some((letter, parts)) = letter.and_then(|letter| Some((letter, letter.parts?))) else {
            return Ok(());
        };
        match self.waiting(letter).await? {
            Some(_) => Ok(()),
            None => self.free_parts(parts).await,
        }
    }

    pub async fn free_parts(&self, id: Id) -> Result<(), Blocker> {
        self.broker
            .purge(
                &self.namespace.parts_stream(),
                &self.namespace.parts_subject(&format!("{id}.>")),
            )
            .await
    }

    /// The original message of a delivered replay. `None` if its parts are gone, which happens when
    /// it has been handled already and only its ack was lost.
    pub async fn take_up(&self, replay: &Message) -> Result<Option<Message>, Blocker> {
        let mut letter =
            match self.open(0, &replay.header_block, replay.payload.clone(), Detail::Whole).await {
                Ok(letter) => letter,
                Err(ReadError::Broker(blocker)) => return Err(blocker),
                Err(ReadError::PartsGone(_)) => return Ok(None),
                Err(ReadError::Unreadable(_, problem)) => {
                    let failure = Failure::new(
                        Cause::Malformed,
                        "unreadable-replay",
                        format!("the replay cannot be read: {problem}"),
                    );
                    return Ok(Some(replay.clone().with_flaw(failure)));
                }
            };
        let (key, original) = (replay.header(KEY).unwrap_or_default(), letter.message());
        let sequence =
            replay.header(LETTER).and_then(|sequence| sequence.parse().ok()).unwrap_or(0);
        self.delete_if_still_there(sequence, key).await?;

        letter.history.push(PastFailure {
            seq: sequence,
            cause: letter.cause,
            code: letter.code,
            reason: text::clip(&letter.reason, 200),
            attempts: letter.attempts,
            failed_at: letter.failed_at,
            replay_run: replay.header(RUN).unwrap_or_default().into(),
        });
        letter.history.drain(..letter.history.len().saturating_sub(HISTORY_KEPT));
        let parts = letter.parts.or_else(|| replay.header(PARTS)?.parse().ok());
        Ok(Some(Message {
            attempt: replay.attempt,
            replays: letter.replays.saturating_add(1),
            replayed: Some(Arc::new(Replayed {
                delivery: replay.id,
                history: letter.history,
                parts,
            })),
            ..original
        }))
    }

    /// Whoever queued the replay may have died before deleting the letter.
    async fn delete_if_still_there(&self, sequence: u64, key: &str) -> Result<(), Blocker> {
        let Some(stored) = self.fetch(Lookup::Sequence(sequence.max(1))).await? else {
            return Ok(());
        };
        // In a stream that was made again, the sequence is another letter's.
        if id_of(&stored).as_deref() == Some(key) {
            self.broker.delete_message(&self.namespace.dead_letter_stream(), sequence).await?;
        }
        Ok(())
    }
}

fn id_of(stored: &StoredMessage) -> Option<String> {
    headers::find(&headers::parse(&stored.header_block).ok()?, headers::MESSAGE_ID)
        .map(String::from)
}

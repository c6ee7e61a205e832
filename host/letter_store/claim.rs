//! Gives each dead letter one fate, however many replays and drops reach for it.
//!
//! A replay, and the mark that a drop stores first, go to the replay queue under the same
//! `Nats-Msg-Id`. The stream takes the first and calls the others duplicates.
//!
//! A full queue takes no mark, and a restart forgets the id of a mark that has been purged. So a
//! replay also stores an intent before it looks whether its letters are there, and deletes that once
//! it has queued them. A drop looks for intents after it has deleted its letters. When those are
//! gone, no replay of its letters is still to come.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Letter, Store, absent_if_missing, refused};
use crate::broker::{Lookup, Need, StoredMessage};
use crate::dead_letter::DeadLetter;
use crate::model::{Answer, Blocker, BlockerKind, Route, Scope, Write, clock};

const TRIES: u32 = 20;
const RETRY_EVERY: Duration = Duration::from_millis(50);
/// A replay queues nothing later than this after it has sent its intent.
const QUEUE_WITHIN: Duration = Duration::from_secs(10);
/// An intent of this age is that of a replay which was cut short.
const INTENT_LASTS: Duration = Duration::from_secs(30);
const EMPTY: Need = Need { at_most: 0, ..Need::HEAD };

pub(super) struct Intent {
    sequence: u64,
    until: Instant,
}

impl Intent {
    pub fn check(&self) -> Result<(), Blocker> {
        let late = "the replay was held up for so long that its letters may have been dropped";
        if clock::now() < self.until { Ok(()) } else { Err(BlockerKind::Broker.because(late)) }
    }
}

impl Store<'_> {
    /// Stores a replay or a drop's mark. [`Answer::Conflict`] means that another came first.
    pub(super) async fn claim(&self, write: &Write) -> Answer {
        for _ in 1..TRIES {
            match self.broker.store_first(write).await {
                // A cluster says so while it is still storing the other.
                Answer::FalseDuplicate | Answer::Refused(Scope::Stream, _) => {}
                answer => return answer,
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
        self.broker.store_first(write).await
    }

    pub(super) async fn store_intent(&self) -> Result<Intent, Blocker> {
        let until = clock::now() + QUEUE_WITHIN;
        let subject = self.namespace.intent_subject();
        let write = Write::new(subject, Vec::new(), Bytes::new(), Route::Stored);
        let sequence = self.queued_at(self.broker.store(&write).await, &write)?;
        Ok(Intent { sequence, until })
    }

    pub(super) async fn delete_intent(&self, intent: Intent) -> Result<(), Blocker> {
        self.broker.delete_message(&self.namespace.replay_stream(), intent.sequence).await.map(drop)
    }

    /// Waits for the replays that may have seen a letter before now. False if `patience` ends first.
    pub(super) async fn outlast_intents(&self, patience: Duration) -> Result<bool, Blocker> {
        let (stream, subject) = (&self.namespace.replay_stream(), &self.namespace.intent_subject());
        let find = async |lookup| absent_if_missing(self.broker.read(stream, lookup, EMPTY).await);
        let Some(newest) = find(Lookup::Last { subject }).await? else { return Ok(true) };
        // Ages go by the server's clock, since this machine's may differ.
        let then = self.broker.led_stream(stream).await?.ts;
        let began = clock::now();
        while let Some(oldest) = find(Lookup::Next { filter: subject, from: 1 }).await?
            && oldest.sequence <= newest.sequence
        {
            let waited = clock::now() - began;
            let age = Duration::try_from(then.duration_since(oldest.stored_at)).unwrap_or_default();
            if age + waited > INTENT_LASTS {
                self.broker.delete_message(stream, oldest.sequence).await?;
            } else if waited > patience {
                return Ok(false);
            } else {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
        Ok(true)
    }

    /// The sequence of the letter whose replay of this message is in the queue.
    pub(super) async fn waiting(&self, letter: &DeadLetter) -> Result<Option<u64>, Blocker> {
        let (stream, subject) =
            (self.namespace.replay_stream(), &letter.replay_subject(self.namespace));
        let origin =
            |stored: StoredMessage| DeadLetter::origin_of(&stored.into_message(&stream, 1)).0;
        Ok(self.fetch(&stream, Lookup::Last { subject }, Need::HEAD).await?.map(origin))
    }

    /// The queue's sequence of a pipeline's first replay at or after `from`.
    pub async fn next_waiting(&self, pipeline: &str, from: u64) -> Result<Option<u64>, Blocker> {
        let (stream, filter) =
            (self.namespace.replay_stream(), &self.namespace.replay_subject(pipeline, "*"));
        let next = self.fetch(&stream, Lookup::Next { filter, from }, Need::HEAD).await;
        Ok(next?.map(|stored| stored.sequence))
    }

    /// Whether it was this call that deleted the letter.
    pub async fn delete(&self, sequence: u64) -> Result<bool, Blocker> {
        self.broker.delete_message(&self.namespace.dead_letter_stream(), sequence).await
    }

    /// The same for several.
    pub(super) async fn delete_all(&self, letters: &[&Letter]) -> Vec<Result<bool, Blocker>> {
        let stream = self.namespace.dead_letter_stream();
        self.broker.delete_messages(&stream, &sequences_of(letters)).await
    }

    /// Those that are still stored, and those that are gone.
    pub(super) async fn sort_out<'l>(
        &self,
        letters: Vec<&'l Letter>,
    ) -> Result<(Vec<&'l Letter>, Vec<&'l Letter>), Blocker> {
        let stored = self.existing(&sequences_of(&letters)).await?;
        Ok(letters.into_iter().partition(|(sequence, _)| stored.binary_search(sequence).is_ok()))
    }

    /// Where the queue has stored this write.
    pub(super) fn queued_at(&self, answer: Answer, write: &Write) -> Result<u64, Blocker> {
        let Answer::Refused(Scope::Room, said) = answer else {
            return answer.into_result(&write.subject).map_err(refused);
        };
        Err(BlockerKind::Full.because(format!(
            "stream {}, where replays wait, is full ({said}); wait until a host has run them, and \
             then replay more slowly with --rate, or raise `max_replay_bytes` under [dlq] and \
             restart a host",
            self.namespace.replay_stream()
        )))
    }
}

fn sequences_of(letters: &[&Letter]) -> Vec<u64> {
    letters.iter().map(|(sequence, _)| *sequence).collect()
}

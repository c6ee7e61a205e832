//! Gives each dead letter one fate, however many replays and drops reach for it.
//!
//! A replay, and the mark that a drop stores first, go to the replay queue under the same
//! `Nats-Msg-Id`. The stream takes the first and calls the others duplicates. That outlasts anyone's
//! reading of the letter, which is only seconds old.

use std::time::Duration;

use super::Store;
use crate::broker::{Lookup, StoredMessage};
use crate::dead_letter::DeadLetter;
use crate::model::{Answer, Blocker, Scope, Write};

const TRIES: u32 = 20;
const RETRY_EVERY: Duration = Duration::from_millis(50);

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

    /// The sequence of the letter whose replay of this message is in the queue.
    pub(super) async fn waiting(&self, letter: &DeadLetter) -> Result<Option<u64>, Blocker> {
        let (stream, subject) =
            (self.namespace.replay_stream(), &letter.replay_subject(self.namespace));
        let origin =
            |stored: StoredMessage| DeadLetter::origin_of(&stored.into_message(&stream, 1)).0;
        Ok(self.fetch(&stream, Lookup::Last { subject }).await?.map(origin))
    }

    /// The queue's sequence of a pipeline's first replay at or after `from`.
    pub async fn next_waiting(&self, pipeline: &str, from: u64) -> Result<Option<u64>, Blocker> {
        let filter = &self.namespace.replay_subject(pipeline, "*");
        let next = self.fetch(&self.namespace.replay_stream(), Lookup::Next { filter, from }).await;
        Ok(next?.map(|stored| stored.sequence))
    }

    /// Whether it was this call that deleted the letter.
    pub async fn delete(&self, sequence: u64) -> Result<bool, Blocker> {
        self.broker.delete_message(&self.namespace.dead_letter_stream(), sequence).await
    }
}

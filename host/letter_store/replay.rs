//! Replays: a dead letter's way back to its own pipeline, through a work queue.

use super::{Detail, ReadError, Store};
use crate::broker::{Lookup, StoredMessage};
use crate::dead_letter::DeadLetter;
use crate::model::{Answer, Blocker, BlockerKind, Cause, Failure, Id, Message, Refusal, headers};

impl Store<'_> {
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
        let id = letter.replay_id(sequence).to_string();
        for write in letter.encode_replay(sequence, run, self.namespace, self.broker.max_payload())
        {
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
        let subject = &letter.replay_subject(self.namespace);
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
        let letter =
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
        let (sequence, key) = DeadLetter::origin_of(replay);
        self.delete_if_still_there(sequence, key).await?;
        Ok(Some(letter.into_replayed(replay)))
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

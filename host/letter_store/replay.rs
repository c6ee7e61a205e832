//! Replays: a dead letter's way back to its own pipeline, through a work queue.

use std::time::{Duration, Instant};

use super::{Detail, ReadError, Store, absent_if_missing, refused};
use crate::broker::{Lookup, StoredMessage};
use crate::dead_letter::{DeadLetter, Report};
use crate::model::{Answer, Blocker, BlockerKind, Cause, Failure, Id, Message, headers};

/// How long a drop may take from its mark to deleting the letter.
const DROP_WITHIN: Duration = Duration::from_secs(5);

/// What came of a try to replay a letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queued {
    /// With its sequence in the queue.
    Now(u64),
    /// Another replay or a drop came first.
    Taken,
    /// The letter stays, since another replay of its message is in the queue.
    BehindAnother,
    /// The letter stays, since a drop claimed it and was cut short.
    Reserved,
}

impl Store<'_> {
    /// Queues a whole letter, which was read just now, for its pipeline, then deletes it. `run` is
    /// told how it ends.
    pub async fn replay(
        &self,
        sequence: u64,
        letter: &DeadLetter,
        run: &str,
        is_corrected: bool,
    ) -> Result<Queued, Blocker> {
        let writes = letter.encode_replay(sequence, run, self.namespace, self.broker.max_payload());
        let Some((replay, parts)) = writes.split_last() else { return Ok(Queued::Taken) };
        // Parts that are there are written again, which keeps a sweep from taking them if the letter
        // expires just now. A full stream may refuse that.
        for part in parts {
            if let Err(refusal) = self.broker.store(part).await.into_result(&part.subject)
                && self.part(&part.subject).await?.is_none()
            {
                return Err(refused(refusal));
            }
        }
        // A drop leaves no mark in a queue that is full.
        if !self.has(sequence).await? {
            return Ok(Queued::Taken);
        }
        let queued = match self.claim(replay).await {
            Answer::Conflict => match self.waiting(letter).await? {
                // Whoever queued it may have been cut short.
                Some(origin) if origin == sequence && !is_corrected => Queued::Taken,
                Some(_) => return Ok(Queued::BehindAnother),
                None if !self.leaves(sequence).await? => return Ok(Queued::Reserved),
                // A replay may have taken it meanwhile, so only a sweep can tell who needs the parts.
                None => return Ok(Queued::Taken),
            },
            answer => Queued::Now(answer.into_result(&replay.subject).map_err(refused)?),
        };
        self.delete(sequence).await?;
        Ok(queued)
    }

    /// Whether a letter is gone, or goes within the time that a drop takes.
    async fn leaves(&self, sequence: u64) -> Result<bool, Blocker> {
        let deadline = Instant::now() + DROP_WITHIN;
        while self.has(sequence).await? {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(true)
    }

    /// Returns once the server has read the report. Whoever waits for one that the account may not
    /// send says that none came, so that holds up no replay.
    pub async fn report(&self, run: Id, report: Report) -> Result<(), Blocker> {
        match self.broker.store(&report.encode(run, self.namespace)).await {
            Answer::Unsent(blocker) if blocker.kind != BlockerKind::Denied => Err(blocker),
            _ => Ok(()),
        }
    }

    pub async fn free_parts(&self, id: Id) -> Result<(), Blocker> {
        self.broker
            .purge(
                &self.namespace.parts_stream(),
                &self.namespace.parts_subject(&format!("{id}.>")),
                None,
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
        // The pipeline's budget bounds these reads, since it holds a replay as large as each.
        let stream = self.namespace.dead_letter_stream();
        let stored = self.broker.stored_message(&stream, Lookup::Sequence(sequence.max(1))).await;
        let Some(stored) = absent_if_missing(stored)? else { return Ok(()) };
        // In a stream that was made again, the sequence is another letter's.
        if id_of(&stored).as_deref() == Some(key) {
            self.delete(sequence).await?;
        }
        Ok(())
    }
}

fn id_of(stored: &StoredMessage) -> Option<String> {
    headers::find(&headers::parse(&stored.header_block).ok()?, headers::MESSAGE_ID)
        .map(String::from)
}

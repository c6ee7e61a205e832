//! Replays: a dead letter's way back to its own pipeline, through a work queue.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};

use super::claim::Intent;
use super::{Detail, Letter, ReadError, Store, WRITES_AT_ONCE, absent_if_missing, refused};
use crate::broker::{Lookup, Need, StoredMessage};
use crate::dead_letter::{DeadLetter, Report};
use crate::model::{
    Answer, Blocker, BlockerKind, Cause, Failure, Id, Message, RERUN, Write, headers,
};

const PARTS_AT_ONCE: usize = 16;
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

/// What came of one replay's write.
enum Try {
    Queued(u64),
    /// The queue has seen its id, or holds another replay of its message.
    Second,
    Gone,
    Failed(Blocker),
    /// Another had failed.
    Skipped,
}

impl Store<'_> {
    /// Queues whole letters for their pipelines, then deletes them. `run` is told how each ends, and
    /// `tell` what came of each here, which stands even if the rest fails.
    pub async fn replay(
        &self,
        letters: &[Letter],
        run: &str,
        is_corrected: bool,
        mut tell: impl FnMut(&Letter, Queued),
    ) -> Result<(), Blocker> {
        if letters.is_empty() {
            return Ok(());
        }
        let replays = self.prepare(letters, run).await?;
        let intent = self.store_intent().await?;
        let answers = self.queue(letters, &replays, &intent).await;
        // After a write that got no answer, the intent stays, since that write may still arrive.
        let is_open = |it: &Try| matches!(it, Try::Failed(it) if it.kind == BlockerKind::Broker);
        let mut failure = None;
        if !answers.iter().flatten().any(is_open) {
            failure = self.delete_intent(intent).await.err();
        }
        let (mut queued, mut second) = (Vec::new(), Vec::new());
        for (letter, answer) in letters.iter().zip(answers?) {
            match answer {
                Try::Queued(at) => {
                    tell(letter, Queued::Now(at));
                    queued.push(letter);
                }
                Try::Second => second.push(letter),
                Try::Gone => tell(letter, Queued::Taken),
                Try::Failed(blocker) => failure = Some(blocker),
                Try::Skipped => {}
            }
        }
        self.delete_all(&queued).await.into_iter().try_for_each(|it| it.map(drop))?;
        failure.map_or(Ok(()), Err)?;
        self.give_way(second, is_corrected, tell).await
    }

    /// Queues stream messages in the form of letters. Returns where, for those that this run had not
    /// queued before.
    pub async fn rerun(&self, messages: &[Letter], run: Id) -> Result<Vec<u64>, Blocker> {
        let writes = self.prepare(messages, &run.to_string()).await?;
        let queue = async |write| match self.claim(write).await {
            Answer::Conflict => Ok(None),
            answer => self.queued_at(answer, write).map(Some),
        };
        let queued = stream::iter(&writes).map(queue).buffered(WRITES_AT_ONCE);
        queued.try_filter_map(async |at| Ok(at)).try_collect().await
    }

    /// The queue's last sequence.
    pub async fn last_queued(&self) -> Result<u64, Blocker> {
        Ok(self.broker.led_stream(&self.namespace.replay_stream()).await?.state.last_seq)
    }

    /// Stores the letters' parts, and returns the write that queues each letter.
    async fn prepare(&self, letters: &[Letter], run: &str) -> Result<Vec<Write>, Blocker> {
        let (max_payload, mut replays, mut parts) =
            (self.broker.max_payload(), Vec::new(), Vec::new());
        for (sequence, letter) in letters {
            let mut writes = letter.encode_replay(*sequence, run, self.namespace, max_payload);
            replays.extend(writes.pop());
            parts.extend(writes.into_iter().map(|part| self.store_part(part)));
        }
        stream::iter(parts).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        Ok(replays)
    }

    /// A part that is there is written again, which keeps a sweep from taking it if the letter expires
    /// just now. A full stream may refuse that.
    async fn store_part(&self, part: Write) -> Result<(), Blocker> {
        let Err(refusal) = self.broker.store(&part).await.into_result(&part.subject) else {
            return Ok(());
        };
        if Box::pin(self.part(&part.subject)).await?.is_some() {
            return Ok(());
        }
        let (blocker, stream) = (refused(refusal), self.namespace.parts_stream());
        Err(match blocker.kind {
            BlockerKind::Full => blocker.kind.because(format!(
                "{}. That is stream {stream}, whose limit is `max_bytes` under [dlq]",
                blocker.detail
            )),
            _ => blocker,
        })
    }

    /// Sends the replays of those letters that are still there, until one fails.
    async fn queue(
        &self,
        letters: &[Letter],
        replays: &[Write],
        intent: &Intent,
    ) -> Result<Vec<Try>, Blocker> {
        let sequences: Vec<u64> = letters.iter().map(|(sequence, _)| *sequence).collect();
        let (stored, has_failed) = (self.existing(&sequences).await?, AtomicBool::new(false));
        let mut tries = Vec::new();
        for (sequence, replay) in sequences.iter().zip(replays) {
            let (is_there, has_failed) = (stored.binary_search(sequence).is_ok(), &has_failed);
            tries.push(async move {
                if !is_there {
                    return Try::Gone;
                }
                if has_failed.load(Relaxed) {
                    return Try::Skipped;
                }
                Box::pin(self.queue_one(replay, intent)).await.unwrap_or_else(|blocker| {
                    has_failed.store(true, Relaxed);
                    Try::Failed(blocker)
                })
            });
        }
        Ok(stream::iter(tries).buffered(WRITES_AT_ONCE).collect().await)
    }

    async fn queue_one(&self, replay: &Write, intent: &Intent) -> Result<Try, Blocker> {
        intent.check()?;
        match self.claim(replay).await {
            Answer::Conflict => Ok(Try::Second),
            answer => self.queued_at(answer, replay).map(Try::Queued),
        }
    }

    /// Finds out who came first to these letters. A replay may have taken one meanwhile, so only a
    /// sweep can tell who needs its parts.
    async fn give_way(
        &self,
        letters: Vec<&Letter>,
        is_corrected: bool,
        mut tell: impl FnMut(&Letter, Queued),
    ) -> Result<(), Blocker> {
        let (letters, gone) = self.sort_out(letters).await?;
        gone.into_iter().for_each(|letter| tell(letter, Queued::Taken));
        let reads: Vec<_> = letters.iter().map(|(_, letter)| self.waiting(letter)).collect();
        let origins = try_join_all(reads).await?;
        let (mut queued, mut marked) = (Vec::new(), Vec::new());
        for (letter, origin) in letters.into_iter().zip(origins) {
            match origin {
                Some(origin) if origin == letter.0 && !is_corrected => queued.push(letter),
                Some(_) => tell(letter, Queued::BehindAnother),
                None => marked.push(letter),
            }
        }
        // Whoever queued them may have been cut short.
        self.delete_all(&queued).await.into_iter().try_for_each(|it| it.map(drop))?;
        queued.into_iter().for_each(|letter| tell(letter, Queued::Taken));
        let deadline = Instant::now() + DROP_WITHIN;
        loop {
            let (left, gone) = self.sort_out(marked).await?;
            gone.into_iter().for_each(|letter| tell(letter, Queued::Taken));
            if left.is_empty() || Instant::now() >= deadline {
                left.into_iter().for_each(|letter| tell(letter, Queued::Reserved));
                return Ok(());
            }
            marked = left;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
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
        let letter = match self.open(0, &replay.header_block, &replay.payload, Detail::Whole).await
        {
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
        if letter.cause != RERUN {
            self.delete_if_still_there(sequence, key, letter.parts.is_some()).await?;
        }
        Ok(Some(letter.into_replayed(replay)))
    }

    /// Whoever queued the replay may have died before deleting the letter.
    async fn delete_if_still_there(
        &self,
        sequence: u64,
        key: &str,
        has_parts: bool,
    ) -> Result<(), Blocker> {
        // The pipeline's budget bounds these reads, since it holds a replay as large as each. A letter
        // that is too large for a direct get has a replay with parts.
        let at_most = if has_parts { usize::MAX } else { self.broker.max_readable("") };
        let (stream, need) = (self.namespace.dead_letter_stream(), Need { at_most, ..Need::HEAD });
        let stored = self.broker.read(&stream, Lookup::Sequence(sequence.max(1)), need).await;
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

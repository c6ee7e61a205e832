//! Drops dead letters in two steps, between which they can be saved.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};

use super::{Letter, Store, WRITES_AT_ONCE};
use crate::model::{Answer, Blocker, Id, Scope};

/// How long to wait for replays so that the marks can be purged. After that they are left to a sweep.
const PATIENCE: Duration = Duration::from_secs(2);
const PURGES_AT_ONCE: usize = 32;

/// Letters that a drop has claimed.
pub struct Reserved<'l> {
    pub letters: Vec<&'l Letter>,
    /// Of this drop's marks.
    subject: String,
    /// The queue had no room for their marks, so a replay may still take them.
    unmarked: BTreeSet<u64>,
}

impl Store<'_> {
    /// Keeps any replay from taking these letters, and returns those that none has taken.
    pub async fn reserve<'l>(&self, letters: &'l [Letter]) -> Result<Reserved<'l>, Blocker> {
        let subject = self.namespace.drop_subject(&Id::random().to_string());
        let marks: Vec<_> = letters.iter().map(|letter| self.mark(letter, &subject)).collect();
        let marks: Vec<_> = stream::iter(marks).buffered(WRITES_AT_ONCE).try_collect().await?;
        let refused = letters.iter().zip(marks).filter(|(_, mark)| *mark == Mark::Refused);
        let unmarked = refused.map(|((sequence, _), _)| *sequence).collect();
        let (queued, free) = self.split_off_queued(letters.iter().collect()).await?;
        // Whoever queued them may have been cut short.
        self.delete_all(&queued).await.into_iter().try_for_each(|it| it.map(drop))?;
        // A replay that has left the queue has deleted its letter. So one that is still there was
        // claimed by this drop, or by another, which may have been cut short.
        let (letters, _) = self.sort_out(free).await?;
        Ok(Reserved { letters, subject, unmarked })
    }

    /// Deletes reserved letters and their parts, and tells of each to which no rival was quicker.
    pub async fn drop(
        &self,
        Reserved { letters, subject, unmarked }: Reserved<'_>,
        mut tell: impl FnMut(&Letter),
    ) -> Result<(), Blocker> {
        let (mut dropped, mut in_doubt, mut failure) = (Vec::new(), Vec::new(), None);
        let deleted = self.delete_all(&letters).await;
        for (letter, deleted) in letters.into_iter().zip(deleted) {
            match deleted {
                Ok(true) if unmarked.contains(&letter.0) => in_doubt.push(letter),
                Ok(true) => {
                    tell(letter);
                    dropped.push(letter);
                }
                Ok(false) => {}
                Err(blocker) => failure = Some(blocker),
            }
        }
        let patience = if in_doubt.is_empty() { PATIENCE } else { Duration::MAX };
        let is_quiet = self.outlast_intents(patience).await?;
        for letter in self.never_replayed(in_doubt, &subject).await? {
            tell(letter);
            dropped.push(letter);
        }
        let parts: Vec<_> = dropped.iter().filter_map(|(_, letter)| letter.parts).collect();
        let purges: Vec<_> = parts.into_iter().map(|id| self.free_parts(id)).collect();
        stream::iter(purges).buffer_unordered(PURGES_AT_ONCE).try_collect::<()>().await?;
        failure.map_or(Ok(()), Err)?;
        if is_quiet {
            self.broker.purge(&self.namespace.replay_stream(), &subject, None).await?;
        }
        Ok(())
    }

    async fn mark(&self, (sequence, letter): &Letter, subject: &str) -> Result<Mark, Blocker> {
        let write = letter.encode_drop(*sequence, subject);
        match self.claim(&write).await {
            Answer::Conflict => Ok(Mark::Second),
            // A drop is how to make room, so it goes on.
            Answer::FalseDuplicate | Answer::NoStream | Answer::Refused(Scope::Room, _) => {
                Ok(Mark::Refused)
            }
            answer => self.queued_at(answer, &write).map(|_| Mark::First),
        }
    }

    /// Those whose replay is in the queue, and the others. Such a replay may be older than the
    /// stream's memory of ids.
    async fn split_off_queued<'l>(
        &self,
        letters: Vec<&'l Letter>,
    ) -> Result<(Vec<&'l Letter>, Vec<&'l Letter>), Blocker> {
        let pipelines: BTreeSet<&str> = letters.iter().map(|(_, it)| &*it.pipeline).collect();
        let mut suspects = Vec::new();
        for pipeline in pipelines {
            if self.next_waiting(pipeline, 1).await?.is_some() {
                suspects.extend(letters.iter().filter(|(_, it)| it.pipeline == pipeline).copied());
            }
        }
        let reads: Vec<_> = suspects.iter().map(|(_, letter)| self.waiting(letter)).collect();
        let origins = try_join_all(reads).await?;
        let own = suspects.iter().zip(origins).filter(|(it, origin)| *origin == Some(it.0));
        let queued: BTreeSet<u64> = own.map(|(it, _)| it.0).collect();
        Ok(letters.into_iter().partition(|(sequence, _)| queued.contains(sequence)))
    }

    /// Of letters that were deleted with no mark, those that no replay got in for. Even a full queue
    /// calls a mark a duplicate if it has had the replay.
    async fn never_replayed<'l>(
        &self,
        letters: Vec<&'l Letter>,
        subject: &str,
    ) -> Result<Vec<&'l Letter>, Blocker> {
        let (_, free) = self.split_off_queued(letters).await?;
        let marks: Vec<_> = free.iter().map(|letter| self.mark(letter, subject)).collect();
        let marks: Vec<_> = stream::iter(marks).buffered(WRITES_AT_ONCE).try_collect().await?;
        let own = free.into_iter().zip(marks).filter(|(_, mark)| *mark != Mark::Second);
        Ok(own.map(|(letter, _)| letter).collect())
    }
}

#[derive(PartialEq, Eq)]
enum Mark {
    First,
    /// A replay or another drop came before it.
    Second,
    Refused,
}

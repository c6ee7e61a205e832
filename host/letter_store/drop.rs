//! Drops dead letters in two steps, between which they can be saved.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use super::{Store, refused};
use crate::dead_letter::DeadLetter;
use crate::model::{Answer, Blocker, Scope};

impl Store<'_> {
    /// Keeps any replay from taking these letters, and returns those that none has taken.
    pub async fn reserve(
        &self,
        letters: Vec<(u64, DeadLetter)>,
    ) -> Result<Vec<(u64, DeadLetter)>, Blocker> {
        let marks = letters.iter().map(|(sequence, letter)| self.mark(*sequence, letter));
        let are_first = try_join_all(marks).await?;
        self.forget_marks().await?;
        // A replay that was cut short may be older than the stream's memory of ids.
        let pipelines: BTreeSet<&str> = letters.iter().map(|(_, it)| &*it.pipeline).collect();
        let mut replaying = BTreeSet::new();
        for pipeline in pipelines {
            replaying.extend(self.next_waiting(pipeline, 1).await?.map(|_| pipeline.to_owned()));
        }
        let replaying = &replaying;
        let checks = letters.into_iter().zip(are_first).map(|((sequence, letter), is_first)| {
            self.keep_if_free(sequence, replaying.contains(&letter.pipeline), is_first, letter)
        });
        Ok(try_join_all(checks).await?.into_iter().flatten().collect())
    }

    /// Whether nobody had claimed the letter before.
    async fn mark(&self, sequence: u64, letter: &DeadLetter) -> Result<bool, Blocker> {
        let write = letter.encode_drop(sequence, self.namespace);
        match self.claim(&write).await {
            Answer::Done(_) => Ok(true),
            // A queue that is full or gone takes no replay either, and a drop is how to make room.
            Answer::Conflict
            | Answer::FalseDuplicate
            | Answer::NoStream
            | Answer::Refused(Scope::Room, _) => Ok(false),
            answer => answer.into_result(&write.subject).map(|_| false).map_err(refused),
        }
    }

    async fn keep_if_free(
        &self,
        sequence: u64,
        may_be_queued: bool,
        is_first: bool,
        letter: DeadLetter,
    ) -> Result<Option<(u64, DeadLetter)>, Blocker> {
        if may_be_queued && self.waiting(&letter).await? == Some(sequence) {
            self.delete(sequence).await?;
            return Ok(None);
        }
        // A replay that has left the queue has deleted its letter. So one that is still there was
        // claimed by a drop, which may have been cut short.
        Ok((is_first || self.has(sequence).await?).then_some((sequence, letter)))
    }

    /// The stream remembers their ids without them.
    pub(super) async fn forget_marks(&self) -> Result<(), Blocker> {
        let (stream, subject) = (self.namespace.replay_stream(), self.namespace.drop_subject());
        self.broker.purge(&stream, &subject, None).await
    }

    /// Deletes a reserved letter and its parts. Returns false if a rival was quicker.
    pub async fn drop(&self, sequence: u64, letter: &DeadLetter) -> Result<bool, Blocker> {
        if !self.delete(sequence).await? {
            return Ok(false);
        }
        // The first mark may have been refused for want of the room that the delete has made.
        let mark = letter.encode_drop(sequence, self.namespace);
        if let Answer::Done(_) = self.broker.store_first(&mark).await {
            self.forget_marks().await?;
        }
        if let Some(id) = letter.parts {
            // A replay that got in while there was no mark needs them.
            if self.waiting(letter).await? == Some(sequence) {
                return Ok(false);
            }
            self.free_parts(id).await?;
        }
        Ok(true)
    }
}

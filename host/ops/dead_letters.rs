//! Finds the dead letters that an operator asks for, and groups them.

use std::collections::{BTreeMap, VecDeque};

use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::Serialize;

use crate::broker::StoredMessage;
use crate::dead_letter::{DeadLetter, Detail, ReadError, Store};
use crate::model::text::Line;
use crate::model::{Blocker, Cause, subject};

/// Lookups in flight, which is also the most letters in memory.
const MOST_AT_ONCE: u64 = 32;
/// A handler chooses its codes, and may never repeat one.
const MOST_GROUPS: usize = 1_000;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Empty for any.
    pub sequences: Vec<u64>,
    pub pipeline: Option<String>,
    pub cause: Option<Cause>,
    pub code: Option<String>,
    /// May hold wildcards.
    pub subject: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub limit: Option<u64>,
}

impl Selection {
    fn matches(&self, letter: &DeadLetter) -> bool {
        self.pipeline.as_ref().is_none_or(|pipeline| *pipeline == letter.pipeline)
            && self.cause.is_none_or(|cause| cause.name() == letter.cause)
            && self.code.as_ref().is_none_or(|code| *code == letter.code)
            && self
                .subject
                .as_ref()
                .is_none_or(|filter| subject::covers(filter, &letter.subject_text()))
            && self.since.is_none_or(|since| letter.failed_at >= since)
            && self.until.is_none_or(|until| letter.failed_at < until)
    }
}

/// Goes through a selection, oldest first, in constant memory. It ends at what was there when it
/// began, so it never meets the letters that its own replays cause.
#[derive(Clone)]
pub struct Listing<'a> {
    pub store: Store<'a>,
    selection: Selection,
    fetched: VecDeque<StoredMessage>,
    at_once: u64,
    found: u64,
    /// The first and the last sequence to look at, and the next one to fetch.
    pub range: (u64, u64),
    pub position: u64,
    /// Letters that could not be read, and were reported.
    pub unreadable: u64,
}

impl<'a> Listing<'a> {
    pub async fn new(store: Store<'a>, mut selection: Selection) -> Result<Self, Blocker> {
        selection.sequences.sort_unstable();
        selection.sequences.dedup();
        let range = store.range().await?;
        Ok(Self {
            store,
            selection,
            fetched: VecDeque::new(),
            at_once: 1,
            found: 0,
            range,
            position: range.0,
            unreadable: 0,
        })
    }

    /// A letter that cannot be read is reported and passed over, so that it hides no others.
    pub async fn next(&mut self, detail: Detail) -> Result<Option<(u64, DeadLetter)>, Blocker> {
        while self.selection.limit.is_none_or(|limit| self.found < limit)
            && let Some(stored) = self.next_stored().await?
        {
            let sequence = stored.sequence;
            let letter = match self.store.read(stored.clone(), Detail::Summary).await {
                Ok(letter) if !self.selection.matches(&letter) => continue,
                Ok(letter) if letter.has_parts && detail == Detail::Whole => {
                    self.store.read(stored, detail).await
                }
                letter => letter,
            };
            match letter {
                Ok(letter) => {
                    self.found += 1;
                    return Ok(Some((sequence, letter)));
                }
                Err(ReadError::Broker(blocker)) => return Err(blocker),
                Err(error) => {
                    tracing::warn!("{}", Line(&error.to_string()));
                    self.unreadable += 1;
                }
            }
        }
        Ok(None)
    }

    async fn next_stored(&mut self) -> Result<Option<StoredMessage>, Blocker> {
        while self.fetched.is_empty() && self.position <= self.range.1 {
            self.fetch().await?;
        }
        Ok(self.fetched.pop_front())
    }

    /// Asks for the next letter from each of several sequences at once. Where letters are dense
    /// each answer is another letter, and it asks for more; where they are sparse, for fewer.
    async fn fetch(&mut self) -> Result<(), Blocker> {
        let Selection { sequences, pipeline, .. } = &self.selection;
        let starts: Vec<u64> = match sequences.is_empty() {
            true => (self.position..).take(self.at_once as usize).collect(),
            false => sequences[sequences.partition_point(|sequence| *sequence < self.position)..]
                .iter()
                .copied()
                .take(1)
                .collect(),
        };
        let answers =
            try_join_all(starts.iter().map(|from| self.store.next(*from, pipeline.as_deref())))
                .await?;
        let reached = answers.last().and_then(|last| Some(last.as_ref()?.sequence));
        let mut letters: Vec<StoredMessage> = answers
            .into_iter()
            .flatten()
            .filter(|stored| stored.sequence <= self.range.1)
            .collect();
        letters.sort_by_key(|stored| stored.sequence);
        letters.dedup_by_key(|stored| stored.sequence);
        letters.retain(|stored| {
            sequences.is_empty() || sequences.binary_search(&stored.sequence).is_ok()
        });
        self.at_once = (2 * letters.len() as u64).clamp(1, MOST_AT_ONCE);
        self.position = reached.unwrap_or(self.range.1) + 1;
        self.fetched.extend(letters);
        Ok(())
    }
}

/// Dead letters of one pipeline, cause and code.
#[derive(Debug, Serialize)]
pub struct Group {
    pub pipeline: String,
    pub cause: String,
    pub code: String,
    pub count: u64,
    pub first_failed_at: Timestamp,
    pub last_failed_at: Timestamp,
    /// The latest letter.
    pub sample_seq: u64,
    pub sample_reason: String,
}

#[derive(Default)]
pub struct Summary(BTreeMap<[String; 3], Group>);

impl Summary {
    pub fn add(
        &mut self,
        sequence: u64,
        DeadLetter { pipeline, cause, code, reason, failed_at, .. }: DeadLetter,
    ) {
        let mut key = [pipeline, cause, code];
        if self.0.len() >= MOST_GROUPS && !self.0.contains_key(&key) {
            key[2] = "(other codes)".into();
        }
        let group = self.0.entry(key).or_insert_with_key(|[pipeline, cause, code]| Group {
            pipeline: pipeline.clone(),
            cause: cause.clone(),
            code: code.clone(),
            count: 0,
            first_failed_at: failed_at,
            last_failed_at: failed_at,
            sample_seq: 0,
            sample_reason: String::new(),
        });
        (group.first_failed_at, group.last_failed_at) =
            (group.first_failed_at.min(failed_at), group.last_failed_at.max(failed_at));
        (group.count, group.sample_seq, group.sample_reason) = (group.count + 1, sequence, reason);
    }

    /// The largest first.
    pub fn groups(self) -> Vec<Group> {
        let mut groups: Vec<Group> = self.0.into_values().collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups
    }
}

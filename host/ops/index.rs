//! What the filters need of each dead letter, kept in memory for those who ask again and again.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::content::{Content, Sieve};
use super::dead_letters::{Facets, Group, Listing, Selection};
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Store};
use crate::model::{Blocker, clock};

/// About a million letters, or half of that if no two share a subject.
const MAX_BYTES: usize = 64 << 20;
/// The broker lists gaps one by one, so beyond this many, reading the letters again is cheaper.
const MAX_GAPS: u64 = 2_000_000;
const TEXT_OVERHEAD: usize = 48;
const MAX_SIEVES: usize = 4;
/// Letters are read for a filter on content only while someone asks for it.
const SIFT_FOR: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Index(Mutex<Known>);

#[derive(Default)]
struct Known {
    stream_created: Timestamp,
    /// In the stream's order.
    entries: Vec<Entry>,
    /// Pipeline, cause and code.
    kinds: HashSet<Arc<[String; 3]>>,
    subjects: HashSet<Arc<String>>,
    text_bytes: usize,
    /// Every sequence up to this one has been read.
    read_to: u64,
    range: (u64, u64),
    /// How many letters had ever left the stream when the entries were last checked.
    removed: u64,
    is_read: bool,
    /// The first few of those that are damaged, or in a newer format.
    unreadable: Vec<u64>,
    /// The one that was wanted last is at the end.
    sieves: Vec<Sieve>,
}

struct Entry {
    sequence: u64,
    failed_at: Timestamp,
    kind: Arc<[String; 3]>,
    subject: Arc<String>,
}

/// The letters that pass a filter.
pub struct Found {
    /// The newest first.
    pub sequences: Vec<u64>,
    /// The largest first, without their sample reasons.
    pub groups: Vec<Group>,
    /// Later letters are not counted.
    pub read_to: u64,
    pub coverage: Coverage,
    pub unreadable: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Whole,
    /// The share that has been read so far.
    Reading(f64),
    /// There was room only for this many of the oldest.
    Oldest(usize),
}

impl Index {
    /// Reads what is new, and forgets what has gone.
    pub async fn refresh(&self, store: Store<'_>) -> Result<(), Blocker> {
        let name = store.namespace.dead_letter_stream();
        let Some(stream) = store.broker.stream(&name).await? else {
            *self.0.lock() = Known { is_read: true, ..Known::default() };
            return Ok(());
        };
        let removed = stream.state.last_seq.saturating_sub(stream.state.messages);
        let (is_same_stream, lost, lost_at_front) = {
            let known = self.0.lock();
            let is_same =
                known.stream_created == stream.created && known.read_to <= stream.state.last_seq;
            let at_front =
                known.entries.partition_point(|entry| entry.sequence < stream.state.first_seq);
            (is_same, removed.abs_diff(known.removed), at_front as u64)
        };
        if !is_same_stream || lost != lost_at_front && stream.state.num_deleted > MAX_GAPS {
            let mut known = self.0.lock();
            let sieves = known.sieves.drain(..).map(|old| Sieve::new(old.content)).collect();
            *known = Known { stream_created: stream.created, removed, sieves, ..Known::default() };
        } else if lost != lost_at_front {
            let state = store
                .broker
                .stream_with_gaps(&name)
                .await?
                .map(|stream| stream.state)
                .unwrap_or_default();
            self.0.lock().forget(state.first_seq, state.deleted, removed);
        } else if lost > 0 {
            self.0.lock().forget(stream.state.first_seq, Vec::new(), removed);
        }

        let mut listing = Listing::new(store, Selection::default()).await?;
        self.0.lock().range = listing.range;
        listing.range.0 = listing.range.0.max(self.0.lock().read_to + 1);
        while !self.0.lock().is_full() {
            let next = listing.next(Detail::Summary).await?;
            let mut known = self.0.lock();
            known.unreadable.append(&mut listing.unreadable.first);
            known.unreadable.truncate(20);
            let Some((sequence, letter)) = next else {
                known.read_to = listing.range.1;
                break;
            };
            known.add(sequence, letter);
        }
        self.0.lock().is_read = true;
        self.sift(store).await
    }

    /// Has the next refreshes read the letters for a filter that the entries cannot answer.
    pub fn want(&self, content: &Content) {
        if content.is_empty() {
            return;
        }
        let sieves = &mut self.0.lock().sieves;
        let earlier = sieves.extract_if(.., |it| it.content == *content).next();
        let sieve = earlier.unwrap_or_else(|| Sieve::new(content.clone()));
        sieves.drain(..sieves.len().saturating_sub(MAX_SIEVES - 1));
        sieves.push(Sieve { wanted_at: clock::now(), ..sieve });
    }

    /// Whether such a filter needs another refresh.
    pub fn is_sifting(&self) -> bool {
        self.0.lock().wanted_sieves().any(|sieve| !sieve.is_caught_up)
    }

    async fn sift(&self, store: Store<'_>) -> Result<(), Blocker> {
        let (sequels, last) = {
            let known = self.0.lock();
            (Vec::from_iter(known.wanted_sieves().map(Sieve::sequel)), known.read_to)
        };
        for mut sequel in sequels {
            let from = sequel.read_to;
            sequel.sift(store, last).await?;
            let is_same = |it: &&mut Sieve| it.content == sequel.content && it.read_to == from;
            if let Some(sieve) = self.0.lock().sieves.iter_mut().find(is_same) {
                sieve.join(sequel);
            }
        }
        Ok(())
    }

    pub fn is_read(&self) -> bool {
        self.0.lock().is_read
    }

    pub fn clear(&self) {
        *self.0.lock() = Known::default();
    }

    pub fn find(&self, selection: &Selection, up_to: Option<u64>) -> Found {
        let known = self.0.lock();
        let unread = Sieve::new(selection.content.clone());
        let sieve =
            known.sieves.iter().find(|it| it.content == selection.content).unwrap_or(&unread);
        let sieve = Some(sieve).filter(|_| !selection.content.is_empty());
        let (mut sequences, mut groups) = (Vec::new(), HashMap::new());
        for Entry { sequence, failed_at, kind, subject } in known.entries.iter().rev() {
            let ([pipeline, cause, code], failed_at) = (&**kind, *failed_at);
            if up_to.is_none_or(|last| *sequence <= last)
                && sieve.is_none_or(|sieve| sieve.passed.binary_search(sequence).is_ok())
                && selection.matches(Facets { pipeline, cause, code, subject, failed_at })
            {
                sequences.push(*sequence);
                let new = || Group { sample_seq: *sequence, ..Group::new(kind, failed_at) };
                groups.entry(Arc::as_ptr(kind)).or_insert_with(new).count_one(failed_at);
            }
        }
        let mut groups: Vec<Group> = groups.into_values().collect();
        groups.sort_by_key(|group| std::cmp::Reverse((group.count, group.sample_seq)));
        Found {
            sequences,
            groups,
            read_to: sieve.map_or(known.read_to, |sieve| sieve.read_to),
            coverage: match sieve.filter(|it| !it.is_caught_up && !known.entries.is_empty()) {
                Some(sieve) => known.reading(sieve.read_to),
                None => known.coverage(),
            },
            unreadable: known.unreadable.clone(),
        }
    }
}

impl Known {
    fn is_full(&self) -> bool {
        self.entries.len() * size_of::<Entry>() + self.text_bytes >= MAX_BYTES
    }

    fn coverage(&self) -> Coverage {
        /// What arrives between two looks is no reason to hold a page back.
        const NEARLY: u64 = 1_000;
        let last = self.range.1;
        if self.is_full() {
            Coverage::Oldest(self.entries.len())
        } else if self.is_read && last.saturating_sub(self.read_to) <= NEARLY {
            Coverage::Whole
        } else {
            self.reading(self.read_to)
        }
    }

    fn reading(&self, read_to: u64) -> Coverage {
        let (first, last) = self.range;
        Coverage::Reading(
            read_to.saturating_sub(first) as f64 / last.saturating_sub(first).max(1) as f64,
        )
    }

    fn wanted_sieves(&self) -> impl Iterator<Item = &Sieve> {
        self.sieves.iter().filter(|sieve| clock::now() < sieve.wanted_at + SIFT_FOR)
    }

    fn add(&mut self, sequence: u64, letter: DeadLetter) {
        let (subject, bytes) = (letter.subject_text(), &mut self.text_bytes);
        let subject = share(&mut self.subjects, subject, subject_size, bytes);
        let kind =
            share(&mut self.kinds, [letter.pipeline, letter.cause, letter.code], kind_size, bytes);
        self.entries.push(Entry { sequence, failed_at: letter.failed_at, kind, subject });
        self.read_to = sequence;
    }

    fn forget(&mut self, first: u64, mut gaps: Vec<u64>, removed: u64) {
        gaps.sort_unstable();
        let is_there = |sequence: &u64| *sequence >= first && gaps.binary_search(sequence).is_err();
        self.entries.retain(|entry| is_there(&entry.sequence));
        self.unreadable.retain(is_there);
        self.sieves.iter_mut().for_each(|sieve| sieve.passed.retain(is_there));
        self.kinds.retain(|kind| Arc::strong_count(kind) > 1);
        self.subjects.retain(|subject| Arc::strong_count(subject) > 1);
        let kinds = self.kinds.iter().map(|kind| kind_size(kind));
        self.text_bytes =
            kinds.chain(self.subjects.iter().map(|subject| subject_size(&**subject))).sum();
        self.removed = removed;
    }
}

fn kind_size(kind: &[String; 3]) -> usize {
    kind.iter().map(subject_size).sum()
}

fn subject_size(text: &(impl AsRef<str> + ?Sized)) -> usize {
    text.as_ref().len() + TEXT_OVERHEAD
}

/// The one copy of a value, whose size is counted when it is new.
fn share<T: Eq + Hash>(
    all: &mut HashSet<Arc<T>>,
    value: T,
    size: fn(&T) -> usize,
    bytes: &mut usize,
) -> Arc<T> {
    all.get(&value).cloned().unwrap_or_else(|| {
        *bytes += size(&value);
        let value = Arc::new(value);
        all.insert(value.clone());
        value
    })
}

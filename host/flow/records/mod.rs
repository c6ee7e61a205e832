//! Applies each message to its key's record exactly once.
//!
//! A message joins its key's line and reads the record (`load.rs`). Its verdict changes the host's
//! copy, and waits for one compare-and-set that commits a whole group of verdicts (`commit.rs`). Only
//! then are its outputs stored. The next group is committed when this one is finished, so a stored
//! record always has the outputs that may be missing.
//!
//! A conflict means that someone else wrote the record, or that an earlier try did. The host's copy
//! is then dropped, and the key's messages go back in line. The record says which of them to run.

mod cache;
mod commit;
mod load;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::held::{Entry, Fate, Slot, State};
use super::steps::{Step, Steps};
use super::{Flow, Settings};
use crate::model::{Failure, Id};
use crate::stored::record::{Stored, Subjects, Turn};
use cache::Cache;

pub struct Records {
    subjects: Subjects,
    /// The keys that have messages under way. Their hashes are uniform, so any hasher will do.
    open: FxHashMap<Id, OpenKey>,
    /// The memory that their records take.
    pub bytes: usize,
    cache: Cache,
    /// Open keys that may be able to move on.
    stirred: Vec<Id>,
    /// Messages that wait for room to read their records.
    unloaded: VecDeque<Slot>,
}

#[derive(Default)]
struct OpenKey {
    /// With every verdict in `group` and `next` applied.
    stored: Option<Stored>,
    /// What that counts for.
    bytes: usize,
    /// The first may use the record. There are more only after a conflict.
    line: SmallVec<[Slot; 2]>,
    /// Verdicts that are being committed, or are committed and are being finished one by one.
    group: VecDeque<Judged>,
    /// Verdicts for the commit after that, and the memory that they take.
    next: VecDeque<Judged>,
    next_bytes: usize,
    /// The commit under way replaces a record whose parts lie before this sequence.
    old_parts: Option<u64>,
}

struct Judged {
    slot: Slot,
    /// `None` for a timer that is no longer listed.
    turn: Option<Turn>,
    /// Whether the stored record must hold the turn.
    is_stored: bool,
    /// All of a dead letter's failure, of which the turn has only the gist.
    failure: Option<Arc<Failure>>,
    bytes: usize,
}

/// A message's tie to an open key.
#[derive(Clone, Copy)]
pub struct Tie {
    key: Id,
    /// Whether its verdict waits for a commit, or has had one.
    is_judged: bool,
    /// Whether it ever has, so that its change may be stored whatever became of the answer.
    pub may_be_committed: bool,
    pub needs_tidying: bool,
}

impl Records {
    pub fn new(settings: &Settings) -> Self {
        Self {
            subjects: Subjects::new(&settings.namespace, &settings.name),
            open: FxHashMap::default(),
            bytes: 0,
            cache: Cache::default(),
            stirred: Vec::new(),
            unloaded: VecDeque::new(),
        }
    }

    /// For when others may have written records.
    pub fn clear_cache(&mut self) {
        self.cache = Cache::default();
    }
}

impl OpenKey {
    /// Weighs the record again after a change.
    fn weigh(&mut self, total: &mut usize) {
        let bytes = self.stored.as_ref().map_or(0, |stored| stored.record.weight());
        *total = *total + bytes - std::mem::replace(&mut self.bytes, bytes);
    }

    fn has_verdicts(&self) -> bool {
        !self.group.is_empty() || !self.next.is_empty()
    }
}

impl Entry {
    pub fn is_judged(&self) -> bool {
        self.tie.is_some_and(|tie| tie.is_judged)
    }

    /// For a message that has its outputs: whether its record, a receipt or a database has its
    /// verdict, so that it must not run again.
    pub fn is_committed(&self, pipeline: &crate::config::Pipeline) -> bool {
        self.is_judged() || self.has_receipt || pipeline.has_databases()
    }

    fn hide_state(&mut self) {
        if self.message.state.is_some() {
            Arc::make_mut(&mut self.message).state = None;
        }
    }
}

impl Flow {
    /// The memory for the records of open keys. The cache has as much again.
    fn room_for_records(&self) -> usize {
        self.settings.budget.bytes / 4
    }

    /// Moves on the keys for which something has changed. Verdicts that came together thus share a
    /// commit.
    pub(super) fn advance_records(&mut self) {
        let room = self.room_for_records();
        while let Some(key) = self.records.stirred.pop() {
            let Some(open) = self.records.open.get_mut(&key) else { continue };
            if open.line.is_empty() && !open.has_verdicts() {
                self.records.bytes -= open.bytes;
                if let Some(OpenKey { stored: Some(stored), bytes, .. }) =
                    self.records.open.remove(&key)
                {
                    self.records.cache.insert(key, stored, bytes, room);
                }
                continue;
            }
            let first_in_line = open.line.first().copied();
            match open.group.front().map(|judged| judged.slot) {
                None if !open.next.is_empty() => self.commit_next(key),
                Some(slot) if self.held.state(slot) == Some(State::Committing) => {
                    self.proceed(slot)
                }
                _ => {}
            }
            if let Some(slot) = first_in_line
                && self.held.state(slot) == Some(State::Behind)
            {
                self.proceed(slot);
            }
        }
        self.load_waiting();
    }

    /// Whether another round would do something.
    pub(super) fn has_stirred_keys(&self) -> bool {
        !self.records.stirred.is_empty()
    }

    /// A message that waits before its call holds no record, and reads it again afterwards. A failure
    /// may have come of a value that someone has mended since, so then the cache is passed over too.
    pub(super) fn put_record_aside(&mut self, slot: Slot, has_failed: bool) {
        let Some(entry) = self.held.get_mut(slot).filter(|entry| entry.awaits_call()) else {
            return;
        };
        let Some(Tie { key, .. }) = entry.tie else { return };
        entry.steps.add(Step::Load);
        entry.hide_state();
        // One that has left its key's queue has only the line to keep its place.
        let keeps_its_place = !entry.is_in_a_queue();
        if let Some(open) = self.records.open.get_mut(&key)
            && (has_failed || keeps_its_place)
            && !open.has_verdicts()
        {
            open.stored = None;
            open.weigh(&mut self.records.bytes);
        }
        if !keeps_its_place {
            self.untie(slot, false);
        }
    }

    /// Ends a message's use of its key's record. If it leaves unfinished, the verdicts after its own
    /// are void.
    pub(super) fn untie(&mut self, slot: Slot, is_finished: bool) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let Some(Tie { key, is_judged, .. }) = entry.tie.take() else { return };
        entry.hide_state();
        let Some(open) = self.records.open.get_mut(&key) else { return };
        open.line.retain(|other| *other != slot);
        self.records.stirred.push(key);
        match open.group.pop_front_if(|first| is_finished && first.slot == slot) {
            Some(judged) => self.held.write_bytes -= judged.bytes,
            None if is_judged => self.roll_back(key),
            None => {}
        }
    }

    /// Drops the host's copy of a record, and puts back in line whatever was based on it.
    fn roll_back(&mut self, key: Id) {
        let Some(open) = self.records.open.get_mut(&key) else { return };
        let mut line: SmallVec<[Slot; 2]> = SmallVec::new();
        for judged in open.group.drain(..).chain(open.next.drain(..)) {
            self.held.write_bytes -= judged.bytes;
            line.push(judged.slot);
        }
        line.extend(
            open.line
                .drain(..)
                .filter(|slot| self.held.get(*slot).is_some_and(|it| !it.is_judged())),
        );
        line.retain(|slot| self.held.get(*slot).is_some_and(|entry| entry.tie.is_some()));
        self.records.bytes -= std::mem::take(open).bytes;
        open.line = line.clone();
        self.records.stirred.push(key);
        for slot in line {
            let has_begun =
                |it: &Entry| !(it.awaits_call() && matches!(it.state(), State::Delayed(..)));
            if !self.held.get(slot).is_some_and(has_begun) {
                continue;
            }
            self.interrupt(slot);
            self.set_writes(slot, Vec::new());
            let Some(entry) = self.held.set_state(slot, State::Behind) else { continue };
            entry.hide_state();
            entry.fate = Fate::Open;
            entry.tie = entry.tie.map(|tie| Tie { is_judged: false, needs_tidying: false, ..tie });
            entry.steps = Steps::of(&[
                (Step::Fetch, entry.is_stub()),
                (Step::Load, true),
                (Step::Claim, entry.claim.is_some()),
                (Step::Call, true),
            ]);
        }
    }

    /// A message that stays while earlier ones of its key go back to the broker must wait for them
    /// again. Otherwise the record would pass them, and they would be taken for applied.
    pub(super) fn queue_again(&mut self, slot: Slot) {
        let has_had_its_turn = |entry: &Entry| {
            entry.state() != State::Queued && !entry.steps.has(Step::Plan) && !entry.is_stub()
        };
        if !self.settings.pipeline.has_records()
            || !self.held.get(slot).is_some_and(has_had_its_turn)
        {
            return;
        }
        self.leave_queue(slot);
        self.proceed(slot);
    }

    /// The message's next step is to join its key's queue anew.
    fn leave_queue(&mut self, slot: Slot) {
        self.untie(slot, false);
        self.interrupt(slot);
        let Some(entry) = self.held.get_mut(slot) else { return };
        self.shard.dequeue(entry);
        [Step::Queue, Step::Load, Step::Call].into_iter().for_each(|step| entry.steps.add(step));
    }
}

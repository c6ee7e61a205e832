//! Reads the ledger when a copier begins or has lost track, and stores what it has booked since.

use std::time::{Duration, Instant};

use super::book::{Book, Standing};
use super::{Copier, MAX_BOOKINGS, Queue};
use crate::flow::held::{Entry, State};
use crate::flow::io::Asker;
use crate::flow::steps::Step;
use crate::flow::{ControlKey, Flow, Found, Lookup};
use crate::model::{Blocker, BlockerKind, KvExpect, Source};
use crate::stored::ledger::{Head, Ledger};

/// Under load, each write of the ledger then books many messages.
const STORE_EVERY: Duration = Duration::from_millis(2);
/// A busy copier waits longer for each partition, so that its packs fill. It waits more than the
/// least only for messages that have been in their stream eight times as long.
const LINGER: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(1));
/// With no booking for this long, no more is on its way.
const LULL: Duration = Duration::from_millis(20);
/// Every host reads the ledger each second, so an idle copier leaves no more spent rows in it than this.
const IDLE_ROWS: usize = 8;
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Messages in the window's horizon, so 1,000 a second.
const BUSY: usize = 250;
const RETRY_AFTER: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// What a copier's lookup is for. An answer with another serial than the awaited one is late.
#[derive(Debug)]
pub enum Question {
    Ledger(u64),
    Room,
}

pub struct Sync {
    stage: Stage,
    revision: KvExpect,
    stored_at: Option<Instant>,
    stored_rows: usize,
    /// Since a copy was last confirmed.
    pub failures: u32,
}

enum Stage {
    /// It begins to read then, once every write has had its answer.
    Lost(Instant),
    ReadingQueue(u64),
    /// After the queue, so that it shows whoever else may have written to that.
    ReadingLedger(u64, Box<Queue>),
    Known,
    /// With the end of the bookings.
    Storing(u64, u64),
}

impl Sync {
    pub fn new(now: Instant) -> Self {
        Self {
            stage: Stage::Lost(now),
            revision: KvExpect::Absent,
            stored_at: None,
            stored_rows: 0,
            failures: 0,
        }
    }

    pub fn is_storing(&self) -> bool {
        matches!(self.stage, Stage::Storing(..))
    }
}

impl Copier {
    /// With this many bookings, the packs of all partitions are nearly full.
    pub(super) fn enough_for_packs(&self) -> usize {
        (usize::from(self.layout.partitions) * 24).min(MAX_BOOKINGS / 4 * 3)
    }

    /// While the flow does not run, another copier may.
    pub(super) fn rest(&mut self, now: Instant) {
        self.sync.stage = Stage::Lost(now);
        self.trouble = None;
        self.room.forget();
        self.waiting.clear();
        self.was_reset = false;
    }

    pub(super) fn lose_track(&mut self, why: Option<Blocker>, now: Instant) {
        if !matches!(self.sync.stage, Stage::Lost(_)) {
            let pause = RETRY_AFTER.1.min(RETRY_AFTER.0 * (1 << self.sync.failures.min(16)));
            self.sync.stage = Stage::Lost(now + pause);
            self.sync.failures = self.sync.failures.saturating_add(1);
        }
        let endless = || {
            BlockerKind::Conflict.because(format!(
                "something else keeps writing to stream {}, or to its ledger in the control bucket; stop it",
                self.queue
            ))
        };
        let is_endless = self.trouble.is_none() && self.sync.failures > 10;
        self.trouble = why.or(is_endless.then(endless)).or(self.trouble.take());
    }
}

impl Flow {
    /// Returns whether the copier knows where it stands.
    pub(super) fn read_ledger(&mut self, copier: &mut Copier) -> bool {
        match copier.sync.stage {
            Stage::Lost(at) if self.port.now < at => copier.wake(at),
            Stage::Lost(_) if copier.in_flight.is_empty() => {
                let serial = self.ask(Lookup::Queue { has_census: false });
                copier.sync.stage = Stage::ReadingQueue(serial);
            }
            _ => {}
        }
        matches!(copier.sync.stage, Stage::Known | Stage::Storing(..))
    }

    pub(super) fn store_ledger(&mut self, copier: &mut Copier) {
        if !matches!(copier.sync.stage, Stage::Known) {
            return;
        }
        let Copier { book, sync, .. } = &copier;
        let is_stale = book.len() == 0 && sync.stored_rows > book.remembered() + IDLE_ROWS;
        let pause = match book.is_changed {
            true => STORE_EVERY,
            false if is_stale => IDLE_AFTER,
            false => return,
        };
        let now = self.port.now;
        let due = copier.sync.stored_at.map(|at| self.linger(copier, at + pause));
        if let Some(at) = due.filter(|at| now < *at) {
            return copier.wake(at);
        }
        copier.sync.stored_rows = copier.book.len() + copier.book.remembered();
        let value = copier.book.seal().encode().into();
        let serial = self.ask(Lookup::Swap(ControlKey::Ledger, value, copier.sync.revision));
        copier.sync.stage = Stage::Storing(serial, copier.book.end);
        copier.sync.stored_at = Some(now);
    }

    /// When to store a ledger that could be stored at `earliest`.
    fn linger(&self, copier: &Copier, earliest: Instant) -> Instant {
        let Copier { book, layout, room, .. } = copier;
        // No more can come once the consumer's `max_ack_pending` is reached.
        let pending = self.shard.consumer(Source::Stream).and_then(|it| it.max_ack_pending);
        let enough = copier.enough_for_packs().min(pending.map_or(usize::MAX, |it| it / 2));
        let can_fill = book.has_open_packs() && book.len() < self.most_bookings();
        if !can_fill || book.fresh >= enough || self.dispatcher.window.recent() < BUSY {
            return earliest;
        }
        let now_ns = u64::try_from(self.port.wall.as_nanosecond()).unwrap_or(0);
        let late = book.head.through.map_or(0, |it| now_ns.saturating_sub(it.stored_at_ns));
        let partitions = u32::from(layout.partitions);
        let longest =
            Duration::from_nanos(late / 8).clamp(LINGER.0 * partitions, LINGER.1 * partitions);
        (earliest + longest).min(room.booked_at + LULL).max(earliest)
    }

    fn ask(&mut self, lookup: Lookup) -> u64 {
        let serial = self.port.serial();
        self.port.look_up(Asker::Copier(Question::Ledger(serial)), lookup);
        serial
    }

    pub(in crate::flow) fn on_copier_answer(
        &mut self,
        to: Question,
        found: Result<Found, Blocker>,
    ) {
        let Some(mut copier) = self.copier.take() else { return };
        match (to, &copier.sync.stage) {
            (Question::Room, _) => self.on_room(&mut copier, found),
            (
                Question::Ledger(serial),
                Stage::ReadingQueue(own) | Stage::ReadingLedger(own, _) | Stage::Storing(own, _),
            ) if serial == *own => self.on_ledger_answer(&mut copier, found),
            _ => {}
        }
        self.put_back(copier);
    }

    fn on_ledger_answer(&mut self, copier: &mut Copier, found: Result<Found, Blocker>) {
        let now = self.port.now;
        match (std::mem::replace(&mut copier.sync.stage, Stage::Known), found) {
            (Stage::ReadingQueue(_), Ok(Found::Queue(queue))) => {
                let serial = self.ask(Lookup::Read(ControlKey::Ledger));
                copier.sync.stage = Stage::ReadingLedger(serial, queue);
            }
            (Stage::ReadingLedger(_, queue), Ok(found)) => {
                if let Err(blocker) = self.take_up(copier, &queue, found) {
                    copier.lose_track(Some(blocker), now);
                }
            }
            (Stage::Storing(..), _) if copier.book.head.layout != copier.layout => {
                // A reading tells whether that was its last word.
                copier.book = Book::default();
                copier.lose_track(None, now);
            }
            (Stage::Storing(_, end), Ok(Found::Revision(revision))) => {
                (copier.sync.revision, copier.agreed) = (KvExpect::Revision(revision), end);
                // With something to write, only a confirmation shows that the trouble is over.
                copier.trouble.take_if(|_| copier.book.len() == 0);
            }
            (_, found) => copier.lose_track(found.err(), now),
        }
    }

    fn take_up(&mut self, copier: &mut Copier, queue: &Queue, found: Found) -> Result<(), Blocker> {
        let (now, next) = (self.port.now, queue.last_sequence.saturating_add(1).min(u64::MAX / 2));
        let (stored, revision) = match found {
            Found::Value(entry) => {
                let ledger =
                    Ledger::decode(&entry.value).map_err(|it| BlockerKind::Conflict.because(it))?;
                (Some(ledger), KvExpect::Revision(entry.revision))
            }
            _ => (None, KvExpect::Absent),
        };
        let new = Head { layout: copier.layout.clone(), next, ..Head::default() };
        let is_begun = copier.book.head.writer == copier.token;
        match stored {
            Some(Ledger { head, .. })
                if head.layout.partitions == 0 && self.settings.pipeline.next_layout.is_none() =>
            {
                copier.book = Book::open(Ledger { head: new, ..Ledger::default() }, now);
            }
            Some(Ledger { head, .. }) if head.layout != copier.layout => {
                return Err(head.layout.disagreement(&copier.layout));
            }
            // What it has in memory is the same, or later.
            Some(Ledger { head, .. }) if is_begun && head.writer == copier.token => {}
            Some(ledger) => copier.book = Book::open(ledger, now),
            None if is_begun => {}
            None => copier.book = Book::open(Ledger { head: new, ..Ledger::default() }, now),
        }
        let book = &mut copier.book;
        let is_remade = book.head.queue_created.duration_since(queue.created).as_secs() != 0;
        if is_remade && next < book.next() {
            book.renumber(next);
        }
        book.settle_through(next - 1, now);
        // It writes no copy until the ledger has its name, by which its predecessor can tell.
        (book.head.writer, book.head.queue_created) = (copier.token.clone(), queue.created);
        book.is_changed = true;
        (copier.sync.revision, copier.cursor, copier.agreed) = (revision, next, next);
        copier.room.see(queue, &copier.book, now);

        copier.waiting.clear();
        let is_in_line = |it: &Entry| {
            it.steps.has(Step::Call)
                && (it.key.source == Source::Stream || it.steps.next() == Some(Step::Copy))
        };
        for slot in self.held.select(is_in_line) {
            let Some(entry) = self.held.get(slot) else { continue };
            let (key, is_writing) = (entry.key, entry.state() == State::Writing);
            if copier.book.standing(key) != Standing::Booked {
                copier.wait(slot, key);
            }
            if is_writing {
                self.held.set_state(slot, State::Queued);
            }
        }
        Ok(())
    }

    /// Records the file's layout, once nothing is left that was copied by the old one.
    pub(super) fn close(&mut self, copier: &mut Copier) {
        if let Some(next) = &self.settings.pipeline.next_layout
            && copier.book.len() == 0
            && copier.room.was_empty_at == Some(copier.book.end)
            && !copier.sync.is_storing()
        {
            copier.book.head.layout = next.clone();
            copier.book.is_changed = true;
        }
    }
}

//! When a partition's copies are acked.
//!
//! A pack is acked once its last member is finished, so after a crash the others would run again. That
//! must not put one behind a later message of its key. So no ack overtakes a finished member: it
//! waits for that pack's own, or until the partition's [`Progress`] is stored. A parked message has no
//! ack to hold back, so there its call waits.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{STRIDE, pack_of};
use crate::flow::Flow;
use crate::flow::held::{Fate, Slot, State};
use crate::model::{MessageKey, Source};
use crate::stored::progress::{Progress, RUN_BYTES};

/// Most packs are finished sooner, and cost no write.
const STORE_AFTER: Duration = Duration::from_millis(250);
/// Where only the count for `status` is out of date.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// Counts up with each entry that is finished.
type Tick = u64;

#[derive(Default)]
pub struct Packs {
    open: BTreeMap<MessageKey, Pack>,
    /// Open packs with finished members that are not on record: the latest, and since when.
    unrecorded: BTreeMap<MessageKey, (Tick, Instant)>,
    /// Finished copies whose acks wait.
    waiting: BTreeMap<MessageKey, (Tick, Slot)>,
    /// Parked messages whose calls wait, and since when.
    followers: VecDeque<(Tick, Slot, Instant)>,
    /// How far copies have been opened. Up to there, what the host does not hold is finished.
    opened: Option<Progress>,
    tick: Tick,
    /// All that was finished by then is on record.
    stored: Tick,
    /// What the record says of how many finished messages the queue has, and since when that is wrong.
    pub lingering: u64,
    miscounted_at: Option<Instant>,
    tried_at: Option<Instant>,
}

struct Pack {
    slot: Slot,
    size: usize,
    unfinished: usize,
}

/// What a write of the record has.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    tick: Tick,
    lingering: u64,
    at: Instant,
}

impl Packs {
    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn size_of(&self, key: MessageKey) -> usize {
        self.open.get(&key).map_or(0, |pack| pack.size)
    }

    pub(super) fn has_opened(&self, key: MessageKey) -> bool {
        self.opened.as_ref().is_some_and(|opened| opened.is_finished(key))
    }

    pub(super) fn note_opened(&mut self, key: MessageKey) {
        let opened = self.opened.get_or_insert_default();
        opened.through = key.sequence.saturating_add(STRIDE - 1);
        opened.stored_at_ns = opened.stored_at_ns.max(key.stored_at_ns);
    }

    pub(super) fn add(&mut self, key: MessageKey, slot: Slot, size: usize, unfinished: usize) {
        self.open.insert(key, Pack { slot, size, unfinished });
    }

    pub(super) fn remove(&mut self, key: MessageKey, is_done_with: bool) {
        if !is_done_with {
            self.opened = None;
        }
        if key == pack_of(key) {
            self.open.remove(&key);
            self.unrecorded.remove(&key);
            self.waiting.remove(&key);
        }
    }

    /// When the progress is to be stored.
    pub fn store_at(&self) -> Option<Instant> {
        let overdue = self.unrecorded.values().map(|(_, at)| *at + STORE_AFTER).min();
        let at =
            overdue.into_iter().chain(self.miscounted_at.map(|at| at + RECOUNT_AFTER)).min()?;
        let usual = self.tried_at.map_or(at, |tried_at| at.max(tried_at + STORE_AFTER));
        let awaited = self.followers.back().filter(|(tick, ..)| !self.is_on_record(*tick));
        self.opened.as_ref().map(|_| awaited.map_or(usual, |(.., since)| *since))
    }

    /// Whether all that was finished by then is on record, or is being acked.
    fn is_on_record(&self, tick: Tick) -> bool {
        tick <= self.stored || self.unrecorded.is_empty()
    }

    pub fn on_stored(&mut self, Checkpoint { tick, lingering, at }: Checkpoint) {
        (self.stored, self.lingering) = (tick, lingering);
        self.miscounted_at = (lingering > 0 && self.tick > tick).then_some(at);
        self.unrecorded.retain(|_, (latest, since)| {
            *since = at;
            *latest > tick
        });
    }
}

impl Flow {
    /// For an entry that is finished. Returns whether that is all for now: it was a member and has
    /// left, or its ack has to wait.
    pub(in crate::flow) fn settle_copy(&mut self, slot: Slot) -> bool {
        let is_own = |key: &MessageKey| self.delivers_copies(key.source);
        let Some(key) = self.held.get(slot).map(|it| it.key).filter(is_own) else { return false };
        let (now, packs) = (self.port.now, &mut self.packs);
        packs.tick += 1;
        if packs.lingering > 0 {
            packs.miscounted_at.get_or_insert(now);
        }
        if key == pack_of(key) {
            packs.unrecorded.remove(&key);
            let waits = !(packs.unrecorded.is_empty() && packs.waiting.is_empty());
            packs.waiting.extend(waits.then_some((key, (packs.tick, slot))));
            if waits {
                self.held.drop_payload(slot);
            }
            return waits;
        }
        let mut finished = None;
        if let Some(pack) = packs.open.get_mut(&pack_of(key)) {
            pack.unfinished = pack.unfinished.saturating_sub(1);
            finished = (pack.unfinished == 0).then_some(pack.slot);
            packs.unrecorded.entry(pack_of(key)).or_insert((0, now)).0 = packs.tick;
        }
        self.release(slot, None);
        if let Some(pack) = finished.filter(|it| self.held.state(*it) == Some(State::Opened)) {
            self.conclude(pack, Fate::FinishedBefore, Vec::new());
        }
        true
    }

    /// The copies whose acks need wait no longer, in order.
    pub(in crate::flow) fn due_copies(&mut self) -> Vec<Slot> {
        let Packs { waiting, unrecorded, stored, .. } = &mut self.packs;
        let first_unrecorded = unrecorded.first_key_value().map(|(key, _)| *key);
        let is_due = |key: &MessageKey, (tick, _): &mut (Tick, Slot)| {
            *tick <= *stored || first_unrecorded.is_none_or(|first| *key < first)
        };
        waiting.extract_if(.., is_due).map(|(_, (_, slot))| slot).collect()
    }

    /// A parked message has its turn after delivered ones of its key. It goes on once none of those
    /// would run again.
    pub(in crate::flow) fn follow_copies(&mut self, slot: Slot) {
        match self.packs.is_on_record(self.packs.tick) {
            true => self.proceed(slot),
            false => self.packs.followers.push_back((self.packs.tick, slot, self.port.now)),
        }
    }

    pub(in crate::flow) fn release_followers(&mut self) {
        while let Some(&(tick, slot, _)) = self.packs.followers.front()
            && self.packs.is_on_record(tick)
        {
            self.packs.followers.pop_front();
            if self.held.state(slot) == Some(State::Queued) {
                self.has_news = true;
                self.proceed(slot);
            }
        }
    }

    /// A hand-back stores the progress, unless a copy that cannot be handed back is let go first.
    pub(in crate::flow) fn would_forget_progress(&self) -> bool {
        !self.packs.unrecorded.is_empty()
            && self.packs.opened.is_some()
            && self
                .held
                .iter()
                .any(|(_, it)| it.key.source == Source::Stream && !it.can_hand_back())
    }

    /// How many messages may be unfinished at once. A partition's progress must have room to list them.
    pub(in crate::flow) fn max_pending(&self) -> usize {
        let live = self.shard.consumer(Source::Stream).and_then(|it| it.max_ack_pending);
        let most = live.unwrap_or(self.settings.pipeline.max_ack_pending);
        let runs = self.sizes.max_payload / 4 * 3 / RUN_BYTES;
        match self.delivers_copies(Source::Stream) {
            true => most.min(runs.saturating_sub(STRIDE as usize).max(1)),
            false => most,
        }
    }

    /// `None` if the host knows nothing beyond `earlier`.
    pub(in crate::flow) fn progress(
        &mut self,
        earlier: Option<&Progress>,
    ) -> Option<(Progress, Checkpoint)> {
        let packs = &mut self.packs;
        packs.tried_at = Some(self.port.now);
        let mut progress = packs.opened.clone()?;
        let open = self.held.select(|it| {
            it.key.source == Source::Stream
                && it.key.sequence <= progress.through
                && !it.is_finished()
                && !packs.open.contains_key(&it.key)
        });
        for entry in open.into_iter().filter_map(|slot| self.held.get(slot)) {
            progress.keep_open(entry.key.sequence);
        }
        // Those that are finished as a whole are about to be acked.
        let pending = packs.open.values().filter(|pack| pack.unfinished > 0);
        progress.lingering = pending.map(|pack| (pack.size - pack.unfinished) as u64).sum();
        if let Some(earlier) = earlier {
            // The earlier count may be of packs that this host has yet to open.
            let has_more =
                !self.unopened.is_empty() || self.shard.ownership.catching_up_since().is_some();
            if has_more && progress.through < earlier.through {
                progress.lingering = progress.lingering.max(earlier.lingering);
            }
            progress.extend(earlier);
        }
        let (tick, lingering, at) = (packs.tick, progress.lingering, self.port.now);
        Some((progress, Checkpoint { tick, lingering, at }))
    }
}

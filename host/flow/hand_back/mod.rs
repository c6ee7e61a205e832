//! Gives messages back to the broker without spending their attempts.
//!
//! The broker counts every delivery, and under `ack = "all"` cannot be told that a message is
//! finished while an earlier one is not. So a host stores what it knows in one record before it
//! naks, and whoever gets the messages next reads that.

mod record;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::held::{Entry, Fate, Kind, Slot, State, Wait};
use super::io::Asker;
use super::unpack::Checkpoint;
use super::{Change, ControlKey, Flow, Found, Lookup, Output};
use crate::model::{Blocker, KvExpect, MessageKey, Settlement, Source};
use record::{Note, Record};

const RETRY_EVERY: Duration = Duration::from_millis(100);
/// After this long without a stored record, the messages go back all the same.
const RECORD_WITHIN: Duration = Duration::from_secs(10);
/// A twin that goes back to make room stays away for at least this long.
const TWIN_DELAY: Duration = Duration::from_secs(5);
/// Leaves room in a bucket's write for its headers.
const HEADER_ROOM: usize = 256;

pub struct HandBacks {
    /// As it was last read.
    record: Record,
    /// For an ephemeral consumer, which only this host reads.
    private: Record,
    /// When that reading was asked for.
    read_at: Option<Instant>,
    /// A reading that is asked for at this time or later is needed.
    wanted_from: Option<Instant>,
    /// Failed messages whose verdicts wait for it.
    counting: Vec<Slot>,
    batch: Option<Batch>,
    /// Then it does not look again before the next sweep.
    pub found_none_to_shed: bool,
    request: Option<Request>,
    /// Why the last request failed, and when to try again.
    trouble: Option<(Blocker, Option<Instant>)>,
    random: fastrand::Rng,
}

struct Batch {
    writer: u64,
    slots: Vec<Slot>,
    give_up_at: Instant,
}

enum Request {
    Read(Instant),
    /// With no writer, it only stores a partition's progress.
    Write {
        writer: Option<u64>,
        checkpoint: Option<Checkpoint>,
    },
}

impl HandBacks {
    pub fn new(seed: u64) -> Self {
        Self {
            record: Record::default(),
            private: Record::default(),
            read_at: None,
            wanted_from: None,
            counting: Vec::new(),
            batch: None,
            found_none_to_shed: false,
            request: None,
            trouble: None,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.batch.is_some()
    }

    /// Asks for a reading that begins at `since` or later, and returns whether there has been one.
    pub fn read_since(&mut self, since: Instant) -> bool {
        let is_read = self.read_at >= Some(since);
        if !is_read {
            self.wanted_from = self.wanted_from.max(Some(since));
        }
        is_read
    }

    /// Whether a partition's message is finished, by the record as it was last read.
    pub fn is_finished(&self, key: MessageKey) -> bool {
        self.record.progress.as_ref().is_some_and(|progress| progress.is_finished(key))
    }

    pub fn cancel(&mut self) {
        self.batch = None;
    }

    /// Brings forward the time at which messages go back with no record.
    pub fn give_up_by(&mut self, deadline: Instant) {
        if let Some(batch) = &mut self.batch {
            batch.give_up_at = batch.give_up_at.min(deadline);
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.trouble.as_ref().map(|(blocker, _)| blocker)
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let retry_at = self.trouble.as_ref().and_then(|(_, at)| *at);
        retry_at.into_iter().chain(self.batch.as_ref().map(|batch| batch.give_up_at)).min()
    }
}

/// What a hand-back adds to the record, so that the next delivery is the attempt that this one is.
fn change(entry: &Entry) -> Note {
    let next_delivery = i64::from(entry.ack.as_ref().map_or(0, |ack| ack.deliveries)) + 1;
    let has_failed = matches!(entry.fate, Fate::Retry(_));
    let attempt = i64::from(entry.message.attempt) + i64::from(has_failed);
    let refund = next_delivery - attempt - i64::from(entry.refund.unwrap_or(0));
    let is_settled = !matches!(entry.fate.settlement(), Settlement::Nak(_));
    // A partition's progress says that of its copies, for all of them or for none.
    let is_finished = is_settled && entry.wrapper.is_none();
    Note { refund: refund.try_into().unwrap_or(0), is_finished }
}

impl Flow {
    /// What the record, as it was last read, says of a message.
    pub(super) fn note_of(&self, key: MessageKey, is_redelivery: bool) -> Note {
        let consumer = self.shard.consumer(key.source).filter(|_| is_redelivery);
        let is_private = self.shard.is_private(key.source);
        let record = if is_private { &self.hand_backs.private } else { &self.hand_backs.record };
        consumer.map(|it| record.note(key, it)).unwrap_or_default()
    }

    /// Corrects a message's attempt by that.
    pub(super) fn count_attempts(&mut self, slot: Slot) -> Note {
        let Some(entry) = self.held.get(slot) else { return Note::default() };
        let is_redelivery = entry.ack.as_ref().is_some_and(|ack| ack.deliveries > 1);
        let mut note = self.note_of(entry.key, is_redelivery);
        let Some(entry) = self.held.get_mut(slot) else { return note };
        // The record forgets a message that the broker no longer has, so any delivery may have been untried.
        if let Some(ack) = entry.ack.as_ref().filter(|_| note.refund == 0 && !entry.can_hand_back())
        {
            note.refund = ack.deliveries.saturating_sub(1).try_into().unwrap_or(0);
        }
        entry.refund = Some(note.refund);
        if note.refund != 0 {
            let attempt = i64::from(entry.message.attempt) - i64::from(note.refund);
            entry.set_attempt(attempt.max(1).try_into().unwrap_or(u32::MAX));
        }
        note
    }

    pub(super) fn await_record(&mut self, slot: Slot) {
        self.held.set_state(slot, State::Counting(self.port.now));
        self.hand_backs.counting.push(slot);
        self.hand_backs.wanted_from = Some(self.port.now);
    }

    /// Each message is nak'd with its delay, once the record is stored.
    pub(super) fn hand_back(&mut self, messages: Vec<(Slot, Duration)>) {
        for (slot, delay) in &messages {
            self.untie(*slot, false);
            self.set_writes(*slot, Vec::new());
            let was_unacked = self.held.state(*slot) == Some(State::Unacked);
            self.interrupt(*slot);
            let Some(entry) = self.held.set_state(*slot, State::HandingBack(*delay)) else {
                continue;
            };
            entry.steps = Default::default();
            if !was_unacked && !matches!(entry.fate, Fate::Retry(_)) {
                entry.fate = Fate::Open;
            }
        }
        let is_private = |slot: &Slot| {
            self.held.get(*slot).is_some_and(|it| self.shard.is_private(it.key.source))
        };
        let (private, shared): (Vec<_>, Vec<_>) =
            messages.into_iter().map(|(slot, _)| slot).partition(is_private);
        let mut record = std::mem::take(&mut self.hand_backs.private);
        self.add_notes(&mut record, &private);
        self.hand_backs.private = record;
        self.nak(private);
        if shared.is_empty() {
            return;
        }
        // Only a host that is out of time meets an earlier batch, which it takes along.
        let earlier = self.hand_backs.batch.take().into_iter().flat_map(|batch| batch.slots);
        self.hand_backs.batch = Some(Batch {
            writer: self.hand_backs.random.u64(..1 << 53),
            slots: earlier.chain(shared).collect(),
            give_up_at: self.port.now + RECORD_WITHIN,
        });
    }

    /// Messages that wait in memory for long must not fill the budget while others could run.
    pub(super) fn shed_waiting(&mut self) {
        let (delayed, total) = (self.held.amount(&[Kind::Delayed]), self.held.budget.total);
        let is_crowded = delayed.messages > total.messages / 4 || delayed.bytes > total.bytes / 8;
        if !is_crowded
            || self.shard.is_exclusive()
            || self.hand_backs.is_under_way()
            || self.hand_backs.found_none_to_shed
            || !self.takes_messages()
        {
            return;
        }
        let now = self.port.now;
        // Only a twin that stays can find that its holder is gone, so the longest watchers do.
        let mut watchers = Vec::from_iter(self.held.delayed().filter_map(|(_, slot)| {
            Some((self.held.get(slot)?.claim.as_ref()?.watching_since()?, slot))
        }));
        watchers.sort_unstable();
        watchers.truncate(watchers.len().div_ceil(4));
        let staying = BTreeSet::from_iter(watchers.into_iter().map(|(_, slot)| slot));
        let leaving = self.held.delayed().rev().filter(|(_, slot)| !staying.contains(slot));
        let latest = leaving.filter_map(|(until, slot)| {
            let entry = self.held.get(slot).filter(|entry| entry.can_hand_back())?;
            let left = until.saturating_duration_since(now);
            match entry.state() {
                State::Delayed(_, Wait::Twin) => Some((slot, left.max(TWIN_DELAY))),
                State::Delayed(_, Wait::Outage | Wait::RetryAfter) => Some((slot, left)),
                _ => None,
            }
        });
        let messages: Vec<_> = latest.take(delayed.messages.div_ceil(2)).collect();
        self.hand_backs.found_none_to_shed = messages.is_empty();
        self.hand_back(messages);
    }

    /// Makes the next request for the record, if any is needed.
    pub(super) fn advance_record(&mut self) {
        let (now, hand_backs) = (self.port.now, &mut self.hand_backs);
        if let Some(batch) = hand_backs.batch.as_ref().filter(|batch| now >= batch.give_up_at) {
            self.port.push(Output::Log(Change::Unrecorded(batch.slots.len())));
            self.nak_batch();
        }
        let hand_backs = &mut self.hand_backs;
        let has_progress = self.packs.store_at().is_some_and(|at| now >= at);
        if hand_backs.batch.is_none() && hand_backs.wanted_from.is_none() && !has_progress {
            hand_backs.trouble = None;
            return;
        }
        let is_resting = hand_backs.trouble.as_mut().is_some_and(|(_, retry_at)| {
            retry_at.take_if(|at| now >= *at);
            retry_at.is_some()
        });
        if hand_backs.request.is_some() || is_resting {
            return;
        }
        hand_backs.request = Some(Request::Read(now));
        self.port.look_up(Asker::Record, Lookup::Read(ControlKey::HandBacks));
    }

    pub(super) fn on_record_answer(&mut self, found: Result<Found, Blocker>) {
        let hand_backs = &mut self.hand_backs;
        let (request, found) = match (hand_backs.request.take(), found) {
            (None, _) => return,
            (_, Err(blocker)) => {
                hand_backs.trouble = Some((blocker, Some(self.port.now + RETRY_EVERY)));
                return;
            }
            (Some(request), Ok(found)) => (request, found),
        };
        hand_backs.trouble = None;
        match request {
            Request::Write { .. } if !matches!(found, Found::Done) => {}
            Request::Write { writer, checkpoint } => {
                checkpoint.into_iter().for_each(|it| self.packs.on_stored(it));
                if hand_backs.batch.as_ref().is_some_and(|it| Some(it.writer) == writer) {
                    self.nak_batch();
                }
            }
            Request::Read(asked_at) => {
                let (record, expect) = match found {
                    Found::Value(entry) => {
                        (Record::decode(&entry.value), KvExpect::Revision(entry.revision))
                    }
                    _ => (Record::default(), KvExpect::Absent),
                };
                self.packs.lingering = record.progress.as_ref().map_or(0, |it| it.lingering);
                hand_backs.record = record;
                hand_backs.read_at = Some(asked_at);
                hand_backs.wanted_from.take_if(|from| *from <= asked_at);
                self.judge_counted(asked_at);
                self.write_record(expect);
            }
        }
    }

    fn judge_counted(&mut self, asked_at: Instant) {
        for slot in std::mem::take(&mut self.hand_backs.counting) {
            match self.held.get(slot).map(|entry| (entry.state(), entry.fate.clone())) {
                Some((State::Counting(since), _)) if since > asked_at => {
                    self.hand_backs.counting.push(slot)
                }
                Some((State::Counting(_), Fate::Failed(failure, blame))) => {
                    self.count_attempts(slot);
                    self.fail(slot, failure, blame);
                }
                _ => {}
            }
        }
    }

    /// Adds the batch, and a partition's progress, to the record that was just read.
    fn write_record(&mut self, expect: KvExpect) {
        let writer = self.hand_backs.batch.as_ref().map(|batch| batch.writer);
        if writer.is_some_and(|writer| self.hand_backs.record.has_writer(writer)) {
            return self.nak_batch();
        }
        if writer.is_none() && self.packs.store_at().is_none_or(|at| self.port.now < at) {
            return;
        }
        let mut record = self.hand_backs.record.clone();
        let (progress, checkpoint) = self.progress(record.progress.as_ref()).unzip();
        record.progress = progress.or(record.progress);
        match &self.hand_backs.batch {
            Some(Batch { writer, slots, .. }) => {
                record.add_writer(*writer);
                self.add_notes(&mut record, slots);
            }
            None if checkpoint.is_none() => return,
            None => {}
        }
        let value = record.encode(self.sizes.max_payload.saturating_sub(HEADER_ROOM));
        self.hand_backs.request = Some(Request::Write { writer, checkpoint });
        let lookup = Lookup::Write(ControlKey::HandBacks, Some(value.into()), expect);
        self.port.look_up(Asker::Record, lookup);
    }

    fn add_notes(&self, record: &mut Record, slots: &[Slot]) {
        for source in Source::ALL {
            let entries = slots.iter().filter_map(|slot| self.held.get(*slot));
            let own = entries.filter(|entry| entry.key.source == source && entry.can_hand_back());
            let changes: Vec<_> = own.map(|entry| (entry.key, change(entry))).collect();
            if let Some(consumer) = self.shard.consumer(source).filter(|_| !changes.is_empty()) {
                record.add(source, consumer, changes);
            }
        }
    }

    fn nak_batch(&mut self) {
        let slots = self.hand_backs.batch.take().map(|batch| batch.slots);
        self.nak(slots.unwrap_or_default());
    }

    fn nak(&mut self, slots: Vec<Slot>) {
        for slot in slots {
            if let Some(State::HandingBack(delay)) = self.held.state(slot) {
                self.release(slot, Some(Settlement::Nak(delay)));
            }
        }
    }
}

//! Held messages that their stream no longer has.
//!
//! One that somebody deleted must not start. One that the stream's limits evicted still runs, since
//! the host has the last copy. The broker does not say which it was, so the limits decide, and in
//! doubt the message runs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::held::{Custody, Entry, Fate, Slot, State};
use super::io::Asker;
use super::shard::Phase;
use super::{Announcement, Claimant, Depth, Flow, Found, Lookup, Output};
use crate::model::{Blocker, ConsumerSnapshot, Source, StreamSnapshot};

const AUDITS_AT_ONCE: usize = 16;
/// Allows for the host's clock to differ from the broker's.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Deletions {
    /// Messages that are gone for a reason not yet known, and when that was noticed.
    unexplained: Vec<(Slot, Instant)>,
    /// Messages to look for one by one. A purge of some subjects is not announced.
    to_audit: VecDeque<Slot>,
    auditing: usize,
    stream: StreamSnapshot,
    /// How many more messages the host held than were pending, at the last snapshot.
    surplus: u64,
    /// Whether another audit must follow the one under way.
    is_audit_due: bool,
    /// When the broker was last asked which pending messages it has deleted.
    gaps_asked_at: Option<Instant>,
    /// Under `ack = "all"`, the highest deletion that no snapshot has covered, and when the last came.
    pub announced: Option<(u64, Instant)>,
}

impl Flow {
    pub(super) fn on_announcement(&mut self, announcement: Announcement) {
        match announcement {
            Announcement::Changed => {
                self.records.clear_cache();
                self.refresher.request(Depth::Quick);
            }
            Announcement::StreamDeleted(at) => {
                self.on_stream_replaced(Source::Stream, at.as_nanosecond().try_into().unwrap_or(0))
            }
            Announcement::MessageDeleted(sequence) => {
                if let Some(slot) = self.held.find(Source::Stream, sequence) {
                    self.note_gone(slot, true);
                }
                if self.shard.acks(Source::Stream).is_cumulative() {
                    let before = self.deletions.announced.map_or(0, |(highest, _)| highest);
                    self.deletions.announced = Some((before.max(sequence), self.port.now));
                    self.refresher.request(Depth::Quick);
                }
            }
        }
    }

    /// In a stream that is made again, an old ack would settle a new message with the same sequence.
    pub(super) fn on_stream_replaced(&mut self, source: Source, before_ns: u64) {
        for (_, entry) in self.held.iter_mut() {
            if entry.key.source == source && entry.key.stored_at_ns < before_ns {
                entry.ack = None;
                if entry.custody == Custody::Broker {
                    entry.custody = Custody::Host { was_announced: false };
                }
            }
        }
        self.release_unackable();
        self.shard.ownership.require_catch_up(self.port.now);
        self.refresher.request(Depth::Full);
    }

    /// The consumer is gone. Its successor delivers the messages again, if the stream kept them.
    pub(super) fn void_acks(&mut self, source: Source) {
        for (_, entry) in self.held.iter_mut().filter(|(_, entry)| entry.key.source == source) {
            entry.ack = None;
            entry.forget_hand_backs();
        }
        self.release_unackable();
    }

    fn release_unackable(&mut self) {
        for slot in self.held.select(|it| it.ack.is_none() && it.state() == State::Unacked) {
            self.release(slot, None);
        }
    }

    fn note_gone(&mut self, slot: Slot, is_announced: bool) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        match &mut entry.custody {
            Custody::Broker => entry.custody = Custody::Host { was_announced: is_announced },
            Custody::Host { was_announced } | Custody::Deleted { was_announced } => {
                *was_announced |= is_announced
            }
        }
        self.deletions.unexplained.push((slot, self.port.now));
        self.refresher.request(Depth::Quick);
    }

    /// `consumer` was read after `stream`, and both after `asked_at`.
    pub(super) fn find_deletions(
        &mut self,
        stream: StreamSnapshot,
        consumer: &ConsumerSnapshot,
        asked_at: Instant,
    ) {
        let before = std::mem::replace(&mut self.deletions.stream, stream);
        let is_stored =
            |entry: &Entry| entry.key.source == Source::Stream && entry.custody == Custody::Broker;
        let mut gone =
            self.held.select(|it| is_stored(it) && it.key.sequence < stream.first_sequence);
        let explained = self.deletions.unexplained.extract_if(.., |(_, at)| *at <= asked_at);
        gone.extend(explained.map(|(slot, _)| slot));
        let limits =
            StreamSnapshot { is_evicting: stream.is_evicting || before.is_evicting, ..stream };
        gone.into_iter().for_each(|slot| self.explain(slot, &limits));

        let was_delivered = |it: &Entry| {
            it.has_own_ack() && it.ack.as_ref().is_some_and(|ack| ack.number <= consumer.deliveries)
        };
        let held =
            self.held.iter().filter(|(_, it)| is_stored(it) && was_delivered(it)).count() as u64;
        let surplus = held.saturating_sub(consumer.pending);
        let has_grown = surplus > std::mem::replace(&mut self.deletions.surplus, surplus);
        let has_new_gaps = stream.gaps.zip(before.gaps).is_some_and(|(now, then)| now > then);
        let deletions = &mut self.deletions;
        deletions.is_audit_due |= (has_grown || has_new_gaps) && !stream.deletes_from_middle;
        if deletions.to_audit.is_empty() && std::mem::take(&mut deletions.is_audit_due) {
            deletions.to_audit = self.held.select(|it| is_stored(it) && it.awaits_call()).into();
        }
    }

    /// Under `ack = "all"`, the deletion of a pending message settles every earlier one.
    pub(super) fn note_settled(&mut self, floor: u64) {
        if !self.shard.acks(Source::Stream).is_cumulative() {
            return;
        }
        for (_, entry) in self.held.iter_mut() {
            let is_settled = entry.key.source == Source::Stream && entry.key.sequence <= floor;
            if is_settled && entry.custody == Custody::Broker && entry.ack.is_some() {
                entry.custody = Custody::Host { was_announced: false };
            }
        }
    }

    /// After a purge of some subjects, 2.10 goes on counting their messages as pending and never
    /// delivers them. They fill `max_ack_pending`, and a catch-up would wait for them for ever.
    pub(super) fn suspect_gaps(&mut self, consumer: &ConsumerSnapshot) {
        let (now, ack_wait) = (self.port.now, self.shard.ack_wait);
        let is_overdue =
            self.shard.ownership.catching_up_since().is_some_and(|at| now >= at + ack_wait);
        if (is_overdue || self.refresher.stall.is_some())
            && self.shard.phase == Phase::Running
            && self.deletions.gaps_asked_at.is_none_or(|at| now >= at + ack_wait)
        {
            self.deletions.gaps_asked_at = Some(now);
            let sequences = consumer.floor.saturating_add(1)..=consumer.reached;
            let lookup = Lookup::Gaps(consumer.name.stream.clone(), sequences);
            self.port.look_up(Asker::Gaps(consumer.clone().into()), lookup);
        }
    }

    /// `consumer` is as it was when the gaps were asked for.
    pub(super) fn on_gaps(&mut self, consumer: ConsumerSnapshot, found: Result<Found, Blocker>) {
        let Ok(Found::Gaps(mut gaps)) = found else { return };
        if self.shard.acks(Source::Stream).is_cumulative() {
            if let Some(catch_up) = self.shard.ownership.catch_up() {
                catch_up.excuse(gaps.len() as u64);
            }
            // An ack settles all before it, so it may go only if nothing else is pending.
            let is_all = gaps.len() as u64 == consumer.reached.saturating_sub(consumer.floor);
            gaps.retain(|sequence| is_all && *sequence == consumer.reached);
        }
        gaps.retain(|sequence| {
            let own = sequence.saturating_mul(self.stride(Source::Stream));
            let held = self.held.find(Source::Stream, own).and_then(|slot| self.held.get(slot));
            !held.is_some_and(|entry| entry.custody == Custody::Broker && entry.ack.is_some())
        });
        let is_same =
            self.shard.consumer(Source::Stream).is_some_and(|it| it.created == consumer.created);
        if is_same
            && self.shard.phase == Phase::Running
            && self.shard.link.can_settle()
            && let Some(prefix) = self.upkeep.ack_prefix(&consumer.name)
        {
            let number = consumer.deliveries;
            self.port.push(Output::AckDeleted { prefix, sequences: gaps, number });
        }
    }

    fn explain(&mut self, slot: Slot, stream: &StreamSnapshot) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let was_announced = entry.custody.was_announced();
        let now_ns = u64::try_from(self.port.wall.as_nanosecond()).unwrap_or(0);
        let age = Duration::from_nanos(now_ns.saturating_sub(entry.key.stored_at_ns));
        let is_old = stream.max_age.is_some_and(|most| age + CLOCK_SLACK >= most - most / 10);
        let was_oldest = entry.key.sequence < stream.first_sequence;
        // Without a handle its consumer was deleted, which empties an interest stream.
        let may_be_evicted = stream.deletes_from_middle
            || was_oldest && (stream.is_evicting || is_old)
            || entry.ack.is_none() && self.shard.has_retries;
        entry.custody = match may_be_evicted {
            true => Custody::Host { was_announced },
            false => Custody::Deleted { was_announced },
        };
        if entry.awaits_call() && (!may_be_evicted || entry.is_stub()) {
            self.conclude(slot, Fate::Gone, Vec::new());
        } else if !may_be_evicted && matches!(entry.state(), State::Dispatched(_)) {
            self.port.push(Output::Recall);
        }
    }

    pub(super) fn audit(&mut self) {
        while self.deletions.auditing < AUDITS_AT_ONCE
            && let Some(slot) = self.deletions.to_audit.pop_front()
        {
            if let Some(Entry { key, message, .. }) =
                self.held.get(slot).filter(|it| it.awaits_call())
            {
                let claimant =
                    Claimant { id: message.id, source: key.source, sequence: key.sequence };
                self.deletions.auditing += 1;
                let lookup = self.exists(claimant);
                self.port.look_up(Asker::Audit(slot), lookup);
            }
        }
    }

    pub(super) fn on_audit(&mut self, slot: Slot, found: Result<Found, Blocker>) {
        self.deletions.auditing -= 1;
        match found {
            Ok(Found::Nothing) => self.note_gone(slot, false),
            Ok(_) => {}
            Err(_) => self.deletions.to_audit.clear(),
        }
    }
}

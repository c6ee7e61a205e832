//! Stores a message's outputs or its dead letter.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::held::{Custody, Entry, Fate, Slot, State, Wait};
use super::routes::Routes;
use super::shard::Phase;
use super::steps::Step;
use super::verdict::Blame;
use super::{Event, Flow, Output};
use crate::model::{
    Answer, BlockerKind, Cause, Failure, Id, Keeper, Route, Write, WriteId, WriterEvent, headers,
    subject,
};

const LETTER_WAITS_FOR: Duration = Duration::from_millis(500);

/// One message's writes.
#[derive(Default)]
pub struct Writes {
    unsent: std::vec::IntoIter<Write>,
    /// The latest round.
    sent: SmallVec<[WriteId; 2]>,
    unconfirmed: usize,
    bytes: usize,
    /// The outputs that are stored while others are not yet.
    stored: SmallVec<[Arc<Write>; 2]>,
    /// Why an output was refused for good. The message fails once the rest of the round is answered.
    refusal: Option<Box<Failure>>,
    /// For a dead letter with parts: all of its writes, and when a part was last sent.
    with_parts: Option<Box<(Vec<Write>, Instant)>>,
}

/// Takes out of a replay's outputs those that an earlier attempt stored.
pub fn leave_out(stored: &[Id], writes: &mut Vec<Write>) {
    if stored.is_empty() {
        return;
    }
    let mut counts = BTreeMap::<Id, usize>::new();
    stored.iter().for_each(|id| *counts.entry(*id).or_default() += 1);
    writes.retain(|write| {
        let count = counts.get_mut(&write.fingerprint()).filter(|count| **count > 0);
        count.map(|count| *count -= 1).is_none()
    });
}

impl Writes {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn next(&self) -> Option<&Write> {
        self.unsent.as_slice().first()
    }

    /// Whether a sweep may soon take the parts that are stored, since their letter is not.
    fn has_stale_parts(&self, now: Instant, grace: Duration) -> bool {
        self.with_parts.as_ref().is_some_and(|it| now >= it.1 + grace / 2)
    }

    /// Before each write of a dead letter: begins again with its first part, if need be.
    fn keep_parts_fresh(&mut self, now: Instant, grace: Duration) {
        let stored =
            |writes: &[Write]| writes.iter().filter(|it| it.route == Route::Stored).count();
        if stored(self.unsent.as_slice()) > 0
            && self.has_stale_parts(now, grace)
            && let Some(with_parts) = &self.with_parts
        {
            self.unsent = with_parts.0.clone().into_iter();
        }
        // All but the last are parts.
        if stored(self.unsent.as_slice()) > 1 {
            let all = || Box::new((self.unsent.as_slice().to_vec(), now));
            self.with_parts.get_or_insert_with(all).1 = now;
        }
    }
}

impl Flow {
    /// Gives up any writes that the message had before.
    pub(super) fn set_writes(&mut self, slot: Slot, writes: Vec<Write>) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        if entry.writes.is_empty() && writes.is_empty() {
            return;
        }
        let bytes = writes.iter().map(Write::weight).sum();
        let new = Writes { unsent: writes.into_iter(), bytes, ..Writes::default() };
        let old = std::mem::replace(&mut entry.writes, new);
        self.held.write_bytes = self.held.write_bytes + bytes - old.bytes;
        if old.unconfirmed > 0 {
            old.sent.into_iter().for_each(|id| _ = self.outbox.remove(id));
        }
    }

    /// Sends the next writes, now that the earlier ones are confirmed. Outputs on one route go
    /// together, unless their order matters: a refused one would be overtaken.
    pub(super) fn send_writes(&mut self, slot: Slot) {
        if !self.upkeep.allows_dead_letters() && self.hold_letter(slot) {
            return;
        }
        if self.await_timer_room(slot) {
            return;
        }
        self.refuse_never_read(slot);
        let Some(entry) = self.held.set_state(slot, State::Writing) else { return };
        let one_by_one = self.shard.keeps_order || matches!(entry.fate, Fate::DeadLetter(..));
        let (is_committed, writes) =
            (entry.is_committed(&self.settings.pipeline), &mut entry.writes);
        if let Some(mut failure) = writes.refusal.take() {
            failure.stored_outputs = writes.stored.iter().map(|it| it.fingerprint()).collect();
            self.set_writes(slot, Vec::new());
            // Once its verdict is committed, another attempt could only have the same outputs.
            return match is_committed {
                true => self.dead_letter(slot, failure.into()),
                false if self.falls_back(slot, &failure) => {}
                false => self.fail(slot, failure.into(), Blame::Own),
            };
        }
        if matches!(entry.fate, Fate::DeadLetter(..)) {
            writes.keep_parts_fresh(self.port.now, self.settings.parts_grace);
        }
        let Some(route) = writes.next().map(|write| write.route) else {
            self.set_writes(slot, Vec::new());
            return self.proceed(slot);
        };
        let round = writes.unsent.as_slice().iter().take(if one_by_one { 1 } else { usize::MAX });
        let round = round.take_while(|it| it.route == route && !self.timers.subjects.has(it));
        writes.unconfirmed =
            self.timers.round(writes.unsent.as_slice()).unwrap_or_else(|| round.count());
        let round = writes.unsent.by_ref().take(writes.unconfirmed);
        let mut unread = Vec::new();
        let sent = round.map(|write| {
            if self.sizes.dropped_by(&write).is_none() {
                return self.outbox.send(slot, write, &mut self.port);
            }
            let id = self.outbox.add(slot, write.into(), &mut self.port);
            unread.push(id);
            id
        });
        writes.sent = sent.collect();
        self.await_reader(unread);
    }

    /// An output that its interest stream would drop is the message's own fault, unless its subject
    /// once had a consumer.
    fn refuse_never_read(&mut self, slot: Slot) {
        if self.sizes.streams.is_empty() || self.is_dead_letter(slot) {
            return;
        }
        let Some(entry) = self.held.get(slot) else { return };
        // A committed change's timers are stored whatever becomes of its outputs.
        let is_own = |write| self.routes.own_stream(write).is_some();
        if entry.is_judged() && entry.writes.next().is_some_and(is_own) {
            return;
        }
        let reason = entry.writes.unsent.as_slice().iter().find_map(|write| {
            let reason = self.why_dropped(write)?;
            (!subject::any_covers(&self.routes.once_read, &write.subject)).then_some(reason)
        });
        if let Some(reason) = reason
            && let Some(Entry { writes, .. }) = self.held.get_mut(slot)
        {
            writes.refusal.get_or_insert(Failure::new(Cause::Output, "no-consumer", reason).into());
        }
    }

    /// Stalls writes that must not be sent, since their stream would confirm them and keep nothing.
    fn await_reader(&mut self, unread: Vec<WriteId>) {
        for id in unread {
            if let Some(why) = self.outbox.get(id).and_then(|(_, write)| self.why_dropped(write)) {
                self.stall(id, BlockerKind::Missing.because(why));
            }
        }
    }

    fn why_dropped(&self, write: &Write) -> Option<String> {
        let stream = self.sizes.dropped_by(write)?;
        Some(format!(
            "the output on `{}` would be lost, since no consumer of interest stream {stream} reads it; \
             create one and allow 15 seconds for hosts to see it, or grant that subject under `publish_core` alone",
            self.show(write)
        ))
    }

    /// Returns whether the message has a dead letter, which now waits.
    fn hold_letter(&mut self, slot: Slot) -> bool {
        let is_running = self.shard.phase == Phase::Running;
        let may_wait = |entry: &&mut Entry| {
            matches!(entry.fate, Fate::DeadLetter(..))
                && entry.writes.unsent.as_slice().iter().any(|write| write.route == Route::Stored)
                // A host that is leaving would lose the last copy, which is worse than one too many.
                && (is_running || !matches!(entry.custody, Custody::Host { .. }))
        };
        let Some(entry) = self.held.get_mut(slot).filter(may_wait) else { return false };
        entry.steps.add(Step::Write);
        self.delay(slot, LETTER_WAITS_FOR, Wait::Astray);
        true
    }

    /// Sends the refused writes again, once it is time.
    pub(super) fn resend_writes(&mut self) {
        let (now, grace) = (self.port.now, self.settings.parts_grace);
        if self.outbox.retry_at().is_none_or(|at| at > now) {
            return;
        }
        for slot in self.outbox.stalled_messages() {
            if !self.upkeep.allows_dead_letters()
                && let Some(entry) = self.held.get(slot)
                && let Fate::DeadLetter(failure, _) = &entry.fate
                && !matches!(entry.custody, Custody::Host { .. })
            {
                // It begins again, and then waits like any other.
                self.dead_letter(slot, failure.clone());
            } else if let Some(entry) = self.held.get_mut(slot)
                && entry.writes.has_stale_parts(now, grace)
                && let Some(with_parts) = entry.writes.with_parts.take()
            {
                self.set_writes(slot, with_parts.0);
                self.send_writes(slot);
            }
        }
        let unread = self.outbox.refused(|write| self.sizes.dropped_by(write).is_some());
        unread.iter().for_each(|id| self.outbox.set_aside(*id));
        self.outbox.resend(&mut self.port);
        self.await_reader(unread);
    }

    pub(super) fn on_writer(&mut self, event: WriterEvent) {
        match event {
            WriterEvent::Answer(id, answer) if self.is_copy(id) => self.on_copy_answer(id, answer),
            WriterEvent::Answer(id, Answer::Done(sequence)) => self.confirm(id, sequence),
            WriterEvent::Answer(id, Answer::Stored(sequence, keeper)) => {
                self.on_stored(id, sequence, keeper)
            }
            WriterEvent::Answer(id, answer) => self.on_refusal(id, answer),
            WriterEvent::Opened => {
                self.outbox.lost = None;
                self.outbox.hurry(self.port.now);
            }
            WriterEvent::Lost(blocker) => {
                self.stall_in_flight(|_| true, &blocker);
                let since = self.outbox.lost.take().map_or(self.port.now, |(since, _)| since);
                self.outbox.lost = Some((since, blocker));
            }
            WriterEvent::Denied { subject, blocker } => {
                let is_denied = |it: &Write| it.route == Route::Stored && it.subject == subject;
                let denied = self.outbox.in_flight(is_denied);
                if denied.is_empty() {
                    self.outbox.note_other_denial(self.port.now);
                }
                for id in denied {
                    self.on_denial(id, &blocker);
                }
            }
        }
    }

    fn on_stored(&mut self, id: WriteId, sequence: u64, keeper: Keeper) {
        let Some((slot, write)) = self.outbox.get(id) else { return };
        let is_expected = match self.is_dead_letter(slot) {
            _ if let Some(stream) = self.routes.own_stream(write) => {
                keeper.is_in(self.routes.domain.as_deref()) && keeper.is_named(stream)
            }
            true => self.settings.namespace.is_kept_by(&keeper, self.routes.domain.as_deref()),
            false => self.routes.expects(&keeper, &write.subject),
        };
        if is_expected {
            return self.confirm(id, sequence);
        }
        // The right stream's answer may be on its way.
        let stored_elsewhere = &mut self.routes.stored_elsewhere;
        stored_elsewhere.insert(id, keeper);
        if stored_elsewhere.len() > Routes::MAX_REMEMBERED {
            stored_elsewhere.pop_first();
        }
    }

    /// `sequence` is where the stream put the write, or 0 for a core write.
    pub(super) fn confirm(&mut self, id: WriteId, sequence: u64) {
        let Some((slot, write)) = self.outbox.confirm(id, self.port.now) else { return };
        let is_own = self.routes.own_stream(&write).is_some();
        if is_own && headers::find(&write.headers, headers::EXPECTED_LAST_ON_SUBJECT).is_some() {
            self.on_committed(slot, sequence);
        }
        let Some(entry) = self.held.get_mut(slot) else { return };
        match &mut entry.fate {
            _ if is_own => {}
            Fate::DeadLetter(_, stored_at) if sequence > 0 => *stored_at = sequence,
            Fate::DeadLetter(..) => {}
            _ => {
                if sequence > 0 {
                    self.routes.confirm(&write.subject);
                    let writes = &mut entry.writes;
                    if writes.unconfirmed + writes.unsent.len() > 1 || writes.refusal.is_some() {
                        writes.stored.push(write.clone());
                    }
                }
                self.port.push(Output::Report(Event::Published(write)));
            }
        }
        entry.writes.unconfirmed -= 1;
        if entry.writes.unconfirmed == 0 {
            self.send_writes(slot);
        }
    }

    /// The message's dead letter names the outputs that were stored, so those in flight are awaited.
    pub(super) fn give_up_write(&mut self, id: WriteId, slot: Slot, failure: Failure) {
        self.outbox.remove(id);
        let Some(Entry { writes, .. }) = self.held.get_mut(slot) else { return };
        writes.refusal.get_or_insert_with(|| failure.into());
        writes.unconfirmed -= 1;
        if writes.unconfirmed == 0 {
            self.send_writes(slot);
        }
    }

    pub(super) fn is_dead_letter(&self, slot: Slot) -> bool {
        self.held.get(slot).is_some_and(|entry| matches!(entry.fate, Fate::DeadLetter(..)))
    }

    pub(super) fn show(&self, write: &Write) -> String {
        self.settings.mask.head(&write.subject, 300)
    }
}

//! Applies a verdict to its key's record, commits that, and then lets the message go on.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Judged, OpenKey, Tie};
use crate::flow::held::{Entry, Fate, Slot, State};
use crate::flow::io::Asker;
use crate::flow::steps::{Step, Steps};
use crate::flow::writes::leave_out;
use crate::flow::{Flow, Lookup};
use crate::model::{Cause, Changes, Failure, Id, Message, TimerName, Write, text};
use crate::stored::record::{Name, Origin, Record, Stored, Turn, Verdict};
use crate::stored::timer::{Fired, Scheduled};

/// A group ends once its turns have this many bytes. They are then taken out of the record again when
/// they are finished, so that no idle record is large.
const MAX_GROUP_BYTES: usize = 16 << 10;
const MAX_REASON: usize = 1_000;

/// Takes a timer that has fired off its key's list. A replay's name may be another timer's by now.
pub fn unlist(timers: &mut Arc<BTreeMap<TimerName, Id>>, message: &Message) {
    if let Some(name) = Fired::of(message).map(Fired::listed_as)
        && timers.get(&name) == Some(&message.id)
    {
        Arc::make_mut(timers).remove(&name);
    }
}

fn is_from_stream(message: &Message) -> bool {
    message.replayed.is_none() && Fired::of(message).is_none()
}

impl Entry {
    /// Whether it has read its record, so that its verdict must be committed there.
    pub fn owes_commit(&self) -> bool {
        self.tie.is_some() && self.message.state.is_some()
    }
}

impl Flow {
    fn tied_key(&self, slot: Slot) -> Option<Id> {
        Some(self.held.get(slot)?.tie?.key)
    }

    fn open_key(&self, slot: Slot) -> Option<&OpenKey> {
        self.records.open.get(&self.tied_key(slot)?)
    }

    /// Notes in the host's copy of the record that the message has had its turn.
    fn pass(&mut self, slot: Slot) -> Option<&mut Record> {
        let entry = self.held.get_mut(slot)?;
        entry.hide_state();
        let record = &mut self.records.open.get_mut(&entry.tie?.key)?.stored.as_mut()?.record;
        unlist(&mut record.timers, &entry.message);
        if let Some(position) =
            entry.message.position.as_ref().filter(|_| is_from_stream(&entry.message))
        {
            record.cover(position);
            record.turns.retain(|turn| turn.origin != Origin::Stream);
        }
        Some(record)
    }

    pub(in crate::flow) fn commit_success(
        &mut self,
        slot: Slot,
        mut outputs: Vec<Write>,
        changes: Option<Box<Changes>>,
    ) {
        let now = self.port.wall;
        let Some(record) = self.pass(slot) else { return };
        let Changes { value, cancelled, timers } = changes.map(|it| *it).unwrap_or_default();
        if let Some(value) = value {
            record.set_value(value, now);
        }
        let (mut ended, mut begun, mut owed) = (Vec::new(), Vec::new(), Vec::new());
        // A dead host's timer or replay comes again only after `ack_wait`, and its outputs would then
        // be stored behind those of this later message.
        for turn in record.turns.iter_mut().filter(|turn| turn.origin == Origin::Queue) {
            if let Verdict::Handled(writes) = &turn.verdict {
                owed.extend_from_slice(writes);
                turn.origin = Origin::Overtaken;
            }
        }
        for name in cancelled {
            ended.extend(Arc::make_mut(&mut record.timers).remove(&TimerName::Named(name)));
        }
        for timer in timers {
            let name = timer.listed_as();
            let key = name.as_ref().map(|_| record.key.to_string());
            let replaced =
                name.and_then(|it| Arc::make_mut(&mut record.timers).insert(it, timer.id));
            ended.extend(replaced.filter(|id| *id != timer.id));
            begun.push(Scheduled { timer, key });
        }
        // These come first, since an output that is refused ends the rest.
        let ended = ended.into_iter().map(|id| self.timers.subjects.unschedule(id));
        let mut own =
            Vec::from_iter(ended.chain(begun.iter().map(|it| self.timers.subjects.schedule(it))));
        if let Some(entry) = self.held.get(slot).filter(|entry| entry.message.replayed.is_some()) {
            own.extend(self.receipt(Name::Receipt(entry.message.id), None));
        }
        let is_output = |write: &Write| self.routes.own_stream(write).is_none();
        own.extend(
            owed.into_iter().filter(|it| is_output(it) && self.sizes.dropped_by(it).is_none()),
        );
        outputs.splice(..0, own);
        self.commit_verdict(slot, Verdict::Handled(outputs), None);
    }

    /// A dead letter is committed too. Otherwise its message might succeed when it is delivered
    /// again, and be applied once more when the letter is replayed.
    pub(in crate::flow) fn commit_failure(&mut self, slot: Slot, failure: Arc<Failure>) {
        self.pass(slot);
        let (cause, code) = (failure.cause.name().into(), failure.code.clone());
        let reason = text::clip(&failure.reason, MAX_REASON);
        self.commit_verdict(slot, Verdict::DeadLetter { cause, code, reason }, Some(failure));
    }

    fn commit_verdict(&mut self, slot: Slot, verdict: Verdict, failure: Option<Arc<Failure>>) {
        let Some(Entry { message, .. }) = self.held.get(slot) else { return };
        let origin = if is_from_stream(message) { Origin::Stream } else { Origin::Queue };
        let turn = Turn { id: message.id, replays: message.replays, origin, verdict };
        self.await_commit(slot, Some(turn), failure);
    }

    /// Adds a verdict to the key's next group. The key's next message may then run at once, unless
    /// its handler can reach outside: after a crash, that would see this one again after the next. Nor
    /// with `dedupe`, which takes all before the holder of a claim to be finished.
    pub(super) fn await_commit(
        &mut self,
        slot: Slot,
        turn: Option<Turn>,
        failure: Option<Arc<Failure>>,
    ) {
        let pipeline = &self.settings.pipeline;
        let may_run_ahead = !pipeline.allow.reaches_out() && pipeline.dedupe.is_none();
        let Some(entry) = self.held.set_state(slot, State::Committing) else { return };
        let Some(Tie { key, .. }) = entry.tie else { return };
        let Some(open) = self.records.open.get_mut(&key) else { return };
        let stored = turn.as_ref().filter(|turn| match &turn.verdict {
            Verdict::Handled(writes) => !writes.is_empty() || entry.claim.is_some(),
            Verdict::DeadLetter { .. } => true,
        });
        let bytes = stored.map_or(0, Turn::weight);
        open.next_bytes += bytes;
        let needs_tidying = open.next_bytes > MAX_GROUP_BYTES
            || stored.is_some_and(|it| it.origin != Origin::Stream);
        entry.tie = Some(Tie { key, is_judged: true, may_be_committed: true, needs_tidying });
        entry.steps = Steps::of(&[(Step::Publish, true)]);
        if may_run_ahead && !needs_tidying && is_from_stream(&entry.message) {
            open.line.retain(|other| *other != slot);
            self.shard.dequeue(entry);
        }
        open.next.push_back(Judged { slot, is_stored: stored.is_some(), turn, failure, bytes });
        open.weigh(&mut self.records.bytes);
        self.held.write_bytes += bytes;
        self.records.stirred.push(key);
    }

    pub(super) fn commit_next(&mut self, key: Id) {
        let Some(open) = self.records.open.get_mut(&key) else { return };
        std::mem::swap(&mut open.group, &mut open.next);
        open.next_bytes = 0;
        if let Some(first) = open.group.front().map(|judged| judged.slot) {
            self.commit(first, true);
        }
    }

    /// Stores the record as one of the message's writes. Without the group's turns it tidies: the
    /// message is then the last of its group, and none has run ahead of it.
    pub(in crate::flow) fn commit(&mut self, slot: Slot, has_turns: bool) {
        let Some(key) = self.tied_key(slot) else { return };
        let Some(open) = self.records.open.get_mut(&key) else { return };
        let Some(Stored { record, revision, has_parts }) = &mut open.stored else { return };
        let stored = open.group.iter().filter(|judged| has_turns && judged.is_stored);
        let encoded = record.encode_with(stored.filter_map(|judged| judged.turn.as_ref()));
        let (name, most) = (Name::Key(key), self.sizes.max_payload);
        let writes = self.records.subjects.writes(name, encoded, Some(*revision), most);
        open.old_parts = std::mem::replace(has_parts, writes.len() > 1).then_some(*revision);
        self.set_writes(slot, writes);
        self.send_writes(slot);
    }

    pub(in crate::flow) fn on_committed(&mut self, slot: Slot, sequence: u64) {
        let Some(key) = self.tied_key(slot) else { return };
        let Some(open) = self.records.open.get_mut(&key) else { return };
        if let Some(stored) = &mut open.stored {
            stored.revision = sequence;
        }
        if let Some(before) = open.old_parts.take() {
            self.port.look_up(Asker::Nobody, Lookup::FreeRecordParts(Name::Key(key), before));
        }
    }

    pub(in crate::flow) fn on_conflict(&mut self, slot: Slot) {
        if let Some(key) = self.tied_key(slot) {
            self.roll_back(key);
        }
    }

    /// Carries out a verdict that is committed.
    pub(in crate::flow) fn publish(&mut self, slot: Slot) {
        let Some(judged) = self.open_key(slot).and_then(|open| open.group.front()) else { return };
        match (judged.turn.as_ref().map(|turn| &turn.verdict), judged.failure.clone()) {
            (_, Some(failure)) => self.dead_letter(slot, failure),
            (None, _) => self.conclude(slot, Fate::Skipped, Vec::new()),
            (Some(Verdict::Handled(writes)), _) => {
                let writes = writes.clone();
                self.conclude(slot, Fate::Handled, writes)
            }
            (Some(Verdict::DeadLetter { cause, code, reason }), _) => {
                let failure = Failure::new(cause.parse().unwrap_or(Cause::Reject), code, reason);
                self.dead_letter(slot, Arc::new(failure))
            }
        }
    }

    /// What goes before a dead letter. If its change is committed, and an output was refused, that keeps
    /// the outputs for a replay, which will not call the handler.
    pub(in crate::flow) fn receipt_for_letter(&self, slot: Slot) -> Vec<Write> {
        let writes = || {
            let entry = self.held.get(slot).filter(|entry| entry.is_judged())?;
            let turn = self.open_key(slot)?.group.front()?.turn.as_ref()?;
            let Verdict::Handled(writes) = &turn.verdict else {
                return Some(self.receipt(Name::of_failed(entry.message.replayed.as_ref()?), None));
            };
            let outputs = writes.iter().filter(|write| self.routes.own_stream(write).is_none());
            let verdict = Verdict::Handled(outputs.cloned().collect());
            Some(self.receipt(Name::Receipt(entry.message.id), Some(Turn { verdict, ..*turn })))
        };
        writes().unwrap_or_default()
    }

    /// Whether the message stores this for a turn that it has overtaken, whose own it is to fail.
    pub(in crate::flow) fn is_carried(&self, slot: Slot, write: &Write) -> bool {
        let Some(open) = self.open_key(slot) else { return false };
        // That turn's message may have come meanwhile, and taken it out of the record.
        let others = open.group.iter().chain(&open.next).filter(|judged| judged.slot != slot);
        let recorded = open.stored.iter().flat_map(|stored| &stored.record.turns);
        recorded.chain(others.filter_map(|judged| judged.turn.as_ref())).any(|turn| {
            turn.origin == Origin::Overtaken
                && matches!(&turn.verdict, Verdict::Handled(writes) if writes.contains(write))
        })
    }

    /// Of the writes of a change that is committed, those that its dead letter's replay has to store.
    pub(super) fn still_owed(&self, slot: Slot, writes: &mut Vec<Write>) {
        let Some(Entry { message, .. }) = self.held.get(slot) else { return };
        if let Some(replayed) = &message.replayed {
            leave_out(&replayed.stored_outputs, writes);
            writes.extend(self.receipt(Name::Receipt(message.id), None));
        }
    }

    fn receipt(&self, name: Name, owed: Option<Turn>) -> Vec<Write> {
        let encoded = Record::default().encode_with(&owed);
        self.records.subjects.writes(name, encoded, None, self.sizes.max_payload)
    }
}

//! Reads a message's record, and finds in it whether the message is still to run.

use std::sync::Arc;

use super::Tie;
use crate::flow::held::{Entry, Fate, Kind, Slot, State, Wait};
use crate::flow::steps::Step;
use crate::flow::{Flow, Lookup, key};
use crate::model::{BlockerKind, Cause, Failure, Id, KeyState, Source};
use crate::stored::record::{Name, Origin, Stored, Turn, Verdict};
use crate::stored::timer::Fired;

/// What is set aside for a record that is being read, beside its value.
const BESIDE_THE_VALUE: usize = 32 << 10;

impl Flow {
    pub(in crate::flow) fn load(&mut self, slot: Slot) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let key = entry.tie.map(|tie| tie.key).or_else(|| entry.queue_key());
        let Some(key) = key else {
            return self.run_without_record(slot);
        };
        let open = self.records.open.entry(key).or_default();
        if entry.tie.is_none() {
            entry.tie =
                Some(Tie { key, is_judged: false, may_be_committed: false, needs_tidying: false });
            open.line.push(slot);
        }
        if open.line.first() != Some(&slot) {
            self.held.set_state(slot, State::Behind);
        } else if open.stored.is_some() {
            self.read_record(slot, key);
        } else if self.refresher.trouble.as_ref().is_some_and(|it| it.kind != BlockerKind::Broker) {
            // The state's stream may be a new one, in which every key would seem empty.
            self.wait(slot, Wait::Lookup, None);
        } else if !self.has_room_to_load(key) {
            self.held.set_state(slot, State::Unfetched);
            self.records.unloaded.push_back(slot);
        } else if let Some(stored) = self.records.cache.take(key) {
            self.on_record(slot, Name::Key(key), stored);
        } else {
            self.look_up(slot, Lookup::Record(Name::Key(key)));
        }
    }

    fn has_room_to_load(&self, key: Id) -> bool {
        let value = self.settings.pipeline.state.map_or(0, |state| state.max_value.0 as usize);
        let is_read = !self.records.cache.has(key);
        let reading = if is_read { self.held.count(&[Kind::Preparing]) } else { 0 };
        self.records.bytes + reading * (value + BESIDE_THE_VALUE) <= self.room_for_records()
    }

    pub(super) fn load_waiting(&mut self) {
        while let Some(slot) = self.records.unloaded.front().copied() {
            let waits = |it: &&Entry| it.state() == State::Unfetched && !it.is_stub();
            let key = self.held.get(slot).filter(waits).and_then(|entry| Some(entry.tie?.key));
            if key.is_some_and(|key| !self.has_room_to_load(key)) {
                return;
            }
            self.records.unloaded.pop_front();
            if key.is_some() {
                self.proceed(slot);
            }
        }
    }

    pub(in crate::flow) fn on_record(&mut self, slot: Slot, name: Name, mut stored: Stored) {
        let Name::Key(key) = name else { return self.on_receipt(slot, name, stored) };
        let Some(entry) = self.held.get(slot) else { return };
        if stored.record.key.is_empty() {
            let order = self.settings.pipeline.order_key();
            match order.map(|order| key::of_record(order, &entry.message)) {
                Some(Ok(text)) => stored.record.key = text.into(),
                _ => return self.run_without_record(slot),
            }
        }
        let Some(open) = self.records.open.get_mut(&key) else { return };
        open.stored = Some(stored);
        open.weigh(&mut self.records.bytes);
        self.read_record(slot, key);
    }

    /// State needs a key. Timers need one only for names and reminders, which the call then refuses.
    fn run_without_record(&mut self, slot: Slot) {
        self.untie(slot, false);
        let Some(Entry { message, .. }) = self.held.get(slot) else { return };
        let pipeline = &self.settings.pipeline;
        let needs_key = pipeline.state.is_some() && Fired::of(message).is_none();
        let order = pipeline.order_key().filter(|_| needs_key);
        match order.and_then(|order| key::of_record(order, message).err()) {
            Some(failure) => self.dead_letter(slot, failure.into()),
            None => self.complete_step(slot, Step::Load),
        }
    }

    /// Whether a replay would pass a message of the stream that is committed and may still owe outputs.
    /// That takes a consumer which has lost its place, as one does when its server is killed.
    fn would_overtake(&mut self, slot: Slot, key: Id) -> Option<bool> {
        self.held.get(slot).filter(|it| it.key.source == Source::Replay && !it.has_given_way)?;
        let record = &self.records.open.get(&key)?.stored.as_ref()?.record;
        record.turns.iter().find(|turn| turn.origin == Origin::Stream)?;
        let last = record.applied.as_ref()?.sequence;
        let held = self.held.find(Source::Stream, last).and_then(|it| self.held.get(it));
        Some(
            held.is_some_and(Entry::awaits_call)
                || !self.shard.ownership.catch_up()?.has_passed(last),
        )
    }

    fn wait_for_the_stream(&mut self, slot: Slot) {
        self.leave_queue(slot);
        let Some(entry) = self.held.get_mut(slot) else { return };
        entry.has_given_way = true;
        // Under `per_key` its seat would keep its old place.
        self.shard.order.keys().into_iter().for_each(|keys| keys.vacate(entry));
        entry.seat = None;
        self.join_wave(slot);
    }

    fn read_record(&mut self, slot: Slot, key: Id) {
        if self.would_overtake(slot, key) == Some(true) {
            return self.wait_for_the_stream(slot);
        }
        let open = self.records.open.get_mut(&key).and_then(|open| open.stored.as_mut());
        let Some((Stored { record, .. }, entry)) = open.zip(self.held.get(slot)) else { return };
        let message = &entry.message;
        // `caddis rerun` refuses such a pipeline, but may have read another config.
        if message.rerun().is_some() {
            let reason = "a rerun would change the record of its key a second time";
            self.untie(slot, false);
            return self.dead_letter(slot, Failure::new(Cause::Malformed, "rerun", reason).into());
        }
        // A dead letter's turn is not that of its replay.
        let is_own = |turn: &Turn| {
            turn.id == message.id
                && (turn.replays == message.replays || matches!(turn.verdict, Verdict::Handled(_)))
        };
        if let Some(index) = record.turns.iter().position(is_own) {
            let (mut turn, replays) = (record.turns.remove(index), message.replays);
            if let Verdict::Handled(writes) = &mut turn.verdict
                && turn.replays < replays
            {
                self.still_owed(slot, writes);
                (turn.replays, turn.origin) = (replays, Origin::Queue);
            }
            return self.await_commit(slot, Some(turn), None);
        }
        if message.replayed.is_some() {
            // After the record, since a turn leaves that only once its receipt is stored.
            return self.look_up(slot, Lookup::Record(Name::Receipt(message.id)));
        }
        match (Fired::of(message), &message.position) {
            // Its cancellation may itself be uncommitted, so it too waits for a commit.
            (Some(timer), _) if record.timers.get(&timer.listed_as()) != Some(&message.id) => {
                self.await_commit(slot, None, None)
            }
            (None, Some(position)) if record.covers(position) => {
                self.conclude(slot, Fate::Skipped, Vec::new())
            }
            _ => self.show_state(slot),
        }
    }

    fn on_receipt(&mut self, slot: Slot, name: Name, mut receipt: Stored) {
        let replay = self.held.get(slot).and_then(|entry| entry.message.replayed.as_deref());
        let Some(of_failure) = replay.map(Name::of_failed) else { return };
        match receipt.record.turns.pop() {
            _ if receipt.revision == 0 && name == of_failure => self.show_state(slot),
            _ if receipt.revision == 0 => self.look_up(slot, Lookup::Record(of_failure)),
            _ if name == of_failure => self.conclude(slot, Fate::FinishedBefore, Vec::new()),
            Some(Turn { verdict: Verdict::Handled(mut owed), .. }) => {
                self.still_owed(slot, &mut owed);
                self.held.get_mut(slot).into_iter().for_each(|entry| entry.has_receipt = true);
                self.conclude(slot, Fate::Handled, owed);
            }
            _ => self.conclude(slot, Fate::Skipped, Vec::new()),
        }
    }

    fn show_state(&mut self, slot: Slot) {
        self.held.set_failing(slot, None);
        let Some(entry) = self.held.get_mut(slot) else { return };
        let open = entry.tie.and_then(|tie| self.records.open.get(&tie.key));
        let Some(Stored { record, .. }) = open.and_then(|open| open.stored.as_ref()) else {
            return;
        };
        let value =
            self.settings.pipeline.state.and_then(|state| {
                record.value_at(self.port.wall, state.ttl.map(|ttl| ttl.0)).cloned()
            });
        let mut timers = record.timers.clone();
        super::commit::unlist(&mut timers, &entry.message);
        let state = KeyState { key: record.key.clone(), value, timers };
        Arc::make_mut(&mut entry.message).state = Some(Box::new(state));
        self.complete_step(slot, Step::Load);
    }
}

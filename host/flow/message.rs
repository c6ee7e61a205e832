//! The way of one message, from its delivery to its ack.
//!
//! [`Flow::admit`] takes it in. [`Flow::proceed`] then starts each of its steps in turn, and is
//! called again when the thing that a step waits for has come. [`Flow::judge`] reads the outcome of
//! its call. [`Flow::settle`] is its last step, so nothing is acked before its writes are confirmed.

use std::sync::Arc;
use std::time::Duration;

use super::dedupe::Claim;
use super::held::{Custody, Entry, Fate, Slot, State, Wait};
use super::io::{Asker, CallNumber};
use super::steps::{self, Step, Steps};
use super::verdict::{Asked, Blame};
use super::writes::leave_out;
use super::{Call, Event, Flow, Found, Lookup, Output, Verdict, Version};
use crate::dead_letter::{DeadLetter, Parts};
use crate::model::{
    Blocker, BlockerKind, Cause, Changes, Delivery, Failure, MessageKey, Outcome, Outcomes,
    Settlement, Source, Write,
};
use crate::stored::timer::Fired;

const DELAY_IN_A_DRAIN: Duration = Duration::from_millis(250);

impl Flow {
    pub(super) fn admit(&mut self, Delivery { key, message, ack }: Delivery) {
        let now = self.port.now;
        let same_sequence = self.held.find(key.source, key.sequence);
        match same_sequence.and_then(|slot| Some((slot, self.held.get_mut(slot)?))) {
            // Its ack deadline passed. It goes on from where it is.
            Some((slot, held)) if held.key == key => {
                self.shard.acks(key.source).admit(key, slot, true);
                held.ack = ack;
                held.renewed_at = now;
                held.custody = Custody::Broker;
                return self.renew_members(slot);
            }
            Some(_) => self.on_stream_replaced(key.source, key.stored_at_ns),
            None => {}
        }
        let is_redelivery = ack.as_ref().is_some_and(|ack| ack.deliveries > 1);
        let slot = self.held.insert(key, message, ack, now);
        let is_acked = self.shard.acks(key.source).admit(key, slot, is_redelivery);
        let is_copy = self.delivers_copies(key.source);
        let Some(entry) = self.held.get_mut(slot) else { return };
        entry.steps = steps::at_admission(key.source);
        if is_copy {
            entry.steps.add(Step::Unpack);
        }
        if let Some(copier) = &mut self.copier {
            copier.admit(slot, entry);
        }
        if key.source == Source::Replay {
            entry.whole_bytes = Parts::most_bytes(&entry.message.headers);
        }
        if is_acked
            || self.shard.knows_hand_backs(key.source) && self.count_attempts(slot).is_finished
        {
            return self.conclude(slot, Fate::FinishedBefore, Vec::new());
        }
        self.proceed(slot);
    }

    /// Takes a message's steps until one has to wait.
    pub(super) fn proceed(&mut self, slot: Slot) {
        while let Some(entry) = self.held.get_mut(slot)
            && let Some(step) = entry.steps.next()
        {
            if entry.steps.has(Step::Call) && matches!(entry.custody, Custody::Deleted { .. }) {
                return self.conclude(slot, Fate::Gone, Vec::new());
            }
            // A lookup is a step until it has worked, so that a failed one is made again.
            if !matches!(
                step,
                Step::Fetch
                    | Step::Open
                    | Step::Copy
                    | Step::Load
                    | Step::Claim
                    | Step::Report
                    | Step::Mark
                    | Step::FreeParts
                    | Step::FreeCopy
            ) {
                entry.steps.remove(step);
            }
            match step {
                Step::Unpack => self.unpack(slot),
                Step::Fetch => {
                    self.held.set_state(slot, State::Unfetched);
                    self.held.unfetched.push_back(slot);
                }
                Step::Open => _ = self.held.set_state(slot, State::Queued),
                Step::Due => self.take_up_timer(slot),
                Step::Plan
                    if entry.message.is_delete_marker() && entry.message.replayed.is_none() =>
                {
                    self.conclude(slot, Fate::Skipped, Vec::new())
                }
                Step::Plan if self.shard.is_unwanted(entry) => self.pass_over(slot),
                Step::Plan if self.copier.is_some() => {
                    entry.steps = steps::in_a_copier();
                    continue;
                }
                Step::Plan => {
                    entry.claim = Claim::of(&self.settings.pipeline, entry);
                    entry.steps = steps::before_call(&self.settings.pipeline, entry);
                    continue;
                }
                Step::Copy => self.await_copy(slot),
                Step::Queue if self.shard.order.as_keys().is_some() => self.join_key(slot),
                Step::Park => self.await_page(slot),
                Step::Queue => self.shard.enqueue(slot, &mut self.held),
                Step::Load => self.load(slot),
                Step::Claim => self.claim(slot, None),
                Step::Reject => {
                    let flaw = entry.message.flaw.as_ref().map(|flaw| flaw.failure.clone());
                    self.dead_letter(slot, Arc::new(flaw.unwrap_or_else(last_copy)));
                }
                Step::Call
                    if let Some(output) = Fired::of(&entry.message).and_then(Fired::output) =>
                {
                    self.succeed(slot, vec![output], None)
                }
                Step::Call => {
                    entry.choose_version(&self.settings);
                    self.dispatcher.enqueue(slot, &mut self.held, self.port.now)
                }
                Step::Publish => self.publish(slot),
                Step::Write => self.send_writes(slot),
                Step::Report => {
                    if let Some((run, report)) = entry.report() {
                        self.look_up(slot, Lookup::Report(run, report));
                    }
                }
                Step::Mark => self.mark(slot),
                Step::Tidy => self.commit(slot, false),
                Step::FreeParts => {
                    if let Some(id) = entry.message.replayed.as_ref().and_then(|it| it.parts) {
                        self.look_up(slot, Lookup::FreeParts(id));
                    }
                }
                Step::FreeCopy => self.free_copy(slot),
                Step::Settle => self.settle(slot),
            }
            return;
        }
    }

    /// Goes on with the messages whose delay is over, whose turn has come, or that have room.
    pub(super) fn resume_waiting(&mut self) {
        let now = self.port.now;
        let due: Vec<_> = self.held.delayed().take_while(|(until, _)| *until <= now).collect();
        for (_, slot) in due {
            // A drain makes no new attempts. It hands such a message back with its others.
            match self.held.get(slot).map(|entry| (entry.state(), entry.awaits_call())) {
                Some((State::Delayed(_, why), true)) if self.shard.is_handing_back() => {
                    self.delay(slot, DELAY_IN_A_DRAIN, why)
                }
                _ => self.proceed(slot),
            }
        }
        while let Some(slot) = self.shard.next_turn() {
            self.proceed(slot);
        }
        self.advance_keys();
        while self.has_room_to_fetch()
            && let Some(slot) = self.held.unfetched.pop_front()
        {
            let is_waiting = |entry: &&Entry| entry.state() == State::Unfetched && entry.is_stub();
            let Some(entry) = self.held.get(slot).filter(is_waiting) else { continue };
            let lookup = entry.fetch();
            self.held.set_bytes(slot, entry.message.weight() + entry.whole_bytes);
            self.look_up(slot, lookup);
        }
    }

    /// Fetches may go a little past where pulls stop, so that pulls cannot starve them.
    fn has_room_to_fetch(&self) -> bool {
        let held = &self.held;
        held.inputs().bytes + held.elsewhere.bytes < held.budget.total.bytes / 8 * 5
            || held.at_work() + held.elsewhere.at_work == 0
    }

    pub(super) fn look_up(&mut self, slot: Slot, lookup: Lookup) {
        let serial = self.port.serial();
        let is_before_call = self.held.get(slot).is_some_and(Entry::awaits_call);
        let state =
            if is_before_call { State::Preparing(serial) } else { State::Finishing(serial) };
        self.held.set_state(slot, state);
        self.port.look_up(Asker::Message(slot, serial), lookup);
    }

    pub(super) fn on_lookup(&mut self, slot: Slot, serial: u64, found: Result<Found, Blocker>) {
        let awaits = |entry: &&mut Entry| {
            [State::Preparing(serial), State::Finishing(serial)].contains(&entry.state())
        };
        let Some(entry) = self.held.get_mut(slot).filter(awaits) else { return };
        let Some(step) = entry.steps.next() else { return };
        let bytes = entry.message.weight();
        self.held.set_bytes(slot, bytes);
        self.held.set_failing(slot, found.as_ref().err().cloned());
        match (step, found) {
            (_, Err(_)) => return self.wait(slot, Wait::Lookup, None),
            (Step::Load, Ok(Found::Record(name, stored))) => {
                return self.on_record(slot, name, *stored);
            }
            (Step::Claim, Ok(found)) => return self.on_claim(slot, found),
            (Step::Fetch, Ok(Found::Message(message))) => self.held.set_message(slot, *message),
            (Step::Fetch, Ok(_)) => return self.conclude(slot, Fate::Gone, Vec::new()),
            _ => {}
        }
        self.complete_step(slot, step);
    }

    pub(super) fn complete_step(&mut self, slot: Slot, step: Step) {
        if let Some(entry) = self.held.get_mut(slot) {
            entry.steps.remove(step);
        }
        self.proceed(slot);
    }

    /// Delays a message for something that is not its own failure, so it spends no attempt.
    pub(super) fn wait(&mut self, slot: Slot, why: Wait, asked: Option<Asked>) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        entry.waits = entry.waits.saturating_add(1);
        let delay = self.backoff.probe_delay(entry.waits, asked);
        self.delay(slot, delay, why);
    }

    pub(super) fn delay(&mut self, slot: Slot, delay: Duration, why: Wait) {
        self.put_record_aside(slot, why == Wait::Retry);
        if matches!(why, Wait::Retry | Wait::Twin) {
            self.give_up_turn(slot);
        }
        let entry = self.held.set_state(slot, State::Delayed(self.port.now + delay, why));
        if entry.is_some_and(|it| it.awaits_call() && matches!(it.custody, Custody::Deleted { .. }))
        {
            self.proceed(slot);
        }
    }

    pub(super) fn dispatch(&mut self) {
        let policy = self.call_policy();
        self.dispatcher.make_calls(&mut self.held, policy, &mut self.port);
    }

    pub(super) fn on_return(&mut self, call: Call, outcomes: Outcomes) {
        self.dispatcher.returned(&call, &outcomes);
        let (mut outcomes, mut has_succeeded) = (outcomes.into_iter(), false);
        // Without the call's reference, a retry need not copy its message.
        drop(call.messages);
        for slot in call.slots {
            let outcome = outcomes.next();
            if self.held.state(slot) == Some(State::Dispatched(call.number)) {
                has_succeeded |= matches!(outcome, Some(Outcome::Outputs(..)));
                self.judge(slot, call.number, call.version, outcome);
            }
        }
        if has_succeeded {
            self.shard.ownership.note_success();
        }
        // A canary may do without the service that the live version waits for.
        if has_succeeded && call.version == Version::Live {
            for slot in self.dispatcher.succeeded(call.number, &self.held) {
                if matches!(self.held.state(slot), Some(State::Delayed(_, Wait::Outage))) {
                    self.proceed(slot);
                }
            }
        }
        self.dispatcher.outages.end_call(call.number);
    }

    fn judge(&mut self, slot: Slot, call: CallNumber, version: Version, outcome: Option<Outcome>) {
        if self.judge_trial(slot, version, outcome.as_ref()) {
            return;
        }
        let Some(entry) = self.held.get_mut(slot) else { return };
        let (key, is_request) = (entry.key, entry.message.reply_to.is_some());
        if outcome.as_ref().is_some_and(|outcome| !outcome.is_outage()) {
            self.dispatcher.window.message_finished();
            if let Some(keys) = self.shard.order.keys() {
                keys.note_answer(
                    entry,
                    matches!(outcome, Some(Outcome::Outputs(..))) && version == Version::Live,
                    self.port.now,
                );
            }
        }
        let (blocker, asked) = match outcome {
            Some(Outcome::Outputs(writes, changes)) => {
                self.dispatcher.outages.forget(key);
                return self.succeed(slot, writes, changes);
            }
            Some(Outcome::Duplicate) => {
                self.dispatcher.outages.forget(key);
                return self.conclude(slot, Fate::Skipped, Vec::new());
            }
            Some(Outcome::Failed(failure)) => return self.fail(slot, failure.into(), Blame::Own),
            Some(Outcome::Unavailable(failure)) if entry.seat.is_some() => {
                return self.pause_key(slot, failure);
            }
            Some(Outcome::Unavailable(failure)) => {
                // Whoever sent a request cannot wait out an outage.
                let blame = if is_request { Some(Blame::Straggler) } else { None };
                if let Some(blame) = blame.or_else(|| self.dispatcher.blame(key)) {
                    return self.fail(slot, failure.into(), blame);
                }
                let detail = format!("the handler reports an outage: {}", failure.reason);
                (BlockerKind::Unavailable.because(detail), Asked::of(&failure))
            }
            Some(Outcome::HostFault(fault)) => (BlockerKind::Host.because(fault.0), None),
            None => {
                entry.steps.add(Step::Call);
                return self.proceed(slot);
            }
        };
        entry.steps.add(Step::Call);
        self.dispatcher.outages.suspect(slot, call, blocker, self.port.now, &mut self.backoff);
        self.wait(slot, if asked.is_some() { Wait::RetryAfter } else { Wait::Outage }, asked);
    }

    fn succeed(&mut self, slot: Slot, mut writes: Vec<Write>, changes: Option<Box<Changes>>) {
        let Some(entry) = self.held.get(slot) else { return };
        if let Some(replayed) = &entry.message.replayed {
            leave_out(&replayed.stored_outputs, &mut writes);
        }
        if entry.owes_commit() {
            return self.commit_success(slot, writes, changes);
        }
        if let Some(changes) = changes {
            self.timers.schedule(changes.timers, &mut writes);
        }
        self.conclude(slot, Fate::Handled, writes);
    }

    /// Retries a message that has failed, or makes a dead letter of it.
    pub(super) fn fail(&mut self, slot: Slot, failure: Arc<Failure>, blame: Blame) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let (message, can_hand_back) = (entry.message.clone(), entry.can_hand_back());
        let deliveries = entry.ack.as_ref().map_or(1, |ack| ack.deliveries);
        let delay = match self.backoff.judge(&failure, message.attempt, blame) {
            _ if deliveries >= self.shard.max_deliveries => return self.dead_letter(slot, failure),
            Verdict::Retry(delay) => delay,
            // Some of its deliveries may have been handed back untried.
            Verdict::OutOfAttempts if deliveries > 1 && entry.refund.is_none() => {
                entry.fate = Fate::Failed(failure, blame);
                return self.await_record(slot);
            }
            Verdict::OutOfAttempts | Verdict::Final => return self.dead_letter(slot, failure),
        };
        if can_hand_back && !self.shard.is_exclusive() {
            self.conclude(slot, Fate::Retry(delay), Vec::new());
        } else {
            // After a nak the host would not hold every pending message, or would lose the last copy.
            entry.set_attempt(message.attempt.saturating_add(1));
            entry.fate = Fate::Open;
            entry.steps = Steps::of(&[(Step::Call, true)]);
            entry.waits = 0;
            self.held.drop_payload(slot);
            self.delay(slot, delay, Wait::Retry);
        }
        self.port.push(Output::Report(Event::Retrying { message, failure, delay }));
    }

    pub(super) fn dead_letter(&mut self, slot: Slot, failure: Arc<Failure>) {
        let Some(entry @ Entry { message, .. }) = self.held.get(slot) else { return };
        if entry.owes_commit() {
            return self.commit_failure(slot, failure);
        }
        let settings = &self.settings;
        let digest = failure.handler_digest.as_ref().unwrap_or(&settings.handler_digest);
        let (name, consumer) = (&settings.name, settings.pipeline.consumer(&settings.name));
        let letter = DeadLetter::new(name, consumer, digest, message, &failure, self.port.wall);
        let mut writes = self.receipt_for_letter(slot);
        writes.extend(letter.encode(&settings.namespace, self.sizes.max_payload));
        writes.extend(message.reply_to.clone().map(|to| Write::service_error(to, &failure)));
        self.conclude(slot, Fate::DeadLetter(failure, 0), writes);
    }

    /// Gives a message its fate, and plans the rest of its way.
    pub(super) fn conclude(&mut self, slot: Slot, fate: Fate, writes: Vec<Write>) {
        self.interrupt(slot);
        self.set_writes(slot, writes);
        if self.held.get(slot).is_some_and(|entry| entry.tie.is_some() && !entry.is_judged()) {
            self.untie(slot, false);
        }
        let Some(entry) = self.held.get_mut(slot) else { return };
        entry.fate = fate;
        entry.steps = steps::after_verdict(entry);
        self.proceed(slot);
    }

    /// Ends whatever a message waits for. The answer to a lookup then misses it.
    pub(super) fn interrupt(&mut self, slot: Slot) {
        let was_queued = self.held.state(slot) == Some(State::Queued);
        self.held.set_failing(slot, None);
        if let Some(entry) = self.held.set_state(slot, State::Moving).filter(|_| was_queued) {
            self.shard.dequeue(entry);
        }
    }

    /// Everything that the message leaves behind is stored, so the next one of its key may start.
    fn settle(&mut self, slot: Slot) {
        self.untie(slot, true);
        self.end_trial(slot);
        let Some(entry) = self.held.set_state(slot, State::Unacked) else { return };
        self.shard.dequeue(entry);
        if let Some(keys) = self.shard.order.keys() {
            keys.note_finished(entry);
        }
        let (message, was_announced) = (|| entry.message.clone(), entry.custody.was_announced());
        let event = match &entry.fate {
            Fate::Handled => Some(Event::Handled(message())),
            Fate::Skipped => Some(Event::Skipped(message())),
            Fate::DeadLetter(failure, sequence) => Some(Event::DeadLettered {
                message: message(),
                failure: failure.clone(),
                sequence: *sequence,
            }),
            Fate::Gone => {
                let stored = entry.wrapper.as_ref().map(|wrapper| wrapper.position.sequence);
                let key =
                    MessageKey { sequence: stored.unwrap_or(entry.key.sequence), ..entry.key };
                Some(Event::Gone { key, was_announced })
            }
            _ => None,
        };
        if !self.settle_copy(slot) {
            self.ack(slot);
        }
        if let Some(event) = event {
            self.port.push(Output::Report(event));
        }
    }

    fn ack(&mut self, slot: Slot) {
        let Some(entry) = self.held.get(slot).filter(|it| it.state() == State::Unacked) else {
            return;
        };
        let (settlement, can_settle) = (entry.fate.settlement(), self.shard.link.can_settle());
        // The broker has settled what it announced. What a purge took, 2.10 may still count as pending.
        if entry.ack.is_none() || entry.custody.was_announced() {
            self.release(slot, None);
        } else if self.shard.acks(entry.key.source).defer(slot, can_settle) {
            self.held.drop_payload(slot);
        } else {
            self.release(slot, Some(settlement));
        }
    }

    /// Acks the messages that waited for the connection, or for every message before them.
    pub(super) fn send_waiting_acks(&mut self) {
        for (slot, settlement) in self.shard.due_acks(&self.held) {
            self.release(slot, settlement);
        }
        self.due_copies().into_iter().for_each(|slot| self.ack(slot));
        self.release_followers();
    }

    /// The one way out of the flow. With the entry goes its ack handle, so nothing follows a nak.
    /// `None` says nothing to the broker.
    pub(super) fn release(&mut self, slot: Slot, settlement: Option<Settlement>) {
        self.untie(slot, false);
        self.set_writes(slot, Vec::new());
        let was_finished = self.held.get(slot).is_some_and(Entry::is_finished);
        let Some(mut entry) = self.held.remove(slot) else { return };
        self.forget_copy(&entry, was_finished);
        self.shard.dequeue(&mut entry);
        if let Some(keys) = self.shard.order.keys() {
            keys.vacate(&mut entry);
        }
        self.shard.acks(entry.key.source).release(entry.key);
        let settlement = settlement.filter(|_| entry.has_own_ack());
        if let Some((ack, settlement)) = entry.ack.zip(settlement) {
            self.port.push(Output::Ack(ack.settle(settlement)));
        }
    }
}

fn last_copy() -> Failure {
    let reason =
        "the broker would not deliver the message again, and its host stopped before it had run";
    Failure::new(Cause::MaxDeliveries, "last-copy", reason)
}

//! The record of every message that a pipeline holds. Events and the time go in; actions come out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outage::{CallNumber, Outages};
use super::outbox::Outbox;
use super::window::{Usage, Window};
use super::{Backoff, Budget, Verdict};
use crate::config::Retry;
use crate::model::{
    Amount, Blocker, BlockerKind, Cause, Delivery, Failure, Message, Outcome, Receipt, Refusal,
    Settlement, Signal, Ticket, Write, WriteId,
};

pub struct Rules {
    pub retry: Retry,
    pub concurrency: usize,
    pub budget: Budget,
    pub ack_wait: Duration,
}

#[derive(Debug)]
pub enum Action {
    Call(Call),
    Write(WriteId, Arc<Write>),
    /// Encode this dead letter, and pass it to [`Ledger::store_dead_letter`].
    DeadLetter(Ticket, Arc<Message>, Arc<Failure>),
    Signal(Signal),
    Report(Event),
}

#[derive(Debug)]
pub struct Call {
    pub ticket: Ticket,
    pub message: Arc<Message>,
}

/// What happened, for people to read.
#[derive(Debug)]
pub enum Event {
    Published(Arc<Write>),
    Handled(Arc<Message>),
    Retrying { message: Arc<Message>, failure: Arc<Failure>, delay: Duration },
    DeadLettered { message: Arc<Message>, failure: Arc<Failure>, sequence: u64 },
}

struct Entry {
    message: Arc<Message>,
    /// `None` once the consumer that gave it out is gone.
    receipt: Option<Receipt>,
    renewed_at: Instant,
    stage: Stage,
}

enum Stage {
    Waiting,
    Running(CallNumber),
    Storing(Storing),
}

struct Storing {
    unsent: VecDeque<Write>,
    unconfirmed: usize,
    bytes: usize,
    /// Present when the writes are a dead letter.
    failure: Option<Arc<Failure>>,
}

pub struct Ledger {
    entries: BTreeMap<Ticket, Entry>,
    /// Waiting messages that may run.
    ready: BTreeSet<Ticket>,
    usage: Usage,
    window: Window,
    outbox: Outbox,
    outages: Outages,
    backoff: Backoff,
    calls: CallNumber,
    ack_wait: Duration,
    swept_at: Instant,
    draining: bool,
    now: Instant,
    actions: VecDeque<Action>,
}

impl Ledger {
    pub fn new(rules: Rules, seed: u64, now: Instant) -> Self {
        Self {
            entries: BTreeMap::new(),
            ready: BTreeSet::new(),
            usage: Usage::default(),
            window: Window::new(rules.budget, rules.concurrency, now),
            outbox: Outbox::new(now),
            outages: Outages::default(),
            backoff: Backoff::new(rules.retry, seed),
            calls: 0,
            ack_wait: rules.ack_wait,
            swept_at: now,
            draining: false,
            now,
            actions: VecDeque::new(),
        }
    }

    /// Sets the time at which the following events happen.
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.window.advance(now);
    }

    /// Leases follow the consumer's live setting, not the file's.
    pub fn set_ack_wait(&mut self, ack_wait: Duration) {
        self.ack_wait = ack_wait;
    }

    pub fn set_budget(&mut self, budget: Budget) {
        self.window.budget = budget;
    }

    pub fn delivered(&mut self, Delivery { ticket, message, receipt }: Delivery) {
        if let Some(held) = self.entries.get_mut(&ticket) {
            (held.receipt, held.renewed_at) = (Some(receipt), self.now);
            return;
        }
        self.usage.inputs.messages += 1;
        self.usage.inputs.bytes += message.weight();
        let flaw =
            message.flaw.as_ref().map(|flaw| Failure::new(Cause::Malformed, "", flaw.reason));
        let (message, receipt) = (Arc::new(message), Some(receipt));
        self.entries.insert(
            ticket,
            Entry { message, receipt, renewed_at: self.now, stage: Stage::Waiting },
        );
        match flaw {
            Some(failure) => self.fail(ticket, failure, Backoff::verdict),
            None => self.wait(ticket),
        }
    }

    /// A call came back. `None` means that it was never started.
    pub fn returned(&mut self, ticket: Ticket, outcome: Option<Outcome>) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let Stage::Running(call) = entry.stage else { return };
        entry.stage = Stage::Waiting;
        let (blocker, asked) = match outcome {
            Some(Outcome::Outputs(writes)) => {
                self.ready.extend(self.outages.succeeded(ticket, call));
                self.finish_call();
                return self.store(ticket, writes, None);
            }
            Some(Outcome::Failed(failure)) => {
                return self.fail_call(ticket, *failure, Backoff::verdict);
            }
            Some(Outcome::Unavailable(failure)) => {
                if self.outages.is_straggler(ticket, self.calls) {
                    return self.fail_call(ticket, *failure, Backoff::unavailable_verdict);
                }
                let detail = format!("the handler reports an outage: {}", failure.reason);
                (BlockerKind::Unavailable.because(detail), failure.retry_after)
            }
            Some(Outcome::HostFault(fault)) => (BlockerKind::Host.because(fault.0), None),
            None => {
                self.outages.inconclusive(ticket);
                self.ready.insert(ticket);
                return;
            }
        };
        self.outages.hold(ticket, blocker, asked, self.now, &mut self.backoff);
    }

    /// The last write is the letter itself, and each waits for the one before.
    pub fn store_dead_letter(&mut self, ticket: Ticket, writes: Vec<Write>, failure: Arc<Failure>) {
        self.store(ticket, writes, Some(failure));
    }

    /// `sequence` is where the stream put the write.
    pub fn confirmed(&mut self, id: WriteId, sequence: u64) {
        let Some((ticket, write)) = self.outbox.confirm(id, self.now) else { return };
        if let Some(Entry { stage: Stage::Storing(storing), .. }) = self.entries.get_mut(&ticket) {
            storing.unconfirmed -= 1;
            if storing.failure.is_none() {
                self.actions.push_back(Action::Report(Event::Published(write)));
            }
            self.continue_storing(ticket, sequence);
        }
    }

    pub fn refused(&mut self, id: WriteId, refusal: Refusal) {
        let Some((ticket, _)) = self.outbox.get(id) else { return };
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let blocker = match (refusal, &entry.stage) {
            (Refusal::ForNow(blocker), _) => blocker,
            (Refusal::Never(reason), Stage::Storing(Storing { failure: None, bytes, .. })) => {
                self.usage.write_bytes -= bytes;
                entry.stage = Stage::Waiting;
                self.outbox.cancel(ticket);
                return self.fail(
                    ticket,
                    Failure::new(Cause::Output, "refused", reason),
                    Backoff::verdict,
                );
            }
            // A dead letter has nowhere else to go, so it waits for an operator.
            (Refusal::Never(reason), _) => BlockerKind::Full.because(reason),
        };
        self.outbox.refuse(id, blocker, self.now, &mut self.backoff);
    }

    /// For a failure that concerns writes without naming them: a lost connection, a denied subject.
    pub fn refuse_in_flight(&mut self, matches: impl Fn(&Write) -> bool, blocker: &Blocker) {
        for id in self.outbox.in_flight(matches) {
            self.outbox.refuse(id, blocker.clone(), self.now, &mut self.backoff);
        }
    }

    pub fn retry_writes_now(&mut self) {
        self.outbox.hurry(self.now);
    }

    /// The consumer is gone. In a stream that is made again, an old ack would settle a new message
    /// with the same sequence. What is held is still handled, since this may be its last copy.
    pub fn void_receipts(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.receipt = None);
    }

    /// Stops asking for messages.
    pub fn drain(&mut self) {
        self.draining = true;
    }

    /// Hands everything back, so that another host need not wait for the leases to lapse.
    pub fn abandon(&mut self) {
        while let Some((&ticket, _)) = self.entries.first_key_value() {
            self.settle(ticket, Settlement::Nak(Duration::ZERO));
        }
        self.ready.clear();
        self.outages.release();
        self.outbox = Outbox::new(self.now);
    }

    /// Does whatever the events and the time now allow. Call it before taking actions.
    pub fn advance(&mut self) {
        let resends = self.outbox.due(self.now).into_iter();
        self.actions.extend(resends.map(|(id, write)| Action::Write(id, write)));
        if self.now >= self.sweep_at() {
            self.sweep();
        }
        if self.outages.blocker().is_none() {
            while let Some(ticket) = self.ready.pop_first() {
                self.call(ticket);
            }
        } else if self.draining {
            for ticket in self.outages.release().into_iter().chain(std::mem::take(&mut self.ready))
            {
                self.usage.unfinished -= 1;
                self.settle(ticket, Settlement::Nak(Duration::ZERO));
            }
        } else if let Some(ticket) = self.outages.next_probe(&mut self.ready, self.now) {
            self.call(ticket);
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Self::advance`] has work even if nothing happens.
    pub fn wake_at(&self) -> Option<Instant> {
        let sweep = (!self.entries.is_empty()).then(|| self.sweep_at());
        [sweep, self.outbox.retry_at(), self.outages.probe_at()].into_iter().flatten().min()
    }

    /// The next pull, given what open pulls may still bring.
    pub fn demand(&self, asked: Amount) -> Option<Amount> {
        if self.draining || self.outbox.blocker().is_some() {
            None
        } else if self.outages.blocker().is_none() {
            self.window.demand(self.usage, asked)
        } else if self.ready.is_empty() && asked.messages == 0 {
            // The next probe needs a message that has not been tried.
            self.window.pull(1, self.usage, asked)
        } else {
            None
        }
    }

    pub fn room_for_outputs(&self) -> usize {
        self.window.room_for_outputs(self.usage)
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.outbox.blocker().or(self.outages.blocker())
    }

    pub fn held(&self) -> Amount {
        Amount { bytes: self.usage.inputs.bytes + self.usage.write_bytes, ..self.usage.inputs }
    }

    pub fn write(&self, id: WriteId) -> Option<&Write> {
        self.outbox.get(id).map(|(_, write)| write)
    }

    fn wait(&mut self, ticket: Ticket) {
        self.usage.unfinished += 1;
        self.ready.insert(ticket);
    }

    fn call(&mut self, ticket: Ticket) {
        if let Some(entry) = self.entries.get_mut(&ticket) {
            self.calls += 1;
            entry.stage = Stage::Running(self.calls);
            self.actions.push_back(Action::Call(Call { ticket, message: entry.message.clone() }));
        }
    }

    fn finish_call(&mut self) {
        self.usage.unfinished -= 1;
        self.window.call_finished();
    }

    fn fail_call(&mut self, ticket: Ticket, failure: Failure, judge: Judge) {
        self.outages.inconclusive(ticket);
        self.finish_call();
        self.fail(ticket, failure, judge);
    }

    fn fail(&mut self, ticket: Ticket, failure: Failure, judge: Judge) {
        let Some(entry) = self.entries.get(&ticket) else { return };
        let (message, failure) = (entry.message.clone(), Arc::new(failure));
        let action = match judge(&mut self.backoff, &failure, message.attempt) {
            Verdict::DeadLetter => Action::DeadLetter(ticket, message, failure),
            Verdict::Retry(delay) => {
                self.settle(ticket, Settlement::Nak(delay));
                Action::Report(Event::Retrying { message, failure, delay })
            }
        };
        self.actions.push_back(action);
    }

    fn store(&mut self, ticket: Ticket, writes: Vec<Write>, failure: Option<Arc<Failure>>) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let bytes = writes.iter().map(Write::weight).sum();
        self.usage.write_bytes += bytes;
        entry.stage =
            Stage::Storing(Storing { unsent: writes.into(), unconfirmed: 0, bytes, failure });
        self.continue_storing(ticket, 0);
    }

    /// Sends the next writes once the earlier ones are confirmed, and settles when none are left.
    /// Outputs on one route go together.
    fn continue_storing(&mut self, ticket: Ticket, last_sequence: u64) {
        let Some(Entry { stage: Stage::Storing(storing), message, .. }) =
            self.entries.get_mut(&ticket)
        else {
            return;
        };
        if storing.unconfirmed > 0 {
            return;
        }
        let route = storing.unsent.front().map(|write| write.route);
        while (storing.failure.is_none() || storing.unconfirmed == 0)
            && let Some(write) = storing.unsent.pop_front_if(|write| Some(write.route) == route)
        {
            let write = Arc::new(write);
            storing.unconfirmed += 1;
            self.actions
                .push_back(Action::Write(self.outbox.add(ticket, write.clone(), self.now), write));
        }
        if storing.unconfirmed == 0 {
            let message = message.clone();
            let (settlement, event) = match storing.failure.take() {
                None => (Settlement::Ack, Event::Handled(message)),
                Some(failure) => (
                    Settlement::Term,
                    Event::DeadLettered { message, failure, sequence: last_sequence },
                ),
            };
            self.settle(ticket, settlement);
            self.actions.push_back(Action::Report(event));
        }
    }

    /// The one way out of the ledger. With the entry goes its lease, so no renewal follows a nak.
    fn settle(&mut self, ticket: Ticket, settlement: Settlement) {
        let Some(entry) = self.entries.remove(&ticket) else { return };
        self.usage.inputs.messages -= 1;
        self.usage.inputs.bytes -= entry.message.weight();
        if let Stage::Storing(storing) = entry.stage {
            self.usage.write_bytes -= storing.bytes;
        }
        self.actions
            .extend(entry.receipt.map(|receipt| Action::Signal(receipt.settle(settlement))));
    }

    fn sweep_at(&self) -> Instant {
        self.swept_at + (self.ack_wait / 8).clamp(Duration::from_millis(5), Duration::from_secs(1))
    }

    /// Renews each lease after about a third of it, which leaves time for a second try.
    fn sweep(&mut self) {
        self.swept_at = self.now;
        for entry in self.entries.values_mut() {
            if self.now >= entry.renewed_at + self.ack_wait / 3 {
                entry.renewed_at = self.now;
                self.actions
                    .extend(entry.receipt.as_ref().map(|receipt| Action::Signal(receipt.renew())));
            }
        }
        self.outbox.expire(self.now, &mut self.backoff);
    }
}

type Judge = fn(&mut Backoff, &Failure, u32) -> Verdict;

//! Hands out calls, in batches and at a pace where that is asked for, and judges what comes back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Ledger, Stage};
use crate::model::{BlockerKind, Failure, Message, Outcome, Settlement, Source, Ticket};
use crate::policy::outage::{Blame, CallNumber, Suspect};
use crate::policy::{Action, Backoff, Call, Event, Verdict};

/// A batch goes once it has this many bytes, so that it fits in a sandbox.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Timers are coarse, so a fast rate may make up for this much lateness.
const RATE_SLACK: Duration = Duration::from_millis(5);

type Judge = fn(&mut Backoff, &Failure, u32) -> Verdict;

impl Ledger {
    /// A call came back. Messages beyond the outcomes were never started.
    pub fn returned(&mut self, call: Call, outcomes: Vec<Outcome>) {
        self.out = (self.out.0 - 1, self.out.1 - call.tickets.len());
        let mut outcomes = outcomes.into_iter();
        for (ticket, message) in call.tickets.into_iter().zip(&call.messages) {
            let outcome = outcomes.next();
            if self.entries.get(&ticket).is_some_and(
                |entry| matches!(entry.stage, Stage::Running(number) if number == call.number),
            ) {
                self.judge(ticket, message, call.number, outcome);
            }
        }
    }

    fn judge(
        &mut self,
        ticket: Ticket,
        message: &Message,
        call: CallNumber,
        outcome: Option<Outcome>,
    ) {
        let (blocker, asked) = match outcome {
            Some(Outcome::Outputs(writes)) => {
                for Suspect { ticket, not_before } in
                    self.outages.succeeded(ticket, call, &self.ready)
                {
                    match not_before.filter(|at| *at > self.now) {
                        Some(at) => self.delay(ticket, at),
                        None => self.make_ready(ticket),
                    }
                }
                self.window.message_finished();
                return self.store(ticket, writes, None);
            }
            Some(Outcome::Failed(failure)) => {
                return self.fail_call(ticket, *failure, Backoff::verdict);
            }
            Some(Outcome::Unavailable(failure)) => {
                // Whoever sent a request cannot wait out an outage.
                let blame = if message.reply_to.is_some() {
                    Blame::Message
                } else {
                    self.outages.blame(ticket, self.calls)
                };
                match blame {
                    Blame::Message => {
                        return self.fail_call(ticket, *failure, Backoff::unavailable_verdict);
                    }
                    Blame::Unproven => {
                        return self.fail_call(ticket, *failure, Backoff::patient_verdict);
                    }
                    Blame::Outage => {}
                }
                let detail = format!("the handler reports an outage: {}", failure.reason);
                (BlockerKind::Unavailable.because(detail), failure.retry_after)
            }
            Some(Outcome::HostFault(fault)) => (BlockerKind::Host.because(fault.0), None),
            None => {
                self.outages.inconclusive(ticket);
                return self.make_ready(ticket);
            }
        };
        self.set_stage(ticket, Stage::Ready { since: self.now });
        self.outages.hold(ticket, blocker, asked, self.now, &mut self.backoff);
    }

    fn fail_call(&mut self, ticket: Ticket, failure: Failure, judge: Judge) {
        self.outages.inconclusive(ticket);
        self.window.message_finished();
        self.fail(ticket, failure, judge);
    }

    pub(super) fn fail(&mut self, ticket: Ticket, failure: Failure, judge: Judge) {
        let Some(entry) = self.set_stage(ticket, Stage::Parked) else { return };
        let (message, failure) = (entry.message.clone(), Arc::new(failure));
        let Verdict::Retry(delay) = judge(&mut self.backoff, &failure, message.attempt) else {
            self.store_later(ticket);
            return self.actions.push_back(Action::DeadLetter(ticket, message, failure));
        };
        if self.completeness.is_some() {
            // After a nak the host would no longer hold every pending message.
            self.replace_message(
                ticket,
                Message { attempt: message.attempt + 1, ..Message::clone(&message) },
                None,
            );
            self.lighten(ticket);
            self.delay(ticket, self.now + delay);
        } else {
            self.settle(ticket, Some(Settlement::Nak(delay)));
        }
        self.actions.push_back(Action::Report(Event::Retrying { message, failure, delay }));
    }

    fn delay(&mut self, ticket: Ticket, until: Instant) {
        self.set_stage(ticket, Stage::Parked);
        self.delayed.insert((until, ticket));
    }

    /// How many messages can be in calls, or about to be.
    pub fn at_work(&self) -> usize {
        let size = self.settings.batch_size();
        let most = self.settings.concurrency * size;
        if self.settings.rate_per_host.is_some() { most.min(self.out.1 + size) } else { most }
    }

    /// When the next call is due, unless it waits for something other than the time.
    pub(super) fn call_at(&self) -> Option<Instant> {
        let due = match self.outages.blocker() {
            Some(_) if self.draining && self.settings.has_retries() => return None,
            Some(_) => self.outages.probe_at(!self.ready.is_empty(), self.now)?,
            None => self.batch_at()?,
        };
        Some(due.max(self.next_call_at))
    }

    fn batch_at(&self) -> Option<Instant> {
        let (first, settings) = (self.ready.first()?, &self.settings);
        // Calls that queue for a worker would later start in a burst, or go out half full.
        let is_paced = settings.batch.is_some() || settings.rate_per_host.is_some();
        let is_handed_back =
            self.draining && settings.rate_per_host.is_some() && settings.has_retries();
        if is_paced && self.out.0 >= settings.concurrency || is_handed_back {
            return None;
        }
        match (settings.batch, &self.entries.get(first)?.stage) {
            (Some(batch), Stage::Ready { since })
                if self.ready.len() < batch.size && !self.draining && !self.has_batch_bytes() =>
            {
                Some(*since + batch.wait.0)
            }
            _ => Some(self.now),
        }
    }

    fn has_batch_bytes(&self) -> bool {
        let ready = self.ready.iter().filter_map(|ticket| self.entries.get(ticket));
        self.usage.inputs.bytes >= MAX_BATCH_BYTES
            && ready.map(|entry| entry.bytes).sum::<usize>() >= MAX_BATCH_BYTES
    }

    pub(super) fn make_calls(&mut self) {
        if self.outages.blocker().is_some() {
            if self.call_at().is_some_and(|at| at <= self.now)
                && let Some(ticket) = self.outages.next_probe(&mut self.ready)
            {
                self.call(vec![ticket]);
            }
            return;
        }
        while self.call_at().is_some_and(|at| at <= self.now) {
            let (mut tickets, mut bytes) = (Vec::new(), 0);
            while tickets.len() < self.settings.batch_size()
                && bytes < MAX_BATCH_BYTES
                && let Some(ticket) = self.take_ready()
            {
                bytes += self.entries.get(&ticket).map_or(0, |entry| entry.bytes);
                tickets.push(ticket);
            }
            self.call(tickets);
        }
    }

    /// Replays sort last, so every other call begins with them, or a backlog would starve them.
    fn take_ready(&mut self) -> Option<Ticket> {
        if self.calls % 2 == 1 && self.ready.last()?.source != Source::Stream {
            let first = Ticket { source: Source::Replay, sequence: 0, stored_at_ns: 0 };
            let ticket = *self.ready.range(first..).next()?;
            return self.ready.take(&ticket);
        }
        self.ready.pop_first()
    }

    fn call(&mut self, tickets: Vec<Ticket>) {
        self.calls += 1;
        let number = self.calls;
        let ready_at = match tickets.first().and_then(|first| self.entries.get(first)) {
            Some(super::Entry { stage: Stage::Ready { since }, .. }) => *since,
            _ => self.now,
        };
        let running = |ticket: &Ticket| {
            Some(self.set_stage(*ticket, Stage::Running(number))?.message.clone())
        };
        let messages = tickets.iter().filter_map(running).collect();
        self.out = (self.out.0 + 1, self.out.1 + tickets.len());
        if let Some(rate) = self.settings.rate_per_host {
            let from = if self.now > self.next_call_at + RATE_SLACK {
                self.now
            } else {
                self.next_call_at
            };
            self.next_call_at = from + rate.interval * tickets.len() as u32;
        }
        self.actions.push_back(Action::Call(Call { number, tickets, messages, ready_at }));
    }
}

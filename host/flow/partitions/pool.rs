//! The calls of all the partitions on a host.
//!
//! A partition's flow hands out a call for each message as soon as that is ready. They wait here,
//! where one dispatcher makes batches of them, keeps the rates, and probes an outage.

use std::collections::BTreeMap;
use std::time::Instant;

use slotmap::SecondaryMap;

use crate::flow::canary::Trial;
use crate::flow::dispatch::{Dispatcher, Policy};
use crate::flow::held::{Held, Kind, Slot, State, Wait};
use crate::flow::io::{CallNumber, Port};
use crate::flow::{Backoff, Budget, Call, Flow, Input, Now, Settings, Version};
use crate::model::{MessageKey, Outcome, Outcomes, Source};

/// The flows tell messages apart, so the pool need not.
const ANY: MessageKey = MessageKey { source: Source::Core, sequence: 0, stored_at_ns: 0 };

pub struct Pool {
    pub dispatcher: Dispatcher,
    pub held: Held,
    backoff: Backoff,
    concurrency: usize,
    tickets: SecondaryMap<Slot, Ticket>,
    /// How many of those each lane has.
    counts: Vec<usize>,
    /// How many running calls no flow waits for.
    aborted: usize,
    /// For each message that a flow suspects of an outage, what stands for it here.
    suspects: BTreeMap<(usize, Slot), Slot>,
    /// The lanes that have met an outage, and the last call that was handed out by then.
    troubled: BTreeMap<usize, CallNumber>,
}

struct Ticket {
    lane: usize,
    call: Call,
    is_aborted: bool,
}

impl Pool {
    pub fn new(settings: &Settings, budget: Budget, lanes: usize, seed: u64, now: Instant) -> Self {
        Self {
            dispatcher: Dispatcher::new(&settings.pipeline, now),
            held: Held::new(budget),
            backoff: Backoff::new(settings.pipeline.retry.clone(), seed),
            concurrency: settings.pipeline.concurrency,
            tickets: SecondaryMap::new(),
            counts: vec![0; lanes],
            aborted: 0,
            suspects: BTreeMap::new(),
            troubled: BTreeMap::new(),
        }
    }

    pub fn reload(&mut self, settings: &Settings, now: Instant) {
        self.dispatcher.configure(&settings.pipeline, now);
        self.dispatcher.trials.start_over();
        self.backoff.retry = settings.pipeline.retry.clone();
        self.concurrency = settings.pipeline.concurrency;
    }

    /// In an outage the flows must look further along their partitions.
    pub fn call_capacity(&self) -> usize {
        self.dispatcher.call_capacity(&self.held).max(self.dispatcher.outages.lookahead())
    }

    pub fn has_calls_of(&self, lane: usize) -> bool {
        self.counts[lane] > 0
    }

    pub fn add(&mut self, lane: usize, call: Call, flow: &Flow) {
        let (Some(own), Some(message)) = (call.slots.first(), call.messages.first()) else {
            return;
        };
        let slot = self.held.insert(ANY, message.clone(), None, call.ready_at);
        if let Some((entry, own)) = self.held.get_mut(slot).zip(flow.held.get(*own)) {
            entry.waits = own.waits;
            entry.trial =
                if call.version == Version::Canary { Trial::Canary } else { Trial::Unseen };
        }
        self.dispatcher.enqueue(slot, &mut self.held, call.ready_at);
        self.tickets.insert(slot, Ticket { lane, call, is_aborted: false });
        self.counts[lane] += 1;
    }

    fn take_ticket(&mut self, slot: Slot) -> Option<Ticket> {
        let ticket = self.tickets.remove(slot)?;
        self.counts[ticket.lane] -= 1;
        self.aborted -= usize::from(ticket.is_aborted);
        Some(ticket)
    }

    /// Takes out a lane's calls that no worker has yet.
    pub fn recall(&mut self, lane: usize) -> Vec<Call> {
        let waiting = self.tickets.iter().filter(|(slot, ticket)| {
            ticket.lane == lane && matches!(self.held.state(*slot), Some(State::Ready(_)))
        });
        let slots: Vec<Slot> = waiting.map(|(slot, _)| slot).collect();
        let take = |slot| {
            self.held.remove(slot);
            Some(self.take_ticket(slot)?.call)
        };
        slots.into_iter().filter_map(take).collect()
    }

    /// Workers can only abort all their calls. So a lane's run on for as long as others' do, and
    /// the host keeps the partition until they have ended.
    pub fn abort(&mut self, lane: usize) {
        self.recall(lane);
        for ticket in self.tickets.values_mut().filter(|ticket| ticket.lane == lane) {
            self.aborted += usize::from(!std::mem::replace(&mut ticket.is_aborted, true));
        }
    }

    /// Aborts the running calls if no flow waits for any, and returns their lanes.
    pub fn end_aborted(&mut self, port: &mut Port) -> Vec<usize> {
        if self.aborted == 0 || self.aborted < self.held.count(&[Kind::Dispatched]) {
            return Vec::new();
        }
        self.dispatcher.abort_calls(port);
        let slots = self.held.select(|entry| matches!(entry.state(), State::Dispatched(_)));
        let take = |slot| {
            self.held.remove(slot);
            Some(self.take_ticket(slot)?.lane)
        };
        slots.into_iter().filter_map(take).collect()
    }

    pub fn call_at(&self, now: Instant) -> Option<Instant> {
        self.dispatcher.call_at(&self.held, Policy::All, now)
    }

    /// Few calls queue for the workers, since one partition's cannot be recalled from there.
    pub fn dispatch(&mut self, port: &mut Port) {
        self.dispatcher.window.advance(port.now);
        self.dispatcher.most_out = self.concurrency + self.dispatcher.window.recent() / 2;
        self.dispatcher.make_calls(&mut self.held, Policy::All, port);
    }

    /// Gives each message's outcome to its flow, and returns whether any has succeeded. `visit`
    /// runs a function on a lane's flow.
    pub fn on_return(
        &mut self,
        call: Call,
        outcomes: Outcomes,
        now: Now,
        mut visit: impl FnMut(usize, &mut dyn FnMut(&mut Flow)),
    ) -> bool {
        self.dispatcher.returned(&call, &outcomes);
        let (mut outcomes, mut has_succeeded) = (outcomes.into_iter(), false);
        drop(call.messages);
        for slot in call.slots {
            let outcome = outcomes.next();
            let Some(Ticket { lane, call: own, .. }) = self.take_ticket(slot) else { continue };
            let own = Call { version: call.version, ..own };
            let outage = own.slots.first().copied();
            let outage = outage.filter(|_| outcome.as_ref().is_some_and(Outcome::is_outage));
            has_succeeded |= matches!(outcome, Some(Outcome::Outputs(..)));
            if outage.is_none() {
                self.held.remove(slot);
                if outcome.is_some() {
                    self.dispatcher.window.message_finished();
                }
            }
            let mut input = Some(Input::Returned(own, outcome.into_iter().collect()));
            visit(lane, &mut |flow| {
                input.take().into_iter().for_each(|input| flow.handle(input, now));
                if let Some(own) = outage {
                    self.on_outage(slot, (lane, own), call.number, flow, now.instant);
                }
            });
        }
        if has_succeeded && call.version == Version::Live {
            self.dispatcher.succeeded(call.number, &self.held);
            std::mem::take(&mut self.suspects)
                .into_values()
                .for_each(|it| _ = self.held.remove(it));
            for (lane, _) in self.troubled.extract_if(.., |_, before| call.number > *before) {
                visit(lane, &mut Flow::on_success_elsewhere);
            }
        }
        self.dispatcher.outages.end_call(call.number);
        has_succeeded
    }

    /// The flow has judged whether the message is a suspect, or is itself to blame.
    fn on_outage(
        &mut self,
        slot: Slot,
        own: (usize, Slot),
        call: CallNumber,
        flow: &Flow,
        now: Instant,
    ) {
        self.troubled.insert(own.0, self.dispatcher.calls());
        let is_suspect = matches!(
            flow.held.state(own.1),
            Some(State::Delayed(_, Wait::Outage | Wait::RetryAfter))
        );
        let Some(cause) = flow.dispatcher.outages.cause().filter(|_| is_suspect) else {
            self.held.remove(slot);
            return;
        };
        self.held.set_state(slot, State::Delayed(now, Wait::Outage));
        let first = *self.suspects.entry(own).or_insert(slot);
        if first != slot {
            self.held.remove(slot);
        }
        self.dispatcher.outages.suspect(first, call, cause.clone(), now, &mut self.backoff);
    }

    /// The lane has no suspect left.
    pub fn clear(&mut self, lane: usize) {
        if !self.suspects.is_empty() {
            for (_, slot) in self.suspects.extract_if(.., |(of, _), _| *of == lane) {
                self.held.remove(slot);
            }
        }
    }
}

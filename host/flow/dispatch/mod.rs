//! Hands out calls: in batches and at a pace where that is asked for, and as probes in an outage.

mod outage;
mod pace;
mod permits;
mod shared_rate;
mod timeline;
mod trials;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

pub use pace::Pace;

use super::held::{Held, Kind, Slot, State};
use super::io::{CallNumber, Port};
use super::verdict::Blame;
use super::window::Window;
use super::{Call, Found, Output, Version};
use crate::config::{Batch, Pipeline};
use crate::model::{Blocker, MessageKey, Outcome};
use outage::{Outages, SEVERAL};
use shared_rate::{Demand, SharedRate};
use trials::Trials;

/// A batch goes once it has this many bytes, so that it fits in a sandbox.
const MAX_BATCH_BYTES: usize = 8 << 20;

/// Which calls may be handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    All,
    /// All, with no wait for a batch to fill.
    Flush,
    None,
}

pub struct Dispatcher {
    pub outages: Outages,
    pub window: Window,
    pub trials: Trials,
    /// How many calls may run or queue for the workers, where nothing else limits that.
    pub most_out: usize,
    /// A partition's share of its host's capacity for calls.
    pub share: Option<usize>,
    pace: Option<Pace>,
    shared: Option<Box<SharedRate>>,
    batch: Option<Batch>,
    concurrency: usize,
    /// Ready messages, oldest first. Those that have left are skipped when they come up.
    untried: VecDeque<Slot>,
    /// Those of them that have met an outage.
    tried: VecDeque<Slot>,
    calls: CallNumber,
    /// Calls up to this one were aborted.
    aborted: CallNumber,
    calls_out: usize,
}

impl Dispatcher {
    pub fn new(settings: &Pipeline, now: Instant) -> Self {
        let mut dispatcher = Self {
            outages: Outages::default(),
            window: Window::new(now),
            trials: Trials::default(),
            most_out: usize::MAX,
            share: None,
            pace: None,
            shared: None,
            batch: None,
            concurrency: 1,
            untried: VecDeque::new(),
            tried: VecDeque::new(),
            calls: 0,
            aborted: 0,
            calls_out: 0,
        };
        dispatcher.configure(settings, now);
        dispatcher
    }

    pub fn configure(&mut self, settings: &Pipeline, now: Instant) {
        let pace = self.pace.unwrap_or(Pace::new(Duration::ZERO, now));
        self.pace = settings.rate_per_host.map(|rate| pace.with_interval(rate.interval, now));
        let interval = settings.rate.map(|rate| rate.interval);
        if interval != self.shared.as_ref().map(|shared| shared.interval) {
            self.shared = interval.map(|interval| Box::new(SharedRate::new(interval, now)));
        }
        self.batch = settings.batch;
        self.concurrency = settings.concurrency;
        self.outages.hurry(now);
    }

    fn batch_size(&self) -> usize {
        self.batch.map_or(1, |batch| batch.size)
    }

    /// How many messages can be in calls, or about to be.
    pub fn call_capacity(&self, held: &Held) -> usize {
        let most = self.concurrency * self.batch_size();
        match self.is_paced() {
            true => {
                let slice = self.shared.as_ref().map_or(0, |shared| shared.lookahead());
                most.min(held.count(&[Kind::Dispatched]) + self.batch_size()) + slice
            }
            false => self.share.unwrap_or(most),
        }
    }

    fn is_paced(&self) -> bool {
        self.pace.is_some() || self.shared.is_some()
    }

    pub fn blocker(&self, now: Instant) -> Option<&Blocker> {
        self.shared.as_ref().and_then(|it| it.trouble.as_ref()).or(self.outages.blocker(now))
    }

    pub fn on_rate_answer(&mut self, serial: u64, found: Result<Found, Blocker>, now: Instant) {
        if let Some(shared) = &mut self.shared {
            shared.on_answer(serial, found, now);
        }
    }

    /// Whether a ready message may have to wait for something other than a free worker.
    pub fn holds_back(&self) -> bool {
        self.is_paced() || self.outages.is_paused()
    }

    pub fn untried(&self) -> usize {
        self.untried.len()
    }

    pub fn enqueue(&mut self, slot: Slot, held: &mut Held, now: Instant) {
        let Some(entry) = held.set_state(slot, State::Ready(now)) else { return };
        if entry.is_for_the_canary() && self.trials.have_room(self.concurrency * self.batch_size())
        {
            return self.trials.ready.push_back(slot);
        }
        if entry.waits == 0 { &mut self.untried } else { &mut self.tried }.push_back(slot);
    }

    /// The number of the latest call.
    pub fn calls(&self) -> CallNumber {
        self.calls
    }

    /// For a call that was made elsewhere.
    pub fn number_a_call(&mut self) -> CallNumber {
        self.calls += 1;
        self.calls
    }

    pub fn returned(&mut self, call: &Call, outcomes: &[Outcome]) {
        if call.number > self.aborted {
            self.calls_out -= 1;
            if call.version == Version::Canary {
                self.trials.returned(call.slots.len(), outcomes);
            }
        }
        if let Some(shared) = &mut self.shared {
            call.slots.iter().for_each(|_| shared.throughput.message_finished());
        }
    }

    pub fn abort_calls(&mut self, port: &mut Port) {
        self.aborted = self.calls;
        self.calls_out = 0;
        self.trials.out = 0;
        self.outages.end();
        port.push(Output::EndCalls);
    }

    pub fn blame(&mut self, key: MessageKey) -> Option<Blame> {
        self.outages.blame(key, self.calls)
    }

    pub fn succeeded(&mut self, call: CallNumber, held: &Held) -> Vec<Slot> {
        let untried = self.untried.iter().filter_map(|slot| Some(held.get(*slot)?.key));
        self.outages.succeeded(call, untried)
    }

    /// When the next call is due, unless it waits for something other than the time.
    pub fn call_at(&self, held: &Held, policy: Policy, now: Instant) -> Option<Instant> {
        let due = self.due_at(held, policy, now)?;
        self.shared.as_ref().map_or(Some(due), |shared| Some(due.max(shared.wake_at()?)))
    }

    /// The same, if it needed no permit.
    fn due_at(&self, held: &Held, policy: Policy, now: Instant) -> Option<Instant> {
        let since = self.oldest(held).filter(|_| policy != Policy::None)?.0;
        let due = match self.batch {
            _ if self.outages.is_paused() => self.outages.probe_at()?,
            _ if self.calls_out >= self.max_calls_out() => return None,
            Some(batch) if policy == Policy::All => {
                let ready = held.amount(&[Kind::Ready]);
                let is_full = ready.messages >= batch.size || ready.bytes >= MAX_BATCH_BYTES;
                if is_full { now } else { since + batch.wait.0 }
            }
            _ => now,
        };
        Some(self.pace.map_or(due, |pace| due.max(pace.next_at())))
    }

    /// Since when the next message of either version has been ready, and its version.
    fn oldest(&self, held: &Held) -> Option<(Instant, Version)> {
        let since = |slot: &Slot| match held.state(*slot) {
            Some(State::Ready(since)) => Some(since),
            _ => None,
        };
        let live = self.tried.iter().chain(&self.untried).find_map(since);
        match self.trials.ready.iter().find_map(since) {
            Some(canary) if live.is_none_or(|live| canary <= live) => {
                Some((canary, Version::Canary))
            }
            _ => Some((live?, Version::Live)),
        }
    }

    /// Calls queue for the workers in bulk, for speed. Paced ones would then start in a burst, and
    /// batches would go out half full. While an outage is suspected, a queue would stampede.
    fn max_calls_out(&self) -> usize {
        match self.outages.suspects() {
            0 if self.batch.is_none() && !self.is_paced() => self.most_out,
            0 if self.batch.is_none() && self.pace.is_none() => {
                self.concurrency + self.shared.as_ref().map_or(0, |shared| shared.queue_length())
            }
            suspects => {
                self.concurrency.min(self.concurrency.max(SEVERAL).saturating_sub(suspects))
            }
        }
    }

    pub fn make_calls(&mut self, held: &mut Held, policy: Policy, port: &mut Port) {
        if held.count(&[Kind::Ready]) == 0 {
            self.untried.clear();
            self.tried.clear();
            self.trials.ready.clear();
            if held.unfinished() + held.count(&[Kind::Delayed]) == 0 {
                self.outages.end();
            }
        }
        if let Some(shared) = &mut self.shared {
            shared.permits.lapse(port.now);
            shared.throughput.advance(port.now);
        }
        while self.call_at(held, policy, port.now).is_some_and(|at| at <= port.now)
            && let permits @ 1.. =
                self.shared.as_ref().map_or(usize::MAX, |it| it.permits.for_one_call())
        {
            self.calls += 1;
            let is_probe = self.outages.is_paused();
            let size = if is_probe { 1 } else { self.batch_size().min(permits) };
            if is_probe {
                // Only the live version can show that its outage is over.
                self.untried.extend(self.trials.ready.drain(..));
            }
            let version = match self.trials.ready.is_empty() {
                true => Version::Live,
                false => self.oldest(held).map_or(Version::Live, |(_, version)| version),
            };
            let mut call = Call {
                version,
                number: self.calls,
                slots: SmallVec::new(),
                messages: SmallVec::new(),
                ready_at: port.now,
            };
            let mut bytes = 0;
            while call.slots.len() < size
                && bytes < MAX_BATCH_BYTES
                && let Some(slot) = self.take(version, is_probe)
            {
                if let Some(State::Ready(since)) = held.state(slot)
                    && let Some(entry) = held.set_state(slot, State::Dispatched(call.number))
                {
                    bytes += entry.bytes();
                    call.ready_at = call.ready_at.min(since);
                    call.slots.push(slot);
                    call.messages.push(entry.message.clone());
                }
            }
            if let Some(pace) = &mut self.pace {
                pace.spend(call.slots.len() as u32, port.now);
            }
            if let Some(shared) = &mut self.shared {
                shared.permits.spend(call.slots.len() as u32, port.now);
            }
            self.calls_out += 1;
            if version == Version::Canary {
                self.trials.out += call.slots.len();
            }
            self.outages.begin_probe(call.number);
            port.push(Output::Call(call));
        }
        if self.shared.is_some() {
            self.provide_permits(held, policy, port);
        }
    }

    fn provide_permits(&mut self, held: &Held, policy: Policy, port: &mut Port) {
        let (ready, batch_size) = (held.count(&[Kind::Ready]), self.batch_size());
        let demand = Demand {
            ready: if self.outages.is_paused() { 1 } else { ready },
            batch_size,
            room: self.concurrency.saturating_sub(self.calls_out) * batch_size,
            capacity: self.concurrency * batch_size,
            own_interval: self.pace.map_or(Duration::ZERO, |pace| pace.interval()),
        };
        let is_due = self.due_at(held, policy, port.now).is_some_and(|at| at <= port.now);
        match &mut self.shared {
            Some(shared) if ready == 0 || policy == Policy::None => shared.rest(port.now),
            Some(shared) => shared.provide(&demand, is_due, port),
            None => {}
        }
    }

    fn take(&mut self, version: Version, is_probe: bool) -> Option<Slot> {
        match is_probe {
            _ if version == Version::Canary => self.trials.ready.pop_front(),
            true if self.outages.prefers_untried() => {
                self.untried.pop_back().or_else(|| self.tried.pop_front())
            }
            true => self.tried.pop_front().or_else(|| self.untried.pop_back()),
            // Suspects must not keep others from showing that there is no outage.
            false if self.outages.suspects() > 0 => {
                self.untried.pop_front().or_else(|| self.tried.pop_front())
            }
            false => self.tried.pop_front().or_else(|| self.untried.pop_front()),
        }
    }
}

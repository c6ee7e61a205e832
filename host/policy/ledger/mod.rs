//! The record of every message that a pipeline holds. Events and the time go in; actions come out.
//!
//! A message is admitted, waits for its turn and its dedupe key (`admit`), is called (`call`), and
//! has its writes stored before it is settled (`store`).

mod admit;
mod call;
mod store;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::order::{Completeness, LineKey, Lines};
use super::outage::{CallNumber, Outages};
use super::outbox::Outbox;
use super::window::{Usage, Window};
use super::{Action, Backoff, Budget, Event};
use crate::config::Pipeline;
use crate::model::{
    Amount, Blocker, BlockerKind, Failure, Id, Message, Receipt, Settlement, Source, Ticket, Write,
};

struct Entry {
    message: Arc<Message>,
    /// What it counts for in the budget now.
    bytes: usize,
    /// For a stub or an advisory, the bytes to set aside before fetching the whole message.
    whole_bytes: Option<usize>,
    /// `None` where nothing is acked, or once the consumer that gave it out is gone.
    receipt: Option<Receipt>,
    renewed_at: Instant,
    line: Option<LineKey>,
    /// The dedupe key that it has claimed, or is claiming.
    claim: Option<Id>,
    has_freed_parts: bool,
    stage: Stage,
}

enum Stage {
    /// Behind others with its key, or waiting out a retry delay in memory.
    Parked,
    /// For room to be fetched, for the fetch, or for its dedupe key.
    Preparing,
    Ready {
        since: Instant,
    },
    Running(CallNumber),
    Storing(Box<Storing>),
    /// Its dedupe key is being marked, or the parts of its replay freed.
    Marking(Box<(Settlement, Event)>),
    /// With `ack = "all"`, it waits for every earlier message.
    Done,
}

impl Stage {
    fn is_unfinished(&self) -> bool {
        matches!(self, Self::Preparing | Self::Ready { .. } | Self::Running(_))
    }
}

struct Storing {
    unsent: VecDeque<Write>,
    unconfirmed: usize,
    bytes: usize,
    /// Where the last stored write went.
    sequence: u64,
    /// Present when the writes are a dead letter.
    failure: Option<Arc<Failure>>,
}

pub struct Ledger {
    settings: Pipeline,
    entries: BTreeMap<Ticket, Entry>,
    lines: Lines,
    /// Present where the host must hold every pending message.
    completeness: Option<Completeness>,
    delayed: BTreeSet<(Instant, Ticket)>,
    unfetched: BTreeSet<Ticket>,
    ready: BTreeSet<Ticket>,
    usage: Usage,
    window: Window,
    outbox: Outbox,
    outages: Outages,
    backoff: Backoff,
    calls: CallNumber,
    /// Calls that have not come back, and the messages in them.
    out: (usize, usize),
    next_call_at: Instant,
    /// The number of the delivery that carried the last ack of a prefix.
    last_prefix_ack: u64,
    ack_wait: Duration,
    swept_at: Instant,
    draining: bool,
    takeover: Option<Blocker>,
    now: Instant,
    actions: VecDeque<Action>,
}

impl Ledger {
    pub fn new(settings: &Pipeline, budget: Budget, seed: u64, now: Instant) -> Self {
        let mut ledger = Self {
            entries: BTreeMap::new(),
            lines: Lines::default(),
            completeness: settings.needs_every_pending().then(|| Completeness::in_doubt(now)),
            delayed: BTreeSet::new(),
            unfetched: BTreeSet::new(),
            ready: BTreeSet::new(),
            usage: Usage::default(),
            window: Window::new(budget, now),
            outbox: Outbox::new(now),
            outages: Outages::default(),
            backoff: Backoff::new(settings.retry.clone(), seed),
            calls: 0,
            out: (0, 0),
            next_call_at: now,
            last_prefix_ack: 0,
            ack_wait: settings.ack_wait.0,
            swept_at: now,
            draining: false,
            takeover: None,
            now,
            actions: VecDeque::new(),
            settings: settings.clone(),
        };
        ledger.follow_consumer(settings.ack_wait.0, None);
        ledger
    }

    /// Sets the time at which the following events happen.
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.window.advance(now);
    }

    /// Leases and attempts follow the consumer's live settings, not the file's.
    pub fn follow_consumer(&mut self, ack_wait: Duration, max_deliver: Option<u32>) {
        self.ack_wait = ack_wait;
        self.backoff.delivery_limit =
            if self.settings.has_retries() { max_deliver.unwrap_or(u32::MAX) } else { 1 };
    }

    pub fn set_largest_message(&mut self, bytes: usize) {
        self.window.budget = Budget::new(&self.settings, bytes);
    }

    /// A consumer or its stream is gone. In a stream that is made again, an old ack would settle a
    /// new message with the same sequence. What is held is still handled, since this may be its
    /// last copy.
    pub fn void_receipts(&mut self, source: Source, stored_before_ns: u64) {
        let old = self.entries.iter_mut().filter(|(ticket, _)| {
            ticket.source == source && ticket.stored_at_ns < stored_before_ns
        });
        old.for_each(|(_, entry)| entry.receipt = None);
        self.doubt();
    }

    /// Takes up new retry, batch, rate and concurrency settings, and keeps what it holds.
    pub fn reconfigure(&mut self, settings: &Pipeline) {
        if settings.ack_wait < self.settings.ack_wait {
            // Before the consumer changes, or the older leases would lapse at once.
            self.ack_wait = self.ack_wait.min(settings.ack_wait.0);
            self.sweep();
        }
        self.settings = settings.clone();
        self.backoff.retry = settings.retry.clone();
        self.set_largest_message(self.window.budget.largest_message);
        let interval = settings.rate_per_host.map_or(Duration::ZERO, |rate| rate.interval);
        self.next_call_at = self.next_call_at.min(self.now + interval);
    }

    /// While draining, for a shutdown or a pause, it asks for no messages.
    pub fn set_draining(&mut self, is_draining: bool) {
        self.draining = is_draining;
        self.takeover = None;
    }

    /// Hands everything back, so that another host need not wait for the leases to lapse.
    pub fn abandon(&mut self) {
        while let Some((&ticket, _)) = self.entries.first_key_value() {
            self.settle(ticket, Some(Settlement::Nak(Duration::ZERO)));
        }
        (self.lines, self.delayed, self.unfetched, self.ready) = Default::default();
        self.outages.release();
        self.outbox.clear();
        self.completeness.iter_mut().for_each(|completeness| completeness.start_over(self.now));
    }

    /// Does whatever the events and the time now allow. Call it before taking actions.
    pub fn advance(&mut self) {
        let resends = self.outbox.due(self.now).into_iter();
        self.actions.extend(resends.map(|(id, write)| Action::Write(id, write)));
        if self.now >= self.sweep_at() {
            self.sweep();
        }
        self.admit_waiting();
        self.make_calls();
        self.ack_prefix();
        if self.draining {
            self.hand_back_what_would_wait();
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`Self::advance`] has work even if nothing happens.
    pub fn wake_at(&self) -> Option<Instant> {
        let sweep = (!self.entries.is_empty() || self.is_in_doubt()).then(|| self.sweep_at());
        let delay = self.delayed.first().filter(|_| self.admits_waiting()).map(|(at, _)| *at);
        [sweep, delay, self.outbox.retry_at(), self.call_at()].into_iter().flatten().min()
    }

    /// The next pull, given what open pulls may still bring.
    pub fn demand(&self, asked: Amount) -> Option<Amount> {
        if self.draining || self.outbox.blocker().is_some() {
            None
        } else if self.is_in_doubt() {
            // The missing messages come only to an open pull, however many others come first.
            let usage = Usage { inputs: Amount { messages: 0, ..self.usage.inputs }, ..self.usage };
            self.window.pull(1_000.min(self.window.budget.total.messages / 2), usage, asked)
        } else if self.outages.blocker().is_none() {
            self.window.demand(self.at_work(), self.usage, asked)
        } else {
            let untried =
                self.usage.unfinished.saturating_sub(self.out.1 + self.outages.suspects());
            let wanted = self.outages.lookahead().saturating_sub(untried + asked.messages);
            self.window.pull(wanted, self.usage, asked).filter(|_| wanted > 0)
        }
    }

    /// How many messages to pull from a source beside the stream, which must not starve behind a backlog.
    pub fn demand_aside(&self, source: Source) -> Option<usize> {
        const AT_ONCE: usize = 256;
        let (first, budget) = (Ticket { source, sequence: 0, stored_at_ns: 0 }, self.window.budget);
        let held = self.entries.range(first..).take_while(|(ticket, _)| ticket.source == source);
        let (count, bytes) = held.fold((0, 0), |(count, bytes), entry| {
            (count + usize::from(!matches!(entry.1.stage, Stage::Parked)), bytes + entry.1.bytes)
        });
        let most = self.at_work().min(AT_ONCE);
        let has_room = count <= most / 2
            && bytes < budget.total.bytes / 4
            && self.usage.inputs.messages < 2 * budget.total.messages;
        (has_room && !self.draining && self.outbox.blocker().is_none()).then(|| most - count)
    }

    pub fn room_for_outputs(&self) -> usize {
        self.window.room_for_outputs(self.usage)
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.outbox.blocker().or(self.outages.blocker()).or(self.takeover.as_ref())
    }

    /// Whether any message is in a call or on its way to one, or is being stored.
    pub fn is_at_work(&self) -> bool {
        self.usage.unfinished > 0 || self.usage.write_bytes > 0
    }

    pub fn held(&self) -> Amount {
        Amount { bytes: self.usage.inputs.bytes + self.usage.write_bytes, ..self.usage.inputs }
    }

    /// Moves a message on, and keeps the counts that depend on its stage.
    fn set_stage(&mut self, ticket: Ticket, stage: Stage) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&ticket)?;
        Self::count(&mut self.usage, &entry.stage, &stage);
        entry.stage = stage;
        Some(entry)
    }

    fn count(usage: &mut Usage, from: &Stage, to: &Stage) {
        let write_bytes =
            |stage: &Stage| if let Stage::Storing(storing) = stage { storing.bytes } else { 0 };
        usage.unfinished =
            usage.unfinished + usize::from(to.is_unfinished()) - usize::from(from.is_unfinished());
        usage.write_bytes = usage.write_bytes + write_bytes(to) - write_bytes(from);
    }

    /// The one way out of the ledger. With the entry goes its lease, so no renewal follows a nak.
    /// `None` is for a message that a later one's ack covers.
    fn settle(&mut self, ticket: Ticket, settlement: Option<Settlement>) {
        let Some(entry) = self.entries.remove(&ticket) else { return };
        Self::count(&mut self.usage, &entry.stage, &Stage::Done);
        self.usage.inputs.messages -= 1;
        self.usage.inputs.bytes -= entry.bytes;
        let signal =
            entry.receipt.zip(settlement).map(|(receipt, settlement)| receipt.settle(settlement));
        self.actions.extend(signal.map(Action::Signal));
    }

    /// A drain finishes calls and writes. It does not wait out an outage, a rate, a delay or a line.
    fn hand_back_what_would_wait(&mut self) {
        let has_pause = self.outages.blocker().is_some()
            || self.settings.rate_per_host.is_some()
            || self.completeness.is_some()
            || !self.delayed.is_empty();
        let is_at_work = |entry: &Entry| {
            matches!(entry.stage, Stage::Running(_) | Stage::Storing(_) | Stage::Marking(_))
        };
        // Without retries, a message that is handed back is lost.
        if has_pause
            && self.settings.has_retries()
            && self.out.0 == 0
            && !self.entries.values().any(is_at_work)
        {
            self.abandon();
        }
    }

    fn sweep_at(&self) -> Instant {
        self.swept_at + (self.ack_wait / 8).clamp(Duration::from_millis(5), Duration::from_secs(1))
    }

    /// Renews each lease after about a third of it, which leaves time for a second try.
    fn sweep(&mut self) {
        self.swept_at = self.now;
        for entry in self.entries.values_mut() {
            let Some(receipt) = &entry.receipt else { continue };
            // See `ack_prefix`: such a receipt is useless, so let the broker send a new one.
            let is_spent =
                matches!(entry.stage, Stage::Done) && receipt.number <= self.last_prefix_ack;
            if self.now >= entry.renewed_at + self.ack_wait / 3 && !is_spent {
                entry.renewed_at = self.now;
                self.actions.push_back(Action::Signal(receipt.renew()));
            }
        }
        self.outbox.expire(self.now, &mut self.backoff);
        let doubted_since = self
            .completeness
            .as_ref()
            .and_then(Completeness::doubted_since)
            .filter(|_| !self.draining);
        self.takeover = doubted_since.filter(|since| self.now >= *since + Duration::from_secs(2)).map(|_| {
            BlockerKind::Takeover.because(
                "it must hold every pending message first, and waits up to ack_wait for those that were delivered \
                 elsewhere; if this lasts, another worker is pulling from the consumer",
            )
        });
    }
}

//! A host around the ledger: its workers, its pulls and an unreliable network.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};

use super::broker::{Broker, Kind, OUTPUTS};
use crate::config::{Config, Pipeline};
use crate::model::*;
use crate::policy::{Action, Budget, Call, Errand, Found, Ledger};

pub const UNAVAILABLE_ATTEMPTS: u32 = 5;
const LARGEST_MESSAGE: usize = 4_000;

enum Due {
    Return(Call),
    Answer(WriteId, Result<(), Refusal>),
    Found(Ticket, Found),
}

pub struct World {
    pub random: fastrand::Rng,
    pub ledger: Ledger,
    pub broker: Broker,
    pub longest_call: Duration,
    pub dependency_is_down: bool,
    pub call_times: Vec<Instant>,
    pub fetches: u32,
    seed: u64,
    now: Instant,
    settings: Pipeline,
    budget: Budget,
    /// The share of deliveries, writes, answers and signals that vanish.
    loss: f64,
    asked: Amount,
    queued: VecDeque<Call>,
    running: usize,
    agenda: BTreeMap<(Instant, u64), Due>,
}

impl World {
    /// Quick retries and a small budget, with more settings as the config file would have them.
    pub fn new(seed: u64, settings: &str) -> Self {
        let retry = format!(
            "max_attempts = 3, max_unavailable_attempts = {UNAVAILABLE_ATTEMPTS}, initial_delay = '200ms'"
        );
        let settings = parse(&format!(
            "{settings}\nack_wait = '2s'\nconcurrency = {}\nretry = {{ {retry} }}",
            1 + seed % 8
        ));
        let total = Amount {
            messages: if settings.needs_every_pending() { 1_000 } else { 24 },
            bytes: 60_000,
        };
        Self::with(seed, settings, Budget { total, largest_message: LARGEST_MESSAGE })
    }

    pub fn with_default_settings(seed: u64) -> Self {
        Self::with(seed, parse(""), Budget::new(&parse(""), 1 << 20))
    }

    fn with(seed: u64, settings: Pipeline, budget: Budget) -> Self {
        let now = Instant::now();
        Self {
            random: fastrand::Rng::with_seed(seed),
            ledger: Ledger::new(&settings, budget, seed, now),
            broker: Broker::new(settings.clone(), seed),
            longest_call: Duration::from_millis(100),
            dependency_is_down: false,
            call_times: Vec::new(),
            fetches: 0,
            loss: 0.0,
            asked: Amount::default(),
            queued: VecDeque::new(),
            running: 0,
            agenda: BTreeMap::new(),
            seed,
            now,
            settings,
            budget,
        }
    }

    pub fn publish(&mut self, kind: Kind) {
        self.broker.publish(kind, self.random.u8(..6), self.random.usize(..3_000), self.now);
    }

    pub fn inject_fault(&mut self) {
        match self.random.u8(..7) {
            0 => self.broker.is_full ^= true,
            1 => self.dependency_is_down ^= true,
            2 => self.loss = self.random.f64(),
            3 => self.ledger.void_receipts(Source::Stream, u64::MAX),
            4 => {
                self.ledger.refuse_in_flight(|_| true, &BlockerKind::Broker.because("disconnected"))
            }
            // Calls and writes that were under way still come back.
            5 => self.ledger.abandon(),
            _ => {
                self.ledger =
                    Ledger::new(&self.settings, self.budget, self.random.u64(..), self.now);
                (self.asked, self.running, self.queued, self.agenda) = Default::default();
            }
        }
        self.agenda
            .retain(|_, due| self.ledger.held().messages > 0 || !matches!(due, Due::Found(..)));
    }

    pub fn heal(&mut self) {
        (self.broker.is_full, self.dependency_is_down, self.loss) = (false, false, 0.0);
    }

    pub fn run_until_settled(&mut self) {
        let deadline = self.now + Duration::from_secs(1_000);
        while self.broker.stream.iter().any(|message| !message.is_settled)
            || self.ledger.held().messages > 0
        {
            assert!(
                self.now < deadline,
                "seed {}: stuck, saying {:?}",
                self.seed,
                self.ledger.blocker()
            );
            self.run_for(Duration::from_secs(1));
        }
        assert_eq!(
            (self.ledger.held(), self.ledger.blocker()),
            (Amount::default(), None),
            "seed {}",
            self.seed
        );
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            self.ledger.set_time(self.now);
            while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= self.now)
            {
                match next.remove() {
                    Due::Return(call) => self.finish(call),
                    Due::Answer(id, Ok(())) => self.ledger.confirmed(id, 1),
                    Due::Answer(id, Err(refusal)) => self.ledger.refused(id, refusal),
                    Due::Found(ticket, found) => self.ledger.found(ticket, found),
                }
            }
            self.act();
            while self.deliver() {
                self.act();
            }
            let reached =
                self.broker.stream.iter().filter(|message| message.deliveries > 0).count();
            self.ledger.counted(
                self.now,
                self.broker.deliveries,
                0..=reached as u64,
                self.broker.pending().count() as u64,
            );
            self.act();
            if self.now == end {
                return;
            }
            let times = self
                .broker
                .redelivery_times()
                .chain(self.ledger.wake_at())
                .chain(self.agenda.keys().next().map(|key| key.0));
            self.now = times.filter(|time| *time > self.now).fold(end, Instant::min);
        }
    }

    fn is_lost(&mut self) -> bool {
        self.random.f64() < self.loss
    }

    fn schedule(&mut self, within: Duration, due: Due) {
        let delay = Duration::from_micros(1) + within.mul_f64(self.random.f64());
        self.agenda.insert((self.now + delay, self.random.u64(..)), due);
    }

    fn deliver(&mut self) -> bool {
        let Some(delivery) = (self.asked.messages > 0)
            .then(|| self.broker.deliver(self.now, &mut self.random))
            .flatten()
        else {
            return false;
        };
        self.asked = Amount {
            messages: self.asked.messages - 1,
            bytes: self.asked.bytes - delivery.message.weight(),
        };
        if self.asked.messages == 0 || self.asked.bytes < LARGEST_MESSAGE {
            self.asked = Amount::default();
        }
        if !self.is_lost() {
            self.ledger.delivered(delivery);
        }
        true
    }

    fn act(&mut self) {
        const ROUND_TRIP: Duration = Duration::from_millis(50);
        self.ledger.advance();
        while let Some(action) = self.ledger.next_action() {
            let is_lost = self.is_lost();
            match action {
                Action::Call(call) => self.queued.push_back(call),
                Action::Write(id, write) if !is_lost => {
                    let answer = self.broker.store(&write);
                    if !self.is_lost() {
                        self.schedule(ROUND_TRIP, Due::Answer(id, answer));
                    }
                }
                Action::Signal(signal) => self.broker.signal(&signal, is_lost, self.now),
                Action::DeadLetter(ticket, message, failure) => {
                    self.ledger.store_dead_letter(
                        ticket,
                        ["part", "letter"].map(|what| write(&message, what)).into(),
                        failure,
                    );
                }
                Action::Errand(ticket, errand) => {
                    let found = self.run_errand(ticket.sequence as usize - 1, errand);
                    self.schedule(ROUND_TRIP, Due::Found(ticket, found));
                }
                Action::Write(..) | Action::Report(_) => {}
            }
        }
        while self.running < self.settings.concurrency
            && self.ledger.room_for_outputs() > 0
            && let Some(call) = self.queued.pop_front()
        {
            self.running += 1;
            self.call_times.push(self.now);
            self.schedule(self.longest_call, Due::Return(call));
        }
        if self.asked.messages == 0 {
            self.asked = self.ledger.demand(self.asked).unwrap_or_default();
        }
        let (held, total) = (self.ledger.held(), self.budget.total);
        let fetched = if self.fetches > 0 { total.bytes / 8 + LARGEST_MESSAGE } else { 0 };
        // Calls that are under way cannot be told that the room has gone.
        let overshoot = self.settings.concurrency * self.settings.batch_size() * OUTPUTS * 2_000;
        assert!(
            held.messages <= total.messages && held.bytes <= total.bytes + overshoot + fetched,
            "seed {}: holds {held:?}",
            self.seed
        );
    }

    fn run_errand(&mut self, index: usize, errand: Errand) -> Found {
        match errand {
            Errand::Mark { mark, key, owner } => self.broker.mark(index, mark, key, owner),
            Errand::FreeParts(_) => Found::Marked,
            Errand::Fetch(stub) => {
                self.fetches += 1;
                Found::Message(Box::new(self.broker.message(index, stub.attempt)))
            }
        }
    }

    fn finish(&mut self, call: Call) {
        self.running -= 1;
        let outcomes: Vec<Outcome> =
            call.messages.iter().map(|message| self.outcome(message)).collect();
        let is_outage = outcomes.iter().any(Outcome::is_outage);
        self.ledger.returned(call, outcomes);
        while is_outage && let Some(call) = self.queued.pop_front() {
            self.ledger.returned(call, Vec::new());
        }
    }

    fn outcome(&mut self, message: &Message) -> Outcome {
        assert!(!message.subject.is_empty(), "seed {}: a stub reached the handler", self.seed);
        let (stored, failure) = (
            &mut self.broker.stream[index_of(message)],
            Box::new(Failure::new(Cause::Retry, "", "")),
        );
        stored.calls += 1;
        match stored.kind {
            kind if kind == Kind::Straggler || self.dependency_is_down => {
                Outcome::Unavailable(failure)
            }
            Kind::Poison => Outcome::Failed(failure),
            Kind::Flaky if message.attempt == 1 => Outcome::Failed(failure),
            _ => Outcome::Outputs(
                (0..OUTPUTS).map(|index| write(message, &index.to_string())).collect(),
            ),
        }
    }
}

fn parse(settings: &str) -> Pipeline {
    let text = format!("[pipelines.p]\nhandler = 'p.wasm'\nstream = 'IN'\n{settings}");
    Config::parse(Path::new(""), &text).unwrap().pipelines["p"].clone()
}

fn index_of(message: &Message) -> usize {
    message.position.as_ref().unwrap().sequence as usize - 1
}

fn write(message: &Message, what: &str) -> Write {
    let subject = format!("{}.{what}", index_of(message));
    Write::new(subject, Vec::new(), vec![0; 1_500].into(), Route::Stored)
}

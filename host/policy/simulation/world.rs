//! A model of one consumer, its streams and a host's workers. It checks every action as it happens.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::{Period, Retry};
use crate::model::*;
use crate::policy::{Action, Budget, Call, Ledger, Rules};

pub const UNAVAILABLE_ATTEMPTS: u32 = 5;
const OUTPUTS: usize = 2;
const BUDGET: Budget =
    Budget { total: Amount { messages: 24, bytes: 40_000 }, largest_message: 2_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Healthy,
    /// Fails its first attempt.
    Flaky,
    Poison,
    /// The stream refuses its second output for good.
    Oversized,
    /// Always unavailable.
    Straggler,
}

pub struct Stored {
    pub kind: Kind,
    pub deliveries: u32,
    pub calls: u32,
    pub is_settled: bool,
    pub has_dead_letter: bool,
    has_part: bool,
    outputs: [bool; OUTPUTS],
    due_at: Instant,
    was_naked: bool,
}

enum Due {
    Return(Call),
    Answer(WriteId, Result<(), Refusal>),
}

pub struct World {
    pub random: fastrand::Rng,
    pub ledger: Ledger,
    pub stream: Vec<Stored>,
    pub longest_call: Duration,
    pub streams_are_full: bool,
    pub dependency_is_down: bool,
    pub lapsed_leases: u32,
    seed: u64,
    now: Instant,
    rules: (Retry, usize, Budget, Duration),
    /// The share of writes, answers and signals that vanish.
    loss: f64,
    asked: Amount,
    queued: VecDeque<Call>,
    running: usize,
    agenda: BTreeMap<(Instant, u64), Due>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let retry = Retry {
            max_attempts: 3,
            max_unavailable_attempts: UNAVAILABLE_ATTEMPTS,
            initial_delay: Period(Duration::from_millis(200)),
            ..Retry::default()
        };
        Self::with(seed, (retry, 1 + seed as usize % 8, BUDGET, Duration::from_secs(2)))
    }

    pub fn with_default_settings(seed: u64) -> Self {
        Self::with(seed, (Retry::default(), 16, Budget::new(16, 1 << 20), Duration::from_secs(30)))
    }

    fn with(seed: u64, rules: (Retry, usize, Budget, Duration)) -> Self {
        let now = Instant::now();
        Self {
            random: fastrand::Rng::with_seed(seed),
            ledger: Self::new_ledger(&rules, seed, now),
            stream: Vec::new(),
            longest_call: Duration::from_millis(100),
            streams_are_full: false,
            dependency_is_down: false,
            lapsed_leases: 0,
            loss: 0.0,
            asked: Amount::default(),
            queued: VecDeque::new(),
            running: 0,
            agenda: BTreeMap::new(),
            seed,
            now,
            rules,
        }
    }

    fn new_ledger(
        (retry, concurrency, budget, ack_wait): &(Retry, usize, Budget, Duration),
        seed: u64,
        now: Instant,
    ) -> Ledger {
        Ledger::new(
            Rules {
                retry: retry.clone(),
                concurrency: *concurrency,
                budget: *budget,
                ack_wait: *ack_wait,
            },
            seed,
            now,
        )
    }

    pub fn publish(&mut self, kind: Kind) {
        self.stream.push(Stored {
            kind,
            deliveries: 0,
            calls: 0,
            is_settled: false,
            has_dead_letter: false,
            has_part: false,
            outputs: [false; OUTPUTS],
            due_at: self.now,
            was_naked: false,
        });
    }

    pub fn inject_fault(&mut self) {
        match self.random.u8(..7) {
            0 => self.streams_are_full ^= true,
            1 => self.dependency_is_down ^= true,
            2 => self.loss = self.random.f64(),
            3 => self.ledger.void_receipts(),
            4 => {
                self.ledger.refuse_in_flight(|_| true, &BlockerKind::Broker.because("disconnected"))
            }
            kind => {
                if kind == 5 {
                    self.ledger.abandon();
                    self.act();
                }
                self.ledger = Self::new_ledger(&self.rules, self.random.u64(..), self.now);
                (self.asked, self.running) = (Amount::default(), 0);
                self.queued.clear();
                self.agenda.clear();
            }
        }
    }

    pub fn heal(&mut self) {
        (self.streams_are_full, self.dependency_is_down, self.loss) = (false, false, 0.0);
    }

    pub fn run_until_settled(&mut self) {
        let deadline = self.now + Duration::from_secs(1_000);
        while self.stream.iter().any(|message| !message.is_settled)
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
                    Due::Return(call) => self.finish(&call),
                    Due::Answer(id, Ok(())) => self.ledger.confirmed(id, 1),
                    Due::Answer(id, Err(refusal)) => self.ledger.refused(id, refusal),
                }
            }
            self.act();
            while self.deliver() {
                self.act();
            }
            if self.now == end {
                return;
            }
            let redeliveries = self
                .stream
                .iter()
                .filter(|message| !message.is_settled)
                .map(|message| message.due_at);
            let times = redeliveries
                .chain(self.ledger.wake_at())
                .chain(self.agenda.keys().next().map(|key| key.0));
            self.now = times.filter(|time| *time > self.now).fold(end, Instant::min);
        }
    }

    fn schedule(&mut self, within: Duration, due: Due) {
        let delay = Duration::from_micros(1) + within.mul_f64(self.random.f64());
        self.agenda.insert((self.now + delay, self.random.u64(..)), due);
    }

    fn deliver(&mut self) -> bool {
        let is_due = |message: &Stored| !message.is_settled && message.due_at <= self.now;
        let Some(index) = self.stream.iter().position(is_due).filter(|_| self.asked.messages > 0)
        else {
            return false;
        };
        let stored = &mut self.stream[index];
        self.lapsed_leases += u32::from(stored.deliveries > 0 && !stored.was_naked);
        (stored.deliveries, stored.due_at, stored.was_naked) =
            (stored.deliveries + 1, self.now + self.rules.3, false);
        let ticket = Ticket { sequence: index as u64, stored_at_ns: 0 };
        let position = Position { stream: "IN".into(), sequence: ticket.sequence, stored_at_ns: 0 };
        let payload = vec![0; self.random.usize(..1_000)];
        let message =
            Message::decode(position, stored.deliveries, b"in", "".into(), payload.into());
        self.asked = Amount {
            messages: self.asked.messages - 1,
            bytes: self.asked.bytes - message.weight(),
        };
        if self.asked.messages == 0 || self.asked.bytes < BUDGET.largest_message {
            self.asked = Amount::default();
        }
        self.ledger.delivered(Delivery {
            ticket,
            message,
            receipt: Receipt::new(index.to_string().into()),
        });
        true
    }

    fn act(&mut self) {
        self.ledger.advance();
        while let Some(action) = self.ledger.next_action() {
            match action {
                Action::Call(call) => self.queued.push_back(call),
                Action::Write(id, write) => self.store(id, &write),
                Action::Signal(signal) => self.signal(&signal),
                Action::Report(_) => {}
                Action::DeadLetter(ticket, _, failure) => {
                    let writes = ["part", "letter"].map(|what| write(ticket, what));
                    self.ledger.store_dead_letter(ticket, writes.into(), failure);
                }
            }
        }
        while self.running < self.rules.1
            && self.ledger.room_for_outputs() > 0
            && let Some(call) = self.queued.pop_front()
        {
            self.running += 1;
            self.schedule(self.longest_call, Due::Return(call));
        }
        if self.asked.messages == 0 {
            self.asked = self.ledger.demand(self.asked).unwrap_or_default();
        }
        let (held, total) = (self.ledger.held(), self.rules.2.total);
        // Calls that are under way cannot be told that the room has gone.
        let overshoot = self.rules.1 * OUTPUTS * 2_000;
        assert!(
            held.messages <= total.messages && held.bytes <= total.bytes + overshoot,
            "seed {}: holds {held:?}",
            self.seed
        );
    }

    fn finish(&mut self, Call { ticket, message }: &Call) {
        let stored = &mut self.stream[ticket.sequence as usize];
        (stored.calls, self.running) = (stored.calls + 1, self.running - 1);
        let failure = Box::new(Failure::new(Cause::Retry, "", ""));
        let outcome = match stored.kind {
            kind if kind == Kind::Straggler || self.dependency_is_down => {
                Outcome::Unavailable(failure)
            }
            Kind::Poison => Outcome::Failed(failure),
            Kind::Flaky if message.attempt == 1 => Outcome::Failed(failure),
            _ => Outcome::Outputs(
                (0..OUTPUTS).map(|index| write(*ticket, &index.to_string())).collect(),
            ),
        };
        let is_outage = matches!(outcome, Outcome::Unavailable(_));
        self.ledger.returned(*ticket, Some(outcome));
        while is_outage && let Some(call) = self.queued.pop_front() {
            self.ledger.returned(call.ticket, None);
        }
    }

    fn store(&mut self, id: WriteId, write: &Arc<Write>) {
        let (index, what) = write.subject.split_once('.').unwrap();
        let stored = &mut self.stream[index.parse::<usize>().unwrap()];
        let answer = match what {
            _ if self.random.f64() < self.loss => return,
            _ if self.streams_are_full => Err(Refusal::ForNow(BlockerKind::Full.because("full"))),
            "1" if stored.kind == Kind::Oversized => Err(Refusal::Never("too large".into())),
            _ => {
                match what {
                    "part" => stored.has_part = true,
                    "letter" => {
                        assert!(
                            stored.has_part,
                            "seed {}: a letter went before its part",
                            self.seed
                        );
                        assert!(
                            !matches!(stored.kind, Kind::Healthy | Kind::Flaky),
                            "seed {}: a healthy message died",
                            self.seed
                        );
                        stored.has_dead_letter = true;
                    }
                    output => stored.outputs[output.parse::<usize>().unwrap()] = true,
                }
                Ok(())
            }
        };
        if self.random.f64() >= self.loss {
            self.schedule(Duration::from_millis(50), Due::Answer(id, answer));
        }
    }

    fn signal(&mut self, signal: &Signal) {
        let (seed, index) =
            (self.seed, str::from_utf8(&signal.address).unwrap().parse::<usize>().unwrap());
        let stored = &mut self.stream[index];
        match signal.settlement {
            Some(Settlement::Ack) => {
                assert_eq!(stored.outputs, [true; OUTPUTS], "seed {seed}: acked before its outputs")
            }
            Some(Settlement::Term) => {
                assert!(stored.has_dead_letter, "seed {seed}: terminated before its dead letter")
            }
            Some(Settlement::Nak(_)) => {}
            None => assert!(!stored.was_naked, "seed {seed}: a renewal overwrote a delay"),
        }
        match signal.settlement {
            _ if self.random.f64() < self.loss => {}
            Some(Settlement::Ack | Settlement::Term) => stored.is_settled = true,
            Some(Settlement::Nak(delay)) => {
                (stored.due_at, stored.was_naked) = (self.now + delay, true)
            }
            None => stored.due_at = self.now + self.rules.3,
        }
    }
}

fn write(ticket: Ticket, what: &str) -> Write {
    let subject = format!("{}.{what}", ticket.sequence);
    Write { subject, headers: Vec::new(), payload: vec![0; 1_500].into(), route: Route::Stored }
}

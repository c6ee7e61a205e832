//! A model of one consumer and the streams behind it. It checks every write and signal as it comes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::config::{Ack, Pipeline};
use crate::model::*;
use crate::policy::{Found, Mark};

pub const OUTPUTS: usize = 2;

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
    pub key: u8,
    pub deliveries: u32,
    pub calls: u32,
    pub is_settled: bool,
    pub has_dead_letter: bool,
    pub outputs: [bool; OUTPUTS],
    has_part: bool,
    was_skipped: bool,
    bytes: usize,
    due_at: Instant,
    was_naked: bool,
}

impl Stored {
    fn is_safe_to_settle(&self) -> bool {
        self.outputs == [true; OUTPUTS] || self.has_dead_letter || self.was_skipped
    }
}

pub struct Broker {
    pub stream: Vec<Stored>,
    pub is_full: bool,
    pub lapsed_leases: u32,
    pub deliveries: u64,
    /// Each dedupe key's owner, and whether it is done.
    table: BTreeMap<Id, (Id, bool)>,
    last_ack: u64,
    settings: Pipeline,
    seed: u64,
}

impl Broker {
    pub fn new(settings: Pipeline, seed: u64) -> Self {
        Self {
            stream: Vec::new(),
            is_full: false,
            lapsed_leases: 0,
            deliveries: 0,
            table: BTreeMap::new(),
            last_ack: 0,
            settings,
            seed,
        }
    }

    pub fn publish(&mut self, kind: Kind, key: u8, bytes: usize, now: Instant) {
        self.stream.push(Stored {
            kind,
            key,
            deliveries: 0,
            calls: 0,
            is_settled: false,
            has_dead_letter: false,
            outputs: [false; OUTPUTS],
            has_part: false,
            was_skipped: false,
            bytes,
            due_at: now,
            was_naked: false,
        });
    }

    pub fn pending(&self) -> impl Iterator<Item = &Stored> {
        self.stream.iter().filter(|message| message.deliveries > 0 && !message.is_settled)
    }

    pub fn redelivery_times(&self) -> impl Iterator<Item = Instant> {
        self.pending().map(|message| message.due_at)
    }

    pub fn message(&self, index: usize, attempt: u32) -> Message {
        let (stored, position) = (
            &self.stream[index],
            Position { stream: "IN".into(), sequence: index as u64 + 1, stored_at_ns: 0 },
        );
        Message::decode(
            Some(position),
            attempt,
            &[b'a' + stored.key],
            "".into(),
            vec![0; stored.bytes].into(),
        )
    }

    /// Redeliveries come first, in any order.
    pub fn deliver(&mut self, now: Instant, random: &mut fastrand::Rng) -> Option<Delivery> {
        let is_due = |index: &usize| matches!(&self.stream[*index], m if m.deliveries > 0 && !m.is_settled && m.due_at <= now);
        let again = random.choice((0..self.stream.len()).filter(is_due).collect::<Vec<_>>());
        let index =
            again.or_else(|| self.stream.iter().position(|message| message.deliveries == 0))?;
        let stored = &mut self.stream[index];
        self.lapsed_leases += u32::from(stored.deliveries > 0 && !stored.was_naked);
        (stored.deliveries, stored.due_at, stored.was_naked) =
            (stored.deliveries + 1, now + self.settings.ack_wait.0, false);
        self.deliveries += 1;
        Some(Delivery {
            ticket: Ticket { source: Source::Stream, sequence: index as u64 + 1, stored_at_ns: 0 },
            message: self.message(index, self.stream[index].deliveries),
            receipt: Some(Receipt::new(
                format!("{index}.{}", self.deliveries).into(),
                self.deliveries,
            )),
        })
    }

    pub fn store(&mut self, write: &Write) -> Result<(), Refusal> {
        let (seed, (index, what)) = (self.seed, write.subject.split_once('.').unwrap());
        let (earlier, rest) = self.stream.split_at_mut(index.parse().unwrap());
        let stored = &mut rest[0];
        match what {
            _ if self.is_full => return Err(Refusal::ForNow(BlockerKind::Full.because("full"))),
            "1" if stored.kind == Kind::Oversized => {
                return Err(Refusal::Never("too large".into()));
            }
            "part" => stored.has_part = true,
            "letter" => {
                assert!(stored.has_part, "seed {seed}: a letter went before its part");
                assert!(
                    !matches!(stored.kind, Kind::Healthy | Kind::Flaky),
                    "seed {seed}: a healthy message died"
                );
                stored.has_dead_letter = true;
            }
            output => {
                let output: usize = output.parse().unwrap();
                let is_in_turn = stored.outputs[..output].iter().all(|is_stored| *is_stored)
                    && earlier
                        .iter()
                        .all(|other| other.key != stored.key || other.is_safe_to_settle());
                assert!(
                    is_in_turn || self.settings.order.is_none(),
                    "seed {seed}: message {index} is out of order"
                );
                stored.outputs[output] = true;
            }
        }
        Ok(())
    }

    pub fn mark(&mut self, index: usize, mark: Mark, key: Id, owner: Id) -> Found {
        match mark {
            Mark::Claim if *self.table.entry(key).or_insert((owner, false)) != (owner, false) => {
                self.stream[index].was_skipped = true;
                return Found::Taken;
            }
            Mark::Claim => {}
            Mark::Done => {
                assert_eq!(
                    self.stream[index].outputs, [true; OUTPUTS],
                    "seed {}: done before its outputs",
                    self.seed
                );
                self.table.insert(key, (owner, true));
            }
            Mark::Release => self.table.retain(|_, value| *value != (owner, false)),
        }
        Found::Marked
    }

    pub fn signal(&mut self, signal: &Signal, is_lost: bool, now: Instant) {
        let (index, number) = str::from_utf8(&signal.address).unwrap().split_once('.').unwrap();
        let (seed, index, number): (_, usize, u64) =
            (self.seed, index.parse().unwrap(), number.parse().unwrap());
        let is_prefix = self.settings.ack == Ack::All;
        let covered = &mut self.stream[if is_prefix { 0 } else { index }..=index];
        match signal.settlement {
            Some(Settlement::Ack | Settlement::Term) => {
                assert!(
                    covered.iter().all(Stored::is_safe_to_settle),
                    "seed {seed}: settled before it was stored"
                );
                // Like the real one, it ignores a prefix ack from an earlier delivery than the last.
                if !(is_lost || is_prefix && number <= self.last_ack) {
                    covered.iter_mut().for_each(|message| message.is_settled = true);
                    self.last_ack = number;
                }
            }
            settlement => {
                let stored = &mut self.stream[index];
                assert!(
                    settlement.is_some() || !stored.was_naked,
                    "seed {seed}: a renewal overwrote a delay"
                );
                let delay: Duration = if let Some(Settlement::Nak(delay)) = settlement {
                    delay
                } else {
                    self.settings.ack_wait.0
                };
                if !is_lost {
                    (stored.due_at, stored.was_naked) = (now + delay, settlement.is_some());
                }
            }
        }
    }
}

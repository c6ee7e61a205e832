//! A model of a pull consumer, as nats-server behaves.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::config::Ack;
use crate::model::{Amount, PullSlot, Settlement, Source};

/// One connection of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub host: usize,
    pub connection: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct OpenPull {
    pub peer: Peer,
    pub slot: PullSlot,
    pub serial: u64,
    pub left: Amount,
}

/// A delivery, and the pull that it answers.
pub struct Served {
    pub pull: OpenPull,
    pub deliveries: u32,
    pub number: u64,
    /// Whether an ack deadline had passed.
    pub has_lapsed: bool,
}

pub struct Pending {
    pub deliveries: u32,
    /// The number of its first delivery.
    pub number: u64,
    pub due_at: Duration,
    pub was_naked: bool,
}

pub struct Consumer {
    pub source: Source,
    pub policy: Ack,
    pub max_ack_pending: usize,
    pub max_deliver: Option<u32>,
    pub pending: BTreeMap<u64, Pending>,
    pub pulls: VecDeque<OpenPull>,
    pub reached: u64,
    pub deliveries: u64,
    pub created: Duration,
    /// Its server's replica of the stream lags, and ends before this sequence.
    pub lags_from: Option<u64>,
    pub is_deleted: bool,
    /// When a host last kept it alive, and the longest time between two such words.
    pub kept_alive_at: Duration,
    pub longest_neglect: Duration,
    /// Under `ack = "all"`, an ack or a nak from this delivery or an earlier one is ignored.
    ack_floor: u64,
}

impl Consumer {
    pub fn new(source: Source, policy: Ack, max_ack_pending: usize) -> Self {
        Self {
            source,
            policy,
            max_ack_pending,
            max_deliver: None,
            pending: BTreeMap::new(),
            pulls: VecDeque::new(),
            reached: 0,
            deliveries: 0,
            created: Duration::ZERO,
            lags_from: None,
            is_deleted: false,
            kept_alive_at: Duration::ZERO,
            longest_neglect: Duration::ZERO,
            ack_floor: 0,
        }
    }

    pub fn floor(&self) -> u64 {
        self.pending.keys().next().map_or(self.reached, |first| first - 1)
    }

    pub fn sees(&self, sequence: u64) -> bool {
        self.lags_from.is_none_or(|end| sequence < end)
    }

    /// What an open pull would get. Redeliveries come first, in any order.
    pub fn candidate<T>(
        &self,
        stream: &BTreeMap<u64, T>,
        now: Duration,
        random: &mut fastrand::Rng,
    ) -> Option<u64> {
        self.pulls.front()?;
        let due = self.pending.iter().filter(|(_, pending)| pending.due_at <= now);
        let due: Vec<u64> =
            due.map(|(sequence, _)| *sequence).filter(|it| stream.contains_key(it)).collect();
        let next = stream.range(self.reached + 1..).next().map(|(sequence, _)| *sequence);
        random
            .choice(due)
            .or(next.filter(|it| self.sees(*it) && self.pending.len() < self.max_ack_pending))
    }

    /// Answers the first pull, which goes to the back if it has room for more. `Err` has a pull that
    /// the message is too large for.
    pub fn serve(
        &mut self,
        sequence: u64,
        bytes: usize,
        deadline: Duration,
    ) -> Result<Served, OpenPull> {
        let mut pull = self.pulls.pop_front().unwrap();
        if bytes > pull.left.bytes {
            return Err(pull);
        }
        let (deliveries, has_lapsed) = self.deliver(sequence, deadline);
        pull.left -= Amount { messages: 1, bytes };
        if pull.left.messages > 0 && pull.left.bytes > 0 {
            self.pulls.push_back(pull);
        }
        Ok(Served { pull, deliveries, number: self.deliveries, has_lapsed })
    }

    /// Returns the delivery count, and whether an ack deadline had passed.
    fn deliver(&mut self, sequence: u64, deadline: Duration) -> (u32, bool) {
        self.deliveries += 1;
        self.reached = self.reached.max(sequence);
        if self.policy == Ack::None {
            return (1, false);
        }
        let new =
            Pending { deliveries: 0, number: self.deliveries, due_at: deadline, was_naked: true };
        let pending = self.pending.entry(sequence).or_insert(new);
        pending.deliveries += 1;
        pending.due_at = deadline;
        (pending.deliveries, !std::mem::take(&mut pending.was_naked))
    }

    /// Returns the sequences that this settles. A late ack or nak is honoured like any other.
    pub fn hear(
        &mut self,
        sequence: u64,
        number: u64,
        settlement: Option<Settlement>,
        now: Duration,
        ack_wait: Duration,
    ) -> Vec<u64> {
        match (settlement, self.pending.get_mut(&sequence)) {
            (Some(Settlement::Ack | Settlement::Term), _) => return self.settle(sequence, number),
            (Some(Settlement::Nak(delay)), Some(pending)) if number > self.ack_floor => {
                pending.due_at = now + delay;
                pending.was_naked = true;
            }
            // It replaces a nak's delay, but does not cancel a redelivery that is due.
            (None, Some(pending)) if pending.due_at > now => {
                pending.due_at = now + ack_wait;
                pending.was_naked = false;
            }
            _ => {}
        }
        Vec::new()
    }

    pub fn settle(&mut self, sequence: u64, number: u64) -> Vec<u64> {
        if self.policy != Ack::All {
            return self.pending.remove(&sequence).map(|_| sequence).into_iter().collect();
        }
        if number <= self.ack_floor {
            return Vec::new();
        }
        self.ack_floor = number;
        let later = self.pending.split_off(&(sequence + 1));
        std::mem::replace(&mut self.pending, later).into_keys().collect()
    }
}

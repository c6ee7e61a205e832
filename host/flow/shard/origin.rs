//! One source of messages, with exactly what its open pulls may still bring.

use std::time::{Duration, Instant};

use super::acks::Acks;
use crate::flow::Output;
use crate::flow::io::Port;
use crate::model::{
    Amount, Blocker, BlockerKind, ConsumerSnapshot, Pull, PullSlot, PullStatus, Source,
};

const LONG_PULL: Duration = Duration::from_secs(30);
/// A large pull is sized for the current throughput, so it expires soon. Otherwise a later, slower
/// burst would all go to this host.
const BRIEF_PULL: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// For one of many partitions.
const SPARING_HEARTBEAT: Duration = Duration::from_secs(5);
const REST_AFTER_REFUSAL: Duration = Duration::from_millis(500);
/// A leader change leaves a few pulls unserved. This many in a row are a blocker.
const MAX_UNSERVED: u32 = 10;
const REST_WHEN_CROWDED: Duration = Duration::from_millis(100);
/// Other hosts' pulls end all the time, so a full consumer is a blocker only after this long.
const CROWDED_FOR: Duration = Duration::from_secs(5);

pub struct Origin {
    pub acks: Acks,
    /// As last seen.
    pub consumer: Option<ConsumerSnapshot>,
    /// False while the consumer may be gone or unsafe.
    pub may_pull: bool,
    pub listening: Listening,
    pub trouble: Option<Blocker>,
    /// A message was too large for a pull of this many bytes.
    pub outgrown: usize,
    source: Source,
    pulls: [Option<OpenPull>; PullSlot::PER_SOURCE],
    /// How many of those it uses.
    slots: usize,
    heartbeat: Duration,
    unserved: u32,
    crowded_since: Option<Instant>,
    rest_until: Option<Instant>,
}

/// The state of a core subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listening {
    Never,
    Wanted,
    /// A denial would come before the next flush.
    Asked,
    Yes,
}

struct OpenPull {
    serial: u64,
    left: Amount,
    has_delivered: bool,
    is_brief: bool,
    heard_at: Instant,
}

/// A pull that has missed three heartbeats is gone.
fn silence(heartbeat: Duration) -> Duration {
    heartbeat * 7 / 2
}

impl Origin {
    pub fn new(source: Source, acks: Acks, listening: Listening) -> Self {
        Self {
            acks,
            consumer: None,
            may_pull: false,
            listening,
            trouble: None,
            outgrown: 0,
            source,
            pulls: Default::default(),
            slots: PullSlot::PER_SOURCE,
            heartbeat: HEARTBEAT,
            unserved: 0,
            crowded_since: None,
            rest_until: None,
        }
    }

    /// Keeps one pull open at most, with few heartbeats.
    pub fn be_sparing(&mut self) {
        self.slots = 1;
        self.heartbeat = SPARING_HEARTBEAT;
    }

    pub fn asked(&self) -> Amount {
        self.pulls.iter().flatten().map(|pull| pull.left).sum()
    }

    pub fn has_brief_pull(&self) -> bool {
        self.pulls.iter().flatten().any(|pull| pull.is_brief)
    }

    pub fn is_resting(&self) -> bool {
        self.rest_until.is_some()
    }

    pub fn can_pull(&self) -> bool {
        self.may_pull && !self.is_resting() && self.pulls[..self.slots].iter().any(Option::is_none)
    }

    /// A pull for more messages than the host has `capacity` to call at once is brief. None lasts
    /// beyond `longest`.
    pub fn pull(
        &mut self,
        amount: Amount,
        capacity: usize,
        longest: Option<Duration>,
        port: &mut Port,
    ) {
        let free = self.pulls.iter().position(Option::is_none);
        let Some((consumer, index)) = self.consumer.as_ref().zip(free) else { return };
        let amount = Amount {
            messages: amount.messages.min(consumer.max_pull.messages),
            bytes: amount.bytes.min(consumer.max_pull.bytes),
        };
        let wanted = match consumer.ack_wait {
            _ if amount.messages > capacity => BRIEF_PULL,
            // Too short for heartbeats: a newer server that is crowded drops a pull with those unanswered.
            _ if self.unserved > 0 || self.crowded_since.is_some() => 2 * BRIEF_PULL,
            Duration::ZERO => LONG_PULL,
            // The pull of a host that freezes would otherwise take the same messages again and again.
            ack_wait => ack_wait.clamp(2 * BRIEF_PULL, LONG_PULL),
        };
        let expires = consumer.max_expires.into_iter().chain(longest).fold(wanted, Duration::min);
        let serial = port.serial();
        self.pulls[index] = Some(OpenPull {
            serial,
            left: amount,
            has_delivered: false,
            is_brief: expires <= BRIEF_PULL,
            heard_at: port.now,
        });
        port.push(Output::Pull(Pull {
            slot: PullSlot { source: self.source, index },
            serial,
            consumer: consumer.name.clone(),
            amount,
            expires,
            heartbeat: if expires > 2 * self.heartbeat { self.heartbeat } else { Duration::ZERO },
        }));
    }

    pub fn on_delivery(&mut self, index: usize, bytes: usize, now: Instant) {
        if self.source != Source::Core {
            self.has_worked();
        }
        let Some(slot) = self.pulls.get_mut(index) else { return };
        slot.take_if(|pull| {
            pull.left -= Amount { messages: 1, bytes };
            pull.has_delivered = true;
            pull.heard_at = now;
            pull.left.messages == 0 || pull.left.bytes == 0
        });
    }

    /// Returns false for a status of a pull that has been forgotten.
    pub fn on_status(
        &mut self,
        index: usize,
        serial: u64,
        status: &PullStatus,
        now: Instant,
    ) -> bool {
        let Some(slot) = self.pulls.get_mut(index) else { return false };
        let Some(pull) = slot.take_if(|pull| pull.serial == serial) else { return false };
        match status {
            PullStatus::Heartbeat => {
                *slot = Some(OpenPull { heard_at: now, ..pull });
                self.has_worked();
            }
            PullStatus::TooLarge if !pull.has_delivered => self.on_too_large(pull.left.bytes, now),
            PullStatus::Ended | PullStatus::TooLarge => self.has_worked(),
            PullStatus::Crowded => self.on_crowded(now),
            PullStatus::ConsumerDeleted => self.may_pull = false,
            PullStatus::Unserved(blocker) => {
                self.may_pull = false;
                self.unserved = self.unserved.saturating_add(1);
                if self.unserved >= MAX_UNSERVED {
                    self.trouble = Some(blocker.clone());
                }
            }
            PullStatus::Refused(blocker) => self.refuse(blocker.clone(), now),
        }
        true
    }

    fn on_crowded(&mut self, now: Instant) {
        self.rest_until = Some(now + REST_WHEN_CROWDED);
        let has_lasted = now >= *self.crowded_since.get_or_insert(now) + CROWDED_FOR;
        if let Some(consumer) = self.consumer.as_ref().filter(|_| has_lasted) {
            self.trouble = Some(BlockerKind::Conflict.because(format!(
                "consumer `{}` has as many open pulls as its max_waiting allows, so this host gets no turn; \
                 run fewer workers on it, or make it again with a higher max_waiting",
                consumer.name.name
            )));
        }
    }

    fn on_too_large(&mut self, bytes: usize, now: Instant) {
        match self.consumer.as_ref().filter(|consumer| bytes >= consumer.max_pull.bytes) {
            Some(consumer) => {
                let problem = format!(
                    "consumer `{}` refuses pulls: the next message is larger than its max_bytes for a pull",
                    consumer.name.name
                );
                self.refuse(BlockerKind::Conflict.because(problem), now);
            }
            // It was stored when the broker allowed larger messages than it does now.
            None => self.outgrown = self.outgrown.max(bytes),
        }
    }

    pub fn refuse(&mut self, blocker: Blocker, now: Instant) {
        self.trouble = Some(blocker);
        self.rest_until = Some(now + REST_AFTER_REFUSAL);
    }

    fn has_worked(&mut self) {
        self.trouble = None;
        self.unserved = 0;
        self.crowded_since = None;
    }

    pub fn forget_pulls(&mut self) {
        self.pulls = Default::default();
        if self.listening != Listening::Never {
            self.listening = Listening::Wanted;
        }
    }

    /// Ends a rest that is over, and forgets pulls that have gone silent.
    pub fn expire(&mut self, now: Instant) {
        self.rest_until.take_if(|until| now >= *until);
        let heartbeat = self.heartbeat;
        for slot in &mut self.pulls {
            if slot.take_if(|pull| now >= pull.heard_at + silence(heartbeat)).is_none() {
                continue;
            }
            self.unserved = self.unserved.saturating_add(MAX_UNSERVED / 4);
            if let Some(consumer) = self.consumer.as_ref().filter(|_| self.unserved >= MAX_UNSERVED)
            {
                let name = &consumer.name.name;
                let problem =
                    format!("consumer `{name}` does not answer pulls; it may have no leader");
                self.trouble = Some(BlockerKind::Broker.because(problem));
            }
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.pulls
            .iter()
            .flatten()
            .map(|pull| pull.heard_at + silence(self.heartbeat))
            .chain(self.rest_until)
            .min()
    }
}

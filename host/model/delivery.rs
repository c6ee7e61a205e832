//! A message in the host's hands, and the ways to give it up.

use std::ops::{Add, AddAssign, SubAssign};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Message;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub messages: usize,
    pub bytes: usize,
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        self.messages = self.messages.saturating_sub(other.messages);
        self.bytes = self.bytes.saturating_sub(other.bytes);
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// Every delivery of one stored message has the same key, and keys sort in stream order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageKey {
    pub source: Source,
    pub sequence: u64,
    pub stored_at_ns: u64,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Source {
    Stream,
    Replay,
    /// An adopted consumer gave up on a message, and the delivery is the broker's note of that.
    Advisory,
    /// A timer that has fired.
    Timer,
    Core,
    /// It was read back from the stream of parked messages, which has no consumer.
    Parked,
}

impl Source {
    pub const ALL: [Self; 6] =
        [Self::Stream, Self::Replay, Self::Advisory, Self::Timer, Self::Core, Self::Parked];
}

#[derive(Debug)]
pub struct Delivery {
    pub key: MessageKey,
    pub message: Arc<Message>,
    /// `None` for a core message.
    pub ack: Option<AckHandle>,
}

/// The right to settle one delivery. It cannot be cloned, settling consumes it, and dropping it
/// only lets the ack deadline pass.
#[derive(Debug)]
pub struct AckHandle {
    subject: Box<[u8]>,
    /// How often the consumer has delivered this message.
    pub deliveries: u32,
    /// The consumer numbers its deliveries of all messages to all hosts.
    pub number: u64,
}

impl AckHandle {
    pub fn new(subject: &[u8], deliveries: u32, number: u64) -> Self {
        Self { subject: subject.into(), deliveries, number }
    }

    /// Moves the ack deadline back.
    pub fn in_progress(&self) -> AckCommand {
        AckCommand { subject: self.subject.clone(), settlement: None }
    }

    pub fn settle(self, settlement: Settlement) -> AckCommand {
        AckCommand { subject: self.subject, settlement: Some(settlement) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Ack,
    /// Deliver it again after this delay.
    Nak(Duration),
    Term,
}

/// A word to the broker about one delivery. Only an [`AckHandle`] makes one.
#[derive(Debug)]
#[non_exhaustive]
pub struct AckCommand {
    pub subject: Box<[u8]>,
    /// `None` says that the message is still in progress.
    pub settlement: Option<Settlement>,
}

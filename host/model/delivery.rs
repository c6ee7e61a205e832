//! A message in the host's hands, and the ways to give it up.

use std::time::Duration;

use bytes::Bytes;

use super::Message;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub messages: usize,
    pub bytes: usize,
}

/// Names a held message. Every delivery of one stored message has the same ticket, and tickets
/// sort in stream order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    pub source: Source,
    pub sequence: u64,
    pub stored_at_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Stream,
    Replay,
    /// An adopted consumer gave up on a message, and the delivery is the broker's note of that.
    Advisory,
    Core,
}

#[derive(Debug)]
pub struct Delivery {
    pub ticket: Ticket,
    pub message: Message,
    /// `None` where nothing is acknowledged.
    pub receipt: Option<Receipt>,
}

/// The right to settle one delivery. It cannot be cloned, settling consumes it, and dropping it
/// only lets the lease lapse.
#[derive(Debug)]
pub struct Receipt {
    address: Bytes,
    /// The consumer counts its deliveries to all hosts, and this is the count at this one.
    pub number: u64,
}

impl Receipt {
    pub fn new(address: Bytes, number: u64) -> Self {
        Self { address, number }
    }

    pub fn renew(&self) -> Signal {
        Signal { address: self.address.clone(), settlement: None }
    }

    pub fn settle(self, settlement: Settlement) -> Signal {
        Signal { address: self.address, settlement: Some(settlement) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Ack,
    /// Deliver it again after this delay.
    Nak(Duration),
    Term,
}

/// A word to the broker about one delivery. Only a [`Receipt`] makes one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Signal {
    pub address: Bytes,
    /// `None` renews the lease.
    pub settlement: Option<Settlement>,
}

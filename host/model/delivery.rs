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
    pub sequence: u64,
    pub stored_at_ns: u64,
}

#[derive(Debug)]
pub struct Delivery {
    pub ticket: Ticket,
    pub message: Message,
    pub receipt: Receipt,
}

/// The right to settle one delivery. It cannot be cloned, settling consumes it, and dropping it
/// only lets the lease lapse.
#[derive(Debug)]
pub struct Receipt {
    address: Bytes,
}

impl Receipt {
    pub fn new(address: Bytes) -> Self {
        Self { address }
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

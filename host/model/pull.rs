//! What passes over a pipeline's own connection.

use std::sync::Arc;
use std::time::Duration;

use super::{Amount, Blocker, ConsumerName, Delivery, Source};

/// A subscription with at most one open pull. A delivery names its subscription, not its pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PullSlot {
    pub source: Source,
    pub index: usize,
}

impl PullSlot {
    pub const PER_SOURCE: usize = 2;

    /// Where several flows share a connection, each has a lane of slots. A lone flow has lane 0.
    pub fn put_in_lane(&mut self, lane: usize) {
        self.index += lane * Self::PER_SOURCE;
    }

    /// Undoes that, and returns the lane.
    pub fn take_lane(&mut self) -> usize {
        let lane = self.index / Self::PER_SOURCE;
        self.index %= Self::PER_SOURCE;
        lane
    }
}

#[derive(Clone, Debug)]
pub struct Pull {
    pub slot: PullSlot,
    /// Its statuses carry this.
    pub serial: u64,
    pub consumer: Arc<ConsumerName>,
    pub amount: Amount,
    pub expires: Duration,
    /// Zero for none.
    pub heartbeat: Duration,
}

/// What the server says about a pull.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PullStatus {
    Heartbeat,
    /// It expired, or brought all that it asked for.
    Ended,
    /// The next message has more bytes than the pull has left.
    TooLarge,
    /// The consumer has as many open pulls as its `max_waiting` allows.
    Crowded,
    ConsumerDeleted,
    /// Nobody serves the consumer: it is gone, or between leaders.
    Unserved(Blocker),
    Refused(Blocker),
}

#[derive(Debug)]
pub enum LinkEvent {
    Opened {
        max_payload: usize,
    },
    /// It has no subscriptions or pulls now, and what was on its way is lost.
    Lost(Blocker),
    /// `bytes` is what the delivery counts for in its pull.
    Delivered {
        slot: PullSlot,
        bytes: usize,
        delivery: Delivery,
    },
    Status {
        slot: PullSlot,
        serial: u64,
        status: PullStatus,
    },
    /// The server has read everything before a flush.
    Flushed,
    /// The account may not pull or listen there; for `None`, it may not ack.
    Denied(Option<Source>, Blocker),
    /// The same for a pull in a lane other than 0.
    DeniedInLane(usize, Source, Blocker),
}

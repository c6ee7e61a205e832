//! Every decision about a cron's ticks, with no I/O and no clock.
//!
//! Each host runs a [`Ticker`] for each cron, and none leads. One claims a tick in the cron's record
//! by compare-and-set, stores it under a [`Guard`], and then notes that in the record. If it stops
//! halfway, another looks for the tick in the stream. All times are the broker's.

mod record;
#[cfg(test)]
mod simulation;
mod ticker;

use std::time::Duration;

use jiff::Timestamp;

pub use record::{Claim, Guard, Place, Record};
pub use ticker::Ticker;

use crate::model::Blocker;

/// What the broker shows, read in the order of the fields.
#[derive(Clone, Debug)]
pub struct View {
    /// With its revision.
    pub record: Option<(Record, u64)>,
    pub target: Result<Target, Blocker>,
    pub now: Timestamp,
}

/// The stream that stores the cron's subject.
#[derive(Clone, Debug)]
pub struct Target {
    pub place: Place,
    /// Whether it keeps a message after its ack.
    pub keeps_acked: bool,
    pub duplicate_window: Duration,
    pub last_sequence: u64,
    pub last_on_subject: u64,
    /// Of the record's claim.
    pub trace: Trace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trace {
    Found,
    /// Every place where the tick could be has another message, or none yet.
    Absent,
    /// A message that may have been the tick is gone.
    Unknown,
}

/// Each is answered by one method of the ticker.
#[derive(Clone, Debug)]
pub enum Action {
    /// After this wait. Answered by [`Ticker::looked`].
    Look(Duration),
    /// In place of this revision. Answered by [`Ticker::wrote`].
    Write(Record, Option<u64>),
    /// Answered by [`Ticker::sent`].
    Send(Claim),
}

//! The set-ups that the suite runs, and how the messages and faults are shared among them.

use std::fmt;

use super::site::Fault;
use crate::support::Version::{self, Newest, Oldest};
use Faults::{All, Clean, Leaders};
use Pattern::{AckAll, Batch, Dedupe, Ordered, Parked, Plain};

pub const BATCH_SIZE: usize = 20;

/// Runs start in this order, so those that can take longest come first. A 2.10 cluster can pause
/// for minutes, and dedupe and replicas cost the broker most, so these get small shares.
pub const SETUPS: [Setup; 22] = [
    Setup::new(Plain, Oldest, 3, All, (2, 3)),
    Setup::new(Plain, Oldest, 3, Leaders, (1, 1)),
    Setup::new(Dedupe, Newest, 3, All, (1, 5)),
    Setup::new(Ordered, Newest, 3, All, (3, 5)),
    Setup::new(Parked, Newest, 3, All, (3, 5)),
    Setup::new(AckAll, Newest, 3, All, (4, 5)),
    Setup::new(Plain, Newest, 3, All, (7, 7)),
    Setup::new(Plain, Newest, 1, All, (13, 7)),
    Setup::new(Plain, Oldest, 1, All, (11, 7)),
    Setup::new(Batch, Newest, 1, All, (10, 6)),
    Setup::new(Ordered, Newest, 1, All, (4, 4)),
    Setup::new(Ordered, Oldest, 1, All, (4, 4)),
    Setup::new(Parked, Oldest, 1, All, (4, 4)),
    Setup::new(AckAll, Newest, 1, All, (6, 4)),
    Setup::new(AckAll, Oldest, 1, All, (6, 4)),
    Setup::new(Dedupe, Oldest, 1, All, (2, 4)),
    Setup::new(Ordered, Newest, 1, Clean, (4, 7)),
    Setup::new(Parked, Newest, 1, Clean, (4, 7)),
    Setup::new(Dedupe, Newest, 1, Clean, (2, 6)),
    Setup::new(AckAll, Oldest, 1, Clean, (6, 7)),
    Setup::new(Plain, Newest, 1, Clean, (8, 7)),
    Setup::new(Batch, Oldest, 1, Clean, (6, 7)),
];

#[derive(Clone, Copy)]
pub struct Setup {
    pub pattern: Pattern,
    pub version: Version,
    pub nodes: usize,
    pub faults: Faults,
    pub percent_of_messages: usize,
    pub percent_of_faults: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Plain,
    Ordered,
    /// Ordered too, and a key is parked as soon as two of its messages wait.
    Parked,
    AckAll,
    /// Every input has a twin with the same key.
    Dedupe,
    Batch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Faults {
    All,
    /// Only those after which no finished message may run again.
    Clean,
    /// Only leader changes, one after the other.
    Leaders,
}

impl Setup {
    const fn new(
        pattern: Pattern,
        version: Version,
        nodes: usize,
        faults: Faults,
        (percent_of_messages, percent_of_faults): (usize, usize),
    ) -> Self {
        Self { pattern, version, nodes, faults, percent_of_messages, percent_of_faults }
    }

    /// The faults of the shortest run. A longer one repeats them.
    pub fn cycle(self) -> Vec<Fault> {
        let mut cycle = match self.faults {
            All if self.nodes == 1 => [Fault::CLEAN, Fault::HARD].concat(),
            All => [Fault::CLEAN, Fault::HARD, &[Fault::ChangeLeaders]].concat(),
            Clean => Fault::CLEAN.to_vec(),
            Leaders => vec![Fault::ChangeLeaders; 5],
        };
        // Its stream denies purges.
        cycle.retain(|fault| self.pattern != AckAll || *fault != Fault::PurgeInputs);
        cycle
    }

    pub fn pattern_setting(self) -> String {
        match self.pattern {
            Plain => String::new(),
            Ordered => "order.key = \"subject\"".into(),
            Parked => "order.key = \"subject\"\nper_key.max_waiting = 1".into(),
            AckAll => "ack = \"all\"".into(),
            Dedupe => "dedupe.key = \"subject\"".into(),
            Batch => format!("batch.size = {BATCH_SIZE}"),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pattern, version, nodes, faults, .. } = self;
        f.write_str(&format!("{pattern:?}-{version:?}-r{nodes}-{faults:?}").to_lowercase())
    }
}

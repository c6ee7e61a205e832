//! The set-ups that the suite runs, and how the messages and faults are shared among them.

use std::fmt;

use super::site::Fault;
use crate::support::Version::{self, Newest, Oldest};
use Faults::{All, Clean, Hosts, Kills, Leaders};
use Handler::{RunsAhead, Waits};
use Key::{Header, Json, Subject};
use Pattern::{AckAll, Batch, Dedupe, Ordered, Parked, Plain, Posted, Sql};
use Spread::{Parking, Partitions, Whole};

pub const BATCH_SIZE: usize = 20;
pub const REPLAY_STREAM: &str = "CADDIS_REPLAY";
pub const STATE_STREAM: &str = "CADDIS_STATE_p";
pub const PARKED_STREAM: &str = "CADDIS_PARKED_p";

/// Runs start in this order, so those that can take longest come first. A 2.10 cluster can pause
/// for minutes, and dedupe and replicas cost the broker most, so these get small shares.
pub const SETUPS: [Setup; 36] = [
    Setup::new(Plain, Oldest, 3, All, (2, 3)),
    Setup::new(Plain, Oldest, 3, Leaders, (1, 1)),
    Setup::new(state(Subject, Whole, RunsAhead), Oldest, 3, All, (1, 2)).on_request(),
    Setup::new(state(Subject, Whole, RunsAhead), Newest, 3, All, (10, 5)).on_request(),
    Setup::new(state(Subject, Whole, RunsAhead), Newest, 1, All, (10, 5)),
    Setup::new(state(Subject, Parking, RunsAhead), Newest, 3, All, (1, 4)).on_request(),
    Setup::new(state(Subject, Whole, Waits), Newest, 3, All, (1, 2)),
    Setup::new(Dedupe, Newest, 3, All, (1, 5)),
    Setup::new(Ordered, Newest, 3, All, (3, 5)),
    Setup::new(Parked, Newest, 3, All, (3, 5)),
    Setup::new(AckAll, Newest, 3, All, (4, 5)),
    Setup::new(Plain, Newest, 3, All, (7, 7)),
    Setup::new(Posted, Newest, 3, All, (1, 4)),
    Setup::new(Posted, Oldest, 1, All, (1, 4)).on_request(),
    Setup::new(Plain, Newest, 1, All, (13, 7)),
    Setup::new(Plain, Oldest, 1, All, (11, 7)),
    Setup::new(Batch, Newest, 1, All, (10, 6)),
    Setup::new(Ordered, Newest, 1, All, (4, 4)),
    Setup::new(Ordered, Oldest, 1, All, (4, 4)),
    Setup::new(Parked, Oldest, 1, All, (4, 4)),
    Setup::new(AckAll, Newest, 1, All, (6, 4)),
    Setup::new(AckAll, Oldest, 1, All, (6, 4)),
    Setup::new(Dedupe, Oldest, 1, All, (2, 4)),
    Setup::new(state(Subject, Whole, Waits), Oldest, 1, All, (2, 2)),
    Setup::new(state(Header, Parking, Waits), Newest, 3, Hosts, (1, 2)).on_request(),
    Setup::new(state(Json, Parking, RunsAhead), Newest, 3, Hosts, (1, 2)),
    Setup::new(state(Subject, Partitions, Waits), Newest, 3, Hosts, (1, 2)),
    Setup::new(state(Header, Partitions, RunsAhead), Newest, 3, Hosts, (1, 2)),
    Setup::new(state(Json, Partitions, RunsAhead), Newest, 3, Hosts, (1, 2)).on_request(),
    Setup::new(Ordered, Newest, 1, Clean, (4, 7)),
    Setup::new(Parked, Newest, 1, Clean, (4, 7)),
    Setup::new(Dedupe, Newest, 1, Clean, (2, 6)),
    Setup::new(AckAll, Oldest, 1, Clean, (6, 7)),
    Setup::new(Plain, Newest, 1, Clean, (8, 7)),
    Setup::new(Batch, Oldest, 1, Clean, (6, 7)),
    Setup::new(Sql, Newest, 1, Kills, (2, 3)),
];

#[derive(Clone, Copy)]
pub struct Setup {
    pub pattern: Pattern,
    pub version: Version,
    pub nodes: usize,
    pub faults: Faults,
    pub share_of_messages: usize,
    pub share_of_faults: usize,
    /// A plain run of the tests leaves it out, to stay short.
    pub is_on_request: bool,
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
    /// Every input inserts a row, under `once`.
    Sql,
    /// The inputs come as webhooks.
    Posted,
    /// With timers too, where the server has them.
    State(State),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    pub key: Key,
    pub spread: Spread,
    pub handler: Handler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Subject,
    Header,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Whole,
    Partitions,
    /// In partitions too.
    Parking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    RunsAhead,
    /// It has an `http` grant, so a key's next call waits for the commit.
    Waits,
}

const fn state(key: Key, spread: Spread, handler: Handler) -> Pattern {
    Pattern::State(State { key, spread, handler })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Faults {
    All,
    /// Only those after which no finished message may run again.
    Clean,
    /// Only leader changes, one after the other.
    Leaders,
    /// Hosts join, leave, freeze and die.
    Hosts,
    /// Of hosts, the broker and the database.
    Kills,
}

impl Setup {
    const fn new(
        pattern: Pattern,
        version: Version,
        nodes: usize,
        faults: Faults,
        (share_of_messages, share_of_faults): (usize, usize),
    ) -> Self {
        Self {
            pattern,
            version,
            nodes,
            faults,
            share_of_messages,
            share_of_faults,
            is_on_request: false,
        }
    }

    const fn on_request(self) -> Self {
        Self { is_on_request: true, ..self }
    }

    /// The faults of the shortest run. A longer one repeats them.
    pub fn cycle(self) -> Vec<Fault> {
        let mut cycle = match self.faults {
            All if self.nodes == 1 => [Fault::CLEAN, Fault::HARD].concat(),
            All => [Fault::CLEAN, Fault::HARD, &[Fault::ChangeLeaders]].concat(),
            Clean => Fault::CLEAN.to_vec(),
            Leaders => vec![Fault::ChangeLeaders; 5],
            Hosts => vec![Fault::FreezeHost],
            Kills => Fault::KILLS.to_vec(),
        };
        if self.has_partitions() {
            cycle.extend(Fault::TURNOVER);
        }
        // The stream of `ack = "all"` denies purges, and after one no total would be known,
        // nor whether a request was stored.
        let may_purge = !matches!(self.pattern, AckAll | Posted) && self.state().is_none();
        cycle.retain(|fault| may_purge || *fault != Fault::PurgeInputs);
        cycle
    }

    pub fn state(self) -> Option<State> {
        if let Pattern::State(state) = self.pattern { Some(state) } else { None }
    }

    pub fn has_database(self) -> bool {
        self.pattern == Sql
    }

    pub fn has_timers(self) -> bool {
        self.state().is_some() && self.version == Newest
    }

    fn has_partitions(self) -> bool {
        self.state().is_some_and(|state| state.spread != Whole)
    }

    pub fn has_parking(self) -> bool {
        self.pattern == Parked || self.state().is_some_and(|state| state.spread == Parking)
    }

    pub fn hosts(self) -> usize {
        if self.has_partitions() { 3 } else { 2 }
    }

    pub fn own_streams(self) -> Vec<&'static str> {
        let streams = [
            (STATE_STREAM, self.state().is_some()),
            (REPLAY_STREAM, self.state().is_some()),
            ("CADDIS_TIMERS_p", self.has_timers()),
            ("CADDIS_QUEUE_p", self.has_partitions()),
            (PARKED_STREAM, self.has_parking()),
        ];
        streams.into_iter().filter_map(|(name, is_used)| is_used.then_some(name)).collect()
    }

    pub fn pattern_setting(self) -> String {
        match self.pattern {
            Plain | Posted => String::new(),
            Ordered => "order.key = \"subject\"".into(),
            Parked => "order.key = \"subject\"\nper_key.max_waiting = 1".into(),
            AckAll => "ack = \"all\"".into(),
            Dedupe => "dedupe.key = \"subject\"".into(),
            Batch => format!("batch.size = {BATCH_SIZE}"),
            Sql => "allow.sql = [\"main\"]\nonce.key = \"json:/id\"".into(),
            Pattern::State(State { key, spread, .. }) => {
                let key = match key {
                    Subject => "subject:2",
                    Header => "header:Account",
                    Json => "json:/account",
                };
                let spread = match spread {
                    Whole => "",
                    Partitions => "partitions = 6",
                    Parking => "partitions = 6\nper_key.max_waiting = 8",
                };
                let timers = self.has_timers();
                format!("order.key = {key:?}\nstate = true\ntimers = {timers}\n{spread}")
            }
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pattern, version, nodes, faults, .. } = self;
        let pattern = match self.state() {
            Some(State { key, spread, handler }) => format!("state-{spread:?}-{key:?}-{handler:?}"),
            None => format!("{pattern:?}"),
        };
        f.write_str(&format!("{pattern}-{version:?}-r{nodes}-{faults:?}").to_lowercase())
    }
}

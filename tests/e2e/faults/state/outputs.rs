//! Reads the outputs, and sets aside those that only repeat an earlier one.

use std::collections::HashSet;
use std::hash::{BuildHasher as _, RandomState};

use serde::Deserialize;

use super::inputs::Inputs;
use crate::faults::site::Site;
use crate::faults::tally::Tally;

pub struct Outputs {
    /// For each key, in the order of their runs.
    pub chains: Vec<Vec<Link>>,
    pub delayed: Vec<Delayed>,
}

/// The output of the guest's `add`.
#[derive(Debug)]
pub struct Link {
    /// That of the input, or of the input that set the reminder.
    pub number: usize,
    pub is_reminder: bool,
    pub value: Value,
    /// The nonce of the value that its run began with.
    pub previous: Option<String>,
    pub ran_at: u64,
}

/// A key's state.
#[derive(Debug, Deserialize, PartialEq, Eq)]
pub struct Value {
    pub total: i64,
    pub nonce: String,
}

/// The output of the guest's `timer`.
pub struct Delayed {
    pub number: usize,
    pub stored_at: u64,
}

#[derive(Deserialize)]
struct Added {
    number: String,
    subject: String,
    total: i64,
    nonce: String,
    previous: Option<String>,
    at: u64,
}

#[derive(Deserialize)]
struct Numbered {
    number: String,
}

pub fn read(site: &Site, inputs: Inputs, tally: &mut Tally) -> Outputs {
    let mut chains: Vec<Vec<Link>> = Vec::from_iter((0..inputs.keys()).map(|_| Vec::new()));
    let (mut delayed, mut seen, hasher) = (Vec::new(), HashSet::new(), RandomState::new());
    site.nats.read_each_delivery("OUT", |output| {
        if !seen.insert(hasher.hash_one(&output.payload)) {
            tally.repeats += 1;
        } else if &*output.subject == "out.timer" {
            let Numbered { number } = serde_json::from_slice(&output.payload).unwrap();
            let stored_at = output.info().unwrap().published.unix_timestamp_nanos() / 1_000_000;
            delayed.push(Delayed { number: number.parse().unwrap(), stored_at: stored_at as u64 });
        } else {
            let Added { number, subject, total, nonce, previous, at } =
                serde_json::from_slice(&output.payload).unwrap();
            let (number, is_reminder) = (number.parse().unwrap(), subject.is_empty());
            let link =
                Link { number, is_reminder, value: Value { total, nonce }, previous, ran_at: at };
            chains[inputs.key(number)].push(link);
        }
    });
    tally.outputs = seen.len();
    Outputs { chains, delayed }
}

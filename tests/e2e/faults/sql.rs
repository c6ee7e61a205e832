//! The set-up with a database: each input inserts a row under `once`, and its output names that row.
//!
//! The table has no unique index, so a second commit would show. Each run draws a nonce.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Rounds;
use super::setup::Setup;
use super::site::Site;
use super::tally::{Flaw, Tally};

const LEAST_IN_A_ROUND: usize = 60;
/// The advisory lock that a round's cue waits for, in the midst of its call.
pub const GATE: u8 = 1;
pub const CREATE: &str = "CREATE TABLE runs (number int, nonce text, is_cue bool)";

/// It inserts its row, and then traps.
fn is_doomed(number: usize) -> bool {
    number % 500 == 7
}

/// Its sender sends it again.
fn has_twin(number: usize) -> bool {
    number % 20 == 3
}

pub fn run(setup: Setup, rounds: &mut Rounds, in_a_round: usize) -> Tally {
    let size = in_a_round.max(LEAST_IN_A_ROUND);
    let message = |number: usize| {
        let is_cue = number % size == size / 2 / 20 * 20;
        let insert =
            format!("query insert into runs values (NUMBER, 'NONCE', {is_cue}) returning *");
        let script = match number {
            _ if is_cue => {
                format!(
                    "log cue-{}-; sql select pg_advisory_xact_lock_shared({GATE}); {insert}",
                    number / size
                )
            }
            _ if is_doomed(number) => format!("{insert}; panic"),
            _ => insert,
        };
        let payload = json!({ "id": number, "script": format!("{script} #{number}") });
        vec![
            ("in.p".to_owned(), payload.to_string().into_bytes());
            1 + usize::from(has_twin(number))
        ]
    };
    let mut site = Site::start(setup, |_| String::new(), || |_: &[u8]| {});
    let (nats, mut sequences) = (site.nats.clone(), Vec::new());
    rounds.play(
        &mut site,
        |round| {
            sequences.extend(nats.publish_all((round * size..(round + 1) * size).flat_map(message)))
        },
        |site, round| site.wait_for_host_that_logs(&format!("cue-{round}-")),
    );
    let deliveries = site.settle(sequences.iter().copied().max().unwrap()) as usize;
    let keys = size * rounds.schedule.len();
    let mut tally = Tally {
        inputs: sequences.len(),
        skipped: sequences.len() - keys,
        deliveries,
        ..Tally::default()
    };
    judge(&site, keys, &mut tally);
    tally
}

fn judge(site: &Site, keys: usize, tally: &mut Tally) {
    let mut rows = vec![Vec::new(); keys];
    for row in site.database().run("SELECT number, nonce FROM runs") {
        let (number, nonce) = row.split_once('|').unwrap();
        rows[number.parse::<usize>().unwrap()].push(nonce.to_owned());
    }
    let mut outputs = BTreeMap::<usize, Vec<String>>::new();
    site.nats.read_each("OUT", |_, message| {
        let row =
            serde_json::from_slice::<Value>(&message.payload).unwrap()["result"]["rows"][0].take();
        let nonces = outputs.entry(row[0].as_u64().unwrap() as usize).or_default();
        nonces.push(row[1].as_str().unwrap().into());
    });
    for (number, rows) in rows.iter().enumerate() {
        let outputs = outputs.remove(&number).unwrap_or_default();
        tally.rows += rows.len();
        tally.outputs += outputs.len().min(1);
        // The duplicate window is short here, so an output may be stored again, but only the same one.
        tally.repeats += outputs.len().saturating_sub(1);
        let flaw = match &rows[..] {
            [] if is_doomed(number) && outputs.is_empty() => continue,
            _ if is_doomed(number) => Flaw::Misjudged,
            [_, _, ..] => Flaw::Doubled,
            [_] if outputs.is_empty() => Flaw::Lost,
            [] => Flaw::Lost,
            [nonce] if outputs.iter().any(|it| it != nonce) => Flaw::OffTheChain,
            [_] => continue,
        };
        tally.add_flaw(flaw, || {
            format!("input {number} has the rows {rows:?} and the outputs {outputs:?}")
        });
    }
    tally.dead_letters = site.nats.count("CADDIS_DLQ");
    let doomed = (0..keys).filter(|number| is_doomed(*number)).count();
    if tally.dead_letters != doomed {
        let letters = tally.dead_letters;
        tally.add_flaw(Flaw::Misjudged, || {
            format!("{doomed} inputs trap, and {letters} are dead letters")
        });
    }
}

//! Judges each key's outputs and its stored value, and what became of each input.

use std::collections::HashMap;

use super::Receipt;
use super::inputs::{Inputs, Kind};
use super::outputs::{Link, Outputs, Value};
use crate::faults::site::Site;
use crate::faults::tally::{Flaw, Tally};
use crate::support::*;

pub fn judge(
    site: &Site,
    inputs: Inputs,
    receipts: &[Receipt],
    outputs: &Outputs,
    tally: &mut Tally,
) {
    let mut sequences = Vec::from_iter(receipts.iter().map(|receipt| receipt.sequence));
    sequences.sort();
    assert!(sequences.is_sorted_by(|a, b| a < b), "the broker lost confirmed inputs");

    let (values, mut applied) = (stored_values(site), vec![0; inputs.count()]);
    for (key, chain) in outputs.chains.iter().enumerate() {
        judge_links(key, chain, tally);
        judge_order(inputs, receipts, chain, tally);
        chain.iter().filter(|link| !link.is_reminder).for_each(|link| applied[link.number] += 1);
        let total: i64 = chain.iter().map(|link| Inputs::amount(link.number)).sum();
        let expected = chain.last().map(|last| Value { total, nonce: last.value.nonce.clone() });
        let stored = values.get(&key);
        if stored != expected.as_ref() {
            tally.add_flaw(Flaw::WrongTotal, || {
                format!("key {key} has {stored:?}, not {expected:?}")
            });
        }
    }
    let letters = dead_letters(site, inputs);
    tally.dead_letters = letters.iter().sum();
    for (number, (applied, letters)) in applied.into_iter().zip(letters).enumerate() {
        let kind = inputs.kind(number);
        let flaw = match if kind.succeeds() { (applied, letters) } else { (letters, applied) } {
            (_, 1..) => Flaw::Misjudged,
            (0, _) => Flaw::Lost,
            (1, _) => continue,
            _ => Flaw::Doubled,
        };
        tally.add_flaw(flaw, || {
            let (key, receipt) = (inputs.key(number), receipts[number]);
            format!(
                "input {number} ({kind:?}, key {key}, {receipt:?}) is {flaw:?}: it has {applied} \
                 outputs and {letters} dead letters"
            )
        });
    }
}

/// Each run must have begun with the value that the one before it left.
fn judge_links(key: usize, chain: &[Link], tally: &mut Tally) {
    let befores = std::iter::once(None).chain(chain.iter().map(Some));
    for (before, link) in befores.zip(chain) {
        if link.previous.as_ref() != before.map(|before| &before.value.nonce) {
            tally
                .add_flaw(Flaw::OffTheChain, || format!("key {key} has {link:?} after {before:?}"));
        }
    }
}

/// Reminders and replays have no place in the stream's order.
fn judge_order(inputs: Inputs, receipts: &[Receipt], chain: &[Link], tally: &mut Tally) {
    let has_a_place = |link: &&Link| !link.is_reminder && inputs.kind(link.number) != Kind::Unlucky;
    let links = chain.iter().filter(has_a_place);
    for (before, link) in links.clone().zip(links.skip(1)) {
        if receipts[link.number].sequence < receipts[before.number].sequence {
            tally.add_flaw(Flaw::OutOfOrder, || format!("{link:?} came after {before:?}"));
        }
    }
}

fn stored_values(site: &Site) -> HashMap<usize, Value> {
    let operator = site.operator();
    let listed = wait_up_to(site.patience, "the list of values", || {
        Some(operator.caddis("state list p --json --limit 20000")).filter(|run| run.code == 0)
    });
    let read = |entry: serde_json::Value| {
        let [key, value] = ["key", "value"].map(|field| entry[field].as_str().unwrap());
        (key.parse().unwrap(), serde_json::from_str(value).unwrap())
    };
    listed.json().into_iter().map(read).collect()
}

/// How many each input has, with those of its reminder.
fn dead_letters(site: &Site, inputs: Inputs) -> Vec<usize> {
    let mut counts = vec![0; inputs.count()];
    site.nats.read_each("CADDIS_DLQ", |_, letter| {
        let (_, number) = str::from_utf8(&letter.payload).unwrap().rsplit_once('#').unwrap();
        counts[number.trim_end_matches("\"}").parse::<usize>().unwrap()] += 1;
    });
    counts
}

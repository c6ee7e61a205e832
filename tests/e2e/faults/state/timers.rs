//! Judges what became of each timer.

use std::collections::HashMap;

use super::Receipt;
use super::inputs::{Inputs, Kind};
use super::outputs::Outputs;
use crate::faults::tally::{Flaw, Tally};

#[derive(Debug)]
struct Firing {
    at: u64,
    /// A reminder's place in its key's chain.
    place: Option<usize>,
}

pub fn judge(inputs: Inputs, receipts: &[Receipt], outputs: &Outputs, tally: &mut Tally) {
    let mut firings = firings(outputs);
    for chain in &outputs.chains {
        // The place of the next input that cancels or replaces the named timer, and its receipt.
        let mut next_end: Option<(usize, Receipt)> = None;
        for (place, link) in chain.iter().enumerate().rev().filter(|(_, link)| !link.is_reminder) {
            let kind = inputs.kind(link.number);
            if let Kind::Sets(timer) = kind {
                let (due, end) =
                    (link.ran_at + timer.delay_ms, next_end.filter(|_| timer.is_named));
                let fired = firings.remove(&link.number).unwrap_or_default();
                *if fired.is_empty() { &mut tally.cancelled } else { &mut tally.fired } += 1;
                if let Some(flaw) = flaw(due, end, &fired) {
                    tally.add_flaw(flaw, || {
                        format!(
                            "{timer:?} of input {} at place {place}, due at {due}, is {flaw:?}: \
                             it was ended by {end:?}, and has {fired:?}",
                            link.number
                        )
                    });
                }
            }
            if kind.ends_the_named_timer() {
                next_end = Some((place, receipts[link.number]));
            }
        }
    }
    for (number, fired) in firings {
        tally.add_flaw(Flaw::Misjudged, || {
            format!("input {number} set no timer, and has {fired:?}")
        });
    }
}

/// An end that was stored after the due time races with the timer, and either may win.
fn flaw(due: u64, end: Option<(usize, Receipt)>, fired: &[Firing]) -> Option<Flaw> {
    match (fired, end) {
        ([], None) => Some(Flaw::Lost),
        ([_, _, ..], _) => Some(Flaw::Doubled),
        ([firing], _) if firing.at < due => Some(Flaw::Early),
        ([firing], Some((place, receipt))) if receipt.by < due || firing.place > Some(place) => {
            Some(Flaw::Revived)
        }
        _ => None,
    }
}

/// By the number of the input that set the timer.
fn firings(outputs: &Outputs) -> HashMap<usize, Vec<Firing>> {
    let mut firings: HashMap<_, Vec<_>> = HashMap::new();
    for output in &outputs.delayed {
        firings
            .entry(output.number)
            .or_default()
            .push(Firing { at: output.stored_at, place: None });
    }
    let links = outputs.chains.iter().flat_map(|chain| chain.iter().enumerate());
    for (place, link) in links.filter(|(_, link)| link.is_reminder) {
        firings
            .entry(link.number)
            .or_default()
            .push(Firing { at: link.ran_at, place: Some(place) });
    }
    firings
}

//! Reads the outputs and dead letters, and judges what became of each input.

use std::collections::HashMap;

use super::MAX_ATTEMPTS;
use super::inputs::{Inputs, Kind};
use super::runs::{RunCounter, Runs, Stamp};
use super::setup::{BATCH_SIZE, Faults, Pattern};
use super::site::Site;
use super::tally::{Flaw, Tally};

#[derive(Clone, Copy, Debug)]
struct Fate {
    kind: Kind,
    sequence: u64,
    /// A purge removed it before it was known to be settled.
    is_purged: bool,
    outputs: u32,
    dead_letters: u32,
    /// Its output was stored after that of a later input with its key.
    is_overtaken: bool,
    runs: Runs,
}

/// `sequences` has the broker's confirmation of each input.
pub fn for_every_input(
    site: &Site,
    inputs: Inputs,
    sequences: &[u64],
    counter: &RunCounter,
) -> Tally {
    let unknown = |(number, &sequence)| Fate {
        kind: inputs.kind(number),
        sequence,
        is_purged: site.is_purged(sequence),
        outputs: 0,
        dead_letters: 0,
        is_overtaken: false,
        runs: Runs::default(),
    };
    let mut fates: Vec<Fate> = sequences.iter().enumerate().map(unknown).collect();
    let mut sorted = sequences.to_vec();
    sorted.sort();
    assert!(sorted.is_sorted_by(|a, b| a < b), "the broker lost confirmed inputs");
    read_outputs(site, inputs, &mut fates);
    read_dead_letters(site, inputs, &mut fates);
    for (fate, runs) in fates.iter_mut().zip(counter.runs()) {
        fate.runs = runs;
    }

    let mut tally = Tally { inputs: fates.len(), ..Tally::default() };
    for (number, fate) in fates.iter().enumerate() {
        let twin = inputs.twin(number).map(|twin| &fates[twin]);
        tally.outputs += fate.outputs as usize;
        tally.dead_letters += fate.dead_letters as usize;
        tally.skipped +=
            usize::from(fate.endings() == 0 && !fate.is_purged && fate.may_be_skipped(twin));
        tally.purged += usize::from(fate.endings() == 0 && fate.is_purged);
        tally.runs += fate.runs.total() as usize;
        tally.reruns += fate.reruns() as usize;
        if let Some(flaw) = fate.flaw(twin, inputs.setup.faults) {
            tally.add_flaw(flaw, || {
                let twin = twin.map(|twin| format!(", with the twin {twin:?}")).unwrap_or_default();
                format!("input {number} of {} is {flaw:?}: {fate:?}{twin}", fates.len())
            });
        }
    }
    if inputs.setup.pattern == Pattern::Dedupe && tally.flaws.is_empty() {
        let freed_its_key = |pair: &[Fate]| pair[0].dead_letters > 0 && pair[1].outputs > 0;
        assert!(fates.chunks(2).any(freed_its_key), "no healthy twin came after a dead letter");
    }
    tally
}

fn read_outputs(site: &Site, inputs: Inputs, fates: &mut [Fate]) {
    let (pattern, mut latest, mut largest_batch) = (inputs.setup.pattern, HashMap::new(), 0);
    site.nats.read_each("OUT", |_, output| {
        let Stamp { number, sequence, batch, .. } = Stamp::parse(&output.payload).unwrap();
        let fate = &mut fates[number];
        assert_eq!(sequence, fate.sequence, "input {number} ran under another sequence");
        fate.outputs += 1;
        largest_batch = largest_batch.max(batch);
        // The next host does not wait for a purged message, whose output may be on its way.
        if matches!(pattern, Pattern::Ordered | Pattern::Parked) && !fate.is_purged {
            fate.is_overtaken |= latest.insert(inputs.key(number), sequence) > Some(sequence);
        }
    });
    assert_eq!(largest_batch, if pattern == Pattern::Batch { BATCH_SIZE } else { 0 });
}

fn read_dead_letters(site: &Site, inputs: Inputs, fates: &mut [Fate]) {
    site.nats.read_each("CADDIS_DLQ", |_, letter| {
        let payload = str::from_utf8(&letter.payload).unwrap();
        let number: usize = payload.rsplit_once('#').unwrap().1.parse().unwrap();
        let sequence = letter.headers.as_ref().unwrap().get("Caddis-Sequence").unwrap();
        assert_eq!(sequence.as_str().parse(), Ok(fates[number].sequence), "of input {number}");
        assert_eq!(payload, inputs.payload(number));
        fates[number].dead_letters += 1;
    });
}

impl Fate {
    fn endings(&self) -> u32 {
        self.outputs + self.dead_letters
    }

    /// Only work that is done stands in for a twin. A dead letter does not.
    fn may_be_skipped(&self, twin: Option<&Self>) -> bool {
        twin.is_some_and(|twin| twin.outputs > 0)
    }

    /// The runs that its ending takes when nothing goes wrong.
    fn runs_needed(&self) -> u32 {
        match self.kind {
            Kind::Healthy | Kind::Slow | Kind::Rejected => 1,
            Kind::FailsOnce => 2,
            Kind::AlwaysFails => MAX_ATTEMPTS,
        }
    }

    fn reruns(&self) -> u32 {
        let Runs { stamped, told } = self.runs;
        stamped.saturating_sub(1).max(told.saturating_sub(self.runs_needed()))
    }

    fn flaw(&self, twin: Option<&Self>, faults: Faults) -> Option<Flaw> {
        // A purge may take a key's owner between its output and the record that it is done.
        let has_done_twin =
            twin.is_some_and(|twin| twin.outputs > 0 && !twin.is_purged && !self.is_purged);
        let wrong_endings = if self.kind.succeeds() { self.dead_letters } else { self.outputs };
        let is_clean = faults == Faults::Clean;
        // A crash may spend attempts, but a dead letter always takes a failure of its own.
        let runs_before_dead_letter = if is_clean { self.runs_needed() } else { 1 };
        let checks = [
            (Flaw::Lost, self.endings() == 0 && !self.is_purged && !self.may_be_skipped(twin)),
            (Flaw::Doubled, self.endings() > 1 || self.outputs > 0 && has_done_twin),
            (Flaw::Misjudged, wrong_endings > 0),
            (Flaw::OutOfOrder, self.is_overtaken),
            (Flaw::TooFewRuns, self.runs.stamped < self.outputs),
            (Flaw::TooFewRuns, self.dead_letters > 0 && self.runs.told < runs_before_dead_letter),
            (Flaw::TooManyRuns, is_clean && self.reruns() > 0),
            (Flaw::TooManyRuns, is_clean && self.endings() == 0 && self.runs.total() > 0),
        ];
        checks.into_iter().find_map(|(flaw, applies)| applies.then_some(flaw))
    }
}

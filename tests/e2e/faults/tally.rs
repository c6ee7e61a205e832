//! The figures of one run, or of all.

use std::collections::BTreeMap;
use std::fmt;

const MAX_EXAMPLES_OF_A_FLAW: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Lost,
    Doubled,
    /// A healthy input has a dead letter, or a failing one has an output.
    Misjudged,
    OutOfOrder,
    TooFewRuns,
    TooManyRuns,
}

#[derive(Default)]
pub struct Tally {
    pub faults: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub dead_letters: usize,
    /// Twins whose key's work was done.
    pub skipped: usize,
    /// Inputs that a purge left with no output and no dead letter.
    pub purged: usize,
    pub deliveries: usize,
    pub runs: usize,
    /// Runs that no input would have had without faults, or without a trap in its batch.
    pub reruns: usize,
    pub flaws: BTreeMap<Flaw, usize>,
    pub examples: Vec<String>,
}

impl Tally {
    pub fn add_flaw(&mut self, flaw: Flaw, describe: impl FnOnce() -> String) {
        let count = self.flaws.entry(flaw).or_default();
        *count += 1;
        if *count <= MAX_EXAMPLES_OF_A_FLAW {
            self.examples.push(describe());
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.faults += other.faults;
        self.inputs += other.inputs;
        self.outputs += other.outputs;
        self.dead_letters += other.dead_letters;
        self.skipped += other.skipped;
        self.purged += other.purged;
        self.deliveries += other.deliveries;
        self.runs += other.runs;
        self.reruns += other.reruns;
        for (flaw, count) in &other.flaws {
            *self.flaws.entry(*flaw).or_default() += count;
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flawed = |flaw| self.flaws.get(&flaw).copied().unwrap_or(0);
        let figures = [
            (self.faults, "faults"),
            (self.inputs, "inputs"),
            (self.outputs, "outputs"),
            (self.dead_letters, "dead letters"),
            (self.skipped, "skipped"),
            (self.purged, "purged"),
            (self.deliveries, "deliveries"),
            (self.runs, "runs"),
            (self.reruns, "reruns"),
            (flawed(Flaw::Lost), "lost"),
            (flawed(Flaw::Doubled), "doubled"),
            (flawed(Flaw::Misjudged), "misjudged"),
            (flawed(Flaw::OutOfOrder), "out of order"),
            (flawed(Flaw::TooFewRuns), "with too few runs"),
            (flawed(Flaw::TooManyRuns), "with too many"),
        ];
        f.write_str(&figures.map(|(count, what)| format!("{count} {what}")).join(", "))
    }
}

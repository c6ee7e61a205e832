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
    /// An output comes from a run that its key's state does not go on from.
    OffTheChain,
    WrongTotal,
    Early,
    /// A timer took effect although it was cancelled or replaced in time.
    Revived,
}

#[derive(Default)]
pub struct Tally {
    pub faults: usize,
    pub inputs: usize,
    pub rows: usize,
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
    /// Outputs that were stored again, byte for byte, beyond the duplicate window.
    pub repeats: usize,
    pub replays: usize,
    /// Dead letters that were stored again after their replay, to be replayed once more.
    pub restored: usize,
    pub fired: usize,
    pub cancelled: usize,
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
        self.rows += other.rows;
        self.outputs += other.outputs;
        self.dead_letters += other.dead_letters;
        self.skipped += other.skipped;
        self.purged += other.purged;
        self.deliveries += other.deliveries;
        self.runs += other.runs;
        self.reruns += other.reruns;
        self.repeats += other.repeats;
        self.replays += other.replays;
        self.restored += other.restored;
        self.fired += other.fired;
        self.cancelled += other.cancelled;
        for (flaw, count) in &other.flaws {
            *self.flaws.entry(*flaw).or_default() += count;
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flawed = |flaw| self.flaws.get(&flaw).copied().unwrap_or(0);
        let events = [
            (self.faults, "faults"),
            (self.inputs, "inputs"),
            (self.rows, "rows"),
            (self.outputs, "outputs"),
            (self.dead_letters, "dead letters"),
            (self.skipped, "skipped"),
            (self.purged, "purged"),
            (self.deliveries, "deliveries"),
            (self.runs, "runs"),
            (self.reruns, "reruns"),
            (self.repeats, "repeated outputs"),
            (self.replays, "replays"),
            (self.restored, "letters restored"),
            (self.fired, "timers fired"),
            (self.cancelled, "timers cancelled"),
        ];
        let flaws = [
            (flawed(Flaw::Lost), "lost"),
            (flawed(Flaw::Doubled), "doubled"),
            (flawed(Flaw::Misjudged), "misjudged"),
            (flawed(Flaw::OutOfOrder), "out of order"),
            (flawed(Flaw::TooFewRuns), "with too few runs"),
            (flawed(Flaw::TooManyRuns), "with too many"),
            (flawed(Flaw::OffTheChain), "off the chain"),
            (flawed(Flaw::WrongTotal), "wrong totals"),
            (flawed(Flaw::Early), "early"),
            (flawed(Flaw::Revived), "revived"),
        ];
        let figures = events.into_iter().filter(|(count, _)| *count > 0).chain(flaws);
        f.write_str(
            &Vec::from_iter(figures.map(|(count, what)| format!("{count} {what}"))).join(", "),
        )
    }
}

//! The calls of a canary. They are few at first, so that one which spins leaves the live version
//! most of the workers. Each call that ends within its limits allows one more.

use std::collections::VecDeque;

use crate::flow::held::Slot;
use crate::model::{Cause, Outcome};

#[derive(Default)]
pub struct Trials {
    /// Oldest first. Those that have left are skipped when they come up.
    pub ready: VecDeque<Slot>,
    /// Messages in calls.
    pub out: usize,
    /// Messages whose calls have ended since one last ran into its fuel or time limit.
    earned: usize,
}

impl Trials {
    /// `capacity` is how many messages can be in calls.
    pub fn have_room(&self, capacity: usize) -> bool {
        self.ready.len() + self.out < capacity.div_ceil(4) + self.earned
    }

    pub fn returned(&mut self, messages: usize, outcomes: &[Outcome]) {
        let has_spun = |outcome: &Outcome| matches!(outcome, Outcome::Failed(it) if [Cause::Fuel, Cause::Timeout].contains(&it.cause));
        self.out = self.out.saturating_sub(messages);
        self.earned = match outcomes.iter().any(has_spun) {
            true => 0,
            false => self.earned + outcomes.len(),
        };
    }

    /// For the next canary.
    pub fn start_over(&mut self) {
        self.earned = 0;
    }
}

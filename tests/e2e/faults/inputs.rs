//! What is published. All about an input follows from its number, so nothing has to be kept.

use std::ops::Range;

use super::setup::{Faults, Pattern, Setup};

const ORDER_KEYS: usize = 97;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Healthy,
    /// Healthy too. A fault strikes while its call lasts.
    Slow,
    FailsOnce,
    Rejected,
    AlwaysFails,
}

impl Kind {
    pub fn succeeds(self) -> bool {
        !matches!(self, Self::Rejected | Self::AlwaysFails)
    }
}

/// One round of inputs is published around each fault.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub setup: Setup,
    pub rounds: usize,
    in_a_round: usize,
}

impl Inputs {
    /// Leaves room for the slow input and the one that waits behind it.
    const MIN_IN_A_ROUND: usize = 200;

    pub fn new(setup: Setup, rounds: usize, in_a_round: usize) -> Self {
        Self { setup, rounds, in_a_round: in_a_round.max(Self::MIN_IN_A_ROUND).next_multiple_of(8) }
    }

    pub fn count(self) -> usize {
        self.rounds * self.in_a_round
    }

    pub fn round(self, round: usize) -> Range<usize> {
        round * self.in_a_round..(round + 1) * self.in_a_round
    }

    /// The other input with the same dedupe key.
    pub fn twin(self, number: usize) -> Option<usize> {
        (self.setup.pattern == Pattern::Dedupe).then_some(number ^ 1)
    }

    pub fn key(self, number: usize) -> usize {
        if self.twin(number).is_some() { number / 2 } else { number % ORDER_KEYS }
    }

    pub fn kind(self, number: usize) -> Kind {
        let (place, slow) = (number % self.in_a_round, self.in_a_round / 4);
        if self.twin(number).is_some() {
            let is_first = number.is_multiple_of(2);
            return match number / 2 % 100 {
                _ if place / 2 == slow / 2 => Kind::Slow,
                // The twins of these are healthy.
                9 if is_first => Kind::AlwaysFails,
                10..=12 if is_first => Kind::Rejected,
                percentile => usual_kind(percentile),
            };
        }
        match place {
            _ if place == slow => Kind::Slow,
            // Under key order it waits behind the slow one, and must not lose an attempt by that.
            _ if place == slow + ORDER_KEYS => Kind::AlwaysFails,
            _ => usual_kind(number % 100),
        }
    }

    pub fn payload(self, number: usize) -> String {
        let Setup { pattern, faults, .. } = self.setup;
        let script = match self.kind(number) {
            Kind::Healthy => "stamp",
            Kind::Slow => "tell; sleep 300; stamp",
            Kind::FailsOnce => "tell; retry-until 2; stamp",
            Kind::Rejected => "tell; reject",
            // After a trap the rest of a batch runs again, which would blur an exact count of runs.
            Kind::AlwaysFails if (pattern, faults) == (Pattern::Batch, Faults::Clean) => {
                "tell; retry"
            }
            Kind::AlwaysFails => "tell; panic",
        };
        format!("{script} #{number}")
    }

    pub fn message(self, number: usize) -> (String, Vec<u8>) {
        (format!("in.{}", self.key(number)), self.payload(number).into())
    }
}

fn usual_kind(percentile: usize) -> Kind {
    match percentile {
        0 => Kind::AlwaysFails,
        1..=3 => Kind::Rejected,
        4..=8 => Kind::FailsOnce,
        _ => Kind::Healthy,
    }
}

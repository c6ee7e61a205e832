//! Every decision about a message, with no I/O and no clock: callers bring the time.

mod ledger;
mod outage;
mod outbox;
#[cfg(test)]
mod simulation;
mod verdict;
mod window;

pub use ledger::{Action, Call, Event, Ledger, Rules};
pub use verdict::{Backoff, Verdict};
pub use window::Budget;

//! Every decision about a message, with no I/O and no clock: callers bring the time.

mod action;
mod key;
mod ledger;
mod order;
mod outage;
mod outbox;
#[cfg(test)]
mod simulation;
mod verdict;
mod window;

pub use action::{Action, Call, Errand, Event, Found, Mark};
pub use ledger::Ledger;
pub use verdict::{Backoff, Verdict};
pub use window::Budget;

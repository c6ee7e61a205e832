//! Handlers' connections to PostgreSQL. The only code that speaks its protocol.

mod answer;
mod connection;
mod dial;
mod handled;
mod inspect;
mod login;
mod pool;
mod rehearsal;
mod statement;
mod tls;
mod transaction;
mod values;

pub use inspect::{Inspection, Ledger};
pub use pool::Pool;
pub use rehearsal::Rehearsal;
pub use statement::check as check_statement;

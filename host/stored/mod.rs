//! What Caddis keeps in streams of its own, each with a version. There is no I/O here.

pub mod copy;
pub mod handled;
pub mod ledger;
pub mod page;
pub mod paused_keys;
pub mod progress;
pub mod record;
pub mod rerun;
pub mod tally;
pub mod timer;
pub mod versions;

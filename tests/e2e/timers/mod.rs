//! Outputs with a due time, and reminders.

mod commands;
mod firing;
mod outages;

use serde_json::Value;

use crate::state::KEYED;
use crate::support::*;

const STREAM: &str = "CADDIS_TIMERS_p";
const IN_AN_HOUR: &str = "+3600000";

/// Pipeline `p`, with state and timers for each `in.KEY`.
fn settings(more: &str) -> String {
    let timers = if more.contains("timers") { "" } else { "timers = true\n" };
    format!("{KEYED}state = true\n{timers}{more}")
}

#[track_caller]
fn waiting(rig: &Rig) -> Vec<Value> {
    rig.caddis("timers list p --json").json()
}

/// After that, no timer can take effect any more.
#[track_caller]
fn wait_until_none_is_left(rig: &Rig) {
    wait_until("the last timer", || rig.nats.count(STREAM) == 0);
}

//! A value for each key, which each message changes exactly once.

mod backups;
mod commands;
mod outages;
mod samples;
mod totals;

use serde_json::Value;

use crate::support::*;

pub const KEYED: &str = "order.key = \"subject:2\"\nsubjects = [\"in.*\"]\n";
const STREAM: &str = "CADDIS_STATE_p";

/// Pipeline `p`, with state for each `in.KEY`.
fn settings(more: &str) -> String {
    let state = if more.contains("state") { "" } else { "state = true\n" };
    format!("{KEYED}{state}{more}")
}

#[track_caller]
pub fn total(rig: &Rig, key: &str) -> Value {
    rig.caddis(&format!("state get p {key}")).json()[0]["total"].take()
}

/// Publishes a script under a key, and waits until the pipeline has settled it.
#[track_caller]
pub fn handle(rig: &Rig, key: &str, script: &str) {
    rig.nats.publish(&format!("in.{key}"), script);
    rig.nats.wait_until_settled("IN", "p");
}

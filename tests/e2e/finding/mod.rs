//! `caddis trace`, and the filters that look into dead letters.

mod letters;
mod outputs;
mod searching;
mod states;

use serde_json::{Value, json};

use crate::support::*;

const VERSIONS: [Version; 2] = [Version::Oldest, Version::Newest];
/// A message that fails stays pending for the rest of the test.
const SLOW_RETRY: &str = "retry = { initial_delay = \"1h\", max_delay = \"1h\" }";
/// A search gets one message for each round trip, so on a slow road it takes minutes.
pub const SMALL_PULLS: &str = "jetstream { store_dir: STORE, limits { max_request_batch: 1 } }";

#[track_caller]
fn trace(project: &Project, arguments: &str) -> Vec<Value> {
    project.caddis(&format!("trace {arguments} --json")).json()
}

/// Each row as "IN 1 p done".
#[track_caller]
fn states(project: &Project, arguments: &str) -> Vec<String> {
    let words = |row: &Value| ["stream", "seq", "pipeline", "state"].map(|it| row[it].to_string());
    trace(project, arguments).iter().map(|row| words(row).join(" ").replace('"', "")).collect()
}

#[track_caller]
fn wait_for_states(project: &Project, arguments: &str, expected: &[&str]) {
    wait_until(&format!("{expected:?}"), || states(project, arguments) == expected);
}

/// A payload with the key `json:/id`.
fn order(id: u64, script: &str) -> String {
    json!({ "id": id, "script": script }).to_string()
}

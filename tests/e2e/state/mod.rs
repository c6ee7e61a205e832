//! A value for each key, which each message changes exactly once.

mod backups;
mod commands;

const KEYED: &str = "order.key = \"subject:2\"\nsubjects = [\"in.*\"]\n";
const STREAM: &str = "CADDIS_STATE_p";

/// Pipeline `p`, with state for each `in.KEY`.
fn settings(more: &str) -> String {
    let state = if more.contains("state") { "" } else { "state = true\n" };
    format!("{KEYED}{state}{more}")
}

//! `caddis deploy`, `promote`, `rollback` and `versions`.

mod canaries;
mod faults;
mod permissions;
mod registry;
mod versions;

use std::fs;

use serde_json::Value;
use sha2::{Digest as _, Sha256};

use crate::support::*;

const DEPLOY: &str = "deploy = true";

/// Writes `NAME.wasm`, and returns its digest. A custom section of that name sets it apart.
fn write_version(project: &Project, name: &str, wasm: &[u8]) -> String {
    let length = name.len() as u8;
    let wasm = [wasm, &[0, length + 1, length], name.as_bytes()].concat();
    project.write(&format!("{name}.wasm"), &wasm);
    hex::encode(Sha256::digest(&wasm))
}

fn unruly(project: &Project, name: &str) -> String {
    write_version(project, name, &fs::read(guest("unruly")).unwrap())
}

/// It compiles at once, and acks each message with no output.
fn silent(project: &Project, name: &str) -> String {
    write_version(project, name, &component("", ""))
}

/// Each host's digest.
fn running(project: &Project, pipeline: &str) -> Vec<Value> {
    let hosts = project.status(pipeline)["hosts"].as_array().unwrap().clone();
    hosts.iter().map(|host| host["handler_digest"].clone()).collect()
}

#[track_caller]
fn wait_until_all_run(project: &Project, digest: &str, hosts: usize) {
    wait_until("every host to run it", || running(project, "p") == vec![digest; hosts]);
}

/// Each digest and its state.
fn versions(project: &Project) -> Vec<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let listed = project.caddis("versions p --json").json();
    listed.iter().map(|it| (text(&it["digest"]), text(&it["state"]))).collect()
}

#[track_caller]
fn assert_versions(project: &Project, expected: &[(&String, &str)]) {
    let expected = expected.iter().map(|(digest, state)| (digest.to_string(), state.to_string()));
    assert_eq!(versions(project), Vec::from_iter(expected));
}

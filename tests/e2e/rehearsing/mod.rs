//! `invoke`, `test` and `diff`, which run handlers and change nothing.

mod cases;
mod diff;
mod invoke;
mod state;

use serde_json::Value;

use crate::support::*;

/// The state of every stream, consumers included.
fn broker_state(rig: &Rig) -> Vec<Value> {
    let streams = rig.nats.api("STREAM.LIST", Value::Null)["streams"].take();
    streams.as_array().unwrap().iter().map(|stream| stream["state"].clone()).collect()
}

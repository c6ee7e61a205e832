//! The consumer patterns. The fault suite has an invariant for those that keep state.

mod acks;
mod adopt;
mod batches;
mod combinations;
mod core;
mod dedupe;
mod ephemeral;
mod order;
mod rate;

use serde_json::Value;

fn sequences(echoes: &[Value]) -> Vec<u64> {
    echoes.iter().map(|echo| echo["seq"].as_u64().unwrap()).collect()
}

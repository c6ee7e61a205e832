//! The keys that `caddis pause --key` has stopped, as the control bucket holds them for a pipeline.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub const MAX_KEYS: usize = 1_000;
pub const MAX_KEY_BYTES: usize = 512;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    keys: BTreeSet<String>,
}

pub fn encode(keys: BTreeSet<String>) -> Bytes {
    serde_json::to_vec(&Stored { version: VERSION, keys }).unwrap_or_default().into()
}

pub fn decode(bytes: &[u8]) -> Option<BTreeSet<String>> {
    let stored: Stored = serde_json::from_slice(bytes).ok()?;
    (stored.version == VERSION).then_some(stored.keys)
}

//! How far a rerun has come, so that one which was cut short can go on.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Id;

/// In the control bucket.
pub fn key(pipeline: &str) -> String {
    format!("rerun.{pipeline}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The hash of what the command asked for.
    pub selection: Id,
    pub run: Id,
    /// Every message before this sequence is queued.
    pub next: u64,
    /// The first sequence that is not selected.
    pub end: u64,
    pub at: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    progress: Progress,
}

impl Progress {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(&Stored { version: 1, progress: self.clone() })
            .unwrap_or_default()
            .into()
    }

    pub fn decode(value: &[u8]) -> Option<Self> {
        let Stored { version, progress } = serde_json::from_slice(value).ok()?;
        (version == 1).then_some(progress)
    }
}

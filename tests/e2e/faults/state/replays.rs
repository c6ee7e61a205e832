//! Replays the dead letters of unlucky runs, and some of them twice.

use async_nats::jetstream::{self, message::StreamMessage};
use serde_json::Value;

use crate::faults::site::Site;
use crate::support::*;

/// Of the newest letters, so many are looked at for copies.
const COPIED_AMONG: u64 = 20;

pub struct Replayer {
    operator: Project,
    nats: Client,
    /// Letters up to here have had their chance to be copied.
    seen: u64,
    pub replays: usize,
    pub restored: usize,
}

impl Replayer {
    pub fn new(site: &Site) -> Self {
        Self {
            operator: site.operator(),
            nats: site.nats.clone(),
            seen: 0,
            replays: 0,
            restored: 0,
        }
    }

    /// Replays all that there are, and stores some again as a backup would, for the next time.
    /// Returns how many it did both to, or `None` if the command failed, as it may in a fault.
    pub fn replay(&mut self) -> Option<usize> {
        let copies = RUNTIME.block_on(self.copy_newest()).unwrap_or_default();
        let run = self.operator.caddis("dlq replay --all --code chance --yes --json");
        let printed: Value = serde_json::from_slice(&run.stdout).unwrap_or_default();
        let replayed = printed["replayed"].as_u64().map(|count| count as usize);
        self.replays += replayed.unwrap_or(0);
        let restored = copies.len();
        let copies =
            copies.into_iter().map(|it| (it.subject.to_string(), it.headers, it.payload.into()));
        self.nats.publish_all_with_headers(copies);
        self.restored += restored;
        Some(replayed.filter(|_| run.code == 0)? + restored)
    }

    async fn copy_newest(&mut self) -> Option<Vec<StreamMessage>> {
        let stream = jetstream::new(self.nats.0.clone()).get_stream("CADDIS_DLQ").await.ok()?;
        let last = stream.cached_info().state.last_sequence;
        let mut copies = Vec::new();
        for sequence in self.seen.max(last.saturating_sub(COPIED_AMONG)) + 1..=last {
            let Ok(mut letter) = stream.get_raw_message(sequence).await else { continue };
            let has = |name, text| letter.headers.get(name).is_some_and(|it| it.as_str() == text);
            // Copies of copies, or of their letters, would never end.
            if has("Caddis-Code", "chance") && has("Caddis-Replays", "0") && !has("Copy", "yes") {
                letter.headers.insert("Copy", "yes");
                copies.push(letter);
            }
        }
        self.seen = last;
        Some(copies)
    }
}

//! Deletes stored messages by their sequences.

use futures_util::{StreamExt as _, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::silence::is_unserved;
use super::{ApiError, Broker};
use crate::model::{Blocker, BlockerKind};

/// A server drops API requests once too many wait.
const AT_ONCE: usize = 256;
const WORTH_A_PURGE: usize = 32;

impl Broker {
    /// Returns false if the message was gone already.
    pub async fn delete_message(&self, stream: &str, sequence: u64) -> Result<bool, Blocker> {
        self.delete_messages(stream, &[sequence]).await.pop().unwrap_or(Ok(false))
    }

    /// For each of these ascending sequences, whether it was this call that deleted the message.
    pub async fn delete_messages(
        &self,
        stream: &str,
        sequences: &[u64],
    ) -> Vec<Result<bool, Blocker>> {
        let mut results: Vec<_> = match self.purge_oldest(stream, sequences).await {
            Ok(purged) => purged.into_iter().map(Ok).collect(),
            Err(blocker) => return vec![Err(blocker); sequences.len()],
        };
        let rest = &sequences[results.len()..];
        let requests: Vec<_> = rest.iter().map(|at| self.ask_to_delete(stream, *at)).collect();
        let answers: Vec<_> = stream::iter(requests).buffered(AT_ONCE).collect().await;
        // Versions differ in how they say that a message is gone, so look.
        let refused = rest.iter().zip(&answers).filter(|(_, it)| matches!(it, Ok(Err(_))));
        let refused: Vec<u64> = refused.map(|(sequence, _)| *sequence).collect();
        let left = self.existing(stream, &refused).await;
        for (sequence, answer) in rest.iter().zip(answers) {
            results.push(match (answer, &left) {
                (Ok(Ok(_)), _) => Ok(true),
                (Err(blocker), _) => Err(blocker),
                (_, Err(blocker)) => Err(blocker.clone()),
                (Ok(Err(error)), Ok(left)) if left.binary_search(sequence).is_ok() => {
                    Err(BlockerKind::Conflict.because(format!(
                        "cannot delete message {sequence} of stream {stream}: {}",
                        error.description
                    )))
                }
                (Ok(Err(_)), Ok(_)) => Ok(false),
            });
        }
        results
    }

    async fn ask_to_delete(
        &self,
        stream: &str,
        sequence: u64,
    ) -> Result<Result<IgnoredAny, ApiError>, Blocker> {
        let request = json!({ "seq": sequence, "no_erase": true });
        self.call_raw(&format!("STREAM.MSG.DELETE.{stream}"), &request).await
    }

    /// One purge takes those of them before which the stream has no other message. It returns a
    /// result for each of these. The server tells only how many it took, so if a rival has taken
    /// some, the count is right but not which.
    async fn purge_oldest(&self, stream: &str, sequences: &[u64]) -> Result<Vec<bool>, Blocker> {
        #[derive(Deserialize)]
        struct Purged {
            #[serde(default)]
            purged: usize,
        }
        if sequences.len() < WORTH_A_PURGE {
            return Ok(Vec::new());
        }
        let info = self.led_stream(stream).await?;
        if info.state.first_seq < sequences[0] || sequences.last() > Some(&info.state.last_seq) {
            return Ok(Vec::new());
        }
        let Some(stored) = self.stored_among(&info, sequences).await? else {
            return Ok(Vec::new());
        };
        let own = stored.iter().take_while(|it| sequences.binary_search(it).is_ok()).count();
        if own < WORTH_A_PURGE {
            return Ok(Vec::new());
        }
        let end = stored[own - 1] + 1;
        match self.call_raw(&format!("STREAM.PURGE.{stream}"), &json!({ "seq": end })).await {
            Ok(Ok(Purged { purged })) => {
                let taken = &stored[..own.min(purged)];
                let covered = sequences.iter().take_while(|it| **it < end);
                Ok(covered.map(|it| taken.binary_search(it).is_ok()).collect())
            }
            // It may have been carried out.
            Err(it) if it.kind == BlockerKind::Broker && !is_unserved(&it) => Err(it),
            _ => Ok(Vec::new()),
        }
    }
}

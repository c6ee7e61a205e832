//! Publishes in bulk, with one inbox for all the confirmations.

use std::time::{Duration, Instant};

use async_nats::{Client, HeaderMap};
use bytes::Bytes;
use futures_util::{FutureExt as _, StreamExt as _};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::PATIENCE;

const AT_ONCE: usize = 500;
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Confirmation {
    /// Absent or 0 unless the message is stored.
    seq: u64,
    error: Option<serde::de::IgnoredAny>,
}

/// Sends a group of messages, and then those of it that were not confirmed, under the same ids.
pub async fn store_all(
    nats: &Client,
    messages: impl IntoIterator<Item = (String, HeaderMap, Vec<u8>)>,
) -> Vec<u64> {
    let (inbox, id) = (format!("{}.", nats.new_inbox()), fastrand::u64(..));
    let mut answers = nats.subscribe(format!("{inbox}*")).await.unwrap();
    let mut messages =
        messages.into_iter().map(|(subject, headers, body)| (subject, headers, Bytes::from(body)));
    let mut sequences = Vec::new();
    loop {
        let mut unconfirmed: Vec<_> =
            (sequences.len()..).zip(messages.by_ref().take(AT_ONCE)).collect();
        if unconfirmed.is_empty() {
            return sequences;
        }
        sequences.resize(sequences.len() + unconfirmed.len(), 0);
        let deadline = Instant::now() + 3 * PATIENCE;
        loop {
            // Late answers to an earlier try must not use up the count of this one.
            while let Some(Some(_)) = answers.next().now_or_never() {}
            for (index, (subject, mut headers, payload)) in unconfirmed.iter().cloned() {
                // A copy of a dead letter needs 32 digits. Others' ids are short, for tests of size limits.
                let id = match headers.is_empty() {
                    true => format!("{id:x}.{index}"),
                    false => format!("{id:016x}{index:016x}"),
                };
                headers.insert("Nats-Msg-Id", id);
                let reply = format!("{inbox}{index}");
                nats.publish_with_reply_and_headers(subject, reply, headers, payload)
                    .await
                    .unwrap();
            }
            for _ in 0..unconfirmed.len() {
                let Ok(Some(answer)) = timeout(ANSWER_WITHIN, answers.next()).await else { break };
                if let Ok(Confirmation { seq: sequence @ 1.., error: None }) =
                    serde_json::from_slice(&answer.payload)
                {
                    sequences[answer.subject[inbox.len()..].parse::<usize>().unwrap()] = sequence;
                }
            }
            unconfirmed.retain(|(index, _)| sequences[*index] == 0);
            if unconfirmed.is_empty() {
                break;
            }
            assert!(Instant::now() < deadline, "no stream stores {}", unconfirmed[0].1.0);
            sleep(Duration::from_millis(100)).await;
        }
    }
}

//! What the broker announces about a stream and a consumer.

use futures_util::{Stream, StreamExt as _};
use jiff::Timestamp;
use serde::Deserialize;

use super::Broker;

/// The fields that Caddis reads, of any advisory.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Advisory {
    pub timestamp: Timestamp,
    pub stream_seq: u64,
    pub deliveries: u32,
    /// The server gives one for what it deletes. Caddis gives none for a term.
    reason: String,
}

pub fn terminated_subject(stream: &str, consumer: &str) -> String {
    format!("$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.{stream}.{consumer}")
}

pub fn max_deliveries_subject(stream: &str, consumer: &str) -> String {
    format!("$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES.{stream}.{consumer}")
}

pub fn stream_deleted_subject(stream: &str) -> String {
    format!("$JS.EVENT.ADVISORY.STREAM.DELETED.{stream}")
}

impl Broker {
    /// The sequences of messages that their stream deleted while they were unacked. In a queue
    /// group, each is told to one host.
    pub fn deleted_messages(
        &self,
        stream: &str,
        consumer: &str,
        queue_group: Option<&str>,
    ) -> impl Stream<Item = u64> + use<> {
        let advisories = read(self.subscribe(&terminated_subject(stream, consumer), queue_group));
        advisories.filter_map(|advisory| {
            std::future::ready(advisory.reason.contains("deleted").then_some(advisory.stream_seq))
        })
    }

    /// The times at which the stream is deleted. A host with no pull open has no other quick way
    /// to learn of that.
    pub fn stream_deletions(&self, stream: &str) -> impl Stream<Item = Timestamp> + use<> {
        read(self.subscribe(&stream_deleted_subject(stream), None))
            .map(|advisory| advisory.timestamp)
    }
}

fn read(messages: super::Subscription) -> impl Stream<Item = Advisory> {
    messages.filter_map(|message| std::future::ready(serde_json::from_slice(&message.payload).ok()))
}

//! Key-value buckets, in the layout that every NATS client uses.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::json;

use super::link::{ANSWER_WITHIN, Request, SharedConnection, Unanswered};
use super::{Broker, Lookup, StoredMessage, StreamInfo};
use crate::config::Connection;
use crate::model::{
    Answer, Blocker, BlockerKind, CapabilityError, Header, KeyValue, KvEntry, KvExpect, Refusal,
    Route, Write, headers,
};

#[derive(Clone)]
pub struct Buckets {
    pub broker: Broker,
    connection: Arc<SharedConnection>,
    has_small_values: bool,
}

pub fn bucket_stream(bucket: &str) -> String {
    format!("KV_{bucket}")
}

pub fn key_subject(bucket: &str, key: &str) -> String {
    ["$KV.", bucket, ".", key].concat()
}

/// In another domain or account, writes travel under the API's prefix.
pub fn write_subject(api_prefix: &str, bucket: &str, key: &str) -> String {
    match api_prefix {
        Connection::DEFAULT_API_PREFIX => key_subject(bucket, key),
        prefix => format!("{prefix}.{}", key_subject(bucket, key)),
    }
}

/// Why a key was not written.
#[derive(Debug)]
pub enum Unwritten {
    /// Its revision is not the one that was expected.
    Conflict,
    Refused(Refusal),
}

impl Unwritten {
    /// For the host's own keys, which have nowhere else to go. `None` is a conflict.
    pub fn into_blocker(self) -> Option<Blocker> {
        match self {
            Self::Conflict => None,
            Self::Refused(Refusal::ForNow(blocker)) => Some(blocker),
            Self::Refused(Refusal::Never(reason)) => Some(BlockerKind::Full.because(reason)),
        }
    }
}

/// Reads the reply to a change.
pub(super) fn revision(reply: Result<Bytes, Unanswered>, bucket: &str) -> Result<u64, Unwritten> {
    let keys = || key_subject(bucket, "*");
    match reply.map_or_else(|why| Answer::unanswered(why, &keys()), |reply| Answer::read(&reply)) {
        Answer::Stored(revision, _) => Ok(revision),
        Answer::Conflict => Err(Unwritten::Conflict),
        answer => answer.into_result(&keys()).map_err(Unwritten::Refused),
    }
}

fn unavailable(blocker: Blocker) -> CapabilityError {
    CapabilityError::Unavailable(blocker.detail)
}

/// A deleted or expired key leaves a marker.
pub fn is_marker(message: &StoredMessage) -> bool {
    marks_deletion(&headers::parse(&message.header_block).unwrap_or_default())
}

pub(super) fn marks_deletion(headers: &[Header]) -> bool {
    matches!(headers::find(headers, headers::KV_OPERATION), Some("DEL" | "PURGE"))
        || headers::find(headers, headers::MARKER_REASON).is_some()
}

impl Buckets {
    /// For the control bucket, whose leases and pauses must not wait behind outputs.
    pub fn control(broker: Broker) -> Self {
        Self { connection: broker.0.pool.control.clone(), has_small_values: true, broker }
    }

    /// For a table of dedupe keys, which are small and many.
    pub fn dedupe(broker: Broker) -> Self {
        Self { has_small_values: true, ..Self::bulk(broker) }
    }

    /// For buckets whose values may be large.
    pub fn bulk(broker: Broker) -> Self {
        Self { connection: broker.0.pool.bulk.clone(), has_small_values: false, broker }
    }

    pub(super) async fn last(
        &self,
        bucket: &str,
        key: &str,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let (stream, subject) = (&bucket_stream(bucket), &key_subject(bucket, key));
        match self.has_small_values {
            true => {
                self.broker.read_by_api(&self.connection, stream, Lookup::Last { subject }).await
            }
            false => self.broker.stored_message(stream, Lookup::Last { subject }).await,
        }
    }

    /// Whether a key has a value or a marker. The server counts a read of an absent key as an error
    /// and announces it, so a key that is polled and usually absent is looked for first.
    pub async fn has_entry(&self, bucket: &str, key: &str) -> Result<bool, Blocker> {
        // Asks for every key of its kind, which is then one question for all pipelines.
        let kind = key.rsplit_once('.').map_or(key.into(), |(kind, _)| format!("{kind}.*"));
        let (stream, filter) =
            (bucket_stream(bucket), json!({ "subjects_filter": key_subject(bucket, &kind) }));
        let info =
            self.broker.call::<StreamInfo>(&format!("STREAM.INFO.{stream}"), &filter).await?;
        let missing = || BlockerKind::Missing.because(format!("bucket `{bucket}` does not exist"));
        Ok(info.ok_or_else(missing)?.state.subjects.contains_key(&key_subject(bucket, key)))
    }

    /// By the clock of the server that leads the bucket.
    pub async fn time(&self, bucket: &str) -> Result<Timestamp, Blocker> {
        Ok(self.broker.led_stream(&bucket_stream(bucket)).await?.ts)
    }

    async fn publish(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        after: Option<u64>,
    ) -> Result<u64, Unwritten> {
        let write = self.change(Vec::new(), bucket, key, value, after);
        let most = self.broker.max_readable(&key_subject(bucket, key));
        let most = most.saturating_sub(headers::block_len(&write.headers));
        if write.payload.len() > most {
            return Err(Unwritten::Refused(Refusal::Never(format!(
                "the value has {} bytes, and the broker takes {most}",
                write.payload.len()
            ))));
        }
        revision(self.send(&write).reply(ANSWER_WITHIN).await, bucket)
    }

    /// No value deletes the key. `after` is the revision that it must have, or 0 for none.
    pub(super) fn change(
        &self,
        mut headers: Vec<Header>,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        after: Option<u64>,
    ) -> Write {
        headers.extend(value.is_none().then(|| Header::new(headers::KV_OPERATION, "DEL")));
        headers.extend(
            after.map(|revision| {
                Header::new(headers::EXPECTED_LAST_ON_SUBJECT, revision.to_string())
            }),
        );
        let subject = write_subject(&self.broker.settings().api_prefix, bucket, key);
        Write::new(subject, headers, value.unwrap_or_default(), Route::Stored)
    }

    pub(super) fn send(&self, change: &Write) -> Request {
        self.connection.request(change)
    }

    pub async fn entry(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, Blocker> {
        let live = self.last(bucket, key).await?.filter(|message| !is_marker(message));
        Ok(live
            .map(|message| KvEntry { value: message.payload.into(), revision: message.sequence }))
    }

    /// No value deletes the key.
    pub async fn put(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<u64, Unwritten> {
        match expect {
            KvExpect::Anything => self.publish(bucket, key, value, None).await,
            KvExpect::Revision(revision) => self.publish(bucket, key, value, Some(revision)).await,
            KvExpect::Absent => match self.publish(bucket, key, value.clone(), Some(0)).await {
                Err(Unwritten::Conflict) => {
                    match self
                        .last(bucket, key)
                        .await
                        .map_err(|blocker| Unwritten::Refused(Refusal::ForNow(blocker)))?
                    {
                        Some(found) if !is_marker(&found) => Err(Unwritten::Conflict),
                        marker => {
                            self.publish(
                                bucket,
                                key,
                                value,
                                Some(marker.map_or(0, |marker| marker.sequence)),
                            )
                            .await
                        }
                    }
                }
                result => result,
            },
        }
    }
}

#[async_trait]
impl KeyValue for Buckets {
    async fn get(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, CapabilityError> {
        let (broker, from_leader) = (&self.broker, self.entry(bucket, key));
        broker.0.key_reads.read(broker, bucket, key, from_leader).await.map_err(unavailable)
    }

    async fn write(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<u64, CapabilityError> {
        self.put(bucket, key, value, expect).await.map_err(|unwritten| match unwritten {
            Unwritten::Conflict => CapabilityError::Conflict,
            Unwritten::Refused(Refusal::ForNow(blocker)) => unavailable(blocker),
            Unwritten::Refused(Refusal::Never(reason)) => CapabilityError::Invalid(reason),
        })
    }
}

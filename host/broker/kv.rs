//! Key-value buckets, in the layout that every NATS client uses.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::link::{ANSWER_WITHIN, SharedConnection};
use super::{Broker, Lookup, PendingWrite, StoredMessage};
use crate::config::Connection;
use crate::model::{
    Answer, Blocker, CapabilityError, Header, KeyValue, KvEntry, KvExpect, Refusal, Route, Write,
    headers,
};

const OPERATION: &str = "KV-Operation";

#[derive(Clone)]
pub struct Buckets {
    pub broker: Broker,
    connection: Arc<SharedConnection>,
}

pub fn bucket_stream(bucket: &str) -> String {
    format!("KV_{bucket}")
}

pub fn key_subject(bucket: &str, key: &str) -> String {
    format!("$KV.{bucket}.{key}")
}

/// In another domain or account, writes travel under the API's prefix.
pub fn write_subject(api_prefix: &str, bucket: &str, key: &str) -> String {
    match api_prefix {
        Connection::DEFAULT_API_PREFIX => key_subject(bucket, key),
        prefix => format!("{prefix}.{}", key_subject(bucket, key)),
    }
}

fn unavailable(blocker: Blocker) -> CapabilityError {
    CapabilityError::Unavailable(blocker.detail)
}

/// A deleted or expired key leaves a marker.
pub fn is_marker(message: &StoredMessage) -> bool {
    let headers = headers::parse(&message.header_block).unwrap_or_default();
    matches!(headers::find(&headers, OPERATION), Some("DEL" | "PURGE"))
        || headers::find(&headers, "Nats-Marker-Reason").is_some()
}

impl Buckets {
    /// For the control bucket, whose leases and pauses must not wait behind outputs.
    pub fn control(broker: Broker) -> Self {
        Self { connection: broker.0.pool.control.clone(), broker }
    }

    /// For buckets whose values may be large or many.
    pub fn bulk(broker: Broker) -> Self {
        Self { connection: broker.0.pool.bulk.clone(), broker }
    }

    pub(super) async fn last(
        &self,
        bucket: &str,
        key: &str,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.broker
            .stored_message_on(
                &self.connection,
                &bucket_stream(bucket),
                Lookup::Last { subject: &key_subject(bucket, key) },
            )
            .await
    }

    async fn publish(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        after: Option<u64>,
    ) -> Result<u64, CapabilityError> {
        self.publish_with(Vec::new(), bucket, key, value, after).await
    }

    /// No value deletes the key. `after` is the revision that it must have, or 0 for none.
    pub(super) async fn publish_with(
        &self,
        mut headers: Vec<Header>,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        after: Option<u64>,
    ) -> Result<u64, CapabilityError> {
        headers.extend(value.is_none().then(|| Header::new(OPERATION, "DEL")));
        headers.extend(
            after.map(|revision| {
                Header::new(headers::EXPECTED_LAST_ON_SUBJECT, revision.to_string())
            }),
        );
        let value = value.unwrap_or_default();
        let most = self.connection.max_payload().saturating_sub(headers::block_len(&headers));
        if value.len() > most {
            return Err(CapabilityError::Invalid(format!(
                "the value has {} bytes, and the broker takes {most}",
                value.len()
            )));
        }
        let subject = write_subject(&self.broker.settings().api_prefix, bucket, key);
        let write = Write::new(subject, headers, value, Route::Stored);
        let answer = PendingWrite::start(&self.connection, &write).answer(ANSWER_WITHIN).await;
        if matches!(answer, Answer::Conflict) {
            return Err(CapabilityError::Conflict);
        }
        answer.into_result(&key_subject(bucket, "*")).map_err(|refusal| match refusal {
            Refusal::ForNow(blocker) => unavailable(blocker),
            Refusal::Never(reason) => CapabilityError::Invalid(reason),
        })
    }
}

#[async_trait]
impl KeyValue for Buckets {
    async fn get(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, CapabilityError> {
        let live = self
            .last(bucket, key)
            .await
            .map_err(unavailable)?
            .filter(|message| !is_marker(message));
        Ok(live
            .map(|message| KvEntry { value: message.payload.into(), revision: message.sequence }))
    }

    async fn write(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<u64, CapabilityError> {
        match expect {
            KvExpect::Anything => self.publish(bucket, key, value, None).await,
            KvExpect::Revision(revision) => self.publish(bucket, key, value, Some(revision)).await,
            KvExpect::Absent => match self.publish(bucket, key, value.clone(), Some(0)).await {
                Err(CapabilityError::Conflict) => {
                    match self.last(bucket, key).await.map_err(unavailable)? {
                        Some(found) if !is_marker(&found) => Err(CapabilityError::Conflict),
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

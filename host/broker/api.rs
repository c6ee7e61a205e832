//! Calls to the JetStream API.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_nats::jetstream::ErrorCode;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::Broker;
use super::link::{ANSWER_WITHIN, SharedConnection, Unanswered};
use super::resources::{ConsumerInfo, StreamInfo, limit};
use crate::model::{
    Blocker, BlockerKind, Message, Position, Route, SizeLimits, StreamLimit, Write,
};

const NOT_FOUND: [ErrorCode; 3] =
    [ErrorCode::STREAM_NOT_FOUND, ErrorCode::CONSUMER_NOT_FOUND, ErrorCode::NO_MESSAGE_FOUND];
/// No leader, or no quorum, for now.
const TEMPORARY: [ErrorCode; 5] = [
    ErrorCode::CLUSTER_INCOMPLETE,
    ErrorCode::CLUSTER_NO_PEERS,
    ErrorCode::CLUSTER_NOT_AVAILABLE,
    ErrorCode::CLUSTER_NOT_LEADER,
    ErrorCode::STREAM_OFFLINE,
];

/// What any reply of JetStream may hold.
#[derive(Deserialize)]
pub struct Envelope {
    pub error: Option<ApiError>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ApiError {
    #[serde(default)]
    pub err_code: ErrorCode,
    #[serde(default)]
    pub description: String,
}

/// Which stored message to fetch.
#[derive(Clone, Copy, Debug)]
pub enum Lookup<'a> {
    Sequence(u64),
    Last {
        subject: &'a str,
    },
    /// The first one that matches, at or after a sequence.
    Next {
        filter: &'a str,
        from: u64,
    },
}

#[derive(Clone, Debug)]
pub struct StoredMessage {
    pub sequence: u64,
    pub stored_at: Timestamp,
    pub subject: String,
    pub header_block: Bytes,
    pub payload: Bytes,
}

impl StoredMessage {
    pub fn into_message(self, stream: &str, attempt: u32) -> Message {
        let stored_at_ns = self.stored_at.as_nanosecond().try_into().unwrap_or(0);
        let position = Position { stream: stream.into(), sequence: self.sequence, stored_at_ns };
        Message::decode(
            Some(position),
            attempt,
            self.subject.as_bytes(),
            self.header_block,
            self.payload,
        )
    }
}

pub(super) fn no_responders() -> Blocker {
    BlockerKind::Broker.because(
        "JetStream does not answer: start nats-server with -js, enable JetStream for the account, \
         or check `domain` and `api_prefix` under [nats]",
    )
}

impl Broker {
    /// `Ok(None)` means that what the call names does not exist.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &Value,
    ) -> Result<Option<T>, Blocker> {
        match self.call_raw(call, body).await? {
            Ok(answer) => Ok(Some(answer)),
            Err(error) if NOT_FOUND.contains(&error.err_code) => Ok(None),
            Err(error) => Err(BlockerKind::Broker
                .because(format!("the broker refused {call}: {}", error.description))),
        }
    }

    /// The inner error is the broker's considered answer; the outer one may pass.
    pub(super) async fn call_raw<T: DeserializeOwned>(
        &self,
        call: &str,
        body: &Value,
    ) -> Result<Result<T, ApiError>, Blocker> {
        let pool = &self.0.pool;
        // A stored message may be large.
        let connection = if call.starts_with("STREAM.MSG.") { &pool.bulk } else { &pool.control };
        self.call_on(connection, call, body).await
    }

    async fn call_on<T: DeserializeOwned>(
        &self,
        connection: &Arc<SharedConnection>,
        call: &str,
        body: &Value,
    ) -> Result<Result<T, ApiError>, Blocker> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let request = Write::new(self.api_subject(call), Vec::new(), body, Route::Stored);
        let answer = connection.request(&request).reply(ANSWER_WITHIN).await;
        let answer = answer.map_err(|why| match why {
            Unanswered::NoResponders => no_responders(),
            why => why.explain(&request.subject),
        })?;
        let unreadable = |error| {
            BlockerKind::Broker.because(format!("the answer to {call} is unreadable: {error}"))
        };
        match serde_json::from_slice::<Envelope>(&answer).map_err(unreadable)?.error {
            Some(error) if TEMPORARY.contains(&error.err_code) => Err(BlockerKind::Broker
                .because(format!("JetStream is not ready: {}", error.description))),
            Some(error) => Ok(Err(error)),
            None => serde_json::from_slice(&answer).map(Ok).map_err(unreadable),
        }
    }

    pub async fn stream(&self, name: &str) -> Result<Option<StreamInfo>, Blocker> {
        self.call(&format!("STREAM.INFO.{name}"), &Value::Null).await
    }

    pub async fn consumer(
        &self,
        stream: &str,
        name: &str,
    ) -> Result<Option<ConsumerInfo>, Blocker> {
        let call = format!("CONSUMER.INFO.{stream}.{name}");
        let Some(info) = self.call::<ConsumerInfo>(&call, &Value::Null).await? else {
            return Ok(None);
        };
        // A node that has just restarted, or that knows no leader, answers with counts that are wrong.
        let is_clustered = self.0.is_clustered.fetch_or(info.cluster.is_some(), Relaxed);
        match info.cluster.as_ref().map_or(is_clustered, |cluster| cluster.leader.is_empty()) {
            true => Err(BlockerKind::Broker
                .because(format!("consumer `{name}` of stream {stream} has no leader"))),
            false => Ok(Some(info)),
        }
    }

    /// A stream's state, with the sequences that are missing from its middle.
    pub async fn stream_with_gaps(&self, name: &str) -> Result<Option<StreamInfo>, Blocker> {
        self.call(&format!("STREAM.INFO.{name}"), &json!({ "deleted_details": true })).await
    }

    /// How many messages a stream has on each subject that matches.
    pub async fn count_by_subject(
        &self,
        stream: &str,
        filter: &str,
    ) -> Result<BTreeMap<String, u64>, Blocker> {
        let info = self
            .call::<StreamInfo>(
                &format!("STREAM.INFO.{stream}"),
                &json!({ "subjects_filter": filter }),
            )
            .await?;
        Ok(info.map(|info| info.state.subjects).unwrap_or_default())
    }

    /// The streams that store any subject which matches.
    pub async fn stream_names(&self, filter: &str) -> Result<Vec<String>, Blocker> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let names = self.call::<Names>("STREAM.NAMES", &json!({ "subject": filter })).await?;
        Ok(names.and_then(|names| names.streams).unwrap_or_default())
    }

    pub async fn streams_storing(&self, filter: &str) -> Result<Vec<StreamInfo>, Blocker> {
        let mut streams = Vec::new();
        for name in self.stream_names(filter).await? {
            streams.extend(self.stream(&name).await?);
        }
        Ok(streams)
    }

    /// The streams that store any subject of these filters.
    pub async fn streams_behind(
        &self,
        filters: &[impl AsRef<str>],
    ) -> Result<Vec<StreamInfo>, Blocker> {
        let mut streams = Vec::new();
        for filter in filters {
            streams.extend(self.streams_storing(filter.as_ref()).await?);
        }
        Ok(streams)
    }

    /// Leaves out the streams' limits if they cannot be learnt.
    pub async fn size_limits(&self, filters: &[impl AsRef<str>]) -> SizeLimits {
        self.limits_of(&self.streams_behind(filters).await.unwrap_or_default())
    }

    pub fn limits_of(&self, streams: &[StreamInfo]) -> SizeLimits {
        let limits = streams.iter().filter_map(|StreamInfo { config, .. }| {
            let (max_message_bytes, max_bytes) =
                (limit(config.max_msg_size), limit(config.max_bytes));
            max_message_bytes.or(max_bytes).map(|_| StreamLimit {
                stream: config.name.clone(),
                subjects: config.subjects.clone(),
                max_message_bytes,
                max_bytes,
            })
        });
        SizeLimits { max_payload: self.max_payload(), streams: limits.collect() }
    }

    /// Asks the stream's leader, so the answer is never stale, and takes the bytes as they are.
    pub async fn stored_message(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.stored_message_on(&self.0.pool.bulk, stream, lookup).await
    }

    pub(super) async fn stored_message_on(
        &self,
        connection: &Arc<SharedConnection>,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        #[derive(Deserialize)]
        struct Answer {
            message: Encoded,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Encoded {
            seq: u64,
            time: Timestamp,
            subject: String,
            hdrs: String,
            data: String,
        }
        let query = match lookup {
            Lookup::Sequence(sequence) => json!({ "seq": sequence }),
            Lookup::Last { subject } => json!({ "last_by_subj": subject }),
            Lookup::Next { filter, from } => json!({ "next_by_subj": filter, "seq": from }),
        };
        let message = match self
            .call_on::<Answer>(connection, &format!("STREAM.MSG.GET.{stream}"), &query)
            .await?
        {
            Ok(answer) => answer.message,
            Err(error) if error.err_code == ErrorCode::NO_MESSAGE_FOUND => return Ok(None),
            Err(error) => {
                let kind = if error.err_code == ErrorCode::STREAM_NOT_FOUND {
                    BlockerKind::Missing
                } else {
                    BlockerKind::Broker
                };
                return Err(kind
                    .because(format!("cannot read from stream {stream}: {}", error.description)));
            }
        };
        let decode = |text: &str| {
            let bytes = BASE64_STANDARD.decode(text).map(Bytes::from);
            bytes.map_err(|error| {
                BlockerKind::Broker.because(format!("a message of {stream} is unreadable: {error}"))
            })
        };
        Ok(Some(StoredMessage {
            sequence: message.seq,
            stored_at: message.time,
            subject: message.subject,
            header_block: decode(&message.hdrs)?,
            payload: decode(&message.data)?,
        }))
    }

    /// Returns false if the message was gone already.
    pub async fn delete_message(&self, stream: &str, sequence: u64) -> Result<bool, Blocker> {
        let refusal = self
            .call_raw::<IgnoredAny>(
                &format!("STREAM.MSG.DELETE.{stream}"),
                &json!({ "seq": sequence, "no_erase": true }),
            )
            .await?;
        // Versions differ in how they say that, so look.
        match refusal {
            Err(error)
                if self.stored_message(stream, Lookup::Sequence(sequence)).await?.is_some() =>
            {
                Err(BlockerKind::Conflict.because(format!(
                    "cannot delete message {sequence} of stream {stream}: {}",
                    error.description
                )))
            }
            answer => Ok(answer.is_ok()),
        }
    }

    /// Deletes the messages that match, or those of them with a sequence below `before`.
    pub async fn purge(
        &self,
        stream: &str,
        filter: &str,
        before: Option<u64>,
    ) -> Result<(), Blocker> {
        let request = json!({ "filter": filter, "seq": before.unwrap_or(0) });
        self.call::<IgnoredAny>(&format!("STREAM.PURGE.{stream}"), &request).await.map(drop)
    }

    pub async fn delete_consumer(&self, stream: &str, name: &str) -> Result<(), Blocker> {
        self.call::<IgnoredAny>(&format!("CONSUMER.DELETE.{stream}.{name}"), &Value::Null)
            .await
            .map(drop)
    }
}

//! Calls to the JetStream API.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_nats::jetstream::ErrorCode;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::link::{ANSWER_WITHIN, SharedConnection};
use super::provision::OutputStream;
use super::resources::{ConsumerInfo, StreamInfo, StreamState, limit};
use super::{Broker, silence};
use crate::config::Connection;
use crate::model::{Blocker, BlockerKind, Route, SizeLimits, StreamLimit, Write};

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

/// How the calls begin that change nothing.
const QUESTIONS: [&str; 6] =
    ["INFO", "STREAM.INFO.", "STREAM.NAMES", "STREAM.LIST", "CONSUMER.INFO.", "CONSUMER.LIST."];

/// Enough for the longest of Caddis's own, with its count.
const BYTES_OF_A_SUBJECT: u64 = 160;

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

fn parse<T: DeserializeOwned>(call: &str, answer: &[u8]) -> Result<Result<T, ApiError>, Blocker> {
    let unreadable =
        |error| BlockerKind::Broker.because(format!("the answer to {call} is unreadable: {error}"));
    match serde_json::from_slice::<Envelope>(answer).map_err(unreadable)?.error {
        Some(error) if TEMPORARY.contains(&error.err_code) => {
            Err(BlockerKind::Broker
                .because(format!("JetStream is not ready: {}", error.description)))
        }
        Some(error) => Ok(Err(error)),
        None => serde_json::from_slice(answer).map(Ok).map_err(unreadable),
    }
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
        let (pool, queue) = (&self.0.pool, &self.0.api_queue);
        // A stored message may be large.
        if call.starts_with("STREAM.MSG.") {
            return self.call_on(&pool.bulk, call, body).await;
        }
        let sending = self.send(&pool.control, call, body);
        let answer = match QUESTIONS.iter().any(|question| call.starts_with(question)) {
            true => queue.ask(format!("{call} {body}"), sending).await,
            false => queue.send(sending).await,
        };
        parse(call, &answer?)
    }

    /// Never waits behind other calls.
    pub(super) async fn call_on<T: DeserializeOwned>(
        &self,
        connection: &Arc<SharedConnection>,
        call: &str,
        body: &Value,
    ) -> Result<Result<T, ApiError>, Blocker> {
        parse(call, &self.send(connection, call, body).await?)
    }

    /// Nothing goes out until the result is awaited.
    fn send(
        &self,
        connection: &Arc<SharedConnection>,
        call: &str,
        body: &Value,
    ) -> impl Future<Output = Result<Bytes, Blocker>> + use<> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let request = Write::new(self.api_subject(call), Vec::new(), body, Route::Stored);
        let (connection, dialer) = (connection.clone(), self.0.dialer.clone());
        async move {
            let answer = connection.request(&request).reply(ANSWER_WITHIN).await;
            answer.map_err(|why| silence::explain(&dialer, why, &request.subject))
        }
    }

    /// The JetStream domain that this process works in: empty for none, and `None` if the account
    /// may not ask and the config does not say.
    pub async fn domain(&self) -> Result<Option<&str>, Blocker> {
        #[derive(Deserialize)]
        struct Account {
            #[serde(default)]
            domain: String,
        }
        let ask = async || {
            let prefix = &self.settings().api_prefix;
            if let Some(stated) = self.settings().stated_domain() {
                return Ok(Some(stated.to_owned()));
            }
            let server = self.0.dialer.server();
            if server.jetstream
                && prefix == Connection::DEFAULT_API_PREFIX
                && server.domain.is_empty()
            {
                return Ok(Some(String::new()));
            }
            // An import may leave this call out, and then nobody answers it.
            match self.call::<Account>("INFO", &Value::Null).await {
                Err(blocker)
                    if self.trouble().is_some()
                        || blocker.kind == BlockerKind::Broker
                            && prefix == Connection::DEFAULT_API_PREFIX =>
                {
                    Err(blocker)
                }
                answer => Ok(answer.ok().flatten().map(|account| account.domain)),
            }
        };
        Ok(self.0.domain.get_or_try_init(ask).await?.as_deref())
    }

    pub async fn stream(&self, name: &str) -> Result<Option<StreamInfo>, Blocker> {
        let info = self.call(&format!("STREAM.INFO.{name}"), &Value::Null).await?;
        Ok(info.map(|info: StreamInfo| {
            let is_far = self.is_far(&info);
            self.0.has_far_streams.fetch_or(is_far, Relaxed);
            StreamInfo { is_far, ..info }
        }))
    }

    /// As far as the consumers that it has read show.
    pub(super) fn is_clustered(&self) -> bool {
        self.0.is_clustered.load(Relaxed)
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
        let digits = |state: &StreamState| u64::from(state.last_seq.max(1).ilog10()) + 2;
        self.check_list(name, "gaps", |state| state.num_deleted.saturating_mul(digits(state)))
            .await?;
        self.call(&format!("STREAM.INFO.{name}"), &json!({ "deleted_details": true })).await
    }

    /// Refuses to ask for a list of about `bytes` if a leaf link would close on it.
    async fn check_list(
        &self,
        stream: &str,
        what: &str,
        bytes: impl Fn(&StreamState) -> u64,
    ) -> Result<(), Blocker> {
        let is_too_long = |info: StreamInfo| {
            info.is_far && bytes(&info.state) > self.max_payload() as u64 / 8 * 7
        };
        if self.may_be_beyond_leaf() && self.stream(stream).await?.is_some_and(is_too_long) {
            return Err(BlockerKind::Conflict.because(format!(
                "stream {stream} has too many {what} to list in one message, and a leaf link \
                 carries none over max_payload; raise max_payload, or connect to a server of the \
                 stream's own domain and leave out `domain`"
            )));
        }
        Ok(())
    }

    /// Whether [`Self::count_by_subject`] would still work with a good many more.
    pub(super) async fn can_list_more_subjects(&self, stream: &str) -> Result<bool, Blocker> {
        let bytes = |state: &StreamState| state.num_subjects.saturating_mul(BYTES_OF_A_SUBJECT * 2);
        match self.check_list(stream, "subjects", bytes).await {
            Err(blocker) if blocker.kind == BlockerKind::Conflict => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// How many messages a stream has on each subject that matches.
    pub async fn count_by_subject(
        &self,
        stream: &str,
        filter: &str,
    ) -> Result<BTreeMap<String, u64>, Blocker> {
        self.count_by_short_subject(stream, filter, BYTES_OF_A_SUBJECT).await
    }

    /// For subjects that are known to take at most `bytes` each in the list.
    pub(super) async fn count_by_short_subject(
        &self,
        stream: &str,
        filter: &str,
        bytes: u64,
    ) -> Result<BTreeMap<String, u64>, Blocker> {
        self.check_list(stream, "subjects", |state| state.num_subjects.saturating_mul(bytes))
            .await?;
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

    /// Leaves out the streams' limits if they cannot be learnt.
    pub async fn size_limits(&self, filters: &[impl AsRef<str>]) -> SizeLimits {
        let mut streams = Vec::new();
        for filter in filters {
            for name in self.stream_names(filter.as_ref()).await.unwrap_or_default() {
                let found = self.stream(&name).await.unwrap_or_default();
                streams.extend(found.map(|info| OutputStream { info, read: None }));
            }
        }
        self.limits_of(&streams)
    }

    pub fn limits_of(&self, streams: &[OutputStream]) -> SizeLimits {
        let limits = streams.iter().filter_map(|OutputStream { info, read }| {
            let config = &info.config;
            let (max_message_bytes, max_bytes) =
                (limit(config.max_msg_size), limit(config.max_bytes));
            (max_message_bytes.or(max_bytes).is_some() || read.is_some()).then(|| StreamLimit {
                stream: config.name.clone(),
                subjects: config.subjects.clone(),
                max_message_bytes,
                max_bytes,
                read: read.clone(),
            })
        });
        SizeLimits { max_payload: self.max_payload(), streams: limits.collect() }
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

    /// Deletes the messages that match, and returns how many there were.
    pub async fn purge_count(&self, stream: &str, filter: &str) -> Result<u64, Blocker> {
        let (call, request) = (format!("STREAM.PURGE.{stream}"), json!({ "filter": filter }));
        let answer = self.call::<Value>(&call, &request).await?;
        Ok(answer.and_then(|answer| answer["purged"].as_u64()).unwrap_or(0))
    }

    pub async fn delete_consumer(&self, stream: &str, name: &str) -> Result<(), Blocker> {
        self.call::<IgnoredAny>(&format!("CONSUMER.DELETE.{stream}.{name}"), &Value::Null)
            .await
            .map(drop)
    }
}

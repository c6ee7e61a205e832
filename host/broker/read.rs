//! Reads one stored message.
//!
//! The API gives the leader's answer, but in base64. A leaf link closes on a message above
//! `max_payload`, so where one may lie between, a message that may be large is read in its own bytes:
//! by direct get, or through a consumer that is made for the purpose.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use futures_util::StreamExt as _;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::link::{ANSWER_WITHIN, Received, SharedConnection, Unanswered};
use super::pull::{parse_ack_subject, pull_call};
use super::resources::{OWNER, limit, nanoseconds};
use super::{Broker, Notice, StreamInfo};
use crate::config::{Connection, Retention};
use crate::model::{Blocker, BlockerKind, Message, Position, Route, Write, subject};

/// What a direct get adds to a message is less than this and its subject.
const DIRECT_HEADERS: usize = 400;
/// The API's answer also holds the subject, whose every byte may be escaped.
const ENVELOPE: usize = 8 << 10;
const READERS_AT_ONCE: usize = 4;
/// The server deletes a reader that its host did not.
const READER_LASTS: Duration = Duration::from_secs(3);
const WAY_LASTS: Duration = Duration::from_secs(10);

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

impl Lookup<'_> {
    fn query(self) -> Value {
        match self {
            Self::Sequence(sequence) => json!({ "seq": sequence }),
            Self::Last { subject } => json!({ "last_by_subj": subject }),
            Self::Next { filter, from } => json!({ "next_by_subj": filter, "seq": from }),
        }
    }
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
    pub fn position(&self, stream: &str) -> Position {
        let stored_at_ns = self.stored_at.as_nanosecond().try_into().unwrap_or(0);
        Position { stream: stream.into(), sequence: self.sequence, stored_at_ns }
    }

    pub fn into_message(self, stream: &str, attempt: u32) -> Message {
        let position = Some(self.position(stream));
        Message::decode(position, attempt, self.subject.as_bytes(), self.header_block, self.payload)
    }

    /// The server puts its own headers after the message's, which may be any bytes.
    fn from_direct(Received { header_block, payload, .. }: Received) -> Option<Self> {
        const FIRST: &[u8] = b"Nats-Stream: ";
        let at = (0..header_block.len()).rfind(|at| header_block[*at..].starts_with(FIRST))?;
        let added = String::from_utf8_lossy(&header_block[at..]);
        let field = |name: &str| added.lines().find_map(|line| line.strip_prefix(name));
        Some(Self {
            sequence: field("Nats-Sequence: ")?.parse().ok()?,
            stored_at: field("Nats-Time-Stamp: ")?.parse().ok()?,
            subject: field("Nats-Subject: ")?.into(),
            header_block: match &header_block[..at] {
                b"NATS/1.0\r\n" => Bytes::new(),
                own => [own, b"\r\n"].concat().into(),
            },
            payload,
        })
    }

    fn from_delivery(
        Received { subject, reply, header_block, payload, .. }: Received,
    ) -> Option<Self> {
        let [_, sequence, _, stored_at_ns] = parse_ack_subject(reply?.as_bytes())?;
        let stored_at = Timestamp::from_nanosecond(stored_at_ns.into()).ok()?;
        Some(Self { sequence, stored_at, subject, header_block, payload })
    }
}

/// How to read a stream that may be beyond a leaf link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Api,
    Direct { has_replicas: bool },
    Reader { has_replicas: bool },
}

pub(super) struct Reads {
    /// By stream, with the time until which it holds.
    ways: Mutex<HashMap<String, (Way, Instant)>>,
    warned: Mutex<HashSet<String>>,
    readers: Semaphore,
}

impl Default for Reads {
    fn default() -> Self {
        Self {
            ways: Mutex::default(),
            warned: Mutex::default(),
            readers: Semaphore::new(READERS_AT_ONCE),
        }
    }
}

/// The API calls with which a host reads a stream in another domain, beside `STREAM.MSG.GET`.
pub fn raw_read_calls(stream: &str, is_direct: bool) -> Vec<String> {
    let mut calls = vec![format!("STREAM.INFO.{stream}"), format!("DIRECT.GET.{stream}")];
    if !is_direct {
        let delete = format!("CONSUMER.DELETE.{stream}.*");
        calls.extend([format!("CONSUMER.CREATE.{stream}"), pull_call(stream, "*"), delete]);
    }
    calls
}

impl Broker {
    /// Takes the bytes as they are. The answer is never older than the leader's was at the call,
    /// except that a replica may still show a large message that has just been deleted.
    pub async fn stored_message(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.read(stream, lookup, false).await
    }

    /// Where a message is and when it was stored, for which its payload need not travel.
    pub async fn stored_position(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<Position>, Blocker> {
        Ok(self.read(stream, lookup, true).await?.map(|stored| stored.position(stream)))
    }

    /// When the first message that matches, at or after `from`, was stored. It is for figures that
    /// can be left out, so it fails where every way to read might cut a leaf link.
    pub async fn first_stored_at(
        &self,
        stream: &str,
        filter: &str,
        from: u64,
    ) -> Result<Option<Timestamp>, Blocker> {
        let lookup = Lookup::Next { filter, from };
        let info = if self.may_be_beyond_leaf() { self.stream(stream).await? } else { None };
        let found = match &info {
            Some(info) if info.config.retention == Retention::Workqueue => {
                let StreamInfo { config, state, .. } = info;
                let is_first = state.messages > 0 && from <= state.first_seq;
                if is_first && state.first_ts > Timestamp::UNIX_EPOCH && matches_all(filter, info) {
                    return Ok(Some(state.first_ts));
                }
                if self.fits_in_base64(largest(info)) {
                    self.read_by_api(&self.0.pool.bulk, stream, lookup).await?
                } else if allows_direct(info)
                    && largest(info).saturating_add(ENVELOPE) <= self.max_payload()
                {
                    self.read_directly(stream, lookup).await?
                } else {
                    let why = format!("a read of work queue {} might cut a leaf link", config.name);
                    return Err(BlockerKind::Conflict.because(why));
                }
            }
            Some(info) if !self.fits_in_base64(largest(info)) => {
                self.read_by_reader(stream, lookup, true).await?
            }
            _ => self.read_by_api(&self.0.pool.bulk, stream, lookup).await?,
        };
        Ok(found.map(|found| found.stored_at))
    }

    /// The most bytes of headers and payload that can be read back from `subject` by direct get.
    pub(super) fn max_readable(&self, subject: &str) -> usize {
        let added = if self.may_be_beyond_leaf() { DIRECT_HEADERS + subject.len() } else { 0 };
        self.max_payload().saturating_sub(added)
    }

    pub fn may_be_beyond_leaf(&self) -> bool {
        self.settings().api_prefix != Connection::DEFAULT_API_PREFIX
            || !self.0.dialer.server().jetstream
    }

    fn fits_in_base64(&self, bytes: usize) -> bool {
        bytes.div_ceil(3).saturating_mul(4).saturating_add(ENVELOPE) <= self.max_payload()
    }

    async fn read(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        is_head: bool,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let ask_leader = async |lookup| self.read_by_api(&self.0.pool.bulk, stream, lookup).await;
        let way = self.way(stream).await?;
        let (read, may_be_stale) = match way {
            Way::Api => return ask_leader(lookup).await,
            // A mirror may answer a direct get too, which matters where a newer message replaces one.
            Way::Direct { has_replicas } => (
                self.read_directly(stream, lookup).await,
                has_replicas || matches!(lookup, Lookup::Last { .. }),
            ),
            Way::Reader { has_replicas } => {
                (self.read_by_reader(stream, lookup, is_head).await, has_replicas)
            }
        };
        let found = match read {
            Err(refusal) if refusal.kind != BlockerKind::Broker => {
                self.give_up_raw_reads(stream, &refusal.detail);
                return ask_leader(lookup).await;
            }
            read => read?,
        };
        let is_small = |it: &StoredMessage| {
            !is_head && self.fits_in_base64(it.header_block.len() + it.payload.len())
        };
        match (found, lookup) {
            (None, _) if may_be_stale || matches!(way, Way::Direct { .. }) => {
                ask_leader(lookup).await
            }
            (found, _) if !may_be_stale => Ok(found),
            (Some(found), Lookup::Sequence(_) | Lookup::Last { .. }) if is_small(&found) => {
                ask_leader(lookup).await
            }
            (Some(found), Lookup::Last { subject }) => {
                match ask_leader(Lookup::Next { filter: subject, from: found.sequence + 1 }).await?
                {
                    None => Ok(Some(found)),
                    Some(_) => ask_leader(lookup).await,
                }
            }
            (found, _) => Ok(found),
        }
    }

    async fn way(&self, stream: &str) -> Result<Way, Blocker> {
        if !self.may_be_beyond_leaf() {
            return Ok(Way::Api);
        }
        let ways = &self.0.reads.ways;
        if let Some((way, _)) = ways.lock().get(stream).filter(|(_, until)| Instant::now() < *until)
        {
            return Ok(*way);
        }
        let info = match self.stream(stream).await {
            Ok(Some(info)) => info,
            Ok(None) => return Ok(Way::Api),
            Err(denial) if denial.kind == BlockerKind::Denied => {
                self.give_up_raw_reads(stream, &denial.detail);
                return Ok(Way::Api);
            }
            Err(blocker) => return Err(blocker),
        };
        let config = &info.config;
        let (has_replicas, is_queue) =
            (config.num_replicas > 1, config.retention == Retention::Workqueue);
        // Its headers take a message at max_payload over the limit, so it is for streams in which
        // Caddis leaves room, and for work queues, which refuse a reader.
        let suits_direct =
            is_queue || stream.starts_with("KV_") || config.metadata.contains_key(OWNER);
        let way = match limit(config.max_msg_size) {
            Some(most) if self.fits_in_base64(most) => Way::Api,
            _ if allows_direct(&info) && suits_direct => Way::Direct { has_replicas },
            // This may change with the next message, so it is not kept.
            _ if self.fits_in_base64(largest(&info)) => {
                return Ok(Way::Api);
            }
            _ if is_queue => {
                self.give_up_raw_reads(
                    stream,
                    "it is a work queue without allow_direct; turn that on",
                );
                Way::Api
            }
            _ => Way::Reader { has_replicas },
        };
        ways.lock().insert(stream.into(), (way, Instant::now() + WAY_LASTS));
        Ok(way)
    }

    fn give_up_raw_reads(&self, stream: &str, why: &str) {
        let reads = &self.0.reads;
        reads.ways.lock().insert(stream.into(), (Way::Api, Instant::now() + WAY_LASTS));
        if reads.warned.lock().insert(stream.into()) {
            tracing::warn!(
                "reading stream {stream} in base64, so a large message would cut a leaf link: {why}"
            );
        }
    }

    async fn read_directly(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let subject = self.api_subject(&format!("DIRECT.GET.{stream}"));
        let request =
            Write::new(subject, Vec::new(), lookup.query().to_string().into(), Route::Stored);
        let mut replies = self.0.pool.bulk.gather(&request);
        match replies.next(Instant::now() + ANSWER_WITHIN).await {
            Ok(reply) => read_reply(stream, reply, StoredMessage::from_direct),
            Err(why) => Err(unserved(why, &request.subject)),
        }
    }

    /// Its one delivery is never acked, so that an interest stream deletes nothing for it.
    async fn read_by_reader(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        is_head: bool,
    ) -> Result<Option<StoredMessage>, Blocker> {
        #[derive(Deserialize)]
        struct Created {
            name: String,
        }
        let from = |sequence: u64| json!({ "deliver_policy": "by_start_sequence", "opt_start_seq": sequence.max(1) });
        let (mut config, filter) = match lookup {
            Lookup::Sequence(sequence) => (from(sequence), ""),
            Lookup::Last { subject } => (json!({ "deliver_policy": "last" }), subject),
            Lookup::Next { filter, from: sequence } => (from(sequence), filter),
        };
        for (key, value) in [
            ("filter_subject", json!(if filter == ">" { "" } else { filter })),
            ("ack_policy", json!("explicit")),
            ("headers_only", json!(is_head)),
            ("inactive_threshold", json!(nanoseconds(READER_LASTS))),
            ("max_ack_pending", json!(1)),
            ("mem_storage", json!(true)),
        ] {
            config[key] = value;
        }
        let _turn = self.0.reads.readers.acquire().await;
        let body = json!({ "stream_name": stream, "config": config });
        let created = self.call_raw::<Created>(&format!("CONSUMER.CREATE.{stream}"), &body).await?;
        let Created { name } = created.map_err(|error| {
            BlockerKind::Conflict
                .because(format!("the broker refuses a consumer: {}", error.description))
        })?;
        let delivery = self.pull_one(&self.api_subject(&pull_call(stream, &name))).await;
        self.call::<IgnoredAny>(&format!("CONSUMER.DELETE.{stream}.{name}"), &Value::Null)
            .await
            .ok();
        let found = read_reply(stream, delivery?, StoredMessage::from_delivery)?;
        Ok(found.filter(|it| !matches!(lookup, Lookup::Sequence(wanted) if wanted != it.sequence)))
    }

    /// A delivery keeps its own subject, so it needs a subscription of its own.
    async fn pull_one(&self, subject: &str) -> Result<Received, Blocker> {
        let (bulk, inbox, mut notices) = (&self.0.pool.bulk, self.new_inbox(), self.notices());
        let mut deliveries = bulk.subscribe(&inbox, None);
        bulk.publish(subject, &inbox, br#"{"batch":1,"no_wait":true}"#)?;
        let denial = async {
            loop {
                if let Ok(Notice::Denied { subject: denied, blocker }) = notices.recv().await
                    && denied == subject
                {
                    return blocker;
                }
            }
        };
        tokio::select! {
            delivery = timeout(ANSWER_WITHIN, deliveries.next()) => match delivery {
                Ok(Some(delivery)) if delivery.is_no_responders => Err(unserved(Unanswered::NoResponders, subject)),
                Ok(Some(delivery)) => Ok(delivery),
                _ => Err(Unanswered::TimedOut.explain(subject)),
            },
            blocker = denial => Err(blocker),
        }
    }

    /// Always the leader's answer. It is for messages that are known to be small.
    pub(super) async fn read_by_api(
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
        let message = match self
            .call_on::<Answer>(connection, &format!("STREAM.MSG.GET.{stream}"), &lookup.query())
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
}

fn allows_direct(stream: &StreamInfo) -> bool {
    stream.config.rest.get("allow_direct").is_some_and(|value| *value == true)
}

/// No message in the stream has more bytes than this.
fn largest(StreamInfo { config, state, .. }: &StreamInfo) -> usize {
    let all = state.bytes.try_into().unwrap_or(usize::MAX);
    limit(config.max_msg_size).map_or(all, |most| most.min(all))
}

fn matches_all(filter: &str, StreamInfo { config, .. }: &StreamInfo) -> bool {
    let is_fed =
        ["mirror", "sources", "subject_transform"].iter().any(|key| config.rest.contains_key(*key));
    filter == ">" || !is_fed && config.subjects.iter().all(|it| subject::covers(filter, it))
}

/// `None` for the status that says that there is no such message.
fn read_reply(
    stream: &str,
    reply: Received,
    read: impl FnOnce(Received) -> Option<StoredMessage>,
) -> Result<Option<StoredMessage>, Blocker> {
    let first_line = reply.header_block.split(|byte| *byte == b'\r').next().unwrap_or_default();
    let status = String::from_utf8_lossy(first_line).into_owned();
    match read(reply) {
        None if status.starts_with("NATS/1.0 404") => Ok(None),
        None => Err(BlockerKind::Conflict
            .because(format!("stream {stream} answers a read with `{}`", status.escape_debug()))),
        found => Ok(found),
    }
}

fn unserved(why: Unanswered, subject: &str) -> Blocker {
    match why {
        Unanswered::NoResponders => BlockerKind::Missing
            .because(format!("nobody answers `{subject}`; the account may lack that import")),
        why => why.explain(subject),
    }
}

//! Reads through a consumer that is made for the purpose. It adds nothing to a message, and can leave
//! out the payload. A work queue refuses it.

use std::time::Duration;

use futures_util::{FutureExt as _, StreamExt as _};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::broadcast;
use tokio::time::{sleep, timeout};

use super::{Lookup, StoredMessage, read_reply, unserved};
use crate::broker::link::{ANSWER_WITHIN, Received, Unanswered};
use crate::broker::pull::{parse_ack_subject, pull_call};
use crate::broker::resources::nanoseconds;
use crate::broker::{Broker, ConsumerInfo, Notice, Subscription};
use crate::config::Connection;
use crate::model::{Blocker, BlockerKind};

/// The server deletes a reader that has been idle for this long.
pub(super) const READER_LASTS: Duration = Duration::from_secs(10);
/// Other servers hear of a new consumer a moment after its own has answered.
const REPEATS: u32 = 25;
const REPEAT_EVERY: Duration = Duration::from_millis(20);

pub(super) struct Reader<'a> {
    broker: &'a Broker,
    pub info: ConsumerInfo,
    pull_subject: String,
    inbox: String,
    /// A delivery keeps its own subject, so it needs a subscription of its own.
    deliveries: Subscription,
    notices: broadcast::Receiver<Notice>,
    /// The latest pull, and how often it may yet be repeated because nobody heard it.
    request: String,
    repeats: u32,
    is_deleted: bool,
}

impl<'a> Reader<'a> {
    /// It begins at what `lookup` names. `config` has the consumer's other settings, with a
    /// `deliver_subject` of any value if it is to deliver unasked.
    pub async fn create(
        broker: &'a Broker,
        stream: &str,
        lookup: Lookup<'_>,
        mut config: Value,
    ) -> Result<Self, Blocker> {
        let (filter, from) = match lookup {
            Lookup::Sequence(sequence) => (">", Some(sequence)),
            Lookup::Last { subject } => (subject, None),
            Lookup::Next { filter, from } => (filter, Some(from)),
        };
        config["deliver_policy"] = json!(if from.is_some() { "by_start_sequence" } else { "last" });
        config["opt_start_seq"] = json!(from.map_or(0, |from| from.max(1)));
        config["filter_subject"] = json!(if filter == ">" { "" } else { filter });
        config["inactive_threshold"] = json!(nanoseconds(READER_LASTS));
        config["mem_storage"] = json!(true);
        let (inbox, notices) = (broker.new_inbox(), broker.notices());
        let deliveries = broker.0.pool.bulk.subscribe(&inbox, None);
        if let Some(subject) = config.get_mut("deliver_subject") {
            *subject = json!(inbox);
        }
        let body = json!({ "stream_name": stream, "config": config });
        let created = broker.call_raw(&format!("CONSUMER.CREATE.{stream}"), &body).await?;
        let info: ConsumerInfo = created.map_err(|error| {
            BlockerKind::Conflict
                .because(format!("the broker refuses a consumer: {}", error.description))
        })?;
        Ok(Self {
            broker,
            pull_subject: broker.api_subject(&pull_call(stream, &info.name)),
            info,
            deliveries,
            inbox,
            notices,
            request: String::new(),
            repeats: REPEATS,
            is_deleted: false,
        })
    }

    /// Asks for what is there now. A `max_bytes` of 0 is no limit.
    pub fn pull(&mut self, batch: usize, max_bytes: usize) -> Result<(), Blocker> {
        self.request =
            json!({ "batch": batch, "max_bytes": max_bytes, "no_wait": true }).to_string();
        self.send()
    }

    fn send(&self) -> Result<(), Blocker> {
        self.broker.0.pool.bulk.publish(&self.pull_subject, &self.inbox, self.request.as_bytes())
    }

    /// A delivery or a status.
    pub async fn receive(&mut self) -> Result<Received, Blocker> {
        loop {
            let received = match self.deliveries.next().now_or_never() {
                Some(received) => received,
                None => self.wait().await?,
            };
            let received =
                received.ok_or_else(|| Unanswered::TimedOut.explain(&self.pull_subject))?;
            if !received.is_no_responders || received.reply.is_some() {
                self.repeats = 0;
                return Ok(received);
            }
            if self.repeats == 0 {
                return Err(unserved(Unanswered::NoResponders, &self.pull_subject));
            }
            self.repeats -= 1;
            sleep(REPEAT_EVERY).await;
            self.send()?;
        }
    }

    async fn wait(&mut self) -> Result<Option<Received>, Blocker> {
        // A subscription past the account's limit is denied with no subject.
        let own = [&*self.pull_subject, &*self.inbox, ""];
        let failure = async {
            loop {
                match self.notices.recv().await {
                    Ok(Notice::Denied { subject, blocker }) if own.contains(&&*subject) => {
                        return blocker;
                    }
                    Ok(Notice::Disconnected(blocker)) => return blocker,
                    _ => {}
                }
            }
        };
        tokio::select! {
            received = timeout(ANSWER_WITHIN, self.deliveries.next()) => Ok(received.ok().flatten()),
            blocker = failure => Err(blocker),
        }
    }

    /// Waits for the answer, so that a command which ends next leaves no consumer behind.
    pub async fn delete(mut self) {
        self.is_deleted = true;
        self.broker.call::<IgnoredAny>(&self.delete_call(), &Value::Null).await.ok();
    }

    fn delete_call(&self) -> String {
        format!("CONSUMER.DELETE.{}.{}", self.info.stream_name, self.info.name)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        if !self.is_deleted {
            let subject = self.broker.api_subject(&self.delete_call());
            self.broker.0.pool.control.publish(&subject, &self.inbox, b"").ok();
        }
    }
}

impl Broker {
    /// Its one delivery is never acked, so that an interest stream deletes nothing for it.
    pub(super) async fn read_by_reader(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        is_head: bool,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let mut config =
            json!({ "ack_policy": "explicit", "max_ack_pending": 1, "headers_only": is_head });
        // No pull crosses the link of a leaf that extends a domain, and no push crosses an import.
        let is_pushed = self.is_in_own_domain();
        if is_pushed {
            config["deliver_subject"] = json!("");
        }
        let _turn = self.0.reads.readers.acquire().await;
        let mut reader = Reader::create(self, stream, lookup, config).await?;
        if reader.info.backlog + reader.info.delivered.consumer_seq == 0 {
            reader.delete().await;
            return Ok(None);
        }
        if !is_pushed {
            reader.pull(1, 0)?;
        }
        let reply = reader.receive().await;
        reader.delete().await;
        let found = read_reply(stream, reply?, |it| Some(StoredMessage::from_delivery(it)?.1))?;
        Ok(found.filter(|it| !matches!(lookup, Lookup::Sequence(wanted) if wanted != it.sequence)))
    }

    /// Whether the API is that of the connected server's domain.
    fn is_in_own_domain(&self) -> bool {
        let (server, settings) = (self.0.dialer.server(), self.settings());
        let is_named = settings.stated_domain().is_some_and(|domain| domain == server.domain);
        server.jetstream && (is_named || settings.api_prefix == Connection::DEFAULT_API_PREFIX)
    }
}

impl StoredMessage {
    /// With its number among the reader's deliveries.
    pub(super) fn from_delivery(
        Received { subject, reply, header_block, payload, .. }: Received,
    ) -> Option<(u64, Self)> {
        let [_, sequence, number, stored_at_ns] = parse_ack_subject(reply?.as_bytes())?;
        let stored_at = Timestamp::from_nanosecond(stored_at_ns.into()).ok()?;
        Some((number, Self { sequence, stored_at, subject, header_block, payload }))
    }
}

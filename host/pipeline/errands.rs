//! The lookups that the ledger asks for: whole messages, and the table of processed keys.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt as _, StreamExt as _};

use super::{Pipeline, Services};
use crate::broker::{Advisory, Buckets, Lookup, StoredMessage};
use crate::letter_store::Store;
use crate::model::{
    Blocker, BlockerKind, CapabilityError, Cause, Failure, Id, KeyValue as _, KvExpect, Message,
    Namespace, Source, Ticket,
};
use crate::policy::{Backoff, Errand, Found, Mark};

struct Try {
    ticket: Ticket,
    errand: Errand,
    failures: u32,
}

pub struct Errands {
    context: Arc<Context>,
    running: FuturesUnordered<BoxFuture<'static, (Try, Result<Found, Blocker>)>>,
    pub backoff: Backoff,
    /// Errands that have failed and not yet worked, and the latest reason.
    failing: usize,
    blocker: Option<Blocker>,
}

struct Context {
    pipeline: Arc<Pipeline>,
    buckets: Buckets,
    namespace: Namespace,
}

impl Errands {
    pub fn new(pipeline: &Arc<Pipeline>, services: &Services) -> Self {
        Self {
            context: Arc::new(Context {
                pipeline: pipeline.clone(),
                buckets: Buckets::bulk(services.broker.clone()),
                namespace: services.config.namespace.clone(),
            }),
            running: FuturesUnordered::new(),
            backoff: Backoff::new(pipeline.settings.retry.clone(), fastrand::u64(..)),
            failing: 0,
            blocker: None,
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.blocker.as_ref().filter(|_| self.failing > 0)
    }

    pub fn start(&mut self, ticket: Ticket, errand: Errand) {
        self.run(Try { ticket, errand, failures: 0 }, None);
    }

    pub fn clear(&mut self) {
        self.running.clear();
        self.failing = 0;
    }

    fn run(&mut self, attempt: Try, delay: Option<Duration>) {
        let context = self.context.clone();
        self.running.push(Box::pin(async move {
            if let Some(delay) = delay {
                tokio::time::sleep(delay).await;
            }
            let result = match &attempt.errand {
                Errand::Fetch(advisory) if attempt.ticket.source == Source::Advisory => {
                    context.given_up(advisory).await
                }
                Errand::Fetch(replay) if attempt.ticket.source == Source::Replay => {
                    context.store().take_up(replay).await.map(found)
                }
                Errand::FreeParts(key) => {
                    context.store().free_parts(*key).await.map(|()| Found::Marked)
                }
                Errand::Fetch(stub) => context.whole(stub).await,
                Errand::Mark { mark, key, owner } => {
                    context.mark(*mark, &key.to_string(), *owner).await.map_err(|error| {
                        BlockerKind::Unavailable
                            .because(format!("the dedupe table is down: {error}"))
                    })
                }
            };
            (attempt, result)
        }));
    }

    /// Waits until an errand has worked or failed. It may be cancelled at any point.
    pub async fn receive(&mut self, found: &mut Vec<(Ticket, Found)>) {
        let mut next = match self.running.is_empty() {
            true => std::future::pending().await,
            false => self.running.next().await,
        };
        while let Some((attempt, result)) = next {
            self.failing =
                self.failing + usize::from(result.is_err()) - usize::from(attempt.failures > 0);
            match result {
                Ok(result) => found.push((attempt.ticket, result)),
                Err(blocker) => {
                    let failures = attempt.failures.saturating_add(1);
                    let delay = self.backoff.probe_delay(failures, None);
                    self.blocker = Some(blocker);
                    self.run(Try { failures, ..attempt }, Some(delay));
                }
            }
            next = self.running.next().now_or_never().flatten();
        }
    }
}

fn found(message: Option<Message>) -> Found {
    message.map_or(Found::Nothing, |message| Found::Message(Box::new(message)))
}

impl Context {
    fn store(&self) -> Store<'_> {
        Store { broker: &self.buckets.broker, namespace: &self.namespace }
    }

    async fn stored(&self, sequence: u64) -> Result<Option<StoredMessage>, Blocker> {
        self.buckets
            .broker
            .stored_message(&self.pipeline.settings.stream, Lookup::Sequence(sequence))
            .await
    }

    fn decode(&self, stored: StoredMessage, attempt: u32) -> Message {
        stored.into_message(&self.pipeline.settings.stream, attempt)
    }

    async fn whole(&self, stub: &Message) -> Result<Found, Blocker> {
        let stored =
            self.stored(stub.position.as_ref().map_or(0, |position| position.sequence)).await?;
        let whole = stored
            .map(|stored| self.decode(stored, stub.attempt))
            .filter(|whole| whole.id == stub.id);
        Ok(found(whole))
    }

    /// The message that an advisory is about, marked for the dead-letter stream.
    async fn given_up(&self, note: &Message) -> Result<Found, Blocker> {
        let Ok(Advisory { timestamp, stream_seq: sequence @ 1.., deliveries, .. }) =
            serde_json::from_slice(&note.payload)
        else {
            return Ok(Found::Message(Box::new(flawed(
                note.clone(),
                "unreadable-advisory",
                "the broker's advisory is unreadable".into(),
            ))));
        };
        let reason =
            format!("the broker gave up on message {sequence} after {deliveries} deliveries");
        // In a stream that was made again, the sequence is another message's.
        let message =
            match self.stored(sequence).await?.filter(|stored| stored.stored_at <= timestamp) {
                Some(stored) => flawed(self.decode(stored, deliveries), "", reason),
                None => {
                    let (header_block, payload) = (Bytes::new(), Bytes::new());
                    let nothing = StoredMessage {
                        sequence,
                        stored_at: timestamp,
                        subject: String::new(),
                        header_block,
                        payload,
                    };
                    flawed(
                        self.decode(nothing, deliveries),
                        "gone",
                        format!("{reason}, and the stream no longer has it"),
                    )
                }
            };
        Ok(Found::Message(Box::new(message)))
    }

    /// A key's value is its owner's id, with " done" after it once the outputs are stored.
    async fn mark(&self, mark: Mark, key: &str, owner: Id) -> Result<Found, CapabilityError> {
        let (table, owner) =
            (&self.namespace.dedupe_bucket(&self.pipeline.name), owner.to_string());
        let write = async |value: Option<String>, expect| match self
            .buckets
            .write(table, key, value.map(Bytes::from), expect)
            .await
        {
            Err(CapabilityError::Conflict) => Ok(false),
            written => written.map(|_| true),
        };
        match mark {
            Mark::Claim => {
                while !write(Some(owner.clone()), KvExpect::Absent).await? {
                    match self.buckets.get(table, key).await? {
                        Some(entry) if entry.value == owner.as_bytes() => break,
                        Some(_) => return Ok(Found::Taken),
                        None => {}
                    }
                }
            }
            Mark::Done => _ = write(Some(format!("{owner} done")), KvExpect::Anything).await?,
            Mark::Release => {
                if let Some(entry) = self
                    .buckets
                    .get(table, key)
                    .await?
                    .filter(|entry| entry.value == owner.as_bytes())
                {
                    write(None, KvExpect::Revision(entry.revision)).await?;
                }
            }
        }
        Ok(Found::Marked)
    }
}

fn flawed(message: Message, code: &str, reason: String) -> Message {
    message.with_flaw(Failure::new(Cause::MaxDeliveries, code, reason))
}

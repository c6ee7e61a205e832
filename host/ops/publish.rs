//! Stores test messages, many in flight, and knows how many arrived.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;

use crate::broker::{Broker, PendingWrite};
use crate::config::{Config, Mode, Pipeline};
use crate::model::{Answer, Blocker, BlockerKind, Header, Refusal, Route, Write, headers, subject};

const MAX_IN_FLIGHT: usize = 1_000;
const MAX_BYTES_IN_FLIGHT: usize = 8 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct Publisher {
    broker: Broker,
    /// Why the stream that the file declares for the subject may not exist, and the fix.
    if_unmade: Option<String>,
    /// The subject, headers and route of every message.
    template: Write,
    /// Oldest first.
    in_flight: VecDeque<InFlight>,
    bytes_in_flight: usize,
    has_given_up: bool,
    has_asked_why: bool,
    pub most_payload_bytes: usize,
    pub stored: u64,
}

struct InFlight {
    /// The caller's number for the message.
    number: u64,
    bytes: usize,
    write: PendingWrite,
}

impl Publisher {
    /// If the file declares the subject's stream and no host has run yet, this makes it.
    pub async fn new(
        config: Arc<Config>,
        broker: &Broker,
        subject: String,
        headers: Vec<Header>,
    ) -> anyhow::Result<Self> {
        let declared = config
            .streams
            .iter()
            .find(|(_, stream)| subject::any_covers(&stream.subjects, &subject));
        if let Some((name, _)) = declared.filter(|_| config.provision)
            && matches!(broker.stream(name).await, Ok(None))
        {
            super::twins::provision_unless_found(&config, broker).await?;
        }
        let listens = |pipeline: &Pipeline| {
            pipeline.mode == Mode::Core && subject::any_covers(&pipeline.subjects, &subject)
        };
        let is_core = config.pipelines.values().any(listens) && declared.is_none();
        let route = if is_core { Route::Core } else { Route::Stored };
        let fix = match config.provision {
            true => {
                "this user could not create it, so start a host first, or sign in as one who can"
            }
            false => "with provision = false, create it as `caddis check` prints it",
        };
        Ok(Self {
            broker: broker.clone(),
            if_unmade: declared.map(|(name, _)| {
                format!("the file declares stream {name} for `{subject}`, but {fix}")
            }),
            most_payload_bytes: broker.max_payload().saturating_sub(headers::block_len(&headers)),
            template: Write::new(subject, headers, Bytes::new(), route),
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            has_given_up: false,
            has_asked_why: false,
            stored: 0,
        })
    }

    pub async fn send(&mut self, number: u64, payload: Bytes) -> anyhow::Result<()> {
        // The first goes alone, so that a wrong subject costs one message and not a thousand.
        let most = if self.stored == 0 { 1 } else { MAX_IN_FLIGHT };
        while self.in_flight.len() >= most || self.bytes_in_flight > MAX_BYTES_IN_FLIGHT {
            if let Err(error) = self.receive().await {
                self.finish().await.ok();
                return Err(error);
            }
        }
        let bytes = payload.len();
        self.template.payload = payload;
        let write = self.broker.start_write(&self.template);
        self.in_flight.push_back(InFlight { number, bytes, write });
        self.bytes_in_flight += bytes;
        Ok(())
    }

    /// Waits for every answer, so that `stored` is exact, and returns the first failure.
    pub async fn finish(&mut self) -> anyhow::Result<()> {
        let mut result = Ok(());
        while !self.in_flight.is_empty() {
            let received = self.receive().await;
            result = result.and(received);
        }
        result
    }

    /// Waits for the answer to the oldest message.
    async fn receive(&mut self) -> anyhow::Result<()> {
        let Some(InFlight { number, bytes, write }) = self.in_flight.pop_front() else {
            return Ok(());
        };
        self.bytes_in_flight -= bytes;
        // After a silence, waiting as long again for each of the rest could take hours.
        let within = if self.has_given_up { Duration::ZERO } else { ANSWER_WITHIN };
        let answer = write.answer(within).await;
        if matches!(answer, Answer::NoStream)
            && let Some(cause) = self.why_unstored().await
        {
            bail!("message {number} was not stored: {cause}");
        }
        match answer {
            Answer::Unsent(blocker) => {
                self.has_given_up = true;
                bail!(blocker.detail)
            }
            answer => match answer.into_result(&self.template.subject) {
                Ok(_) => self.stored += 1,
                Err(Refusal::ForNow(Blocker { detail, .. }) | Refusal::Never(detail)) => {
                    bail!("message {number} was not stored: {detail}")
                }
            },
        }
        Ok(())
    }

    /// What is known beyond that no stream has answered.
    async fn why_unstored(&mut self) -> Option<String> {
        // The rest of the messages in flight would each ask again.
        if std::mem::replace(&mut self.has_asked_why, true) {
            return None;
        }
        match self.broker.stream_names(&self.template.subject).await {
            Err(blocker) if blocker.kind == BlockerKind::Broker => Some(blocker.detail),
            Ok(names) if !names.is_empty() => {
                Some(format!("stream {} does not answer; wait for its leader", names.join(", ")))
            }
            _ => self.if_unmade.take(),
        }
    }
}

//! Stores test messages, many in flight, and knows how many arrived.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::Bytes;
use tokio::sync::broadcast;

use crate::broker::provision::{Pass, Provisioner};
use crate::broker::{Broker, Notice, Writer};
use crate::config::{Config, Mode, Pipeline};
use crate::model::{Header, Refusal, Route, Write, WriteId, headers, subject};

const MAX_IN_FLIGHT: usize = 1_000;
const MAX_BYTES_IN_FLIGHT: usize = 8 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct Publisher {
    writer: Writer,
    notices: broadcast::Receiver<Notice>,
    subject: String,
    route: Route,
    headers: Vec<Header>,
    /// The size of each unconfirmed message, by the caller's number for it.
    in_flight: BTreeMap<WriteId, usize>,
    bytes_in_flight: usize,
    pub most_payload_bytes: usize,
    pub stored: u64,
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
            for problem in
                Provisioner::new(broker.clone(), config.clone()).prepare_all(Pass::Repair).await
            {
                tracing::warn!("{problem}");
            }
        }
        let listens = |pipeline: &Pipeline| {
            pipeline.mode == Mode::Core && subject::any_covers(&pipeline.subjects, &subject)
        };
        let is_core = config.pipelines.values().any(listens) && declared.is_none();
        Ok(Self {
            route: if is_core { Route::Core } else { Route::Stored },
            notices: broker.notices(),
            writer: broker.writer().await?,
            most_payload_bytes: broker.max_payload().saturating_sub(headers::block_len(&headers)),
            subject,
            headers,
            in_flight: BTreeMap::new(),
            bytes_in_flight: 0,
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
        self.in_flight.insert(number, payload.len());
        self.bytes_in_flight += payload.len();
        let write = Write::new(self.subject.clone(), self.headers.clone(), payload, self.route);
        self.writer.send(vec![(number, Arc::new(write))]);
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

    async fn receive(&mut self) -> anyhow::Result<()> {
        let mut answers = Vec::new();
        let silence = tokio::select! {
            () = self.writer.receive(&mut answers) => None,
            Ok(Notice::Denied { blocker, .. } | Notice::Disconnected(blocker)) = self.notices.recv() => Some(blocker.detail),
            () = tokio::time::sleep(ANSWER_WITHIN) => Some(format!("no stream confirmed a message on `{}`", self.subject)),
        };
        if let Some(why) = silence {
            self.in_flight.clear();
            bail!(why);
        }
        let mut result = Ok(());
        for (number, answer) in answers {
            let Some(bytes) = self.in_flight.remove(&number) else { continue };
            self.bytes_in_flight -= bytes;
            match answer.into_result(&self.subject) {
                Ok(_) => self.stored += 1,
                Err(
                    Refusal::ForNow(crate::model::Blocker { detail, .. }) | Refusal::Never(detail),
                ) => {
                    result = result.and(Err(anyhow!("message {number} was not stored: {detail}")));
                }
            }
        }
        result
    }
}

//! Watches a pipeline's consumer and streams, and makes again what has been deleted.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt as _;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Pipeline, Services};
use crate::broker::provision::Pass;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::Retention;
use crate::model::{Blocker, BlockerKind, SizeLimits};

pub const WHEN_BUSY: Duration = Duration::from_secs(1);
const WHEN_IDLE: Duration = Duration::from_secs(10);
const AT_MOST_EVERY: Duration = Duration::from_millis(200);
const SIZES_LAST: Duration = Duration::from_secs(5);

pub struct Sighting {
    pub consumer: ConsumerInfo,
    pub sizes: Arc<SizeLimits>,
}

pub struct Monitor {
    sightings: mpsc::Receiver<Result<Sighting, Blocker>>,
    requests: Arc<Requests>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

#[derive(Default)]
struct Requests {
    look: Notify,
    thorough: AtomicBool,
}

impl Monitor {
    pub fn start(pipeline: &Arc<Pipeline>, services: &Arc<Services>, first_pass: Pass) -> Self {
        let ((sender, sightings), requests) = (mpsc::channel(1), Arc::<Requests>::default());
        let watcher = Watcher {
            pipeline: pipeline.clone(),
            services: services.clone(),
            pass: first_pass,
            sizes: Arc::default(),
            sizes_due: Some(Instant::now()),
            has_backlog: true,
            counted_to: 0,
        };
        let tasks = [
            tokio::spawn(watcher.watch(requests.clone(), sender)),
            tokio::spawn(count_deletions(pipeline.clone(), services.clone())),
        ];
        Self { sightings, requests, _tasks: tasks.map(AbortOnDropHandle::new) }
    }

    /// Asks for a look soon. A thorough one covers everything that the pipeline writes to.
    pub fn nudge(&self, thorough: bool) {
        self.requests.thorough.fetch_or(thorough, Relaxed);
        self.requests.look.notify_one();
    }

    pub async fn next(&mut self) -> Result<Sighting, Blocker> {
        match self.sightings.recv().await {
            Some(sighting) => sighting,
            None => std::future::pending().await,
        }
    }
}

struct Watcher {
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    pass: Pass,
    sizes: Arc<SizeLimits>,
    /// `None` once the account has turned out not to be allowed to ask.
    sizes_due: Option<Instant>,
    has_backlog: bool,
    /// Deletions up to this stream sequence have been counted.
    counted_to: u64,
}

impl Watcher {
    async fn watch(
        mut self,
        requests: Arc<Requests>,
        sightings: mpsc::Sender<Result<Sighting, Blocker>>,
    ) {
        let mut is_busy = true;
        loop {
            let sighting = self.look(requests.thorough.swap(false, Relaxed), is_busy).await;
            let is_idle = sighting.as_ref().is_ok_and(|sighting| sighting.consumer.unacked == 0);
            if sightings.send(sighting).await.is_err() {
                return;
            }
            sleep(AT_MOST_EVERY).await;
            let period = if is_idle { WHEN_IDLE } else { WHEN_BUSY };
            is_busy = timeout(period - AT_MOST_EVERY, requests.look.notified()).await.is_ok();
        }
    }

    async fn look(&mut self, is_thorough: bool, is_busy: bool) -> Result<Sighting, Blocker> {
        let (Pipeline { name, settings, .. }, services) = (&*self.pipeline, &self.services);
        let source =
            if self.has_backlog { services.broker.stream(&settings.stream).await? } else { None };
        let seen = match is_thorough || self.pass == Pass::Start {
            true => None,
            false => services.provisioner.observe(name, settings).await?,
        };
        let consumer = match seen {
            Some(consumer) => consumer,
            None => services.provisioner.prepare(name, settings, self.pass).await?,
        };
        self.pass = Pass::Repair;
        self.has_backlog = consumer.backlog > 0;
        if let Some(source) = source {
            self.count_evicted_backlog(&source, &consumer);
        }
        // A limit that was lifted must not go on dead-lettering outputs after a quiet spell.
        let may_matter = is_busy || !self.sizes.streams.is_empty();
        if self.sizes_due.is_some_and(|due| is_thorough || may_matter && Instant::now() >= due) {
            self.refresh_sizes().await;
        }
        Ok(Sighting { consumer, sizes: self.sizes.clone() })
    }

    async fn refresh_sizes(&mut self) {
        let broker = &self.services.broker;
        self.sizes_due = Some(Instant::now() + SIZES_LAST);
        let streams = match broker.stream_limits(&self.pipeline.settings.allow.publish).await {
            Ok(streams) => streams,
            Err(blocker) => {
                if blocker.kind == BlockerKind::Denied {
                    self.sizes_due = None;
                    tracing::warn!(
                        pipeline = self.pipeline.name,
                        "cannot learn the output streams' size limits: {blocker}"
                    );
                }
                Vec::new()
            }
        };
        self.sizes = Arc::new(SizeLimits { max_payload: broker.max_payload(), streams });
    }

    /// The stream was read first, so what lies between its start and the consumer was never
    /// delivered. Under a filter there is no telling whether those messages were ours.
    fn count_evicted_backlog(&mut self, source: &StreamInfo, consumer: &ConsumerInfo) {
        let gone_to = source.state.first_seq.saturating_sub(1);
        let passed = consumer.delivered.stream_seq.max(self.counted_to.min(source.state.last_seq));
        if gone_to > passed
            && source.config.retention != Retention::Interest
            && consumer.reads_all(&source.config.subjects)
        {
            self.counted_to = gone_to;
            self.pipeline.health.count_deleted(gone_to - passed, "from the backlog");
        }
    }
}

async fn count_deletions(pipeline: Arc<Pipeline>, services: Arc<Services>) {
    let deletions = services.broker.deletions(&pipeline.settings.stream, pipeline.consumer()).await;
    let mut bursts = pin!(deletions.ready_chunks(100_000));
    while let Some(sequences) = bursts.next().await {
        let first = sequences.iter().min().unwrap_or(&0);
        pipeline.health.count_deleted(
            sequences.len() as u64,
            &format!("awaiting an ack or a retry, from sequence {first}"),
        );
        sleep(WHEN_BUSY).await;
    }
}

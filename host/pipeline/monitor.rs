//! Watches a pipeline's consumer and streams, and makes again what has been deleted.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use jiff::Timestamp;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Assignment, Pipeline, Services};
use crate::broker::provision::{Pass, Sources};
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Mode, Retention};
use crate::model::{Blocker, BlockerKind, SizeLimits};

pub const AT_MOST_EVERY: Duration = Duration::from_millis(200);
pub const WHEN_BUSY: Duration = Duration::from_secs(1);
const WHEN_IDLE: Duration = Duration::from_secs(10);
const SIZES_LAST: Duration = Duration::from_secs(5);

pub enum Report {
    Seen(Box<Sighting>),
    Blocked(Blocker),
    StreamDeleted(Timestamp),
}

pub struct Sighting {
    pub sources: Sources,
    pub sizes: Arc<SizeLimits>,
    pub asked_at: Instant,
    pub is_paused: bool,
}

pub struct Monitor {
    reports: mpsc::Receiver<Report>,
    requests: Arc<Requests>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Requests {
    look: Notify,
    thorough: AtomicBool,
}

impl Monitor {
    pub fn start(assignments: &watch::Receiver<Assignment>, first_pass: Pass) -> Self {
        let Assignment { pipeline, services, .. } = &assignments.borrow().clone();
        let ((sender, reports), requests, mut tasks) =
            (mpsc::channel(1), Arc::<Requests>::default(), JoinSet::new());
        let reads_stream = pipeline.settings.mode != Mode::Core;
        if reads_stream {
            tasks.spawn(count_deleted_messages(pipeline.clone(), services.clone()));
            tasks.spawn(report_stream_deletions(
                pipeline.clone(),
                services.clone(),
                sender.clone(),
            ));
        }
        tasks.spawn(hear_of_pauses(pipeline.clone(), services.clone(), requests.clone()));
        let watcher = Watcher {
            assignments: assignments.clone(),
            pipeline: pipeline.clone(),
            services: services.clone(),
            pass: first_pass,
            known: None,
            sizes: Arc::default(),
            sizes_due: Some(Instant::now()),
            has_backlog: reads_stream,
            counted_to: 0,
        };
        tasks.spawn(watcher.watch(requests.clone(), sender));
        Self { reports, requests, _tasks: tasks }
    }

    /// Asks for a look soon. A thorough one covers everything that the pipeline uses.
    pub fn nudge(&self, thorough: bool) {
        self.requests.thorough.fetch_or(thorough, Relaxed);
        self.requests.look.notify_one();
    }

    pub async fn next(&mut self) -> Report {
        match self.reports.recv().await {
            Some(report) => report,
            None => std::future::pending().await,
        }
    }
}

struct Watcher {
    assignments: watch::Receiver<Assignment>,
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    pass: Pass,
    /// From the last look, if it worked.
    known: Option<Sources>,
    sizes: Arc<SizeLimits>,
    /// `None` once the account has turned out not to be allowed to ask.
    sizes_due: Option<Instant>,
    has_backlog: bool,
    /// Deletions up to this stream sequence have been counted.
    counted_to: u64,
}

impl Watcher {
    async fn watch(mut self, requests: Arc<Requests>, reports: mpsc::Sender<Report>) {
        let mut is_busy = true;
        loop {
            let sighting = self.look(requests.thorough.swap(false, Relaxed), is_busy).await;
            let is_idle = sighting.as_ref().is_ok_and(|seen| {
                seen.sources.consumer.as_ref().is_none_or(|consumer| consumer.unacked == 0)
            });
            if reports
                .send(
                    sighting
                        .map_or_else(Report::Blocked, |sighting| Report::Seen(Box::new(sighting))),
                )
                .await
                .is_err()
            {
                return;
            }
            sleep(AT_MOST_EVERY).await;
            let period = if is_idle { WHEN_IDLE } else { WHEN_BUSY };
            is_busy = timeout(period - AT_MOST_EVERY, requests.look.notified()).await.is_ok();
        }
    }

    async fn look(&mut self, is_thorough: bool, is_busy: bool) -> Result<Sighting, Blocker> {
        let current = {
            let latest = self.assignments.borrow();
            (latest.pipeline.clone(), latest.services.clone())
        };
        if !Arc::ptr_eq(&current.0, &self.pipeline) {
            ((self.pipeline, self.services), self.pass, self.known) = (current, Pass::Start, None);
        }
        let known = self.known.take().filter(|_| !is_thorough);
        let (Pipeline { name, settings, .. }, services) = (&*self.pipeline, &self.services);
        let source =
            if self.has_backlog { services.broker.stream(&settings.stream).await? } else { None };
        let asked_at = Instant::now();
        let mut sources = known;
        if let Some(before) = sources.as_mut().and_then(|sources| sources.consumer.as_mut()) {
            // A consumer that is not the same one may be on another stream of the same name.
            match services
                .provisioner
                .observe(name, settings)
                .await?
                .filter(|now| now.created == before.created)
            {
                Some(now) => *before = now,
                None => sources = None,
            }
        }
        let sources = match sources {
            Some(sources) => sources,
            None => services.provisioner.prepare(name, settings, self.pass).await?,
        };
        self.pass = Pass::Repair;
        let is_paused = services.broker.is_paused(&services.config.namespace, name).await?;
        self.known = Some(sources.clone());
        self.has_backlog = sources.consumer.as_ref().is_some_and(|consumer| consumer.backlog > 0);
        if let Some((source, consumer)) = source.as_ref().zip(sources.consumer.as_ref()) {
            self.count_evicted_backlog(source, consumer);
        }
        // A limit that was lifted must not go on dead-lettering outputs after a quiet spell.
        let may_matter = is_busy || !self.sizes.streams.is_empty();
        if self.sizes_due.is_some_and(|due| is_thorough || may_matter && Instant::now() >= due) {
            self.refresh_sizes().await;
        }
        Ok(Sighting { sources, sizes: self.sizes.clone(), asked_at, is_paused })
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
            self.pipeline.health.count_evicted(gone_to - passed);
        }
    }
}

async fn count_deleted_messages(pipeline: Arc<Pipeline>, services: Arc<Services>) {
    let deletions =
        services.broker.deleted_messages(&pipeline.settings.stream, pipeline.consumer()).await;
    let mut bursts = pin!(deletions.ready_chunks(10_000));
    let mut next_line = Instant::now();
    while let Some(sequences) = bursts.next().await {
        let first = sequences.iter().min().filter(|_| Instant::now() >= next_line);
        next_line = first.map_or(next_line, |_| Instant::now() + WHEN_BUSY);
        pipeline.health.count_deleted(sequences.len() as u64, first.copied());
    }
}

async fn report_stream_deletions(
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    reports: mpsc::Sender<Report>,
) {
    let mut deletions = pin!(services.broker.stream_deletions(&pipeline.settings.stream).await);
    while let Some(at) = deletions.next().await {
        reports.send(Report::StreamDeleted(at)).await.ok();
    }
}

async fn hear_of_pauses(pipeline: Arc<Pipeline>, services: Arc<Services>, requests: Arc<Requests>) {
    let mut changes =
        pin!(services.broker.pause_changes(&services.config.namespace, &pipeline.name).await);
    while changes.next().await.is_some() {
        requests.look.notify_one();
    }
}

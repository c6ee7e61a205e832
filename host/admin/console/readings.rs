//! The status of all pipelines over all hosts, and its last quarter of an hour.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::App;
use super::attendance::{Attendance, Present};
use crate::model::{Blocker, BlockerKind};
use crate::ops::cron::{self, CronStatus};
use crate::ops::status::{PipelineStatus, Scope, measure, status};
use crate::ops::webhooks::{self, WebhookStatus};

pub const KEPT_FOR: Duration = Duration::from_secs(15 * 60);
/// However many watch, the broker and the hosts are asked at most this often.
const WHEN_WATCHED: Duration = Duration::from_millis(1_500);
/// So that the charts have a past when someone comes.
const WHEN_UNWATCHED: Duration = Duration::from_secs(20);
const MAY_TAKE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Readings {
    latest: Mutex<Arc<Reading>>,
    is_outdated: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Reading {
    taken_at: Option<Instant>,
    /// Counted from the end of the reading, or a slow one would be repeated by each who waited for it.
    fresh_until: Option<Instant>,
    pub pipelines: Vec<PipelineStatus>,
    pub crons: Vec<CronStatus>,
    pub webhooks: Vec<WebhookStatus>,
    /// If there is any, the pipelines are only as this host sees them.
    pub trouble: Option<Blocker>,
    pub attendance: Attendance,
    pub past: BTreeMap<String, VecDeque<Point>>,
    /// The subjects of source streams that the file does not declare.
    pub foreign_streams: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub at: Instant,
    pub waiting: f64,
    pub settled_per_second: f64,
    pub failed_per_second: f64,
    pub dead: f64,
}

pub async fn keep_reading(app: Arc<App>) {
    loop {
        sleep(WHEN_WATCHED).await;
        if app.roster.borrow().console_token.is_some() {
            app.readings.latest(&app).await;
        }
        sleep(WHEN_UNWATCHED).await;
    }
}

impl Readings {
    pub async fn latest(&self, app: &App) -> Arc<Reading> {
        let mut latest = self.latest.lock().await;
        if self.is_outdated.swap(false, Relaxed)
            || latest.fresh_until.is_none_or(|at| Instant::now() >= at)
        {
            let (now, slow) =
                (Instant::now(), || BlockerKind::Broker.because("the broker is slow to answer"));
            let crons =
                async { cron::status(&app.config(), app.broker().await?, Scope::Namespace).await };
            let webhooks = async {
                webhooks::status(&app.config(), app.broker().await?, Scope::Namespace).await
            };
            let asking = async { tokio::try_join!(ask(app), crons, webhooks) };
            let found = timeout(MAY_TAKE, asking).await.unwrap_or_else(|_| Err(slow()));
            let reading = Arc::make_mut(&mut latest);
            match found {
                Ok(((pipelines, streams), crons, webhooks)) => {
                    reading.crons = crons;
                    reading.webhooks = webhooks;
                    reading.advance(pipelines, now);
                    (reading.trouble, reading.foreign_streams) = (None, streams);
                }
                Err(blocker) => {
                    reading.crons.clear();
                    reading.webhooks.clear();
                    (reading.pipelines, reading.trouble) = (own_view(app), Some(blocker))
                }
            }
            (reading.taken_at, reading.fresh_until) =
                (Some(now), Some(Instant::now() + WHEN_WATCHED));
        }
        latest.clone()
    }

    /// After a change that the next page should show.
    pub fn outdate(&self) {
        self.is_outdated.store(true, Relaxed);
    }
}

async fn ask(app: &App) -> Result<(Vec<PipelineStatus>, BTreeMap<String, Vec<String>>), Blocker> {
    let (config, broker, mut streams) = (app.config(), app.broker().await?, BTreeMap::new());
    let pipelines = status(&config, broker, Scope::Namespace).await?;
    for name in config.consumers().map(|(_, pipeline)| &*pipeline.stream) {
        if !config.streams.contains_key(name) && !streams.contains_key(name) {
            let stream = broker.stream(name).await.ok().flatten();
            streams.insert(
                name.into(),
                stream.map(|stream| stream.config.subjects).unwrap_or_default(),
            );
        }
    }
    Ok((pipelines, streams))
}

fn own_view(app: &App) -> Vec<PipelineStatus> {
    let roster = app.roster.borrow();
    let view = roster.pipelines.iter().map(|pipeline| {
        let host = pipeline.status("this host");
        let blocker = host.blocker.as_ref().filter(|blocker| blocker.kind != BlockerKind::Broker);
        PipelineStatus {
            live: None,
            canary: None,
            partitions: Vec::new(),
            pipeline: pipeline.name.clone(),
            state: host.state,
            detail: String::new(),
            // The broker's own trouble has a notice already.
            notes: Vec::from_iter(blocker.map(|blocker| blocker.detail.clone())),
            is_failing: false,
            backlog: None,
            unacked: None,
            dead: 0,
            replaying: 0,
            stores: Default::default(),
            keys: None,
            hosts: vec![host],
            pace: None,
        }
    });
    view.collect()
}

impl Reading {
    fn advance(&mut self, mut pipelines: Vec<PipelineStatus>, now: Instant) {
        if let Some(then) = self.taken_at.filter(|_| self.trouble.is_none()) {
            measure(&mut pipelines, &self.pipelines, now - then);
        }
        let mut before = std::mem::take(&mut self.past);
        for status in &pipelines {
            let mut points = before.remove(&status.pipeline).unwrap_or_default();
            points.retain(|point| now - point.at <= KEPT_FOR);
            points.extend(status.pace.map(|pace| Point {
                at: now,
                waiting: status.waiting() as f64,
                settled_per_second: pace.out_per_second,
                failed_per_second: pace.failed_per_second,
                dead: status.dead as f64,
            }));
            self.past.insert(status.pipeline.clone(), points);
        }
        self.pipelines = pipelines;
        self.attendance.advance(self.present(), Timestamp::now());
    }

    fn present(&self) -> Present {
        let crons = self.crons.iter().flat_map(|it| &it.hosts).map(|it| &it.host);
        let webhooks = self.webhooks.iter().flat_map(|it| &it.hosts).map(|it| &it.host);
        let mut present: Present =
            crons.chain(webhooks).map(|host| (host.clone(), Default::default())).collect();
        for status in &self.pipelines {
            for host in &status.hosts {
                let process = present.entry(host.host.clone()).or_default();
                process.started_at = host.started_at;
                process.pipelines.insert(status.pipeline.clone());
            }
        }
        present
    }

    /// A count of dead letters, unless the broker could not be asked.
    pub fn known(&self, count: u64) -> Option<u64> {
        self.trouble.is_none().then_some(count)
    }
}

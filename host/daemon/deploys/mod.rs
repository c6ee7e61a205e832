//! Runs a pipeline with `deploy = true` on the version that its record names.
//!
//! This stands between the supervisor and the running pipeline. It gives each reading of the config
//! the live handler and the canary, so a deploy reaches the driver as a reload does.

mod desk;
mod referee;
mod shelf;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

pub use shelf::vet;

use super::tasks::Versions;
use crate::broker::VersionStore;
use crate::config::ConfigError;
use crate::execute::Plan;
use crate::model::{Blocker, BlockerKind, Id};
use crate::pipeline::{Canary, Pipeline, Services};
use crate::stored::versions::{Change, Record, STAGED_FOR, Version};
use desk::Desk;
use shelf::Shelf;

/// For a host that has missed the word of a change.
const LOOK_EVERY: Duration = Duration::from_secs(2);

type Sender = watch::Sender<(Arc<Pipeline>, Arc<Services>)>;

/// Passes on each reading of the config, until the pipeline leaves the file.
pub async fn keep_following(mut readings: Versions, to: Sender) {
    let (address, mut kept) = (Id::random().to_string(), Vec::new());
    loop {
        let (pipeline, services) = readings.borrow_and_update().clone();
        let following = async {
            if !pipeline.settings.deploy {
                (kept, *pipeline.health.versions.lock()) = Default::default();
                if !Arc::ptr_eq(&to.borrow().0, &pipeline) {
                    to.send_replace((pipeline.clone(), services.clone()));
                }
                return std::future::pending().await;
            }
            let (pipeline, services) = (&pipeline, &services);
            let store = &services.versions(&pipeline.name);
            let (changed, progress) = (&Notify::new(), &Mutex::default());
            let desk = Desk { pipeline, services, store, address: &address, changed, progress };
            let shelf = Shelf::new(pipeline.clone(), services.clone(), &mut kept);
            let follower = Follower { desk: &desk, shelf, to: &to, sent: None };
            tokio::join!(
                desk.serve(),
                follower.follow(),
                referee::keep_judging(pipeline, store, &address)
            );
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(following) => break,
            changed = readings.changed() => if changed.is_err() { return },
        }
    }
    // Dropping the sender now would end the pipeline as a reload does, and not as a shutdown.
    to.closed().await;
}

/// What a host tells a waiting command.
#[derive(Default)]
struct Progress {
    serving: Vec<Id>,
    staged: Option<(Id, Result<(), String>)>,
}

struct Follower<'a> {
    desk: &'a Desk<'a>,
    shelf: Shelf<'a>,
    to: &'a Sender,
    /// What the pipeline was last given under this reading.
    sent: Option<Arc<Pipeline>>,
}

impl Follower<'_> {
    async fn follow(mut self) {
        let Desk { store, changed, pipeline, .. } = *self.desk;
        let mut pruned_for = None;
        loop {
            let read = store.read().await;
            match &read {
                Ok(record) => remember(pipeline, store, record).await,
                Err(blocker) if self.to.borrow().0.plan.is_err() => {
                    pipeline.health.set_blocker(Some(blocker.clone()))
                }
                Err(blocker) => tracing::debug!(pipeline = pipeline.name, "{blocker}"),
            }
            // Without a broker, a reload still applies to the version that was live.
            let known = pipeline.health.versions.lock().clone();
            if let Some(change) = known.and_then(|record| self.apply(&record)) {
                store.change(&change).await.ok();
            }
            if let Ok(record) = read {
                let uploads = Some(Vec::from_iter(record.components().map(|it| it.upload)));
                if uploads != pruned_for && store.prune().await.is_ok() {
                    pruned_for = uploads;
                }
            }
            tokio::select! {
                () = changed.notified() => {}
                () = self.shelf.await_load() => {}
                () = sleep(LOOK_EVERY) => {}
            }
        }
    }

    /// Loads and runs what the record says. Returns a change that the record needs.
    fn apply(&mut self, record: &Record) -> Option<Change> {
        self.shelf.keep_only(record);
        let live = self.shelf.live(record);
        let mut load = |version: &Version| self.shelf.get(Some(&version.component));
        let canary = record.canary.as_ref().and_then(|it| Some((it, load(&it.version)?)));
        let staged = record.staged.as_ref().filter(|staged| staged.is_uploaded);
        let staged = staged.and_then(|it| Some((it.version.id, load(&it.version)?)));
        // A broker that is away may return, so that is no verdict on a version.
        let verdict = |loaded: Result<Arc<Plan>, Blocker>| match loaded {
            Err(blocker) if blocker.kind == BlockerKind::Broker => None,
            loaded => Some(loaded),
        };
        self.desk.progress.lock().staged = staged.and_then(|(id, loaded)| {
            Some((id, verdict(loaded)?.map(drop).map_err(|blocker| blocker.detail)))
        });
        let (canary, change) = match canary.and_then(|(it, loaded)| Some((it, verdict(loaded)?))) {
            Some((terms, Ok(plan))) => (Some(Canary { plan, terms: terms.clone() }), None),
            Some((terms, Err(blocker))) => {
                let reason = format!("{} cannot load it: {blocker}", super::host_name());
                (None, Some(Change::RollBack { id: terms.version.id, reason }))
            }
            None => (None, None),
        };
        match live.and_then(verdict) {
            Some(plan) => self.run(record, plan, canary),
            // A canary that has ended must not wait for the live version to load.
            None if canary.is_none() => self.end_canary(),
            None => {}
        }
        let is_stale = |version: &&Version| {
            Timestamp::now().duration_since(version.deployed_at).unsigned_abs() > STAGED_FOR
        };
        let stale = record.staged.as_ref().map(|staged| &staged.version).filter(is_stale);
        change.or(stale.map(|version| Change::Abandon { id: version.id }))
    }

    fn run(&mut self, record: &Record, plan: Result<Arc<Plan>, Blocker>, canary: Option<Canary>) {
        let pipeline = self.desk.pipeline;
        let canary = canary.filter(|_| plan.is_ok());
        let live = record.live.as_ref().filter(|_| plan.is_ok());
        let trial = canary.as_ref().map(|canary| &canary.terms.version);
        self.desk.progress.lock().serving = live.into_iter().chain(trial).map(|it| it.id).collect();
        let plan = plan.map_err(|blocker| {
            pipeline.health.set_blocker(Some(blocker.clone()));
            ConfigError::plain(&blocker.detail, "")
        });
        let next = Pipeline { plan, canary, ..(**pipeline).clone() };
        let gist = |it: &Pipeline| {
            let plan = it.plan.as_ref().ok().map(Arc::as_ptr);
            (plan, it.canary.as_ref().map(|canary| canary.terms.version.id))
        };
        if self.sent.as_deref().map(gist) == Some(gist(&next)) {
            return;
        }
        let digest = |it: &Pipeline| Some(it.plan.as_ref().ok()?.handler.digest.clone());
        if let Some(live) = live.filter(|_| digest(&self.to.borrow().0) != digest(&next)) {
            let (pipeline, digest) = (&pipeline.name, &live.component.digest);
            tracing::info!(pipeline, "version {digest:.12} is live");
        }
        let next = self.sent.insert(Arc::new(next)).clone();
        self.to.send_replace((next, self.desk.services.clone()));
    }

    fn end_canary(&mut self) {
        let (running, services) = self.to.borrow().clone();
        if running.canary.is_some() {
            self.sent = None;
            let without = Pipeline { canary: None, ..(*running).clone() };
            self.to.send_replace((Arc::new(without), services));
        }
    }
}

/// A host that knows of a live version goes on with it if the record loses it, and sees to it that
/// no other host falls back on `handler`.
async fn remember(pipeline: &Pipeline, store: &VersionStore, record: &Record) {
    let known = pipeline.health.versions.lock().as_ref().and_then(|known| known.live.clone());
    if record.live.is_none() && known.is_some() && !record.is_lost {
        let problem = "the record of its versions is lost; deploy again before a host restarts";
        tracing::warn!(pipeline = pipeline.name, "{problem}");
        store.change(&Change::MarkLost).await.ok();
    }
    let live = record.live.clone().or(known);
    *pipeline.health.versions.lock() = Some(Record { live, ..record.clone() });
}

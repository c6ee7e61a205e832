//! The versions of one pipeline that a host has loaded, or is loading, under one reading of the config.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt as _;
use futures_util::future::{Either, ready};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::config::ConfigError;
use crate::execute::{Plan, Purpose};
use crate::model::{Blocker, BlockerKind, Id};
use crate::pipeline::{Pipeline, Services};
use crate::stored::versions::{Component, Record};

/// A load that failed is tried again after this many times as long as it took, since a compile can
/// take minutes.
const REST: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_secs(1);

type Loaded = Result<Arc<Plan>, Blocker>;

pub struct Shelf<'a> {
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    /// By upload. `None` is the pipeline's `handler`.
    /// By upload and digest, since the deployer names both.
    slots: BTreeMap<Option<(Id, String)>, Slot>,
    /// One plan for each version, also from earlier readings. It keeps that version's code in
    /// memory, so that neither a reload nor a rollback compiles.
    kept: &'a mut Vec<Arc<Plan>>,
    has_loaded: Arc<Notify>,
}

#[derive(Default)]
struct Slot {
    loaded: Option<Loaded>,
    loading: Option<Loading>,
    retry_at: Option<Instant>,
}

struct Loading {
    result: tokio::sync::oneshot::Receiver<Loaded>,
    began: Instant,
    _task: AbortOnDropHandle<()>,
}

impl<'a> Shelf<'a> {
    pub fn new(
        pipeline: Arc<Pipeline>,
        services: Arc<Services>,
        kept: &'a mut Vec<Arc<Plan>>,
    ) -> Self {
        Self { pipeline, services, kept, slots: BTreeMap::new(), has_loaded: Arc::default() }
    }

    /// As [`Self::get`], for what the pipeline should run.
    pub fn live(&mut self, record: &Record) -> Option<Loaded> {
        match record.to_run() {
            Ok(component) => self.get(component),
            Err(blocker) => Some(Err(blocker)),
        }
    }

    /// Starts to load it if need be, and gives `None` until that has ended for the first time.
    pub fn get(&mut self, component: Option<&Component>) -> Option<Loaded> {
        let slot =
            self.slots.entry(component.map(|it| (it.upload, it.digest.clone()))).or_default();
        if let Some(loading) = &mut slot.loading
            && let Ok(loaded) = loading.result.try_recv()
        {
            let is_brokers = loaded.as_ref().is_err_and(|it| it.kind == BlockerKind::Broker);
            let rest = if is_brokers { Duration::ZERO } else { loading.began.elapsed() * REST };
            let retry_at = loaded.is_err().then(|| Instant::now() + rest.max(SHORTEST_REST));
            if let Ok(plan) = &loaded {
                self.kept.retain(|kept| kept.handler.digest != plan.handler.digest);
                self.kept.push(plan.clone());
            }
            *slot = Slot { loaded: Some(loaded), loading: None, retry_at };
        }
        let is_due = slot.loaded.is_none() || slot.retry_at.is_some_and(|at| at <= Instant::now());
        if is_due && slot.loading.is_none() {
            let (sender, result) = tokio::sync::oneshot::channel();
            let (pipeline, services) = (self.pipeline.clone(), self.services.clone());
            let has_loaded = self.has_loaded.clone();
            let loading = load_aside(pipeline, services, component.cloned()).map(move |loaded| {
                sender.send(loaded).ok();
                has_loaded.notify_one();
            });
            let _task = AbortOnDropHandle::new(tokio::spawn(loading));
            slot.loading = Some(Loading { result, began: Instant::now(), _task });
        }
        slot.loaded.clone()
    }

    pub async fn await_load(&self) {
        self.has_loaded.notified().await;
    }

    /// Forgets all but what runs, what may run next, and what a rollback would go to.
    pub fn keep_only(&mut self, record: &Record) {
        let canary = record.canary.iter().map(|canary| &canary.version);
        let staged = record.staged.iter().map(|staged| &staged.version);
        let versions = record.live.iter().chain(canary).chain(staged).chain(record.previous());
        let wanted = Vec::from_iter(versions.map(|version| &version.component));
        self.slots.retain(|key, _| match key {
            Some((upload, digest)) => {
                wanted.iter().any(|it| (it.upload, &it.digest) == (*upload, digest))
            }
            None => record.live.is_none(),
        });
        self.kept.retain(|plan| wanted.iter().any(|it| it.digest == plan.handler.digest));
    }
}

/// Hashing and linking a large component would hold up an I/O thread. Dropping this ends the compiler.
async fn load_aside(
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    component: Option<Component>,
) -> Loaded {
    let (runtime, dropped) = (Handle::current(), CancellationToken::new());
    let _guard = dropped.clone().drop_guard();
    let loading = tokio::task::spawn_blocking(move || {
        runtime.block_on(dropped.run_until_cancelled(load(
            &pipeline,
            &services,
            component.as_ref(),
        )))
    });
    loading.await.ok().flatten().unwrap_or_else(|| {
        Err(BlockerKind::Host.because("a bug in the host ended a load; please report it"))
    })
}

async fn load(pipeline: &Pipeline, services: &Services, component: Option<&Component>) -> Loaded {
    let (Services { config, compiler, guests, .. }, name) = (services, &pipeline.name);
    let blocker = |error: ConfigError| BlockerKind::Handler.because(error.summary());
    let (secrets, purpose) = (config.guest_config(name).map_err(blocker)?, Purpose::Production);
    let plan = match component {
        None => Plan::load(config, name, secrets, purpose, compiler, guests).await.map_err(blocker),
        Some(component) => {
            let store = services.versions(name);
            // Code in memory may be another pipeline's, and a digest alone must not get it. What runs
            // already goes on even if its bytes are lost.
            let is_running =
                pipeline.health.status("").handler_digest.as_ref() == Some(&component.digest);
            let wasm = match is_running {
                true => Either::Left(store.fetch(component)),
                false => Either::Right(ready(Ok(store.fetch(component).await?))),
            };
            let deployed = (&*component.digest, wasm);
            Plan::load_deployed(config, name, secrets, purpose, deployed, compiler, guests).await
        }
    };
    plan.map(Arc::new)
}

/// For a reload: the pipeline, with what it would run loaded under its new settings. It is `None` if
/// that is nothing, or is not known.
pub async fn vet(pipeline: &Pipeline, services: &Services) -> Option<Pipeline> {
    let known = pipeline.health.versions.lock().clone();
    let record = match known {
        Some(record) => record,
        None => services.versions(&pipeline.name).read().await.ok()?,
    };
    let component = record.to_run().ok()?;
    let has_run = pipeline.health.status("").handler_digest.is_some();
    if component.is_none() && pipeline.settings.handler.is_none() && !has_run {
        return None;
    }
    let plan = load(pipeline, services, component).await.map_err(|blocker| {
        ConfigError::plain(&format!("pipeline `{}`: {blocker}", pipeline.name), "")
    });
    Some(Pipeline { plan, ..pipeline.clone() })
}

//! Keeps one pipeline going, whatever becomes of the others.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::layout::Follower;
use crate::broker::Broker;
use crate::broker::provision::Pass;
use crate::execute::{Plan, Purpose};
use crate::letter_store::{Store, Sweeper};
use crate::model::{BlockerKind, text};
use crate::ops::redrive;
use crate::pipeline::{self, Pipeline, PipelineSpec, Roster, Services};

const RETRY_EVERY: Duration = Duration::from_secs(2);

/// Each reload's version of one pipeline. The sender goes when the pipeline leaves the file.
pub type Versions = watch::Receiver<(Arc<Pipeline>, Arc<Services>)>;

pub async fn keep_running(mut versions: Versions, mut pass: Pass) {
    let drain = versions.borrow().1.drain.clone();
    let mut layout = Follower::default();
    while !drain.is_cancelled() && versions.has_changed().is_ok() {
        let (pipeline, services) = versions.borrow_and_update().clone();
        let health = pipeline.health.clone();
        let preparing = async {
            let plan = wait_for_handler(&pipeline, &services).await;
            layout.read(&pipeline, &services).await;
            plan
        };
        let plan = tokio::select! {
            plan = preparing => plan,
            _ = versions.changed() => {
                pass = Pass::Start;
                continue;
            }
            () = drain.cancelled() => return,
        };
        let spec = PipelineSpec {
            pipeline: layout.apply(pipeline.clone()),
            plan,
            services: services.clone(),
        };
        let (sender, specs) = watch::channel(spec);
        let running = tokio::spawn(pipeline::run(specs, pass));
        pass = Pass::Repair;
        let passing_on = async {
            let changed = tokio::select! {
                () = pass_on(&mut versions, sender, &mut pass, &layout) => None,
                changed = layout.await_change(&pipeline, &services) => Some(changed),
            };
            if let Some(changed) = changed {
                (layout, pass) = (changed, Pass::Start);
            }
            pending().await
        };
        let ended = tokio::select! {
            ended = AbortOnDropHandle::new(running) => ended,
            never = passing_on => never,
        };
        if ended.is_err() {
            // What it held was dropped unsettled, so it comes again.
            health.set_blocker(Some(BlockerKind::Host.because(
                "a bug in the host stopped the pipeline, which starts again; please report it",
            )));
            drain.run_until_cancelled(sleep(RETRY_EVERY)).await;
        }
    }
}

/// Gives the running pipeline each reload that it can take up in its stride. For any other, this
/// returns, and the pipeline drains.
async fn pass_on(
    versions: &mut Versions,
    to: watch::Sender<PipelineSpec>,
    pass: &mut Pass,
    layout: &Follower,
) {
    while versions.changed().await.is_ok() {
        *pass = Pass::Start;
        let (pipeline, services) = versions.borrow().clone();
        let pipeline = layout.apply(pipeline);
        let can_swap = pipeline.settings.can_hot_swap(&to.borrow().pipeline.settings);
        let Some(plan) = pipeline.plan.clone().ok().filter(|_| can_swap) else { return };
        to.send_replace(PipelineSpec { pipeline, plan, services });
    }
}

pub async fn keep_redriving(mut versions: Versions) {
    loop {
        let (pipeline, services) = versions.borrow_and_update().clone();
        let redriving = async {
            let Some(settings) = &pipeline.settings.redrive else { return pending().await };
            let store = Store { broker: &services.broker, namespace: &services.config.namespace };
            redrive::keep_redriving(store, &pipeline.name, settings).await;
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(redriving) => return,
            changed = versions.changed() => if changed.is_err() { return },
        }
    }
}

pub async fn keep_sweeping(broker: Broker, roster: watch::Receiver<Roster>) {
    let mut sweeper = Sweeper::default();
    loop {
        let config = roster.borrow().config.clone();
        let store = Store { broker: &broker, namespace: &config.namespace };
        match sweeper.sweep(store).await {
            Ok(0) => {}
            Ok(count) => {
                let letters = text::count(count, "dead letter");
                tracing::info!("deleted the parts that {letters} left behind");
            }
            // The pipelines say what is wrong with the broker.
            Err(blocker) if blocker.kind == BlockerKind::Broker => tracing::debug!("{blocker}"),
            Err(blocker) => {
                tracing::warn!("cannot delete the leftover parts of large dead letters: {blocker}")
            }
        }
        sleep(Sweeper::pause(store, config.dlq.max_age.map(|age| age.0)).await).await;
    }
}

/// Tries again when the file changes or its secrets appear. A compile that failed can have taken
/// minutes, so it is not repeated for nothing.
async fn wait_for_handler(pipeline: &Pipeline, services: &Services) -> Arc<Plan> {
    let Services { config, compiler, guests, .. } = services;
    let inputs = || {
        let file = config.handler_file(&pipeline.settings).and_then(|file| file.metadata().ok());
        (
            file.map(|file| (file.len(), file.modified().ok(), file.permissions())),
            config.guest_config(&pipeline.name).is_ok(),
        )
    };
    let load = async || {
        let secrets = config.guest_config(&pipeline.name)?;
        Plan::load(config, &pipeline.name, secrets, Purpose::Production, compiler, guests).await
    };
    let (mut plan, mut tried) = (pipeline.plan.clone(), None);
    loop {
        match &plan {
            Ok(plan) => return plan.clone(),
            // Its handler comes with a later version.
            Err(_) if pipeline.settings.deploy => pending().await,
            Err(error) => {
                pipeline.health.set_blocker(Some(BlockerKind::Handler.because(error.summary())))
            }
        }
        sleep(RETRY_EVERY).await;
        if tried.replace(inputs()) != tried {
            plan = load().await.map(Arc::new);
        }
    }
}

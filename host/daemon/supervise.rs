//! Keeps one pipeline going, whatever becomes of the others.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Loader;
use super::release::Loaded;
use crate::broker::provision::Pass;
use crate::execute::Plan;
use crate::letter_store::Store;
use crate::model::BlockerKind;
use crate::ops::redrive;
use crate::pipeline::{self, Assignment, Services};

const RETRY_EVERY: Duration = Duration::from_secs(2);

/// What a release means for one pipeline. The sender goes when the pipeline leaves the file.
#[derive(Clone)]
pub struct Brief {
    pub loaded: Loaded,
    pub loader: Arc<Loader>,
    pub services: Arc<Services>,
}

pub async fn keep_running(mut briefs: watch::Receiver<Brief>, mut pass: Pass) {
    let (drain, health) = {
        let brief = briefs.borrow();
        (brief.services.drain.clone(), brief.loaded.pipeline.health.clone())
    };
    while !drain.is_cancelled() && briefs.has_changed().is_ok() {
        let Brief { loaded, loader, services } = briefs.borrow_and_update().clone();
        let pipeline = loaded.pipeline.clone();
        let plan = tokio::select! {
            plan = wait_for_handler(loaded, loader) => plan,
            _ = briefs.changed() => {
                pass = Pass::Start;
                continue;
            }
            () = drain.cancelled() => return,
        };
        let (sender, assignments) = watch::channel(Assignment { pipeline, plan, services });
        let running = tokio::spawn(pipeline::run(assignments, pass));
        pass = Pass::Repair;
        let passing_on = async {
            pass_on(&mut briefs, sender, &mut pass).await;
            pending().await
        };
        let ended = tokio::select! {
            ended = AbortOnDropHandle::new(running) => ended,
            never = passing_on => never,
        };
        let blocker = match ended {
            Ok(Ok(())) => continue,
            Ok(Err(blocker)) => blocker,
            // What it held was dropped unsettled, so it comes again.
            Err(_) => BlockerKind::Host.because(
                "a bug in the host stopped the pipeline, which starts again; please report it",
            ),
        };
        health.cannot_start(&blocker);
        drain.run_until_cancelled(sleep(RETRY_EVERY)).await;
    }
}

/// Gives the running pipeline each reload that it can take up in its stride. For any other, this
/// returns, and the pipeline drains.
async fn pass_on(
    briefs: &mut watch::Receiver<Brief>,
    to: watch::Sender<Assignment>,
    pass: &mut Pass,
) {
    while briefs.changed().await.is_ok() {
        *pass = Pass::Start;
        let Brief { loaded: Loaded { pipeline, plan }, services, .. } = briefs.borrow().clone();
        let reads_alike = pipeline.settings.reads_like(&to.borrow().pipeline.settings);
        let Some(plan) = plan.ok().filter(|_| reads_alike) else { return };
        to.send_replace(Assignment { pipeline, plan, services });
    }
}

pub async fn keep_redriving(mut briefs: watch::Receiver<Brief>) {
    loop {
        let Brief { loaded: Loaded { pipeline, .. }, services, .. } =
            &briefs.borrow_and_update().clone();
        let redriving = async {
            let Some(settings) = &pipeline.settings.redrive else { return pending().await };
            let store = Store { broker: &services.broker, namespace: &services.config.namespace };
            redrive::keep_redriving(store, &pipeline.name, settings).await;
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(redriving) => return,
            changed = briefs.changed() => if changed.is_err() { return },
        }
    }
}

/// Tries again when the file changes or its secrets appear. A compile that failed can have taken
/// minutes, so it is not repeated for nothing.
async fn wait_for_handler(Loaded { pipeline, mut plan }: Loaded, loader: Arc<Loader>) -> Arc<Plan> {
    let config = &loader.config;
    let inputs = || {
        let file = std::fs::metadata(config.locate(&pipeline.settings.handler)).ok();
        (
            file.map(|file| (file.len(), file.modified().ok(), file.permissions())),
            config.guest_config(&pipeline.name).is_ok(),
        )
    };
    let mut tried = None;
    loop {
        match &plan {
            Ok(plan) => return plan.clone(),
            Err(error) => {
                pipeline.health.cannot_start(&BlockerKind::Handler.because(error.summary()))
            }
        }
        sleep(RETRY_EVERY).await;
        if tried.replace(inputs()) != tried {
            plan = loader.load(&pipeline.name).await;
        }
    }
}

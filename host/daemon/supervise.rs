//! Keeps one pipeline going, whatever becomes of the others.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Loader;
use crate::broker::provision::Pass;
use crate::config::ConfigError;
use crate::execute::Plan;
use crate::model::BlockerKind;
use crate::pipeline::{Pipeline, Services};

const RETRY_EVERY: Duration = Duration::from_secs(2);

pub async fn keep_running(
    pipeline: Arc<Pipeline>,
    plan: Result<Arc<Plan>, ConfigError>,
    mut pass: Pass,
    loader: Arc<Loader>,
    services: Arc<Services>,
) {
    let Some(plan) =
        services.drain.run_until_cancelled(wait_for_handler(&pipeline, plan, &loader)).await
    else {
        return;
    };
    while !services.drain.is_cancelled() {
        let running = pipeline.clone().run(
            plan.clone(),
            services.clone(),
            std::mem::replace(&mut pass, Pass::Repair),
        );
        let blocker = match AbortOnDropHandle::new(tokio::spawn(running)).await {
            Ok(Ok(())) => return,
            Ok(Err(blocker)) => blocker,
            // What it held was dropped unsettled, so it comes again.
            Err(_) => BlockerKind::Host.because(
                "a bug in the host stopped the pipeline, which starts again; please report it",
            ),
        };
        pipeline.health.cannot_start(&blocker);
        services.drain.run_until_cancelled(sleep(RETRY_EVERY)).await;
    }
}

/// Tries again when the file changes or its secrets appear. A compile that failed can have taken
/// minutes, so it is not repeated for nothing.
async fn wait_for_handler(
    pipeline: &Pipeline,
    mut plan: Result<Arc<Plan>, ConfigError>,
    loader: &Loader,
) -> Arc<Plan> {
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

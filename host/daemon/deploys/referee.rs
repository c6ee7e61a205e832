//! Shares what this host has seen of a canary, and ends the canary when all that the hosts have seen
//! allows. Every host does so, and the first ruling stands.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use crate::broker::VersionStore;
use crate::flow::{Ruling, judge};
use crate::model::Blocker;
use crate::pipeline::Pipeline;
use crate::stored::versions::{Canary, Change};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// `host` names this process among the others.
pub async fn keep_judging(pipeline: &Pipeline, store: &VersionStore, host: &str) {
    loop {
        sleep(LOOK_EVERY).await;
        let canary = pipeline.health.versions.lock().as_ref().and_then(|it| it.canary.clone());
        // The pipeline says what is wrong with the broker.
        if let Some(canary) = canary
            && let Err(blocker) = look(pipeline, store, host, &canary).await
        {
            tracing::debug!(pipeline = pipeline.name, "cannot judge the canary: {blocker}");
        }
    }
}

async fn look(
    pipeline: &Pipeline,
    store: &VersionStore,
    host: &str,
    canary: &Canary,
) -> Result<(), Blocker> {
    let (id, digest) = (canary.version.id, &canary.version.component.digest);
    let total = store.share_tally(id, host, &pipeline.health.tally_of(id)).await?;
    let (change, what) = match judge(&total, Timestamp::now() >= canary.until) {
        None => return Ok(()),
        Some(Ruling::Promote) => (Change::Promote { id }, "is promoted".into()),
        Some(Ruling::RollBack(reason)) => {
            let what = format!("is rolled back: {}", crate::model::text::Line(&reason));
            (Change::RollBack { id, reason }, what)
        }
    };
    if store.change(&change).await?.is_ok() {
        tracing::info!(pipeline = pipeline.name, "canary {digest:.12} {what}");
    }
    Ok(())
}

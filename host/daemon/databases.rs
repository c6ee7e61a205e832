//! Looks after a pipeline's databases: it closes idle connections, and prunes the keys of `once`.

use std::time::Duration;

use tokio::time::sleep;

use super::tasks::Versions;
use crate::model::State;
use crate::model::text::{self, Line};

const EVERY: Duration = Duration::from_secs(30);

pub async fn keep_tending(mut versions: Versions) {
    loop {
        let (pipeline, services) = versions.borrow_and_update().clone();
        let (name, keep) = (&*pipeline.name, pipeline.settings.once.as_ref().map(|it| it.keep.0));
        let tending = async {
            if !pipeline.settings.has_databases() {
                return std::future::pending::<()>().await;
            }
            loop {
                sleep(keep.map_or(EVERY, |keep| EVERY.min(keep / 2))).await;
                // The keys of a pipeline that stands still belong to messages that may yet come again.
                let is_running = pipeline.health.status("").state == State::Running;
                for pool in pipeline.health.pools() {
                    pool.trim();
                    let Some(keep) = keep.filter(|_| is_running) else { continue };
                    match pool.prune(keep).await {
                        Ok(0) => {}
                        Ok(keys) => {
                            tracing::debug!(pipeline = name, "pruned {}", text::count(keys, "key"))
                        }
                        Err(error) => {
                            let error = error.to_string();
                            tracing::warn!(
                                pipeline = name,
                                "cannot delete expired keys from the table caddis_handled: {}",
                                Line(&error)
                            );
                        }
                    }
                }
            }
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(tending) => return,
            changed = versions.changed() => if changed.is_err() { return },
        }
    }
}

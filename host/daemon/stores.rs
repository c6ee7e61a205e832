//! Looks after a pipeline's stores of state and timers, beside its flow.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::tasks::Versions;
use crate::model::{Blocker, BlockerKind, State, text};
use crate::ops::stores::Stores;
use crate::ops::stores::revive::Reviver;
use crate::ops::stores::sweep::Sweeper;
use crate::pipeline::Pipeline;

const REVIVE_EVERY: Duration = Duration::from_secs(5);
const LOOK_ON_AFTER: Duration = Duration::from_millis(100);
/// After a long look it rests this many times as long, so that live messages keep the broker.
const REST: u32 = 10;

pub async fn keep_tending(mut versions: Versions) {
    let (mut sweeper, mut reviver) = (Sweeper::default(), Reviver::default());
    loop {
        let (pipeline, services) = versions.borrow_and_update().clone();
        let (name, settings) = (&*pipeline.name, &pipeline.settings);
        let stores =
            Stores { config: &services.config, broker: &services.broker, name, pipeline: settings };
        let sweeping = async {
            while settings.has_records() {
                let pause = Sweeper::pause(stores);
                let swept = in_turn(&pipeline, pause, "sweep the state", sweeper.sweep(stores));
                if let swept @ 1.. = swept.await {
                    tracing::debug!(pipeline = name, "swept {}", text::count(swept, "record"));
                }
            }
        };
        let reviving = async {
            while settings.timers.is_some() {
                let pause = if reviver.is_behind { LOOK_ON_AFTER } else { REVIVE_EVERY };
                let look = reviver.revive(stores);
                let revived = in_turn(&pipeline, pause, "fire overdue timers", look);
                if let revived @ 1.. = revived.await {
                    let timers = text::count(revived, "overdue timer");
                    tracing::warn!(
                        pipeline = name,
                        "set {timers} again; was the broker's storage full?"
                    );
                }
            }
        };
        let tending = async {
            tokio::join!(sweeping, reviving);
            pending::<()>().await
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(tending) => return,
            changed = versions.changed() => if changed.is_err() { return },
        }
    }
}

/// Does the work after a pause, unless another host is the active one.
async fn in_turn(
    pipeline: &Pipeline,
    pause: Duration,
    what: &str,
    work: impl Future<Output = Result<usize, Blocker>>,
) -> usize {
    sleep(pause).await;
    if pipeline.health.status("").state == State::Standby {
        return 0;
    }
    let began = Instant::now();
    let done = Box::pin(work).await.unwrap_or_else(|blocker| {
        match blocker.kind {
            // The pipeline says what is wrong with the broker and its streams.
            BlockerKind::Broker | BlockerKind::Missing => tracing::debug!("{blocker}"),
            _ => tracing::warn!(pipeline = pipeline.name, "cannot {what}: {blocker}"),
        }
        0
    });
    if done == 0 {
        sleep((began.elapsed() * REST).min(Duration::from_secs(60))).await;
    }
    done
}

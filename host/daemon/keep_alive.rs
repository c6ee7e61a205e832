//! Keeps a consumer with an `inactive_threshold` alive while no flow does.

use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::tasks::Versions;
use super::wait_for_broker;
use crate::broker::{Broker, ConnectError};
use crate::config::{Config, Connection, Mode};
use crate::flow;

const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
const NOTICE_BLOCKER_WITHIN: Duration = Duration::from_millis(250);

/// Reaches the broker, and keeps the file's consumers alive until it is dropped. It has a task of
/// its own, since loading handlers can take minutes and blocks the thread that does it.
pub struct Arrival {
    pub(super) connection: Connection,
    broker: oneshot::Receiver<Result<Broker, ConnectError>>,
    _task: AbortOnDropHandle<()>,
}

impl Arrival {
    pub fn begin(config: &Config, connection: Connection) -> Self {
        let (sender, broker) = oneshot::channel();
        let (consumers, settings) = (consumers(config), connection.clone());
        let task = tokio::spawn(async move {
            let connected = wait_for_broker(&settings).await;
            let broker = connected.as_ref().ok().cloned();
            sender.send(connected).ok();
            if let Some(broker) = broker {
                keep_all(broker, consumers).await;
            }
        });
        Self { connection, broker, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) async fn broker(&mut self) -> anyhow::Result<Broker> {
        Ok((&mut self.broker).await??)
    }
}

/// For the pipelines that a reload adds, until the result is dropped.
pub fn while_reloading(broker: &Broker, old: &Config, new: &Config) -> AbortOnDropHandle<()> {
    let (served, mut added) = (consumers(old), consumers(new));
    added.retain(|consumer| !served.contains(consumer));
    AbortOnDropHandle::new(tokio::spawn(keep_all(broker.clone(), added)))
}

/// A flow keeps alive only a consumer that it has accepted. A pipeline that is blocked may have no
/// flow, for want of a handler, or one that refuses the consumer.
pub async fn while_blocked(mut versions: Versions) {
    loop {
        let (pipeline, services) = versions.borrow_and_update().clone();
        let keeping = async {
            if pipeline.settings.mode == Mode::Core {
                return pending::<()>().await;
            }
            let (stream, name) = (&pipeline.settings.stream, pipeline.consumer());
            loop {
                let status = pipeline.status("");
                // A deployed version is first compiled after the host has started.
                let is_loading = pipeline.settings.deploy && status.handler_digest.is_none();
                let pause = match status.blocker.is_some() || is_loading {
                    true => keep_once(&services.broker, stream, name).await,
                    false => Some(NOTICE_BLOCKER_WITHIN),
                };
                sleep(pause.unwrap_or(LOOK_AGAIN_AFTER)).await;
            }
        };
        tokio::select! {
            _ = services.drain.run_until_cancelled(keeping) => return,
            changed = versions.changed() => if changed.is_err() { return },
        }
    }
}

/// The stream and the name of each consumer that outlives a host.
fn consumers(config: &Config) -> Vec<(String, String)> {
    let lasting = config.consumers().filter(|(_, pipeline)| pipeline.mode != Mode::Ephemeral);
    lasting.map(|(name, it)| (it.stream.to_string(), it.consumer(name).into())).collect()
}

async fn keep_all(broker: Broker, consumers: Vec<(String, String)>) {
    let broker = &broker;
    join_all(consumers.into_iter().map(|(stream, name)| async move {
        while let Some(pause) = keep_once(broker, &stream, &name).await {
            sleep(pause).await;
        }
    }))
    .await;
}

/// Returns how soon to do it again, or `None` if there is no consumer that could expire.
async fn keep_once(broker: &Broker, stream: &str, name: &str) -> Option<Duration> {
    let Ok(live) = broker.consumer(stream, name).await else { return Some(LOOK_AGAIN_AFTER) };
    let live = live?;
    let threshold = live.inactive_threshold()?;
    broker.keep_alive(&live.snapshot().name);
    Some(flow::keep_alive_every(threshold))
}

//! Pauses a pipeline on every host, until that is undone.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;

use crate::broker::Broker;
use crate::config::Config;
use crate::model::{BlockerKind, HostStatus, State};

/// Returns how many hosts run the pipeline, once they all agree.
pub async fn set_paused(
    config: &Arc<Config>,
    broker: &Broker,
    pipeline: &str,
    is_paused: bool,
) -> anyhow::Result<usize> {
    config.pipeline(pipeline)?;
    if broker.is_paused(&config.namespace, pipeline).await.is_err() && config.provision {
        // No host has run yet.
        super::twins::provision_unless_found(config, broker).await?;
    }
    broker.set_paused(&config.namespace, pipeline, is_paused).await?;
    for _ in 0..30 {
        let hosts =
            broker.gather_status(&config.namespace).await?.remove(pipeline).unwrap_or_default();
        // A host that cannot set the pipeline up pulls nothing, and reads the setting when it can.
        let is_stuck = |host: &HostStatus| {
            let kind = host.blocker.as_ref().map(|blocker| blocker.kind);
            matches!(
                kind,
                Some(BlockerKind::Handler | BlockerKind::Missing | BlockerKind::Conflict)
            )
        };
        if hosts.iter().all(|host| (host.state == State::Paused) == is_paused || is_stuck(host)) {
            return Ok(hosts.len());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    bail!("the setting is stored, but not every host has taken it up yet; see `caddis status`")
}

//! Pauses a pipeline on every host, until that is undone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;

use crate::broker::Broker;
use crate::config::Config;
use crate::model::{BlockerKind, HostStatus, State};

const AGREE_WITHIN: Duration = Duration::from_secs(10);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);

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
    // A host that cannot set the pipeline up pulls nothing, and reads the setting when it can.
    let is_stuck = |host: &HostStatus| {
        let kind = host.blocker.as_ref().map(|blocker| blocker.kind);
        matches!(kind, Some(BlockerKind::Handler | BlockerKind::Missing | BlockerKind::Conflict))
    };
    let lags = |name: &str, host: &HostStatus| {
        name == pipeline && (host.state == State::Paused) != is_paused && !is_stuck(host)
    };
    let deadline = Instant::now() + AGREE_WITHIN;
    while Instant::now() < deadline {
        let mut running = broker.call_roll_until(&config.namespace, lags).await?.hosts;
        let hosts = running.remove(pipeline).unwrap_or_default();
        if !hosts.iter().any(|host| lags(pipeline, host)) {
            return Ok(hosts.len());
        }
        tokio::time::sleep(ASK_AGAIN_AFTER).await;
    }
    bail!("the setting is stored, but not every host has taken it up yet; see `caddis status`")
}

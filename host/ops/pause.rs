//! Pauses a pipeline, or one of its keys, on every host, until that is undone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;

use crate::broker::Broker;
use crate::config::Config;
use crate::model::{BlockerKind, HostStatus, State};
use crate::stored::paused_keys::{MAX_KEY_BYTES, MAX_KEYS};

const MAX_TRIES: usize = 100;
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
    provide_bucket(config, broker, pipeline).await?;
    broker.set_paused(&config.namespace, pipeline, is_paused).await?;
    await_paused(config, broker, pipeline, is_paused).await
}

/// Waits for the hosts to follow the stored setting, and returns how many there are.
pub async fn await_paused(
    config: &Config,
    broker: &Broker,
    pipeline: &str,
    is_paused: bool,
) -> anyhow::Result<usize> {
    await_hosts(config, broker, pipeline, |host| (host.state == State::Paused) == is_paused).await
}

/// The same for one key.
pub async fn set_key_paused(
    config: &Arc<Config>,
    broker: &Broker,
    pipeline: &str,
    key: &str,
    is_paused: bool,
) -> anyhow::Result<usize> {
    if config.pipeline(pipeline)?.per_key.is_none() {
        bail!("`{pipeline}` cannot pause a single key; give it `per_key`, or leave out --key");
    }
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        bail!("a key to pause must have 1 to {MAX_KEY_BYTES} bytes");
    }
    provide_bucket(config, broker, pipeline).await?;
    for _ in 0..MAX_TRIES {
        let mut paused = broker.paused_keys(&config.namespace, pipeline).await?;
        let has_changed =
            if is_paused { paused.keys.insert(key.into()) } else { paused.keys.remove(key) };
        if paused.keys.len() > MAX_KEYS {
            bail!(
                "{MAX_KEYS} keys are paused, which is the most; resume some, or pause the pipeline"
            );
        }
        let revision = match has_changed {
            true => broker.set_paused_keys(&config.namespace, pipeline, paused).await?,
            false => Some(paused.revision),
        };
        if revision.is_some() {
            let agrees = |host: &HostStatus| {
                let followed = host.keys.as_ref().and_then(|keys| keys.pauses_revision);
                // One that follows none yet reads them before its first call.
                followed.is_none() || followed >= revision
            };
            return await_hosts(config, broker, pipeline, agrees).await;
        }
    }
    bail!("other commands keep changing the paused keys; try again")
}

async fn provide_bucket(
    config: &Arc<Config>,
    broker: &Broker,
    pipeline: &str,
) -> anyhow::Result<()> {
    if broker.is_paused(&config.namespace, pipeline).await.is_err() && config.provision {
        // No host has run yet.
        super::twins::provision_unless_found(config, broker).await?;
    }
    Ok(())
}

async fn await_hosts(
    config: &Config,
    broker: &Broker,
    pipeline: &str,
    agrees: impl Fn(&HostStatus) -> bool + Sync,
) -> anyhow::Result<usize> {
    // A host that cannot set the pipeline up pulls nothing, and reads the setting when it can.
    let is_stuck = |host: &HostStatus| {
        let kind = host.blocker.as_ref().map(|blocker| blocker.kind);
        matches!(kind, Some(BlockerKind::Handler | BlockerKind::Missing | BlockerKind::Conflict))
    };
    let lags = |name: &str, host: &HostStatus| name == pipeline && !agrees(host) && !is_stuck(host);
    let deadline = Instant::now() + AGREE_WITHIN;
    while Instant::now() < deadline {
        let mut running = broker.call_roll_until(&config.namespace, lags).await?.hosts;
        let hosts = running.remove(pipeline).unwrap_or_default();
        if !hosts.iter().any(|host| lags(pipeline, host)) {
            return Ok(hosts.len());
        }
        tokio::time::sleep(ASK_AGAIN_AFTER).await;
    }
    bail!("the setting is stored, but not every host has applied it yet; see `caddis status`")
}

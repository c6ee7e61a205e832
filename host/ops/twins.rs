//! Probes as a host would, for twins beyond a leaf link and for acks that reach nobody.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::broker::Broker;
use crate::broker::provision::{Pass, Provisioner};
use crate::config::{Ack, Config, Mode};
use crate::model::{Blocker, BlockerKind, ConsumerName};

pub async fn find(config: &Config, broker: &Broker) -> Result<Vec<Blocker>, Blocker> {
    let consumer = |stream: &str, name: &str| {
        Arc::new(ConsumerName { stream: stream.into(), name: name.into() })
    };
    let each = config.pipelines.iter().map(async |(name, pipeline)| {
        let is_acked =
            matches!(pipeline.mode, Mode::Durable | Mode::Adopt) && pipeline.ack != Ack::None;
        let mut acked =
            Vec::from_iter(is_acked.then(|| consumer(&pipeline.stream, pipeline.consumer(name))));
        acked.push(consumer(&config.namespace.replay_stream(), name));
        broker.probe(&config.namespace, &acked).await.map(|probe| probe.blocker().cloned())
    });
    Ok(try_join_all(each).await?.into_iter().flatten().collect())
}

/// Comes before a command makes streams, since twins would block the hosts beyond the link.
pub async fn refuse(config: &Config, broker: &Broker) -> Result<(), Blocker> {
    let mut found = find(config, broker).await?.into_iter();
    found.find(|blocker| blocker.kind == BlockerKind::Conflict).map_or(Ok(()), Err)
}

/// Sets up what the file declares, for a command that comes before any host.
pub async fn provision_unless_found(config: &Arc<Config>, broker: &Broker) -> Result<(), Blocker> {
    refuse(config, broker).await?;
    let provisioner = Provisioner::new(broker.clone(), config.clone());
    for problem in provisioner.visit().prepare_all(Pass::Repair).await {
        tracing::warn!("{problem}");
    }
    Ok(())
}

//! What waits in each partition of a pipeline's queue.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use serde::Serialize;

use crate::broker::{Broker, ConsumerInfo};
use crate::config::MAX_PARTITIONS;
use crate::model::{Blocker, HostStatus, Namespace, State};

#[derive(Clone, Debug, Serialize)]
pub struct PartitionStatus {
    pub partition: u16,
    /// The host that says that it has it.
    pub owner: Option<String>,
    /// All that is in it: its backlog, and what its owner holds.
    pub lag: u64,
    /// The broker counts packs, so beside a backlog this is their share of the lag.
    pub unacked: u64,
}

/// Returns a blocker if hosts run the pipeline, and none of them has one of its partitions.
pub fn find_owners(partitions: &mut [PartitionStatus], hosts: &[HostStatus]) -> Option<Blocker> {
    for status in partitions.iter_mut() {
        let has_it =
            |host: &&HostStatus| host.partitions.iter().flatten().any(|it| *it == status.partition);
        status.owner = hosts.iter().find(has_it).map(|host| host.host.clone());
    }
    let unowned = partitions.iter().filter(|it| it.owner.is_none()).map(|it| it.partition);
    let is_run = hosts.iter().any(|host| matches!(host.state, State::Running | State::Standby));
    Some(unowned.collect::<BTreeSet<_>>())
        .filter(|it| is_run && !it.is_empty())
        .map(|it| Blocker::unowned(&it))
}

/// Those beyond `count` are left from an earlier layout, and are listed until they are empty.
pub async fn of_pipeline(
    broker: &Broker,
    namespace: &Namespace,
    pipeline: &str,
    count: u16,
) -> Result<Vec<PartitionStatus>, Blocker> {
    let consumers =
        broker.consumers_of(&namespace.queue_stream(pipeline)).await?.unwrap_or_default();
    let counts = broker.count_queued(namespace, pipeline).await?;
    let statuses = (0..MAX_PARTITIONS).filter_map(|partition| {
        let name = Namespace::queue_consumer(partition);
        let queued = counts.get(&partition).copied().unwrap_or_default();
        // Copies outlast their consumer.
        let (copies, held) = match consumers.iter().find(|consumer| consumer.name == name) {
            Some(found) => (found.backlog + found.unacked, found.unacked),
            None if queued.copies > 0 => (queued.copies, 0),
            None => return None,
        };
        let packed = queued.messages.saturating_sub(queued.copies);
        (partition < count || copies > 0).then_some(async move {
            let lingering = match packed > 0 && held > 0 {
                true => broker.count_lingering(namespace, pipeline, partition).await?,
                false => 0,
            };
            let lag = copies + packed.saturating_sub(lingering);
            let unacked = lag.saturating_mul(held) / copies.max(1);
            Ok(PartitionStatus { partition, owner: None, lag, unacked })
        })
    });
    try_join_all(statuses).await
}

/// Makes the counts of the pipeline's own consumer those of the whole pipeline, and returns its
/// partitions. What the copier holds and has not copied is backlog.
pub async fn add_to(
    consumer: &mut ConsumerInfo,
    broker: &Broker,
    namespace: &Namespace,
    pipeline: &str,
    count: u16,
) -> Result<Vec<PartitionStatus>, Blocker> {
    // The queue is read last, so that a message which is copied meanwhile is not missed.
    let uncopied = broker.count_uncopied(namespace, pipeline, consumer).await?;
    let partitions = of_pipeline(broker, namespace, pipeline, count).await?;
    let unacked = partitions.iter().map(|it| it.unacked).sum();
    let queued: u64 = partitions.iter().map(|it| it.lag).sum();
    consumer.backlog += uncopied + queued - unacked;
    consumer.unacked = unacked;
    Ok(partitions)
}

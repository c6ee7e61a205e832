//! What waits in each partition of a pipeline's queue.

use serde::Serialize;

use crate::broker::{Broker, ConsumerInfo};
use crate::config::MAX_PARTITIONS;
use crate::model::{Blocker, Namespace};

#[derive(Clone, Debug, Serialize)]
pub struct PartitionStatus {
    pub partition: u16,
    /// All that is in it: its backlog, and what its owner holds.
    pub lag: u64,
    pub unacked: u64,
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
    let statuses = (0..MAX_PARTITIONS).filter_map(|partition| {
        let name = Namespace::queue_consumer(partition);
        let found = consumers.iter().find(|consumer| consumer.name == name)?;
        let (lag, unacked) = (found.backlog + found.unacked, found.unacked);
        (partition < count || lag > 0).then_some(PartitionStatus { partition, lag, unacked })
    });
    Ok(statuses.collect())
}

/// Makes the counts of the pipeline's own consumer those of the whole pipeline. What the copier
/// holds has not reached its partition, so it is backlog.
pub fn add_to(consumer: &mut ConsumerInfo, partitions: &[PartitionStatus]) {
    let unacked = partitions.iter().map(|it| it.unacked).sum();
    let queued: u64 = partitions.iter().map(|it| it.lag).sum();
    consumer.backlog += consumer.unacked + queued - unacked;
    consumer.unacked = unacked;
}

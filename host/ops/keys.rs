//! What `status` says of the keys of a pipeline with `per_key`.

use std::collections::BTreeSet;

use serde::Serialize;

use super::partitions::PartitionStatus;
use crate::broker::Broker;
use crate::model::{HostStatus, KeysStatus, Namespace, WaitingKey};

#[derive(Clone, Debug, Serialize)]
pub struct Keys {
    /// Absent if neither a host nor the broker can tell.
    pub parked: Option<u64>,
    pub waiting_keys: Vec<WaitingKey>,
    pub paused_keys: BTreeSet<String>,
}

impl Keys {
    /// The broker is asked for a count only while some key's owner has none.
    pub async fn of(
        broker: &Broker,
        namespace: &Namespace,
        name: &str,
        hosts: &[HostStatus],
        partitions: &[PartitionStatus],
    ) -> Self {
        let said = KeysStatus::merge(hosts.iter().filter_map(|host| host.keys.as_ref()));
        let has_count =
            |host: &&HostStatus| host.keys.as_ref().is_some_and(|it| it.parked.is_some());
        let is_counted = |partition: &PartitionStatus| {
            hosts.iter().filter(has_count).any(|host| Some(&host.host) == partition.owner.as_ref())
        };
        let parked = match said.parked.filter(|_| partitions.iter().all(is_counted)) {
            None => broker.parking(namespace, name).count().await.ok().flatten(),
            known => known,
        };
        let paused_keys = broker.paused_keys(namespace, name).await.unwrap_or_default().keys;
        Self { parked, waiting_keys: said.waiting_keys, paused_keys }
    }
}

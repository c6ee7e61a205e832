//! A model of the partitions' consumers, and what must hold of the hosts that share them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::account::Invariant;
use super::broker::{Broker, DURABLE};
use super::consumer::{Consumer, Peer};
use super::host::Host;
use super::world::World;
use crate::config::Ack;
use crate::flow::{Found, Role};
use crate::model::*;

/// The items in each of a partition's copies.
pub type Copies = BTreeMap<u64, Vec<usize>>;

/// They follow the pipeline's own consumer, since a pipeline with partitions has no ephemeral ones.
pub fn consumer_of(partition: u16) -> usize {
    DURABLE + 1 + usize::from(partition)
}

impl Broker {
    pub fn add_partitions(&mut self) {
        let settings = &self.account.settings;
        for partition in self.partitions.len() as u16..settings.partitions.unwrap_or(0) {
            let most = settings.partition_max_ack_pending();
            self.consumers.push(Consumer::new(Source::Stream, Ack::Explicit, most));
            self.partitions.insert(consumer_of(partition), Copies::new());
        }
    }

    pub fn add_copy(&mut self, partition: u16, sequence: u64) {
        let items = self.queue.open(sequence, 1).into_iter().map(|it| self.ids[&it.id]).collect();
        if let Some(copies) = self.partitions.get_mut(&consumer_of(partition)) {
            copies.insert(sequence, items);
        }
    }

    pub fn serve_copy(&mut self, id: usize) -> bool {
        let copies = &self.partitions[&id];
        let Some(sequence) = self.consumers[id].candidate(copies, self.now, &mut self.random)
        else {
            return false;
        };
        let (items, bytes) = (copies[&sequence].clone(), self.queue.stored[&sequence].1.len());
        self.deliver(id, sequence, bytes, &items, |broker, deliveries| {
            broker.queue.copy(sequence, deliveries).unwrap()
        });
        true
    }

    pub fn settle_copy(&mut self, id: usize, sequence: u64) {
        self.queue.stored.remove(&sequence);
        let copies = self.partitions.get_mut(&id).unwrap();
        let items = copies.remove(&sequence).into_iter().flatten();
        // A second copy, from a consumer that was made again, may go while the first is still there.
        let is_last = |index: &usize| !copies.range(..sequence).any(|(_, it)| it.contains(index));
        for index in items.filter(is_last) {
            self.account.settled(index);
            let item = &self.account.items[index];
            if item.is_replay && item.alarm.is_none() {
                self.account.replay_settled(index);
            }
        }
    }

    pub fn unsubscribe_lane(&mut self, peer: Peer, lane: usize) {
        for consumer in &mut self.consumers {
            consumer.pulls.retain(|pull| (pull.peer, { pull.slot }.take_lane()) != (peer, lane));
        }
    }

    pub fn look_at_partitions(&self, pipeline: Snapshot, partitions: &[u16]) -> Found {
        let describe = |partition: &u16| {
            let id = consumer_of(*partition);
            let waiting = self.partitions[&id].range(self.consumers[id].reached + 1..);
            Ok(ConsumerSnapshot {
                name: Arc::new(ConsumerName {
                    stream: "CADDIS_QUEUE_p".into(),
                    name: id.to_string(),
                }),
                filters: [format!("caddis.queue.p.{partition}.*")].into(),
                backlog: waiting.count() as u64,
                inactive_threshold: None,
                ..self.describe(id).1
            })
        };
        let last_sequence = self.queue.last_sequence;
        let first_sequence = self.queue.stored.keys().next().copied().unwrap_or(last_sequence + 1);
        Found::Partitions(Box::new(PartitionsSnapshot {
            pipeline,
            queue: Some(StreamSnapshot { first_sequence, last_sequence, ..Default::default() }),
            queue_created: Default::default(),
            consumers: partitions.iter().map(describe).collect(),
        }))
    }
}

impl World {
    /// The partitions that a host's flows take themselves to have.
    pub fn owned_by(&self, host: &Host) -> Vec<u16> {
        let now = self.clock().instant;
        let owned = host.flow.each().into_iter().filter_map(|flow| {
            let Role::Partition(partition) = flow.settings.role else { return None };
            let (_, until) = flow.shard.ownership.leadership()?.acting?;
            (now < until).then_some(partition)
        });
        owned.collect()
    }

    pub fn shares(&self) -> Vec<Vec<u16>> {
        self.hosts
            .iter()
            .map(|host| host.as_ref().map_or(Vec::new(), |it| self.owned_by(it)))
            .collect()
    }

    pub fn check_owners(&mut self) {
        if !self.broker.partitions.is_empty() {
            let mut owned = self.shares().concat();
            owned.sort_unstable();
            let is_apart = owned.is_sorted_by(|a, b| a < b);
            let what = |_: &_| format!("two hosts have one partition, of {owned:?}");
            self.broker.account.check(Invariant::InOrder, is_apart, what);
        }
    }

    /// Runs until the hosts have that many partitions each, and returns how long that took.
    pub fn run_until_shared(&mut self, counts: &[usize]) -> Duration {
        let began = self.broker.now;
        loop {
            let mut now = Vec::from_iter(self.shares().iter().map(Vec::len).filter(|it| *it > 0));
            now.sort_unstable();
            let took = self.broker.now - began;
            if now == counts {
                return took;
            }
            assert!(took.as_secs() < 100, "the shares stay {now:?}");
            self.run_for(Duration::from_millis(20)).unwrap();
        }
    }
}

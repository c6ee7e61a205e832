//! Counts the parked messages and names the keys that wait most, a few times a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Keys;
use super::queue::Queue;
use crate::config::Key;
use crate::flow::held::Held;
use crate::flow::{Flow, key};
use crate::model::{KeysStatus, Source, WaitingKey, text};

const EVERY: Duration = Duration::from_millis(250);

pub struct Report {
    pub is_stale: bool,
    made_at: Instant,
    status: Arc<KeysStatus>,
}

impl Report {
    pub fn new(now: Instant) -> Self {
        Self { is_stale: false, made_at: now, status: Arc::default() }
    }

    pub fn at(&self) -> Option<Instant> {
        self.is_stale.then(|| self.made_at + EVERY)
    }
}

impl Queue {
    pub(super) fn label(&self, key: &Key, held: &Held) -> Option<String> {
        let stored = self.shelf.as_ref().and_then(|shelf| shelf.ledger.label.clone());
        stored.or_else(|| {
            let line = self.shelf.iter().flat_map(|shelf| &shelf.line);
            let ranks = self.started.iter().chain(&self.waiting).chain(line);
            let whole = ranks.filter_map(|rank| held.get(rank.3)).find(|it| !it.is_stub())?;
            key::text(key, &whole.message).map(|key| text::clip(&key, 100))
        })
    }

    fn parked(&self) -> u64 {
        self.shelf.as_ref().map_or(0, |shelf| shelf.ledger.left())
    }

    fn backlog(&self) -> u64 {
        let Some(shelf) = &self.shelf else {
            return (self.waiting.len() + self.returning.len() + self.resting) as u64;
        };
        let before = self.waiting.iter().chain(&self.started);
        let before = before.filter(|rank| rank.1 != Source::Parked).count();
        (self.parked() + (before + shelf.line.len()) as u64).saturating_sub(self.active as u64)
    }
}

impl Keys {
    pub fn status(&self) -> Arc<KeysStatus> {
        self.report.status.clone()
    }
}

impl Flow {
    pub(super) fn report_keys(&mut self) {
        let now = self.port.now;
        let Some(keys) = self.shard.order.keys() else { return };
        if keys.report.at().is_none_or(|at| now < at) {
            return;
        }
        let queues = || keys.queues.values();
        let mut worst = Vec::from_iter(queues().map(|it| (it.backlog(), it)).filter(|it| it.0 > 0));
        if worst.len() > KeysStatus::WORST {
            worst.select_nth_unstable_by_key(KeysStatus::WORST, |it| std::cmp::Reverse(it.0));
            worst.truncate(KeysStatus::WORST);
        }
        let named = worst.into_iter().map(|(waiting, queue)| WaitingKey {
            key: queue
                .key
                .map(|hash| queue.label(&keys.key, &self.held).unwrap_or(hash.to_string())),
            waiting,
            // One that runs is still parked, but does not wait.
            parked: queue.parked().min(waiting),
            why: queue.holdup(keys.limits, now),
            reason: queue.outage.as_ref().map(|outage| outage.reason.clone()),
        });
        let is_unread = |queue: &Queue| {
            queue.shelf.as_ref().is_some_and(|it| it.last.is_none() && it.ledger.end == 0)
        };
        let is_known = keys.errands.is_listed() && !queues().any(is_unread);
        let status = KeysStatus {
            parked: is_known.then(|| queues().map(Queue::parked).fold(0, u64::saturating_add)),
            parked_keys: keys.tally.parked_keys as u64,
            waiting_keys: named.collect(),
            pauses_revision: keys.pauses_revision,
        };
        let status = Arc::new(KeysStatus::merge([&status]));
        keys.report = Report { is_stale: false, made_at: now, status };
    }
}

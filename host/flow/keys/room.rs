//! Keeps room for a key that has yet to arrive: how far to read ahead, and what must leave memory.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Keys;
use super::queue::{Queue, QueueId};
use crate::flow::Flow;
use crate::flow::window::Window;
use crate::model::{Amount, BlockerKind, Source};

/// Over all partitions. Each takes some memory, and a probe now and then.
const MAX_PARKED_KEYS: usize = 50_000;
/// How soon to look again for what can leave memory, if some could and if none could.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(250));
/// A look goes through every key, so it waits this much longer for each.
const FOR_EACH_KEY: Duration = Duration::from_micros(3);

pub struct Room {
    /// Follows how fast messages come.
    pub arrivals: Window,
    pub max_parked_keys: usize,
    /// Keys that wait for room to read.
    pub starved: VecDeque<QueueId>,
    rest_until: Option<Instant>,
}

impl Room {
    pub fn new(partitions: Option<u16>, now: Instant) -> Self {
        Self {
            arrivals: Window::new(now),
            max_parked_keys: MAX_PARKED_KEYS / usize::from(partitions.unwrap_or(1)),
            starved: VecDeque::new(),
            rest_until: None,
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.rest_until
    }
}

impl Flow {
    /// The bytes for messages that wait to run, and as many again for parked ones that were read back.
    fn allowance(&self) -> usize {
        let all = self.held.budget.total.bytes / 8;
        let partitions = usize::from(self.settings.pipeline.partitions.unwrap_or(1));
        all.saturating_sub(self.held.elsewhere.bytes).max(all / partitions)
    }

    /// Whether parked messages take less than this many bytes, and the budget has room for another.
    fn has_loaded_less(&self, bytes: usize) -> bool {
        let taken = self.held.inputs().bytes + self.held.elsewhere.bytes;
        self.held.total_of(Source::Parked).bytes < bytes
            && taken < self.held.budget.total.bytes / 8 * 5
    }

    /// Whether so many keys have work that the pipeline is simply busy.
    fn is_crowded(&self, keys: &Keys) -> bool {
        let workers = self.settings.pipeline.concurrency.max(8);
        let own = self.dispatcher.share.map_or(workers, |share| share.clamp(2, workers));
        keys.tally.busy >= 2 * own
    }

    /// With few keys at work the host reads on, since the next message may be of an idle one.
    pub(in crate::flow) fn keys_pull(
        &self,
        keys: &Keys,
        asked: Amount,
        capacity: usize,
    ) -> Option<Amount> {
        if self.is_crowded(keys) {
            let has_enough = keys.tally.soon > self.max_pending() / 4;
            let pull = self.dispatcher.window.demand(capacity, &self.held, keys.tally.soon, asked);
            return pull.filter(|_| !has_enough);
        }
        let ahead = keys.room.arrivals.ahead();
        let wanted = (capacity + ahead).saturating_sub(asked.messages).min(capacity + ahead / 2);
        self.held.budget.pull(wanted, self.held.inputs() + asked).filter(|_| wanted >= ahead / 4)
    }

    /// What one key may have read back. Half of the allowance stays free for keys that come next.
    pub(super) fn share_of_memory(&mut self) -> usize {
        let others = self.shard.order.keys().map_or(0, |keys| {
            keys.tally.loaded_keys + keys.errands.due.len() + keys.room.starved.len()
        });
        self.allowance() / (2 * (others + 1))
    }

    /// If not, the key waits for it.
    pub(super) fn has_room_to_read(&mut self, id: QueueId) -> bool {
        let has_room = self.has_loaded_less(self.allowance());
        if let Some(keys) = self.shard.order.keys().filter(|_| !has_room)
            && let Some(shelf) = keys.shelf(id)
        {
            shelf.is_starved = true;
            keys.room.starved.push_back(id);
        }
        has_room
    }

    pub(super) fn make_room(&mut self) {
        let (now, allowance, most) = (self.port.now, self.allowance(), self.max_pending());
        let (pending, has_room) =
            (self.held.total_of(Source::Stream), self.has_loaded_less(allowance / 4 * 3));
        let Some(keys) = self.shard.order.keys() else { return };
        keys.room.arrivals.advance(now);
        keys.room.rest_until.take_if(|until| now >= *until);
        if has_room {
            for id in std::mem::take(&mut keys.room.starved) {
                keys.shelf(id).into_iter().for_each(|shelf| shelf.is_starved = false);
            }
        }
        if keys.room.rest_until.is_some() || !keys.gates.is_open {
            return;
        }
        let staying = pending.messages.saturating_sub(keys.tally.in_line);
        let is_many = staying >= most.div_ceil(2);
        let is_pressed = is_many || pending.bytes > allowance;
        let is_starving = !keys.room.starved.is_empty();
        if is_pressed || is_starving {
            let parked = if is_pressed { self.park_worst(staying.div_ceil(4), is_many) } else { 0 };
            let unloaded = if is_starving { self.unload_idle() } else { 0 };
            let pause = if parked + unloaded > 0 { LOOK_AGAIN.0 } else { LOOK_AGAIN.1 };
            if let Some(keys) = self.shard.order.keys() {
                keys.room.rest_until = Some(now + pause + FOR_EACH_KEY * keys.queues.len() as u32);
            }
        }
    }

    /// Parks keys that are held up, and then those with the most waiting. Returns how many messages.
    fn park_worst(&mut self, wanted: usize, is_many: bool) -> usize {
        let now = self.port.now;
        let is_busy = self.shard.order.as_keys().is_some_and(|keys| self.is_crowded(keys));
        let Some(keys) = self.shard.order.keys() else { return 0 };
        let limits = keys.limits;
        let badness = |queue: &Queue| {
            let is_held_up = queue.is_held_up(limits, now);
            let in_line = queue.shelf.as_ref().map(|shelf| shelf.line.len());
            let size = in_line.unwrap_or(queue.waiting.len() + queue.started.len() - queue.active);
            // A message that is in a probe would stay behind, for as long as its key is down.
            let is_probing = queue.outage.is_some() && queue.active > 0;
            let is_worth_it = is_held_up || size > 1 && (is_many || !is_busy);
            (size > 0 && is_worth_it && !is_probing).then_some((is_held_up, size))
        };
        let mut worst = Vec::from_iter(
            keys.queues.iter().filter_map(|(id, queue)| Some((Reverse(badness(queue)?), id))),
        );
        worst.sort_unstable();
        let mut parked = 0;
        for (Reverse((is_held_up, _)), id) in worst {
            let is_full = keys.tally.parked_keys >= keys.room.max_parked_keys;
            match keys.shelf(id) {
                Some(shelf) => shelf.is_urgent |= shelf.last != Some(0),
                None if parked >= wanted && !is_held_up => {}
                None if is_full => {
                    let problem = format!(
                        "{} keys are parked, which is the most, so other keys may wait in the backlog; \
                         this ends when some of them have caught up",
                        keys.tally.parked_keys
                    );
                    keys.errands.complain(BlockerKind::Full.because(problem), now);
                    break;
                }
                None => {
                    parked += keys.park(id, is_held_up, &mut self.held, now);
                    keys.review(id, now);
                }
            }
        }
        parked
    }

    /// Lets go of parked messages that a key cannot use soon, or has beyond its share. Returns how many.
    fn unload_idle(&mut self) -> usize {
        let (now, share) = (self.port.now, self.share_of_memory());
        let Some(keys) = self.shard.order.keys() else { return 0 };
        let mut leaving = Vec::new();
        for queue in keys.queues.values_mut() {
            let loaded = queue.shelf.as_ref().map_or(0, |shelf| shelf.loaded);
            // One that is lined up for a probe has only just read its messages for that.
            let is_held_up = queue.is_held_up(keys.limits, now) && !queue.is_ready;
            if loaded > 2 * share || loaded > 0 && is_held_up {
                let mut ranks = queue.parkable(is_held_up, &self.held);
                ranks.retain(|rank| rank.1 == Source::Parked);
                // A key that is at work keeps its next message.
                ranks.pop_if(|_| !is_held_up);
                for (.., slot) in ranks {
                    self.held.state(slot).into_iter().for_each(|state| queue.inherit_delay(state));
                    leaving.push(slot);
                }
            }
        }
        leaving.iter().for_each(|slot| self.release(*slot, None));
        leaving.len()
    }
}

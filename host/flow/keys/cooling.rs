//! When keys that have no message may next have a turn, so that a rate outlives an empty queue.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::QueueKey;
use crate::flow::Pace;

const MAX_KEYS: usize = 100_000;
/// A new owner waits one interval before any key's first turn, or this long.
const LONGEST_START: Duration = Duration::from_secs(1);

pub struct Cooling {
    until: HashMap<QueueKey, Instant>,
    soonest: BTreeSet<(Instant, QueueKey)>,
    /// For every other key. One that a full table forgets raises it, so its rate still holds.
    floor: Instant,
}

impl Cooling {
    pub fn new(now: Instant) -> Self {
        Self { until: HashMap::new(), soonest: BTreeSet::new(), floor: now }
    }

    /// The last owner may just have given any key a turn. Returns when the first may be.
    pub fn take_over(&mut self, interval: Duration, now: Instant) -> Instant {
        self.floor = self.floor.max(now + interval.min(LONGEST_START));
        self.floor
    }

    pub fn take(&mut self, key: QueueKey, interval: Duration, now: Instant) -> Pace {
        if interval.is_zero() {
            return Pace::new(interval, now);
        }
        let own = self.until.remove(&key).inspect(|at| _ = self.soonest.remove(&(*at, key)));
        Pace::new(interval, own.unwrap_or(now).max(self.floor).min(now + interval))
    }

    pub fn put(&mut self, key: QueueKey, pace: Pace, now: Instant) {
        if pace.next_at() > now {
            self.until.insert(key, pace.next_at());
            self.soonest.insert((pace.next_at(), key));
        }
        while let Some(&(at, key)) = self.soonest.first()
            && (at <= now || self.until.len() > MAX_KEYS)
        {
            self.soonest.pop_first();
            self.until.remove(&key);
            self.floor = self.floor.max(at);
        }
    }

    /// For a faster rate.
    pub fn shorten(&mut self, latest: Instant) {
        self.until.values_mut().for_each(|at| *at = latest.min(*at));
        self.soonest = self.until.iter().map(|(key, at)| (*at, *key)).collect();
        self.floor = self.floor.min(latest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::IdBuilder;

    #[test]
    fn a_full_table_forgets_keys_and_keeps_their_rate() {
        let (now, minute) = (Instant::now(), Duration::from_secs(60));
        let key = |number| Some(IdBuilder::default().number(number).finish());
        let mut cooling = Cooling::new(now);
        for number in 0..2 * MAX_KEYS as u64 {
            let at = now + Duration::from_micros(number);
            cooling.put(key(number), Pace::new(minute, at + minute), at);
        }
        assert_eq!((cooling.until.len(), cooling.soonest.len()), (MAX_KEYS, MAX_KEYS));
        assert!(cooling.take(key(0), minute, now + minute / 2).next_at() >= now + minute);
    }
}

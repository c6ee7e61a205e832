//! An even pace.

use std::time::{Duration, Instant};

/// Timers are coarse, so a fast rate may make up for this much lateness. A longer stall is not made
/// up for in a burst.
const SLACK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    interval: Duration,
    next_at: Instant,
}

impl Pace {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, next_at: now }
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    pub fn next_at(&self) -> Instant {
        self.next_at
    }

    pub fn defer_to(&mut self, at: Instant) {
        self.next_at = self.next_at.max(at);
    }

    /// This many messages start now.
    pub fn spend(&mut self, messages: u32, now: Instant) {
        let from = if now > self.next_at + SLACK { now } else { self.next_at };
        self.next_at = from + self.interval * messages;
    }

    /// Keeps the time of the next message, unless the new pace makes that sooner.
    pub fn with_interval(self, interval: Duration, now: Instant) -> Self {
        Self { interval, next_at: self.next_at.min(now + interval) }
    }
}

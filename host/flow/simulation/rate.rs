//! Watches that all hosts together keep to `rate`.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::account::Invariant;
use super::world::{SECOND, World};

#[derive(Default)]
pub struct Meter {
    /// When the messages that have started would have been over, at exactly the rate.
    pub busy_until: Duration,
    /// How far the broker's clock has been set. No host's agrees with it.
    pub clock_step: SignedDuration,
    pub lookups: usize,
}

impl Meter {
    pub fn broker_time(&self, now: Duration) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(100) + now + self.clock_step
    }
}

impl World {
    pub fn meter_call(&mut self, messages: usize) {
        let Some(rate) = self.settings.pipeline.rate else { return };
        let (now, meter) = (self.broker.now, &mut self.broker.meter);
        let ahead = meter.busy_until.saturating_sub(now);
        meter.busy_until = now + ahead + rate.interval * messages as u32;
        // A permit may be granted late and used late, and a batch starts all at once.
        let batch = rate.interval * (self.settings.pipeline.batch_size() as u32 - 1);
        let allowed = SECOND * 3 / 10 + 4 * self.longest_latency + batch + rate.interval;
        self.broker.account.check(Invariant::WithinRate, ahead <= allowed, |_| {
            format!("calls are {ahead:?} ahead of the rate")
        });
    }
}

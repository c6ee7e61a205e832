//! The one timeline on which all hosts book their share of a `rate`. Its times are the broker's.

use std::time::Duration;

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::model::{Blocker, BlockerKind};

const VERSION: u32 = 1;
/// The servers of a cluster may disagree by this much before it counts as a step of the clock.
const DISAGREEMENT: SignedDuration = SignedDuration::from_millis(500);

/// The last booking, as the control bucket holds it. All earlier ones end before it starts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    version: u32,
    made_at: Timestamp,
    pub start: Timestamp,
    pub permits: u32,
    interval_ns: u64,
}

impl Booking {
    pub fn new(made_at: Timestamp, wait: Duration, permits: u32, interval: Duration) -> Self {
        let start = made_at.saturating_add(wait).unwrap_or(made_at);
        Self { version: VERSION, made_at, start, permits, interval_ns: interval.as_nanos() as u64 }
    }

    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).unwrap_or_default().into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Blocker> {
        let booking = serde_json::from_slice::<Self>(bytes).ok();
        booking.filter(|booking| booking.version == VERSION).ok_or_else(|| {
            BlockerKind::Conflict.because(format!(
                "the pipeline's `rate` key in the control bucket is not in format {VERSION}; \
                 upgrade this host, or delete the key"
            ))
        })
    }

    /// How long the timeline is still taken. A reload to a faster rate shortens that.
    pub fn remaining(&self, now: Timestamp, interval: Duration) -> Duration {
        let length =
            interval.min(Duration::from_nanos(self.interval_ns)).saturating_mul(self.permits);
        let end = self.start.saturating_add(length).unwrap_or(self.start);
        end.duration_since(now).try_into().unwrap_or_default()
    }

    /// The same booking as if it were made now, if the broker's clock has been set back since.
    pub fn after_clock_step(&self, now: Timestamp) -> Option<Self> {
        let step = self.made_at.duration_since(now);
        let start = self.start.checked_sub(step).unwrap_or(now);
        (step > DISAGREEMENT).then_some(Self { made_at: now, start, ..*self })
    }
}

#[test]
fn a_booking_of_version_1_opens_and_a_later_one_is_refused() {
    let stored = include_str!("../../../tests/stored/rate-v1.json").trim();
    let booking = Booking::decode(stored.as_bytes()).unwrap();
    assert_eq!(booking.remaining(booking.made_at, Duration::MAX), Duration::from_millis(350));
    assert_eq!(booking.encode(), stored);
    assert!(Booking::decode(stored.replace(":1,", ":2,").as_bytes()).is_err());
}

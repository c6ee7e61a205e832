//! Slows a flood of requests that are refused, so that it takes little processor time.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Waste may go on at 1,000 requests a second, or at 40 MB.
const OF_A_REQUEST: Duration = Duration::from_millis(1);
const OF_A_BYTE: Duration = Duration::from_nanos(25);
/// So much of it is not slowed at all.
const BURST: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Holds the time at which all the waste so far is paid for.
pub struct Damper(Mutex<Instant>);

impl Damper {
    pub fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    pub async fn charge(&self, requests: u32, bytes: usize) {
        let now = Instant::now();
        let until = self.book(now, requests, bytes);
        if until > now {
            sleep_until(until).await;
        }
    }

    fn book(&self, now: Instant, requests: u32, bytes: usize) -> Instant {
        let cost = OF_A_REQUEST * requests + OF_A_BYTE * bytes.try_into().unwrap_or(u32::MAX);
        let mut paid_at = self.0.lock();
        *paid_at = (now.max(*paid_at) + cost).min(now + BURST + LONGEST_WAIT);
        now + (*paid_at - now).saturating_sub(BURST)
    }
}

#[test]
fn only_a_flood_waits_and_never_for_long() {
    let (damper, now) = (Damper::new(), Instant::now());
    let waits = Vec::from_iter((0..2_000).map(|_| damper.book(now, 1, 0) - now));
    assert_eq!(
        [waits[199], waits[200], waits[1_999]],
        [Duration::ZERO, OF_A_REQUEST, LONGEST_WAIT]
    );
    let later = now + BURST + LONGEST_WAIT;
    assert_eq!(damper.book(later, 1, 1 << 20), later);
    assert_eq!(damper.book(later, 0, usize::MAX), later + LONGEST_WAIT);
}

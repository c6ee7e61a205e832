//! Keeps a driver awake for a lone call. Waking it again would take longer than most calls do.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(80);
/// A pipeline whose calls are too slow for it tries once in this many.
const MAX_REST: u32 = 1_024;

#[derive(Default)]
pub struct Vigil {
    until: Option<Instant>,
    /// How many calls to sleep through after the next miss, and before the next try.
    rest: u32,
    rest_left: u32,
}

impl Vigil {
    pub fn begin(&mut self) {
        match self.rest_left.checked_sub(1) {
            Some(left) => self.rest_left = left,
            None => self.until = Some(Instant::now() + LONGEST),
        }
    }

    /// Lets other tasks run meanwhile. It may be cancelled at any point.
    pub async fn keep(&mut self, has_returned: impl Fn() -> bool) {
        while let Some(until) = self.until {
            if has_returned() {
                (self.until, self.rest) = (None, self.rest / 2);
            } else if Instant::now() > until {
                (self.until, self.rest_left) = (None, self.rest);
                self.rest = (2 * self.rest + 1).min(MAX_REST);
            } else {
                tokio::task::yield_now().await;
            }
        }
    }
}

//! A clock that keeps counting while the machine is suspended, as the broker's does.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

#[cfg(target_os = "linux")]
const CLOCK: ClockId = ClockId::Boottime;
/// On macOS this one counts sleep, and the one behind `Instant` does not.
#[cfg(not(target_os = "linux"))]
const CLOCK: ClockId = ClockId::Monotonic;

/// One moment, by both clocks.
static BASE: LazyLock<(Instant, Duration)> = LazyLock::new(|| (Instant::now(), read(CLOCK)));

/// After a suspension this is ahead of `Instant::now()`, so compare it only with its own readings.
pub fn now() -> Instant {
    let (instant, reading) = *BASE;
    instant + read(CLOCK).saturating_sub(reading)
}

/// No reading of [`now`] is earlier than this.
pub(super) fn origin() -> Instant {
    BASE.0
}

/// How long this thread has run on a core.
pub fn thread_cpu_time() -> Duration {
    read(ClockId::ThreadCPUTime)
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

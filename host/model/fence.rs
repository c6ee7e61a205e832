//! Keeps a host that has lost its leader lease from acting on the world.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::clock;

const ALWAYS: u64 = u64::MAX;

/// Open until a deadline, so it closes on time even if the process was frozen. Clones share the
/// deadline. By default it is always open.
#[derive(Clone, Debug)]
pub struct Fence {
    /// Nanoseconds from the clock's origin.
    until: Arc<AtomicU64>,
}

impl Default for Fence {
    fn default() -> Self {
        Self { until: Arc::new(AtomicU64::new(ALWAYS)) }
    }
}

impl Fence {
    /// Opens it until this time by [`clock::now`].
    pub fn set(&self, until: Instant) {
        self.until.store(nanos(until), SeqCst);
    }

    pub fn close(&self) {
        self.until.store(0, SeqCst);
    }

    pub fn is_open(&self) -> bool {
        let until = self.until.load(SeqCst);
        until == ALWAYS || nanos(clock::now()) < until
    }
}

fn nanos(time: Instant) -> u64 {
    time.saturating_duration_since(clock::origin()).as_nanos().try_into().unwrap_or(ALWAYS)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn clones_open_and_close_together() {
        let fence = Fence::default();
        let clone = fence.clone();
        assert!(clone.is_open());
        fence.close();
        assert!(!clone.is_open());
        fence.set(clock::now() + Duration::from_secs(3_600));
        assert!(clone.is_open());
    }

    #[test]
    fn closes_by_itself_at_its_deadline() {
        let (fence, span) = (Fence::default(), Duration::from_millis(5));
        fence.set(clock::now() + span);
        std::thread::sleep(span);
        assert!(!fence.is_open());
    }
}

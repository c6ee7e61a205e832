//! Makes it known that a pipeline's calls wait for memory.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use super::{Budget, MAX_SLOTS_OF_ONE};
use crate::config::Size;

pub struct Waits {
    pipeline: Arc<str>,
    /// No other has the same.
    pub(super) number: u64,
    calls: AtomicUsize,
    warnings: DefaultDirectRateLimiter,
}

pub(super) struct Waiting<'a>(&'a Waits);

impl Waits {
    pub fn new(pipeline: Arc<str>) -> Arc<Self> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let number = NUMBERS.fetch_add(1, Relaxed);
        let warnings = RateLimiter::direct(Quota::per_minute(NonZero::<u32>::MIN));
        Arc::new(Self { pipeline, number, calls: AtomicUsize::new(0), warnings })
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    pub(super) fn begin(&self, budget: &Budget) -> Waiting<'_> {
        self.calls.fetch_add(1, Relaxed);
        if self.warnings.check().is_ok() {
            let slots = budget.ledger.lock().used.slots;
            let (cause, fix) = match slots + 2 * MAX_SLOTS_OF_ONE >= budget.slots {
                true => (format!("all {} instances", budget.slots), "vm.max_map_count"),
                false => (format!("its {}", Size(budget.total as u64)), "`memory_budget`"),
            };
            tracing::warn!(
                pipeline = &*self.pipeline,
                "calls are waiting for memory, since the host has used {cause}; raise {fix}, or \
                 lower the `concurrency` of the pipelines that use the most memory"
            );
        }
        Waiting(self)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

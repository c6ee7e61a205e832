//! Counts the large bodies of one HTTP request and its response against the host's budget.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt as _;
use tokio::time::timeout;

use super::budget::{Charge, Need};
use super::calls::Calls;
use crate::model::Room;

/// Bodies are charged in steps of this size, and the first is free.
const STEP_BYTES: usize = 64 << 10;

pub struct Bodies {
    calls: Arc<Calls>,
    bytes: AtomicUsize,
    charge: OnceLock<Charge>,
    is_waiting: AtomicBool,
    waits: AtomicUsize,
}

impl Bodies {
    pub fn new(calls: &Arc<Calls>) -> Arc<Self> {
        let (bytes, charge, is_waiting, waits) = Default::default();
        Arc::new(Self { calls: calls.clone(), bytes, charge, is_waiting, waits })
    }

    fn charge(&self) -> &Charge {
        self.charge.get_or_init(|| self.calls.handler.budget.charge())
    }

    /// The bytes to charge for so many more.
    fn due(&self, more: usize) -> usize {
        let before = self.bytes.fetch_add(more, Relaxed);
        ((before + more) / STEP_BYTES - before / STEP_BYTES) * STEP_BYTES
    }

    /// For a body that exists already.
    pub fn count(&self, bytes: usize) {
        let due = self.due(bytes);
        if due > 0 {
            self.charge().add(due);
        }
    }

    pub fn has_waited(&self) -> bool {
        self.waits.load(Relaxed) > 0
    }

    /// Runs an exchange under a time limit, which starts again after a wait for memory.
    pub async fn within<T>(&self, limit: Duration, exchange: impl Future<Output = T>) -> Option<T> {
        let mut exchange = pin!(exchange);
        loop {
            let waits = self.waits.load(Relaxed);
            match timeout(limit, exchange.as_mut()).await {
                Err(_) if self.waits.load(Relaxed) > waits || self.is_waiting.load(Relaxed) => {}
                result => return result.ok(),
            }
        }
    }
}

#[async_trait::async_trait]
impl Room for Bodies {
    async fn make(&self, bytes: usize) {
        let need = Need { bytes: self.due(bytes), slots: 0 };
        if need.bytes == 0 {
            return;
        }
        let mut taking = pin!(self.calls.wait_for_memory(self.charge(), need));
        let result = match taking.as_mut().now_or_never() {
            Some(result) => result,
            None => {
                self.is_waiting.store(true, Relaxed);
                let result = taking.await;
                self.is_waiting.store(false, Relaxed);
                self.waits.fetch_add(1, Relaxed);
                result
            }
        };
        if let Err(fault) = result {
            self.calls.watchdog.abort(fault).await
        }
    }
}

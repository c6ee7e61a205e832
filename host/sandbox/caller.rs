//! One call of a handler after another, each under its limits.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wasmtime::Trap;

use super::budget::Idle;
use super::calls::Calls;
use super::drafts::Drafts;
use super::instance::{Each, Fate, Instance};
use super::watchdog::Ended;
use super::{Grants, Handler, failure};
use crate::model::{
    Cause, Cost, Failure, Header, HostFault, Message, Outcome, Output, Room, SizeLimits,
};

/// A running guest is stopped at its next slice, with a backtrace. One that waits is dropped this
/// much later.
const TIMEOUT_GRACE: Duration = Duration::from_millis(50);
/// Under light traffic a call starts at once, since waiting for a turn would only add latency.
const BUSY_CALLS: u32 = 4;
/// A snapshot pays for itself within this many calls.
const WORTHWHILE_CALLS: u32 = 8;

/// Runs one call at a time.
pub struct Sandbox {
    handler: Arc<Handler>,
    calls: Arc<Calls>,
    kept: Arc<Kept>,
    backoff: Backoff,
    /// The time slice in which this sandbox last had its turn.
    slice: u64,
    calls_in_slice: u32,
    /// What calls have used since this was last taken.
    pub cost: Cost,
}

/// The instance between two calls.
#[derive(Default)]
struct Kept(Mutex<Option<Box<Instance>>>);

/// Spares the snapshots of a handler whose calls keep spoiling them.
#[derive(Default)]
struct Backoff {
    instances: u32,
    left: u32,
}

/// Gives back the budget's reserve when a call ends, also one that is cancelled.
struct Ending<'a>(&'a Calls);

impl Sandbox {
    pub fn new(handler: Arc<Handler>, grants: Grants) -> Self {
        Self {
            calls: Calls::new(handler.clone(), grants),
            handler,
            kept: Arc::default(),
            backoff: Backoff::default(),
            slice: 0,
            calls_in_slice: 0,
            cost: Cost::default(),
        }
    }

    /// Short calls are seldom interrupted, so they take turns between calls.
    pub async fn take_turn(&mut self) {
        let share = &self.handler.share;
        if self.slice != share.slice() {
            if share.is_contended() || self.calls_in_slice > BUSY_CALLS {
                share.next_turn().await;
            }
            (self.slice, self.calls_in_slice) = (share.slice(), 0);
        }
    }

    /// Whether the next call gets an instance with what earlier ones left in it.
    pub fn is_reusing(&self) -> bool {
        self.handler.settings.reuse && self.kept.0.lock().is_some()
    }

    /// Counts what is read outside a call against the budget, for as long as it is kept.
    pub fn room(&self) -> impl Room + use<> {
        self.handler.budget.charge()
    }

    /// Gives an outcome for each message, or one for a call that broke as a whole. `trace` goes on
    /// its requests. Must run on the guest runtime.
    pub async fn call(
        &mut self,
        messages: &[Arc<Message>],
        trace: &[Header],
        sizes: &Arc<SizeLimits>,
    ) -> Result<Each<Outcome<Output>>, Outcome<Output>> {
        self.take_turn().await;
        self.calls_in_slice += 1;
        loop {
            let kept = self.kept.0.lock().take();
            // A second try needs a new transaction, which is the caller's to begin.
            let may_be_leak =
                self.handler.settings.reuse && kept.is_some() && self.calls.grants.sql.is_none();
            match self.call_once(kept, messages, trace, sizes).await {
                // The memory may have gone to earlier messages, so only a fresh instance can tell.
                Err(Outcome::Failed(failure)) if failure.cause == Cause::Memory && may_be_leak => {}
                outcomes => return outcomes,
            }
        }
    }

    async fn call_once(
        &mut self,
        kept: Option<Box<Instance>>,
        messages: &[Arc<Message>],
        trace: &[Header],
        sizes: &Arc<SizeLimits>,
    ) -> Result<Each<Outcome<Output>>, Outcome<Output>> {
        if kept.is_none() {
            self.calls.detach();
        }
        let Self { handler, calls, backoff, cost, .. } = self;
        calls.claim.begin_call();
        let (limits, _ending) = (handler.settings.limits, Ending(calls));
        let mut instance = match kept {
            Some(instance) => instance,
            None => {
                let fate = match &handler.settings {
                    settings if settings.reuse => Fate::Reused(None),
                    // A rehearsal has a sandbox for each call, so a snapshot would never be used.
                    settings if settings.is_rehearsal => Fate::Dropped,
                    _ => backoff.next(),
                };
                cost.new_instances += 1;
                Box::pin(new_instance(calls, fate, &self.kept)).await.map_err(Outcome::HostFault)?
            }
        };
        let (_running, began) = (handler.share.begin_call(), Instant::now());
        instance.store.data_mut().began = began;
        calls.begin_call(messages, trace, sizes);
        let limit = limits.timeout.0 + TIMEOUT_GRACE;
        let result =
            calls.watchdog.watch(limit, pin!(instance.call(handler, messages, sizes))).await;
        let drafts = instance.store.data_mut().drafts.take();
        let state = instance.store.data();
        // A guest can print only through WASI.
        if state.has_used_wasi() {
            calls.transcript.end_call();
        }
        cost.fuel =
            cost.fuel.max(limits.fuel.saturating_sub(instance.store.get_fuel().unwrap_or(0)));
        cost.time = cost.time.max(calls.watchdog.total(began).min(limits.timeout.0));
        cost.memory_bytes = cost.memory_bytes.max(state.limiter.used);
        let result = result.unwrap_or_else(|ended| match ended {
            Ended::TimedOut => Err(Trap::Interrupt.into()),
            Ended::Aborted(fault) => Err(fault.into()),
        });
        let outcomes = match result {
            // The caller halves the batch, so nobody reads this failure.
            Ok(_) if drafts.as_ref().is_some_and(Drafts::is_crowded) => {
                Err(Outcome::Failed(Box::new(Failure::new(Cause::Output, "", "a crowded batch"))))
            }
            Ok(results) => {
                let mut changes = drafts.map(Drafts::finish);
                let conclude =
                    |result| state.conclude(result, changes.as_mut().and_then(|it| it.next()?));
                Ok(results.into_iter().map(conclude).collect())
            }
            Err(error) => Err(failure::explain(&error, state)
                .map_or_else(Outcome::HostFault, |failure| state.failed(failure))),
        };
        if outcomes.is_ok() && !calls.claim.has_reserve() && instance.reset() {
            *self.kept.0.lock() = Some(instance);
            // Checked afterwards, so that a call which joins the line just now evicts it itself.
            if handler.budget.has_waiters() {
                self.kept.evict();
            }
        } else {
            backoff.dropped(&instance);
        }
        outcomes
    }
}

async fn new_instance(
    calls: &Arc<Calls>,
    fate: Fate,
    kept: &Arc<Kept>,
) -> Result<Box<Instance>, HostFault> {
    let instance = Box::new(Instance::new(calls, fate).await?);
    instance.footprint.charge.offer_for_eviction(Arc::downgrade(kept) as Weak<dyn Idle>);
    Ok(instance)
}

impl Idle for Kept {
    fn evict(&self) {
        let instance = self.0.lock().take();
        drop(instance);
    }
}

impl Backoff {
    const MAX_INSTANCES: u32 = 255;

    fn next(&mut self) -> Fate {
        match self.left.checked_sub(1) {
            Some(left) => {
                self.left = left;
                Fate::Dropped
            }
            None => Fate::Undecided,
        }
    }

    fn dropped(&mut self, instance: &Instance) {
        if matches!(instance.fate, Fate::Dropped) {
            return;
        }
        if instance.calls_served >= WORTHWHILE_CALLS {
            self.instances = 0;
        }
        self.left = self.instances;
        self.instances = (2 * self.instances + 1).min(Self::MAX_INSTANCES);
    }
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.claim.end_call();
    }
}

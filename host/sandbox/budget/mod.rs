//! One budget for the memory of all of a host's pipelines.
//!
//! A call that needs more than is free first evicts idle instances, and then waits in line, oldest
//! first. Calls that each hold some memory and wait for more would wait for ever, so a reserve for
//! one whole call is kept back, and the first in line takes it until its call ends.
//!
//! Some memory is known only once it is in use, such as outputs. That is charged without waiting,
//! and while it overdraws the budget, calls stop at their next time slice.

mod ledger;
mod machine;
mod outputs;
mod small;
#[cfg(test)]
mod tests;
mod waits;

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::Size;
use crate::model::HostFault;
use ledger::{Answer, Ledger, Place};
pub use ledger::{MAX_SLOTS_OF_ONE, Need};
pub use outputs::Outputs;
use small::SmallRoom;
pub use waits::Waits;

/// How long the call with the reserve waits for outputs to be stored, or other calls to end.
const PATIENCE: Duration = Duration::from_secs(5);

const LARGE_BYTES: usize = 64 << 10;
/// The ticket of a call that has not yet asked for memory, and of one that has ended.
const NO_TICKET: u64 = 0;
const ENDED: u64 = u64::MAX;

/// Holds an instance that is between calls.
pub trait Idle: Send + Sync {
    fn evict(&self);
}

pub struct Budget {
    pub total: usize,
    /// How many of the pool's slots may be in use.
    pub(super) slots: usize,
    ledger: Mutex<Ledger>,
    /// Copies of what the ledger says, for calls to read without its lock.
    has_waiters: AtomicBool,
    is_overdrawn: AtomicBool,
    numbers: AtomicU64,
    /// What outputs are charged, over all pipelines.
    output_bytes: AtomicUsize,
}

/// Memory that counts against the budget until this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    number: u64,
    bytes: AtomicUsize,
    slots: AtomicUsize,
}

/// The standing of one call at a time.
pub struct Claim {
    budget: Arc<Budget>,
    waits: Arc<Waits>,
    /// Given when the call first asks for memory.
    ticket: AtomicU64,
}

/// Keeps the reserve large enough for one handler, while it lives.
pub struct Reservation(Arc<Budget>, (usize, u64));

struct InLine<'a>(&'a Budget, Place);

impl Budget {
    /// By default a quarter of the memory is left for compiled code, the compiler and the system.
    pub fn new(stated: Option<Size>) -> Self {
        // A page fault is charged as one small page. Huge ones also cost the heap 15 MiB, for no speed.
        super::raw::disable_huge_pages();
        let stated = stated.map(|size| usize::try_from(size.0).unwrap_or(usize::MAX));
        let memory = machine::memory();
        if stated > Some(memory) {
            let memory = Size(memory as u64);
            tracing::warn!("memory_budget is more than the {memory} that this host has; lower it");
        }
        Self::of(stated.unwrap_or(memory / 4 * 3), machine::instances())
    }

    fn of(total: usize, slots: usize) -> Self {
        let for_calls = Need { bytes: total - total / 4 - total / 16, slots };
        Self {
            total,
            slots,
            ledger: Mutex::new(Ledger::new(for_calls, SmallRoom::new(small_charge(total)))),
            has_waiters: AtomicBool::new(false),
            is_overdrawn: AtomicBool::new(false),
            numbers: AtomicU64::new(1),
            output_bytes: AtomicUsize::new(0),
        }
    }

    /// The part for the messages that pipelines hold.
    pub fn for_messages(&self) -> usize {
        self.total / 4
    }

    /// The part for pages that the pool keeps from dropped instances.
    pub(super) fn for_the_pool(&self) -> usize {
        self.total / 16
    }

    /// The part for instances and their calls.
    pub fn for_calls(&self) -> usize {
        self.ledger.lock().most.bytes
    }

    /// The bytes that instances and calls are charged.
    pub fn charged(&self) -> usize {
        self.ledger.lock().used.bytes
    }

    pub(super) fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        let key = (bytes, self.numbers.fetch_add(1, Relaxed));
        self.update(|ledger| ledger.reservations.insert(key));
        Reservation(self.clone(), key)
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.has_waiters.load(SeqCst)
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.is_overdrawn.load(Relaxed)
    }

    pub(super) fn charge(self: &Arc<Self>) -> Charge {
        let (number, (bytes, slots)) = (self.numbers.fetch_add(1, Relaxed), Default::default());
        Charge { budget: self.clone(), number, bytes, slots }
    }

    /// For bytes that exist already. Few are left to what an instance or a pipeline is charged anyway.
    pub(super) fn charge_if_large(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        (bytes >= LARGE_BYTES).then(|| self.charge()).inspect(|charge| charge.add(bytes))
    }

    fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let (result, woken) = {
            let mut ledger = self.ledger.lock();
            let result = change(&mut ledger);
            self.has_waiters.store(!ledger.line.is_empty(), SeqCst);
            let was_overdrawn = self.is_overdrawn.swap(ledger.is_overdrawn(), Relaxed);
            (result, ledger.who_can_go_on(was_overdrawn))
        };
        woken.into_iter().for_each(Waker::wake);
        result
    }

    /// Evicts the first idle instance after this one, oldest first.
    fn evict_after(&self, number: &mut u64) -> bool {
        let next =
            self.ledger.lock().idle.range(*number + 1..).next().map(|(n, idle)| (*n, idle.clone()));
        let Some((next, idle)) = next else { return false };
        *number = next;
        idle.upgrade().inspect(|idle| idle.evict());
        true
    }

    fn shortage(&self) -> HostFault {
        HostFault(format!(
            "the host's memory_budget of {} has no room for a call; give the host more memory, \
             raise `memory_budget`, or lower `limits.memory`",
            Size(self.total as u64)
        ))
    }
}

/// The most that a call which counts as small asks for.
fn small_charge(budget: usize) -> usize {
    (256 << 10).min(budget / 64)
}

impl Charge {
    /// For memory that is in use already. An overdraft stops calls by itself.
    pub fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.budget.update(|ledger| ledger.add_unasked(self.number, bytes));
    }

    /// Says where the instance that this pays for is kept between calls.
    pub fn offer_for_eviction(&self, idle: Weak<dyn Idle>) {
        self.budget.ledger.lock().idle.insert(self.number, idle);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let freed = Need { bytes: *self.bytes.get_mut(), slots: *self.slots.get_mut() };
        self.budget.update(|ledger| ledger.free(self.number, freed));
    }
}

impl Claim {
    pub fn new(budget: Arc<Budget>, waits: Arc<Waits>) -> Self {
        Self { budget, waits, ticket: AtomicU64::new(NO_TICKET) }
    }

    pub fn begin_call(&self) {
        self.ticket.store(NO_TICKET, Relaxed);
    }

    /// Waits for room, and adds it to the charge. With nothing needed, it waits out an overdraft.
    pub async fn take(&self, charge: &Charge, need: Need) -> Result<(), HostFault> {
        let budget = &*self.budget;
        let whole = charge.bytes.load(Relaxed).saturating_add(need.bytes);
        if whole > budget.for_calls() {
            return Err(budget.shortage());
        }
        let number = budget.numbers.fetch_add(1, Relaxed);
        let ticket = self.ticket.compare_exchange(NO_TICKET, number, Relaxed, Relaxed).err();
        let in_line = InLine(
            budget,
            Place {
                ticket: ticket.unwrap_or(number),
                number,
                charge: charge.number,
                is_small: whole <= small_charge(budget.total),
                pipeline: self.waits.number,
            },
        );
        if self.ask(&in_line, need, Answer::WaitWithReserve).await == Answer::WaitWithReserve {
            let asking = self.ask(&in_line, need, Answer::Granted);
            tokio::time::timeout(PATIENCE, asking).await.map_err(|_| budget.shortage())?;
        }
        charge.bytes.fetch_add(need.bytes, Relaxed);
        charge.slots.fetch_add(need.slots, Relaxed);
        Ok(())
    }

    /// Asks until the need is granted, or the answer is `enough`.
    async fn ask(&self, &InLine(budget, place): &InLine<'_>, need: Need, enough: Answer) -> Answer {
        let mut waiting = None;
        poll_fn(|context| {
            let (mut evicted, mut may_evict) = (0, true);
            loop {
                // A request may outlive its call for a moment, and must not take the reserve then.
                let ask = |ledger: &mut Ledger| match self.ticket.load(Relaxed) {
                    ticket if ticket == ENDED || ticket != place.ticket => Answer::Wait,
                    _ => ledger.ask(place, need, context.waker(), may_evict),
                };
                match budget.update(ask) {
                    Answer::Evict => may_evict = budget.evict_after(&mut evicted),
                    answer if answer == Answer::Granted || answer == enough => {
                        return Poll::Ready(answer);
                    }
                    _ => break,
                }
            }
            waiting.get_or_insert_with(|| self.waits.begin(budget));
            Poll::Pending
        })
        .await
    }

    /// Whether this call's instance must go when the call ends, to free the reserve.
    pub fn has_reserve(&self) -> bool {
        let ticket = self.ticket.load(Relaxed);
        ticket != NO_TICKET && self.budget.ledger.lock().holder == Some(ticket)
    }

    pub fn end_call(&self) {
        let ticket = self.ticket.swap(ENDED, Relaxed);
        if ticket != NO_TICKET {
            self.budget.update(|ledger| ledger.end_call(ticket));
        }
    }
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.update(|ledger| ledger.line.remove(&self.1));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.update(|ledger| ledger.reservations.remove(&self.1));
    }
}

//! The queue between a pipeline's driver and the workers that run its calls.
//!
//! Both sides work in bulk and wake each other rarely. One worker runs calls back to back; only
//! when it has to wait, or its time slice ends, does it call on another and report what is done.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::Services;
use crate::execute::{Plan, Runner};
use crate::model::{HostFault, Outcome, SizeLimits, Ticket, Write};
use crate::policy::Call;
use crate::sandbox::Grants;

/// The driver hears of finished calls at the latest when there are this many.
const REPORT_EVERY: usize = 128;

/// `None` for a call that was handed back without running.
pub type Returned = (Ticket, Option<Outcome>);

pub struct Workers {
    shared: Arc<Shared>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

struct Shared {
    queue: Mutex<Queue>,
    has_work: Notify,
    has_returns: Notify,
}

struct Queue {
    calls: VecDeque<Call>,
    returned: Vec<Returned>,
    /// Bytes of output that the budget has room for, and how many of them `returned` takes.
    room: usize,
    returned_bytes: usize,
    sizes: Arc<SizeLimits>,
}

impl Queue {
    fn can_start(&self) -> bool {
        !self.calls.is_empty() && self.returned_bytes < self.room
    }
}

impl Workers {
    pub fn start(plan: &Arc<Plan>, services: &Services) -> Self {
        let queue = Queue {
            calls: VecDeque::new(),
            returned: Vec::new(),
            room: 0,
            returned_bytes: 0,
            sizes: Arc::default(),
        };
        let shared = Arc::new(Shared {
            queue: Mutex::new(queue),
            has_work: Notify::new(),
            has_returns: Notify::new(),
        });
        let start = |_| {
            AbortOnDropHandle::new(services.guests.spawn(work(
                shared.clone(),
                plan.clone(),
                services.grants.clone(),
            )))
        };
        Self { _tasks: (0..plan.handler.settings.concurrency).map(start).collect(), shared }
    }

    pub fn set_sizes(&self, sizes: Arc<SizeLimits>) {
        self.shared.queue.lock().sizes = sizes;
    }

    pub fn submit(&self, calls: &mut Vec<Call>, room_for_outputs: usize) {
        let mut queue = self.shared.queue.lock();
        let could_start = queue.can_start();
        queue.room = room_for_outputs;
        queue.calls.extend(calls.drain(..));
        if queue.can_start() && !could_start {
            self.shared.has_work.notify_last();
        }
    }

    /// Waits until calls have come back. It may be cancelled at any point.
    pub async fn receive(&self, returned: &mut Vec<Returned>) {
        self.shared.has_returns.notified().await;
        let mut queue = self.shared.queue.lock();
        returned.append(&mut queue.returned);
        queue.room = queue.room.saturating_sub(std::mem::take(&mut queue.returned_bytes));
    }
}

impl Shared {
    /// Hands in a result and takes the next call.
    fn exchange(&self, result: Option<(Ticket, Outcome)>) -> Option<(Call, Arc<SizeLimits>)> {
        let queue = &mut *self.queue.lock();
        if let Some((ticket, outcome)) = result {
            let is_outage = matches!(outcome, Outcome::Unavailable(_) | Outcome::HostFault(_));
            if let Outcome::Outputs(writes) = &outcome {
                queue.returned_bytes += writes.iter().map(Write::weight).sum::<usize>();
            }
            queue.returned.push((ticket, Some(outcome)));
            // The ledger decides what runs in an outage, and the queue must not stampede first.
            if is_outage {
                queue.returned.extend(queue.calls.drain(..).map(|call| (call.ticket, None)));
            }
            if !queue.can_start() || queue.returned.len() >= REPORT_EVERY {
                self.has_returns.notify_one();
            }
        }
        queue.can_start().then(|| queue.calls.pop_front().zip(Some(queue.sizes.clone())))?
    }

    /// Runs a future, and lets nothing wait on it whenever it has to wait itself.
    async fn without_delaying_others<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| {
            let poll = future.as_mut().poll(context);
            if poll.is_pending() {
                let queue = self.queue.lock();
                if queue.can_start() {
                    self.has_work.notify_last();
                }
                if !queue.returned.is_empty() {
                    self.has_returns.notify_one();
                }
            }
            poll
        })
        .await
    }
}

async fn work(shared: Arc<Shared>, plan: Arc<Plan>, grants: Grants) {
    let mut runner = Runner::new(plan, grants);
    let mut result = None;
    loop {
        let Some((call, sizes)) = shared.exchange(result.take()) else {
            shared.has_work.notified().await;
            continue;
        };
        let running = AssertUnwindSafe(runner.run(&call.message, &sizes)).catch_unwind();
        let outcome = shared.without_delaying_others(running).await;
        let outcome = outcome.unwrap_or_else(|_| {
            Outcome::HostFault(HostFault("a bug in the host ended a call; please report it".into()))
        });
        result = Some((call.ticket, outcome));
    }
}

//! The queue between a pipeline's driver and the workers that run its calls.
//!
//! Both sides work in bulk and wake each other rarely. One worker runs calls back to back; only
//! when it has to wait, or its time slice ends, does it call on another and report what is done.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::Assignment;
use crate::execute::{Plan, Runner};
use crate::model::{HostFault, Outcome, SizeLimits};
use crate::policy::Call;

/// The driver hears of finished calls at the latest when they hold this many messages.
const REPORT_EVERY: usize = 256;

/// A call that was handed back without running has no outcomes.
pub type Returned = (Call, Vec<Outcome>);

pub struct Workers {
    shared: Arc<Shared>,
    tasks: Vec<AbortOnDropHandle<()>>,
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
    returned_messages: usize,
    sizes: Arc<SizeLimits>,
    assignment: Assignment,
    workers: usize,
}

/// What a worker does next.
enum Next {
    Run(Call, Arc<SizeLimits>),
    Wait,
    /// Take up a reloaded handler.
    Switch(Assignment),
    /// `concurrency` has been lowered.
    Leave,
}

impl Queue {
    fn hand_back(&mut self) {
        self.returned.extend(self.calls.drain(..).map(|call| (call, Vec::new())));
    }

    fn can_start(&self) -> bool {
        !self.calls.is_empty() && self.returned_bytes < self.room
    }
}

impl Workers {
    pub fn start(assignment: Assignment) -> Self {
        let queue = Queue {
            calls: VecDeque::new(),
            returned: Vec::new(),
            room: 0,
            returned_bytes: 0,
            returned_messages: 0,
            sizes: Arc::default(),
            assignment: assignment.clone(),
            workers: 0,
        };
        let shared = Arc::new(Shared {
            queue: Mutex::new(queue),
            has_work: Notify::new(),
            has_returns: Notify::new(),
        });
        let mut workers = Self { tasks: Vec::new(), shared };
        workers.reassign(assignment);
        workers
    }

    /// Each worker changes over between two calls, so there are never more than `concurrency`.
    pub fn reassign(&mut self, assignment: Assignment) {
        let mut queue = self.shared.queue.lock();
        self.tasks.retain(|task| !task.is_finished());
        while queue.workers < assignment.plan.handler.settings.concurrency {
            queue.workers += 1;
            let working = work(self.shared.clone(), assignment.clone());
            self.tasks.push(AbortOnDropHandle::new(assignment.services.guests.spawn(working)));
        }
        queue.assignment = assignment;
        self.shared.has_work.notify_waiters();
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

    /// Hands back the calls that have not started.
    pub fn recall(&self) {
        self.shared.queue.lock().hand_back();
        self.shared.has_returns.notify_one();
    }

    /// Waits until calls have come back. It may be cancelled at any point.
    pub async fn receive(&self, returned: &mut Vec<Returned>) {
        self.shared.has_returns.notified().await;
        let mut queue = self.shared.queue.lock();
        returned.append(&mut queue.returned);
        queue.returned_messages = 0;
        queue.room = queue.room.saturating_sub(std::mem::take(&mut queue.returned_bytes));
    }
}

impl Shared {
    /// Hands in a result and takes the next call.
    fn exchange(&self, result: Option<Returned>, plan: &Arc<Plan>) -> Next {
        let queue = &mut *self.queue.lock();
        if let Some((call, outcomes)) = result {
            // The ledger decides what runs in an outage, and the queue must not stampede first.
            let is_outage = outcomes.iter().any(Outcome::is_outage);
            queue.returned_bytes += outcomes.iter().map(Outcome::weight).sum::<usize>();
            queue.returned_messages += outcomes.len();
            queue.returned.push((call, outcomes));
            if is_outage {
                queue.hand_back();
            }
            if !queue.can_start() || queue.returned_messages >= REPORT_EVERY {
                self.has_returns.notify_one();
            }
        }
        if queue.workers > queue.assignment.plan.handler.settings.concurrency {
            queue.workers -= 1;
            self.has_returns.notify_one();
            self.has_work.notify_last();
            return Next::Leave;
        }
        if !Arc::ptr_eq(plan, &queue.assignment.plan) {
            return Next::Switch(queue.assignment.clone());
        }
        let call = if queue.can_start() { queue.calls.pop_front() } else { None };
        call.map_or(Next::Wait, |call| Next::Run(call, queue.sizes.clone()))
    }

    /// Runs a future, and lets nothing wait on it whenever it has to wait itself.
    async fn without_delaying_others<T>(&self, mut future: Pin<&mut impl Future<Output = T>>) -> T {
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

async fn work(shared: Arc<Shared>, mut assignment: Assignment) {
    let runner_for = |Assignment { plan, services, .. }: &Assignment| {
        Runner::new(plan.clone(), services.grants.clone(), services.tracer.clone())
    };
    let (mut runner, mut result) = (runner_for(&assignment), None);
    loop {
        // Made first, so that it hears of a reload that comes right after the exchange.
        let woken = shared.has_work.notified();
        let (call, sizes) = match shared.exchange(result.take(), &assignment.plan) {
            Next::Run(call, sizes) => (call, sizes),
            Next::Wait => {
                woken.await;
                continue;
            }
            Next::Switch(next) => {
                (runner, assignment) = (runner_for(&next), next);
                continue;
            }
            Next::Leave => return,
        };
        let metered = assignment.pipeline.meters.as_ref().map(|meters| (meters, Instant::now()));
        let outcomes = {
            let running = pin!(AssertUnwindSafe(runner.run(&call.messages, &sizes)).catch_unwind());
            shared.without_delaying_others(running).await
        };
        if let Some((meters, began)) = metered {
            meters.time(
                began.saturating_duration_since(call.ready_at),
                began.elapsed(),
                runner.take_cost(),
            );
        }
        let bug = |_| {
            vec![Outcome::HostFault(HostFault(
                "a bug in the host ended a call; please report it".into(),
            ))]
        };
        result = Some((call, outcomes.unwrap_or_else(bug)));
    }
}

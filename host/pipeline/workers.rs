//! The queue between a pipeline's driver and the workers that run its calls.
//!
//! Both sides work in bulk and wake each other rarely. One worker runs calls back to back; only
//! when it has to wait, or its time slice ends, does it call on another and report what is done.
//! Calls that never wait are left to one worker for each thread, whose instances stay in its cache.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use smallvec::smallvec;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::PipelineSpec;
use super::vigil::Vigil;
use crate::execute::{Plan, Runner};
use crate::flow::{Call, Version};
use crate::model::{Fence, HostFault, Outcome, Outcomes, SizeLimits, clock};
use crate::sandbox::Grants;

/// The driver hears of finished calls at the latest when they hold this many messages.
const REPORT_EVERY: usize = 256;

/// A call that was handed back without running has no outcomes.
pub type Returned = (Call, Outcomes);

pub struct Workers {
    /// Calls start, and reach outside their sandboxes, only while it is open.
    pub fence: Fence,
    shared: Arc<Shared>,
    tasks: Vec<AbortOnDropHandle<()>>,
    vigil: Vigil,
}

struct Shared {
    fence: Fence,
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
    spec: PipelineSpec,
    workers: usize,
    /// Workers with a call that has not yet had to wait.
    computing: usize,
}

/// What a worker does next.
enum Next {
    Run(Call, Arc<SizeLimits>),
    Wait,
    /// Take up a reloaded handler.
    Switch(PipelineSpec),
    /// `concurrency` has been lowered.
    Leave,
}

impl Queue {
    fn hand_back(&mut self) {
        self.returned.extend(self.calls.drain(..).map(|call| (call, Outcomes::new())));
    }

    fn can_start(&self) -> bool {
        !self.calls.is_empty() && self.returned_bytes < self.room
    }

    fn wants_a_worker(&self) -> bool {
        self.can_start() && self.computing < self.spec.services.guests.threads
    }
}

impl Workers {
    pub fn start(spec: PipelineSpec) -> Self {
        Self::behind(Fence::default(), spec)
    }

    fn behind(fence: Fence, spec: PipelineSpec) -> Self {
        let queue = Queue {
            calls: VecDeque::new(),
            returned: Vec::new(),
            room: 0,
            returned_bytes: 0,
            returned_messages: 0,
            sizes: Arc::default(),
            spec: spec.clone(),
            workers: 0,
            computing: 0,
        };
        let shared = Arc::new(Shared {
            fence: fence.clone(),
            queue: Mutex::new(queue),
            has_work: Notify::new(),
            has_returns: Notify::new(),
        });
        let mut workers = Self { fence, tasks: Vec::new(), shared, vigil: Vigil::default() };
        workers.reload(spec);
        workers
    }

    /// Each worker changes over between two calls, so there are never more than `concurrency`.
    pub fn reload(&mut self, spec: PipelineSpec) {
        let mut queue = self.shared.queue.lock();
        self.tasks.retain(|task| !task.is_finished());
        while queue.workers < spec.plan.handler.settings.concurrency {
            queue.workers += 1;
            let working = work(self.shared.clone(), spec.clone());
            self.tasks.push(AbortOnDropHandle::new(spec.services.guests.spawn(working)));
        }
        queue.spec = spec;
        self.shared.has_work.notify_waiters();
    }

    /// Aborts every worker with its call, and starts new ones.
    pub fn end_calls(&mut self) {
        let mut queue = self.shared.queue.lock();
        let (spec, sizes) = (queue.spec.clone(), queue.sizes.clone());
        queue.calls.clear();
        drop(queue);
        *self = Self::behind(self.fence.clone(), spec);
        self.set_sizes(sizes);
    }

    pub fn set_sizes(&self, sizes: Arc<SizeLimits>) {
        self.shared.queue.lock().sizes = sizes;
    }

    pub fn submit(&mut self, calls: &mut Vec<Call>, room_for_outputs: usize) {
        let mut queue = self.shared.queue.lock();
        let could_start = queue.can_start();
        queue.room = room_for_outputs;
        queue.calls.extend(calls.drain(..));
        if queue.can_start() && !could_start {
            self.shared.has_work.notify_last();
            if queue.calls.len() == 1 && queue.computing == 0 {
                self.vigil.begin();
            }
        }
    }

    /// Hands back the calls that have not started.
    pub fn recall(&self) {
        self.shared.queue.lock().hand_back();
        self.shared.has_returns.notify_one();
    }

    /// Waits until calls have come back. It may be cancelled at any point.
    pub async fn receive(&mut self, returned: &mut Vec<Returned>) {
        self.vigil.keep(|| !self.shared.queue.lock().returned.is_empty()).await;
        self.shared.has_returns.notified().await;
        let mut queue = self.shared.queue.lock();
        returned.append(&mut queue.returned);
        queue.returned_messages = 0;
        queue.room = queue.room.saturating_sub(std::mem::take(&mut queue.returned_bytes));
    }
}

impl Shared {
    /// Hands in a result and takes the next call.
    fn exchange(
        &self,
        result: Option<Returned>,
        is_computing: &mut bool,
        spec: &PipelineSpec,
    ) -> Next {
        let queue = &mut *self.queue.lock();
        queue.computing -= usize::from(std::mem::take(is_computing));
        if let Some((call, outcomes)) = result {
            // The flow decides what runs in an outage, and the queue must not stampede first.
            let is_per_key = queue.spec.pipeline.settings.per_key.is_some();
            let is_outage = outcomes.iter().any(|outcome| outcome.holds_up_all(is_per_key));
            queue.returned_bytes += outcomes.iter().map(Outcome::weight).sum::<usize>();
            let was_due = queue.returned_messages >= REPORT_EVERY;
            queue.returned_messages += outcomes.len();
            queue.returned.push((call, outcomes));
            if is_outage {
                queue.hand_back();
            }
            if !queue.can_start() || queue.returned_messages >= REPORT_EVERY && !was_due {
                self.has_returns.notify_one();
            }
        }
        if queue.workers > queue.spec.plan.handler.settings.concurrency {
            queue.workers -= 1;
            self.has_returns.notify_one();
            self.has_work.notify_last();
            return Next::Leave;
        }
        if !Arc::ptr_eq(&spec.pipeline, &queue.spec.pipeline) {
            return Next::Switch(queue.spec.clone());
        }
        if queue.can_start() && !self.fence.is_open() {
            queue.hand_back();
            self.has_returns.notify_one();
        }
        let call = if queue.wants_a_worker() { queue.calls.pop_front() } else { None };
        *is_computing = call.is_some();
        queue.computing += usize::from(*is_computing);
        if call.is_none() && !queue.returned.is_empty() {
            self.has_returns.notify_one();
        }
        call.map_or(Next::Wait, |call| Next::Run(call, queue.sizes.clone()))
    }

    /// Runs a future, and lets nothing wait on it whenever it has to wait itself.
    async fn without_delaying_others<T>(
        &self,
        mut future: Pin<&mut impl Future<Output = T>>,
        is_computing: &mut bool,
    ) -> T {
        poll_fn(|context| {
            let poll = future.as_mut().poll(context);
            if poll.is_pending() {
                let mut queue = self.queue.lock();
                queue.computing -= usize::from(std::mem::take(is_computing));
                if queue.wants_a_worker() {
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

async fn work(shared: Arc<Shared>, mut spec: PipelineSpec) {
    let runner_for = |plan: &Arc<Plan>, PipelineSpec { services, pipeline, .. }: &PipelineSpec| {
        let mut grants = Grants {
            fence: shared.fence.clone(),
            sql: plan.transactions(),
            ..services.grants.clone()
        };
        if let Some(meters) = &pipeline.meters
            && !pipeline.settings.allow.request.is_empty()
        {
            grants.requests = meters.meter_requests(grants.requests);
        }
        Runner::new(plan.clone(), grants, Some(services.tracer.clone()))
    };
    let (mut live, mut canary) = (runner_for(&spec.plan, &spec), None);
    let (mut result, mut is_computing) = (None, false);
    loop {
        // Made first, so that it hears of a reload that comes right after the exchange.
        let woken = shared.has_work.notified();
        let (call, sizes) = match shared.exchange(result.take(), &mut is_computing, &spec) {
            Next::Run(call, sizes) => (call, sizes),
            Next::Wait => {
                woken.await;
                continue;
            }
            Next::Switch(next) => {
                (live, canary, spec) = (runner_for(&next.plan, &next), None, next);
                continue;
            }
            Next::Leave => return,
        };
        let runner = match &spec.pipeline.canary {
            Some(it) if call.version == Version::Canary => {
                canary.get_or_insert_with(|| runner_for(&it.plan, &spec))
            }
            _ => &mut live,
        };
        // A worker that only waits for its turn still counts as computing.
        shared.without_delaying_others(pin!(runner.take_turn()), &mut false).await;
        let metered = spec.pipeline.meters.as_ref().map(|meters| (meters, clock::now()));
        let outcomes = {
            // Pinned first, since it is large and each wrapper would copy it.
            let running = pin!(runner.run(&call.messages, &sizes));
            let running = pin!(AssertUnwindSafe(running).catch_unwind());
            shared.without_delaying_others(running, &mut is_computing).await
        };
        if let Some((meters, began)) = metered {
            let cost = runner.take_cost();
            meters.time(
                began.saturating_duration_since(call.ready_at),
                clock::now().saturating_duration_since(began),
                cost,
            );
            let ended = outcomes.as_deref().unwrap_or_default();
            meters.gauge.lock().count(&spec.pipeline.settings.limits, cost, ended);
        }
        let bug = |_| {
            smallvec![Outcome::HostFault(HostFault(
                "a bug in the host ended a call; please report it".into(),
            ))]
        };
        result = Some((call, outcomes.unwrap_or_else(bug)));
    }
}

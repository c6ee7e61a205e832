//! One call of a handler, under its limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::component::ResourceTable;
use wasmtime::{Store, Trap, UpdateDeadline};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::bindings::batch::BatchPlugin;
use super::bindings::{Plugin, types};
use super::calls::Calls;
use super::component::Linked;
use super::failure::{self, CODE_BYTES, REASON_BYTES};
use super::limiter::Limiter;
use super::transcript::Transcript;
use super::wasi_http::Hooks;
use super::{Grants, Handler};
use crate::model::{Cause, Cost, Failure, Header, HostFault, Message, Output};

const MAX_HANDLES: usize = 512;
/// The most data in one crossing from guest to host, unless the message itself is near that.
const MAX_CROSSING_BYTES: usize = 32 << 20;
/// A running guest is stopped at its next slice, with a backtrace. One that waits is dropped this
/// much later.
const TIMEOUT_GRACE: Duration = Duration::from_millis(50);
/// Under light traffic a call starts at once, since waiting for a turn would only add latency.
const BUSY_CALLS: u32 = 4;
/// A call that is younger than this at the end of a slice gets the next one too. Most then end at
/// once, and would otherwise hold their lane while they wait for a turn.
const SHORT_CALL: Duration = Duration::from_micros(200);
/// A reused instance is replaced once it has grown by this much, or by a quarter of its limit.
const MAX_REUSE_GROWTH: usize = 16 << 20;

/// How a call ended for one message, before its outputs are checked.
#[derive(Clone, Debug)]
pub enum Ending {
    Returned(Vec<Output>),
    Failed(Box<Failure>),
    Unavailable(Box<Failure>),
    HostFault(HostFault),
}

/// Runs one call at a time.
pub struct Sandbox {
    handler: Arc<Handler>,
    grants: Grants,
    kept: Option<Instance>,
    /// The time slice in which this sandbox last had its turn.
    slice: u64,
    calls_in_slice: u32,
    /// It has made enough calls in one slice for lanes to be worth their memory.
    is_hot: bool,
    /// What calls have used since this was last taken.
    pub cost: Cost,
}

struct Instance {
    store: Store<State>,
    /// Made in the first call, since start functions are guest code and run under its limits.
    exports: Option<Exports>,
    size_after_first_call: Option<usize>,
}

enum Exports {
    Single(Plugin),
    Batch(BatchPlugin),
}

pub(super) struct State {
    pub handler: Arc<Handler>,
    pub transcript: Transcript,
    pub calls: Calls,
    pub limiter: Limiter,
    deadline: Instant,
    /// Made on first use: it seeds random generators, and most calls need none of it.
    wasi: Option<WasiCtx>,
    http: WasiHttpCtx,
    hooks: Hooks,
    table: ResourceTable,
}

impl Sandbox {
    pub fn new(handler: Arc<Handler>, grants: Grants) -> Self {
        Self {
            handler,
            grants,
            kept: None,
            slice: 0,
            calls_in_slice: 0,
            is_hot: false,
            cost: Cost::default(),
        }
    }

    /// Gives an ending for each message, or one for a call that broke as a whole. `trace` goes on its
    /// HTTP requests. Must run on the guest runtime.
    pub async fn call(
        &mut self,
        messages: &[Arc<Message>],
        trace: &[Header],
    ) -> Result<Vec<Ending>, Ending> {
        // Short calls are seldom interrupted, so they take turns here.
        let share = &self.handler.share;
        if self.slice != share.slice() {
            if share.is_contended() || self.calls_in_slice > BUSY_CALLS {
                share.next_turn().await;
            }
            (self.slice, self.calls_in_slice) = (share.slice(), 0);
        }
        self.calls_in_slice += 1;
        self.is_hot |= self.calls_in_slice > 2 * BUSY_CALLS;
        let mut may_be_leak = self.kept.is_some();
        loop {
            match self.call_once(messages, trace).await {
                // The memory may have gone to earlier messages, so only a fresh instance can tell.
                Err(Ending::Failed(failure)) if failure.cause == Cause::Memory && may_be_leak => {
                    may_be_leak = false
                }
                endings => return endings,
            }
        }
    }

    async fn call_once(
        &mut self,
        messages: &[Arc<Message>],
        trace: &[Header],
    ) -> Result<Vec<Ending>, Ending> {
        let _running = self.handler.share.begin_call();
        let lane = self.is_hot.then(|| self.handler.take_lane()).flatten();
        let linked = lane.as_ref().map_or(&self.handler.linked, |lane| lane.linked);
        let mut instance =
            self.kept.take().unwrap_or_else(|| Instance::new(&self.handler, linked, &self.grants));
        instance.store.data().calls.begin_call(trace);
        let timeout = self.handler.settings.limits.timeout.0;
        let result =
            tokio::time::timeout(timeout + TIMEOUT_GRACE, instance.call(linked, messages)).await;
        let state = instance.store.data();
        state.transcript.end_call();
        let fuel = self
            .handler
            .settings
            .limits
            .fuel
            .saturating_sub(instance.store.get_fuel().unwrap_or(0));
        self.cost = Cost {
            fuel: self.cost.fuel.saturating_add(fuel),
            memory_bytes: self.cost.memory_bytes.max(state.limiter.used),
        };
        let endings = match result.unwrap_or_else(|_| Err(Trap::Interrupt.into())) {
            Ok(results) => results.into_iter().map(|result| state.conclude(result)).collect(),
            Err(error) => {
                return Err(failure::explain(&error, state)
                    .map_or_else(Ending::HostFault, |failure| state.failed(failure)));
            }
        };
        if self.handler.settings.reuse && !state.hooks.has_leftovers() && !instance.has_grown() {
            self.kept = Some(instance);
        }
        Ok(endings)
    }
}

type Returned = Result<Vec<types::Output>, types::Failure>;

impl Instance {
    fn new(handler: &Arc<Handler>, linked: &Linked, grants: &Grants) -> Self {
        let mut store = Store::new(linked.component().engine(), State::new(handler, grants));
        store.limiter(|state| &mut state.limiter);
        store.set_max_component_handles(20 * MAX_HANDLES);
        store.epoch_deadline_callback(|store| {
            let state = store.data();
            let left = state.deadline.saturating_duration_since(Instant::now());
            Ok(if left.is_zero() {
                UpdateDeadline::Interrupt
            } else if left + SHORT_CALL > state.handler.settings.limits.timeout.0 {
                UpdateDeadline::Continue(1)
            } else {
                UpdateDeadline::YieldCustom(1, Box::pin(state.handler.share.next_turn()))
            })
        });
        Self { store, exports: None, size_after_first_call: None }
    }

    async fn call(
        &mut self,
        linked: &Linked,
        messages: &[Arc<Message>],
    ) -> wasmtime::Result<Vec<Returned>> {
        let state = self.store.data_mut();
        let limits = state.handler.settings.limits;
        state.deadline = Instant::now() + limits.timeout.0;
        state.limiter.was_refused = false;
        state.transcript.begin_call(messages.first().map(|message| message.id));
        self.store.set_fuel(limits.fuel)?;
        self.store.set_epoch_deadline(1);
        let input_bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        self.store.set_hostcall_fuel(MAX_CROSSING_BYTES.max(2 * input_bytes));
        let store = &mut self.store;
        let exports = match &mut self.exports {
            Some(exports) => exports,
            none => none.insert(match linked {
                Linked::Single(linked) => {
                    Exports::Single(linked.instantiate_async(&mut *store).await?)
                }
                Linked::Batch(linked) => {
                    Exports::Batch(linked.instantiate_async(&mut *store).await?)
                }
            }),
        };
        let inputs: Vec<types::Message> =
            messages.iter().map(|message| (&**message).into()).collect();
        let mut results = Vec::new();
        match exports {
            Exports::Batch(plugin) => {
                results =
                    plugin.caddis_handler_batch_handler().call_handle_batch(store, &inputs).await?
            }
            Exports::Single(plugin) => {
                for input in &inputs {
                    results.push(
                        plugin.caddis_handler_handler().call_handle(&mut *store, input).await?,
                    );
                }
            }
        }
        wasmtime::ensure!(
            results.len() == inputs.len(),
            "the handler returned {} results for a batch of {}",
            results.len(),
            inputs.len()
        );
        Ok(results)
    }

    fn has_grown(&mut self) -> bool {
        let state = self.store.data();
        let quarter =
            usize::try_from(state.handler.settings.limits.memory.0 / 4).unwrap_or(usize::MAX);
        let growth =
            state.limiter.used - *self.size_after_first_call.get_or_insert(state.limiter.used);
        growth > MAX_REUSE_GROWTH.min(quarter)
    }
}

impl State {
    fn new(handler: &Arc<Handler>, grants: &Grants) -> Self {
        let transcript = Transcript::new(handler.clone());
        let calls = Calls::new(handler.clone(), grants.clone(), transcript.clone());
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(64 << 10);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        Self {
            handler: handler.clone(),
            limiter: Limiter::new(handler.settings.limits.memory.0),
            hooks: Hooks::new(calls.clone()),
            deadline: Instant::now(),
            transcript,
            calls,
            wasi: None,
            http,
            table,
        }
    }

    fn conclude(&self, result: Returned) -> Ending {
        match result {
            Ok(outputs) => Ending::Returned(outputs.into_iter().map(Output::from).collect()),
            Err(types::Failure::Retry(problem)) => self.failed(self.stated(Cause::Retry, &problem)),
            Err(types::Failure::Reject(problem)) => {
                self.failed(self.stated(Cause::Reject, &problem))
            }
            Err(types::Failure::Unavailable(problem)) => {
                Ending::Unavailable(Box::new(self.stated(Cause::Retry, &problem)))
            }
        }
    }

    /// A failure after the host's own KV let the call down is not the message's.
    fn failed(&self, failure: Failure) -> Ending {
        let Some(reason) = self.calls.kv_outage() else { return Ending::Failed(Box::new(failure)) };
        let reason = self.transcript.mask().head(reason, REASON_BYTES);
        Ending::Unavailable(Box::new(Failure {
            cause: Cause::Retry,
            code: "kv-unavailable".into(),
            reason,
            ..failure
        }))
    }

    fn stated(&self, cause: Cause, problem: &types::Problem) -> Failure {
        let mask = self.transcript.mask();
        Failure {
            guest_output: self.transcript.tail(),
            retry_after: problem.retry_after_ms.map(Duration::from_millis),
            ..Failure::new(
                cause,
                mask.head(&problem.code, CODE_BYTES),
                mask.head(&problem.reason, REASON_BYTES),
            )
        }
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        // No files, environment or arguments are given, and sockets are refused.
        let ctx = self.wasi.get_or_insert_with(|| {
            WasiCtx::builder()
                .stdout(self.transcript.clone())
                .stderr(self.transcript.clone())
                .allow_tcp(false)
                .allow_udp(false)
                .allow_ip_name_lookup(false)
                .max_random_size(64 << 10)
                .build()
        });
        WasiCtxView { ctx, table: &mut self.table }
    }
}

impl WasiHttpView for State {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.http, table: &mut self.table, hooks: &mut self.hooks }
    }
}

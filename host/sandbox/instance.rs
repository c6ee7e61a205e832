//! One call of a handler, under its limits.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use wasmtime::component::{ResourceTable, TypedFunc};
use wasmtime::{Store, Trap, UpdateDeadline};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::bindings::types;
use super::calls::Calls;
use super::component::Linked;
use super::failure::{self, CODE_BYTES, REASON_BYTES};
use super::input::Input;
use super::limiter::Limiter;
use super::wasi_http::Hooks;
use super::watchdog::Ended;
use super::{Grants, Handler, Settings};
use crate::model::{Cause, Cost, Failure, Header, Message, Outcome, Output};

const MAX_HANDLES: usize = 512;
/// The most data in one crossing from guest to host, unless the message itself is near that.
const MAX_CROSSING_BYTES: usize = 32 << 20;
/// A running guest is stopped at its next slice, with a backtrace. One that waits is dropped this
/// much later.
const TIMEOUT_GRACE: Duration = Duration::from_millis(50);
/// Under light traffic a call starts at once, since waiting for a turn would only add latency.
const BUSY_CALLS: u32 = 4;
/// A call that is younger than this at the end of a slice gets the next one too. Most then end at
/// once, and would otherwise hold their thread's engine while they wait for a turn.
const SHORT_CALL: Duration = Duration::from_micros(200);
/// A reused instance is replaced once it has grown by this much, or by a quarter of its limit.
const MAX_REUSE_GROWTH: usize = 16 << 20;

/// One for each message of a call, which most often has only one.
type Each<T> = SmallVec<[T; 1]>;
type Returned = Result<Vec<types::Output>, types::Failure>;

/// Runs one call at a time.
pub struct Sandbox {
    handler: Arc<Handler>,
    calls: Arc<Calls>,
    kept: Option<Instance>,
    /// The time slice in which this sandbox last had its turn.
    slice: u64,
    calls_in_slice: u32,
    /// It has made enough calls in one slice for thread engines to be worth their memory.
    is_hot: bool,
    /// What calls have used since this was last taken.
    pub cost: Cost,
}

struct Instance {
    store: Store<State>,
    /// Made in the first call, since start functions are guest code and run under its limits.
    function: Option<Function>,
    size_after_first_call: Option<usize>,
}

enum Function {
    Single(TypedFunc<(Input<'static>,), (Returned,)>),
    Batch(TypedFunc<(Vec<Input<'static>>,), (Vec<Returned>,)>),
}

pub(super) struct State {
    pub calls: Arc<Calls>,
    pub limiter: Limiter,
    began: Instant,
    /// Made on first use: it seeds random generators, and most calls need none of it.
    wasi: Option<WasiCtx>,
    http: WasiHttpCtx,
    hooks: Hooks,
    table: ResourceTable,
}

impl Sandbox {
    pub fn new(handler: Arc<Handler>, grants: Grants) -> Self {
        Self {
            calls: Calls::new(handler.clone(), grants),
            handler,
            kept: None,
            slice: 0,
            calls_in_slice: 0,
            is_hot: false,
            cost: Cost::default(),
        }
    }

    /// Gives an outcome for each message, or one for a call that broke as a whole. `trace` goes on
    /// its HTTP requests. Must run on the guest runtime.
    pub async fn call(
        &mut self,
        messages: &[Arc<Message>],
        trace: &[Header],
    ) -> Result<Each<Outcome<Output>>, Outcome<Output>> {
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
                Err(Outcome::Failed(failure)) if failure.cause == Cause::Memory && may_be_leak => {
                    may_be_leak = false
                }
                outcomes => return outcomes,
            }
        }
    }

    async fn call_once(
        &mut self,
        messages: &[Arc<Message>],
        trace: &[Header],
    ) -> Result<Each<Outcome<Output>>, Outcome<Output>> {
        let _running = self.handler.share.begin_call();
        let engine = self.is_hot.then(|| self.handler.take_thread_engine()).flatten();
        let linked = engine.as_ref().map_or(&self.handler.linked, |engine| engine.linked);
        let began = Instant::now();
        let mut instance = self.kept.take().unwrap_or_else(|| {
            self.calls.detach();
            Instance::new(linked, State::new(&self.calls, began))
        });
        instance.store.data_mut().began = began;
        self.calls.begin_call(trace);
        let limit = self.handler.settings.limits.timeout.0 + TIMEOUT_GRACE;
        let result = self.calls.watchdog.watch(limit, pin!(instance.call(linked, messages))).await;
        let (state, time) = (instance.store.data(), self.calls.watchdog.total(began));
        // A guest can print only through WASI.
        if state.wasi.is_some() {
            self.calls.transcript.end_call();
        }
        let fuel = self
            .handler
            .settings
            .limits
            .fuel
            .saturating_sub(instance.store.get_fuel().unwrap_or(0));
        self.cost = Cost {
            fuel: self.cost.fuel.max(fuel),
            time: self.cost.time.max(time.min(self.handler.settings.limits.timeout.0)),
            memory_bytes: self.cost.memory_bytes.max(state.limiter.used),
        };
        let result = result.unwrap_or_else(|ended| match ended {
            Ended::TimedOut => Err(Trap::Interrupt.into()),
            Ended::Aborted(fault) => Err(fault.into()),
        });
        let outcomes = match result {
            Ok(results) => results.into_iter().map(|result| state.conclude(result)).collect(),
            Err(error) => {
                return Err(failure::explain(&error, state)
                    .map_or_else(Outcome::HostFault, |failure| state.failed(failure)));
            }
        };
        if self.handler.settings.reuse && !state.hooks.has_leftovers() && !instance.has_grown() {
            self.kept = Some(instance);
        }
        Ok(outcomes)
    }
}

impl Instance {
    fn new(linked: &Linked, state: State) -> Self {
        let mut store = Store::new(linked.component().engine(), state);
        store.limiter(|state| &mut state.limiter);
        store.set_max_component_handles(20 * MAX_HANDLES);
        store.epoch_deadline_callback(|store| Ok(store.data().end_slice()));
        Self { store, function: None, size_after_first_call: None }
    }

    async fn call(
        &mut self,
        linked: &Linked,
        messages: &[Arc<Message>],
    ) -> wasmtime::Result<Each<Returned>> {
        let state = self.store.data_mut();
        let fuel = state.settings().limits.fuel;
        state.limiter.was_refused = false;
        state.calls.transcript.begin_call(messages.first().map(|message| message.id));
        self.store.set_fuel(fuel)?;
        self.store.set_epoch_deadline(1);
        let input_bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        self.store.set_hostcall_fuel(MAX_CROSSING_BYTES.max(2 * input_bytes));
        let store = &mut self.store;
        let function = match &mut self.function {
            Some(function) => function,
            none => {
                let instance = linked.instance.instantiate_async(&mut *store).await?;
                none.insert(match linked.takes_batches {
                    true => Function::Batch(instance.get_typed_func(&mut *store, linked.function)?),
                    false => {
                        Function::Single(instance.get_typed_func(&mut *store, linked.function)?)
                    }
                })
            }
        };
        let mut results = Each::new();
        match &*function {
            Function::Batch(function) => {
                let inputs = messages.iter().map(|message| Input::of(message)).collect();
                results = function.call_async(store, (inputs,)).await?.0.into();
            }
            Function::Single(function) => {
                for message in messages {
                    results.push(function.call_async(&mut *store, (Input::of(message),)).await?.0);
                }
            }
        }
        wasmtime::ensure!(
            results.len() == messages.len(),
            "the handler returned {} results for a batch of {}",
            results.len(),
            messages.len()
        );
        Ok(results)
    }

    fn has_grown(&mut self) -> bool {
        let state = self.store.data();
        let quarter = usize::try_from(state.settings().limits.memory.0 / 4).unwrap_or(usize::MAX);
        let growth =
            state.limiter.used - *self.size_after_first_call.get_or_insert(state.limiter.used);
        growth > MAX_REUSE_GROWTH.min(quarter)
    }
}

impl State {
    fn new(calls: &Arc<Calls>, began: Instant) -> Self {
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(64 << 10);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        Self {
            calls: calls.clone(),
            limiter: Limiter::new(calls.handler.settings.limits.memory.0),
            hooks: Hooks::new(calls.clone()),
            began,
            wasi: None,
            http,
            table,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.calls.handler.settings
    }

    fn end_slice(&self) -> UpdateDeadline {
        let Calls { handler, watchdog, .. } = &*self.calls;
        if self.began.elapsed() < SHORT_CALL {
            return UpdateDeadline::Continue(1);
        }
        if watchdog.elapsed() >= handler.settings.limits.timeout.0 {
            return UpdateDeadline::Interrupt;
        }
        // A slice ends during most waits, and a call that is just back from one has not used it.
        if !handler.share.is_contended() && watchdog.has_resumed_within(SHORT_CALL) {
            return UpdateDeadline::Continue(1);
        }
        let (pause, turn) = (watchdog.pause(), handler.share.next_turn());
        let waiting = async move {
            turn.await;
            drop(pause);
        };
        UpdateDeadline::YieldCustom(1, Box::pin(waiting))
    }

    fn conclude(&self, result: Returned) -> Outcome<Output> {
        match result {
            Ok(outputs) => Outcome::Outputs(outputs.into_iter().map(Output::from).collect()),
            Err(types::Failure::Retry(problem)) => self.failed(self.stated(Cause::Retry, &problem)),
            Err(types::Failure::Reject(problem)) => {
                self.failed(self.stated(Cause::Reject, &problem))
            }
            Err(types::Failure::Unavailable(problem)) => {
                Outcome::Unavailable(Box::new(self.stated(Cause::Retry, &problem)))
            }
        }
    }

    /// A failure after the host's own KV let the call down is not the message's.
    fn failed(&self, failure: Failure) -> Outcome<Output> {
        let Some(reason) = self.calls.kv_outage() else {
            return Outcome::Failed(Box::new(failure));
        };
        let reason = self.calls.transcript.mask().head(reason, REASON_BYTES);
        Outcome::Unavailable(Box::new(Failure {
            cause: Cause::Retry,
            code: "kv-unavailable".into(),
            reason,
            ..failure
        }))
    }

    fn stated(&self, cause: Cause, problem: &types::Problem) -> Failure {
        let mask = self.calls.transcript.mask();
        Failure {
            guest_output: self.calls.transcript.tail(),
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
                .stdout(self.calls.transcript.clone())
                .stderr(self.calls.transcript.clone())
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

//! One call of a handler, under its limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::component::ResourceTable;
use wasmtime::{Store, Trap, UpdateDeadline};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::bindings::{Plugin, types};
use super::calls::Calls;
use super::failure::{self, CODE_BYTES, REASON_BYTES};
use super::limiter::Limiter;
use super::transcript::Transcript;
use super::wasi_http::Hooks;
use super::{Grants, Handler};
use crate::model::{Cause, Failure, HostFault, Message, Output};

const MOST_HANDLES: usize = 512;
/// The most data in one crossing from guest to host, unless the message itself is near that.
const MOST_CROSSING_BYTES: usize = 32 << 20;
/// A running guest is stopped at its next slice, with a backtrace. One that waits is dropped this
/// much later.
const TIMEOUT_GRACE: Duration = Duration::from_millis(50);
/// A reused instance is replaced once it has grown by this much, or by a quarter of its limit.
const MOST_REUSE_GROWTH: usize = 16 << 20;

/// How a call ended, before its outputs are checked.
#[derive(Debug)]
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
}

struct Instance {
    store: Store<State>,
    /// Made in the first call, since start functions are guest code and run under its limits.
    plugin: Option<Plugin>,
    size_after_first_call: Option<usize>,
}

pub(super) struct State {
    pub handler: Arc<Handler>,
    pub transcript: Transcript,
    pub calls: Calls,
    pub limiter: Limiter,
    deadline: Instant,
    wasi: WasiCtx,
    http: WasiHttpCtx,
    hooks: Hooks,
    table: ResourceTable,
}

impl Sandbox {
    pub fn new(handler: Arc<Handler>, grants: Grants) -> Self {
        Self { handler, grants, kept: None, slice: 0 }
    }

    /// Must run on the guest runtime.
    pub async fn call(&mut self, message: &Message) -> Ending {
        // Short calls are seldom interrupted, so they take turns here.
        let share = &self.handler.share;
        if self.slice != share.slice() {
            share.next_turn().await;
            self.slice = share.slice();
        }
        let was_used = self.kept.is_some();
        match self.call_once(message).await {
            // The memory may have gone to earlier messages, so only a fresh instance can tell.
            Ending::Failed(failure) if was_used && failure.cause == Cause::Memory => {
                self.call_once(message).await
            }
            ending => ending,
        }
    }

    async fn call_once(&mut self, message: &Message) -> Ending {
        let _running = self.handler.share.begin_call();
        let mut instance =
            self.kept.take().unwrap_or_else(|| Instance::new(&self.handler, &self.grants));
        let timeout = self.handler.settings.limits.timeout.0;
        let result = tokio::time::timeout(timeout + TIMEOUT_GRACE, instance.call(message)).await;
        let result = result.unwrap_or_else(|_| Err(Trap::Interrupt.into()));
        let is_poisoned = result.is_err();
        let ending = instance.store.data().conclude(result);
        if self.handler.settings.reuse && !is_poisoned && !instance.has_grown() {
            self.kept = Some(instance);
        }
        ending
    }
}

type Returned = Result<Vec<types::Output>, types::Failure>;

impl Instance {
    fn new(handler: &Arc<Handler>, grants: &Grants) -> Self {
        let mut store = Store::new(handler.linked.engine(), State::new(handler, grants));
        store.limiter(|state| &mut state.limiter);
        store.set_max_component_handles(20 * MOST_HANDLES);
        store.epoch_deadline_callback(|store| {
            let state = store.data();
            Ok(if Instant::now() >= state.deadline {
                UpdateDeadline::Interrupt
            } else {
                UpdateDeadline::YieldCustom(1, Box::pin(state.handler.share.next_turn()))
            })
        });
        Self { store, plugin: None, size_after_first_call: None }
    }

    async fn call(&mut self, message: &Message) -> wasmtime::Result<Returned> {
        let state = self.store.data_mut();
        let limits = state.handler.settings.limits;
        state.deadline = Instant::now() + limits.timeout.0;
        state.limiter.was_refused = false;
        state.transcript.begin_call(message.id);
        state.calls.begin_call();
        self.store.set_fuel(limits.fuel)?;
        self.store.set_epoch_deadline(1);
        self.store.set_hostcall_fuel(MOST_CROSSING_BYTES.max(2 * message.payload.len()));
        let plugin = match &mut self.plugin {
            Some(plugin) => plugin,
            none => {
                let handler = self.store.data().handler.clone();
                none.insert(handler.linked.instantiate_async(&mut self.store).await?)
            }
        };
        plugin.caddis_handler_handler().call_handle(&mut self.store, &message.into()).await
    }

    fn has_grown(&mut self) -> bool {
        let state = self.store.data();
        let quarter =
            usize::try_from(state.handler.settings.limits.memory.0 / 4).unwrap_or(usize::MAX);
        let growth =
            state.limiter.used - *self.size_after_first_call.get_or_insert(state.limiter.used);
        growth > MOST_REUSE_GROWTH.min(quarter)
    }
}

impl State {
    fn new(handler: &Arc<Handler>, grants: &Grants) -> Self {
        let transcript = Transcript::new(handler.clone());
        let calls = Calls::new(handler.clone(), grants.clone(), transcript.clone());
        // No files, environment or arguments are given, and sockets are refused.
        let wasi = WasiCtx::builder()
            .stdout(transcript.clone())
            .stderr(transcript.clone())
            .allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .max_random_size(64 << 10)
            .build();
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(64 << 10);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MOST_HANDLES);
        Self {
            handler: handler.clone(),
            limiter: Limiter::new(handler.settings.limits.memory.0),
            hooks: Hooks::new(calls.clone()),
            deadline: Instant::now(),
            transcript,
            calls,
            wasi,
            http,
            table,
        }
    }

    fn conclude(&self, result: wasmtime::Result<Returned>) -> Ending {
        self.transcript.end_call();
        let (failure, is_outage) = match result {
            Ok(Ok(outputs)) => {
                return Ending::Returned(outputs.into_iter().map(Output::from).collect());
            }
            Ok(Err(types::Failure::Retry(problem))) => (self.stated(Cause::Retry, &problem), false),
            Ok(Err(types::Failure::Reject(problem))) => {
                (self.stated(Cause::Reject, &problem), false)
            }
            Ok(Err(types::Failure::Unavailable(problem))) => {
                (self.stated(Cause::Retry, &problem), true)
            }
            Err(error) => match failure::explain(&error, self) {
                Ok(failure) => (failure, false),
                Err(fault) => return Ending::HostFault(fault),
            },
        };
        let failure = Box::new(Failure { guest_output: self.transcript.tail(), ..failure });
        match self.calls.kv_outage() {
            _ if is_outage => Ending::Unavailable(failure),
            None => Ending::Failed(failure),
            Some(reason) => {
                let reason = self.transcript.mask().head(reason, REASON_BYTES);
                let code = "kv-unavailable".into();
                Ending::Unavailable(Box::new(Failure {
                    cause: Cause::Retry,
                    code,
                    reason,
                    ..*failure
                }))
            }
        }
    }

    fn stated(&self, cause: Cause, problem: &types::Problem) -> Failure {
        let mask = self.transcript.mask();
        Failure {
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
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for State {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.http, table: &mut self.table, hooks: &mut self.hooks }
    }
}

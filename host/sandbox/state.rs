//! The host's side of one instance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::UpdateDeadline;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::{HostWallClock, WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::Settings;
use super::bindings::types;
use super::bodies::Bodies;
use super::budget::Need;
use super::calls::Calls;
use super::drafts::Drafts;
use super::failure::{CODE_BYTES, REASON_BYTES, bounded_reason};
use super::limiter::{Footprint, Limiter};
use super::wasi_http::Hooks;
use crate::model::{Cause, Changes, Failure, Outcome, Output};

pub const MAX_HANDLES: usize = 512;
const MAX_FIELDS_BYTES: usize = 64 << 10;
/// A call that is younger than this at the end of a slice gets the next one too. Most then end at
/// once, which spares waking another worker.
const SHORT_CALL: Duration = Duration::from_micros(200);

pub type Returned = Result<Vec<types::Output>, types::Failure>;

pub struct State {
    pub calls: Arc<Calls>,
    pub limiter: Limiter,
    pub began: Instant,
    footprint: Arc<Footprint>,
    /// Made on first use: it seeds random generators, and most calls need none of it.
    wasi: Option<WasiCtx>,
    /// Made on first use too, with the most handles that have been charged for.
    http: Option<(WasiHttpCtx, usize)>,
    pub hooks: Hooks,
    /// Keeps the host's last answer charged, since copying it in may wait for memory.
    pub last_answer: Option<Arc<Bodies>>,
    /// Only during a call, and not while the instance starts.
    pub drafts: Option<Drafts>,
    table: ResourceTable,
}

impl State {
    pub fn new(calls: &Arc<Calls>, footprint: &Arc<Footprint>) -> Self {
        let payer = Some((calls.clone(), footprint.clone()));
        Self {
            calls: calls.clone(),
            limiter: Limiter::new(calls.handler.settings.limits.memory.0, payer),
            hooks: Hooks::new(calls.clone()),
            began: Instant::now(),
            footprint: footprint.clone(),
            last_answer: None,
            drafts: None,
            wasi: None,
            http: None,
            table: empty_table(),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.calls.handler.settings
    }

    pub fn has_used_wasi(&self) -> bool {
        self.wasi.is_some() || self.http.is_some()
    }

    /// Drops the random generators and the clock. It fails if the guest has ever had a handle: the
    /// numbers of later ones would tell of that, even if it was closed.
    pub fn forget_wasi(&mut self) -> bool {
        if !self.has_used_wasi() {
            return true;
        }
        (self.wasi, self.http) = (None, None);
        // Only a table that has never had an entry is full at none, and has room for one at one.
        let mut table = std::mem::replace(&mut self.table, empty_table());
        let has_room = [0, 1].map(|entries| {
            table.set_max_capacity(entries);
            table.push(()).is_ok()
        });
        has_room == [false, true]
    }

    pub fn end_slice(&self) -> UpdateDeadline {
        let Calls { handler, watchdog, .. } = &*self.calls;
        if self.began.elapsed() < SHORT_CALL {
            return UpdateDeadline::Continue(1);
        }
        if watchdog.elapsed() >= handler.settings.limits.timeout.0 {
            return UpdateDeadline::Interrupt;
        }
        // A slice ends during most waits, and a call that is just back from one has not used it.
        let is_in_the_way = handler.share.is_contended() || handler.budget.is_overdrawn();
        if !is_in_the_way && watchdog.has_resumed_within(SHORT_CALL) {
            return UpdateDeadline::Continue(1);
        }
        let (pause, turn, calls) =
            (watchdog.pause(), handler.share.next_turn(), self.calls.clone());
        let footprint = self.footprint.clone();
        let waiting = async move {
            turn.await;
            if calls.handler.budget.is_overdrawn()
                && let Err(fault) = calls.claim.take(&footprint.charge, Need::default()).await
            {
                calls.watchdog.abort(fault).await
            }
            drop(pause);
        };
        UpdateDeadline::YieldCustom(1, Box::pin(waiting))
    }

    pub fn conclude(&self, result: Returned, changes: Option<Box<Changes>>) -> Outcome<Output> {
        match result {
            Ok(outputs) => {
                Outcome::Outputs(outputs.into_iter().map(Output::from).collect(), changes)
            }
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
    pub fn failed(&self, failure: Failure) -> Outcome<Output> {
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
            has_acted: self.calls.has_acted(),
            retry_after: problem.retry_after_ms.map(Duration::from_millis),
            ..Failure::new(
                cause,
                mask.head(&problem.code, CODE_BYTES),
                bounded_reason(mask, &problem.reason),
            )
        }
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        // No files, environment or arguments are given, and sockets are refused.
        let ctx = self.wasi.get_or_insert_with(|| {
            let mut builder = WasiCtx::builder();
            if let Some(time) = self.calls.clock() {
                builder.wall_clock(StoppedClock(time.as_duration().try_into().unwrap_or_default()));
            }
            builder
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

/// The time since the epoch.
struct StoppedClock(Duration);

impl HostWallClock for StoppedClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        self.0
    }
}

impl WasiHttpView for State {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        let (ctx, charged) = self.http.get_or_insert_with(|| {
            let mut http = WasiHttpCtx::new();
            http.set_field_size_limit(MAX_FIELDS_BYTES);
            (http, 0)
        });
        // Any handle may be a full set of headers, or a body's buffer.
        let handles = self.table.iter_mut().count();
        if handles > *charged {
            let more = handles - std::mem::replace(charged, handles);
            self.footprint.charge.add(more * 2 * MAX_FIELDS_BYTES);
        }
        WasiHttpCtxView { ctx, table: &mut self.table, hooks: &mut self.hooks }
    }
}

fn empty_table() -> ResourceTable {
    let mut table = ResourceTable::new();
    table.set_max_capacity(MAX_HANDLES);
    table
}

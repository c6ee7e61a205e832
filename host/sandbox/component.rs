//! A component, as one pipeline runs it.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::budget::{Budget, Outputs, Reservation, Waits};
use super::code::{Code, Entry, Refusal};
use super::library::Library;
use super::limiter::OVERHEAD_BYTES;
use super::schedule::Share;
use super::transcript::{LogLine, LogRate};
use super::{Compiler, GuestRuntime, Layout};
use crate::config::{Allow, Barred, GuestConfig, Key, Limits, Size};
use crate::model::{Blocker, BlockerKind, Fence, Http, IdBuilder, KeyValue, Requester};

/// How one pipeline runs its handler.
pub struct Settings {
    pub pipeline: Arc<str>,
    pub limits: Limits,
    pub concurrency: usize,
    /// The sum over the host's pipelines.
    pub host_concurrency: usize,
    pub host_pipelines: usize,
    pub reuse: bool,
    pub takes_batches: bool,
    /// For a call that someone is watching: its log is kept, and a backtrace has source lines.
    pub is_rehearsal: bool,
    pub config: GuestConfig,
    pub allow: Allow,
    /// Subjects that no grant reaches.
    pub reserved: Vec<String>,
    /// Those that no request reaches, beside them.
    pub barred: Vec<Barred>,
    /// Has taken in the namespace and the pipeline.
    pub ids: IdBuilder,
    pub order_key: Option<Key>,
    /// `None` for a pipeline without state.
    pub max_value: Option<Size>,
    pub has_timers: bool,
    pub largest_timer: Option<Size>,
}

/// What a handler reaches the world through, as far as `allow` lets it.
#[derive(Clone)]
pub struct Grants {
    pub kv: Arc<dyn KeyValue>,
    pub http: Arc<dyn Http>,
    pub requests: Arc<dyn Requester>,
    /// While it is closed, a request or a bucket write ends the call as a host fault.
    pub fence: Fence,
    /// Each sandbox needs its own.
    pub sql: Option<Arc<super::Transactions>>,
    /// A time at which the wall clock stands still.
    pub clock: Option<Timestamp>,
}

/// A compiled and linked component, ready to be called. The alignment keeps its reference count,
/// which every call changes, off the cache lines that calls read.
#[repr(align(128))]
pub struct Handler {
    /// The SHA-256 of the file, in hex.
    pub digest: String,
    pub settings: Settings,
    pub(super) code: Arc<Code>,
    pub(super) entry: Entry,
    pub(super) budget: Arc<Budget>,
    pub outputs: Arc<Outputs>,
    pub waits: Arc<Waits>,
    _reservation: Reservation,
    pub(super) share: Share,
    pub(super) log_rate: LogRate,
    /// Apart, so that a flood of the guest's own lines hides no denial.
    pub(super) denial_rate: LogRate,
    pub(super) kept_log: Mutex<Vec<LogLine>>,
    told_of_no_resets: Once,
}

#[derive(Debug, thiserror::Error)]
#[error("{} {problem}", path.display())]
pub struct LoadError {
    path: PathBuf,
    problem: String,
    pub help: &'static str,
}

fn library(settings: &Settings, guests: &GuestRuntime) -> Result<Arc<Library>, Refusal> {
    let layout = if settings.is_rehearsal { Layout::Detailed } else { Layout::for_this_process() };
    guests.library(layout, settings.host_concurrency)
}

impl Handler {
    pub async fn load(
        path: &Path,
        settings: Settings,
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, LoadError> {
        let fail = |(problem, help): Refusal| LoadError { path: path.to_owned(), problem, help };
        let code = library(&settings, guests).map_err(fail)?.load(path, compiler).await;
        Self::new(code.map_err(fail)?, settings, guests).map_err(fail)
    }

    /// `wasm` gives bytes that have this digest. It is not awaited if their code is in memory.
    pub async fn load_deployed(
        digest: &str,
        wasm: impl Future<Output = Result<Vec<u8>, Blocker>>,
        settings: Settings,
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, Blocker> {
        let fail = |(problem, help): Refusal| {
            BlockerKind::Handler.because(format!("version {digest:.12} {problem}; {help}"))
        };
        let library = library(&settings, guests).map_err(fail)?;
        let code = match library.find(digest) {
            Some(code) => code,
            None => library.add(&wasm.await?, digest.into(), compiler).await.map_err(fail)?,
        };
        Self::new(code, settings, guests).map_err(fail)
    }

    fn new(code: Arc<Code>, settings: Settings, guests: &GuestRuntime) -> Result<Self, Refusal> {
        let entry = code.entry(settings.takes_batches, settings.limits.memory)?;
        let limit = usize::try_from(settings.limits.memory.0).unwrap_or(usize::MAX);
        let (budget, call_bytes) = (&guests.budget, limit.saturating_add(OVERHEAD_BYTES));
        if limit > budget.for_calls() && !settings.is_rehearsal {
            tracing::warn!(
                pipeline = &*settings.pipeline,
                "limits.memory is more than the {} that this host has for calls, so a call that \
                 needs it all will block the pipeline; lower it, or give the host more memory",
                Size(budget.for_calls() as u64)
            );
        }
        let (log_rate, denial_rate, kept_log) = Default::default();
        let handler = Self {
            digest: code.digest.clone(),
            outputs: Outputs::new(budget, settings.host_pipelines),
            waits: Waits::new(settings.pipeline.clone()),
            _reservation: budget.reserve(call_bytes),
            settings,
            code,
            entry,
            budget: guests.budget.clone(),
            share: guests.share(),
            log_rate,
            denial_rate,
            kept_log,
            told_of_no_resets: Once::new(),
        };
        if let Err(obstacle) = &handler.code.reset {
            handler.tell_of_no_resets(obstacle);
        }
        Ok(handler)
    }

    pub(super) fn tell_of_no_resets(&self, why: impl Display) {
        if !self.settings.reuse && !self.settings.is_rehearsal {
            let pipeline = &*self.settings.pipeline;
            self.told_of_no_resets.call_once(|| {
                tracing::info!(
                    pipeline,
                    "each call needs a new instance of the handler, since {why}"
                );
            });
        }
    }

    /// What rehearsals have logged since this was last asked.
    pub fn take_log(&self) -> Vec<LogLine> {
        std::mem::take(&mut self.kept_log.lock())
    }
}

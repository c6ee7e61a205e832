//! Loads a component, and refuses one that could never run.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};
use wasmtime::component::{Component, ComponentExportIndex, HasSelf, InstancePre, Linker};
use wasmtime::{Engine, ResourcesRequired, Store};

use super::bindings::batch::BatchPluginPre;
use super::bindings::{Plugin, PluginPre};
use super::engine::{self, MAX_MEMORIES, MAX_TABLE_ELEMENTS, MAX_TABLES};
use super::instance::State;
use super::limiter::{Limiter, OverLimit};
use super::schedule::Share;
use super::thread_engine::{Taken, ThreadEngines};
use super::transcript::{LogLine, LogRate};
use super::{Compiler, GuestRuntime, Layout};
use crate::config::{Allow, GuestConfig, Limits, Size};
use crate::model::{Fence, Http, KeyValue};

const MAX_FILE_BYTES: u64 = 128 << 20;
const SINGLE: &str = "caddis:handler/handler@0.1.0";
const BATCH: &str = "caddis:handler/batch-handler@0.1.0";
const BUILD_HELP: &str = "build it with `cargo build --release --target wasm32-wasip2`";

/// How one pipeline runs its handler.
pub struct Settings {
    pub pipeline: Arc<str>,
    pub limits: Limits,
    pub concurrency: usize,
    pub reuse: bool,
    pub takes_batches: bool,
    /// For a call that someone is watching: its log is kept, and a backtrace has source lines.
    pub is_rehearsal: bool,
    pub config: GuestConfig,
    pub allow: Allow,
}

/// What a handler reaches the world through, as far as `allow` lets it.
#[derive(Clone)]
pub struct Grants {
    pub kv: Arc<dyn KeyValue>,
    pub http: Arc<dyn Http>,
    /// While it is closed, an HTTP request or a bucket write ends the call as a host fault.
    pub fence: Fence,
}

/// A compiled and linked component, ready to be called. The alignment keeps its reference count,
/// which every call changes, off the cache lines that calls read.
#[repr(align(128))]
pub struct Handler {
    /// The SHA-256 of the file, in hex.
    pub digest: String,
    pub settings: Settings,
    pub(super) linked: Linked,
    thread_engines: ThreadEngines,
    pub(super) share: Share,
    pub(super) log_rate: LogRate,
    /// Apart, so that a flood of the guest's own lines hides no denial.
    pub(super) denial_rate: LogRate,
    pub(super) kept_log: Mutex<Vec<LogLine>>,
}

pub(super) struct Linked {
    pub instance: InstancePre<State>,
    pub function: ComponentExportIndex,
    pub takes_batches: bool,
}

impl Linked {
    pub fn component(&self) -> &Component {
        self.instance.component()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{} {problem}", path.display())]
pub struct LoadError {
    path: PathBuf,
    problem: String,
    pub help: &'static str,
}

impl Handler {
    pub async fn load(
        path: &Path,
        settings: Settings,
        compiler: &Compiler,
        guests: &GuestRuntime,
    ) -> Result<Self, LoadError> {
        let fail = |problem: String, help| LoadError { path: path.to_owned(), problem, help };
        let wasm = read_component(path).await.map_err(|(problem, help)| fail(problem, help))?;
        let digest = hex::encode(Sha256::digest(&wasm));
        let compile = async |layout| {
            let artifact = compiler.artifact(&wasm, &digest, layout).await?;
            anyhow::Ok((deserialize(&layout.engine()?, &artifact)?, artifact))
        };
        let uncompiled = |error| fail(format!("cannot be compiled: {error:#}"), BUILD_HELP);

        let layout =
            if settings.is_rehearsal { Layout::Detailed } else { Layout::for_this_process() };
        let (mut component, artifact) = compile(layout).await.map_err(uncompiled)?;
        let export = choose_export(&component, settings.takes_batches)
            .map_err(|(problem, help)| fail(problem, help))?;
        let unfit = |error| {
            let help =
                "raise `limits.memory` if that is what it lacks, or make the component smaller";
            fail(format!("can never fit its limits: {error:#}"), help)
        };
        let needs = check_needs(&component, settings.limits.memory).map_err(unfit)?;
        if layout == Layout::Roomy {
            component =
                match engine::pooled(&needs, settings.concurrency as u32, settings.limits.memory) {
                    Ok(engine) => deserialize(&engine, &artifact).map_err(unfit)?,
                    Err(error) => {
                        tracing::warn!(
                            "no address space for a pool of instances, so calls are slower: {error}"
                        );
                        compile(Layout::Compact).await.map_err(uncompiled)?.0
                    }
                };
        }
        let linked = link(&component, export).map_err(|error| {
            let help = "a handler may import only caddis:handler 0.1 and WASI 0.2";
            fail(format!("does not match the handler interface: {error:#}"), help)
        })?;
        let share = guests.share(component.engine());
        let may_have_more = layout == Layout::Roomy && !settings.reuse && settings.concurrency > 1;
        let thread_engines =
            ThreadEngines::new(if may_have_more { guests.threads } else { 0 }, artifact.len());
        let (log_rate, denial_rate, kept_log) = Default::default();
        Ok(Self {
            digest,
            settings,
            linked,
            thread_engines,
            share,
            log_rate,
            denial_rate,
            kept_log,
        })
    }

    pub(super) fn take_thread_engine(&self) -> Option<Taken<'_>> {
        self.thread_engines.take(|| {
            let original = self.linked.component();
            let engine =
                engine::pooled(&original.resources_required()?, 1, self.settings.limits.memory)
                    .ok()?;
            let component = deserialize(&engine, &original.serialize().ok()?).ok()?;
            self.share.tick_for(&engine);
            link(&component, choose_export(&component, self.settings.takes_batches).ok()?).ok()
        })
    }

    /// What rehearsals have logged since this was last asked.
    pub fn take_log(&self) -> Vec<LogLine> {
        std::mem::take(&mut self.kept_log.lock())
    }
}

async fn read_component(path: &Path) -> Result<Vec<u8>, (String, &'static str)> {
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => (
            "does not exist".into(),
            "build the handler, or correct the path; one in the config is relative to that file",
        ),
        _ => (format!("cannot be read: {error}"), "name a .wasm file that this user may read"),
    };
    let metadata = tokio::fs::metadata(path).await.map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(("is not a file".into(), "name the .wasm file itself"));
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(("is larger than 128 MiB".into(), BUILD_HELP));
    }
    let wasm = tokio::fs::read(path).await.map_err(unreadable)?;
    match wasm.strip_prefix(b"\0asm") {
        Some([_, _, 1, 0, ..]) => Ok(wasm),
        Some([1, 0, 0, 0, ..]) => {
            Err(("is a core WebAssembly module, not a component".into(), BUILD_HELP))
        }
        _ => Err(("is not WebAssembly".into(), BUILD_HELP)),
    }
}

fn deserialize(engine: &Engine, artifact: &[u8]) -> anyhow::Result<Component> {
    // SAFETY: the bytes come from our own compiler child, or from a cache entry that only this user
    // could write and whose checksum matched.
    #[allow(unsafe_code)]
    Ok(unsafe { Component::deserialize(engine, artifact) }?)
}

/// A batch handler can also take one message at a time.
fn choose_export(
    component: &Component,
    takes_batches: bool,
) -> Result<&'static str, (String, &'static str)> {
    match [SINGLE, BATCH].map(|export| component.get_export_index(None, export).is_some()) {
        [true, _] if !takes_batches => Ok(SINGLE),
        [_, true] => Ok(BATCH),
        [true, false] => Err((
            "takes one message at a time".into(),
            "mark a function with #[caddis_sdk::batch_handler], or remove `batch`",
        )),
        [false, false] => {
            let shape = component.component_type();
            let exports: Vec<&str> =
                shape.exports(component.engine()).map(|(name, _)| name).take(5).collect();
            let exports = if exports.is_empty() { "nothing".into() } else { exports.join(", ") };
            let help = "mark a function with #[caddis_sdk::handler], or target the `plugin` world";
            Err((
                format!("is not a Caddis handler: it exports {exports} in place of {SINGLE}"),
                help,
            ))
        }
    }
}

fn check_needs(component: &Component, limit: Size) -> anyhow::Result<ResourcesRequired> {
    let needs = component.resources_required().context("it imports core modules")?;
    let (memories, tables) = (needs.num_memories, needs.num_tables);
    let memory = Size(needs.max_initial_memory_size.unwrap_or(0).saturating_mul(64 << 10));
    let elements = needs.max_initial_table_size.unwrap_or(0);
    ensure!(memory <= limit, "it starts with {memory} of memory, and limits.memory is {limit}");
    ensure!(memories <= MAX_MEMORIES, "it has {memories} memories, and may have {MAX_MEMORIES}");
    ensure!(tables <= MAX_TABLES, "it has {tables} tables, and may have {MAX_TABLES}");
    ensure!(
        elements <= MAX_TABLE_ELEMENTS as u64,
        "a table starts with {elements} elements, and may have {MAX_TABLE_ELEMENTS}"
    );
    try_instance(component, limit)?;
    Ok(needs)
}

/// Finds what only adds up over a whole instance. With no fuel, none of the guest's code runs.
fn try_instance(component: &Component, limit: Size) -> anyhow::Result<()> {
    let mut store = Store::new(component.engine(), Limiter::new(limit.0));
    store.limiter(|limiter| limiter);
    let mut linker = Linker::new(component.engine());
    match linker
        .define_unknown_imports_as_traps(component)
        .and_then(|()| linker.instantiate(&mut store, component))
    {
        Err(error)
            if error.is::<OverLimit>()
                || error.to_string().starts_with("resource limit exceeded") =>
        {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

/// All of WASI is linked, since language runtimes import what they never use. Calls are refused.
fn link(component: &Component, export: &str) -> wasmtime::Result<Linked> {
    let mut linker = Linker::new(component.engine());
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    super::wasi_http::add_to_linker(&mut linker)?;
    Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    component.initialize_copy_on_write_image()?;
    let instance = linker.instantiate_pre(component)?;
    let takes_batches = export == BATCH;
    // The generated bindings check the function's type.
    let name = if takes_batches {
        BatchPluginPre::new(instance.clone()).map(|_| "handle-batch")?
    } else {
        PluginPre::new(instance.clone()).map(|_| "handle")?
    };
    let interface = component.get_export_index(None, export);
    let Some(function) = component.get_export_index(interface.as_ref(), name) else {
        wasmtime::bail!("{export} has no function `{name}`");
    };
    Ok(Linked { instance, function, takes_batches })
}

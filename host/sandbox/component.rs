//! Loads a component, and refuses one that could never run.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use sha2::{Digest as _, Sha256};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Engine, ResourcesRequired};

use super::bindings::{Plugin, PluginPre};
use super::engine::{self, MOST_MEMORIES, MOST_TABLE_ELEMENTS, MOST_TABLES};
use super::instance::State;
use super::schedule::Share;
use super::transcript::LogRate;
use super::{Compiler, GuestRuntime, Layout};
use crate::config::{Allow, GuestConfig, Limits, Size};
use crate::model::{Http, KeyValue};

const MOST_FILE_BYTES: u64 = 128 << 20;
const EXPORT: &str = "caddis:handler/handler@0.1.0";
const BUILD_HELP: &str = "build it with `cargo build --release --target wasm32-wasip2`";

/// How one pipeline runs its handler.
pub struct Settings {
    pub pipeline: Arc<str>,
    pub limits: Limits,
    pub concurrency: usize,
    pub reuse: bool,
    pub config: GuestConfig,
    pub allow: Allow,
}

/// What a handler reaches the world through, as far as `allow` lets it.
#[derive(Clone)]
pub struct Grants {
    pub kv: Arc<dyn KeyValue>,
    pub http: Arc<dyn Http>,
}

/// A compiled and linked component, ready to be called.
pub struct Handler {
    /// The SHA-256 of the file, in hex.
    pub digest: String,
    pub settings: Settings,
    pub(super) linked: PluginPre<State>,
    pub(super) share: Share,
    pub(super) log_rate: LogRate,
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

        let layout = Layout::for_this_process();
        let (mut component, artifact) = compile(layout).await.map_err(uncompiled)?;
        check_export(&component).map_err(|error| {
            let help = "mark a function with #[caddis_sdk::handler], or target the `plugin` world";
            fail(format!("is not a Caddis handler: {error}"), help)
        })?;
        let unfit = |error| {
            let help =
                "raise `limits.memory` if that is what it lacks, or make the component smaller";
            fail(format!("can never fit its limits: {error:#}"), help)
        };
        let needs = check_needs(&component, settings.limits.memory).map_err(unfit)?;
        if layout == Layout::Roomy {
            let memory = usize::try_from(settings.limits.memory.0).unwrap_or(usize::MAX);
            component = match engine::pooled(&needs, settings.concurrency as u32, memory) {
                Ok(engine) => deserialize(&engine, &artifact).map_err(unfit)?,
                Err(error) => {
                    tracing::warn!(
                        "no address space for a pool of instances, so calls are slower: {error}"
                    );
                    compile(Layout::Compact).await.map_err(uncompiled)?.0
                }
            };
        }
        let linked = link(&component).map_err(|error| {
            let help = "a handler may import only caddis:handler 0.1 and WASI 0.2";
            fail(format!("does not match the `plugin` world: {error:#}"), help)
        })?;
        let share = guests.share(component.engine());
        Ok(Self { digest, settings, linked, share, log_rate: LogRate::default() })
    }
}

async fn read_component(path: &Path) -> Result<Vec<u8>, (String, &'static str)> {
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => (
            "does not exist".into(),
            "build the handler, or correct the path, which is relative to the config file",
        ),
        _ => (format!("cannot be read: {error}"), "name a .wasm file that this user may read"),
    };
    let metadata = tokio::fs::metadata(path).await.map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(("is not a file".into(), "name the .wasm file itself"));
    }
    if metadata.len() > MOST_FILE_BYTES {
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

fn check_export(component: &Component) -> anyhow::Result<()> {
    if component.get_export_index(None, EXPORT).is_some() {
        return Ok(());
    }
    let shape = component.component_type();
    let exports: Vec<&str> =
        shape.exports(component.engine()).map(|(name, _)| name).take(5).collect();
    let exports = if exports.is_empty() { "nothing".into() } else { exports.join(", ") };
    bail!("it exports {exports} in place of {EXPORT}")
}

fn check_needs(component: &Component, limit: Size) -> anyhow::Result<ResourcesRequired> {
    let needs = component.resources_required().context("it imports core modules")?;
    let (memories, tables) = (needs.num_memories, needs.num_tables);
    let memory = Size(needs.max_initial_memory_size.unwrap_or(0).saturating_mul(64 << 10));
    let elements = needs.max_initial_table_size.unwrap_or(0);
    ensure!(memory <= limit, "it starts with {memory} of memory, and limits.memory is {limit}");
    ensure!(memories <= MOST_MEMORIES, "it has {memories} memories, and may have {MOST_MEMORIES}");
    ensure!(tables <= MOST_TABLES, "it has {tables} tables, and may have {MOST_TABLES}");
    ensure!(
        elements <= MOST_TABLE_ELEMENTS as u64,
        "a table starts with {elements} elements, and may have {MOST_TABLE_ELEMENTS}"
    );
    Ok(needs)
}

/// All of WASI is linked, since language runtimes import what they never use. Calls are refused.
fn link(component: &Component) -> wasmtime::Result<PluginPre<State>> {
    let mut linker = Linker::new(component.engine());
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    component.initialize_copy_on_write_image()?;
    PluginPre::new(linker.instantiate_pre(component)?)
}

//! Compiles in a child process, because nothing else bounds the compiler's time and memory.

mod cache;
mod child;
mod sections;
mod split;

use std::hash::{Hash, Hasher as _};
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, bail};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt as _;
use tokio::process::Command;
use tokio::sync::Mutex;
use wasmtime::Engine;

pub use child::{CompileJob, compile_from_stdin};

use super::Layout;
use super::reset::{self, Obstacle};
use crate::model::text;
use cache::Cache;

/// The hidden subcommand that calls [`compile_from_stdin`].
pub const COMPILE_COMMAND: &str = "compile-handler";

/// Changes with [`Artifact`] and with what `split` makes, so that older entries of the cache are not used.
const VERSION: u32 = 1;
const SMALL_BYTES: usize = 4 << 20;

/// Native code, as the child gave it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Artifact {
    component: Bytes,
    /// Those that were taken out of the component, which imports them.
    modules: Vec<Bytes>,
    /// Only with `modules`.
    pub resources: Option<Resources>,
    /// Zero if its instances can be reset.
    obstacle: u8,
}

/// The memories and tables of an instance, and what the largest of each starts with.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Resources {
    pub memories: u32,
    pub most_pages: u64,
    pub tables: u32,
    pub most_elements: u64,
}

impl Artifact {
    pub fn component(&self) -> &[u8] {
        &self.component
    }

    /// Each with the name of its import.
    pub fn modules(&self) -> impl Iterator<Item = (String, &[u8])> {
        self.modules.iter().enumerate().map(|(number, code)| (module_import(number), &code[..]))
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let byte = self.obstacle;
        (byte != 0).then(|| Obstacle::from_repr(byte).unwrap_or(Obstacle::Unusual))
    }
}

fn module_import(number: usize) -> String {
    format!("{}module{number}", reset::PREFIX)
}

/// `how` is whatever else decides the code.
fn cache_key(digest: &str, engine: &Engine, how: impl Hash) -> String {
    let mut settings = std::hash::DefaultHasher::new();
    (VERSION, reset::VERSION, engine.precompile_compatibility_hash(), how).hash(&mut settings);
    format!("{digest}-{:016x}", settings.finish())
}

pub struct Compiler {
    program: PathBuf,
    cache: Option<Cache>,
    time_limit: Duration,
    is_for_edits: bool,
    /// One child at a time: each uses every core, and the next may find its result in the cache.
    /// Small components have a turn of their own, so that no interpreter holds them up.
    turns: [Mutex<()>; 2],
}

impl Compiler {
    /// `program` is the `caddis` binary.
    pub fn new(program: PathBuf) -> Self {
        Self {
            program,
            cache: None,
            time_limit: Duration::from_secs(120),
            is_for_edits: false,
            turns: Default::default(),
        }
    }

    pub fn with_cache(self, folder: PathBuf) -> io::Result<Self> {
        Ok(Self { cache: Some(Cache::open(folder)?), ..self })
    }

    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// For `caddis dev`, where the wait for a new version matters more than its speed.
    pub fn for_edits(self) -> Self {
        Self { is_for_edits: true, ..self }
    }

    /// Native code for the component whose SHA-256 is `digest`.
    pub(super) async fn artifact(
        &self,
        wasm: &[u8],
        digest: &str,
        layout: Layout,
    ) -> anyhow::Result<Artifact> {
        let is_large = wasm.len() > SMALL_BYTES;
        // Calls between modules that were compiled apart are a little slower, so `run` has none.
        let may_split = is_large && (self.is_for_edits || layout == Layout::Detailed);
        let cache = self.cache.as_ref();
        let interpreters = cache.filter(|_| may_split).map(|cache| cache.folder.clone());
        let job = CompileJob { layout, interpreters, hurry: self.is_for_edits };
        let key = cache_key(digest, &layout.engine()?, (may_split, job.hurry));

        let _turn = self.turns[usize::from(is_large)].lock().await;
        if let Some(artifact) = cache.and_then(|cache| cache.read(&key)) {
            return Ok(postcard::from_bytes(&artifact)?);
        }
        tracing::info!("compiling handler {}", &digest[..12]);
        let Ok(artifact) = tokio::time::timeout(self.time_limit, self.run_child(wasm, job)).await
        else {
            bail!("compiling took more than {}", text::duration(self.time_limit));
        };
        let artifact = artifact?;
        if let Some(Err(error)) = cache.map(|cache| cache.write(&key, &artifact)) {
            tracing::warn!(
                "cannot cache the compiled handler, so the next start compiles it again: {error}"
            );
        }
        Ok(postcard::from_bytes(&artifact)?)
    }

    async fn run_child(&self, wasm: &[u8], job: CompileJob) -> anyhow::Result<Vec<u8>> {
        let mut child = Command::new(&self.program)
            .args([COMPILE_COMMAND, job.layout.as_ref()])
            .args(job.interpreters.iter().flat_map(|folder| ["--interpreters".as_ref(), &**folder]))
            .args(job.hurry.then_some("--hurry"))
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start the compiler")?;
        if let Some(mut stdin) = child.stdin.take() {
            // A child that died early says why in its exit status.
            stdin.write_all(wasm).await.ok();
        }
        let output = child.wait_with_output().await?;
        let said = text::clip(String::from_utf8_lossy(&output.stderr).trim(), 1_000);
        match output.status.code() {
            Some(0) => Ok(output.stdout),
            Some(_) => bail!("{}", said.trim_start_matches("error: ")),
            None => {
                bail!("the compiler, which may use 4 GiB, was stopped ({}) {said}", output.status)
            }
        }
    }
}

//! Compiles in a child process, because nothing else bounds the compiler's time and memory.

use std::hash::{Hash as _, Hasher as _};
use std::io::{self, Read as _, Write as _};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt as _;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::Layout;
use super::cache::Cache;
use super::reset::{self, Obstacle};
use crate::model::text;

/// The hidden subcommand that calls [`compile_from_stdin`].
pub const COMPILE_COMMAND: &str = "compile-handler";

const MAX_MEMORY_BYTES: u64 = 4 << 30;
const SMALL_BYTES: usize = 4 << 20;

/// Native code, and then one byte: zero if its instances can be reset, or else the obstacle.
pub(super) struct Artifact(Vec<u8>);

impl Artifact {
    pub fn native_code(&self) -> &[u8] {
        self.0.split_last().map_or(&[], |(_, code)| code)
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let byte = self.0.last().copied().unwrap_or(u8::MAX);
        (byte != 0).then(|| Obstacle::from_repr(byte).unwrap_or(Obstacle::Unusual))
    }
}

pub struct Compiler {
    program: PathBuf,
    cache: Option<Cache>,
    time_limit: Duration,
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
            turns: Default::default(),
        }
    }

    pub fn with_cache(self, folder: PathBuf) -> io::Result<Self> {
        Ok(Self { cache: Some(Cache::open(folder)?), ..self })
    }

    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Native code for the component whose SHA-256 is `digest`.
    pub(super) async fn artifact(
        &self,
        wasm: &[u8],
        digest: &str,
        layout: Layout,
    ) -> anyhow::Result<Artifact> {
        let mut settings = std::hash::DefaultHasher::new();
        (reset::VERSION, layout.engine()?.precompile_compatibility_hash()).hash(&mut settings);
        let key = format!("{digest}-{:016x}", settings.finish());

        let _turn = self.turns[usize::from(wasm.len() > SMALL_BYTES)].lock().await;
        if let Some(artifact) = self.cache.as_ref().and_then(|cache| cache.read(&key)) {
            return Ok(Artifact(artifact));
        }
        tracing::info!("compiling handler {}", &digest[..12]);
        let Ok(artifact) =
            tokio::time::timeout(self.time_limit, self.run_child(wasm, layout)).await
        else {
            bail!("compiling took more than {}", text::duration(self.time_limit));
        };
        let artifact = artifact?;
        if let Some(Err(error)) = self.cache.as_ref().map(|cache| cache.write(&key, &artifact)) {
            tracing::warn!(
                "cannot cache the compiled handler, so the next start compiles it again: {error}"
            );
        }
        Ok(Artifact(artifact))
    }

    async fn run_child(&self, wasm: &[u8], layout: Layout) -> anyhow::Result<Vec<u8>> {
        let mut child = Command::new(&self.program)
            .args([COMPILE_COMMAND, layout.as_ref()])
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

/// The child's side: a component on standard input, an [`Artifact`] on standard output.
pub fn compile_from_stdin(layout: Layout) -> anyhow::Result<()> {
    let lower = |resource, most: u64| {
        let most = Some(getrlimit(resource).current.map_or(most, |current| current.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most })
    };
    lower(Resource::Core, 0)?;
    // Ends the child even if its parent was killed before it could.
    lower(Resource::Cpu, 1_200)?;
    // macOS refuses a limit below the address space that every process there starts with.
    if cfg!(target_os = "linux") {
        lower(Resource::Data, MAX_MEMORY_BYTES)?;
    }
    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    let engine = layout.engine()?;
    let compile = |wasm: Vec<u8>| engine.precompile_component(&wasm).map_err(|_| Obstacle::Unusual);
    // An error is the file's own only if the file itself has it.
    let (mut artifact, obstacle) = match reset::instrument(&wasm).and_then(compile) {
        Ok(code) => (code, 0),
        Err(obstacle) => (engine.precompile_component(&wasm)?, obstacle as u8),
    };
    artifact.push(obstacle);
    io::stdout().write_all(&artifact)?;
    Ok(io::stdout().flush()?)
}

//! The child process: a component on standard input, an [`Artifact`] on standard output.

use std::io::{self, Read as _, Write as _};
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sha2::{Digest as _, Sha256};
use wasmtime::Engine;

use super::cache::Cache;
use super::sections::Sections;
use super::split::{INTERPRETER_BYTES, Split, split};
use super::{Artifact, cache_key};
use crate::sandbox::Layout;
use crate::sandbox::reset::{self, Obstacle};

const MAX_MEMORY_BYTES: u64 = 4 << 30;

#[derive(clap::Args)]
pub struct CompileJob {
    pub(super) layout: Layout,
    /// The cache in which an interpreter's code is kept apart from its handler
    #[arg(long)]
    pub(super) interpreters: Option<PathBuf>,
    /// Compile Go in less time, to slower code
    #[arg(long)]
    pub(super) hurry: bool,
}

pub fn compile_from_stdin(job: CompileJob) -> anyhow::Result<()> {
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
    io::stdout().write_all(&postcard::to_allocvec(&job.compile(&wasm)?)?)?;
    Ok(io::stdout().flush()?)
}

impl CompileJob {
    fn compile(self, wasm: &[u8]) -> anyhow::Result<Artifact> {
        let modules = Sections::of(wasm).and_then(|it| it.modules()).unwrap_or_default();
        // An edit moves the addresses in most of Go's functions, so none of its code can be kept.
        let is_go = modules.iter().any(|module| module.has_custom("go:buildid"));
        let has_interpreter =
            !is_go && modules.iter().any(|module| module.code_bytes() >= INTERPRETER_BYTES);
        let engine = match self.hurry && is_go {
            true => self.layout.hurried_engine()?,
            false => self.layout.engine()?,
        };
        let whole = |wasm: &[u8]| {
            let component = engine.precompile_component(wasm)?.into();
            anyhow::Ok(Artifact { component, ..Default::default() })
        };
        let cache = self.interpreters.filter(|_| has_interpreter);
        let compile = |wasm: Vec<u8>| {
            let apart = cache.map(|folder| in_parts(&wasm, &engine, &Cache::open(folder)?));
            apart.and_then(Result::ok).or_else(|| whole(&wasm).ok()).ok_or(Obstacle::Unusual)
        };
        // An error is the file's own only if the file itself has it.
        reset::instrument(wasm)
            .and_then(compile)
            .or_else(|obstacle| Ok(Artifact { obstacle: obstacle as u8, ..whole(wasm)? }))
    }
}

fn in_parts(wasm: &[u8], engine: &Engine, cache: &Cache) -> anyhow::Result<Artifact> {
    let Split { component, modules, resources } = split(wasm)?;
    let component = engine.precompile_component(&component)?.into();
    let compile = |module: &Vec<u8>| {
        let key = cache_key(&hex::encode(Sha256::digest(module)), engine, "module");
        if let Some(code) = cache.read(&key) {
            return Ok(code.into());
        }
        let code = engine.precompile_module(module)?;
        // The parent warns of a cache that cannot be written.
        cache.write(&key, &code).ok();
        anyhow::Ok(code.into())
    };
    let modules = modules.iter().map(compile).collect::<Result<_, _>>()?;
    Ok(Artifact { component, modules, resources: Some(resources), obstacle: 0 })
}

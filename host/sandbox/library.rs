//! An engine, and the code that is loaded in it. Pipelines with the same file share its code.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sha2::{Digest as _, Sha256};
use tokio::sync::Mutex;
use wasmtime::Engine;
use wasmtime::component::{HasSelf, Linker};

use super::bindings::Plugin;
use super::budget::{Budget, MAX_SLOTS_OF_ONE};
use super::code::{BUILD_HELP, Code, Refusal};
use super::state::State;
use super::{Compiler, Layout, engine};

const MAX_FILE_BYTES: u64 = 128 << 20;
/// A file that is younger could change again within the same tick of its clock.
const SETTLED: Duration = Duration::from_secs(2);

pub struct Library {
    wanted: Layout,
    layout: Layout,
    /// How many calls its pool has room for.
    calls: usize,
    linker: Linker<State>,
    loaded: parking_lot::Mutex<HashMap<Key, Weak<Code>>>,
    /// Files are loaded in turn, so that one which many pipelines name is read once.
    reading: Mutex<()>,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Digest(String),
    /// Spares reading one large file for each of many pipelines.
    File {
        identity: [u64; 3],
        changed: [i64; 2],
    },
}

impl Library {
    pub fn new(wanted: Layout, calls: usize, budget: &Budget) -> wasmtime::Result<Self> {
        // The budget keeps calls within a pool of its own size, however many there are.
        let slots = (calls.max(1) * MAX_SLOTS_OF_ONE).min(budget.slots);
        let pool =
            (wanted == Layout::Roomy).then(|| engine::pooled(slots as u32, budget.for_the_pool()));
        let (layout, engine, calls) = match pool {
            Some(Ok(engine)) if slots < budget.slots => (wanted, engine, calls),
            Some(Ok(engine)) => (wanted, engine, usize::MAX),
            Some(Err(error)) => {
                tracing::warn!(
                    "no address space for a pool of instances, so calls are slower: {error}"
                );
                (Layout::Compact, Layout::Compact.engine()?, usize::MAX)
            }
            None => (wanted, wanted.engine()?, usize::MAX),
        };
        // All of WASI is linked, since language runtimes import what they never use. Calls are refused.
        let mut linker = Linker::new(&engine);
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        super::wasi_http::add_to_linker(&mut linker)?;
        super::reset::link_hash_seed(&mut linker)?;
        Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        Ok(Self {
            wanted,
            layout,
            calls,
            linker,
            loaded: Default::default(),
            reading: Mutex::default(),
        })
    }

    pub fn engine(&self) -> &Engine {
        self.linker.engine()
    }

    pub fn serves(&self, wanted: Layout, calls: usize) -> bool {
        self.wanted == wanted && self.calls >= calls
    }

    pub async fn load(&self, path: &Path, compiler: &Compiler) -> Result<Arc<Code>, Refusal> {
        let _turn = self.reading.lock().await;
        let file = settled(&inspect(path).await?);
        if let Some(code) = file.as_ref().and_then(|file| self.loaded.lock().get(file)?.upgrade()) {
            return Ok(code);
        }
        let wasm = tokio::fs::read(path).await.map_err(unreadable)?;
        let digest = hex::encode(Sha256::digest(&wasm));
        let code = match self.find(&digest) {
            Some(code) => code,
            None => self.add(&wasm, digest, compiler).await?,
        };
        self.loaded.lock().extend(file.map(|file| (file, Arc::downgrade(&code))));
        Ok(code)
    }

    pub fn find(&self, digest: &str) -> Option<Arc<Code>> {
        self.loaded.lock().get(&Key::Digest(digest.into()))?.upgrade()
    }

    /// `digest` is the SHA-256 of `wasm`.
    pub async fn add(
        &self,
        wasm: &[u8],
        digest: String,
        compiler: &Compiler,
    ) -> Result<Arc<Code>, Refusal> {
        check_header(wasm)?;
        let code = Arc::new(Code::new(wasm, digest, compiler, self.layout, &self.linker).await?);
        let mut loaded = self.loaded.lock();
        loaded.retain(|_, code| code.strong_count() > 0);
        // Another pipeline may have been given the same component meanwhile.
        let first = loaded.entry(Key::Digest(code.digest.clone())).or_insert(Arc::downgrade(&code));
        Ok(first.upgrade().unwrap_or(code))
    }
}

fn settled(file: &Metadata) -> Option<Key> {
    let changed = [file.ctime(), file.ctime_nsec()];
    let age = jiff::Timestamp::now().as_second() - file.ctime();
    (age > SETTLED.as_secs() as i64)
        .then(|| Key::File { identity: [file.dev(), file.ino(), file.len()], changed })
}

fn unreadable(error: io::Error) -> Refusal {
    match error.kind() {
        io::ErrorKind::NotFound => (
            "does not exist".into(),
            "build the handler, or correct the path; one in the config is relative to that file",
        ),
        _ => (format!("cannot be read: {error}"), "name a .wasm file that this user may read"),
    }
}

async fn inspect(path: &Path) -> Result<Metadata, Refusal> {
    let metadata = tokio::fs::metadata(path).await.map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(("is not a file".into(), "name the .wasm file itself"));
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(("is larger than 128 MiB".into(), BUILD_HELP));
    }
    Ok(metadata)
}

/// Refuses what is no component, or is cut short, without compiling it.
pub fn check_whole(wasm: &[u8]) -> Result<(), Refusal> {
    check_header(wasm)?;
    wasmparser::Parser::new(0).parse_all(wasm).try_for_each(|part| part.map(drop)).map_err(
        |error| (format!("is cut short or damaged: {error}"), "copy it again, or build it again"),
    )
}

fn check_header(wasm: &[u8]) -> Result<(), Refusal> {
    match wasm.strip_prefix(b"\0asm") {
        Some([_, _, 1, 0, ..]) => Ok(()),
        Some([1, 0, 0, 0, ..]) => {
            Err(("is a core WebAssembly module, not a component".into(), BUILD_HELP))
        }
        _ => Err(("is not WebAssembly".into(), BUILD_HELP)),
    }
}

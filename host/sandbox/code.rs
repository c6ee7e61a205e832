//! A compiled and linked component. One that could never run is refused.

use anyhow::{Context as _, ensure};
use wasmtime::Store;
use wasmtime::component::{Component, ComponentExportIndex, InstancePre, Linker};

use super::bindings::PluginPre;
use super::bindings::batch::BatchPluginPre;
use super::compile::Resources;
use super::engine::{MAX_MEMORIES, MAX_TABLE_ELEMENTS, MAX_TABLES, TABLES_IN_SLOT};
use super::limiter::{Limiter, OverLimit};
use super::reset::{Exports, Obstacle};
use super::state::State;
use super::{Compiler, Layout, raw};
use crate::config::Size;

// wasmtime matches names by semantic version, so these also find the exports of 0.1.0.
const SINGLE: &str = "caddis:handler/handler@0.1.1";
const BATCH: &str = "caddis:handler/batch-handler@0.1.1";
pub const BUILD_HELP: &str = "build it with `cargo build --release --target wasm32-wasip2`";

/// What is wrong with a file, and how to fix it.
pub type Refusal = (String, &'static str);

pub struct Code {
    /// The SHA-256 of the file, in hex.
    pub digest: String,
    pub instance: InstancePre<State>,
    pub reset: Result<Exports, Obstacle>,
    pub needs: Needs,
}

/// What an instance starts with.
pub struct Needs {
    memories: u32,
    memory: Size,
    /// Of the pool's.
    pub slots: usize,
}

/// The function that a pipeline calls.
pub struct Entry {
    pub function: ComponentExportIndex,
    pub takes_batches: bool,
}

impl Code {
    pub async fn new(
        wasm: &[u8],
        digest: String,
        compiler: &Compiler,
        layout: Layout,
        linker: &Linker<State>,
    ) -> Result<Self, Refusal> {
        // The pool would refuse a component that is too large in words of its own.
        let compile = async {
            let artifact = compiler.artifact(wasm, &digest, layout).await?;
            let mut trial_linker = Linker::new(&layout.engine()?);
            anyhow::Ok((raw::deserialize(&mut trial_linker, &artifact)?, trial_linker, artifact))
        };
        let (trial, trial_linker, artifact) = compile
            .await
            .map_err(|error| (format!("cannot be compiled: {error:#}"), BUILD_HELP))?;
        choose_export(&trial, false)?;
        let needs = check_needs(trial, trial_linker, artifact.resources).await.map_err(unfit)?;
        let mut linker = linker.clone();
        let component = raw::deserialize(&mut linker, &artifact).map_err(unfit)?;
        let instance = component.initialize_copy_on_write_image();
        let instance =
            instance.and_then(|()| linker.instantiate_pre(&component)).map_err(mismatch)?;
        let reset = match artifact.obstacle() {
            Some(obstacle) => Err(obstacle),
            None => Exports::of(&component, needs.memories as usize).ok_or(Obstacle::Unusual),
        };
        Ok(Self { digest, instance, reset, needs })
    }

    pub fn entry(&self, takes_batches: bool, limit: Size) -> Result<Entry, Refusal> {
        let (component, memory) = (self.instance.component(), self.needs.memory);
        let export = choose_export(component, takes_batches)?;
        if memory > limit {
            return Err(unfit(format!(
                "it starts with {memory} of memory, and limits.memory is {limit}"
            )));
        }
        let takes_batches = export == BATCH;
        // The generated bindings check the function's type.
        let name = match takes_batches {
            true => BatchPluginPre::new(self.instance.clone()).map(|_| "handle-batch"),
            false => PluginPre::new(self.instance.clone()).map(|_| "handle"),
        };
        let (name, interface) = (name.map_err(mismatch)?, component.get_export_index(None, export));
        let function = component.get_export_index(interface.as_ref(), name);
        let function =
            function.ok_or_else(|| mismatch(format!("{export} has no function `{name}`")))?;
        Ok(Entry { function, takes_batches })
    }
}

fn unfit(error: impl std::fmt::Display) -> Refusal {
    let help = "raise `limits.memory` if it needs more memory, or make the component smaller";
    (format!("can never fit its limits: {error:#}"), help)
}

fn mismatch(error: impl std::fmt::Display) -> Refusal {
    let help = "a handler may import only caddis:handler 0.1 and WASI 0.2";
    (format!("does not match the handler interface: {error:#}"), help)
}

/// A batch handler can also take one message at a time.
fn choose_export(component: &Component, takes_batches: bool) -> Result<&'static str, Refusal> {
    match [SINGLE, BATCH].map(|export| component.get_export_index(None, export).is_some()) {
        [true, _] if !takes_batches => Ok(SINGLE),
        [_, true] => Ok(BATCH),
        [true, false] => Err((
            "takes one message at a time".into(),
            "mark a function with #[caddis_sdk::batch_handler], or remove `batch`",
        )),
        [false, false] => {
            let shape = component.component_type();
            let exports: Vec<&str> = shape
                .exports(component.engine())
                .map(|(name, _)| name)
                .filter(|name| !name.starts_with(super::reset::PREFIX))
                .take(5)
                .collect();
            let exports = if exports.is_empty() { "nothing".into() } else { exports.join(", ") };
            let help = "mark a function with #[caddis_sdk::handler], or target the `plugin` world";
            Err((
                format!("is not a Caddis handler: it exports {exports} in place of {SINGLE}"),
                help,
            ))
        }
    }
}

async fn check_needs(
    component: Component,
    linker: Linker<Limiter>,
    counted: Option<Resources>,
) -> anyhow::Result<Needs> {
    let required = component.resources_required().map(|it| Resources {
        memories: it.num_memories,
        most_pages: it.max_initial_memory_size.unwrap_or(0),
        tables: it.num_tables,
        most_elements: it.max_initial_table_size.unwrap_or(0),
    });
    let Resources { memories, most_pages, tables, most_elements: elements } =
        required.or(counted).context("it imports core modules")?;
    let largest = most_pages.saturating_mul(64 << 10);
    ensure!(
        memories <= MAX_MEMORIES,
        "it has {memories} memories, and the limit is {MAX_MEMORIES}"
    );
    ensure!(tables <= MAX_TABLES, "it has {tables} tables, and the limit is {MAX_TABLES}");
    ensure!(
        elements <= MAX_TABLE_ELEMENTS as u64,
        "a table starts with {elements} elements, and the limit is {MAX_TABLE_ELEMENTS}"
    );
    let slots = memories.max(tables.div_ceil(TABLES_IN_SLOT)).max(1) as usize;
    Ok(Needs {
        memories,
        memory: Size(largest.max(try_instance(&component, linker).await?)),
        slots,
    })
}

/// Finds what only adds up over a whole instance. With no fuel, none of the guest's code runs.
async fn try_instance(component: &Component, mut linker: Linker<Limiter>) -> anyhow::Result<u64> {
    let mut store = Store::new(component.engine(), Limiter::new(u64::MAX, None));
    store.limiter_async(|limiter| limiter);
    let made = async {
        linker.define_unknown_imports_as_traps(component)?;
        linker.instantiate_async(&mut store, component).await
    };
    match made.await {
        Err(error)
            if error.is::<OverLimit>()
                || error.to_string().starts_with("resource limit exceeded") =>
        {
            Err(error.into())
        }
        _ => Ok(store.data().used as u64),
    }
}

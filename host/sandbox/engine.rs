//! Engine settings.

use rustix::process::{Resource, getrlimit};
use wasmtime::{Config, Enabled, Engine, OptLevel, PoolingAllocationConfig, WasmBacktraceDetails};

pub const MAX_MEMORIES: u32 = 4;
pub const MAX_TABLES: u32 = 8;
/// One of them is the module that resets the others.
pub const MAX_CORE_INSTANCES: u32 = 65;
pub const MAX_TABLE_ELEMENTS: usize = 100_000;
/// A slot of the pool has one memory, one stack and this many tables.
pub const TABLES_IN_SLOT: u32 = 3;
const MAX_METADATA_BYTES: usize = 10 << 20;

/// How linear memories sit in the address space. It changes the compiled code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Layout {
    /// 4 GiB of address space for each memory, which spares the bounds checks.
    Roomy,
    /// Little more than each memory uses.
    Compact,
    /// Compact, and with the debug information that gives a backtrace its source lines.
    Detailed,
}

impl Layout {
    pub fn for_this_process() -> Self {
        match getrlimit(Resource::As).current {
            None => Self::Roomy,
            Some(_) => Self::Compact,
        }
    }

    fn config(self) -> Config {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .epoch_interruption(true)
            .concurrency_support(false)
            .wasm_memory64(false)
            .wasm_backtrace_max_frames(std::num::NonZero::new(40))
            // Python and JavaScript snapshots are large and sparse; copying them would be slow.
            .memory_guaranteed_dense_image_size(64 << 20);
        config.wasm_backtrace_details(match self {
            Self::Detailed => WasmBacktraceDetails::Enable,
            _ => WasmBacktraceDetails::Disable,
        });
        if self != Self::Roomy {
            config
                .memory_reservation(0)
                .memory_reservation_for_growth(8 << 20)
                .memory_guard_size(64 << 10);
        }
        config
    }

    /// An engine that allocates each instance when it is made.
    pub fn engine(self) -> wasmtime::Result<Engine> {
        Engine::new(&self.config())
    }

    /// One that compiles in three quarters of the time. Its code is slower, and loads in the others.
    /// The single-pass register allocator would be quicker still, but its code needs ten times the stack.
    pub(super) fn hurried_engine(self) -> wasmtime::Result<Engine> {
        Engine::new(self.config().cranelift_opt_level(OptLevel::None))
    }
}

/// An engine with a pool of `slots`, which keeps at most about `resident` bytes of dropped instances.
pub fn pooled(slots: u32, resident: usize) -> wasmtime::Result<Engine> {
    let each = resident / slots as usize;
    let whole_pages = |bytes: usize| bytes - bytes % rustix::param::page_size();
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(slots)
        .total_stacks(slots)
        .total_core_instances(slots * MAX_CORE_INSTANCES)
        .total_memories(slots)
        .total_tables(slots * TABLES_IN_SLOT)
        .max_core_instances_per_component(MAX_CORE_INSTANCES)
        .max_memories_per_module(MAX_MEMORIES)
        .max_tables_per_module(MAX_TABLES)
        .max_component_instance_size(MAX_METADATA_BYTES)
        .max_core_instance_size(MAX_METADATA_BYTES)
        .table_elements(MAX_TABLE_ELEMENTS)
        // Clearing only the pages that a call touched is far cheaper than faulting them in again.
        .linear_memory_keep_resident(whole_pages(each / 2).min(2 << 20))
        .table_keep_resident(whole_pages(each / 16).min(64 << 10))
        .async_stack_keep_resident(whole_pages(each / 8).min(32 << 10))
        .pagemap_scan(Enabled::Auto);
    // A stack that is not zeroed keeps every page that was ever used.
    let keeps_stacks = each >= 4 << 20;
    Engine::new(Layout::Roomy.config().async_stack_zeroing(!keeps_stacks).allocation_strategy(pool))
}

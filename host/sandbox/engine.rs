//! Engine settings. Each pipeline has an engine of its own, with a pool that no other can empty.

use rustix::process::{Resource, getrlimit};
use wasmtime::{
    Config, Enabled, Engine, PoolingAllocationConfig, ResourcesRequired, WasmBacktraceDetails,
};

use crate::config::Size;

pub const MAX_MEMORIES: u32 = 4;
pub const MAX_TABLES: u32 = 8;
pub const MAX_CORE_INSTANCES: u32 = 64;
pub const MAX_TABLE_ELEMENTS: usize = 100_000;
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
}

/// An engine with room for exactly `slots` instances of one component.
pub fn pooled(needs: &ResourcesRequired, slots: u32, memory: Size) -> wasmtime::Result<Engine> {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(slots)
        .total_stacks(slots)
        .total_core_instances(slots * MAX_CORE_INSTANCES)
        .total_memories(slots * needs.num_memories.max(1))
        .total_tables(slots * needs.num_tables.max(1))
        .max_core_instances_per_component(MAX_CORE_INSTANCES)
        .max_memories_per_module(needs.num_memories.max(1))
        .max_tables_per_module(needs.num_tables.max(1))
        .max_component_instance_size(MAX_METADATA_BYTES)
        .max_core_instance_size(MAX_METADATA_BYTES)
        .table_elements(MAX_TABLE_ELEMENTS)
        .max_memory_size(usize::try_from(memory.0).unwrap_or(usize::MAX))
        // Resetting only the pages that a call touched is far cheaper than faulting them in again.
        .linear_memory_keep_resident(2 << 20)
        .table_keep_resident(64 << 10)
        .pagemap_scan(Enabled::Auto);
    Engine::new(Layout::Roomy.config().allocation_strategy(pool))
}

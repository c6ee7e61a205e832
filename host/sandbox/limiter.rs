//! One memory limit over all of an instance's memories and tables.

use wasmtime::ResourceLimiter;

use super::engine::{MAX_CORE_INSTANCES, MAX_MEMORIES, MAX_TABLE_ELEMENTS, MAX_TABLES};
use crate::model::HostFault;

/// Traps at the growth itself, so that the backtrace shows who asked.
#[derive(Debug, thiserror::Error)]
pub enum OverLimit {
    #[error("it asked for {0} bytes in all")]
    Memory(usize),
    #[error("it grew a table to {0} elements, and may have {MAX_TABLE_ELEMENTS}")]
    Table(usize),
}

pub struct Limiter {
    limit: usize,
    /// Never refunded: wasmtime reports failures for growths that it did not announce.
    pub used: usize,
    /// The guest was told "no" by a maximum that it declared itself.
    pub was_refused: bool,
    is_growth_approved: bool,
}

impl Limiter {
    pub fn new(limit: u64) -> Self {
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        Self { limit, used: 0, was_refused: false, is_growth_approved: false }
    }

    fn charge(&mut self, bytes: usize, is_over_maximum: bool) -> wasmtime::Result<bool> {
        let total = self.used.saturating_add(bytes);
        if total > self.limit {
            return Err(OverLimit::Memory(total).into());
        }
        self.was_refused |= is_over_maximum;
        self.is_growth_approved = !is_over_maximum;
        if self.is_growth_approved {
            self.used = total;
        }
        Ok(self.is_growth_approved)
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.charge(desired.saturating_sub(current), maximum.is_some_and(|most| desired > most))
    }

    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> wasmtime::Result<()> {
        // Only the system refusing an approved growth is the host's fault.
        let is_system =
            error.root_cause().is::<rustix::io::Errno>() || error.is::<std::io::Error>();
        if self.is_growth_approved && is_system {
            return Err(
                HostFault(format!("the host cannot give a handler its memory: {error:#}")).into()
            );
        }
        self.was_refused = true;
        Ok(())
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        if desired > MAX_TABLE_ELEMENTS {
            return Err(OverLimit::Table(desired).into());
        }
        let bytes = desired.saturating_sub(current) * size_of::<usize>();
        self.charge(bytes, maximum.is_some_and(|most| desired > most))
    }

    fn table_grow_failed(&mut self, _: wasmtime::Error) -> wasmtime::Result<()> {
        self.was_refused = true;
        Ok(())
    }

    fn instances(&self) -> usize {
        MAX_CORE_INSTANCES as usize
    }

    fn tables(&self) -> usize {
        MAX_TABLES as usize
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES as usize
    }
}

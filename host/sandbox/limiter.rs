//! One memory limit over all of an instance's memories and tables, and what they cost the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use wasmtime::ResourceLimiterAsync;

use super::budget::{Charge, Need};
use super::calls::Calls;
use super::engine::{MAX_CORE_INSTANCES, MAX_MEMORIES, MAX_TABLE_ELEMENTS, MAX_TABLES};
use crate::model::HostFault;

/// An instance's stack, its metadata and the copies that reset it, at their largest.
pub const OVERHEAD_BYTES: usize = 6 << 20;
/// This much of the memory that an instance starts with is charged only as it is written, since
/// until then instances share it. One time slice can write no more than this unannounced.
const MAX_SHARED_BYTES: usize = 64 << 20;

/// What an instance costs the host's budget.
pub struct Footprint {
    pub charge: Charge,
    /// Bytes that the instance can write, and is not yet charged for.
    uncharged: AtomicUsize,
    /// Bytes that it has been charged for as it grew, and has not yet written.
    prepaid: AtomicUsize,
}

impl Footprint {
    pub fn new(charge: Charge) -> Self {
        Self { charge, uncharged: OVERHEAD_BYTES.into(), prepaid: 0.into() }
    }

    /// Each fault may have taken a page. Where they are not counted, all are taken.
    pub fn count_faults(&self, faults: Option<u64>) {
        let bytes = |faults| (faults as usize).saturating_mul(rustix::param::page_size());
        let written = faults.map_or(usize::MAX, bytes);
        let covered = written.min(self.prepaid.load(Relaxed));
        self.prepaid.fetch_sub(covered, Relaxed);
        let due = (written - covered).min(self.uncharged.load(Relaxed));
        if due > 0 {
            self.uncharged.fetch_sub(due, Relaxed);
            self.charge.add(due);
        }
    }
}

/// Traps at the growth itself, so that the backtrace shows who asked.
#[derive(Debug, thiserror::Error)]
pub enum OverLimit {
    #[error("it asked for {0} bytes in all")]
    Memory(usize),
    #[error("it grew a table to {0} elements, and the limit is {MAX_TABLE_ELEMENTS}")]
    Table(usize),
}

pub struct Limiter {
    limit: usize,
    /// Never refunded: wasmtime reports failures for growths that it did not announce.
    pub used: usize,
    /// The guest was told "no" by a maximum that it declared itself.
    pub was_refused: bool,
    is_growth_approved: bool,
    /// A trial instance, which never runs, has none.
    payer: Option<(Arc<Calls>, Arc<Footprint>)>,
    /// False once the instance has been made.
    pub is_starting: bool,
}

impl Limiter {
    pub fn new(limit: u64, payer: Option<(Arc<Calls>, Arc<Footprint>)>) -> Self {
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        Self {
            limit,
            used: 0,
            was_refused: false,
            is_growth_approved: false,
            payer,
            is_starting: true,
        }
    }

    async fn charge(&mut self, bytes: usize, is_over_maximum: bool) -> wasmtime::Result<bool> {
        let total = self.used.saturating_add(bytes);
        if total > self.limit {
            return Err(OverLimit::Memory(total).into());
        }
        self.was_refused |= is_over_maximum;
        self.is_growth_approved = !is_over_maximum;
        if is_over_maximum {
            return Ok(false);
        }
        if let Some((calls, footprint)) = &self.payer {
            let unshared =
                total.saturating_sub(if self.is_starting { MAX_SHARED_BYTES } else { 0 });
            let need = Need { bytes: unshared.min(bytes), slots: 0 };
            footprint.uncharged.fetch_add(bytes - need.bytes, Relaxed);
            if need.bytes > 0 {
                calls.wait_for_memory(&footprint.charge, need).await?;
                footprint.prepaid.fetch_add(need.bytes, Relaxed);
            }
        }
        self.used = total;
        Ok(true)
    }
}

#[async_trait::async_trait]
impl ResourceLimiterAsync for Limiter {
    async fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.charge(desired.saturating_sub(current), maximum.is_some_and(|most| desired > most))
            .await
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

    async fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        if desired > MAX_TABLE_ELEMENTS {
            return Err(OverLimit::Table(desired).into());
        }
        let bytes = desired.saturating_sub(current) * size_of::<usize>();
        self.charge(bytes, maximum.is_some_and(|most| desired > most)).await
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

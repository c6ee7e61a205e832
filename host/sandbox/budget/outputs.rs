//! Large outputs and timers, from the end of their call until they are stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::{Budget, Charge, LARGE_BYTES};
use crate::model::{HostFault, Timer, Write};

/// The most that a pipeline's own share has for outputs.
const MAX_ALLOWANCE: usize = 32 << 20;

/// One pipeline's. It starts no call while its share is full, but those under way still end.
pub struct Outputs {
    budget: Arc<Budget>,
    allowance: usize,
    held: AtomicUsize,
}

/// Lives as long as any payload of one message's outputs.
struct Hold {
    outputs: Arc<Outputs>,
    bytes: usize,
    beyond_share: Option<(Charge, usize)>,
}

struct Held {
    payload: Bytes,
    _hold: Arc<Hold>,
}

impl Outputs {
    pub fn new(budget: &Arc<Budget>, pipelines: usize) -> Arc<Self> {
        let allowance = (budget.for_messages() / pipelines.max(1) / 2).min(MAX_ALLOWANCE);
        Arc::new(Self { budget: budget.clone(), allowance, held: AtomicUsize::new(0) })
    }

    /// Refuses what would let a pipeline whose writes are stuck starve the others. One message's
    /// outputs are always taken, so that the pipeline moves.
    pub fn hold(
        self: &Arc<Self>,
        writes: &mut [Write],
        timers: &mut [Timer],
    ) -> Result<(), HostFault> {
        let bytes: usize =
            writes.iter().map(Write::weight).chain(timers.iter().map(Timer::weight)).sum();
        if bytes < LARGE_BYTES {
            return Ok(());
        }
        let (budget, before) = (&self.budget, self.held.fetch_add(bytes, Relaxed));
        let mut hold = Hold { outputs: self.clone(), bytes, beyond_share: None };
        let beyond = (before + bytes).saturating_sub(self.allowance).min(bytes);
        if beyond > 0 {
            let (charge, _) = hold.beyond_share.insert((budget.charge(), beyond));
            let all = budget.output_bytes.fetch_add(beyond, Relaxed) + beyond;
            if before > 0 && all > budget.ledger.lock().shared() / 2 {
                return Err(HostFault(
                    "the host has no memory for more of this pipeline's outputs until earlier ones \
                     are stored; raise `memory_budget`, or lower `concurrency`"
                        .into(),
                ));
            }
            charge.add(beyond);
        }
        let hold = Arc::new(hold);
        for Write { payload, .. } in
            writes.iter_mut().chain(timers.iter_mut().map(|it| &mut it.output))
        {
            *payload =
                Bytes::from_owner(Held { payload: std::mem::take(payload), _hold: hold.clone() });
        }
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.outputs.held.fetch_sub(self.bytes, Relaxed);
        if let Some((_, bytes)) = self.beyond_share {
            self.outputs.budget.output_bytes.fetch_sub(bytes, Relaxed);
        }
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.payload
    }
}

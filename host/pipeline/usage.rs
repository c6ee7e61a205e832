//! What a pipeline's calls use of their limits.

use crate::config::Limits;
use crate::model::{Cause, Cost, Measure, Outcome, Usage};

#[derive(Default)]
pub struct Gauge {
    /// The handler's digest, and its limits.
    basis: Option<(String, Limits)>,
    pub usage: Usage,
}

impl Gauge {
    /// Starts again if the figures so far are those of another handler, or of other limits.
    pub fn follow(&mut self, digest: &str, limits: Limits) {
        let basis = Some((digest.into(), limits));
        if basis != self.basis {
            let under = |limit| Measure { limit, ..Measure::default() };
            self.basis = basis;
            self.usage = Usage {
                calls: 0,
                fuel: under(limits.fuel as f64),
                memory_bytes: under(limits.memory.0 as f64),
                seconds: under(limits.timeout.0.as_secs_f64()),
            };
        }
    }

    /// Leaves out a call that began before a reload changed the limits.
    pub fn count(&mut self, limits: &Limits, cost: Cost, outcomes: &[Outcome]) {
        if self.basis.as_ref().is_none_or(|(_, own)| own != limits) {
            return;
        }
        let Usage { calls, fuel, memory_bytes, seconds } = &mut self.usage;
        *calls += 1;
        fuel.add(cost.fuel as f64);
        memory_bytes.add(cost.memory_bytes as f64);
        seconds.add(cost.time.as_secs_f64());
        for outcome in outcomes {
            let Outcome::Failed(failure) = outcome else { continue };
            match failure.cause {
                Cause::Fuel => fuel.over += 1,
                // With a code, it met a fixed bound and not `limits.memory`.
                Cause::Memory if failure.code.is_empty() => memory_bytes.over += 1,
                Cause::Timeout => seconds.over += 1,
                _ => {}
            }
        }
    }
}

//! A second version, which fails in its own way. None of its failures may count against a message,
//! so the account knows nothing of them.

use std::time::Duration;

use super::world::{SECOND, World};
use crate::flow::{Call, Canary, Version};
use crate::model::{Cause, Failure, IdBuilder, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Rejects,
    Traps,
    Spins,
    IsUnavailable,
    FailsOneIn(u8),
    /// It succeeds while its service is down.
    IgnoresErrors,
}

impl Flaw {
    pub const ALL: [Option<Self>; 6] = [
        None,
        Some(Self::Rejects),
        Some(Self::Traps),
        Some(Self::Spins),
        Some(Self::IsUnavailable),
        Some(Self::FailsOneIn(3)),
    ];
}

impl World {
    pub fn begin_canary(&mut self, flaw: Option<Flaw>, percent: u8) {
        let id = IdBuilder::default().number(self.serial()).finish();
        self.settings.canary = Some(Canary { id, percent });
        self.canary_flaw = flaw;
        self.reload(false);
    }

    pub fn end_canary(&mut self) {
        if self.settings.canary.take().is_some() {
            self.reload(true);
        }
    }

    fn flaw_of(&self, call: &Call) -> Option<Flaw> {
        self.canary_flaw.filter(|_| call.version == Version::Canary)
    }

    pub fn length_of(&mut self, call: &Call) -> Duration {
        match self.flaw_of(call) {
            Some(Flaw::Spins) => 3 * SECOND,
            _ => self.longest_call.mul_f64(self.random.f64()),
        }
    }

    pub fn flawed_outcome(&mut self, call: &Call) -> Option<Outcome> {
        let failure = |cause| Box::new(Failure::new(cause, "", "the canary is flawed"));
        Some(match self.flaw_of(call)? {
            Flaw::IgnoresErrors => {
                let was_down = std::mem::take(&mut self.service_is_down);
                let outcome = self.outcome(&call.messages[0]);
                self.service_is_down = was_down;
                outcome
            }
            Flaw::Rejects => Outcome::Failed(failure(Cause::Reject)),
            Flaw::Traps => Outcome::Failed(failure(Cause::Trap)),
            Flaw::Spins => Outcome::Failed(failure(Cause::Fuel)),
            Flaw::IsUnavailable => Outcome::Unavailable(failure(Cause::Retry)),
            Flaw::FailsOneIn(count) if self.random.u8(..count) > 0 => return None,
            Flaw::FailsOneIn(_) => Outcome::Failed(failure(Cause::Retry)),
        })
    }
}

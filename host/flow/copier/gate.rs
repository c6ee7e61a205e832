//! Keeps a host with no `partitions` from overtaking what another has copied to the queue.

use std::time::{Duration, Instant};

use crate::config::Layout;
use crate::flow::io::Asker;
use crate::flow::{ControlKey, Flow, Found, Lookup, Role};
use crate::model::{Blocker, BlockerKind};
use crate::stored::ledger::Ledger;

const ASK_EVERY: Duration = Duration::from_secs(1);

/// A copier needs the same leader lease, so one reading after each takeover is enough.
#[derive(Default)]
pub struct Gate {
    /// When the reading was asked for that showed no partitions.
    opened_at: Option<Instant>,
    is_asking: bool,
    /// Why it is shut, and when to ask again.
    shut: Option<(Blocker, Instant)>,
}

impl Gate {
    pub fn blocker(&self) -> Option<&Blocker> {
        self.shut.as_ref().map(|(blocker, _)| blocker)
    }

    pub fn next_timeout(&self, now: Instant) -> Option<Instant> {
        self.shut.as_ref().map(|(_, at)| *at).filter(|at| *at > now)
    }
}

impl Flow {
    /// Whether the host that took over at that time may run the stream's messages itself.
    pub(in crate::flow) fn passes_gate(&mut self, since: Instant) -> bool {
        let (now, gate) = (self.port.now, &mut self.gate);
        let is_open = self.settings.role != Role::Whole
            || self.shard.ownership.leadership().is_none()
            || gate.opened_at >= Some(since);
        if !is_open && !gate.is_asking && gate.next_timeout(now).is_none() {
            gate.is_asking = true;
            self.port.look_up(Asker::Gate(now), Lookup::Read(ControlKey::Ledger));
        }
        is_open
    }

    pub(in crate::flow) fn on_gate(&mut self, asked_at: Instant, found: Result<Found, Blocker>) {
        let blocker = match found {
            Ok(Found::Value(entry)) => match Ledger::decode(&entry.value) {
                Ok(Ledger { head, .. }) if head.layout.partitions == 0 => None,
                Ok(Ledger { head, .. }) => Some(head.layout.disagreement(&Layout::default())),
                Err(problem) => Some(BlockerKind::Conflict.because(problem)),
            },
            found => found.err(),
        };
        self.gate = Gate {
            opened_at: blocker.is_none().then_some(asked_at),
            is_asking: false,
            shut: blocker.map(|blocker| (blocker, self.port.now + ASK_EVERY)),
        };
    }
}

//! Whether hosts share a shard's messages, or one has them all.

use std::time::{Duration, Instant};

use super::catch_up::CatchUp;
use super::lease::LeaderLease;
use crate::config::Pipeline;
use crate::flow::Output;
use crate::flow::io::Port;
use crate::model::Blocker;

/// How long an active host that cannot run calls keeps trying. It doubles each time that the host
/// gives way and gets the lease back, up to the second.
pub const PATIENCE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(60));

pub enum Ownership {
    Shared,
    /// Keeping order by key, or acking a prefix, is safe only with every pending message in hand.
    Exclusive(Box<Exclusive>),
}

pub struct Exclusive {
    pub catch_up: CatchUp,
    /// `None` where each host has a consumer of its own.
    pub leadership: Option<Leadership>,
}

pub struct Leadership {
    pub lease: LeaderLease,
    /// Since when, and until when, this host acts as the leader.
    pub acting: Option<(Instant, Instant)>,
    pub patience: Duration,
    /// Why it last gave way.
    pub gave_way: Option<Blocker>,
}

impl Ownership {
    pub fn new(settings: &Pipeline, seed: u64, port: &mut Port) -> Self {
        if !settings.needs_every_pending() {
            return Self::Shared;
        }
        let leadership = settings.has_one_active_host().then(|| {
            port.push(Output::Fence(None));
            let mut lease = LeaderLease::new(format!("{seed:016x}"), settings.ack_wait.0, port.now);
            lease.defers = settings.next_layout.is_some();
            Leadership { lease, acting: None, patience: PATIENCE.0, gave_way: None }
        });
        Self::Exclusive(Box::new(Exclusive { catch_up: CatchUp::new(port.now), leadership }))
    }

    pub fn catch_up(&mut self) -> Option<&mut CatchUp> {
        if let Self::Exclusive(exclusive) = self { Some(&mut exclusive.catch_up) } else { None }
    }

    pub fn catching_up_since(&self) -> Option<Instant> {
        if let Self::Exclusive(exclusive) = self { exclusive.catch_up.since() } else { None }
    }

    /// Deliveries or acks may have been lost.
    pub fn require_catch_up(&mut self, now: Instant) {
        if let Some(catch_up) = self.catch_up() {
            catch_up.require(now);
        }
    }

    pub fn leadership(&self) -> Option<&Leadership> {
        if let Self::Exclusive(exclusive) = self { exclusive.leadership.as_ref() } else { None }
    }

    pub fn leadership_mut(&mut self) -> Option<&mut Leadership> {
        if let Self::Exclusive(exclusive) = self { exclusive.leadership.as_mut() } else { None }
    }

    pub fn may_be_active(&self) -> bool {
        self.leadership().is_none_or(|leadership| leadership.acting.is_some())
    }

    pub fn note_success(&mut self) {
        if let Some(leadership) = self.leadership_mut() {
            leadership.patience = PATIENCE.0;
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let Leadership { lease, acting, .. } = self.leadership()?;
        lease.next_timeout().into_iter().chain(acting.map(|(_, until)| until)).min()
    }
}

impl Leadership {
    pub fn give_way(&mut self, blocker: Blocker) {
        self.gave_way = Some(blocker);
        self.patience = PATIENCE.1.min(2 * self.patience);
    }
}

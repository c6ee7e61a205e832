//! Where a shard is in its life. `flow/life_cycle.rs` moves it on.

use std::time::Instant;

use crate::flow::Stop;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has not seen its consumer yet.
    Starting,
    /// It does not have the leader lease.
    Standby,
    /// Since then it has been the only active host. Before it pulls, it reads what is pending and
    /// what was handed back.
    TakingOver(Instant),
    Running,
    Draining(Drain),
    Paused,
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drain {
    pub reason: Reason,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Pause,
    /// This host cannot work, and another might. It waits for its calls and writes until then.
    GiveWay(Instant),
    Stop,
}

/// A drain goes through these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// It lets the open pulls run dry, since the server drops what it has queued for a subscription
    /// that ends. It looks again at the first time, and waits no longer than the second.
    Quieting(Instant, Instant),
    /// Deliveries that are on their way still arrive.
    Unsubscribing,
    /// Calls and writes end.
    Finishing,
    HandingBack,
    /// The server reads the last acks.
    Flushing,
    /// It gives up the leader lease, or deletes its ephemeral consumer.
    Leaving,
}

#[derive(Clone, Copy, Debug)]
pub struct Stopping {
    pub cause: Stop,
    /// When to hand back what is left. The rest of the time is kept for that.
    pub give_up_at: Instant,
    pub exit_at: Instant,
}

impl Phase {
    pub fn next_timeout(&self) -> Option<Instant> {
        match self {
            Self::Draining(Drain { stage: Stage::Quieting(at, _), .. })
            | Self::Draining(Drain { reason: Reason::GiveWay(at), .. }) => Some(*at),
            _ => None,
        }
    }
}

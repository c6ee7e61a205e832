//! Where acks and dead letters would go, as a probe has found.

use std::sync::Arc;

use super::{Blocker, ConsumerName};

#[derive(Clone, Debug, Default)]
pub struct Probe {
    /// Another domain's stream would store dead letters too.
    pub twin_stream: Option<Blocker>,
    /// Acks would reach nobody, or another domain's consumer too.
    pub stray_acks: Option<Blocker>,
    /// For each consumer where that is known, a form of ack that reaches it alone.
    pub ack_prefixes: Vec<(Arc<ConsumerName>, AckPrefix)>,
}

impl Probe {
    pub fn blocker(&self) -> Option<&Blocker> {
        self.twin_stream.as_ref().or(self.stray_acks.as_ref())
    }
}

/// An ack subject up to the name of its consumer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AckPrefix(pub String);

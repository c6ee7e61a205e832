//! What a host does for its consumers in every phase, whether or not it pulls.
//!
//! The server deletes a consumer that has heard nothing for its `inactive_threshold`, so the host
//! speaks to each in time. It also probes the way that acks and dead letters take, since the broker
//! says nothing when they reach nobody, or reach a twin beyond a leaf link too.

use std::time::{Duration, Instant};

use super::io::Asker;
use super::shard::{Listening, Phase};
use super::{Flow, Found, Lookup, Output};
use crate::model::{AckPrefix, Blocker, ConsumerName, Probe, Source};

const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBE_AGAIN_AFTER: Duration = Duration::from_secs(1);
const MIN_KEEP_ALIVE: Duration = Duration::from_millis(20);

/// A third of the consumer's threshold, which leaves time for a second try.
pub fn keep_alive_every(threshold: Duration) -> Duration {
    (threshold / 3).clamp(MIN_KEEP_ALIVE, PROBE_EVERY)
}

#[derive(Default)]
pub struct Upkeep {
    /// The last that worked.
    probe: Probe,
    /// A JetStream domain is a sign of leaf links, so there the first pull waits for a probe.
    pub is_in_domain: bool,
    has_probed: bool,
    is_probing: bool,
    probe_at: Option<Instant>,
    kept_alive_at: Option<Instant>,
}

impl Upkeep {
    /// Why no message may be taken: its ack or its dead letter would go astray.
    pub fn astray(&self) -> Option<&Blocker> {
        self.probe.blocker()
    }

    pub fn allows_pulls(&self) -> bool {
        self.allows_dead_letters() && self.astray().is_none()
    }

    pub fn allows_dead_letters(&self) -> bool {
        self.probe.twin_stream.is_none() && (self.has_probed || !self.is_in_domain)
    }

    pub fn ack_prefix(&self, consumer: &ConsumerName) -> Option<AckPrefix> {
        let mut known = self.probe.ack_prefixes.iter();
        known.find(|(name, _)| **name == *consumer).map(|(_, prefix)| prefix.clone())
    }
}

impl Flow {
    pub(super) fn upkeep_at(&self) -> Option<Instant> {
        [self.keep_alive_at(), self.probe_at(), self.shard.link.try_acks_at()]
            .into_iter()
            .flatten()
            .min()
    }

    fn keep_alive_at(&self) -> Option<Instant> {
        let thresholds =
            self.shard.origins().filter_map(|it| it.consumer.as_ref()?.inactive_threshold);
        let every = keep_alive_every(thresholds.min()?);
        let at = self.upkeep.kept_alive_at.map_or(self.port.now, |at| at + every);
        (self.shard.phase != Phase::Stopped).then_some(at)
    }

    fn probe_at(&self) -> Option<Instant> {
        let may_probe = self.refresher.seen_at.is_some() && self.shard.stopping.is_none();
        (may_probe && !self.upkeep.is_probing)
            .then(|| self.upkeep.probe_at.unwrap_or(self.port.now))
    }

    pub(super) fn keep_up(&mut self) {
        let now = self.port.now;
        if self.keep_alive_at().is_some_and(|at| now >= at) {
            self.upkeep.kept_alive_at = Some(now);
            for origin in self.shard.origins() {
                if let Some(consumer) =
                    origin.consumer.as_ref().filter(|it| it.inactive_threshold.is_some())
                {
                    self.port.push(Output::KeepAlive { consumer: consumer.name.clone() });
                }
            }
        }
        self.shard.link.try_denied_acks(&mut self.port);
        if self.probe_at().is_some_and(|at| now >= at) {
            self.upkeep.is_probing = true;
            let acked = self.shard.origins().filter(|origin| origin.acks.needs_handle());
            let consumers = acked.filter_map(|origin| Some(origin.consumer.as_ref()?.name.clone()));
            self.port.look_up(Asker::Probe, Lookup::Probe(consumers.collect()));
        }
    }

    /// A probe that fails has learnt nothing, so what the last one found stands.
    pub(super) fn on_probe(&mut self, found: Result<Found, Blocker>) {
        let (now, allowed_pulls) = (self.port.now, self.upkeep.allows_pulls());
        let upkeep = &mut self.upkeep;
        let is_clear = matches!(&found, Ok(Found::Probe(probe)) if probe.blocker().is_none());
        upkeep.is_probing = false;
        upkeep.has_probed = true;
        upkeep.probe_at = Some(now + if is_clear { PROBE_EVERY } else { PROBE_AGAIN_AFTER });
        if let Ok(Found::Probe(probe)) = found {
            upkeep.probe = *probe;
        }
        // Core messages do not wait, so a core pipeline goes on listening. Its dead letters wait.
        let is_core = self.shard.origin(Source::Core).listening != Listening::Never;
        if allowed_pulls && !self.upkeep.allows_pulls() && !is_core {
            self.unsubscribe();
            self.shard.ownership.require_catch_up(now);
        }
    }
}

//! How a file that is read again relates to the one that runs.

use std::path::Path;

use serde::Deserialize as _;
use toml::de::{DeTable, Deserializer};

use super::diagnostic::Source;
use super::{Config, ConfigError, Mistake, Mode, Pipeline, read_text};

impl Config {
    /// Refuses what only a restart can change, and keeps the consumers that ephemeral pipelines have.
    pub fn succeeding(mut self, running: &Self) -> Result<Self, ConfigError> {
        let listen = |config: &Self| config.admin.as_ref().map(|admin| admin.listen.clone());
        for (key, is_same) in [
            (&["namespace"][..], self.namespace == running.namespace),
            (&["memory_budget"], self.memory_budget == running.memory_budget),
            (&["nats"], self.nats == running.nats),
            (&["admin", "listen"], listen(&self) == listen(running)),
            (&["ingress"], self.ingress == running.ingress),
        ] {
            if !is_same {
                let help = "restart the host to apply it, or change it back";
                return Err(self.explain(Mistake::new(key, "a reload cannot change this", help)));
            }
        }
        self.environment = running.environment.clone();
        for (name, pipeline) in &mut self.pipelines {
            if let Some(old) =
                running.pipelines.get(name).filter(|_| pipeline.mode == Mode::Ephemeral)
            {
                let kept = Pipeline { consumer: old.consumer.clone(), ..pipeline.clone() };
                if kept.can_hot_swap(old) {
                    *pipeline = kept;
                }
            }
        }
        Ok(self)
    }

    /// Of a file with a mistake in it, the part that leads to the hosts, if that is sound.
    pub fn salvage(path: &Path) -> Option<Self> {
        let text = read_text(path).ok()?;
        let mut table = DeTable::parse_recoverable(&text).0;
        let kept = table
            .get_ref()
            .iter()
            .filter(|(key, _)| ["namespace", "nats"].contains(&&**key.get_ref()));
        *table.get_mut() = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
        let config = Self::deserialize(Deserializer::from(table)).ok()?;
        Some(Self { source: Source::new(path, &text), ..config })
    }
}

impl Pipeline {
    /// Whether messages that are held under the other settings can go on under these.
    pub fn can_hot_swap(&self, other: &Self) -> bool {
        let dedupe_key =
            |pipeline: &Self| pipeline.dedupe.as_ref().map(|dedupe| dedupe.key.clone());
        (self.mode, self.ack, self.start) == (other.mode, other.ack, other.start)
            && (&self.stream, &self.consumer) == (&other.stream, &other.consumer)
            && (&self.subjects, &self.order) == (&other.subjects, &other.order)
            && (self.key(), self.per_key.is_some()) == (other.key(), other.per_key.is_some())
            && dedupe_key(self) == dedupe_key(other)
            && (self.layout(), &self.next_layout) == (other.layout(), &other.next_layout)
            && self.state.is_some() == other.state.is_some()
            && self.timers.is_some() == other.timers.is_some()
    }
}

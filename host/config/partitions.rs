//! The setting `partitions`.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use super::values::{ANY, between};
use super::{Ack, Key, Mistake, Mode, Order, Pipeline};
use crate::model::{Blocker, BlockerKind, text};

/// Each has a consumer on the broker.
pub const MAX_PARTITIONS: u16 = 256;

/// How messages are divided between partitions. The default is not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub partitions: u16,
    key: String,
}

impl Layout {
    pub fn is_valid(&self) -> bool {
        self.partitions == 0 || self.partitions <= MAX_PARTITIONS && self.key().is_some()
    }

    /// Where this one is on record, and a file has another.
    pub fn disagreement(&self, file: &Self) -> Blocker {
        BlockerKind::Conflict.because(format!(
            "the pipeline runs with {self}, and this host's file has {file}; give every host the \
             same config. When no host has the old one, the hosts finish the messages in the \
             partitions and then switch by themselves"
        ))
    }

    fn key(&self) -> Option<Key> {
        self.key.clone().try_into().ok()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.partitions {
            0 => f.write_str("no partitions"),
            count => write!(f, "{} by `{}`", text::count(u64::from(count), "partition"), self.key),
        }
    }
}

impl Pipeline {
    pub fn layout(&self) -> Layout {
        let layout = |(partitions, key): (u16, &Key)| Layout { partitions, key: key.to_string() };
        self.partitions.zip(self.partition_key()).map(layout).unwrap_or_default()
    }

    /// The settings with which to finish what was copied by an earlier layout.
    pub fn closing(&self, earlier: &Layout) -> Self {
        let mut settings = self.clone();
        (settings.partitions, settings.next_layout) =
            (Some(earlier.partitions), Some(self.layout()));
        if let Some(key) = earlier.key().filter(|key| Some(key) != self.partition_key()) {
            // Whether those messages were to keep their order is not on record.
            settings.order = Some(Order::By(key));
            settings.per_key.iter_mut().for_each(|per_key| per_key.concurrency = None);
        }
        settings
    }

    /// The key by which messages go to their partitions.
    pub fn partition_key(&self) -> Option<&Key> {
        self.key()
    }

    /// One partition's share. A host that owns them all must be able to hold what is pending.
    pub fn partition_max_ack_pending(&self) -> usize {
        let share = self.max_ack_pending / usize::from(self.partitions.unwrap_or(1));
        share.max(self.max_ack_pending.min(256))
    }
}

/// One that is too large is left to [`mistake`], which knows the way forward.
pub(super) fn count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u16>, D::Error> {
    between::<D, u64, 1, ANY>(from).map(|count| Some(count.try_into().unwrap_or(u16::MAX)))
}

pub(super) fn mistake(name: &str, pipeline: &Pipeline) -> Option<Mistake> {
    let (problem, help) = match pipeline.partitions? {
        count if count > MAX_PARTITIONS => (
            format!("a pipeline has at most {MAX_PARTITIONS} partitions"),
            "write 256 or fewer, since a host runs many keys of a partition at once; \
             for more hosts than that, split the subjects between several pipelines",
        ),
        _ if pipeline.partition_key().is_none() => (
            "messages go to their partitions by key, and this pipeline has none".into(),
            "add `per_key`, or a line such as `order = { key = \"json:/account\" }`; without \
             either, all hosts share the work anyway, so remove `partitions`",
        ),
        _ if pipeline.mode != Mode::Durable => (
            format!(
                "partitions need a consumer that Caddis manages for all hosts, and mode = \"{}\" \
                 has none",
                pipeline.mode
            ),
            "remove `partitions`, or `mode`",
        ),
        _ if pipeline.ack != Ack::Explicit => (
            "partitions are read from a work queue, which needs an ack for each message".into(),
            "remove `partitions`, or `ack`",
        ),
        _ => return None,
    };
    Some(Mistake::new(&["pipelines", name, "partitions"], problem, help))
}

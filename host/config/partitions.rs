//! The setting `partitions`.

use serde::Deserializer;

use super::values::{ANY, between};
use super::{Ack, Key, Mistake, Mode, Pipeline};

/// Each has a consumer on the broker.
pub const MAX_PARTITIONS: u16 = 256;

impl Pipeline {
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
            "add `per_key`, or a line such as `order = { key = \"json:/account\" }`; \
             a pipeline with neither spreads over all hosts with no `partitions`",
        ),
        _ if pipeline.mode != Mode::Durable => (
            format!("hosts share partitions, which mode = \"{}\" cannot", pipeline.mode),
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

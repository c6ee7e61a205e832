//! Counts what is in the queue of a pipeline with partitions.

use std::collections::BTreeMap;

use super::{Broker, Buckets, ConsumerInfo};
use crate::model::{Blocker, Namespace};
use crate::stored::progress::{self, Progress};

/// What the queue has for one partition.
#[derive(Clone, Copy, Default)]
pub struct Queued {
    pub copies: u64,
    /// With the finished members of packs that are not acked.
    pub messages: u64,
}

impl Broker {
    /// Leaves out the partitions that have nothing.
    pub async fn count_queued(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> Result<BTreeMap<u16, Queued>, Blocker> {
        let (stream, prefix) =
            (namespace.queue_stream(pipeline), namespace.queue_subject(pipeline, ""));
        let read = |subject: &str| {
            let (partition, size) = subject.strip_prefix(&prefix)?.split_once('.')?;
            Some((partition.parse().ok()?, size.parse::<u8>().ok()?))
        };
        let mut all = BTreeMap::<u16, Queued>::new();
        let (filter, bytes) =
            (format!("{prefix}*.*"), namespace.listed_copy_subject_bytes(pipeline));
        for (subject, copies) in self.count_by_short_subject(&stream, &filter, bytes as u64).await?
        {
            let Some((partition, size)) = read(&subject) else { continue };
            let own = all.entry(partition).or_default();
            own.copies = own.copies.saturating_add(copies);
            own.messages = own.messages.saturating_add(copies.saturating_mul(size.into()));
        }
        Ok(all)
    }

    /// At most how many of the source consumer's unacked messages have no copy in the queue.
    pub async fn count_uncopied(
        &self,
        namespace: &Namespace,
        pipeline: &str,
        source: &ConsumerInfo,
    ) -> Result<u64, Blocker> {
        if source.unacked == 0 {
            return Ok(0);
        }
        let ledger = self.ledger(namespace, pipeline).await?;
        let queue = self.stream(&namespace.queue_stream(pipeline)).await?;
        let uncopied = ledger.zip(queue).and_then(|(ledger, queue)| {
            ledger.uncopied(source.created, source.delivered.stream_seq, queue.state.last_seq)
        });
        Ok(uncopied.map_or(source.unacked, |most| most.min(source.unacked)))
    }

    /// How many of a partition's messages in the queue its owner has noted as finished.
    pub async fn count_lingering(
        &self,
        namespace: &Namespace,
        pipeline: &str,
        partition: u16,
    ) -> Result<u64, Blocker> {
        let (bucket, key) = (namespace.control_bucket(), progress::key(pipeline, Some(partition)));
        let record = Buckets::control(self.clone()).entry(&bucket, &key).await?;
        Ok(record.and_then(|it| Progress::in_record(&it.value)).map_or(0, |it| it.lingering))
    }
}

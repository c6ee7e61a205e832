//! Turns a pipeline's state into the lines of a backup.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::backup::{Entry, Heading, VERSION, Written};
use super::{StoreKind, Stores};
use crate::broker::StreamInfo;
use crate::model::{Blocker, clock};
use crate::stored::record::Name;

const WAIT_FOR_COPIES: Duration = Duration::from_secs(5);

/// Where an export goes.
pub trait Sink {
    fn write(&mut self, line: &impl Serialize) -> std::io::Result<()>;
    /// `length` is about how many records there are.
    fn progress(&mut self, read: u64, length: u64);
}

impl Stores<'_> {
    /// Returns how many values it wrote.
    pub async fn export(self, sink: &mut impl Sink) -> anyhow::Result<u64> {
        // Before any record is read, so that each is at least as far.
        let settled = self.settled_in_order().await?;
        let store = self.spec(StoreKind::State);
        let order_key =
            store.stored_key(self.broker, &self.config.namespace).await?.unwrap_or_default();
        let (mut walk, now) = (self.walk().await?, Timestamp::now());
        let caddis_state = Heading {
            version: VERSION,
            pipeline: self.name.into(),
            order_key,
            exported_at: now,
            stream: self.pipeline.stream.to_string(),
            settled,
        };
        sink.write(&Written::Heading { caddis_state })?;
        let (mut read, mut values) = (0, 0);
        while let Some((name, record)) = walk.next().await? {
            let value = record.value_at(now, self.ttl());
            sink.write(&match name {
                Name::Key(_) => Written::Key(Entry::whole(&record, value)),
                Name::Receipt(id) => Written::receipt(id, &record),
            })?;
            values += u64::from(value.is_some());
            read += 1;
            sink.progress(read, walk.length);
        }
        sink.write(&Written::End { end: true })?;
        Ok(values)
    }

    /// The sequence up to which every message of the source has had its effect, or 0 if copies of
    /// earlier ones go on waiting.
    async fn settled_in_order(self) -> Result<u64, Blocker> {
        let (stream, consumer) = (&self.pipeline.stream, self.pipeline.consumer(self.name));
        let floor = self.broker.consumer(stream, consumer).await?.map_or(0, |it| it.floor());
        let until = clock::now() + WAIT_FOR_COPIES;
        for queue in self.queues() {
            let mut last_copy = None;
            while let Some(StreamInfo { state, .. }) = self.broker.stream(&queue).await?
                && state.messages > 0
                && state.first_seq <= *last_copy.get_or_insert(state.last_seq)
            {
                if clock::now() > until {
                    return Ok(0);
                }
                tokio::time::sleep(WAIT_FOR_COPIES / 50).await;
            }
        }
        Ok(floor)
    }
}

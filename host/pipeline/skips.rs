//! Counts the stored messages that an older nats-server skips when one of a consumer's several
//! subjects is purged. It announces nothing, so this compares one look at the consumer with the next.

use jiff::Timestamp;

use crate::broker::provision::skips_on_purge;
use crate::broker::{Broker, ConsumerInfo, Lookup, StreamInfo};
use crate::model::{Blocker, Share};

/// Each message that is counted in the stream costs a request, and so does each that was delivered.
const MOST_DELIVERED: u64 = 32;
const MOST_READ: u64 = 256;

#[derive(Default)]
pub struct Skips {
    last: Option<Mark>,
}

pub struct Skipped {
    /// At least this many.
    pub count: u64,
    /// A consumer that starts at this sequence gets them all.
    pub from: u64,
}

struct Mark {
    created: Timestamp,
    filters: Vec<String>,
    deliveries: u64,
    reached: u64,
    floor: u64,
    backlog: u64,
    removed: u64,
}

fn removed(stream: &StreamInfo) -> u64 {
    stream.state.last_seq.saturating_sub(stream.state.messages)
}

impl Skips {
    /// `stream` was read before `consumer`.
    pub async fn since_last_look(
        &mut self,
        broker: &Broker,
        stream: &StreamInfo,
        consumer: &ConsumerInfo,
    ) -> Result<Option<Skipped>, Blocker> {
        let now = Mark {
            created: consumer.created,
            filters: consumer.config.filters(),
            deliveries: consumer.delivered.consumer_seq,
            reached: consumer.delivered.stream_seq,
            floor: consumer.floor(),
            backlog: consumer.backlog,
            removed: removed(stream),
        };
        let is_exposed = now.filters.len() > 1 && skips_on_purge(&broker.version());
        let is_comparable = |last: &&Mark| {
            last.created == now.created
                && last.filters == now.filters
                && last.deliveries <= now.deliveries
        };
        let mut skipped = None;
        if let Some(last) = self.last.as_ref().filter(is_comparable).filter(|_| is_exposed) {
            let count = count(broker, consumer, last, &now).await?;
            skipped = (count > 0).then_some(Skipped { count, from: last.floor + 1 });
        }
        self.last = Some(now);
        Ok(skipped)
    }
}

async fn count(
    broker: &Broker,
    consumer: &ConsumerInfo,
    last: &Mark,
    now: &Mark,
) -> Result<u64, Blocker> {
    let delivered = now.deliveries - last.deliveries;
    if now.reached.saturating_sub(last.reached) <= delivered {
        return Ok(0);
    }
    // Read again, so that it shows every deletion that the consumer does.
    let Some(stream) = broker.stream(&consumer.stream_name).await? else { return Ok(0) };
    let removed = removed(&stream).saturating_sub(last.removed);
    // With replicas, the count of deliveries lags behind the backlog.
    let seen = if stream.config.num_replicas > 1 { 0 } else { last.backlog };
    let vanished = seen.saturating_sub(delivered + now.backlog + removed);
    // That misses what came since the last look, so where it is cheap, count what is still stored.
    let is_cheap = delivered == 0 || removed > 0 && delivered <= MOST_DELIVERED;
    // Beyond a leaf link, a work queue's messages may be too large to read.
    let is_readable = stream.snapshot(broker.max_payload(), Share::Part).max_reread.is_none();
    if !is_cheap || !is_readable || consumer.config.deliver_policy == "last_per_subject" {
        return Ok(vanished);
    }
    let mut stored = 0;
    for filter in &now.filters {
        let mut from = last.reached + 1;
        while stored < MOST_READ
            && let Some(found) =
                broker.stored_position(&stream.config.name, Lookup::Next { filter, from }).await?
            && found.sequence <= now.reached
        {
            stored += 1;
            from = found.sequence + 1;
        }
    }
    Ok(vanished.max(stored.saturating_sub(delivered)))
}

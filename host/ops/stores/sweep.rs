//! Deletes the records that nothing needs any more, so that the store of state does not grow for ever.
//!
//! A record without a value still says which messages were applied. It can go only once none of those
//! can come again, from the source or as a copy, and no deposed host can be about to commit one.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::Stores;
use crate::broker::{Lookup, Records, StoredMessage};
use crate::letter_store;
use crate::model::{Blocker, Share};
use crate::stored::record::{Head, Name, Origin, Record, Stored};

/// How many `ack_wait`s after a message was settled its record is still kept.
const GRACE: u32 = 10;
const MAX_MARKS: usize = 16;
const DELETIONS_AT_ONCE: usize = 64;

/// Goes through the store once, behind the writers. A record that changes comes up again at the end.
#[derive(Default)]
pub struct Sweeper {
    stream_created: Timestamp,
    marks: VecDeque<Mark>,
    /// How far it has read for values that are cleared, for those that expire, and for receipts.
    cleared_to: u64,
    expired_to: u64,
    receipts_to: u64,
    /// What `expired_to` was reached under.
    ttl: Option<Duration>,
}

/// What had been settled at one moment.
#[derive(Clone, Copy)]
struct Mark {
    at: Timestamp,
    source_created: Timestamp,
    /// The source held no older message. One that was made again has other sequences.
    source_begins: Timestamp,
    floor: u64,
    had_replays: bool,
    /// How many of the queues have finished the copies that were made by then.
    queues_passed: usize,
    /// The last such copy in the next queue, once that is known.
    last_copy: Option<u64>,
}

impl Stores<'_> {
    /// The streams through which copies of the source's messages pass, in that order.
    pub(super) fn queues(self) -> Vec<String> {
        let namespace = &self.config.namespace;
        let queue = self.pipeline.partitions.map(|_| namespace.queue_stream(self.name));
        let parked = self.pipeline.per_key.as_ref().map(|_| namespace.parked_stream(self.name));
        queue.into_iter().chain(parked).collect()
    }
}

impl Sweeper {
    pub fn pause(stores: Stores<'_>) -> Duration {
        (stores.pipeline.ack_wait.0 * GRACE / 4).min(Duration::from_secs(600))
    }

    /// Returns how many records it deleted.
    pub async fn sweep(&mut self, stores: Stores<'_>) -> Result<usize, Blocker> {
        let records = stores.records();
        let info = stores.broker.led_stream(&records.stream).await?;
        if info.created != self.stream_created {
            *self = Self { stream_created: info.created, ..Self::default() };
        }
        if std::mem::replace(&mut self.ttl, stores.ttl()) != self.ttl {
            self.expired_to = 0;
        }
        if info.state.messages == 0 {
            return Ok(0);
        }
        let Some(mark) = self.safe_mark(stores, info.ts).await? else { return Ok(0) };
        let mut sweep = Sweep { stores, records, mark, doomed: Vec::new(), deleted: 0 };
        for filter in sweep.records.subjects.parts_of_all() {
            sweep.parts(&filter, info.state.last_seq).await?;
        }
        sweep.keys(&mut self.cleared_to, Duration::ZERO).await?;
        if let Some(ttl) = self.ttl {
            sweep.keys(&mut self.expired_to, ttl).await?;
        }
        sweep.receipts(&mut self.receipts_to).await?;
        Ok(sweep.deleted)
    }

    /// Takes a mark, and returns the newest one that is safe by now.
    async fn safe_mark(
        &mut self,
        stores: Stores<'_>,
        now: Timestamp,
    ) -> Result<Option<Mark>, Blocker> {
        let Stores { broker, name, pipeline, config } = stores;
        let source = broker.led_stream(&pipeline.stream).await?;
        let consumer = broker.consumer(&pipeline.stream, pipeline.consumer(name)).await?;
        let Some(floor) = consumer.map(|it| it.floor()) else { return Ok(None) };
        // A consumer that was made again may bring settled messages back.
        self.marks.retain(|mark| mark.source_created == source.created && mark.floor <= floor);
        if self.marks.len() < MAX_MARKS {
            let letters = letter_store::Store { broker, namespace: &config.namespace };
            self.marks.push_back(Mark {
                at: now,
                source_created: source.created,
                source_begins: if source.state.messages > 0 {
                    source.state.first_ts
                } else {
                    source.ts
                },
                floor,
                had_replays: letters.replaying(name).await? > 0,
                queues_passed: 0,
                last_copy: None,
            });
        }
        let queues = stores.queues();
        for (index, queue) in queues.iter().enumerate() {
            let state = broker.led_stream(queue).await?.state;
            for mark in self.marks.iter_mut().filter(|mark| mark.queues_passed == index) {
                let last_copy = *mark.last_copy.get_or_insert(state.last_seq);
                if state.messages == 0 || state.first_seq > last_copy {
                    *mark = Mark { queues_passed: index + 1, last_copy: None, ..*mark };
                }
            }
        }
        let grace = pipeline.ack_wait.0 * GRACE;
        let is_safe =
            |mark: &Mark| mark.queues_passed >= queues.len() && is_older(mark.at, grace, now);
        let safe = self.marks.iter().take_while(|mark| is_safe(mark)).count();
        Ok(self.marks.drain(..safe).next_back())
    }
}

fn is_older(time: Timestamp, age: Duration, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(time)).is_ok_and(|it| it >= age)
}

struct Sweep<'a> {
    stores: Stores<'a>,
    records: Records,
    mark: Mark,
    doomed: Vec<(Name, Stored)>,
    deleted: usize,
}

impl Sweep<'_> {
    /// Reads on from `cursor`, through the records that were `age` old at the mark.
    async fn keys(&mut self, cursor: &mut u64, age: Duration) -> Result<(), Blocker> {
        let (broker, mut reached) = (self.stores.broker, *cursor);
        let mut scan = broker.scan(&self.records.stream, ">", (reached + 1, u64::MAX), false);
        while let Some(head) =
            scan.next().await?.filter(|it| is_older(it.stored_at, age, self.mark.at))
        {
            if let Some((name @ Name::Key(_), stored)) = self.open(&head).await?
                && self.is_idle(&stored.record)
            {
                if !self.is_settled(&stored.record) {
                    break;
                }
                self.delete_soon(name, stored).await?;
            }
            reached = head.sequence;
        }
        scan.close().await;
        self.delete().await?;
        *cursor = reached;
        Ok(())
    }

    /// A receipt is needed for as long as its message can be replayed.
    async fn receipts(&mut self, cursor: &mut u64) -> Result<(), Blocker> {
        let Stores { broker, config, name, .. } = self.stores;
        let letters = broker.led_stream(&config.namespace.dead_letter_stream()).await?;
        let max_age = letters.snapshot(0, Share::All).max_age;
        let Some(max_age) = max_age.filter(|_| !self.mark.had_replays) else { return Ok(()) };
        let (filter, mut reached) = (config.namespace.state_subject(name, "receipt.*"), *cursor);
        let mut scan = broker.scan(&self.records.stream, &filter, (reached + 1, u64::MAX), false);
        while let Some(head) =
            scan.next().await?.filter(|it| is_older(it.stored_at, max_age, self.mark.at))
        {
            // One that owes outputs belongs to a letter, which each failed replay makes young again.
            if let Some((name, stored)) = self.open(&head).await?
                && stored.record.turns.is_empty()
            {
                self.delete_soon(name, stored).await?;
            }
            reached = head.sequence;
        }
        scan.close().await;
        self.delete().await?;
        *cursor = reached;
        Ok(())
    }

    /// Only parts from before their record's last commit, since that has failed any writer of theirs.
    /// A later one may wait for room, for any time, and then commit.
    async fn parts(&self, filter: &str, last: u64) -> Result<(), Blocker> {
        let (broker, Records { stream, subjects, .. }) = (self.stores.broker, &self.records);
        let mut scan = broker.scan(stream, filter, (1, last), true);
        while let Some(part) = scan.next().await? {
            let Some((owner, hash)) = subjects.owner_of(&part.subject) else { continue };
            let subject = &subjects.head(owner);
            let head = broker.stored_message(stream, Lookup::Last { subject }).await?;
            let is_left_over =
                head.filter(|head| head.sequence > part.sequence).is_some_and(|head| {
                    match Head::decode(&head.payload) {
                        Ok(Head::InParts(parts)) => parts.hash != hash,
                        decoded => decoded.is_ok(),
                    }
                });
            if is_left_over {
                broker.delete_message(stream, part.sequence).await?;
            }
        }
        Ok(())
    }

    /// `None` for a part, for a record that has changed since, and for one that cannot be read.
    async fn open(&self, head: &StoredMessage) -> Result<Option<(Name, Stored)>, Blocker> {
        let name = self.records.subjects.name_in(&head.subject);
        let Some(name) = name.filter(|_| Head::decode(&head.payload).is_ok()) else {
            return Ok(None);
        };
        Ok(self.records.open(name, head).await?.map(|stored| (name, stored)))
    }

    fn is_idle(&self, record: &Record) -> bool {
        record.value_at(self.mark.at, self.stores.ttl()).is_none()
            && record.timers.is_empty()
            && record.turns.iter().all(|turn| turn.origin == Origin::Stream)
    }

    fn is_settled(&self, record: &Record) -> bool {
        record.applied.as_ref().is_none_or(|applied| {
            *applied.stream != *self.stores.pipeline.stream
                || i128::from(applied.stored_at_ns) < self.mark.source_begins.as_nanosecond()
                || applied.sequence <= self.mark.floor
        })
    }

    async fn delete_soon(&mut self, name: Name, stored: Stored) -> Result<(), Blocker> {
        self.doomed.push((name, Stored { record: Record::default(), ..stored }));
        if self.doomed.len() < DELETIONS_AT_ONCE { Ok(()) } else { self.delete().await }
    }

    /// By sequence, which spares a record that was committed since.
    async fn delete(&mut self) -> Result<(), Blocker> {
        let (broker, records) = (self.stores.broker, &self.records);
        let each = self.doomed.drain(..).map(|(name, stored)| async move {
            let is_deleted = broker.delete_message(&records.stream, stored.revision).await?;
            if is_deleted && stored.has_parts {
                records.free_parts(name, stored.revision).await?;
            }
            Ok::<_, Blocker>(is_deleted)
        });
        for is_deleted in join_all(each).await {
            self.deleted += usize::from(is_deleted?);
        }
        Ok(())
    }
}

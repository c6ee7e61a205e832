//! Goes through the stored messages that match a filter, oldest first, in bounded memory.
//!
//! It reads the first few one by one, and the rest in pages from a reader. Whenever it has no reader,
//! because that is refused, has failed or has reached the end, it goes on one by one.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use serde_json::json;
use tokio::sync::SemaphorePermit;

use super::reader::{READER_LASTS, Reader};
use super::{Lookup, Need, StoredMessage, matches_all};
use crate::broker::resources::limit;
use crate::broker::{Broker, ClusterInfo};
use crate::config::Retention;
use crate::model::{Blocker, BlockerKind, clock};

/// A reader costs about as much as this many single reads.
const COST_OF_A_READER: u64 = 32;
/// A single read counts once more for each time that it brings this much.
const BYTES_OF_A_READ: usize = 8 << 10;
const FIRST_PAGE: usize = 256;
const MAX_PAGE: usize = 4_096;
const MAX_PAGE_BYTES: usize = 4 << 20;
const MAX_FAILURES: u32 = 3;
/// A cluster puts a reader on any replica, and only the leader is sure to be up to date.
const TRIES_FOR_THE_LEADER: u32 = 16;
/// What was fetched longer ago is fetched again, since its stream may have been replaced by now.
const FRESH_FOR: Duration = Duration::from_secs(READER_LASTS.as_secs() / 2);

pub struct Scan<'a> {
    broker: &'a Broker,
    stream: String,
    filter: String,
    is_head: bool,
    /// The next sequence to fetch, and the last.
    from: u64,
    last: u64,
    fetched: VecDeque<StoredMessage>,
    fetched_at: Instant,
    at_once: usize,
    /// What the single reads since the last reader have cost.
    spent: u64,
    pages: Option<Pages<'a>>,
    /// Of readers that brought nothing.
    failures: u32,
    /// Past this sequence, it ends when its reader has nothing more.
    may_end_after: u64,
}

impl Broker {
    /// With `is_head`, payloads may be left out.
    pub fn scan(&self, stream: &str, filter: &str, range: (u64, u64), is_head: bool) -> Scan<'_> {
        Scan {
            broker: self,
            stream: stream.into(),
            filter: filter.into(),
            is_head,
            from: range.0.max(1),
            last: range.1,
            fetched: VecDeque::new(),
            fetched_at: clock::now(),
            at_once: 1,
            spent: 0,
            pages: None,
            failures: 0,
            may_end_after: u64::MAX,
        }
    }
}

impl Scan<'_> {
    /// For a stream that is written faster than single reads go, so that those never find its end.
    pub fn until_caught_up(self, last_sequence: u64) -> Self {
        Self { may_end_after: last_sequence, ..self }
    }

    pub async fn next(&mut self) -> Result<Option<StoredMessage>, Blocker> {
        if clock::now() > self.fetched_at + FRESH_FOR {
            self.restart(self.fetched.front().map_or(self.from, |it| it.sequence), self.is_head);
        }
        while self.fetched.is_empty() && self.from <= self.last {
            Box::pin(self.fetch()).await?;
            self.fetched_at = clock::now();
        }
        Ok(self.fetched.pop_front())
    }

    pub fn is_head(&self) -> bool {
        self.is_head
    }

    /// Forgets what it has read ahead.
    pub fn restart(&mut self, from: u64, is_head: bool) {
        self.fetched.clear();
        self.pages = None;
        self.from = from;
        self.is_head = is_head;
        self.at_once = 1;
        self.spent = 0;
    }

    /// Deletes its reader, for a caller that stops early.
    pub async fn close(&mut self) {
        if let Some(pages) = self.pages.take() {
            pages.reader.delete().await;
        }
    }

    async fn fetch(&mut self) -> Result<(), Blocker> {
        if self.pages.is_none() && self.spent >= COST_OF_A_READER && self.failures < MAX_FAILURES {
            self.spent = 0;
            self.pages = self.open().await.unwrap_or_else(|blocker| {
                tracing::debug!("reading stream {} without a consumer: {blocker}", self.stream);
                self.failures += weight(&blocker);
                None
            });
        }
        let Some(pages) = &mut self.pages else { return self.read_singly().await };
        let has_more = pages.take(&mut self.fetched).await;
        if let Some(newest) = self.fetched.back() {
            self.from = newest.sequence + 1;
        }
        self.fetched.retain(|it| it.sequence <= self.last);
        if pages.is_at_end && self.from > self.may_end_after {
            self.last = self.last.min(self.from - 1);
        }
        if let Err(blocker) = &has_more
            && pages.delivered == 0
        {
            self.failures += weight(blocker);
        }
        // The server fills the next page while the caller works on this one.
        let left = self.last.saturating_add(1).saturating_sub(self.from);
        if !(has_more.is_ok_and(|more| more) && left > 0 && pages.pull(left).is_ok()) {
            self.at_once = 1;
            self.close().await;
        }
        Ok(())
    }

    /// Asks for the next message from each of several sequences at once. Where they are dense each
    /// answer is another message, and it asks for more; where they are sparse, for fewer.
    async fn read_singly(&mut self) -> Result<(), Blocker> {
        let (broker, stream, filter) = (self.broker, &self.stream, &self.filter);
        let need = if self.is_head { Need::HEAD } else { Need::WHOLE };
        let read = |from| broker.read_in_turn(stream, Lookup::Next { filter, from }, need);
        let answers = try_join_all((self.from..=self.last).take(self.at_once).map(read)).await?;
        // What is found after a miss has come since, and others may have come before it.
        let mut found: Vec<StoredMessage> = answers.into_iter().map_while(|it| it).collect();
        let is_at_end = found.len() < self.at_once;
        found.sort_by_key(|it| it.sequence);
        found.dedup_by_key(|it| it.sequence);
        if let Some(newest) = found.last() {
            self.from = newest.sequence + 1;
        }
        found.retain(|it| it.sequence <= self.last);
        if is_at_end {
            self.last = self.last.min(self.from - 1);
        }
        // Beyond a leaf link, a single read may take a reader of its own.
        let cost = if broker.may_be_beyond_leaf() { COST_OF_A_READER } else { 1 };
        let bytes: usize = found.iter().map(|it| it.header_block.len() + it.payload.len()).sum();
        self.spent += cost * found.len() as u64 + (bytes / BYTES_OF_A_READ) as u64;
        self.at_once = (2 * found.len()).clamp(1, broker.reads_at_once());
        self.fetched.extend(found);
        Ok(())
    }
}

impl<'a> Scan<'a> {
    /// `None` if it has to wait its turn.
    async fn open(&self) -> Result<Option<Pages<'a>>, Blocker> {
        let (broker, stream) = (self.broker, &self.stream);
        let Ok(turn) = broker.0.reads.scans.try_acquire() else { return Ok(None) };
        let info = broker.led_stream(stream).await?;
        if info.config.retention != Retention::Limits {
            return Err(BlockerKind::Conflict
                .because("the stream deletes the messages that a consumer reads"));
        }
        let filter = if matches_all(&self.filter, &info) { ">" } else { &self.filter };
        let leader = |cluster: &Option<ClusterInfo>| cluster.as_ref().map(|it| it.leader.clone());
        for _ in 0..TRIES_FOR_THE_LEADER {
            let config = json!({ "ack_policy": "none", "headers_only": self.is_head });
            let start = Lookup::Next { filter, from: self.from };
            let reader = Reader::create(broker, stream, start, config).await?;
            if info.config.num_replicas <= 1
                || leader(&reader.info.cluster) == leader(&info.cluster)
            {
                let mut pages = Pages {
                    reader,
                    asked: (0, 0),
                    delivered: 0,
                    is_stuck: false,
                    is_at_end: false,
                    _turn: turn,
                };
                pages.pull((self.last - self.from).saturating_add(1))?;
                return Ok(Some(pages));
            }
            reader.delete().await;
        }
        Err(BlockerKind::Broker.because("the broker placed no consumer on the stream's leader"))
    }
}

/// For how many failures this counts. Only the broker's own trouble may pass.
fn weight(failure: &Blocker) -> u32 {
    if failure.kind == BlockerKind::Broker { 1 } else { MAX_FAILURES }
}

/// A reader with one pull under way.
struct Pages<'a> {
    reader: Reader<'a>,
    /// That pull's messages and bytes.
    asked: (usize, usize),
    delivered: u64,
    /// The next message is larger than a page.
    is_stuck: bool,
    /// The server had no more to send.
    is_at_end: bool,
    _turn: SemaphorePermit<'a>,
}

impl Pages<'_> {
    fn pull(&mut self, wanted: u64) -> Result<(), Blocker> {
        let size = (3 * self.delivered as usize).clamp(FIRST_PAGE, MAX_PAGE);
        let most = limit(self.reader.info.config.max_batch).unwrap_or(usize::MAX);
        let batch = size.min(most).min(wanted.try_into().unwrap_or(usize::MAX));
        self.asked = if self.is_stuck { (1, 0) } else { (batch, MAX_PAGE_BYTES) };
        self.reader.pull(self.asked.0, self.asked.1)
    }

    /// Adds what the pull brings, up to any that was lost, and returns whether there may be more.
    async fn take(&mut self, page: &mut VecDeque<StoredMessage>) -> Result<bool, Blocker> {
        let (mut messages, mut bytes) = (0, 0);
        self.is_stuck = false;
        // A pull that has used up either amount exactly ends with no status.
        while messages < self.asked.0 && (bytes != self.asked.1 || messages == 0) {
            let received = self.reader.receive().await?;
            let Some(reply) = &received.reply else {
                match received.header_block.strip_prefix(b"NATS/1.0 409 ") {
                    // It is about the pull before.
                    Some(why) if why.starts_with(b"Batch Completed") => continue,
                    Some(why) if why.starts_with(b"Message Size") => {
                        self.is_stuck = messages == 0;
                        return Ok(true);
                    }
                    _ => {
                        let status = received.header_block.get(9..12);
                        self.is_at_end = matches!(status, Some(b"404" | b"408"));
                        return Ok(false);
                    }
                }
            };
            bytes += received.subject.len() + reply.len();
            bytes += received.header_block.len() + received.payload.len();
            match StoredMessage::from_delivery(received) {
                Some((number, message)) if number == self.delivered + 1 => page.push_back(message),
                _ => return Err(BlockerKind::Broker.because("a delivery was lost")),
            }
            messages += 1;
            self.delivered += 1;
        }
        Ok(true)
    }
}

//! Reads a pipeline's latest stored messages. It reads by sequence and makes no consumer, since a
//! work queue would refuse one and an interest stream would keep or drop messages for it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use futures_util::future::try_join_all;

use crate::broker::{Broker, Lookup, StoredMessage};
use crate::config::{Mode, Pipeline};
use crate::model::{Blocker, BlockerKind};

/// What reads may bring at once, if no message is larger than those seen so far. A slow link must
/// carry it before they time out.
const LIKELY_BYTES_AT_ONCE: usize = 1 << 20;
/// Of the messages that the search came across, which then need no second read.
const MAX_KEPT_BYTES: usize = 16 << 20;
/// About what a message takes beside its own bytes.
const OVERHEAD: usize = 200;

pub struct Recent<'a> {
    broker: &'a Broker,
    stream: &'a str,
    filters: Vec<String>,
    /// Oldest first.
    sequences: VecDeque<u64>,
    kept: HashMap<u64, StoredMessage>,
    kept_bytes: usize,
    largest: usize,
}

fn size(message: &StoredMessage) -> usize {
    OVERHEAD + message.subject.len() + message.header_block.len() + message.payload.len()
}

impl<'a> Recent<'a> {
    /// Finds up to `limit` of them.
    pub async fn find(
        broker: &'a Broker,
        name: &str,
        pipeline: &'a Pipeline,
        limit: usize,
    ) -> Result<Self, Blocker> {
        let stream = &pipeline.stream;
        let missing = || BlockerKind::Missing.because(format!("stream {stream} does not exist"));
        let state = broker.stream(stream).await?.ok_or_else(missing)?.state;
        let mut filters: Vec<String> = pipeline.subjects.iter().map(ToString::to_string).collect();
        if pipeline.mode == Mode::Adopt
            && let Some(consumer) = broker.consumer(stream, pipeline.consumer(name)).await?
        {
            filters = consumer.config.filters();
        }
        filters.extend(filters.is_empty().then(|| ">".into()));
        let (sequences, kept) = Default::default();
        let mut recent =
            Self { broker, stream, filters, sequences, kept, kept_bytes: 0, largest: OVERHEAD };

        // The broker searches only forwards. So step back in spans that grow while they are empty, and
        // read one only if it cannot hold far more than is wanted.
        let (first, mut end, mut span) =
            (state.first_seq.max(1), state.last_seq.saturating_add(1), limit as u64);
        let mut newest_first = Vec::new();
        while end > first && newest_first.len() < limit {
            let start = end.saturating_sub(span).max(first);
            match recent.first_in(&(start..end)).await? {
                None => (end, span) = (start, span.saturating_mul(2)),
                Some(found) if end - found.sequence > limit as u64 => {
                    span = (end - found.sequence).div_ceil(2);
                }
                Some(found) => {
                    newest_first.extend(recent.search_on(found, end).await?.into_iter().rev());
                    end = start;
                }
            }
        }
        recent.sequences = newest_first.into_iter().take(limit).rev().collect();
        Ok(recent)
    }

    /// Gives them oldest first.
    pub async fn next(&mut self) -> Result<Option<StoredMessage>, Blocker> {
        while let Some(&sequence) = self.sequences.front() {
            if let Some(message) = self.kept.remove(&sequence) {
                self.sequences.pop_front();
                return Ok(Some(message));
            }
            let wanted: Vec<u64> =
                self.sequences.drain(..self.reads_at_once().min(self.sequences.len())).collect();
            let reads = wanted.iter().map(|sequence| {
                self.broker.stored_message(self.stream, Lookup::Sequence(*sequence))
            });
            // A work queue may have handed some out since.
            for message in try_join_all(reads).await?.into_iter().flatten().rev() {
                self.sequences.push_front(message.sequence);
                self.kept.insert(message.sequence, message);
            }
        }
        Ok(None)
    }

    fn reads_at_once(&self) -> usize {
        (LIKELY_BYTES_AT_ONCE / self.largest).clamp(1, self.broker.reads_at_once())
    }

    fn searches_at_once(&self) -> usize {
        (self.reads_at_once() / self.filters.len()).max(1)
    }

    async fn first_in(&self, range: &Range<u64>) -> Result<Option<StoredMessage>, Blocker> {
        let reads = self.filters.iter().map(|filter| {
            self.broker.stored_message(self.stream, Lookup::Next { filter, from: range.start })
        });
        let found = try_join_all(reads).await?.into_iter().flatten();
        Ok(found.filter(|it| range.contains(&it.sequence)).min_by_key(|it| it.sequence))
    }

    /// The sequence of `first` and of each later message before `end`, in order. Each read needs the
    /// one before it, so a range that has messages is split, and its parts are searched side by side.
    async fn search_on(&mut self, first: StoredMessage, end: u64) -> Result<Vec<u64>, Blocker> {
        let (mut sequences, mut finds) = (Vec::new(), vec![(first, end)]);
        let mut ranges = VecDeque::new();
        loop {
            for (message, end) in finds {
                let start = message.sequence.saturating_add(1);
                sequences.push(message.sequence);
                self.keep(message);
                let has_room = ranges.len() < self.searches_at_once();
                let middle = if has_room { start.midpoint(end) } else { end };
                ranges.extend([start..middle, middle..end].into_iter().filter(|it| !it.is_empty()));
            }
            if ranges.is_empty() {
                sequences.sort_unstable();
                return Ok(sequences);
            }
            let wave: Vec<_> = ranges.drain(..self.searches_at_once().min(ranges.len())).collect();
            let found = try_join_all(wave.iter().map(|range| self.first_in(range))).await?;
            finds =
                found.into_iter().zip(wave).filter_map(|(it, of)| Some((it?, of.end))).collect();
        }
    }

    fn keep(&mut self, message: StoredMessage) {
        self.largest = self.largest.max(size(&message));
        if self.kept_bytes + size(&message) <= MAX_KEPT_BYTES {
            self.kept_bytes += size(&message);
            self.kept.insert(message.sequence, message);
        }
    }
}

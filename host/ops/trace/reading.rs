//! Goes through streams for a trace: it tells of its progress, and ends when it is told to.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Progress, Tracer};
use crate::broker::{Scan, StoredMessage, StreamInfo};
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, ReadError, Store};
use crate::model::{Blocker, BlockerKind, clock, subject};

/// How far the clocks of two servers may be apart.
const SKEW: Duration = Duration::from_secs(2);
const TELL_EVERY: Duration = Duration::from_millis(100);
/// The console serves its pages on the same thread.
const TURN: Duration = Duration::from_millis(5);

/// The earliest time that another stream can give to something that followed this time.
pub fn earliest(time: Timestamp) -> Timestamp {
    time.checked_sub(SKEW).unwrap_or(time)
}

/// No message of the stream, whether it is still there or not, was stored after this.
pub fn latest(StreamInfo { state, .. }: &StreamInfo) -> Timestamp {
    if state.last_ts > Timestamp::UNIX_EPOCH { state.last_ts } else { Timestamp::MAX }
}

/// Whether a message that was stored from this time on may have left the stream.
pub fn may_have_lost(stream: &StreamInfo, since: Timestamp) -> bool {
    let state = &stream.state;
    let at_front = state.first_seq > 1 && (state.messages == 0 || state.first_ts >= since);
    state.last_seq > state.messages
        && latest(stream) >= since
        && (at_front || state.num_deleted > 0)
}

pub struct Reading<'a> {
    tracer: Tracer<'a>,
    scan: Scan<'a>,
    range: (u64, u64),
    progress: Progress,
    tell_at: Instant,
    yield_at: Instant,
}

impl Reading<'_> {
    /// Being stopped is a failure, since what is left unread may have mattered.
    pub async fn next(&mut self) -> Result<Option<StoredMessage>, Blocker> {
        if let Err(stopped) = self.tracer.go_on() {
            self.close().await;
            return Err(stopped);
        }
        let now = clock::now();
        if now >= self.yield_at {
            tokio::task::yield_now().await;
            self.yield_at = clock::now() + TURN;
        }
        let Some(stored) = self.scan.next().await? else { return Ok(None) };
        if now >= self.tell_at {
            let (first, last) = self.range;
            self.progress.share =
                stored.sequence.saturating_sub(first) as f64 / (last - first + 1) as f64;
            self.tell_at = clock::now() + TELL_EVERY;
            (self.tracer.watch)(self.progress.clone());
        }
        self.progress.read += 1;
        Ok(Some(stored))
    }

    pub async fn close(&mut self) {
        Box::pin(self.scan.close()).await;
    }
}

impl<'a> Tracer<'a> {
    pub(super) fn go_on(self) -> Result<(), Blocker> {
        match self.stop.is_cancelled() {
            true => Err(BlockerKind::Broker.because("the search was stopped")),
            false => Ok(()),
        }
    }

    pub(super) fn read(
        self,
        stream: &str,
        filter: &str,
        range: (u64, u64),
        is_head: bool,
    ) -> Reading<'a> {
        Reading {
            tracer: self,
            scan: self.broker.scan(stream, filter, range, is_head),
            range,
            progress: Progress { stream: stream.into(), ..Progress::default() },
            tell_at: clock::now(),
            yield_at: clock::now(),
        }
    }

    /// The sequences of what was stored from this time on.
    pub(super) async fn range(
        self,
        stream: &StreamInfo,
        since: Timestamp,
    ) -> Result<(u64, u64), Blocker> {
        let state = &stream.state;
        if since <= state.first_ts || state.messages == 0 {
            return Ok((state.first_seq.max(1), state.last_seq));
        }
        self.go_on()?;
        Ok((self.broker.first_from(stream, since).await?, state.last_seq))
    }

    /// A stream that Caddis makes when it first needs it.
    pub(super) async fn own_stream(self, name: &str) -> Result<Option<StreamInfo>, Blocker> {
        match self.broker.led_stream(name).await {
            Err(blocker) if blocker.kind == BlockerKind::Missing => Ok(None),
            found => found.map(Some),
        }
    }

    /// `None` for what is no letter, or is a damaged one.
    pub(super) async fn letter(
        self,
        stored: &StoredMessage,
        detail: Detail,
    ) -> Result<Option<DeadLetter>, Blocker> {
        let store = Store { broker: self.broker, namespace: &self.config.namespace };
        match store.read(stored, detail).await {
            Err(ReadError::Broker(blocker)) => Err(blocker),
            read => Ok(read.ok().flatten()),
        }
    }

    /// Shows `visit` a range of the stream's messages, until it returns false. If some may have gone
    /// `since`, it goes on with the copies in dead letters, for which the flag is set.
    pub(super) async fn each_message(
        self,
        stream: &StreamInfo,
        filter: &str,
        range: (u64, u64),
        since: Timestamp,
        mut visit: impl FnMut(StoredMessage, bool) -> bool + Send,
    ) -> Result<(), Blocker> {
        let mut reading = self.read(&stream.config.name, filter, range, false);
        while let Some(stored) = reading.next().await? {
            if !visit(stored, false) {
                reading.close().await;
                return Ok(());
            }
        }
        if !may_have_lost(stream, since) {
            return Ok(());
        }
        let visit = |copy: StoredMessage| {
            copy.stored_at < since || !subject::covers(filter, &copy.subject) || visit(copy, true)
        };
        self.each_copy(stream, since, |_| true, visit).await
    }

    /// Likewise for the stream's messages that are in dead letters or replays.
    pub(super) async fn each_copy(
        self,
        source: &StreamInfo,
        since: Timestamp,
        is_wanted: impl Fn(u64) -> bool + Send,
        mut visit: impl FnMut(StoredMessage) -> bool + Send,
    ) -> Result<(), Blocker> {
        let (name, namespace) = (&source.config.name, &self.config.namespace);
        if !self.config.pipelines.values().any(|pipeline| *pipeline.stream == **name) {
            return Ok(());
        }
        for keeper in [namespace.dead_letter_stream(), namespace.replay_stream()] {
            let Some(stream) = self.own_stream(&keeper).await? else { continue };
            let range = self.range(&stream, earliest(since)).await?;
            let mut reading = self.read(&keeper, ">", range, false);
            while let Some(stored) = reading.next().await? {
                let position =
                    self.letter(&stored, Detail::Summary).await?.and_then(|it| it.position);
                // In an earlier stream of this name, the same sequences were other messages.
                let Some(position) = position.filter(|it| {
                    *it.stream == **name
                        && it.stored_at() >= source.created
                        && is_wanted(it.sequence)
                }) else {
                    continue;
                };
                let Some(letter) = self.letter(&stored, Detail::Whole).await? else { continue };
                let copy = StoredMessage {
                    sequence: position.sequence,
                    stored_at: position.stored_at(),
                    subject: letter.subject_text(),
                    header_block: letter.header_block,
                    payload: letter.payload,
                };
                if !visit(copy) {
                    reading.close().await;
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

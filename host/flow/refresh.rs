//! When to look at the broker's state, and what follows from it.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::backlog::Backlog;
use super::held::{Custody, Entry};
use super::io::Asker;
use super::shard::{Drain, Phase, Reason, Stage};
use super::{Change, Depth, Event, Flow, Found, Lookup, Output, Role};
use crate::model::{
    Blocker, BlockerKind, ConsumerSnapshot, Snapshot, Source, StreamSnapshot, Undelivered,
};

const AT_MOST_EVERY: Duration = Duration::from_millis(200);
const WHEN_BUSY: Duration = Duration::from_secs(1);
const WHEN_IDLE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Refresher {
    /// When the latest snapshot was asked for.
    pub seen_at: Option<Instant>,
    /// Why the last look failed.
    pub trouble: Option<Blocker>,
    /// Why the broker sends nothing new, although it answers pulls as usual.
    pub stall: Option<Blocker>,
    /// Whether the host was nearly full of a few keys at the last snapshot.
    pub was_crowded: bool,
    wanted: Option<Depth>,
    asked_at: Option<Instant>,
    answered_at: Option<Instant>,
    /// Whether messages have been held since the last look began.
    was_busy: bool,
    stream_created: Option<Timestamp>,
}

impl Refresher {
    /// Asks for a look soon.
    pub fn request(&mut self, depth: Depth) {
        self.wanted = self.wanted.max(Some(depth));
    }
}

impl Flow {
    pub(super) fn refresh_at(&self) -> Option<Instant> {
        let (refresher, phase) = (&self.refresher, self.shard.phase);
        // A look would make an ephemeral consumer again.
        let is_ending = phase == Phase::Stopped
            || matches!(phase, Phase::Draining(Drain { reason: Reason::Stop, stage }) if stage > Stage::Finishing);
        if refresher.asked_at.is_some() || is_ending {
            return None;
        }
        let is_awaited = match phase {
            Phase::TakingOver(since) => refresher.seen_at < Some(since),
            Phase::Running => self.shard.ownership.catching_up_since().is_some(),
            _ => false,
        } || self.shard.link.is_open() && !self.shard.link.can_settle();
        let is_busy = refresher.was_busy
            || refresher.trouble.is_some()
            || self.pull_trouble().is_some()
            || self.shard.consumer(Source::Stream).is_some_and(|it| it.pending + it.backlog > 0)
            // No delivery tells a paused host that a backlog has begun.
            || phase == Phase::Paused;
        let pause = match is_busy {
            _ if refresher.wanted.is_some() || is_awaited => AT_MOST_EVERY,
            true => WHEN_BUSY,
            false => WHEN_IDLE,
        };
        Some(refresher.answered_at.map_or(self.port.now, |at| at + pause))
    }

    pub(super) fn refresh(&mut self) {
        let holds_any = self.held.inputs().messages > 0;
        self.refresher.was_busy |= holds_any;
        if self.refresh_at().is_none_or(|at| self.port.now < at) {
            return;
        }
        // Whatever blocks the pipeline may be something deleted, which a full look makes again.
        let blockers = [self.held.blocker(), self.outbox.blocker(), self.hand_backs.blocker()];
        let blockers = blockers.into_iter().chain([self.dispatcher.blocker(self.port.now)]);
        let blockers = blockers.chain([self.parking_trouble()]);
        let is_mendable = blockers.flatten().any(|blocker| blocker.kind != BlockerKind::Broker);
        if is_mendable || self.pull_trouble().is_some() {
            self.refresher.request(Depth::Full);
        }
        let refresher = &mut self.refresher;
        let depth = refresher.wanted.take().unwrap_or(Depth::Quick);
        let is_busy = std::mem::replace(&mut refresher.was_busy, holds_any);
        refresher.asked_at = Some(self.port.now);
        self.port.look_up(Asker::Refresher, Lookup::Snapshot { depth, is_busy });
    }

    pub(super) fn on_refresh(&mut self, found: Result<Found, Blocker>) {
        let Some(asked_at) = self.refresher.asked_at.take() else { return };
        self.refresher.answered_at = Some(self.port.now);
        match found {
            Ok(Found::Snapshot(snapshot)) => self.on_snapshot(*snapshot, asked_at),
            Ok(_) => {}
            Err(blocker) => {
                // Pulls may work while the API does not.
                for source in Source::ALL {
                    self.shard.origin_mut(source).may_pull &= blocker.kind == BlockerKind::Broker;
                }
                // A stream that deletes from its middle blocks the pipeline, and gives no snapshot
                // to say what a deletion has settled.
                let is_refused = blocker.kind != BlockerKind::Broker;
                if let Some((sequence, _)) = self.deletions.announced.take_if(|_| is_refused) {
                    self.note_settled(sequence);
                }
                if is_refused {
                    self.records.clear_cache();
                }
                self.refresher.trouble = Some(blocker);
            }
        }
    }

    fn on_snapshot(&mut self, snapshot: Snapshot, asked_at: Instant) {
        let now = self.port.now;
        self.refresher.trouble = None;
        self.deletions.announced.take_if(|(_, at)| *at <= asked_at);
        self.refresher.seen_at = Some(asked_at);
        self.shard.link.on_snapshot(asked_at);
        self.shard.link.forget_old_denial(self.settings.pipeline.ack_wait.0, now);
        if self.shard.is_paused.replace(snapshot.is_paused).unwrap_or(false) != snapshot.is_paused
            && self.shard.stopping.is_none()
        {
            let change = if snapshot.is_paused { Change::Paused } else { Change::Resumed };
            self.port.push(Output::Log(change));
        }
        self.end.copied_to = snapshot.copied_to;
        if let Some(keys) = self.shard.order.keys() {
            keys.follow_pauses(&snapshot.paused_keys);
        }
        if self.sizes != snapshot.sizes {
            self.sizes = snapshot.sizes;
            self.routes.learn_readers(&self.sizes);
            self.port.push(Output::Sizes(self.sizes.clone()));
        }
        if let Some(stream) = &snapshot.stream {
            self.held.max_reread = stream.max_reread;
        }
        self.upkeep.is_in_domain =
            snapshot.domain.as_ref().is_some_and(|domain| !domain.is_empty());
        self.routes.follow(snapshot.domain, snapshot.outputs, &self.settings);
        self.timers.follow_room(
            snapshot.timer_room,
            self.settings.pipeline.timer_shares(),
            asked_at,
        );
        let created = snapshot.stream_created;
        if self.refresher.stream_created.replace(created).is_some_and(|before| before != created) {
            self.backlog = Backlog::default();
            self.on_stream_replaced(
                Source::Stream,
                created.as_nanosecond().try_into().unwrap_or(0),
            );
        }
        for (source, as_read) in snapshot.consumers {
            let consumer = self.in_strides(source, &as_read);
            let before = self.follow_consumer(source, consumer.clone());
            if source == Source::Stream {
                if before.is_none() {
                    self.backlog.restart();
                }
                if let Some(stream) = snapshot.stream {
                    let mut undelivered = self.backlog.count(&stream, &as_read);
                    // Other partitions' acks delete from the queue, and it evicts nothing.
                    if matches!(self.settings.role, Role::Partition(_)) {
                        undelivered.possible = 0;
                    }
                    if undelivered != Undelivered::default() {
                        self.port.push(Output::Report(Event::Undelivered(undelivered)));
                    }
                    self.follow_waves(&stream, &as_read, asked_at);
                    let first_sequence = stream.first_sequence.saturating_mul(self.stride(source));
                    let stream = StreamSnapshot { first_sequence, ..stream };
                    self.find_deletions(stream, &consumer, asked_at);
                }
                self.note_settled(consumer.floor);
                self.count_pending(&consumer, asked_at);
                let opened = self.as_opened(&consumer);
                self.follow_frontier(&opened);
                self.find_stall(before.as_ref(), &opened);
                self.suspect_gaps(&as_read);
            }
        }
        self.shard.follow_consumers(&self.settings.pipeline);
    }

    /// Returns the consumer as it was seen before, if it is the same one.
    fn follow_consumer(
        &mut self,
        source: Source,
        mut consumer: ConsumerSnapshot,
    ) -> Option<ConsumerSnapshot> {
        let origin = self.shard.origin_mut(source);
        // What wider filters brought may still be held, or come again.
        let earlier = || origin.consumer.as_ref()?.widened_filters.clone();
        consumer.widened_filters = consumer.widened_filters.or_else(earlier);
        origin.may_pull = true;
        let before = origin.consumer.replace(consumer.clone());
        if before
            .as_ref()
            .is_some_and(|it| it.name == consumer.name && consumer.was_created_at(it.created))
        {
            return before;
        }
        if before.is_some() {
            self.void_acks(source);
        }
        self.shard.acks(source).forget_consumer();
        if source == Source::Stream {
            self.begin_catch_up(&consumer);
        }
        None
    }

    pub(super) fn begin_catch_up(&mut self, consumer: &ConsumerSnapshot) {
        self.shard.order.begin_reading(consumer);
        let Some(catch_up) = self.shard.ownership.catch_up() else { return };
        let is_from_an_earlier_consumer = |entry: &Entry| {
            entry.key.source == Source::Stream
                && entry.custody == Custody::Broker
                && entry.ack.is_none()
        };
        match self.held.iter().any(|(_, entry)| is_from_an_earlier_consumer(entry)) {
            true => catch_up.begin_again(consumer, self.port.now),
            false => catch_up.begin(consumer, self.port.now),
        }
    }

    fn count_pending(&mut self, consumer: &ConsumerSnapshot, asked_at: Instant) {
        let Some(catch_up) = self.shard.ownership.catch_up() else { return };
        let held = self.held.iter().filter(|(_, entry)| {
            entry.key.source == Source::Stream
                && (consumer.floor.saturating_add(1)..=consumer.reached)
                    .contains(&entry.key.sequence)
                && entry.custody == Custody::Broker
                && entry.has_own_ack()
        });
        catch_up.on_consumer_info(consumer, asked_at, || held.count() as u64);
    }
}

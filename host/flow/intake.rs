//! Asks for as many messages as there is room for, and keeps their ack deadlines ahead.

use std::time::{Duration, Instant};

use super::copier::Copier;
use super::held::{Custody, Entry, Kind, State};
use super::shard::{Drain, Listening, Order, Phase, Stage};
use super::{Budget, Change, Depth, Event, Flow, Output};
use crate::model::{Amount, Delivery, LinkEvent, PullSlot, PullStatus, Source};

/// The most replays or advisories that are on their way to a call at once.
const MAX_SIDE_PULL: usize = 256;
const MAX_TIMER_PULL: usize = 1_024;
const CATCH_UP_PULL: usize = 1_000;

impl Flow {
    pub(super) fn on_link(&mut self, event: LinkEvent) {
        let now = self.port.now;
        match event {
            LinkEvent::Delivered { slot, bytes, delivery } => {
                self.on_delivery(slot, bytes, delivery)
            }
            LinkEvent::Status { slot, serial, status } => self.on_status(slot, serial, &status),
            LinkEvent::Opened { max_payload } => {
                let has_old_acks = self.held.iter().any(|(_, entry)| entry.ack.is_some());
                self.shard.link.opened(max_payload, has_old_acks, now);
                self.follow_sizes();
                self.renew(Duration::ZERO);
                if has_old_acks {
                    self.refresher.request(Depth::Quick);
                }
            }
            LinkEvent::Lost(blocker) => {
                self.shard.link.lose(blocker, now);
                self.shard.forget_pulls();
                self.shard.ownership.require_catch_up(now);
            }
            LinkEvent::Flushed => {
                self.shard.link.on_flushed();
                let is_flushed = self.shard.link.is_flushed();
                let core = self.shard.origin_mut(Source::Core);
                if is_flushed && core.listening == Listening::Asked {
                    core.listening = Listening::Yes;
                    core.trouble = None;
                }
            }
            LinkEvent::DeniedInLane(..) => {}
            LinkEvent::Denied(None, blocker) => self.shard.link.deny_acks(blocker, now),
            LinkEvent::Denied(Some(source), blocker) => {
                let origin = self.shard.origin_mut(source);
                origin.forget_pulls();
                origin.refuse(blocker, now);
            }
        }
    }

    fn on_delivery(&mut self, slot: PullSlot, bytes: usize, mut delivery: Delivery) {
        let now = self.port.now;
        delivery.key.sequence = delivery.key.sequence.saturating_mul(self.stride(slot.source));
        self.shard.link.delivered_at = Some(now);
        self.shard.origin_mut(slot.source).on_delivery(slot.index, bytes, now);
        if let Some(ack) = &delivery.ack
            && ack.deliveries > 1
            && slot.source == Source::Stream
        {
            self.backlog.on_redelivery(ack.number);
        }
        let is_taking = matches!(
            self.shard.phase,
            Phase::Running
                | Phase::Draining(Drain { stage: Stage::Quieting(..) | Stage::Unsubscribing, .. })
        ) && self.shard.ownership.may_be_active();
        let (inputs, total) = (self.held.inputs(), self.held.budget.total);
        // A source beside the stream has a share of its own, which a full host still takes.
        let is_full = inputs.bytes >= total.bytes
            && (slot.source == Source::Stream
                || self.held.total_of(slot.source).bytes >= total.bytes / 4);
        if slot.source == Source::Core {
            if !is_taking
                || inputs.messages >= total.messages
                || inputs.bytes + bytes > total.bytes / 2
            {
                return self.port.push(Output::Report(Event::Shed));
            }
        } else if !self.shard.origin(slot.source).acks.needs_handle() {
            delivery.ack = None;
        } else if !is_taking || is_full || inputs.messages >= 3 * total.messages {
            // No pull that this host knows of asked for it. It comes again after its ack deadline.
            return;
        }
        if let Some(ack) = delivery.ack.as_ref().filter(|_| slot.source == Source::Stream) {
            let ack_wait = self.shard.ack_wait;
            if let Some(catch_up) = self.shard.ownership.catch_up() {
                catch_up.on_delivery(delivery.key.sequence, ack.number, ack_wait, now);
            }
        }
        self.admit(delivery);
    }

    fn on_status(
        &mut self,
        PullSlot { source, index }: PullSlot,
        serial: u64,
        status: &PullStatus,
    ) {
        let origin = self.shard.origin_mut(source);
        if !origin.on_status(index, serial, status, self.port.now) {
            return;
        }
        if let Some(share) = &mut self.share {
            share.on_status(status);
        }
        match status {
            PullStatus::TooLarge => return self.follow_sizes(),
            PullStatus::Unserved(_) => {}
            PullStatus::ConsumerDeleted => {
                if let Some(gone) = origin.consumer.take() {
                    self.port.push(Output::Log(Change::ConsumerDeleted(gone.name.name.clone())));
                    self.void_acks(source);
                }
            }
            _ => return,
        }
        if source == Source::Stream {
            self.shard.ownership.require_catch_up(self.port.now);
        }
        self.refresher.request(Depth::Full);
    }

    pub(super) fn follow_sizes(&mut self) {
        let outgrown = self.shard.origins().map(|origin| 2 * origin.outgrown);
        self.held.budget =
            Budget::new(&self.settings, outgrown.fold(self.shard.link.max_payload, usize::max));
        if let Some(share) = &self.share {
            self.held.budget.total.bytes = self.held.budget.total.bytes.max(share.total());
        }
    }

    /// Whether messages can be asked for, though an outage or the budget may leave no room.
    fn may_pull(&self) -> bool {
        self.shard.phase == Phase::Running
            && self.shard.link.is_open()
            && self.upkeep.allows_pulls()
            && self.outbox.blocker().is_none()
            && self.held.blocker().is_none()
    }

    /// Whether a message that the broker has due would soon be handled.
    pub(super) fn takes_messages(&self) -> bool {
        self.may_pull() && !self.dispatcher.outages.is_paused()
    }

    pub(super) fn pull(&mut self) {
        let now = self.port.now;
        self.dispatcher.window.advance(now);
        self.listen();
        let capacity = match &self.copier {
            Some(copier) => copier.capacity(),
            None => self.dispatcher.call_capacity(&self.held),
        };
        let may_pull = self.may_pull();
        for source in [Source::Stream, Source::Replay, Source::Advisory, Source::Timer] {
            self.shard.origin_mut(source).expire(now);
            let origin = self.shard.origin(source);
            // Timers come due in crowds, and many need no call.
            let capacity = match source {
                Source::Timer => MAX_TIMER_PULL.min(self.held.budget.total.messages / 4),
                Source::Stream => capacity,
                _ => capacity.min(MAX_SIDE_PULL),
            };
            let each = if source == Source::Stream { self.unopened.usual_size() } else { 1 };
            let amount = match source {
                _ if !may_pull || !origin.can_pull() => None,
                Source::Stream => self.stream_pull_size(origin.asked(), capacity, each),
                _ if origin.asked().messages == 0 => self.side_pull_size(source, capacity),
                _ => None,
            };
            if let Some((amount, longest)) = amount.and_then(|it| self.fit_pull(source, it)) {
                let capacity = capacity.div_ceil(each);
                self.shard.origin_mut(source).pull(amount, capacity, longest, &mut self.port);
            }
        }
        let (is_pulling, ack_wait) =
            (self.shard.origin(Source::Stream).asked().messages > 0, self.shard.ack_wait);
        if let Some(catch_up) = self.shard.ownership.catch_up() {
            catch_up.note_pulling(is_pulling, now, ack_wait);
        }
    }

    /// No queued message starts before the host has caught up, so they must not keep it from that.
    fn make_room_to_catch_up(&mut self) {
        let is_stuck = self.shard.ownership.catching_up_since().is_some()
            && self.held.unfinished() == 0
            && self.pull_size(Amount::default(), 0).is_none();
        if is_stuck {
            for slot in self.held.select(|it| it.state() == State::Queued && !it.is_stub()) {
                self.held.drop_any_payload(slot);
            }
            // Last copies cannot be read again, nor run out of turn. Unfinished ones become dead letters.
            if self.pull_size(Amount::default(), 0).is_none() {
                let is_in_the_way = |it: &Entry| {
                    matches!(it.state(), State::Queued | State::Unacked)
                        && matches!(it.custody, Custody::Host { .. })
                };
                for slot in self.held.select(is_in_the_way) {
                    self.abandon(slot);
                }
            }
        }
    }

    fn listen(&mut self) {
        let may_listen = self.shard.phase == Phase::Running && self.shard.link.is_open();
        let core = self.shard.origin_mut(Source::Core);
        core.expire(self.port.now);
        if may_listen && core.listening == Listening::Wanted && !core.is_resting() {
            core.listening = Listening::Asked;
            self.port.push(Output::Listen);
            self.shard.link.flush(&mut self.port);
        }
    }

    /// A delivery is likely to bring `each` messages.
    fn stream_pull_size(&self, asked: Amount, capacity: usize, each: usize) -> Option<Amount> {
        if self.shard.ownership.catching_up_since().is_some() {
            return self.pull_size(asked, capacity);
        }
        let asked = Amount { messages: asked.messages * each, ..asked };
        let pull = self.pull_size(asked, capacity).filter(|_| self.unopened.is_empty())?;
        Some(Amount { messages: pull.messages.div_ceil(each), ..pull })
    }

    fn pull_size(&self, asked: Amount, capacity: usize) -> Option<Amount> {
        let (budget, inputs, outages) =
            (self.held.budget, self.held.inputs(), &self.dispatcher.outages);
        if self.shard.ownership.catching_up_since().is_some() {
            // The missing messages come only to an open pull, however many others come first.
            let bytes = self.held.total_of(Source::Stream).bytes;
            budget.pull(CATCH_UP_PULL, Amount { messages: 0, bytes } + asked)
        } else if outages.is_paused() {
            let untried =
                self.dispatcher.untried() + self.held.count(&[Kind::Unfetched, Kind::Preparing]);
            budget
                .pull(outages.lookahead().saturating_sub(untried + asked.messages), inputs + asked)
        } else if let Some(keys) = self.shard.order.as_keys() {
            self.keys_pull(keys, asked, capacity)
        } else {
            let queued = match &self.shard.order {
                _ if self.copier.is_some() => Copier::backlog(&self.held),
                Order::ByKey(queues) => queues.soon_called(&self.held, capacity),
                Order::Any | Order::Strict | Order::InTurns(_) => 0,
            };
            self.dispatcher.window.demand(capacity, &self.held, queued, asked)
        }
    }

    /// A source beside the stream has a share of its own, so that it does not starve behind a backlog.
    fn side_pull_size(&self, source: Source, most: usize) -> Option<Amount> {
        let (budget, held) = (self.held.budget, self.held.total_of(source));
        let waiting =
            self.held.amount_of(source, &[Kind::Queued, Kind::Behind, Kind::Delayed]).messages;
        let busy = held.messages - waiting;
        let has_room = busy <= most / 2
            && held.bytes < budget.total.bytes / 8
            && self.held.inputs().messages < 2 * budget.total.messages;
        has_room.then(|| Amount { messages: most - busy, bytes: budget.largest_message })
    }

    pub(super) fn sweep_at(&self) -> Option<Instant> {
        let every =
            (self.shard.ack_wait / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
        (self.held.total() != Amount::default()).then(|| self.shard.swept_at + every)
    }

    /// Renews each ack deadline after about a third of it, which leaves time for a second try.
    pub(super) fn sweep(&mut self) {
        if self.sweep_at().is_none_or(|at| self.port.now >= at) {
            self.shard.swept_at = self.port.now;
            self.renew(self.shard.ack_wait / 3);
            self.expire_writes();
            self.make_room_to_catch_up();
            self.hand_backs.found_none_to_shed = false;
        }
    }

    pub(super) fn renew(&mut self, older_than: Duration) {
        let (now, is_open) = (self.port.now, self.shard.link.is_open());
        for (slot, entry) in
            self.held.iter_mut().filter(|(_, it)| now >= it.renewed_at + older_than)
        {
            entry.renewed_at = now;
            if let Some(ack) = entry.ack.as_ref().filter(|_| is_open && entry.has_own_ack()) {
                self.port.push(Output::Ack(ack.in_progress()));
            }
            if let Some(claim) = &mut entry.claim {
                claim.renew(slot, &mut self.port);
            }
        }
    }
}

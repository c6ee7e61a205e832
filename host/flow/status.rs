//! What a pipeline says of itself: its state, and the one blocker that explains the others.

use std::sync::LazyLock;
use std::time::Duration;

use super::held::Kind;
use super::shard::{Drain, Listening, Order, Phase, Reason, Stage, Standing};
use super::{Flow, Status};
use crate::model::{Amount, Blocker, BlockerKind, ConsumerSnapshot, Source, State};

/// A catch-up that takes longer than this is a blocker.
const QUICK_CATCH_UP: Duration = Duration::from_secs(2);

static CATCHING_UP: LazyLock<Blocker> = LazyLock::new(|| {
    BlockerKind::Takeover.because(
        "to keep order, this host must first receive every unacked message, and waits up to ack_wait for those that were delivered \
         elsewhere; if this lasts, another worker is pulling from the consumer",
    )
});

impl Flow {
    pub(super) fn status(&self) -> Status {
        Status {
            state: self.state(),
            blocker: self.blocker().cloned(),
            held: self.held.total() + Amount { messages: 0, bytes: self.records.bytes },
            keys: self.shard.order.as_keys().map(|keys| keys.status()),
            room_for_outputs: self.held.budget.room_for_outputs(self.held.write_bytes),
        }
    }

    fn state(&self) -> State {
        let standing = self.shard.ownership.leadership().map(|it| &it.lease.standing);
        let listening = self.shard.origin(Source::Core).listening;
        match self.shard.phase {
            Phase::Stopped => State::Stopped,
            _ if self.shard.stopping.is_some() => State::Draining,
            Phase::Paused => State::Paused,
            // Only then is it true that a message sent from now on stays in the backlog.
            Phase::Draining(Drain { reason: Reason::Pause, stage })
                if stage >= Stage::Finishing =>
            {
                State::Paused
            }
            Phase::Starting | Phase::Standby if standing == Some(&Standing::Standby) => {
                State::Standby
            }
            Phase::Starting | Phase::Standby => State::Starting,
            Phase::Running if matches!(listening, Listening::Wanted | Listening::Asked) => {
                State::Starting
            }
            Phase::TakingOver(_) | Phase::Running | Phase::Draining(_) => State::Running,
        }
    }

    fn blocker(&self) -> Option<&Blocker> {
        let (now, shard) = (self.port.now, &self.shard);
        let is_running = shard.phase == Phase::Running;
        let catching_up_since = shard.ownership.catching_up_since().filter(|_| is_running);
        let gave_way = shard.ownership.leadership().and_then(|leadership| {
            leadership.gave_way.as_ref().filter(|_| leadership.lease.standing != Standing::Standby)
        });
        (self.refresher.trouble.as_ref())
            .or(self.upkeep.astray())
            .or(self.held.blocker())
            .or(self.outbox.blocker())
            .or(self.copier.as_ref().and_then(|copier| copier.blocker()))
            .or(self.gate.blocker().filter(|_| matches!(shard.phase, Phase::TakingOver(_))))
            .or(self.timers.blocker())
            .or(self.hand_backs.blocker())
            .or(self.parking_trouble())
            .or(shard.link.ack_denial())
            .or(self.dispatcher.blocker(now))
            .or(self.pull_trouble())
            .or(gave_way)
            .or(catching_up_since.filter(|at| now >= *at + QUICK_CATCH_UP).map(|_| &*CATCHING_UP))
            .or(self.refresher.stall.as_ref().filter(|_| is_running))
    }

    pub(super) fn pull_trouble(&self) -> Option<&Blocker> {
        let standing = self.shard.ownership.leadership().map(|it| &it.lease.standing);
        if let Some(Standing::Unknown(Some(blocker))) = standing {
            return Some(blocker);
        }
        let origins = self.shard.origins().filter(|_| self.shard.phase == Phase::Running);
        let lost = self.shard.link.lost().map(|(_, blocker)| blocker);
        lost.or(origins.filter_map(|origin| origin.trouble.as_ref()).next())
    }

    pub(super) fn find_stall(&mut self, before: Option<&ConsumerSnapshot>, now: &ConsumerSnapshot) {
        let crowded = self.crowding_key(now);
        let has_lasted = std::mem::replace(&mut self.refresher.was_crowded, crowded.is_some());
        let is_at_work = self.held.unfinished() + self.held.count(&[Kind::Writing]) > 0
            || self.copier.as_ref().is_some_and(|copier| copier.awaits_room());
        let is_stuck = before.is_some_and(|before| before.reached == now.reached) && !is_at_work;
        let limit = now.max_ack_pending.filter(|most| is_stuck && now.pending >= *most as u64);
        let is_ignored = self.shard.acks(Source::Stream).are_ignored(now.floor);
        self.refresher.stall = match (crowded.filter(|_| has_lasted), limit) {
            _ if now.is_paused => Some(BlockerKind::Conflict.because(
                "the consumer is paused on the broker; `nats consumer resume` ends that",
            )),
            _ if is_ignored => Some(BlockerKind::Conflict.because(
                "the consumer ignores acks, as it does after one that was meant for an earlier consumer \
                 of its name; this ends by itself, or when the consumer is deleted",
            )),
            (Some(crowded), _) => Some(crowded),
            (_, Some(_)) if matches!(self.shard.order, Order::Strict) => Some(BlockerKind::MaxAckPending.because(
                "order is strict, and the pending message waits for a retry or is with another host",
            )),
            (_, Some(most)) => Some(BlockerKind::MaxAckPending.because(format!(
                "max_ack_pending ({most}) is full of messages that wait for a retry or are with other hosts; \
                 new ones are delivered when those are acked, or when it is raised"
            ))),
            _ if is_stuck && now.backlog > 0 && self.is_full() => Some(BlockerKind::MaxAckPending.because(
                "this host is full of messages that wait and cannot be handed back; new ones are delivered when those are acked",
            )),
            _ => None,
        };
    }

    fn is_full(&self) -> bool {
        self.held.budget.pull(1, self.held.inputs()).is_none()
    }

    /// So few keys fill what may be pending that workers are idle, while other keys cannot be read.
    fn crowding_key(&self, consumer: &ConsumerSnapshot) -> Option<Blocker> {
        let Order::ByKey(queues) = &self.shard.order else { return None };
        let (most, settings) = (consumer.max_ack_pending?, &self.settings.pipeline);
        let is_crowded = consumer.backlog > 0
            && (consumer.pending >= (most - most / 10) as u64 || self.is_full())
            && queues.len() < (settings.concurrency * settings.batch_size()).max(2);
        let (length, key) =
            is_crowded.then(|| queues.longest())?.filter(|(length, _)| *length > 1)?;
        let whose = key.map_or("that have no order key".into(), |key| format!("of key `{key}`"));
        Some(BlockerKind::MaxAckPending.because(format!(
            "max_ack_pending ({most}) is full, with {length} messages {whose}, so any other key in the backlog \
             waits behind them; raise max_ack_pending, or choose a key with more values"
        )))
    }
}

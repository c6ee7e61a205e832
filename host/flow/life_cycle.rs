//! Moves a pipeline through its phases: the start, the leader lease, pauses and reloads.
//! `drain.rs` has the stages of a drain.

use std::time::{Duration, Instant};

use super::held::{State, Wait};
use super::shard::{Drain, Phase, Reason, Stage, Stopping};
use super::{Change, Depth, Flow, Output, Settings, Stop};
use crate::model::{Blocker, Source};

/// How long a drain waits for its open pulls to run dry.
const MAX_QUIETING: Duration = Duration::from_secs(2);
/// How long a host that gives way waits for its calls and writes.
pub(super) const GIVE_WAY_WITHIN: Duration = Duration::from_secs(5);

impl Flow {
    pub(super) fn stop(&mut self, cause: Stop) {
        let timeout = self.settings.drain_timeout;
        let shutdown_reserve = (timeout / 5).min(Duration::from_secs(1));
        let exit_at = self.port.now + timeout;
        let stopping = Stopping { cause, give_up_at: exit_at - shutdown_reserve, exit_at };
        self.shard.stopping.get_or_insert(stopping);
        self.outbox.hurry(self.port.now);
    }

    /// Takes up new settings and keeps what it holds. Whatever waits does so under the new ones.
    pub(super) fn reload(&mut self, settings: Settings, has_new_handler: bool) {
        let (now, ack_wait) = (self.port.now, settings.pipeline.ack_wait.0);
        if ack_wait < self.shard.ack_wait {
            // Before the consumer changes, or the older deadlines would pass at once.
            self.shard.ack_wait = ack_wait;
            self.renew(ack_wait / 3);
        }
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.lease.set_term(ack_wait);
        }
        self.backoff.retry = settings.pipeline.retry.clone();
        self.dispatcher.configure(&settings.pipeline, now);
        if let Some(keys) = self.shard.order.keys() {
            keys.configure(&settings.pipeline, has_new_handler, now);
        }
        self.routes.learn(&settings.declared_subjects, &settings);
        self.follow_canary(settings.canary);
        self.settings = settings;
        self.follow_sizes();
        self.refresher.request(Depth::Full);
        if has_new_handler {
            self.rerun_unroutable();
        }
        self.outbox.hurry(now);
        for (until, slot) in self.held.delayed().collect::<Vec<_>>() {
            let Some(entry) = self.held.get(slot) else { continue };
            let State::Delayed(_, why) = entry.state() else { continue };
            let longest = match why {
                Wait::Retry if !has_new_handler => {
                    self.backoff.longest_delay(entry.message.attempt.saturating_sub(1))
                }
                Wait::RetryAfter if !has_new_handler => self.backoff.retry.max_delay.0,
                _ => Duration::ZERO,
            };
            self.held.set_state(slot, State::Delayed(until.min(now + longest), why));
        }
    }

    /// Acts as the leader exactly while the lease is held.
    pub(super) fn follow_lease(&mut self) {
        let now = self.port.now;
        let Some(leadership) = self.shard.ownership.leadership_mut() else { return };
        let (before, until) = (leadership.acting, leadership.lease.held_until(now));
        if before.map(|(_, until)| until) == until {
            return;
        }
        leadership.acting = until.map(|until| (before.map_or(now, |(since, _)| since), until));
        let is_voluntary = leadership.lease.is_releasing();
        self.port.push(Output::Fence(until));
        match (before, until) {
            (None, _) => self.port.push(Output::Log(Change::Active)),
            (_, None) if !is_voluntary => self.depose(),
            _ => {}
        }
    }

    /// Another host may be active, so this one says nothing more about what it held: not even a nak,
    /// which would take a message from that host.
    fn depose(&mut self) {
        self.port.withdraw_work();
        self.give_up_copies();
        self.port.push(Output::Log(Change::Deposed));
        self.dispatcher.abort_calls(&mut self.port);
        self.forget_parked();
        for slot in self.held.select(|_| true) {
            self.abandon(slot);
        }
        self.hand_backs.cancel();
        self.unsubscribe();
        if self.shard.phase != Phase::Stopped {
            self.shard.phase = Phase::Standby;
        }
    }

    pub(super) fn unsubscribe(&mut self) {
        self.shard.forget_pulls();
        self.port.push(Output::Unsubscribe);
        self.shard.link.flush(&mut self.port);
    }

    /// Begins whatever phase the stop, the pause and the lease now call for.
    pub(super) fn follow_goal(&mut self) {
        let (now, shard) = (self.port.now, &self.shard);
        let is_paused = shard.is_paused == Some(true);
        let drain = |reason| {
            let stage = Stage::Quieting(now, now + MAX_QUIETING);
            Phase::Draining(Drain { reason, stage })
        };
        let next = match shard.phase {
            Phase::Stopped => return,
            _ if shard.stopping.is_some_and(|stop| now >= stop.exit_at) => Phase::Stopped,
            Phase::Draining(Drain { stage, .. })
                if shard.stopping.is_some() && stage <= Stage::Finishing =>
            {
                Phase::Draining(Drain { reason: Reason::Stop, stage })
            }
            Phase::Draining(Drain {
                reason: Reason::Pause,
                stage: Stage::Quieting(..) | Stage::Finishing,
            }) if !is_paused => Phase::Running,
            Phase::Draining(_) => return,
            _ if shard.stopping.is_some() => drain(Reason::Stop),
            _ if shard.is_paused.is_none() => Phase::Starting,
            Phase::Running if is_paused => drain(Reason::Pause),
            _ if is_paused => Phase::Paused,
            _ if !shard.ownership.may_be_active() => Phase::Standby,
            Phase::Running => match self.own_trouble().filter(|(at, _)| now >= *at) {
                Some((_, blocker)) => {
                    self.give_way(blocker.clone());
                    drain(Reason::GiveWay(now + GIVE_WAY_WITHIN))
                }
                None => return,
            },
            Phase::TakingOver(since) => self.take_over(since),
            _ if shard.is_exclusive() => self.take_over(now),
            _ => Phase::Running,
        };
        self.enter(next);
    }

    pub(super) fn enter(&mut self, phase: Phase) {
        if matches!((self.shard.phase, phase), (Phase::Running, Phase::Draining(_))) {
            self.shard.drain_began = self.port.now;
        }
        // What follows may be due at once.
        self.has_news |= std::mem::replace(&mut self.shard.phase, phase) != phase;
    }

    fn take_over(&mut self, since: Instant) -> Phase {
        self.shard.link.connect(&mut self.port);
        let is_informed = self.hand_backs.read_since(since) & self.passes_gate(since)
            && self.refresher.seen_at >= Some(since);
        let consumer = self.shard.consumer(Source::Stream).cloned();
        let Some(consumer) = consumer.filter(|_| is_informed && self.shard.link.is_flushed())
        else {
            return Phase::TakingOver(since);
        };
        self.begin_catch_up(&consumer);
        self.records.clear_cache();
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.gave_way = None;
        }
        Phase::Running
    }

    /// A trouble of the leader's that another host may not have, and when it has lasted too long.
    pub(super) fn own_trouble(&self) -> Option<(Instant, &Blocker)> {
        // For a partition, the host judges that.
        let leadership = self.shard.ownership.leadership().filter(|_| self.share.is_none())?;
        let (led_since, _) = leadership.acting.filter(|_| self.shard.phase == Phase::Running)?;
        let writes = self.outbox.lost.as_ref().map(|(since, blocker)| (*since, blocker));
        let troubles = [
            (self.dispatcher.outages.host_fault(), leadership.patience),
            // If the broker is away for all, the lease ends before this.
            (self.shard.link.lost().or(writes), leadership.patience + leadership.lease.term()),
        ];
        let deadlines = troubles.into_iter().filter_map(|(trouble, patience)| {
            trouble.map(|(since, blocker)| (since.max(led_since) + patience, blocker))
        });
        deadlines.min_by_key(|(at, _)| *at)
    }

    fn give_way(&mut self, blocker: Blocker) {
        self.port.push(Output::Log(Change::GivingWay(blocker.clone())));
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.give_way(blocker);
        }
    }
}

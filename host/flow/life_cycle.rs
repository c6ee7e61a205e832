//! Moves a pipeline through its phases: the start, the leader lease, pauses, reloads and drains.

use std::time::{Duration, Instant};

use super::dispatch::Policy;
use super::held::{Custody, Entry, Kind, State, Wait};
use super::io::Asker;
use super::shard::{Drain, Phase, Reason, Stage, Stopping};
use super::steps::{Step, Steps};
use super::{Change, Depth, Flow, Lookup, Output, Settings, Stop};
use crate::model::{Blocker, Settlement, Source};

/// Open pulls have run dry when nothing has come for this long.
const QUIET: Duration = Duration::from_millis(100);
const MAX_QUIETING: Duration = Duration::from_secs(1);
/// How long a host that gives way waits for its calls and writes.
const GIVE_WAY_WITHIN: Duration = Duration::from_secs(5);
/// Once nothing is held, a host does not wait longer than this for a broker that is away.
const LEAVE_WITHIN: Duration = Duration::from_secs(2);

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
        self.routes.learn(&settings.declared_subjects, &settings);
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
        let (before, until) = (leadership.term, leadership.lease.held_until(now));
        if before.map(|(_, until)| until) == until {
            return;
        }
        leadership.term = until.map(|until| (before.map_or(now, |(since, _)| since), until));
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
        self.port.push(Output::Log(Change::Deposed));
        self.dispatcher.abort_calls(&mut self.port);
        for slot in self.held.select(|_| true) {
            self.release(slot, None);
        }
        self.hand_backs.cancel();
        self.unsubscribe();
        if self.shard.phase != Phase::Stopped {
            self.shard.phase = Phase::Standby;
        }
    }

    fn unsubscribe(&mut self) {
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

    fn enter(&mut self, phase: Phase) {
        // What follows may be due at once.
        self.has_news |= std::mem::replace(&mut self.shard.phase, phase) != phase;
    }

    fn take_over(&mut self, since: Instant) -> Phase {
        self.shard.link.connect(&mut self.port);
        let is_informed =
            self.hand_backs.read_since(since) && self.refresher.seen_at >= Some(since);
        let consumer = self.shard.consumer(Source::Stream).cloned();
        let Some(consumer) = consumer.filter(|_| is_informed && self.shard.link.is_flushed())
        else {
            return Phase::TakingOver(since);
        };
        if let Some(catch_up) = self.shard.ownership.catch_up() {
            catch_up.begin(&consumer, self.port.now);
        }
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.gave_way = None;
        }
        Phase::Running
    }

    /// A trouble of the leader's that another host may not have, and when it has lasted too long.
    pub(super) fn own_trouble(&self) -> Option<(Instant, &Blocker)> {
        let leadership = self.shard.ownership.leadership()?;
        let (led_since, _) = leadership.term.filter(|_| self.shard.phase == Phase::Running)?;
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

    /// A drain finishes calls and writes. It does not wait out an outage or a rate, unless a message
    /// that is handed back would be lost.
    pub(super) fn call_policy(&self) -> Policy {
        match self.shard.phase {
            Phase::Running => Policy::All,
            Phase::Draining(Drain { stage, .. })
                if stage <= Stage::Finishing
                    && !(self.dispatcher.holds_back() && self.shard.has_retries) =>
            {
                Policy::Flush
            }
            _ => Policy::None,
        }
    }

    /// Moves a drain on if its stage is over.
    pub(super) fn drain(&mut self) {
        if let Phase::Draining(Drain { reason, stage }) = self.shard.phase
            && let Some(next) = self.after(reason, stage)
        {
            self.enter(next);
        }
    }

    fn after(&mut self, reason: Reason, stage: Stage) -> Option<Phase> {
        let now = self.port.now;
        let is_late = match reason {
            Reason::GiveWay(at) if now >= at => true,
            _ => self.shard.stopping.is_some_and(|stop| now >= stop.give_up_at),
        };
        if let Some(Stopping { give_up_at, exit_at, .. }) = self.shard.stopping {
            self.hand_backs.give_up_by(exit_at - exit_at.saturating_duration_since(give_up_at) / 2);
        }
        let stage = match stage {
            Stage::Quieting(_, latest) => {
                let is_pulling = self.shard.origins().any(|origin| origin.asked().messages > 0);
                let quiet_at =
                    self.shard.link.delivered_at.map_or(now, |at| latest.min(at + QUIET));
                if is_pulling && now < quiet_at && !is_late {
                    Stage::Quieting(quiet_at, latest)
                } else {
                    self.unsubscribe();
                    Stage::Unsubscribing
                }
            }
            Stage::Unsubscribing if self.shard.link.is_flushed() || is_late => Stage::Finishing,
            Stage::Finishing if is_late || !self.is_at_work() && !self.save_last_copies(reason) => {
                self.hand_back_all(reason, is_late);
                Stage::HandingBack
            }
            Stage::HandingBack if !self.hand_backs.is_under_way() => {
                self.shard.link.flush(&mut self.port);
                if let Some(stop) = self.shard.stopping.as_mut().filter(|_| reason == Reason::Stop)
                {
                    stop.exit_at = stop.exit_at.min(now + LEAVE_WITHIN);
                }
                Stage::Flushing
            }
            Stage::Flushing if !self.shard.link.is_flushed() => return None,
            Stage::Flushing if reason == Reason::Pause => return Some(Phase::Paused),
            Stage::Flushing => {
                self.leave(reason);
                Stage::Leaving
            }
            Stage::Leaving => {
                let is_releasing =
                    self.shard.ownership.leadership().is_some_and(|it| it.lease.is_releasing());
                let end = if reason == Reason::Stop { Phase::Stopped } else { Phase::Standby };
                return (!is_releasing && !self.shard.is_ephemeral).then_some(end);
            }
            _ => return None,
        };
        Some(Phase::Draining(Drain { reason, stage }))
    }

    /// Whether anything is under way that a drain waits for.
    fn is_at_work(&self) -> bool {
        // The new settings may be the very cure for writes that cannot be stored.
        let is_reload = self.shard.stopping.is_some_and(|stop| stop.cause == Stop::Reload);
        let awaits_writes = !(is_reload && self.outbox.needs_operator());
        let makes_calls = self.call_policy() != Policy::None;
        let is_awaited = |entry: &Entry| match entry.state() {
            _ if entry.is_pending() && !self.shard.link.can_settle() => true,
            _ if entry.ack.is_none() && !self.shard.has_retries => true,
            State::Delayed(..) | State::Unfetched if !entry.awaits_call() => true,
            State::Ready(_) | State::Unfetched => makes_calls,
            State::Preparing(_) => makes_calls && !entry.has_waited(),
            _ => false,
        };
        self.held.count(&[Kind::Dispatched, Kind::Counting, Kind::Finishing]) > 0
            || self.held.count(&[Kind::Writing]) > 0 && awaits_writes
            || self.hand_backs.is_under_way()
            || self.held.iter().any(|(_, entry)| is_awaited(entry))
    }

    /// A message that the broker would not deliver again becomes a dead letter, unless this host
    /// stays to run it. Returns whether there were any.
    fn save_last_copies(&mut self, reason: Reason) -> bool {
        let must_save = reason != Reason::Pause && !self.shard.is_ephemeral;
        let last_copies = self.held.select(|entry| {
            must_save && matches!(entry.custody, Custody::Host { .. }) && entry.awaits_call()
        });
        for slot in &last_copies {
            self.interrupt(*slot);
            if let Some(entry) = self.held.get_mut(*slot) {
                entry.steps = Steps::of(&[(Step::Fetch, entry.is_stub()), (Step::Reject, true)]);
            }
            self.proceed(*slot);
        }
        self.has_news |= !last_copies.is_empty();
        !last_copies.is_empty()
    }

    fn hand_back_all(&mut self, reason: Reason, is_late: bool) {
        let left = self.held.inputs().messages;
        if is_late && left > 0 {
            self.dispatcher.abort_calls(&mut self.port);
            if reason == Reason::Stop {
                self.port.push(Output::Log(Change::OutOfTime(left)));
            }
        }
        let (now, mut pending) = (self.port.now, Vec::new());
        for slot in self.held.select(|entry| !matches!(entry.state(), State::HandingBack(_))) {
            let Some(entry) = self.held.get(slot) else { continue };
            let delay = match (entry.state(), entry.fate.settlement()) {
                // The next leader starts nothing until it has them all.
                _ if self.shard.is_exclusive() => Duration::ZERO,
                (State::Delayed(until, Wait::RetryAfter | Wait::Retry), _) => {
                    until.saturating_duration_since(now)
                }
                (_, Settlement::Nak(delay)) => delay,
                _ => Duration::ZERO,
            };
            if entry.is_pending() {
                pending.push((slot, delay));
            } else if reason != Reason::Pause || !entry.awaits_call() {
                self.release(slot, None);
            }
        }
        self.hand_back(pending);
    }

    fn leave(&mut self, reason: Reason) {
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.lease.release(reason != Reason::Stop, self.port.now);
            self.follow_lease();
        } else if self.shard.is_ephemeral {
            self.port.look_up(Asker::Leaving, Lookup::DeleteConsumer);
        }
    }
}

//! The stages of a drain: stop taking messages, finish what is under way, and hand back the rest.

use std::sync::Arc;
use std::time::Duration;

use super::dispatch::Policy;
use super::held::{Custody, Entry, Fate, Kind, Slot, State, Wait};
use super::io::Asker;
use super::shard::{Drain, Phase, Reason, Stage, Stopping};
use super::steps::{Step, Steps};
use super::{Change, Depth, Flow, Lookup, Output, Stop};
use crate::model::{Cause, Failure, Settlement, Source};

/// Open pulls have run dry when nothing has come for this long.
const QUIET: Duration = Duration::from_millis(100);
/// Once nothing is held, a host does not wait longer than this for a broker that is away.
pub(super) const LEAVE_WITHIN: Duration = Duration::from_secs(2);

impl Flow {
    /// A drain finishes calls and writes. It does not wait out an outage or a rate, unless a message
    /// that is handed back would be lost. A partition's calls would wait behind others', so it makes none.
    pub(super) fn call_policy(&self) -> Policy {
        match self.shard.phase {
            Phase::Running => Policy::All,
            Phase::Draining(Drain { stage, .. })
                if stage <= Stage::Finishing
                    && self.share.is_none()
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
                // What a server is sending when it reads the unsubscribe goes nowhere, and spends an
                // attempt. A busy server may only seem quiet, so a large pull is left to expire.
                let quiet_at = match self.shard.origins().any(|origin| origin.has_brief_pull()) {
                    true => latest,
                    false => self.shard.link.delivered_at.map_or(now, |at| latest.min(at + QUIET)),
                };
                if is_pulling && now < quiet_at && !is_late {
                    Stage::Quieting(quiet_at, latest)
                } else {
                    self.unsubscribe();
                    Stage::Unsubscribing
                }
            }
            Stage::Unsubscribing if self.shard.link.is_flushed() || is_late => Stage::Finishing,
            Stage::Finishing if is_late || !self.is_at_work() && self.knows_what_is_pending() => {
                self.hand_back_all(reason, is_late);
                Stage::HandingBack
            }
            Stage::HandingBack if self.hand_backs.is_under_way() => return None,
            // The last copies are still being stored. A host that gives way does that as a standby.
            Stage::HandingBack if reason == Reason::Stop && self.held.inputs().messages > 0 => {
                return None;
            }
            Stage::HandingBack => {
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
            _ if entry.can_hand_back() && !self.shard.link.can_settle() => true,
            _ if entry.ack.is_none() && !self.shard.has_retries => true,
            State::Delayed(..) | State::Unfetched if !entry.awaits_call() => true,
            State::Ready(_) | State::Unfetched => makes_calls,
            State::Preparing(_) => makes_calls && !entry.has_waited(),
            _ => false,
        };
        self.held.count(&[Kind::Dispatched, Kind::Counting, Kind::Finishing]) > 0
            || self.held.count(&[Kind::Committing, Kind::Writing]) > 0 && awaits_writes
            || self.hand_backs.is_under_way()
            || self.shard.order.as_keys().is_some_and(|keys| keys.is_saving())
            || self.would_forget_progress()
            || self.held.iter().any(|(_, entry)| is_awaited(entry))
    }

    /// Under `ack = "all"` a deletion may have settled messages that are held, and nak'ing those
    /// would lose them. Only a snapshot tells.
    fn knows_what_is_pending(&mut self) -> bool {
        let is_needed = self.shard.acks(Source::Stream).is_cumulative()
            && self.refresher.seen_at < Some(self.shard.drain_began)
            && self.refresher.trouble.is_none()
            && self.held.iter().any(|(_, entry)| entry.awaits_call());
        if is_needed {
            self.refresher.request(Depth::Quick);
        }
        !is_needed
    }

    fn hand_back_all(&mut self, reason: Reason, is_late: bool) {
        let left = self.held.inputs().messages;
        if is_late && left > 0 {
            self.dispatcher.abort_calls(&mut self.port);
            if reason == Reason::Stop {
                self.port.push(Output::Log(Change::OutOfTime(left)));
            }
        }
        self.forget_parked();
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
            if entry.can_hand_back() {
                pending.push((slot, delay));
                continue;
            }
            // A partition opens its copies in order, so it keeps none that will come again.
            let source = entry.key.source;
            let comes_again = self.delivers_copies(source) && entry.custody == Custody::Broker;
            let is_kept = reason == Reason::Pause && entry.awaits_call() && !comes_again;
            // The broker no longer has it, but may still count it as pending.
            let handle = self.held.get_mut(slot).and_then(|entry| {
                if is_kept {
                    entry.forget_hand_backs();
                }
                entry.ack.take().filter(|_| entry.member().is_none())
            });
            if let Some(ack) = handle.filter(|_| !self.shard.acks(source).is_cumulative()) {
                self.port.push(Output::Ack(ack.settle(Settlement::Ack)));
            }
            match is_kept {
                true => self.queue_again(slot),
                false => self.abandon(slot),
            }
        }
        self.hand_back(pending);
    }

    /// Lets a message go with no word to the broker. If that would lose it, it becomes a dead letter.
    pub(super) fn abandon(&mut self, slot: Slot) {
        self.open_last_copy(slot).into_iter().for_each(|member| self.abandon(member));
        let is_private = self.held.get(slot).is_some_and(|it| self.shard.is_private(it.key.source));
        let Some(entry) = self.held.get_mut(slot) else { return };
        let is_stored = matches!(entry.state(), State::Unacked)
            || entry.writes.is_empty()
                && matches!(entry.fate.settlement(), Settlement::Ack | Settlement::Term);
        if is_stored || is_private || !matches!(entry.custody, Custody::Host { .. }) {
            return self.release(slot, None);
        }
        let may_be_committed = entry.tie.is_some_and(|tie| tie.may_be_committed);
        self.untie(slot, false);
        let Some(entry) = self.held.get_mut(slot) else { return };
        entry.ack = None;
        entry.steps = Steps::of(&[(Step::Fetch, entry.is_stub()), (Step::Reject, true)]);
        let (fate, is_whole) = (std::mem::take(&mut entry.fate), !entry.is_stub());
        self.shard.dequeue(entry);
        self.interrupt(slot);
        self.set_writes(slot, Vec::new());
        self.has_news = true;
        match fate {
            // Its writes may have been withdrawn, so they begin again.
            Fate::DeadLetter(failure, _) => self.dead_letter(slot, failure),
            _ if may_be_committed && is_whole => self.dead_letter(slot, Arc::new(in_doubt())),
            _ => self.proceed(slot),
        }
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

fn in_doubt() -> Failure {
    let reason = "the broker would not deliver the message again, and its host stopped while it committed it; \
                  see whether its key's state has its change before you replay it";
    Failure::new(Cause::MaxDeliveries, "last-copy", reason)
}

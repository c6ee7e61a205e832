//! Watches that the work gets done, or that some host says why it does not.

use std::time::Duration;

use super::account::{Invariant, Violation};
use super::agenda::Due;
use super::host::Host;
use super::world::{SECOND, World};
use crate::flow::{Input, Status};
use crate::model::{Amount, Holdup, LinkEvent, State};

/// No progress for this much more than the longest retry delay needs a blocker.
const SILENCE: Duration = Duration::from_secs(20);

impl World {
    /// Ends every fault, and runs until nothing is left.
    pub fn settle_down(&mut self) -> Result<(), Violation> {
        self.heal();
        let deadline = self.broker.now + 600 * SECOND;
        while !self.is_drained() || self.statuses().any(|it| it.blocker.is_some()) {
            let (is_in_time, said) =
                (self.broker.now < deadline, || self.statuses().collect::<Vec<_>>());
            let said =
                if is_in_time { String::new() } else { format!("stuck, saying {:?}", said()) };
            self.broker.account.check(Invariant::NeverSilent, is_in_time, |_| said);
            self.run_for(SECOND / 2)?;
        }
        Ok(())
    }

    /// The same, and then accounts for every message.
    pub fn drain(&mut self) -> Result<(), Violation> {
        self.settle_down()?;
        // Nothing tells which core messages were shed, so those that never ran must be as many.
        let account = &mut self.broker.account;
        let unrun = account.items.iter_mut().filter(|it| {
            !(it.is_excused || it.is_disturbed || it.alarm.is_some())
                && it.calls.is_empty()
                && it.letters.is_empty()
        });
        unrun.take(self.shed).for_each(|item| item.is_excused = true);
        account.ended();
        self.run_for(Duration::ZERO)
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.hosts.iter().flatten().map(|host| &host.status)
    }

    pub fn is_drained(&self) -> bool {
        let is_arriving =
            |due: &Due| matches!(due, Due::Arrival(_, Input::Link(LinkEvent::Delivered { .. })));
        self.hosts
            .iter()
            .all(|host| host.as_ref().is_some_and(|host| host.status.held == Amount::default()))
            && (0..self.broker.consumers.len()).all(|consumer| self.broker.is_drained(consumer))
            && self.broker.stores.next_due().is_none()
            && self.has_nothing_parked()
            && !self.agenda.values().any(is_arriving)
    }

    /// While there is work and none gets done, some host must say why.
    pub fn watch(&mut self) {
        let (now, progress_at) = (self.broker.now, self.broker.account.progress_at);
        let is_explained = |host: &Host| {
            let mut keys = host.status.keys.iter().flat_map(|keys| &keys.waiting_keys);
            host.status.blocker.is_some()
                || keys.any(|key| matches!(key.why, Holdup::Paused | Holdup::Unavailable))
                || matches!(host.status.state, State::Paused | State::Draining)
        };
        if self.hosts.iter().flatten().any(is_explained) {
            self.explained_at = now;
        } else if now
            >= self.explained_at.max(progress_at)
                + self.settings.pipeline.retry.max_delay.0
                + SILENCE
        {
            let said =
                format!("no progress and no blocker: {:?}", self.statuses().collect::<Vec<_>>());
            let is_drained = self.is_drained();
            self.broker.account.check(Invariant::NeverSilent, is_drained, |_| said);
            self.explained_at = now;
        }
    }
}

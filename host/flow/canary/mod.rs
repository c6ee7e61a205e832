//! Gives a second version its share of the messages, at no cost to any of them.
//!
//! A message's first call may go to the canary. If that fails, the live version runs it at once, on
//! the same attempt. Each message is reported once, by how its first call ended.

mod judge;

use std::sync::Arc;

pub use judge::{Ruling, judge};

use super::held::{Entry, Fate, Slot};
use super::steps::{Step, Steps};
use super::{Event, Flow, Output, Settings};
use crate::config::Pipeline;
use crate::model::{Cause, Failure, Id, IdBuilder, Outcome};
use crate::stored::tally::Seen;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Canary {
    pub id: Id,
    pub percent: u8,
}

/// Which handler a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Live,
    Canary,
}

/// A message's part in a canary.
#[derive(Clone, Debug, Default)]
pub enum Trial {
    /// It has had no call while a canary ran.
    #[default]
    Unseen,
    Live,
    Canary,
    /// Its canary has ended, and may yet fail it.
    Late,
    /// The canary has failed it so, and the live version is to show whether that was its fault.
    Fallback(Arc<Failure>),
    /// It runs the live version, and is not counted or not again.
    Over,
}

impl Canary {
    /// Every host makes the same choice, and each canary another.
    fn takes(&self, key: Id) -> bool {
        IdBuilder::default().id(self.id).id(key).finish().among(100) < self.percent.into()
    }
}

impl Entry {
    pub fn is_for_the_canary(&self) -> bool {
        matches!(self.trial, Trial::Canary)
    }

    /// For an output that has to wait, and would hold up the live version too. If that version's own
    /// has to wait as well, the message says nothing of either.
    pub fn may_blame_the_canary(&mut self, pipeline: &Pipeline) -> bool {
        if matches!(self.trial, Trial::Fallback(_)) {
            self.trial = Trial::Over;
        }
        matches!((&self.trial, &self.fate), (Trial::Canary | Trial::Late, Fate::Handled))
            && !self.is_committed(pipeline)
    }

    /// Before each call.
    pub fn choose_version(&mut self, Settings { canary, pipeline, .. }: &Settings) {
        let (Some(canary), Trial::Unseen) = (canary, &self.trial) else { return };
        let key = pipeline.order_key().and_then(|_| self.queue_key());
        self.trial = match canary.takes(key.unwrap_or(self.message.id)) {
            // It has failed before, so it is no fair sample.
            _ if self.message.attempt > 1 || self.waits > 0 => Trial::Over,
            true => Trial::Canary,
            false => Trial::Live,
        };
    }
}

impl Flow {
    /// Before the settings change: what is under way says nothing of the next canary.
    pub(super) fn follow_canary(&mut self, next: Option<Canary>) {
        if self.settings.canary == next {
            return;
        }
        self.dispatcher.trials.start_over();
        for (_, entry) in self.held.iter_mut() {
            entry.trial = match entry.trial {
                Trial::Unseen => Trial::Unseen,
                Trial::Canary | Trial::Late => Trial::Late,
                _ => Trial::Over,
            };
        }
    }

    /// For the end of each call. Returns whether that is all there is to do.
    pub(super) fn judge_trial(
        &mut self,
        slot: Slot,
        version: Version,
        outcome: Option<&Outcome>,
    ) -> bool {
        let is_in_trial = |entry: &&mut Entry| !matches!(entry.trial, Trial::Unseen);
        let Some(entry) = self.held.get_mut(slot).filter(is_in_trial) else { return false };
        // The dispatcher gives the live version what the canary has no room for, and a host that
        // cannot run the canary may still run that.
        let is_live = version == Version::Live || matches!(outcome, Some(Outcome::HostFault(_)));
        if is_live && matches!(entry.trial, Trial::Canary | Trial::Late) {
            entry.trial = Trial::Over;
        }
        match outcome {
            Some(Outcome::Failed(failure) | Outcome::Unavailable(failure)) => {
                self.falls_back(slot, failure)
            }
            _ => false,
        }
    }

    /// For any failure of a call. Returns whether the message now runs again with the live version.
    pub(super) fn falls_back(&mut self, slot: Slot, failure: &Failure) -> bool {
        let Some(entry) = self.held.get_mut(slot) else { return false };
        // A second run would repeat a request or a write, for a message that is refused for good.
        let stands = failure.cause == Cause::Reject && failure.has_acted;
        let (next, seen) = match entry.trial {
            Trial::Unseen | Trial::Over => return false,
            Trial::Canary | Trial::Late if stands => return false,
            // Its database has failed, which says nothing of the version.
            Trial::Canary | Trial::Late if failure.may_have_committed => {
                entry.trial = Trial::Over;
                return false;
            }
            Trial::Canary => (Trial::Fallback(Arc::new(failure.clone())), None),
            Trial::Late => (Trial::Over, None),
            Trial::Live => (Trial::Over, Some(Seen::LiveFailed)),
            Trial::Fallback(_) => (Trial::Over, Some(Seen::BothFailed)),
        };
        entry.trial = next;
        if let Some(seen) = seen {
            self.report_trial(seen);
            return false;
        }
        entry.fate = Fate::Open;
        entry.steps = Steps::of(&[(Step::Call, true)]);
        // A key's limits count calls, whichever version they are for.
        self.put_record_aside(slot, false);
        self.give_up_turn(slot);
        self.proceed(slot);
        true
    }

    /// A success counts only now, since its outputs might have been refused.
    pub(super) fn end_trial(&mut self, slot: Slot) {
        let Some(entry) = self.held.get(slot) else { return };
        self.report_trial(match (&entry.trial, &entry.fate) {
            (Trial::Live, Fate::Handled) => Seen::LiveSucceeded,
            (Trial::Live, Fate::DeadLetter(..)) => Seen::LiveFailed,
            (Trial::Canary, Fate::Handled) => Seen::CanarySucceeded,
            (Trial::Canary, Fate::DeadLetter(failure, _))
            | (Trial::Fallback(failure), Fate::Handled) => Seen::CanaryFailed(failure.clone()),
            (Trial::Fallback(_), Fate::DeadLetter(..)) => Seen::BothFailed,
            _ => return,
        });
    }

    fn report_trial(&mut self, seen: Seen) {
        if let Some(canary) = self.settings.canary {
            self.port.push(Output::Report(Event::Trial(canary.id, seen)));
        }
    }
}

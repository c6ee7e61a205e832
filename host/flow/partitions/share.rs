//! What a partition's flow may take of what it shares with the others on its host.
//!
//! Every flow has the whole budget, less what the others hold or have asked for. An open pull sets
//! aside all that it may bring, so pulls are small. One grows when a message does not fit, and
//! then expires soon.

use std::time::Duration;

use crate::flow::held::{Elsewhere, State, Wait};
use crate::flow::{Budget, Flow, Settings};
use crate::model::{Amount, PullStatus, Source};

const LARGE_PULL: Duration = Duration::from_millis(100);
const MIN_PULL_BYTES: usize = 1 << 10;
/// With more partitions than this, their pulls overlap enough for each to need only one.
const FEW: u16 = 32;

pub struct Share {
    /// What the other flows' pulls may bring, and what is kept for one that waits for room.
    pub asked_elsewhere: usize,
    /// Whether a pull was left out for want of room.
    pub is_starved: bool,
    /// The bytes of the whole budget.
    total: usize,
    small: usize,
    /// The bytes of the next pull.
    size: usize,
}

/// What a flow takes.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub inputs: Amount,
    pub asked: usize,
    pub write_bytes: usize,
    pub record_bytes: usize,
    pub at_work: usize,
    /// 1 for a flow with messages on their way to a call.
    pub busy: usize,
}

impl Load {
    pub fn replace(&mut self, old: Self, new: Self) {
        self.inputs += new.inputs;
        self.inputs -= old.inputs;
        self.asked = self.asked + new.asked - old.asked;
        self.write_bytes = self.write_bytes + new.write_bytes - old.write_bytes;
        self.record_bytes = self.record_bytes + new.record_bytes - old.record_bytes;
        self.at_work = self.at_work + new.at_work - old.at_work;
        self.busy = self.busy + new.busy - old.busy;
    }
}

/// A quarter of the budget is the copier's.
pub fn for_the_copier(settings: &Settings) -> Amount {
    Amount { bytes: settings.budget.bytes / 4, ..settings.budget }
}

/// What all the partitions' flows hold together.
pub fn for_partitions(settings: &Settings, max_payload: usize) -> Budget {
    let mut budget = Budget::new(settings, max_payload);
    budget.total.bytes -= for_the_copier(settings).bytes;
    budget
}

impl Share {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn on_status(&mut self, status: &PullStatus) {
        match status {
            PullStatus::TooLarge => self.size = self.size.saturating_mul(4).min(self.total),
            PullStatus::Ended => self.size = self.small,
            _ => {}
        }
    }
}

impl Flow {
    /// `all` is the budget of all `count` partitions.
    pub(super) fn take_share(&mut self, all: Budget, count: u16) {
        let total = all.total.bytes;
        let small = (total / 16 / usize::from(count)).max(MIN_PULL_BYTES);
        let share = Share { asked_elsewhere: 0, is_starved: false, total, small, size: small };
        self.share = Some(Box::new(share));
        self.follow_sizes();
        if count > FEW {
            self.shard.origin_mut(Source::Stream).be_sparing();
        }
    }

    pub(super) fn taken(&self) -> Load {
        Load {
            inputs: self.held.inputs(),
            asked: self.shard.origins().map(|origin| origin.asked().bytes).sum(),
            write_bytes: self.held.write_bytes,
            record_bytes: self.records.bytes,
            at_work: self.held.at_work(),
            busy: usize::from(self.held.unfinished() > 0),
        }
    }

    /// `others` is what the other flows take, and `call_capacity` is that of the host.
    pub(super) fn see_others(&mut self, others: Load, call_capacity: usize) {
        self.held.elsewhere = Elsewhere { bytes: others.inputs.bytes, at_work: others.at_work };
        self.dispatcher.share =
            Some((2 * call_capacity).div_ceil(others.busy + 1).min(call_capacity));
        if let Some(share) = &mut self.share {
            share.asked_elsewhere = others.asked;
            share.is_starved = false;
        }
    }

    /// Cuts a pull down to the flow's share. Also gives how soon it must expire.
    pub(in crate::flow) fn fit_pull(
        &mut self,
        source: Source,
        amount: Amount,
    ) -> Option<(Amount, Option<Duration>)> {
        if self.share.is_none() || source != Source::Stream {
            return Some((amount, None));
        }
        let (own, budget) = (self.taken(), self.held.budget);
        let (own, share) = (own.inputs.bytes + own.asked, self.share.as_mut()?);
        let taken = own + self.held.elsewhere.bytes + share.asked_elsewhere;
        let room = (budget.total.bytes / 2).saturating_sub(taken);
        let bytes = share.size.min(amount.bytes);
        if bytes <= share.small {
            // No flow may keep another from all work. What comes in a catch-up is held as stubs.
            let is_owed = own <= share.small || self.shard.ownership.catching_up_since().is_some();
            if is_owed || room >= bytes {
                return Some((Amount { bytes, ..amount }, None));
            }
        } else if room >= bytes.min(budget.largest_message) {
            return Some((Amount { bytes: bytes.min(room), ..amount }, Some(LARGE_PULL)));
        }
        share.is_starved = true;
        None
    }

    /// A call of another partition has succeeded, which began after every failure here.
    pub(super) fn on_success_elsewhere(&mut self) {
        let call = self.dispatcher.number_a_call();
        for slot in self.dispatcher.succeeded(call, &self.held) {
            if matches!(self.held.state(slot), Some(State::Delayed(_, Wait::Outage))) {
                self.proceed(slot);
            }
        }
    }

    pub(super) fn awaits_room_to_fetch(&self) -> bool {
        !self.held.unfetched.is_empty()
    }
}

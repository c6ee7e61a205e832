//! How much a pipeline may hold, and so how much it asks for.

use std::time::{Duration, Instant};

use crate::config::Pipeline;
use crate::model::Amount;

/// The most that one pipeline holds between pull and settlement, outputs included.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub total: Amount,
    /// The biggest delivery there can be. A pull for less would never get past such a message.
    pub largest_message: usize,
}

impl Budget {
    pub fn new(pipeline: &Pipeline, largest_message: usize) -> Self {
        const MOST: usize = 100_000;
        let at_work = pipeline.concurrency * pipeline.batch_size();
        let (messages, bytes) = if pipeline.needs_every_pending() {
            // The consumer's max_ack_pending is the bound, and most are held as stubs. Whole
            // messages may fill a quarter, and a pull must still fit beside them and the stubs.
            (MOST, (64 << 20) + 8 * largest_message)
        } else {
            ((2 * at_work).clamp(4_096, MOST), (64 << 20).max(4 * largest_message))
        };
        Self { total: Amount { messages, bytes }, largest_message }
    }
}

/// What the ledger holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub inputs: Amount,
    /// Messages that are in a call, or on their way to one.
    pub unfinished: usize,
    pub write_bytes: usize,
}

pub struct Window {
    pub budget: Budget,
    /// About as many messages as finished in the last [`Self::HORIZON`].
    recent: f64,
    measured_at: Instant,
}

impl Window {
    /// The host keeps this much work waiting, and leaves the rest to other hosts.
    const HORIZON: Duration = Duration::from_millis(250);
    const MAX_AHEAD: usize = 4_096;

    pub fn new(budget: Budget, now: Instant) -> Self {
        Self { budget, recent: 0.0, measured_at: now }
    }

    pub fn message_finished(&mut self) {
        self.recent += 1.0;
    }

    pub fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.measured_at);
        self.recent *= (-elapsed.div_duration_f64(Self::HORIZON)).exp();
        self.measured_at = now;
    }

    /// The next pull, given how many messages can be `at_work` at once and what earlier pulls may
    /// still bring. It is at most half of the depth, so that two pulls overlap, and at least a
    /// quarter, so that pulls are few.
    pub fn demand(&self, at_work: usize, usage: Usage, asked: Amount) -> Option<Amount> {
        let most = self.budget.total.messages;
        let ahead = (self.recent as usize).min(Self::MAX_AHEAD.max(at_work));
        let messages = (at_work + ahead)
            .saturating_sub(usage.unfinished + asked.messages)
            .min(most.saturating_sub(usage.inputs.messages + asked.messages))
            .min(at_work + ahead / 2);
        if messages == 0 || messages < ahead / 4 {
            return None;
        }
        self.pull(messages, usage, asked)
    }

    /// A pull for this many messages, if the budget has room. Inputs get at most half of the
    /// bytes, so that there is always room to turn them into outputs.
    pub fn pull(&self, messages: usize, usage: Usage, asked: Amount) -> Option<Amount> {
        let Budget { total, largest_message } = self.budget;
        let inputs = usage.inputs.bytes + asked.bytes;
        let bytes = (total.bytes / 2).saturating_sub(inputs).min(total.bytes / 4);
        let fits = usage.inputs.messages + asked.messages + messages <= total.messages;
        (fits && bytes >= largest_message).then_some(Amount { messages, bytes })
    }

    /// The bytes of output that calls may still produce: the other half.
    pub fn room_for_outputs(&self, usage: Usage) -> usize {
        (self.budget.total.bytes / 2).saturating_sub(usage.write_bytes)
    }
}

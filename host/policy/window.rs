//! How much a pipeline may hold, and so how much it asks for.

use std::time::{Duration, Instant};

use crate::model::Amount;

/// The most that one pipeline holds between pull and settlement, outputs included.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub total: Amount,
    /// The biggest delivery there can be. A pull for less would never get past such a message.
    pub largest_message: usize,
}

impl Budget {
    pub fn new(concurrency: usize, largest_message: usize) -> Self {
        let total = Amount {
            messages: 4_096.max(2 * concurrency),
            bytes: (64 << 20).max(4 * largest_message),
        };
        Self { total, largest_message }
    }
}

/// What the ledger holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub inputs: Amount,
    /// Messages whose handler has not finished.
    pub unfinished: usize,
    pub write_bytes: usize,
}

pub struct Window {
    pub budget: Budget,
    concurrency: usize,
    /// About as many calls as finished in the last [`Self::HORIZON`].
    recent_calls: f64,
    measured_at: Instant,
}

impl Window {
    /// The host keeps this much work waiting, and leaves the rest to other hosts.
    const HORIZON: Duration = Duration::from_millis(250);

    pub fn new(budget: Budget, concurrency: usize, now: Instant) -> Self {
        Self { budget, concurrency, recent_calls: 0.0, measured_at: now }
    }

    pub fn call_finished(&mut self) {
        self.recent_calls += 1.0;
    }

    pub fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.measured_at);
        self.recent_calls *= (-elapsed.div_duration_f64(Self::HORIZON)).exp();
        self.measured_at = now;
    }

    /// The next pull, given what earlier ones may still bring. It is at most half of the depth, so
    /// that two pulls overlap, and at least a quarter, so that pulls are few.
    pub fn demand(&self, usage: Usage, asked: Amount) -> Option<Amount> {
        let most = self.budget.total.messages;
        let ahead = (self.recent_calls as usize).min(most);
        let messages = (self.concurrency + ahead)
            .saturating_sub(usage.unfinished + asked.messages)
            .min(most.saturating_sub(usage.inputs.messages + asked.messages))
            .min(self.concurrency + ahead / 2);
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
        let bytes = (total.bytes / 2)
            .saturating_sub(inputs)
            .min(total.bytes.saturating_sub(inputs + usage.write_bytes))
            .min(total.bytes / 4);
        let fits = usage.inputs.messages + asked.messages + messages <= total.messages;
        (fits && bytes >= largest_message).then_some(Amount { messages, bytes })
    }

    /// The bytes of output that calls may still produce. While nothing is being written one call
    /// may always run, or nothing could ever free the budget.
    pub fn room_for_outputs(&self, usage: Usage) -> usize {
        let free = self.budget.total.bytes.saturating_sub(usage.inputs.bytes + usage.write_bytes);
        free.max(usize::from(usage.write_bytes == 0))
    }
}

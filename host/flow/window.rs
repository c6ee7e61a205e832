//! How much a pipeline may hold, and so how much it asks for.

use std::time::{Duration, Instant};

use super::Settings;
use super::held::Held;
use crate::model::Amount;

/// A pull counts a message's subject and reply beside its headers and payload.
const DELIVERY_OVERHEAD: usize = 8 << 10;

/// The most that one pipeline holds between pull and settlement, outputs included.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub total: Amount,
    /// The biggest delivery there can be. A pull for less would never get past such a message.
    pub largest_message: usize,
}

impl Budget {
    pub const USUAL: Amount = Amount { messages: 4_096, bytes: 64 << 20 };
    const MAX_MESSAGES: usize = 100_000;
    const MAX_PAYLOAD: usize = 1 << 30;

    pub fn new(Settings { pipeline, budget, .. }: &Settings, max_payload: usize) -> Self {
        let largest_message = max_payload.min(Self::MAX_PAYLOAD) + DELIVERY_OVERHEAD;
        let call_capacity = pipeline.concurrency * pipeline.batch_size();
        let (messages, bytes) = if pipeline.needs_every_pending() {
            // The consumer's max_ack_pending is the bound, and most are held as stubs. Whole
            // messages may fill a quarter, and a pull must still fit beside them and the stubs.
            (Self::MAX_MESSAGES, budget.bytes + 8 * largest_message)
        } else {
            let messages = (2 * call_capacity).clamp(budget.messages, Self::MAX_MESSAGES);
            (messages, budget.bytes.max(4 * largest_message))
        };
        Self { total: Amount { messages, bytes }, largest_message }
    }

    /// A pull for this many messages, if there is room beside what is held or asked for. Inputs get
    /// at most half of the bytes, so that there is always room to turn them into outputs.
    pub fn pull(&self, messages: usize, taken: Amount) -> Option<Amount> {
        let messages = messages.min(self.total.messages.saturating_sub(taken.messages));
        let bytes = (self.total.bytes / 2).saturating_sub(taken.bytes).min(self.total.bytes / 4);
        (messages > 0 && bytes >= self.largest_message).then_some(Amount { messages, bytes })
    }

    /// The bytes of output that calls may still produce: the other half.
    pub fn room_for_outputs(&self, write_bytes: usize) -> usize {
        (self.total.bytes / 2).saturating_sub(write_bytes)
    }
}

/// Follows the throughput, so that a fast handler gets a deep pipeline and a slow one leaves its
/// backlog to other hosts.
pub struct Window {
    /// About as many messages as finished in the last [`Self::HORIZON`].
    recent: f64,
    measured_at: Instant,
}

impl Window {
    /// The host keeps this much work waiting.
    const HORIZON: Duration = Duration::from_millis(250);
    const MAX_AHEAD: usize = 4_096;

    pub fn new(now: Instant) -> Self {
        Self { recent: 0.0, measured_at: now }
    }

    pub fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.measured_at);
        self.recent *= (-elapsed.div_duration_f64(Self::HORIZON)).exp();
        self.measured_at = now;
    }

    pub fn recent(&self) -> usize {
        self.recent as usize
    }

    /// How many messages finish within the horizon.
    pub fn ahead(&self) -> usize {
        (self.recent as usize).min(Self::MAX_AHEAD)
    }

    pub fn message_finished(&mut self) {
        self.recent += 1.0;
    }

    /// The next pull, given what earlier pulls may still bring. It is at most half of the depth, so
    /// that two pulls overlap, and at least a quarter, so that pulls are few. `queued` more messages
    /// are about to have their key's turn.
    pub fn demand(
        &self,
        call_capacity: usize,
        held: &Held,
        queued: usize,
        asked: Amount,
    ) -> Option<Amount> {
        let ahead = (self.recent as usize).min(Self::MAX_AHEAD.max(call_capacity));
        let messages = (call_capacity + ahead)
            .saturating_sub(held.unfinished() + queued + asked.messages)
            .min(call_capacity + ahead / 2);
        let pull = held.budget.pull(messages, held.inputs() + asked)?;
        (pull.messages >= ahead.min(held.budget.total.messages) / 4).then_some(pull)
    }
}

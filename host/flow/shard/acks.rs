//! When a finished message may be acked.

use std::collections::BTreeMap;

use crate::flow::held::{Held, Slot, State};
use crate::model::{MessageKey, Settlement};

pub enum Acks {
    /// At once. These wait for the connection.
    Each(Vec<Slot>),
    /// `ack = "all"`: one ack settles the unbroken run of finished messages at the front.
    Cumulative(Prefix),
    Never,
}

#[derive(Default)]
pub struct Prefix {
    held: BTreeMap<MessageKey, Slot>,
    /// After an ack, the broker ignores any ack or nak from an earlier delivery. So where deliveries
    /// came out of order, no ack goes until it covers all of them, up to this one.
    shuffled_to: Option<MessageKey>,
    /// An unfinished one of those, which spares looking at them all.
    awaited: Option<Slot>,
    /// The furthest message that an ack has named.
    acked: Option<MessageKey>,
    /// How often that message has come again since.
    returns: u32,
}

/// A message that leaves, and its word to the broker.
pub type Due = (Slot, Option<Settlement>);

impl Acks {
    pub fn is_cumulative(&self) -> bool {
        matches!(self, Self::Cumulative(_))
    }

    pub fn needs_handle(&self) -> bool {
        !matches!(self, Self::Never)
    }

    /// For every delivery. Returns whether an ack that this host has sent covers the message.
    pub fn admit(&mut self, key: MessageKey, slot: Slot, is_redelivery: bool) -> bool {
        let Self::Cumulative(prefix) = self else { return false };
        if let Some((last, _)) = prefix.held.last_key_value().filter(|(last, _)| key < **last) {
            prefix.shuffled_to = Some(*last);
        }
        prefix.held.insert(key, slot);
        // A first delivery of such a message is from a consumer that was reset, and is meant to run.
        prefix.acked.take_if(|last| !is_redelivery && key.sequence <= last.sequence);
        prefix.returns = prefix.returns.saturating_add((prefix.acked == Some(key)).into());
        prefix.acked.is_some_and(|last| {
            key.sequence <= last.sequence && key.stored_at_ns <= last.stored_at_ns
        })
    }

    /// Whether a message that was acked again and again is still above the consumer's floor.
    pub fn are_ignored(&self, floor: u64) -> bool {
        matches!(self, Self::Cumulative(Prefix { acked: Some(last), returns: 2.., .. }) if last.sequence > floor)
    }

    pub fn release(&mut self, key: MessageKey) {
        if let Self::Cumulative(prefix) = self {
            prefix.held.remove(&key);
        }
    }

    pub fn forget_consumer(&mut self) {
        if let Self::Cumulative(prefix) = self {
            prefix.acked = None;
        }
    }

    /// Returns whether a finished message has to wait for [`Self::take_due`].
    pub fn defer(&mut self, slot: Slot, can_settle: bool) -> bool {
        match self {
            Self::Each(waiting) if !can_settle => {
                waiting.push(slot);
                true
            }
            other => other.is_cumulative(),
        }
    }

    /// `is_complete` is whether the host holds every pending message.
    pub fn take_due(&mut self, held: &Held, is_complete: bool, due: &mut Vec<Due>) {
        match self {
            Self::Each(waiting) => due.extend(waiting.drain(..).filter_map(|slot| {
                let entry = held.get(slot).filter(|entry| entry.state() == State::Unacked)?;
                Some((slot, Some(entry.fate.settlement())))
            })),
            Self::Cumulative(prefix) if is_complete => prefix.take_due(held, due),
            _ => {}
        }
    }
}

impl Prefix {
    /// It ends in an ack even for a dead letter, since a term would settle just the same.
    fn take_due(&mut self, held: &Held, due: &mut Vec<Due>) {
        let is_finished =
            |(_, slot): &(&MessageKey, &Slot)| held.state(**slot) == Some(State::Unacked);
        if let Some(last) = self.shuffled_to {
            self.awaited
                .take_if(|slot| held.state(*slot).is_none_or(|state| state == State::Unacked));
            let unfinished = || self.held.range(..=last).rev().find(|entry| !is_finished(entry));
            self.awaited = self.awaited.or_else(|| unfinished().map(|(_, slot)| *slot));
            if self.awaited.is_some() {
                return;
            }
            self.shuffled_to = None;
        }
        let (start, mut last) = (due.len(), None);
        for (key, slot) in self.held.iter().take_while(is_finished) {
            due.push((*slot, None));
            last = Some(*key);
        }
        if let Some((_, settlement)) = due[start..].last_mut() {
            *settlement = Some(Settlement::Ack);
            if last > self.acked {
                (self.acked, self.returns) = (last, 0);
            }
        }
    }
}

//! When a finished message may be acked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::flow::Output;
use crate::flow::held::{Held, Slot, State};
use crate::flow::io::Port;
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
    /// The furthest message that an ack has named, and the number of the last ack's delivery. The broker ignores an
    /// ack unless its delivery is later than that.
    acked: Option<(MessageKey, u64)>,
    asked_again_at: Option<Instant>,
}

impl Acks {
    pub fn is_cumulative(&self) -> bool {
        matches!(self, Self::Cumulative(_))
    }

    pub fn needs_handle(&self) -> bool {
        !matches!(self, Self::Never)
    }

    /// Returns whether an ack that this host has sent covers the message.
    pub fn admit(&mut self, key: MessageKey, slot: Slot) -> bool {
        let Self::Cumulative(prefix) = self else { return false };
        prefix.held.insert(key, slot);
        prefix.acked.is_some_and(|(last, _)| {
            key.sequence <= last.sequence && key.stored_at_ns <= last.stored_at_ns
        })
    }

    pub fn release(&mut self, key: MessageKey) {
        if let Self::Cumulative(prefix) = self {
            prefix.held.remove(&key);
        }
    }

    /// A consumer whose state was lost, or that was made again, counts its deliveries anew.
    pub fn on_delivery(&mut self, number: u64) {
        if let Self::Cumulative(Prefix { acked: Some((_, last)), .. }) = self {
            *last = number.saturating_sub(1).min(*last);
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
    pub fn take_due(
        &mut self,
        held: &Held,
        is_complete: bool,
        ask_every: Option<Duration>,
        port: &mut Port,
        due: &mut Vec<(Slot, Option<Settlement>)>,
    ) {
        match self {
            Self::Each(waiting) => due.extend(waiting.drain(..).filter_map(|slot| {
                let entry = held.get(slot).filter(|entry| entry.state() == State::Unacked)?;
                Some((slot, Some(entry.fate.settlement())))
            })),
            Self::Cumulative(prefix) if is_complete => prefix.take_due(held, ask_every, port, due),
            _ => {}
        }
    }
}

impl Prefix {
    /// Never a term, which would settle every earlier message just the same.
    fn take_due(
        &mut self,
        held: &Held,
        ask_every: Option<Duration>,
        port: &mut Port,
        due: &mut Vec<(Slot, Option<Settlement>)>,
    ) {
        let finished = self.held.values().map_while(|slot| {
            let entry = held.get(*slot).filter(|entry| entry.state() == State::Unacked)?;
            Some((*slot, entry.key, entry.ack.as_ref()?))
        });
        let finished: Vec<_> = finished.collect();
        let last_number = self.acked.map_or(0, |(_, number)| number);
        let covered =
            finished.iter().rposition(|(.., ack)| ack.number > last_number).map_or(0, |at| at + 1);
        if let Some(((last, key, ack), earlier)) = finished[..covered].split_last() {
            due.extend(earlier.iter().map(|(slot, ..)| (*slot, None)));
            due.push((*last, Some(Settlement::Ack)));
            let furthest = self.acked.map_or(*key, |(before, _)| before.max(*key));
            self.acked = Some((furthest, ack.number));
            self.asked_again_at = None;
        }
        // The rest came in deliveries too early to ack with, so the last must be delivered again.
        // If it does not come it may have been deleted, so then all are asked for.
        let spent = &finished[covered..];
        let asked = match (self.asked_again_at, ask_every) {
            (None, Some(_)) => &spent[spent.len().saturating_sub(1)..],
            (Some(at), Some(every)) if port.now >= at + every => spent,
            _ => return,
        };
        self.asked_again_at = Some(port.now).filter(|_| !asked.is_empty());
        asked.iter().for_each(|(.., ack)| port.push(Output::Ack(ack.deliver_again())));
    }
}

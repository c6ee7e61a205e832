//! From a delivery to a message that is ready for its call.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use super::{Entry, Ledger, Stage};
use crate::config::Order;
use crate::model::{Delivery, Message, Settlement, Source, Ticket};
use crate::policy::{Action, Backoff, Errand, Event, Found, Mark, key};

impl Ledger {
    pub fn delivered(&mut self, Delivery { ticket, message, receipt }: Delivery) {
        if let (Some(completeness), Some(receipt), Source::Stream) =
            (&mut self.completeness, &receipt, ticket.source)
        {
            completeness.delivered(receipt.number, self.ack_wait, self.now);
            // A consumer that was made again counts from the start.
            self.last_prefix_ack = self.last_prefix_ack.min(receipt.number.saturating_sub(1));
        }
        if let Some(held) = self.entries.get_mut(&ticket) {
            (held.receipt, held.renewed_at) = (receipt, self.now);
            return;
        }
        let (bytes, budget) = (message.weight(), self.window.budget);
        let inputs = &mut self.usage.inputs;
        if ticket.source == Source::Core
            && (inputs.messages >= budget.total.messages
                || inputs.bytes + bytes > budget.total.bytes / 2)
        {
            return self.actions.push_back(Action::Report(Event::Shed));
        }
        (inputs.messages, inputs.bytes) = (inputs.messages + 1, inputs.bytes + bytes);
        let line = match &self.settings.order {
            Some(Order::By(key)) if ticket.source == Source::Stream && message.flaw.is_none() => {
                Some(key::of(key, &message))
            }
            _ => None,
        };
        let whole_bytes = matches!(ticket.source, Source::Replay | Source::Advisory)
            .then_some(budget.largest_message);
        let (message, stage) = (Arc::new(message), Stage::Parked);
        self.entries.insert(
            ticket,
            Entry {
                message,
                bytes,
                whole_bytes,
                receipt,
                renewed_at: self.now,
                line,
                claim: None,
                has_freed_parts: false,
                stage,
            },
        );
        match line {
            None => self.prepare(ticket),
            Some(key) if self.lines.join(key, ticket) || self.is_in_doubt() => self.lighten(ticket),
            Some(_) => {}
        }
    }

    /// An errand is done.
    pub fn found(&mut self, ticket: Ticket, found: Found) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        match (&entry.stage, found) {
            (Stage::Preparing, Found::Message(message)) => {
                self.replace_message(ticket, *message, None);
                self.prepare(ticket);
            }
            (Stage::Preparing, Found::Nothing) => {
                self.mark(ticket, Mark::Release, Settlement::Ack, Event::Vanished(ticket))
            }
            (Stage::Preparing, Found::Marked) => self.make_ready(ticket),
            (Stage::Preparing, Found::Taken) => {
                let event = Event::Skipped(entry.message.clone());
                self.complete(ticket, Settlement::Ack, event);
            }
            (Stage::Marking(_), _) => {
                if let Stage::Marking(ending) = std::mem::replace(&mut entry.stage, Stage::Parked) {
                    self.complete(ticket, ending.0, ending.1);
                }
            }
            _ => {}
        }
    }

    /// Whether the host must hold every pending message, and cannot be sure that it does.
    pub fn is_in_doubt(&self) -> bool {
        self.completeness
            .as_ref()
            .is_some_and(|completeness| completeness.doubted_since().is_some())
    }

    /// Deliveries or acks may have been lost.
    pub fn doubt(&mut self) {
        if let Some(completeness) = &mut self.completeness {
            completeness.doubt(self.now);
        }
    }

    /// At some time after `asked_at`, the consumer had made `deliveries`, and `pending` messages
    /// were unsettled, all of them among these stream `sequences`.
    pub fn counted(
        &mut self,
        asked_at: Instant,
        deliveries: u64,
        sequences: RangeInclusive<u64>,
        pending: u64,
    ) {
        let Some(completeness) = &mut self.completeness else { return };
        let delivered_then = self.entries.iter().filter(|(ticket, _)| {
            ticket.source == Source::Stream && sequences.contains(&ticket.sequence)
        });
        completeness.counted(asked_at, deliveries, || {
            delivered_then.filter(|(_, entry)| entry.receipt.is_some()).count() as u64 >= pending
        });
        self.takeover.take_if(|_| completeness.doubted_since().is_none());
    }

    pub(super) fn admits_waiting(&self) -> bool {
        !self.draining || self.completeness.is_none()
    }

    /// Starts on the messages whose turn has come.
    pub(super) fn admit_waiting(&mut self) {
        if !self.admits_waiting() {
            return;
        }
        while let Some(&(_, ticket)) = self.delayed.first().filter(|(at, _)| *at <= self.now) {
            self.delayed.pop_first();
            self.prepare(ticket);
        }
        while !self.is_in_doubt()
            && let Some(ticket) = self.lines.next()
        {
            self.prepare(ticket);
        }
        // Fetches may go a little past where pulls stop, so that pulls cannot starve them.
        while self.usage.inputs.bytes < self.window.budget.total.bytes / 8 * 5
            && let Some(ticket) = self.unfetched.pop_first()
            && let Some(entry) = self.entries.get_mut(&ticket)
        {
            let reserved = entry.whole_bytes.unwrap_or(0);
            (entry.bytes, self.usage.inputs.bytes) =
                (entry.bytes + reserved, self.usage.inputs.bytes + reserved);
            self.actions.push_back(Action::Errand(ticket, Errand::Fetch(entry.message.clone())));
        }
    }

    /// Takes the next step that a message needs before its call.
    fn prepare(&mut self, ticket: Ticket) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let message = &entry.message;
        let unclaimed = || {
            key::of(&self.settings.dedupe.as_ref().filter(|_| entry.claim.is_none())?.key, message)
        };
        if entry.whole_bytes.is_some() {
            self.unfetched.insert(ticket);
        } else if let Some(flaw) = &message.flaw {
            if ticket.source == Source::Advisory {
                // An earlier delivery may have claimed its key.
                entry.claim = unclaimed();
            }
            let failure = flaw.failure.clone();
            return self.fail(ticket, failure, Backoff::verdict);
        } else if let Some(key) = unclaimed() {
            self.actions.push_back(Action::Errand(
                ticket,
                Errand::Mark { mark: Mark::Claim, key, owner: message.id },
            ));
            entry.claim = Some(key);
        } else {
            return self.make_ready(ticket);
        }
        self.set_stage(ticket, Stage::Preparing);
    }

    pub(super) fn make_ready(&mut self, ticket: Ticket) {
        self.set_stage(ticket, Stage::Ready { since: self.now });
        self.ready.insert(ticket);
    }

    /// When bytes run short, keeps only the position of a message that has to wait.
    pub(super) fn lighten(&mut self, ticket: Ticket) {
        let is_short = self.usage.inputs.bytes > self.window.budget.total.bytes / 4;
        if let Some(entry) =
            self.entries.get(&ticket).filter(|_| is_short && ticket.source == Source::Stream)
        {
            self.replace_message(ticket, entry.message.stub(), Some(entry.bytes));
        }
    }

    pub(super) fn replace_message(
        &mut self,
        ticket: Ticket,
        message: Message,
        whole_bytes: Option<usize>,
    ) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        self.usage.inputs.bytes = self.usage.inputs.bytes + message.weight() - entry.bytes;
        (entry.bytes, entry.whole_bytes) = (message.weight(), whole_bytes);
        entry.message = Arc::new(message);
    }
}

//! From a verdict to a settlement: nothing is acked or terminated before its writes are confirmed.

use std::sync::Arc;

use super::{Ledger, Stage, Storing};
use crate::config::Ack;
use crate::model::text::{self, Line};
use crate::model::{
    Blocker, BlockerKind, Cause, Failure, Header, Refusal, Route, Settlement, Source, Ticket,
    Write, WriteId,
};
use crate::policy::{Action, Backoff, Errand, Event, Mark};

impl Ledger {
    /// Keeps a message at work until [`Self::store_dead_letter`] brings its writes.
    pub(super) fn store_later(&mut self, ticket: Ticket) {
        self.set_stage(ticket, Self::storing(Vec::new(), None));
    }

    /// The last write is the letter itself, and each waits for the one before.
    pub fn store_dead_letter(
        &mut self,
        ticket: Ticket,
        mut writes: Vec<Write>,
        failure: Arc<Failure>,
    ) {
        let requester = self.entries.get(&ticket).and_then(|entry| entry.message.reply_to.clone());
        writes.extend(requester.map(|subject| error_reply(subject, &failure)));
        self.store(ticket, writes, Some(failure));
    }

    /// `sequence` is where the stream put the write, or 0 for a core write.
    pub fn confirmed(&mut self, id: WriteId, sequence: u64) {
        let Some((ticket, write)) = self.outbox.confirm(id, self.now) else { return };
        let Some(Stage::Storing(storing)) =
            self.entries.get_mut(&ticket).map(|entry| &mut entry.stage)
        else {
            return;
        };
        storing.unconfirmed -= 1;
        if sequence > 0 {
            storing.sequence = sequence;
        }
        if storing.failure.is_none() {
            self.actions.push_back(Action::Report(Event::Published(write)));
        }
        if storing.unconfirmed == 0 {
            self.continue_storing(ticket);
        }
    }

    pub fn refused(&mut self, id: WriteId, refusal: Refusal) {
        let Some((ticket, _)) = self.outbox.get(id) else { return };
        let Some(Stage::Storing(storing)) = self.entries.get(&ticket).map(|entry| &entry.stage)
        else {
            return;
        };
        let blocker = match refusal {
            Refusal::ForNow(blocker) => blocker,
            Refusal::Never(reason) if storing.failure.is_none() => {
                self.outbox.cancel(ticket);
                return self.fail(
                    ticket,
                    Failure::new(Cause::Output, "refused", reason),
                    Backoff::verdict,
                );
            }
            // A dead letter has nowhere else to go, so it waits for an operator.
            Refusal::Never(reason) => BlockerKind::Full.because(reason),
        };
        self.outbox.refuse(id, blocker, self.now, &mut self.backoff);
    }

    /// For a failure that concerns writes without naming them: a lost connection, a denied subject.
    pub fn refuse_in_flight(&mut self, matches: impl Fn(&Write) -> bool, blocker: &Blocker) {
        for id in self.outbox.in_flight(matches) {
            self.outbox.refuse(id, blocker.clone(), self.now, &mut self.backoff);
        }
    }

    /// For a new handler or new grants. Outputs that have nowhere to go may have been the old
    /// version's mistake, so their messages run again, on the same attempt.
    pub fn rerun_homeless_outputs(&mut self) {
        let kind = self.outbox.blocker().map(|blocker| blocker.kind);
        if !matches!(kind, Some(BlockerKind::Missing | BlockerKind::Denied)) {
            return;
        }
        for ticket in self.outbox.stuck() {
            let stage = self.entries.get(&ticket).map(|entry| &entry.stage);
            if matches!(stage, Some(Stage::Storing(storing)) if storing.failure.is_none()) {
                self.outbox.cancel(ticket);
                self.make_ready(ticket);
            }
        }
    }

    pub fn retry_writes_now(&mut self) {
        self.outbox.hurry(self.now);
    }

    pub fn write(&self, id: WriteId) -> Option<&Write> {
        self.outbox.get(id).map(|(_, write)| write)
    }

    fn storing(writes: Vec<Write>, failure: Option<Arc<Failure>>) -> Stage {
        let bytes = writes.iter().map(Write::weight).sum();
        Stage::Storing(Box::new(Storing {
            unsent: writes.into(),
            unconfirmed: 0,
            bytes,
            sequence: 0,
            failure,
        }))
    }

    pub(super) fn store(
        &mut self,
        ticket: Ticket,
        writes: Vec<Write>,
        failure: Option<Arc<Failure>>,
    ) {
        self.set_stage(ticket, Self::storing(writes, failure));
        self.continue_storing(ticket);
    }

    /// Sends the next writes, now that the earlier ones are confirmed. Outputs on one route go
    /// together, unless their order matters: a refused one would be overtaken.
    fn continue_storing(&mut self, ticket: Ticket) {
        let Some(entry) = self.entries.get_mut(&ticket) else { return };
        let Stage::Storing(storing) = &mut entry.stage else { return };
        let is_in_turn = storing.failure.is_some() || self.settings.order.is_some();
        let route = storing.unsent.front().map(|write| write.route);
        while (!is_in_turn || storing.unconfirmed == 0)
            && let Some(write) = storing.unsent.pop_front_if(|write| Some(write.route) == route)
        {
            let write = Arc::new(write);
            storing.unconfirmed += 1;
            self.actions
                .push_back(Action::Write(self.outbox.add(ticket, write.clone(), self.now), write));
        }
        if storing.unconfirmed > 0 {
            return;
        }
        let message = entry.message.clone();
        let (settlement, mark, event) = match storing.failure.take() {
            None => (Settlement::Ack, Mark::Done, Event::Handled(message)),
            Some(failure) => (
                Settlement::Term,
                Mark::Release,
                Event::DeadLettered { message, failure, sequence: storing.sequence },
            ),
        };
        self.mark(ticket, mark, settlement, event);
    }

    /// Marks the message's dedupe key, if it has one, and then completes it.
    pub(super) fn mark(
        &mut self,
        ticket: Ticket,
        mark: Mark,
        settlement: Settlement,
        event: Event,
    ) {
        match self.entries.get(&ticket).and_then(|entry| Some((entry.claim?, entry.message.id))) {
            None => self.complete(ticket, settlement, event),
            Some((key, owner)) => {
                self.set_stage(ticket, Stage::Marking(Box::new((settlement, event))));
                self.actions.push_back(Action::Errand(ticket, Errand::Mark { mark, key, owner }));
            }
        }
    }

    /// Everything that the message leaves behind is stored.
    pub(super) fn complete(&mut self, ticket: Ticket, settlement: Settlement, event: Event) {
        if ticket.source == Source::Replay
            && let Some(entry) =
                self.entries.get_mut(&ticket).filter(|entry| !entry.has_freed_parts)
            && let Some(key) = entry.message.replayed.as_ref().and_then(|replay| replay.parts)
        {
            // Before the ack, so that a crash leaks nothing. A replay without its parts counts as done.
            entry.has_freed_parts = true;
            self.set_stage(ticket, Stage::Marking(Box::new((settlement, event))));
            return self.actions.push_back(Action::Errand(ticket, Errand::FreeParts(key)));
        }
        if self.completeness.is_some()
            && let Some(key) = self.entries.get(&ticket).and_then(|entry| entry.line)
        {
            self.lines.finished(key);
        }
        // With ack = "all", a term would settle every earlier message too.
        if self.settings.ack == Ack::All && ticket.source == Source::Stream {
            self.set_stage(ticket, Stage::Done);
            self.lighten(ticket);
        } else {
            self.settle(ticket, Some(settlement));
        }
        self.actions.push_back(Action::Report(event));
    }

    /// With `ack = "all"`, one ack settles the unbroken run of finished messages at the front. The
    /// broker ignores it unless its delivery is later than that of the ack before.
    pub(super) fn ack_prefix(&mut self) {
        if self.settings.ack != Ack::All || self.is_in_doubt() {
            return;
        }
        let finished =
            self.entries.iter().take_while(|(_, entry)| matches!(entry.stage, Stage::Done));
        let usable = finished.filter_map(|(ticket, entry)| match &entry.receipt {
            Some(receipt) => {
                (receipt.number > self.last_prefix_ack).then_some((*ticket, receipt.number))
            }
            None => Some((*ticket, self.last_prefix_ack)),
        });
        let Some((last, number)) = usable.last() else { return };
        self.last_prefix_ack = number;
        while let Some((&ticket, _)) =
            self.entries.first_key_value().filter(|(ticket, _)| **ticket <= last)
        {
            self.settle(ticket, (ticket == last).then_some(Settlement::Ack));
        }
    }
}

/// Tells a requester of a failure, as NATS services do.
fn error_reply(subject: String, failure: &Failure) -> Write {
    let code = match failure.cause {
        Cause::Reject | Cause::Malformed => "400",
        Cause::Retry => "503",
        Cause::Timeout => "504",
        _ => "500",
    };
    let reason = text::clip(&Line(&failure.reason).to_string(), 500);
    let headers = vec![
        Header::new("Nats-Service-Error", reason),
        Header::new("Nats-Service-Error-Code", code),
    ];
    Write::new(subject, headers, bytes::Bytes::new(), Route::Core)
}

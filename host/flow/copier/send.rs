//! Writes the copies that are booked, and reads the answers.

use super::{Copier, MAX_BOOKINGS, find, is_ready};
use crate::flow::held::{Entry, Slot, State};
use crate::flow::{Flow, steps};
use crate::model::headers::EXPECTED_LAST;
use crate::model::{
    Answer, Blocker, BlockerKind, Header, IdBuilder, MessageKey, Refusal, Source, Write, WriteId,
};
use crate::stored::copy;
use crate::stored::ledger::Booking;

/// A reminder has waited for the backlog before it was booked. To wait again for one that has grown
/// since would be for ever, since that backlog comes after it.
fn may_go(entry: &Entry) -> bool {
    is_ready(entry) || entry.state() == State::Behind
}

impl Flow {
    pub(super) fn send_copies(&mut self, copier: &mut Copier) {
        while copier.cursor < copier.agreed
            && copier.in_flight.len() < 2 * MAX_BOOKINGS
            && self.held.budget.room_for_outputs(self.held.write_bytes) > 0
        {
            let subject = |partition, count| {
                self.settings.namespace.copy_subject(&self.settings.name, partition, count)
            };
            // A queue that has lost its last messages is filled up to where the bookings begin.
            let line = copier.book.at(copier.cursor).filter(|it| !it.booking.keys.is_empty());
            let Some((line, Booking { keys, parts })) =
                line.map(|it| (it.last, it.booking.clone()))
            else {
                let blank = copy::blank(subject(0, 0));
                self.send_copy(copier, blank);
                continue;
            };
            let found = keys.iter().map(|key| {
                let (slot, entry) = find(&self.held, *key).filter(|(_, entry)| may_go(entry))?;
                Some((slot, &*entry.message))
            });
            let Some((slots, messages)) = found.collect::<Option<(Vec<_>, Vec<_>)>>() else {
                return self.await_booked(copier);
            };
            let subject = subject(self.partition_for(copier, messages[0]), messages.len());
            let writes = match messages[..] {
                [message] => {
                    let parts_id = || IdBuilder::default().id(message.id).number(line).finish();
                    // No delivery to a copier is an attempt.
                    copy::encode(message, 1, subject, parts as usize, parts_id)
                }
                _ => vec![copy::pack(&messages, subject)],
            };
            let stored = (copier.cursor + parts - line) as usize;
            writes.into_iter().skip(stored).for_each(|write| self.send_copy(copier, write));
            for slot in slots {
                if let Some(entry) = self.held.set_state(slot, State::Writing) {
                    entry.steps = steps::in_a_copier();
                }
            }
            copier
                .book
                .at(line)
                .into_iter()
                .for_each(|it| it.in_doubt = it.in_doubt.saturating_add(1));
        }
    }

    fn send_copy(&mut self, copier: &mut Copier, mut write: Write) {
        write.headers.push(Header::new(EXPECTED_LAST, (copier.cursor - 1).to_string()));
        let weight = write.weight();
        self.held.write_bytes += weight;
        // It belongs to its booking, which may outlast the message's slot.
        let id = self.outbox.send(Slot::default(), write, &mut self.port);
        copier.in_flight.insert(id, (copier.cursor, weight));
        copier.cursor += 1;
    }

    /// The next booking's message is not at hand. The host holds all that the stream has pending, but
    /// for a replay or a timer it can only wait. One that comes later still is booked anew.
    fn await_booked(&mut self, copier: &mut Copier) {
        let keys =
            copier.book.from(copier.cursor).flat_map(|line| line.booking.keys.iter().copied());
        Copier::fetch(keys.filter_map(|key| find(&self.held, key)), &mut copier.to_fetch);
        let overdue_at = copier.pulling_since + self.shard.ack_wait * 3 / 2;
        let is_overdue = self.port.now >= overdue_at;
        let is_gone = |key: MessageKey| {
            (key.source == Source::Stream || is_overdue) && find(&self.held, key).is_none()
        };
        // A blank may go only once the ledger says so.
        if !copier.sync.is_storing() && copier.book.vacate(copier.cursor, is_gone) {
            copier.agreed = copier.cursor;
        } else if !is_overdue {
            copier.wake(overdue_at);
        }
    }

    pub(in crate::flow) fn is_copy(&self, id: WriteId) -> bool {
        self.copier.as_ref().is_some_and(|copier| copier.in_flight.contains_key(&id))
    }

    pub(in crate::flow) fn on_copy_answer(&mut self, id: WriteId, answer: Answer) {
        let Some((copier, (_, write))) = self.copier.as_ref().zip(self.outbox.get(id)) else {
            return;
        };
        let domain = self.routes.domain.as_deref();
        match answer {
            Answer::Stored(_, keeper) if keeper.is_named(&copier.queue) && keeper.is_in(domain) => {
                self.on_copied(id)
            }
            // The queue's own answer may be on its way.
            Answer::Stored(..) | Answer::Done(_) => {}
            // In a domain, the refusal may be that of a like-named stream in another.
            Answer::Conflict => self.on_copy_refused(id, None, !self.upkeep.is_in_domain),
            answer => {
                let blocker = match answer.into_result(&write.subject) {
                    Err(Refusal::ForNow(blocker)) => Some(blocker),
                    Err(Refusal::Never(reason)) => Some(BlockerKind::Full.because(reason)),
                    Ok(_) => None,
                };
                self.on_copy_refused(id, blocker, false);
            }
        }
    }

    fn end_copy(&mut self, id: WriteId) -> Option<u64> {
        let (sequence, weight) = self.copier.as_mut()?.in_flight.remove(&id)?;
        self.held.write_bytes -= weight;
        self.outbox.remove(id);
        Some(sequence)
    }

    fn on_copied(&mut self, id: WriteId) {
        self.outbox.confirm(id, self.port.now);
        let Some((sequence, mut copier)) = self.end_copy(id).zip(self.copier.take()) else {
            return;
        };
        (copier.trouble, copier.sync.failures) = (None, 0);
        let keys = copier.book.confirm(sequence, self.port.now).into_iter();
        copier.copied.extend(keys.filter_map(|key| Some(find(&self.held, key)?.0)));
        self.put_back(copier);
    }

    /// `is_certain` is whether the write is known not to be stored.
    pub(in crate::flow) fn on_copy_refused(
        &mut self,
        id: WriteId,
        why: Option<Blocker>,
        is_certain: bool,
    ) {
        let Some((sequence, copier)) = self.end_copy(id).zip(self.copier.as_mut()) else { return };
        copier.lose_track(why, self.port.now);
        let Some(line) = copier.book.at(sequence).filter(|line| line.last == sequence) else {
            return;
        };
        line.in_doubt = line.in_doubt.saturating_sub(is_certain.into());
        for key in &line.booking.keys {
            let found = find(&self.held, *key);
            if let Some((slot, _)) = found.filter(|(_, entry)| entry.state() == State::Writing) {
                self.held.set_state(slot, State::Queued);
            }
        }
    }

    /// For a host that is deposed, whose writes may never have left.
    pub(in crate::flow) fn give_up_copies(&mut self) {
        let in_flight = self.copier.iter().flat_map(|copier| copier.in_flight.keys().copied());
        for id in Vec::from_iter(in_flight) {
            self.end_copy(id);
        }
    }
}

//! Writes that await their confirmation, and the pause while they cannot be stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Backoff;
use crate::model::{Blocker, BlockerKind, Ticket, Write, WriteId};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const WHILE_EMPTYING: Duration = Duration::from_millis(100);

pub struct Outbox {
    pending: BTreeMap<WriteId, Pending>,
    next_id: WriteId,
    latest_answered: WriteId,
    answered_at: Instant,
    stall: Option<Stall>,
}

struct Pending {
    ticket: Ticket,
    write: Arc<Write>,
    /// `None` while it waits to be sent again.
    sent_at: Option<Instant>,
    was_refused: bool,
}

/// Lasts until every write that was refused is stored.
struct Stall {
    blocker: Blocker,
    refused: usize,
    rounds: u32,
    retry_at: Option<Instant>,
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            pending: BTreeMap::new(),
            next_id: 0,
            latest_answered: 0,
            answered_at: now,
            stall: None,
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.stall.as_ref().map(|stall| &stall.blocker)
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.stall.as_ref()?.retry_at
    }

    pub fn get(&self, id: WriteId) -> Option<(Ticket, &Write)> {
        self.pending.get(&id).map(|pending| (pending.ticket, &*pending.write))
    }

    /// The writes in flight that meet a condition.
    pub fn in_flight(&self, matches: impl Fn(&Write) -> bool) -> Vec<WriteId> {
        let sent = self.pending.iter().filter(|(_, p)| p.sent_at.is_some() && matches(&p.write));
        sent.map(|(id, _)| *id).collect()
    }

    /// The messages that have a write which was refused.
    pub fn stuck(&self) -> BTreeSet<Ticket> {
        self.pending
            .values()
            .filter(|pending| pending.was_refused)
            .map(|pending| pending.ticket)
            .collect()
    }

    pub fn add(&mut self, ticket: Ticket, write: Arc<Write>, now: Instant) -> WriteId {
        self.next_id += 1;
        self.pending.insert(
            self.next_id,
            Pending { ticket, write, sent_at: Some(now), was_refused: false },
        );
        self.next_id
    }

    pub fn confirm(&mut self, id: WriteId, now: Instant) -> Option<(Ticket, Arc<Write>)> {
        self.latest_answered = self.latest_answered.max(id);
        self.answered_at = now;
        // A stream that takes some of what it refused is being emptied, so keep pace with it.
        if let Some(stall) = self
            .stall
            .as_mut()
            .filter(|_| self.pending.get(&id).is_some_and(|pending| pending.was_refused))
        {
            (stall.rounds, stall.retry_at) = (0, stall.retry_at.min(Some(now + WHILE_EMPTYING)));
        }
        self.remove(id)
    }

    /// Gives up every write. Ids go on counting, so that a late answer matches none of the next.
    pub fn clear(&mut self) {
        self.pending.clear();
        self.stall = None;
    }

    /// Gives up a message's writes.
    pub fn cancel(&mut self, ticket: Ticket) {
        let of_ticket = self.pending.iter().filter(|(_, pending)| pending.ticket == ticket);
        for id in of_ticket.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: WriteId) -> Option<(Ticket, Arc<Write>)> {
        let pending = self.pending.remove(&id)?;
        if pending.was_refused {
            self.stall.take_if(|stall| {
                stall.refused -= 1;
                stall.refused == 0
            });
        }
        Some((pending.ticket, pending.write))
    }

    pub fn refuse(&mut self, id: WriteId, blocker: Blocker, now: Instant, backoff: &mut Backoff) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let refused = self.stall.as_ref().map_or(0, |stall| stall.refused)
            + usize::from(!pending.was_refused);
        (pending.sent_at, pending.was_refused) = (None, true);
        let (rounds, retry_at) = match self.stall {
            Some(Stall { rounds, retry_at: Some(at), .. }) => (rounds, at),
            ref stall => {
                let is_emptying = stall.as_ref().is_some_and(|stall| stall.rounds == 0);
                let rounds = stall.as_ref().map_or(1, |stall| stall.rounds.saturating_add(1));
                (
                    rounds,
                    now + if is_emptying {
                        WHILE_EMPTYING
                    } else {
                        backoff.probe_delay(rounds, None)
                    },
                )
            }
        };
        self.stall = Some(Stall { blocker, refused, rounds, retry_at: Some(retry_at) });
    }

    /// Takes a write for lost when its answer is late and either a later one was answered or the
    /// broker has gone quiet. A deep queue on a slow link is neither.
    pub fn expire(&mut self, now: Instant, backoff: &mut Backoff) {
        let is_quiet = now >= self.answered_at + ANSWER_WITHIN;
        let late = self.pending.iter().filter(|(id, pending)| {
            pending.sent_at.is_some_and(|at| now >= at + ANSWER_WITHIN)
                && (is_quiet || **id < self.latest_answered)
        });
        let late: Vec<_> = late.map(|(id, pending)| (*id, pending.write.clone())).collect();
        let Some((_, first)) = late.first() else { return };
        let blocker = BlockerKind::Broker.because(format!(
            "a write to `{}` got no answer: the broker is slow or has no leader, or no stream stores the subject",
            first.subject
        ));
        for (id, _) in late {
            self.refuse(id, blocker.clone(), now, backoff);
        }
    }

    /// Brings the next round forward, when there is reason to hope.
    pub fn hurry(&mut self, now: Instant) {
        if let Some(Stall { retry_at: Some(at), .. }) = &mut self.stall {
            *at = now;
        }
    }

    /// The refused writes, oldest first, once it is time to send them again.
    pub fn due(&mut self, now: Instant) -> Vec<(WriteId, Arc<Write>)> {
        if self.stall.as_mut().and_then(|stall| stall.retry_at.take_if(|at| *at <= now)).is_none() {
            return Vec::new();
        }
        let waiting = self.pending.iter_mut().filter(|(_, pending)| pending.sent_at.is_none());
        waiting
            .map(|(id, pending)| {
                pending.sent_at = Some(now);
                (*id, pending.write.clone())
            })
            .collect()
    }
}

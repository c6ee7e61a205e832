//! Tells an outage, which pauses the pipeline, from messages that are always unavailable.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::Backoff;
use crate::model::{Blocker, Ticket};

/// Calls are numbered as they are handed out.
pub type CallNumber = u64;

#[derive(Default)]
pub struct Outages {
    current: Option<Outage>,
    latest_success: CallNumber,
    /// It outlives a nak, so that a known straggler does not pause the pipeline when it returns.
    records: BTreeMap<Ticket, Record>,
}

#[derive(Clone, Copy)]
struct Record {
    /// The last call handed out when the message was last unavailable.
    calls_by_then: CallNumber,
    is_straggler: bool,
}

/// Whose fault it is that a message is unavailable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Outage,
    /// It was so before, and a call that began since then has succeeded.
    Message,
    /// It was the message's earlier, and nothing has succeeded since to tell whether it still is.
    Unproven,
}

struct Outage {
    blocker: Blocker,
    /// Messages that were tried in this outage, longest waiting first.
    suspects: VecDeque<Suspect>,
    probe: Option<Ticket>,
    probe_at: Instant,
    rounds: u32,
}

pub struct Suspect {
    pub ticket: Ticket,
    /// The end of the delay that its handler asked for.
    pub not_before: Option<Instant>,
}

impl Outages {
    const MAX_REMEMBERED: usize = 50_000;

    pub fn blocker(&self) -> Option<&Blocker> {
        self.current.as_ref().map(|outage| &outage.blocker)
    }

    /// When the next probe is due. One failing message alone is no evidence of an outage, so
    /// another is tried at once.
    pub fn probe_at(&self, has_untried: bool, now: Instant) -> Option<Instant> {
        let outage = self.current.as_ref().filter(|outage| outage.probe.is_none())?;
        Some(if has_untried && outage.suspects.len() == 1 { now } else { outage.probe_at })
    }

    pub fn suspects(&self) -> usize {
        self.current.as_ref().map_or(0, |outage| outage.suspects.len())
    }

    /// How many untried messages to hold. Probes take the newest, so each looks further along the
    /// stream, past a run of messages that only look like an outage.
    pub fn lookahead(&self) -> usize {
        self.current.as_ref().map_or(0, |outage| (16 * outage.rounds as usize).min(256))
    }

    /// Notes that a message was unavailable.
    pub fn blame(&mut self, ticket: Ticket, calls_so_far: CallNumber) -> Blame {
        let blame = match self.records.get(&ticket) {
            Some(record) if record.calls_by_then < self.latest_success => Blame::Message,
            Some(record) if record.is_straggler => Blame::Unproven,
            _ => Blame::Outage,
        };
        self.remember(
            ticket,
            Record { calls_by_then: calls_so_far, is_straggler: blame != Blame::Outage },
        );
        blame
    }

    /// Keeps a message for a later probe, and begins or prolongs the outage.
    pub fn hold(
        &mut self,
        ticket: Ticket,
        blocker: Blocker,
        asked: Option<Duration>,
        now: Instant,
        backoff: &mut Backoff,
    ) {
        let outage = self.current.get_or_insert_with(|| Outage {
            blocker: blocker.clone(),
            suspects: VecDeque::new(),
            probe: Some(ticket),
            probe_at: now,
            rounds: 0,
        });
        let was_probe = outage.probe.take_if(|probe| *probe == ticket).is_some();
        if was_probe {
            (outage.blocker, outage.rounds) = (blocker, outage.rounds.saturating_add(1));
        }
        let next = now + backoff.probe_delay(outage.rounds, asked);
        if was_probe || asked.is_some() {
            outage.probe_at = outage.probe_at.max(next);
        }
        outage.suspects.push_back(Suspect { ticket, not_before: asked.and(Some(next)) });
    }

    /// Only a probe ends the outage: other calls began before it did. Returns the messages to run again.
    /// The `untried` ones that it passed over are under the same suspicion as those.
    pub fn succeeded(
        &mut self,
        ticket: Ticket,
        call: CallNumber,
        untried: &BTreeSet<Ticket>,
    ) -> VecDeque<Suspect> {
        self.latest_success = self.latest_success.max(call);
        self.records.remove(&ticket);
        let Some(ended) = self.current.take_if(|outage| outage.probe == Some(ticket)) else {
            return VecDeque::new();
        };
        for passed in untried.range(..ticket) {
            self.remember(*passed, Record { calls_by_then: 0, is_straggler: false });
        }
        ended.suspects
    }

    fn remember(&mut self, ticket: Ticket, record: Record) {
        if self.records.len() >= Self::MAX_REMEMBERED {
            self.records.pop_first();
        }
        self.records.insert(ticket, record);
    }

    /// A call ended in a way that says nothing about the outage, so the next probe goes at once.
    pub fn inconclusive(&mut self, ticket: Ticket) {
        self.current.take_if(|outage| {
            outage.probe.take_if(|probe| *probe == ticket).is_some() && outage.suspects.is_empty()
        });
    }

    /// The message to probe with, once a probe is due. It is mostly an untried one, but now and
    /// then the oldest suspect, in case only those can succeed.
    pub fn next_probe(&mut self, untried: &mut BTreeSet<Ticket>) -> Option<Ticket> {
        let outage = self.current.as_mut()?;
        let takes_untried = outage.suspects.len() <= 1 || !outage.rounds.is_multiple_of(4);
        let untried = takes_untried.then(|| untried.pop_last()).flatten();
        outage.probe = untried.or_else(|| Some(outage.suspects.pop_front()?.ticket));
        outage.probe
    }

    /// Forgets the messages that wait for a probe.
    pub fn release(&mut self) {
        self.current = None;
    }
}

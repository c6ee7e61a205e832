//! Tells an outage, which pauses the pipeline, from one message that is always unavailable.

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
    /// For each message that was unavailable, the last call handed out by then. It outlives a nak,
    /// so that a known straggler does not pause the pipeline each time that it returns.
    failed_at: BTreeMap<Ticket, CallNumber>,
}

struct Outage {
    blocker: Blocker,
    /// Messages that were tried in this outage, longest waiting first.
    suspects: VecDeque<Ticket>,
    probe: Option<Ticket>,
    probe_at: Instant,
    rounds: u32,
    /// The handler named a delay, which no probe may cut short.
    told_to_wait: bool,
}

impl Outages {
    const MOST_REMEMBERED: usize = 50_000;

    pub fn blocker(&self) -> Option<&Blocker> {
        self.current.as_ref().map(|outage| &outage.blocker)
    }

    pub fn probe_at(&self) -> Option<Instant> {
        let outage = self.current.as_ref()?;
        outage.probe.is_none().then_some(outage.probe_at)
    }

    /// Notes that a message was unavailable, and tells whether that is its own fault: it was so
    /// before, and a call that began since then has succeeded.
    pub fn is_straggler(&mut self, ticket: Ticket, calls_so_far: CallNumber) -> bool {
        if self.failed_at.len() >= Self::MOST_REMEMBERED {
            self.failed_at.pop_first();
        }
        let before = self.failed_at.insert(ticket, calls_so_far);
        before.is_some_and(|before| before < self.latest_success)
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
            told_to_wait: false,
        });
        outage.suspects.push_back(ticket);
        let was_probe = outage.probe.take_if(|probe| *probe == ticket).is_some();
        if was_probe {
            outage.rounds = outage.rounds.saturating_add(1);
            (outage.blocker, outage.told_to_wait) = (blocker, false);
        }
        if was_probe || asked.is_some() {
            outage.probe_at = outage.probe_at.max(now + backoff.probe_delay(outage.rounds, asked));
            outage.told_to_wait |= asked.is_some();
        }
    }

    /// Only a probe ends the outage: other calls began before it did. Returns the messages to run again.
    pub fn succeeded(&mut self, ticket: Ticket, call: CallNumber) -> VecDeque<Ticket> {
        self.latest_success = self.latest_success.max(call);
        self.failed_at.remove(&ticket);
        let ended = self.current.take_if(|outage| outage.probe == Some(ticket));
        ended.map(|outage| outage.suspects).unwrap_or_default()
    }

    /// A call ended in a way that says nothing about the outage, so the next probe goes at once.
    pub fn inconclusive(&mut self, ticket: Ticket) {
        self.current.take_if(|outage| {
            outage.probe.take_if(|probe| *probe == ticket).is_some() && outage.suspects.is_empty()
        });
    }

    /// The message to probe with now, if any: an untried one by preference. One failing message
    /// alone is no evidence of an outage, so another is tried without delay.
    pub fn next_probe(&mut self, untried: &mut BTreeSet<Ticket>, now: Instant) -> Option<Ticket> {
        let outage = self.current.as_mut().filter(|outage| outage.probe.is_none())?;
        let is_due = now >= outage.probe_at;
        if is_due || (outage.suspects.len() == 1 && !outage.told_to_wait) {
            outage.probe = untried.pop_first();
        }
        if is_due && outage.probe.is_none() {
            outage.probe = outage.suspects.pop_front();
        }
        outage.probe
    }

    /// Gives up the messages that wait for a probe.
    pub fn release(&mut self) -> VecDeque<Ticket> {
        self.current.take().map(|outage| outage.suspects).unwrap_or_default()
    }
}

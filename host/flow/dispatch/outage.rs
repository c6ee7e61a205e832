//! Tells an outage, which pauses the pipeline, from messages that are always unavailable.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::flow::Backoff;
use crate::flow::held::Slot;
use crate::flow::io::CallNumber;
use crate::flow::verdict::Blame;
use crate::model::{Blocker, BlockerKind, MessageKey};

/// This many different messages that are unavailable, with no success since, are an outage.
pub const SEVERAL: usize = 8;
/// Fewer show as a blocker once nothing has succeeded for this long.
const SHOWN_AFTER: Duration = Duration::from_secs(2);
const MAX_REMEMBERED: usize = 50_000;

#[derive(Default)]
pub struct Outages {
    streak: Option<Streak>,
    latest_success: CallNumber,
    /// It outlives a nak, so that a known straggler does not pause the pipeline when it returns.
    records: BTreeMap<MessageKey, Record>,
}

#[derive(Clone, Copy)]
struct Record {
    /// The last call handed out when the message was last unavailable.
    calls_by_then: CallNumber,
    is_straggler: bool,
}

/// The calls that have met an outage since the last success.
struct Streak {
    blocker: Blocker,
    since: Instant,
    first_call: CallNumber,
    suspects: std::collections::BTreeSet<Slot>,
    pause: Option<Pause>,
}

/// One call at a time probes whether the outage is over.
struct Pause {
    probe: Option<CallNumber>,
    probe_at: Instant,
    rounds: u32,
}

impl Outages {
    fn pause(&self) -> Option<&Pause> {
        self.streak.as_ref()?.pause.as_ref()
    }

    fn pause_mut(&mut self) -> Option<&mut Pause> {
        self.streak.as_mut()?.pause.as_mut()
    }

    pub fn is_paused(&self) -> bool {
        self.pause().is_some()
    }

    pub fn blocker(&self, now: Instant) -> Option<&Blocker> {
        let is_shown =
            |streak: &&Streak| streak.pause.is_some() || now >= streak.since + SHOWN_AFTER;
        self.streak.as_ref().filter(is_shown).map(|streak| &streak.blocker)
    }

    /// What the latest suspect met.
    pub fn cause(&self) -> Option<&Blocker> {
        self.streak.as_ref().map(|streak| &streak.blocker)
    }

    /// Since when the host itself has been unable to run calls.
    pub fn host_fault(&self) -> Option<(Instant, &Blocker)> {
        let streak = self.streak.as_ref().filter(|it| it.blocker.kind == BlockerKind::Host)?;
        Some((streak.since, &streak.blocker))
    }

    pub fn suspects(&self) -> usize {
        self.streak.as_ref().map_or(0, |streak| streak.suspects.len())
    }

    /// `None` while a probe is under way.
    pub fn probe_at(&self) -> Option<Instant> {
        self.pause().filter(|pause| pause.probe.is_none()).map(|pause| pause.probe_at)
    }

    /// A probe is mostly with an untried message, but now and then with a suspect, in case only
    /// those can succeed.
    pub fn prefers_untried(&self) -> bool {
        self.pause().is_none_or(|pause| pause.rounds % 4 != 3)
    }

    /// How many untried messages to hold. Probes take the newest, so each looks further along the
    /// stream, past a run of messages that only look like an outage.
    pub fn lookahead(&self) -> usize {
        self.pause().map_or(0, |pause| 16 * (pause.rounds as usize + 1).min(16))
    }

    pub fn begin_probe(&mut self, call: CallNumber) {
        if let Some(pause) = self.pause_mut() {
            pause.probe = Some(call);
        }
    }

    /// Notes that a message was unavailable. `None` blames an outage.
    pub fn blame(&mut self, key: MessageKey, calls_so_far: CallNumber) -> Option<Blame> {
        let blame = match self.records.get(&key) {
            Some(record) if record.calls_by_then < self.latest_success => Some(Blame::Straggler),
            Some(record) if record.is_straggler => Some(Blame::Unproven),
            _ => None,
        };
        self.remember(key, Record { calls_by_then: calls_so_far, is_straggler: blame.is_some() });
        blame
    }

    /// The delay that a handler asks for is its own message's, and has no say here.
    pub fn suspect(
        &mut self,
        slot: Slot,
        call: CallNumber,
        blocker: Blocker,
        now: Instant,
        backoff: &mut Backoff,
    ) {
        let streak = self.streak.get_or_insert_with(|| Streak {
            blocker: blocker.clone(),
            since: now,
            first_call: call,
            suspects: Default::default(),
            pause: None,
        });
        if streak.suspects.len() < MAX_REMEMBERED {
            streak.suspects.insert(slot);
        }
        if streak.suspects.len() >= SEVERAL || blocker.kind == BlockerKind::Host {
            let pause = streak.pause.get_or_insert(Pause { probe: None, probe_at: now, rounds: 0 });
            if pause.probe.take_if(|probe| *probe == call).is_some() {
                pause.rounds = pause.rounds.saturating_add(1);
                pause.probe_at = now + backoff.probe_delay(pause.rounds, None);
            }
        }
        streak.blocker = blocker;
    }

    /// A call has ended, and if it was the probe, has shown nothing. The next goes at once.
    pub fn end_call(&mut self, call: CallNumber) {
        if let Some(pause) = self.pause_mut() {
            pause.probe.take_if(|probe| *probe == call);
        }
    }

    pub fn forget(&mut self, key: MessageKey) {
        self.records.remove(&key);
    }

    /// Any success ends a pause. Returns the suspects that are worth another try at once, which they
    /// are not if the call began before they failed. `untried` are the messages that a probe passed
    /// over, which are under the same suspicion.
    pub fn succeeded(
        &mut self,
        call: CallNumber,
        untried: impl Iterator<Item = MessageKey>,
    ) -> Vec<Slot> {
        self.latest_success = self.latest_success.max(call);
        let Some(ended) = self.streak.take() else { return Vec::new() };
        if ended.pause.is_some_and(|pause| pause.probe == Some(call)) {
            untried.for_each(|key| {
                self.remember(key, Record { calls_by_then: 0, is_straggler: false })
            });
        }
        ended.suspects.into_iter().filter(|_| call > ended.first_call).collect()
    }

    fn remember(&mut self, key: MessageKey, record: Record) {
        if self.records.len() >= MAX_REMEMBERED {
            self.records.pop_first();
        }
        self.records.insert(key, record);
    }

    /// For new settings, under which the next probe need not wait.
    pub fn hurry(&mut self, now: Instant) {
        if let Some(pause) = self.pause_mut() {
            pause.probe_at = now;
            pause.rounds = 0;
        }
    }

    /// No suspect is left.
    pub fn end(&mut self) {
        self.streak = None;
    }
}

//! Writes that await their confirmation, and the stall while they cannot be stored.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::{DefaultKey, Key as _, KeyData, SlotMap};

use super::held::Slot;
use super::io::Port;
use super::{Backoff, Output};
use crate::model::{Blocker, BlockerKind, Write, WriteId};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const WHILE_EMPTYING: Duration = Duration::from_millis(100);

pub struct Outbox {
    /// Since when, and why, the connection for writes is down.
    pub lost: Option<(Instant, Blocker)>,
    pending: SlotMap<DefaultKey, Pending>,
    /// The serial of the newest write that was confirmed, and when any last was.
    latest_answered: u64,
    answered_at: Instant,
    /// When the broker last denied a subject that no write in flight had.
    other_denial_at: Option<Instant>,
    stall: Option<Stall>,
}

struct Pending {
    slot: Slot,
    write: Arc<Write>,
    /// Counts up with each sending.
    serial: u64,
    progress: Progress,
    was_refused: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Sent(Instant),
    /// Its refusal is being looked into.
    SetAside,
    /// It waits to be sent again.
    Refused,
}

/// Lasts until every write that was refused is stored.
struct Stall {
    blocker: Blocker,
    refused: usize,
    rounds: u32,
    retry_at: Option<Instant>,
}

fn key_of(id: WriteId) -> DefaultKey {
    KeyData::from_ffi(id).into()
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            lost: None,
            pending: SlotMap::new(),
            latest_answered: 0,
            answered_at: now,
            other_denial_at: None,
            stall: None,
        }
    }

    /// Uses none of an earlier outbox's ids, whose answers may still come.
    pub fn follow(&mut self, earlier: Self) {
        self.pending = earlier.pending;
        self.pending.clear();
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.stall.as_ref().map(|stall| &stall.blocker)
    }

    /// Whether there is a stall that will not pass by itself.
    pub fn needs_operator(&self) -> bool {
        self.blocker().is_some_and(|blocker| blocker.kind != BlockerKind::Broker)
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.stall.as_ref()?.retry_at
    }

    pub fn get(&self, id: WriteId) -> Option<(Slot, &Write)> {
        self.pending.get(key_of(id)).map(|pending| (pending.slot, &*pending.write))
    }

    pub fn send(&mut self, slot: Slot, write: Write, port: &mut Port) -> WriteId {
        let write = Arc::new(write);
        let id = self.add(slot, write.clone(), port);
        port.push(Output::Write(id, write));
        id
    }

    /// Sends nothing, for a write that is to be refused at once.
    pub fn add(&mut self, slot: Slot, write: Arc<Write>, port: &mut Port) -> WriteId {
        let key = self.pending.insert(Pending {
            slot,
            write,
            serial: port.serial(),
            progress: Progress::Sent(port.now),
            was_refused: false,
        });
        key.data().as_ffi()
    }

    pub fn confirm(&mut self, id: WriteId, now: Instant) -> Option<(Slot, Arc<Write>)> {
        let pending = self.pending.get(key_of(id))?;
        self.latest_answered = self.latest_answered.max(pending.serial);
        self.answered_at = now;
        // A stream that takes some of what it refused is being emptied, so keep pace with it.
        if let Some(stall) = self.stall.as_mut().filter(|_| pending.was_refused) {
            stall.rounds = 0;
            stall.retry_at = stall.retry_at.min(Some(now + WHILE_EMPTYING));
        }
        self.remove(id)
    }

    pub fn remove(&mut self, id: WriteId) -> Option<(Slot, Arc<Write>)> {
        let pending = self.pending.remove(key_of(id))?;
        if pending.was_refused {
            self.stall.take_if(|stall| {
                stall.refused -= 1;
                stall.refused == 0
            });
        }
        Some((pending.slot, pending.write))
    }

    pub fn note_other_denial(&mut self, now: Instant) {
        self.other_denial_at = Some(now);
    }

    /// A denial names the subject that a write was mapped to, so any since it was sent may be its own.
    pub fn may_be_denied(&self, id: WriteId) -> bool {
        let progress = self.pending.get(key_of(id)).map(|pending| pending.progress);
        matches!(progress, Some(Progress::Sent(at)) if self.other_denial_at >= Some(at))
    }

    pub fn set_aside(&mut self, id: WriteId) {
        if let Some(pending) = self.pending.get_mut(key_of(id)) {
            pending.progress = Progress::SetAside;
        }
    }

    pub fn refuse(&mut self, id: WriteId, blocker: Blocker, now: Instant, backoff: &mut Backoff) {
        let Some(pending) = self.pending.get_mut(key_of(id)) else { return };
        let is_new = !std::mem::replace(&mut pending.was_refused, true);
        pending.progress = Progress::Refused;
        let refused = self.stall.as_ref().map_or(0, |stall| stall.refused) + usize::from(is_new);
        let (rounds, retry_at) = match self.stall {
            Some(Stall { rounds, retry_at: Some(at), .. }) => (rounds, at),
            Some(Stall { rounds: 0, .. }) => (1, now + WHILE_EMPTYING),
            Some(Stall { rounds, .. }) => {
                let rounds = rounds.saturating_add(1);
                (rounds, now + backoff.probe_delay(rounds, None))
            }
            None => (1, now + backoff.probe_delay(1, None)),
        };
        self.stall = Some(Stall { blocker, refused, rounds, retry_at: Some(retry_at) });
    }

    /// Brings the next round forward, when there is reason to hope.
    pub fn hurry(&mut self, now: Instant) {
        if let Some(Stall { retry_at: Some(at), .. }) = &mut self.stall {
            *at = now;
        }
    }

    /// Sends the refused writes again, oldest first, once it is time.
    pub fn resend(&mut self, port: &mut Port) {
        let now = port.now;
        if self.stall.as_mut().and_then(|stall| stall.retry_at.take_if(|at| *at <= now)).is_none() {
            return;
        }
        for id in self.select(|pending| pending.progress == Progress::Refused) {
            let Some(pending) = self.pending.get_mut(key_of(id)) else { continue };
            pending.progress = Progress::Sent(now);
            pending.serial = port.serial();
            port.push(Output::Write(id, pending.write.clone()));
        }
    }

    pub fn refused(&self, matches: impl Fn(&Write) -> bool) -> Vec<WriteId> {
        self.select(|it| it.progress == Progress::Refused && matches(&it.write))
    }

    pub fn in_flight(&self, matches: impl Fn(&Write) -> bool) -> Vec<WriteId> {
        self.select(|it| matches!(it.progress, Progress::Sent(_)) && matches(&it.write))
    }

    /// A write is taken for lost when its answer is late and either a later one was answered or the
    /// broker has gone quiet. A deep queue on a slow link is neither.
    pub fn overdue(&self, now: Instant) -> Vec<WriteId> {
        let is_quiet = now >= self.answered_at + ANSWER_WITHIN;
        self.select(|pending| {
            matches!(pending.progress, Progress::Sent(at) if now >= at + ANSWER_WITHIN)
                && (is_quiet || pending.serial < self.latest_answered)
        })
    }

    /// The messages that have a write which was refused.
    pub fn stalled_messages(&self) -> BTreeSet<Slot> {
        let refused = self.pending.values().filter(|pending| pending.was_refused);
        refused.map(|pending| pending.slot).collect()
    }

    /// In the order in which they were sent.
    fn select(&self, matches: impl Fn(&Pending) -> bool) -> Vec<WriteId> {
        let matching = self.pending.iter().filter(|(_, pending)| matches(pending));
        let mut found: Vec<_> =
            matching.map(|(key, it)| (it.serial, key.data().as_ffi())).collect();
        found.sort_unstable();
        found.into_iter().map(|(_, id)| id).collect()
    }
}

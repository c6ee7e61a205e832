//! One host's part in one cron.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Action, Claim, Guard, Record, Target, Trace, View};
use crate::config::{Missed, Timetable};
use crate::model::{Answer, Blocker, BlockerKind, Refusal};

/// How long a claim is left to its host.
const PATIENCE: Duration = Duration::from_secs(2);
/// A running host stores every tick that is less late than this. Beyond it, there was downtime.
const LATEST: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_secs(15);
const SOON: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// After this many conflicts, other publishers are too busy for a guard.
const TRIES: u32 = 6;
/// How much of the duplicate window must be left for a write to rely on it.
const ID_MARGIN: Duration = Duration::from_secs(30);

pub struct Ticker {
    timetable: Timetable,
    missed: Missed,
    /// When this host first saw the broker, or came back from downtime.
    watching_since: Option<Timestamp>,
    /// Whether the record has ever had this host's timetable.
    is_adopted: bool,
    /// The record, as last read or written.
    known: Option<(Record, u64)>,
    writing: Option<Record>,
    /// Since when the record has had this revision, with the stream in order.
    unchanged: Option<(u64, Timestamp)>,
    /// What this host has learnt about the claim of a revision.
    learnt: Option<(u64, Learnt)>,
    stored: Option<Timestamp>,
    trouble: Option<Blocker>,
}

#[derive(Clone, Copy, PartialEq)]
enum Learnt {
    /// The claim is this host's, and its write may have been stored.
    Sent,
    Refused,
    /// The stream refused the first write with the claim's id, and so refuses all others.
    IdSpoilt,
}

fn since(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}

impl Ticker {
    pub fn new(timetable: Timetable, missed: Missed) -> Self {
        let (watching_since, is_adopted, known, writing, unchanged, learnt, stored, trouble) =
            Default::default();
        Self {
            timetable,
            missed,
            watching_since,
            is_adopted,
            known,
            writing,
            unchanged,
            learnt,
            stored,
            trouble,
        }
    }

    pub fn reconfigure(&mut self, timetable: Timetable, missed: Missed) {
        if timetable != self.timetable {
            *self = Self { stored: self.stored, ..Self::new(timetable, missed) };
        }
        self.missed = missed;
    }

    pub fn record(&self) -> Option<&Record> {
        self.known.as_ref().map(|(record, _)| record)
    }

    /// Why ticks cannot be stored now.
    pub fn trouble(&self) -> Option<&Blocker> {
        self.trouble.as_ref()
    }

    pub fn looked(&mut self, view: Result<View, Blocker>) -> Action {
        let View { record, target, now } = match view {
            Ok(view) => view,
            Err(blocker) => return self.blocked(blocker),
        };
        self.watching_since.get_or_insert(now);
        self.known.clone_from(&record);
        let timetable = self.timetable.to_string();
        let Some((record, revision)) = record else {
            return self.write(Record::new(timetable, now));
        };
        self.is_adopted |= record.timetable == timetable;
        if let Some(settled) = self.settled() {
            return self.write(settled);
        }
        if !self.is_adopted && record.claim.is_none() {
            return self.write(Record { timetable, through: record.through.max(now), ..record });
        }
        match (target, record.claim.clone()) {
            (Err(blocker), _) => self.blocked(blocker),
            (Ok(target), Some(claim)) => self.follow_up(record, revision, claim, target, now),
            (Ok(target), None) => self.next_tick(record, revision, target, now),
        }
    }

    /// `None` means that another host wrote first.
    pub fn wrote(&mut self, revision: Result<Option<u64>, Blocker>) -> Action {
        let (record, revision) = match (self.writing.take(), revision) {
            (Some(record), Ok(Some(revision))) => (record, revision),
            (_, Err(blocker)) => return self.blocked(blocker),
            _ => return Action::Look(SOON),
        };
        self.is_adopted |= record.timetable == self.timetable.to_string();
        let action = match record.claim.clone() {
            Some(claim) => {
                self.learnt = Some((revision, Learnt::Sent));
                Action::Send(claim)
            }
            None if self.trouble.is_some() => Action::Look(RETRY_AFTER),
            None => Action::Look(Duration::ZERO),
        };
        self.known = Some((record, revision));
        action
    }

    pub fn sent(&mut self, answer: Answer) -> Action {
        let claim = self.record().and_then(|record| record.claim.clone());
        let (Some(claim), Some((_, learnt))) = (claim, &mut self.learnt) else {
            return Action::Look(SOON);
        };
        match answer {
            Answer::Conflict | Answer::FalseDuplicate | Answer::Refused(..) if !claim.has_rival => {
                *learnt = Learnt::Refused;
            }
            Answer::FalseDuplicate => *learnt = Learnt::IdSpoilt,
            _ => {}
        }
        let is_conflict = matches!(answer, Answer::Conflict);
        self.trouble = match answer.into_result(&claim.place.subject) {
            Ok(_) => {
                self.stored = Some(claim.tick);
                None
            }
            Err(_) if is_conflict => None,
            Err(Refusal::ForNow(blocker)) => Some(blocker),
            Err(Refusal::Never(reason)) => Some(BlockerKind::Conflict.because(reason)),
        };
        match self.settled() {
            Some(record) => self.write(record),
            None => Action::Look(if is_conflict { Duration::ZERO } else { RETRY_AFTER }),
        }
    }

    /// The record without its claim, if this host knows how that ended.
    fn settled(&self) -> Option<Record> {
        let (record, revision) = self.known.clone()?;
        let tick = record.claim.as_ref()?.tick;
        if self.stored == Some(tick) {
            return Some(Record { last: Some(tick), ..passed(record, tick) });
        }
        let conflicts = record.conflicts.saturating_add(self.trouble.is_none().into());
        (self.learnt == Some((revision, Learnt::Refused))).then_some(Record {
            claim: None,
            conflicts,
            ..record
        })
    }

    fn next_tick(
        &mut self,
        mut record: Record,
        revision: u64,
        target: Target,
        now: Timestamp,
    ) -> Action {
        let mut watching_since = self.watching_since.unwrap_or(now);
        if record.timetable != self.timetable.to_string() {
            // Another host's file differs, and what it left out is not this one's to make up.
            record.through = record.through.max(watching_since);
        }
        if since(now, record.through) > LATEST {
            return self.blocked(BlockerKind::Conflict.because(format!(
                "its ticks are recorded as done up to {}, which is ahead of the broker's clock; \
                 correct that clock, or delete the cron's key in the control bucket",
                record.through
            )));
        }
        let next = self.timetable.after(record.through);
        let Some(mut tick) = next.filter(|tick| *tick <= now) else {
            self.trouble = None;
            return Action::Look(next.map_or(LOOK_EVERY, |tick| since(now, tick).min(LOOK_EVERY)));
        };
        if since(tick, now) > LATEST {
            watching_since = *self.watching_since.insert(now);
        } else if tick <= watching_since {
            // It was no downtime if another host is about to store the tick.
            let unchanged = self.unchanged.filter(|(known, _)| *known == revision);
            if since(self.unchanged.insert(unchanged.unwrap_or((revision, now))).1, now) < PATIENCE
            {
                return Action::Look(SOON);
            }
        }
        if let Some(latest) = self.timetable.latest(record.through, watching_since) {
            let left_out = match self.missed {
                Missed::Skip => Some(latest),
                Missed::Latest => {
                    self.timetable.latest(record.through, latest - SignedDuration::from_nanos(1))
                }
            };
            if let Some(last) = left_out {
                let first = record.missed.filter(|[_, end]| *end == record.through);
                record.missed = Some([first.map_or(tick, |[first, _]| first), last]);
                record.through = last;
            }
            if self.missed == Missed::Skip {
                return self.write(record);
            }
            tick = latest;
        }
        let claim = claim(tick, record.conflicts, revision, target, now);
        self.write(Record { claim: Some(claim), ..record })
    }

    /// Finds out what became of a claim.
    fn follow_up(
        &mut self,
        record: Record,
        revision: u64,
        old: Claim,
        target: Target,
        now: Timestamp,
    ) -> Action {
        let learnt = self.learnt.filter(|(about, _)| *about == revision).map(|(_, it)| it);
        let age = now.duration_since(old.at).unsigned_abs();
        if learnt.is_none() && age < PATIENCE {
            return Action::Look(SOON);
        }
        let is_same_stream = target.place == old.place && target.last_sequence >= old.after;
        let has_moved = target.last_sequence > old.after;
        let in_doubt_since = match target.trace {
            Trace::Found => {
                self.trouble = None;
                return self.write(Record { last: Some(old.tick), ..passed(record, old.tick) });
            }
            _ if learnt == Some(Learnt::IdSpoilt) => None,
            Trace::Absent if is_same_stream => old.in_doubt_since,
            _ => old.in_doubt_since.or(Some(old.at)),
        };
        // A tick in doubt is sent again only while the stream would know it by its id.
        let remembers = |at| is_same_stream && since(at, now) + ID_MARGIN < target.duplicate_window;
        if in_doubt_since.is_some_and(|at| !remembers(at)) {
            return self.write(Record { unconfirmed: Some(old.tick), ..passed(record, old.tick) });
        }
        // Another host's silence says nothing about other publishers.
        let conflicts = record.conflicts.saturating_add((has_moved && learnt.is_some()).into());
        let nonce = if learnt == Some(Learnt::IdSpoilt) { revision } else { old.nonce };
        // With that guard, no earlier write can be stored once the stream has moved on.
        let is_over = old.guard == Guard::Stream && has_moved && in_doubt_since.is_none();
        let claim = (!is_over).then(|| Claim {
            has_rival: true,
            in_doubt_since,
            ..claim(old.tick, conflicts, nonce, target, now)
        });
        self.write(Record { claim, conflicts, ..record })
    }

    fn write(&mut self, record: Record) -> Action {
        self.writing = Some(record.clone());
        Action::Write(record, self.known.as_ref().map(|(_, revision)| *revision))
    }

    fn blocked(&mut self, blocker: Blocker) -> Action {
        self.trouble = Some(blocker);
        self.unchanged = None;
        Action::Look(RETRY_AFTER)
    }
}

fn passed(record: Record, tick: Timestamp) -> Record {
    Record { through: record.through.max(tick), claim: None, conflicts: 0, ..record }
}

/// Takes the strongest guard that other publishers leave a chance.
fn claim(tick: Timestamp, conflicts: u32, nonce: u64, target: Target, now: Timestamp) -> Claim {
    // A weaker guard needs the help of the duplicate window, so a short one is worth more tries.
    let tries = if target.duplicate_window > ID_MARGIN { TRIES } else { 5 * TRIES };
    // The subject's last sequence is as good as the stream's, unless acks bring an earlier one back.
    let on_stream = if target.keeps_acked { 2 } else { tries };
    let guard = match conflicts {
        _ if conflicts < on_stream => Guard::Stream,
        _ if conflicts < on_stream + tries => Guard::Subject(target.last_on_subject),
        _ => Guard::Id,
    };
    let (place, after) = (target.place, target.last_sequence);
    Claim { tick, at: now, place, after, guard, nonce, has_rival: false, in_doubt_since: None }
}

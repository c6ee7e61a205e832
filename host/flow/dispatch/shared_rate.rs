//! A rate over all hosts. A host with messages to call books the next free slice of a shared timeline,
//! by compare-and-set, and is granted a permit for each interval of it.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::permits::Permits;
use super::timeline::Booking;
use crate::flow::io::{Asker, Port};
use crate::flow::window::Window;
use crate::flow::{ControlKey, Found, Lookup};
use crate::model::{Blocker, BlockerKind, KvEntry, KvExpect};

/// The longest slice, unless one call takes longer.
const SLICE: Duration = Duration::from_millis(100);
/// How far ahead a host books. What lies further off would be lost if it stopped.
const HORIZON: Duration = Duration::from_secs(1);
/// A host's horizon grows by this part of the time that it has waited, so that hosts take turns.
const SENIORITY: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
/// A booking that takes longer says too little about when its slice is.
const SLOWEST_BOOKING: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub struct SharedRate {
    pub interval: Duration,
    pub permits: Permits,
    /// Counts the messages whose calls have returned.
    pub throughput: Window,
    pub trouble: Option<Blocker>,
    stage: Stage,
    /// Of the lookup whose answer counts.
    serial: u64,
    asked_at: Instant,
    waiting_since: Option<Instant>,
}

enum Stage {
    /// It may read again from then on.
    Resting(Instant),
    Reading,
    /// The timeline, the broker's time, and this host's when it learnt them.
    Read(Option<KvEntry>, Timestamp, Instant),
    /// These permits, from then on.
    Booking(Instant, u32),
}

/// What the dispatcher could do with permits.
pub struct Demand {
    pub ready: usize,
    pub batch_size: usize,
    /// How many messages fit in the calls that could start now, and in all calls.
    pub room: usize,
    pub capacity: usize,
    /// The least time between two messages that `rate_per_host` allows.
    pub own_interval: Duration,
}

fn within(span: Duration, interval: Duration) -> usize {
    span.as_nanos().checked_div(interval.as_nanos()).map_or(usize::MAX, |count| count as usize)
}

impl SharedRate {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            permits: Permits::new(interval, now),
            throughput: Window::new(now),
            trouble: None,
            stage: Stage::Resting(now),
            serial: 0,
            asked_at: now,
            waiting_since: None,
        }
    }

    /// How many messages should be ready, to fill a slice.
    pub fn lookahead(&self) -> usize {
        within(SLICE, self.interval).min(self.permits.appetite)
    }

    /// How many calls may wait for a worker. They could start at once, so it is what a timer's tick is worth.
    pub fn queue_length(&self) -> usize {
        within(Duration::from_millis(5), self.interval)
    }

    /// When a call that is otherwise due can go, or a permit can be asked for. `None` awaits an answer.
    pub fn wake_at(&self) -> Option<Instant> {
        match self.stage {
            Stage::Resting(until) => self.permits.next_at().or(Some(until)),
            _ => self.permits.next_at(),
        }
    }

    /// No message waits, so nothing is blocked and the host loses its place in line.
    pub fn rest(&mut self, now: Instant) {
        (self.trouble, self.waiting_since) = (None, None);
        if matches!(self.stage, Stage::Read(..)) {
            self.stage = Stage::Resting(now);
        }
    }

    /// Books more permits, if the demand needs them. It begins to only while a call `is_due`.
    pub fn provide(&mut self, demand: &Demand, is_due: bool, port: &mut Port) {
        let now = port.now;
        let is_wanted = demand.ready > self.permits.count() && self.permits.has_room(now);
        match std::mem::replace(&mut self.stage, Stage::Resting(now)) {
            Stage::Resting(until) if is_wanted && is_due && now >= until => {
                (self.stage, self.asked_at) = (Stage::Reading, now);
                self.ask(Lookup::ReadTimed(ControlKey::Rate), port);
            }
            Stage::Read(..) if !is_wanted => {}
            Stage::Read(entry, time, learnt_at) => {
                if let Err(blocker) = self.book(entry, time, learnt_at, demand, port) {
                    self.fail(blocker, now);
                }
            }
            stage => self.stage = stage,
        }
    }

    fn book(
        &mut self,
        entry: Option<KvEntry>,
        time: Timestamp,
        learnt_at: Instant,
        demand: &Demand,
        port: &mut Port,
    ) -> Result<(), Blocker> {
        let last = entry.as_ref().map(|entry| Booking::decode(&entry.value)).transpose()?;
        let wait = last.map_or(Duration::ZERO, |last| last.remaining(time, self.interval));
        let horizon =
            HORIZON + (port.now - *self.waiting_since.get_or_insert(port.now)) / SENIORITY;
        let booking = if let Some(moved) = last.and_then(|last| last.after_clock_step(time)) {
            self.stage = Stage::Booking(port.now, 0);
            moved
        } else if wait > horizon {
            let sleep =
                ((wait - horizon) / (SENIORITY + 1) * SENIORITY).clamp(SLICE, LONGEST_SLEEP);
            (self.stage, self.trouble) = (Stage::Resting(port.now + sleep), None);
            return Ok(());
        } else {
            let permits = self.size(demand, wait.is_zero());
            // The broker's time was read no later than this, so the slice cannot begin early.
            self.stage = Stage::Booking(learnt_at + wait, permits);
            Booking::new(time, wait, permits, self.interval)
        };
        let expect = entry.map_or(KvExpect::Absent, |entry| KvExpect::Revision(entry.revision));
        self.ask(Lookup::Write(ControlKey::Rate, Some(booking.encode()), expect), port);
        Ok(())
    }

    /// As many as will be used, since the rest would be lost to all hosts.
    fn size(&self, demand: &Demand, is_uncontested: bool) -> u32 {
        let recent = self.throughput.recent();
        let unprovided = demand.ready - self.permits.count();
        // A steady trickle below the rate should not book for each message.
        let wanted = if is_uncontested { unprovided.max(recent / 2) } else { unprovided };
        let most = within(SLICE, self.interval.max(demand.own_interval / 2))
            .min(self.permits.appetite.max(demand.capacity))
            .min(demand.room + 4 * recent);
        let whole_calls = (most - most % demand.batch_size).max(demand.batch_size);
        wanted.min(whole_calls) as u32
    }

    fn ask(&mut self, lookup: Lookup, port: &mut Port) {
        self.serial = port.serial();
        port.look_up(Asker::Rate(self.serial), lookup);
    }

    pub fn on_answer(&mut self, serial: u64, found: Result<Found, Blocker>, now: Instant) {
        if serial != self.serial {
            return;
        }
        match (std::mem::replace(&mut self.stage, Stage::Resting(now)), found) {
            (_, Err(blocker)) => self.fail(blocker, now),
            _ if now > self.asked_at + SLOWEST_BOOKING => {
                self.fail(BlockerKind::Broker.because("the broker is too slow to answer"), now)
            }
            (Stage::Reading, Ok(Found::Timed(entry, time))) => {
                self.stage = Stage::Read(entry, time, now);
            }
            (Stage::Booking(start, permits @ 1..), Ok(Found::Done)) => {
                self.permits.grant(start.max(now), permits);
                (self.trouble, self.waiting_since) = (None, None);
            }
            _ => {}
        }
    }

    fn fail(&mut self, blocker: Blocker, now: Instant) {
        let detail = format!("cannot book a share of `rate`, so no call starts: {blocker}");
        self.trouble = Some(blocker.kind.because(detail));
        self.stage = Stage::Resting(now + RETRY_AFTER);
    }
}

//! Keeps timers from overfilling their stream, and says when one that has fired may go on.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::held::{Slot, Wait};
use super::steps::Step;
use super::{Depth, Flow, Settings};
use crate::model::{Blocker, BlockerKind, Route, Timer, Write};
use crate::stored::timer::{self, Fired, Scheduled, Subjects};

const SHARE_LASTS: Duration = Duration::from_secs(2);
const TRY_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);
const FULL_SHOWN_FOR: Duration = Duration::from_secs(1);
/// The wall clock may be set meanwhile, so a timer that came early looks at it this often.
const LOOK_AT_THE_CLOCK_EVERY: Duration = Duration::from_secs(1);

static FULL: LazyLock<Blocker> = LazyLock::new(|| {
    BlockerKind::Full.because(
        "the stream of timers is nearly full, and would evict waiting timers if it took more; raise \
         `timers.max_bytes`, or cancel some",
    )
});

pub struct Timers {
    pub subjects: Subjects,
    /// `None` if the stream has no size limit.
    room: Option<Room>,
    /// Until when to say that it is full.
    full_until: Option<Instant>,
}

struct Room {
    share: u64,
    left: u64,
    seen_at: Instant,
}

impl Timers {
    pub fn new(settings: &Settings) -> Self {
        Self {
            subjects: Subjects::new(&settings.namespace, &settings.name),
            room: None,
            full_until: None,
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.full_until.map(|_| &*FULL)
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.full_until
    }

    pub fn pass_time(&mut self, now: Instant) {
        self.full_until.take_if(|until| now >= *until);
    }

    pub fn follow_room(&mut self, room: Option<u64>, shares: u64, seen_at: Instant) {
        let share = room.map(|room| room / shares);
        self.room = share.map(|share| Room { share, left: share, seen_at });
    }

    /// For a message that has no record, and so no names. Its timers follow its stored outputs, so
    /// that one which becomes a dead letter for an output leaves none.
    pub fn schedule(&self, timers: Vec<Timer>, writes: &mut Vec<Write>) {
        let schedule = |timer| self.subjects.schedule(&Scheduled { timer, key: None });
        let at = writes.partition_point(|write| write.route == Route::Stored);
        writes.splice(at..at, timers.into_iter().map(schedule));
    }

    /// How many of these writes go together, if they begin with some for the stream of timers.
    pub fn round(&self, writes: &[Write]) -> Option<usize> {
        let count = writes.iter().take_while(|write| self.subjects.has(write)).count();
        // Where there is a limit, each needs room for itself.
        (count > 0).then_some(if self.room.is_some() { 1 } else { count })
    }
}

impl Flow {
    /// The step `Due`, for a timer that the broker has fired.
    pub(super) fn take_up_timer(&mut self, slot: Slot) {
        if let Some(entry) = self.held.get(slot).filter(|it| Fired::of(&it.message).is_none()) {
            self.held.set_message(slot, timer::open(&entry.message));
        }
        let Some(entry) = self.held.get_mut(slot) else { return };
        let Some(timer) = Fired::of(&entry.message) else { return self.proceed(slot) };
        // The broker's clock may be ahead, and the handler reads this one.
        let early =
            timer.due().and_then(|due| Duration::try_from(due.duration_since(self.port.wall)).ok());
        if let Some(early) = early.filter(|early| !early.is_zero()) {
            entry.steps.add(Step::Due);
            return self.delay(slot, early.min(LOOK_AT_THE_CLOCK_EVERY), Wait::Early);
        }
        if timer.key().is_none() {
            entry.steps.remove(Step::Plan);
        } else if self.settings.pipeline.has_records() {
            return self.join_wave(slot);
        }
        self.proceed(slot);
    }

    /// A stream with schedules evicts when it is full, so the host stops first. Returns whether the
    /// message's next writes have to wait.
    pub(super) fn await_timer_room(&mut self, slot: Slot) -> bool {
        let (now, timers) = (self.port.now, &mut self.timers);
        let Some((room, entry)) = timers.room.as_mut().zip(self.held.get_mut(slot)) else {
            return false;
        };
        let is_schedule = |write: &&Write| timers.subjects.is_schedule(write);
        let Some(write) = entry.writes.next().filter(is_schedule) else { return false };
        let bytes = write.weight() as u64;
        if bytes <= room.left && now < room.seen_at + SHARE_LASTS {
            room.left -= bytes;
            return false;
        }
        if bytes > room.share {
            timers.full_until = Some(now + FULL_SHOWN_FOR);
        }
        entry.steps.add(Step::Write);
        self.refresher.request(Depth::Quick);
        self.delay(slot, TRY_FOR_ROOM_EVERY, Wait::Room);
        true
    }
}

//! Who has how much of the budget for calls, and who is next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Weak;
use std::task::Waker;

use super::Idle;
use super::small::SmallRoom;

/// An instance with several memories or many tables takes up to this many of the pool's slots.
pub const MAX_SLOTS_OF_ONE: usize = 4;

/// What the reserve leaves to the other calls at least, or a small host would run one at a time.
const LEAST_SHARED: usize = 16 << 20;
/// How far down the line a call that fits is woken.
const LOOK_AHEAD: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need {
    pub bytes: usize,
    pub slots: usize,
}

/// A place in line: the call's ticket, and one of its requests.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub ticket: u64,
    pub number: u64,
    /// The number of the charge that it is for.
    pub charge: u64,
    /// That charge stays tiny, as most do.
    pub is_small: bool,
    pub pipeline: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Granted,
    /// Evict an idle instance, and ask again.
    Evict,
    Wait,
    WaitWithReserve,
}

/// What a need is granted from.
enum Room {
    Shared,
    Small,
    Reserve,
}

pub struct Waiter {
    need: Need,
    /// Absent from when it is woken until it asks again.
    waker: Option<Waker>,
    has_evicted: bool,
}

pub struct Ledger {
    pub most: Need,
    pub used: Need,
    /// The most that one call of each loaded handler can take, and the number of its reservation.
    pub reservations: BTreeSet<(usize, u64)>,
    /// The ticket of the call that has the reserve, and what each of its charges has taken from it.
    pub holder: Option<u64>,
    from_reserve: BTreeMap<u64, Need>,
    small: SmallRoom,
    pub line: BTreeMap<Place, Waiter>,
    pub idle: BTreeMap<u64, Weak<dyn Idle>>,
}

impl Ledger {
    pub fn new(most: Need, small: SmallRoom) -> Self {
        let (used, reservations, from_reserve, line, idle) = Default::default();
        Self { most, used, reservations, holder: None, from_reserve, small, line, idle }
    }

    /// The bytes that are not the reserve.
    pub fn shared(&self) -> usize {
        let reserve = self.reservations.last().map_or(0, |(bytes, _)| *bytes);
        self.most.bytes.saturating_sub(reserve).max(LEAST_SHARED.min(self.most.bytes / 8))
    }

    fn shared_use(&self) -> Need {
        let taken = self.from_reserve.values().fold(Need::default(), |all, one| all.plus(*one));
        Need { bytes: self.used.bytes - taken.bytes, slots: self.used.slots - taken.slots }
    }

    pub fn is_overdrawn(&self) -> bool {
        self.shared_use().bytes > self.shared()
    }

    fn fits(&self, place: Place, need: Need) -> bool {
        self.room_for(place, need).is_some()
    }

    /// Large calls leave two sixteenths for small ones, and one for what is charged without asking.
    fn room_for(&self, place: Place, need: Need) -> Option<Room> {
        let all = self.used.plus(need);
        let fits_at_all = all.bytes <= self.most.bytes && all.slots <= self.most.slots;
        if self.holder == Some(place.ticket) {
            return fits_at_all.then_some(Room::Reserve);
        }
        let sixteenth = self.shared() / 16;
        let fits_small = || self.small.fits(2 * sixteenth, place.pipeline, need.bytes);
        if need == Need::default() {
            // A call that stays small does not stop for an overdraft that large ones made.
            let may_run = !self.is_overdrawn() || fits_at_all && self.small.spares(place.charge);
            return may_run.then_some(Room::Shared);
        }
        // Bytes go to any call that they are enough for, and the last slots to the first in line.
        let spare_slots =
            MAX_SLOTS_OF_ONE * if need.slots == 0 || self.is_first(place) { 1 } else { 2 };
        let after = self.shared_use().plus(need);
        if !fits_at_all || after.slots + spare_slots > self.most.slots {
            None
        } else if after.bytes <= 13 * sixteenth {
            Some(Room::Shared)
        } else {
            (place.is_small && fits_small()).then_some(Room::Small)
        }
    }

    fn is_first(&self, place: Place) -> bool {
        self.line.keys().next().is_none_or(|first| first.ticket >= place.ticket)
    }

    pub fn ask(&mut self, place: Place, need: Need, waker: &Waker, may_evict: bool) -> Answer {
        let is_next = self.is_first(place) || self.holder == Some(place.ticket);
        if is_next && !may_evict && !self.fits(place, need) {
            self.holder.get_or_insert(place.ticket);
        }
        let has_reserve = self.holder == Some(place.ticket);
        if let Some(room) = self.room_for(place, need) {
            self.line.remove(&place);
            self.used = self.used.plus(need);
            match room {
                Room::Shared => {}
                Room::Small => self.small.take(place.charge, place.pipeline, need.bytes),
                Room::Reserve => {
                    let taken = self.from_reserve.entry(place.charge).or_default();
                    *taken = taken.plus(need);
                }
            }
            return Answer::Granted;
        }
        self.line.insert(place, Waiter { need, waker: Some(waker.clone()), has_evicted: is_next });
        match (is_next && may_evict, has_reserve) {
            (true, _) => Answer::Evict,
            (false, true) => Answer::WaitWithReserve,
            (false, false) => Answer::Wait,
        }
    }

    pub fn add_unasked(&mut self, charge: u64, bytes: usize) {
        self.used.bytes += bytes;
        self.small.add(charge, bytes);
    }

    pub fn free(&mut self, charge: u64, freed: Need) {
        self.small.free(charge);
        self.idle.remove(&charge);
        self.from_reserve.remove(&charge);
        self.used.bytes -= freed.bytes;
        self.used.slots -= freed.slots;
    }

    pub fn end_call(&mut self, ticket: u64) {
        if self.holder == Some(ticket) {
            (self.holder, self.from_reserve) = Default::default();
        }
    }

    /// The waiters that should ask again: the first ones, the reserve's holder, small ones that have
    /// room now, and after an overdraft those that it alone stopped.
    pub fn who_can_go_on(&mut self, was_overdrawn: bool) -> Vec<Waker> {
        let has_small_room_grown = std::mem::take(&mut self.small.has_grown);
        let holder = self.holder.map(|ticket| Place { ticket, ..Place::default() });
        let of_holder = holder.and_then(|holder| self.line.range(holder..).next());
        let others = if was_overdrawn && !self.is_overdrawn() { usize::MAX } else { LOOK_AHEAD };
        let can_go_on = |&(&place, waiter): &(&Place, &Waiter)| {
            let has_other_ways = self.holder.is_none() || !waiter.has_evicted;
            self.fits(place, waiter.need) || (has_other_ways && self.is_first(place))
        };
        let near = of_holder.into_iter().chain(self.line.iter().take(others)).filter(can_go_on);
        // Counted for each pipeline, since each has a share of that room.
        let mut counts = BTreeMap::<u64, usize>::new();
        let far = self.line.iter().take(if has_small_room_grown { usize::MAX } else { 0 });
        let far_small = far.skip(others).filter(|it| it.0.is_small && can_go_on(it)).filter(|it| {
            *counts.entry(it.0.pipeline).and_modify(|count| *count += 1).or_insert(1) <= LOOK_AHEAD
        });
        let places: Vec<Place> = near.chain(far_small).map(|(place, _)| *place).collect();
        places.iter().filter_map(|place| self.line.get_mut(place)?.waker.take()).collect()
    }
}

impl Need {
    fn plus(self, more: Self) -> Self {
        Self { bytes: self.bytes + more.bytes, slots: self.slots + more.slots }
    }
}

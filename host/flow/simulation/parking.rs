//! The stream of parked messages, what can go wrong for one key, and each key's limits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::account::{Account, Invariant};
use super::agenda::Due;
use super::broker::Sent;
use super::faults::Fault;
use super::world::{SECOND, Sabotage, World};
use crate::config::{Pipeline, Rate};
use crate::flow::{Announcement, Errand, Found, Parked};
use crate::model::*;
use crate::stored::page::{Page, Spot};

#[derive(Default)]
pub struct Parking {
    /// By sequence, with the items in each.
    pub pages: BTreeMap<u64, (Option<Id>, Page, Vec<usize>)>,
    last_sequence: u64,
    pub is_full: bool,
    pub has_refused_progress: bool,
    pub paused: PausedKeys,
    /// The keys whose service is down, and those whose calls take this long.
    pub down: BTreeSet<u16>,
    pub slow: BTreeMap<u16, Duration>,
    /// How many copies have been stored, and how many errands were run.
    pub copies: usize,
    pub errands: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum KeyFault {
    Down(u16, bool),
    Pause(u16, bool),
    Full(bool),
    Heal,
}

/// Small, so that keys are parked often.
pub fn choose_limits(pipeline: &mut Pipeline, random: &mut fastrand::Rng) {
    let Some(per_key) = &mut pipeline.per_key else { return };
    per_key.max_waiting = random.choice([1, 3, 3, 10, 1_000]).unwrap();
    per_key.concurrency = Some(if pipeline.order.is_some() { 1 } else { random.u64(1..=4) });
    per_key.rate = Some(Rate { interval: SECOND / 10 }).filter(|_| random.u8(..3) == 0);
}

impl Account {
    /// `running` are the messages in calls that may still act.
    pub fn check_limits(&mut self, index: usize, running: &[usize], now: Duration) {
        let Some(per_key) = &self.settings.per_key else { return };
        let (key, most) = (self.items[index].key, self.settings.key_concurrency());
        let beside = running.iter().filter(|other| self.items[**other].key == key).count();
        // Calls that have had their turns may wait for a worker, and then start together.
        let own = self.items.iter().filter(|item| item.key == key && !item.is_disturbed);
        let mut starts = Vec::from_iter(own.flat_map(|item| &item.calls));
        starts.sort_unstable();
        let is_paced = per_key.rate.is_none_or(|rate| {
            let earlier = starts.iter().rev().skip(most).zip(0..);
            earlier
                .take(50)
                .all(|(at, turns)| now + rate.interval / 10 >= **at + rate.interval * turns)
        });
        self.check(Invariant::InLimits, beside < most, |_| format!("key {key} has too many calls"));
        self.check(Invariant::InLimits, is_paced, |_| format!("key {key} is beyond its rate"));
    }
}

impl World {
    pub fn strike_a_key(&mut self) {
        if self.settings.pipeline.per_key.is_none() {
            return;
        }
        let key = self.random.u16(..3);
        let fault: fn(u16, bool) -> KeyFault = match self.random.u8(..6) {
            0 | 1 => KeyFault::Down,
            2 => KeyFault::Pause,
            3 => |_, is_full| KeyFault::Full(is_full),
            _ => return,
        };
        self.strike(Fault::Key(fault(key, true)));
        let length = (8 * SECOND).mul_f64(self.random.f64());
        self.schedule(length, Due::Fault(Fault::Key(fault(key, false))));
    }

    pub fn strike_key(&mut self, fault: KeyFault) {
        let parking = &mut self.broker.parking;
        let paused = parking.paused.keys.clone();
        match fault {
            KeyFault::Down(key, true) => _ = parking.down.insert(key),
            KeyFault::Down(key, false) => _ = parking.down.remove(&key),
            KeyFault::Pause(key, true) => _ = parking.paused.keys.insert(key.to_string()),
            KeyFault::Pause(key, false) => _ = parking.paused.keys.remove(&key.to_string()),
            KeyFault::Full(is_full) => parking.is_full = is_full,
            KeyFault::Heal => {
                parking.down.clear();
                parking.paused.keys.clear();
                parking.is_full = false;
            }
        }
        if parking.paused.keys != paused {
            parking.paused.revision += 1;
            self.broker.sent.push(Sent::ToAll(Announcement::Changed));
        }
    }

    /// Only a write that came after its host had lost the lease can be left behind.
    pub fn has_nothing_parked(&self) -> bool {
        let account = &self.broker.account;
        let is_spent = |index: &usize| account.is_safe(*index);
        let mut pages = self.broker.parking.pages.values();
        pages.all(|(.., items)| account.had_hard_fault() && items.iter().all(is_spent))
    }

    pub fn run_errand(&mut self, host: usize, errand: Errand) -> Result<Found, Blocker> {
        let spot = |sequence| Spot { sequence, parts: None };
        let parking = &mut self.broker.parking;
        parking.errands += 1;
        let of =
            |key| Vec::from_iter(parking.pages.iter().filter(|it| it.1.0 == key).map(|it| *it.0));
        let (read, deleted) = match errand {
            Errand::List => {
                let keys = BTreeSet::from_iter(parking.pages.values().map(|(key, ..)| *key));
                let keys = keys.into_iter().filter(|_| self.sabotage != Some(Sabotage::HideParked));
                return Ok(Found::Parked(Box::new(Parked::Keys(keys.collect()))));
            }
            Errand::Append { key, after, .. } if of(key).pop().unwrap_or(0) != after => {
                return Ok(Found::Conflict);
            }
            Errand::Append { key, page, .. } => {
                let stored = self.store_page(key, Page::decode(&page).unwrap())?;
                return Ok(Found::Parked(Box::new(Parked::Stored(spot(stored)))));
            }
            Errand::Last(key) => (of(key).pop(), None),
            Errand::Next(key, from) => (of(key).into_iter().find(|at| *at >= from), None),
            Errand::Delete(_, spot) => (None, Some(vec![spot.sequence])),
            Errand::Clear { key, last, .. } => {
                (None, Some(of(key).into_iter().filter(|at| *at <= last).collect()))
            }
        };
        let account = &mut self.broker.account;
        if let Some(deleted) = deleted {
            let pages = deleted.iter().filter_map(|at| parking.pages.remove(at));
            for index in pages.flat_map(|(.., items)| items) {
                account.items[index].copies -= 1;
                account.settled(index);
                if account.items[index].is_replay && account.items[index].alarm.is_none() {
                    account.replay_settled(index);
                }
            }
            return Ok(Found::Done);
        }
        Ok(read.map_or(Found::Nothing, |at| {
            let (_, page, items) = &parking.pages[&at];
            items.iter().for_each(|index| account.delivered(*index, host, self.broker.now));
            Found::Parked(Box::new(Parked::Page(spot(at), page.clone())))
        }))
    }

    fn store_page(&mut self, key: Option<Id>, page: Page) -> Result<u64, Blocker> {
        let (broker, has_copies) = (&mut self.broker, !page.copies.is_empty());
        // A small page may still fit.
        if (broker.is_full || broker.parking.is_full) && (has_copies || broker.random.bool()) {
            broker.parking.has_refused_progress |= !has_copies;
            return Err(BlockerKind::Full.because("there is no room to park"));
        }
        let position = Position { stream: "".into(), sequence: 0, stored_at_ns: 0 };
        let item =
            |copy: &bytes::Bytes| broker.ids[&Page::message_of(copy.clone(), position.clone()).id];
        let items: Vec<usize> = page.copies.iter().map(item).collect();
        items.iter().for_each(|index| broker.account.items[*index].copies += 1);
        let parking = &mut broker.parking;
        parking.copies += items.len();
        parking.last_sequence += 1;
        parking.pages.insert(parking.last_sequence, (key, page, items));
        Ok(parking.last_sequence)
    }
}

//! Agrees with the other hosts on who has which partitions, by compare-and-set on one record.
//!
//! A host changes only its own entry: it renews its lease, takes partitions that nobody has, and
//! gives back those that it has drained. It also removes any host whose lease has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::assignment::{Assignment, Member, Wish};
use crate::flow::io::{Asker, Port};
use crate::flow::shard::{lease_term, safe_part};
use crate::flow::{ControlKey, Found, Lookup};
use crate::model::{Blocker, BlockerKind, KvExpect};

const READ_EVERY: Duration = Duration::from_millis(500);
/// While it waits for partitions that another host drains.
const WHILE_OWED: Duration = Duration::from_millis(100);
/// A hand-over leaves a partition with no owner for less than this.
const UNOWNED_FOR: Duration = Duration::from_secs(3);

pub struct Sharing {
    /// The partitions that this host may run, while `until` lasts.
    pub granted: BTreeSet<u16>,
    pub until: Option<Instant>,
    /// How many it should have.
    pub quota: usize,
    /// Whether any of these has changed since this was last cleared.
    pub has_news: bool,
    /// Why the record cannot be used.
    pub trouble: Option<Blocker>,
    /// Says which partitions nobody runs.
    pub unowned: Option<Blocker>,
    token: String,
    count: u16,
    term: Duration,
    wish: Wish,
    next: Next,
    /// Whether the host's entry has become out of date since the last reading.
    is_stale: bool,
    renewals: u64,
    renew_at: Instant,
    /// Each other host's count of renewals, and when this host first read that.
    seen: BTreeMap<String, (u64, Instant)>,
    unowned_since: Option<Instant>,
}

enum Next {
    /// The host has yet to join.
    Wait,
    Read(Instant),
    Reading,
    Writing {
        until: Instant,
        taken: Vec<u16>,
        quota: usize,
        is_last: bool,
    },
    Left,
}

impl Sharing {
    pub fn new(token: String, count: u16, ack_wait: Duration, now: Instant) -> Self {
        Self {
            granted: BTreeSet::new(),
            until: None,
            quota: 0,
            has_news: false,
            trouble: None,
            unowned: None,
            token,
            count,
            term: lease_term(ack_wait),
            wish: Wish::Work,
            next: Next::Wait,
            is_stale: false,
            renewals: 0,
            renew_at: now,
            seen: BTreeMap::new(),
            unowned_since: None,
        }
    }

    pub fn term(&self) -> Duration {
        self.term
    }

    pub fn set_term(&mut self, ack_wait: Duration, now: Instant) {
        self.term = lease_term(ack_wait);
        self.renew_at = now;
    }

    pub fn join(&mut self, now: Instant) {
        if matches!(self.next, Next::Wait) {
            self.next = Next::Read(now);
        }
    }

    pub fn has_left(&self) -> bool {
        matches!(self.next, Next::Wait | Next::Left)
    }

    pub fn wish(&mut self, wish: Wish) {
        self.is_stale |= std::mem::replace(&mut self.wish, wish) != wish;
    }

    /// The host has nothing left of the partition, so another may take it at once.
    pub fn give_back(&mut self, partition: u16) {
        self.granted.remove(&partition);
        self.is_stale = true;
    }

    /// Returns whether the lease has just ended.
    pub fn expire(&mut self, now: Instant) -> bool {
        let has_ended = self.until.take_if(|until| now >= *until).is_some();
        self.has_news |= has_ended;
        has_ended
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let read_at = if let Next::Read(at) = self.next { Some(at) } else { None };
        read_at.into_iter().chain(self.until).min()
    }

    pub fn advance(&mut self, port: &mut Port) {
        if matches!(self.next, Next::Read(at) if port.now >= at || self.is_stale) {
            self.next = Next::Reading;
            self.is_stale = false;
            port.look_up(Asker::Lease, Lookup::Read(ControlKey::Partitions));
        }
    }

    /// `is_running` is whether the host still has a flow for a partition.
    pub fn on_answer(
        &mut self,
        found: Result<Found, Blocker>,
        is_running: impl Fn(u16) -> bool,
        port: &mut Port,
    ) {
        let now = port.now;
        let next = Next::Read(now + self.interval());
        let asked = std::mem::replace(&mut self.next, next);
        match (asked, found) {
            (Next::Reading, Ok(Found::Value(entry))) => match Assignment::decode(&entry.value) {
                Some(record) => {
                    self.on_record(record, KvExpect::Revision(entry.revision), is_running, port)
                }
                None => self.trouble = Some(unreadable()),
            },
            (Next::Reading, Ok(_)) => {
                self.on_record(Assignment::default(), KvExpect::Absent, is_running, port)
            }
            (Next::Writing { is_last: true, .. }, Ok(Found::Done)) => self.next = Next::Left,
            (Next::Writing { until, taken, quota, .. }, Ok(Found::Done)) => {
                self.granted.extend(taken);
                self.until = Some(until).filter(|until| now < *until);
                self.renew_at = now + self.term / 5;
                self.trouble = None;
                self.has_news = true;
                self.set_quota(quota, now);
            }
            // Another host wrote first.
            (_, Ok(_)) => self.next = Next::Read(now),
            (_, Err(_)) if self.until.is_some() => {}
            (_, Err(error)) => {
                let problem = format!("hosts cannot agree on who has each partition: {error}");
                self.trouble = Some(BlockerKind::Broker.because(problem));
            }
        }
    }

    fn interval(&self) -> Duration {
        (self.term / 5).min(READ_EVERY)
    }

    fn set_quota(&mut self, quota: usize, now: Instant) {
        self.has_news |= std::mem::replace(&mut self.quota, quota) != quota;
        if self.granted.len() < quota {
            self.next = Next::Read(now + WHILE_OWED);
        }
    }

    fn on_record(
        &mut self,
        read: Assignment,
        expect: KvExpect,
        is_running: impl Fn(u16) -> bool,
        port: &mut Port,
    ) {
        let now = port.now;
        let mut record = read.clone();
        self.remove_expired(&mut record, now);
        let place = self.enter(&mut record);
        let quota = record.quota(&self.token, self.count);
        let free = record.unowned(self.count).into_iter().filter(|it| !is_running(*it));
        let taken: Vec<u16> = free.take(quota.saturating_sub(self.granted.len())).collect();
        record.hosts[place].partitions.extend(&taken);
        self.watch_for_unowned(&record, now);

        let is_last = self.wish == Wish::Leave && self.granted.is_empty();
        if !is_last && record == read && now < self.renew_at && self.until.is_some() {
            return self.set_quota(quota, now);
        }
        self.renewals += 1;
        record.hosts[place].renewals = self.renewals;
        if is_last {
            record.hosts.remove(place);
        }
        let until = now + safe_part(self.term);
        // A shorter term binds as soon as it may have been stored.
        if let Some(old) = self.until.as_mut().filter(|old| until < **old) {
            *old = until;
            self.has_news = true;
        }
        self.next = Next::Writing { until, taken, quota, is_last };
        let value = Some(record.encode().into());
        port.look_up(Asker::Lease, Lookup::Write(ControlKey::Partitions, value, expect));
    }

    fn remove_expired(&mut self, record: &mut Assignment, now: Instant) {
        let before = std::mem::take(&mut self.seen);
        record.hosts.retain(|host| {
            if host.token == self.token {
                return true;
            }
            let same = before.get(&host.token).filter(|(renewals, _)| *renewals == host.renewals);
            let since = same.map_or(now, |(_, since)| *since);
            self.seen.insert(host.token.clone(), (host.renewals, since));
            now - since < host.term()
        });
    }

    /// Brings this host's entry up to date, and returns its place.
    fn enter(&mut self, record: &mut Assignment) -> usize {
        let place = record.hosts.iter().position(|host| host.token == self.token);
        let listed = place.map(|place| &record.hosts[place]);
        // Another host has removed it, or someone has deleted the record.
        let had = self.granted.len();
        self.granted.retain(|it| listed.is_some_and(|host| host.partitions.contains(it)));
        self.has_news |= self.granted.len() != had;
        let entry = Member {
            token: self.token.clone(),
            renewals: listed.map_or(0, |host| host.renewals),
            term_ms: self.term.as_millis().try_into().unwrap_or(u64::MAX),
            wish: self.wish,
            partitions: self.granted.clone(),
        };
        match place {
            Some(place) => record.hosts[place] = entry,
            None => record.hosts.push(entry),
        }
        place.unwrap_or(record.hosts.len() - 1)
    }

    /// A host that has missed two renewals is as good as gone, though its lease has yet to end.
    fn watch_for_unowned(&mut self, record: &Assignment, now: Instant) {
        let is_silent = |host: &&Member| {
            self.seen.get(&host.token).is_some_and(|(_, since)| now - *since >= host.term() / 2)
        };
        let silent = record.hosts.iter().filter(is_silent).flat_map(|host| &host.partitions);
        let mut idle: BTreeSet<u16> = silent.copied().collect();
        let free = record.unowned(self.count);
        self.unowned_since = (!free.is_empty()).then(|| self.unowned_since.unwrap_or(now));
        if self.unowned_since.is_some_and(|since| now >= since + UNOWNED_FOR) {
            idle.extend(free);
        }
        self.unowned = (!idle.is_empty()).then(|| Blocker::unowned(&idle));
    }
}

fn unreadable() -> Blocker {
    BlockerKind::Conflict.because(
        "the record of who has each partition is not one that this version can read; upgrade this \
         host, or stop every host and delete the key `partitions.<pipeline>` from the control bucket",
    )
}

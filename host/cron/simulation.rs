//! Three tickers against a model broker, in virtual time. A host can stop, and a request or its
//! answer can be delayed or lost, between any two steps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::config::{Missed, Period, Timetable};
use crate::model::{Answer, BlockerKind, Scope};

/// In milliseconds, like all times here. Faults end with it.
const STORMY: i64 = 300_000;
const CALM: i64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    Alone,
    Light,
    /// A message on the cron's subject between any look and the write that follows.
    Flood,
}

#[derive(Debug)]
struct Scenario {
    is_work_queue: bool,
    traffic: Traffic,
    window: i64,
    /// As on a 2.10 cluster.
    remembers_refused_ids: bool,
    has_downtime: bool,
    missed: Missed,
}

enum Event {
    Arrive(Box<Action>),
    Return(Reply),
}

enum Reply {
    Start,
    View(Box<Result<View, Blocker>>),
    Wrote(Result<Option<u64>, Blocker>),
    Sent(Answer),
}

struct Stored {
    tick: Option<Timestamp>,
    is_on_subject: bool,
    gone_at: i64,
}

struct World {
    scenario: Scenario,
    random: Rng,
    start: Timestamp,
    now: i64,
    record: Option<(Record, u64)>,
    stream: Vec<Stored>,
    /// When each id came, and whether its message was stored.
    ids: BTreeMap<(Timestamp, u64), (i64, bool)>,
    down_until: i64,
    full_until: i64,
    missed: BTreeSet<[Timestamp; 2]>,
    unconfirmed: BTreeSet<Timestamp>,
}

fn away() -> Blocker {
    BlockerKind::Broker.because("away")
}

impl World {
    fn clock(&self) -> Timestamp {
        self.start + SignedDuration::from_millis(self.now)
    }

    fn sometimes(&mut self, one_in: u32) -> bool {
        self.now < STORMY && self.random.u32(..one_in) == 0
    }

    fn store(&mut self, tick: Option<Timestamp>, is_on_subject: bool) -> u64 {
        let acked_at = self.now + self.random.i64(1..3_000);
        let gone_at = if self.scenario.is_work_queue { acked_at } else { i64::MAX };
        self.stream.push(Stored { tick, is_on_subject, gone_at });
        self.stream.len() as u64
    }

    fn last_on_subject(&self) -> u64 {
        let last = self.stream.iter().rposition(|it| it.is_on_subject && it.gone_at > self.now);
        last.map_or(0, |index| index as u64 + 1)
    }

    fn view(&self) -> View {
        let claim = self.record.as_ref().and_then(|(record, _)| record.claim.as_ref());
        let trace = claim.map_or(Trace::Absent, |claim| {
            let places = if claim.guard == Guard::Stream { 1 } else { usize::MAX };
            let mut later = self.stream.iter().skip(claim.after as usize).take(places);
            if later.clone().any(|it| it.gone_at > self.now && it.tick == Some(claim.tick)) {
                Trace::Found
            } else if later.any(|it| it.gone_at <= self.now) {
                Trace::Unknown
            } else {
                Trace::Absent
            }
        });
        let target = Target {
            place: Place { subject: "a".into(), stream: "A".into(), created: self.start },
            keeps_acked: !self.scenario.is_work_queue,
            duplicate_window: Duration::from_millis(self.scenario.window as u64),
            last_sequence: self.stream.len() as u64,
            last_on_subject: self.last_on_subject(),
            trace,
        };
        View { record: self.record.clone(), target: Ok(target), now: self.clock() }
    }

    fn publish(&mut self, claim: &Claim) -> Answer {
        let id = (claim.tick, claim.nonce);
        match self.ids.get(&id).filter(|(at, _)| self.now < at + self.scenario.window) {
            Some((_, true)) => return Answer::Done(1),
            Some((_, false)) => return Answer::FalseDuplicate,
            None => {}
        }
        let refusal = match claim.guard {
            Guard::Subject(last) if last != self.last_on_subject() => return Answer::Conflict,
            Guard::Stream if claim.after != self.stream.len() as u64 => Answer::Conflict,
            _ if self.now < self.full_until => Answer::Refused(Scope::Room, "full".into()),
            _ => {
                assert!(claim.tick <= self.clock(), "a tick is early");
                self.ids.insert(id, (self.now, true));
                return Answer::Done(self.store(Some(claim.tick), true));
            }
        };
        if self.scenario.remembers_refused_ids {
            self.ids.insert(id, (self.now, false));
        }
        refusal
    }

    fn serve(&mut self, action: &Action) -> Reply {
        let is_busy = self.scenario.traffic == Traffic::Light && self.random.u32(..10) == 0;
        if is_busy || self.scenario.traffic == Traffic::Flood && matches!(action, Action::Send(_)) {
            let is_on_subject = !is_busy || self.random.bool();
            self.store(None, is_on_subject);
        }
        match action {
            _ if self.now < self.down_until => failure(action),
            Action::Look(_) => Reply::View(Box::new(Ok(self.view()))),
            Action::Send(claim) => Reply::Sent(self.publish(claim)),
            Action::Write(_, expected) if *expected != self.record.as_ref().map(|it| it.1) => {
                Reply::Wrote(Ok(None))
            }
            Action::Write(record, expected) => {
                let revision = expected.unwrap_or(0) + 1;
                self.missed.extend(record.missed);
                self.unconfirmed.extend(record.unconfirmed);
                self.record = Some((Record::decode("c", &record.encode()).unwrap(), revision));
                Reply::Wrote(Ok(Some(revision)))
            }
        }
    }

    /// A freeze is a long one.
    fn delay(&mut self, is_spared: bool) -> i64 {
        let most = if !is_spared && self.sometimes(25) { 30_000 } else { 10 };
        self.random.i64(1..most)
    }
}

fn failure(action: &Action) -> Reply {
    match action {
        Action::Look(_) => Reply::View(Box::new(Err(away()))),
        Action::Write(..) => Reply::Wrote(Err(away())),
        Action::Send(_) => Reply::Sent(Answer::Unsent(away())),
    }
}

fn run(seed: u64) -> World {
    let mut random = Rng::with_seed(seed);
    let traffic =
        [Traffic::Alone, Traffic::Light, Traffic::Light, Traffic::Flood][random.usize(..4)];
    let is_flood = traffic == Traffic::Flood;
    let scenario = Scenario {
        is_work_queue: random.bool(),
        traffic,
        window: if is_flood || random.bool() { 1_000_000 } else { 100 },
        remembers_refused_ids: traffic == Traffic::Alone && random.bool(),
        has_downtime: random.bool(),
        missed: if random.bool() { Missed::Latest } else { Missed::Skip },
    };
    let scenario = Scenario {
        window: if scenario.remembers_refused_ids { 5_000 } else { scenario.window },
        ..scenario
    };
    let berlin = Timetable::Calendar(
        "*/5 * * * * *".to_owned().try_into().unwrap(),
        "Europe/Berlin".to_owned().try_into().unwrap(),
    );
    let (timetable, start) = match random.u8(..4) {
        0 => (berlin, "2027-03-28T00:58:00.5Z"),
        // The end of the hour that repeats.
        1 => (berlin, "2027-10-31T01:59:00.5Z"),
        _ => (Timetable::Every(Period::from_secs(3)), "2027-01-01T00:00:00.5Z"),
    };
    let (now, record, stream, ids, down_until, full_until, missed, unconfirmed) =
        Default::default();
    let start = start.parse().unwrap();
    let mut world = World {
        scenario,
        random,
        start,
        now,
        record,
        stream,
        ids,
        down_until,
        full_until,
        missed,
        unconfirmed,
    };
    let policy = world.scenario.missed;
    let fresh = || Ticker::new(timetable.clone(), policy);
    let mut tickers = [fresh(), fresh(), fresh()];
    // By time and then order. A request with no host is one whose answer nobody waits for.
    let mut agenda = BTreeMap::new();
    let mut order = 0..;
    let mut plan = |agenda: &mut BTreeMap<_, _>, at: i64, host: Option<usize>, event| {
        agenda.insert((at, order.next()), (host, event));
    };
    (0..3).for_each(|host| plan(&mut agenda, 0, Some(host), Event::Return(Reply::Start)));
    while let Some(((at, _), (host, event))) =
        agenda.pop_first().filter(|it| it.0.0 < STORMY + CALM)
    {
        world.now = at;
        let longest = if world.scenario.has_downtime { 70_000 } else { 4_000 };
        if at > world.down_until.max(world.full_until) + 20_000 && world.sometimes(200) {
            let until = at + world.random.i64(0..longest);
            *(if world.random.bool() { &mut world.down_until } else { &mut world.full_until }) =
                until;
        }
        let is_spared = host == Some(0) && !world.scenario.has_downtime || world.record.is_none();
        match (event, host) {
            (Event::Arrive(action), _) => {
                let reply = world.serve(&action);
                let reply =
                    if !is_spared && world.sometimes(40) { failure(&action) } else { reply };
                if host.is_some() {
                    plan(&mut agenda, at + world.delay(is_spared), host, Event::Return(reply));
                }
            }
            (Event::Return(_), Some(index)) if !is_spared && world.sometimes(40) => {
                tickers[index] = fresh();
                let back = at + world.random.i64(0..longest);
                plan(&mut agenda, back, host, Event::Return(Reply::Start));
            }
            (Event::Return(reply), Some(index)) => {
                let action = match reply {
                    Reply::Start => Action::Look(Duration::ZERO),
                    Reply::View(view) => tickers[index].looked(*view),
                    Reply::Wrote(revision) => tickers[index].wrote(revision),
                    Reply::Sent(answer) => tickers[index].sent(answer),
                };
                // Each host's clock runs at its own speed.
                let wait =
                    if let Action::Look(wait) = action { wait.as_millis() as i64 } else { 0 };
                let arrival = at + wait * (9 + index as i64) / 10 + world.delay(is_spared);
                if !is_spared && world.sometimes(40) {
                    plan(&mut agenda, at + 500, host, Event::Return(failure(&action)));
                    plan(
                        &mut agenda,
                        arrival + world.random.i64(0..20_000),
                        None,
                        Event::Arrive(action.into()),
                    );
                } else {
                    plan(&mut agenda, arrival, host, Event::Arrive(action.into()));
                }
            }
            (Event::Return(_), None) => {}
        }
    }
    judge(&world, &timetable, &format!("seed {seed}, {:?}", world.scenario));
    assert!(tickers.iter().all(|ticker| ticker.trouble().is_none()), "seed {seed}");
    world
}

fn judge(world: &World, timetable: &Timetable, about: &str) {
    let Scenario { is_work_queue, traffic, window, has_downtime, .. } = world.scenario;
    let stored: Vec<Timestamp> = world.stream.iter().filter_map(|it| it.tick).collect();
    assert!(stored.first() > Some(&world.start), "a tick of the past: {about}");
    assert_eq!(BTreeSet::from_iter(&stored).len(), stored.len(), "a tick twice: {about}");
    let end = world.clock() - SignedDuration::from_secs(10);
    for tick in timetable.ticks_after(world.start).take_while(|tick| *tick < end) {
        let is_missed = world.missed.iter().any(|[first, last]| (first..=last).contains(&&tick));
        let may_be_lost = traffic != Traffic::Alone && world.unconfirmed.contains(&tick);
        assert!(stored.contains(&tick) != is_missed || may_be_lost, "{tick} is amiss: {about}");
    }
    assert!(has_downtime || world.missed.is_empty(), "missed with a host up: {about}");
    let can_tell = !is_work_queue || window > STORMY;
    assert!(!can_tell || world.unconfirmed.is_empty(), "needless doubt: {about}");
}

#[test]
fn three_hosts_store_each_tick_once() {
    let seeds = std::env::var("SIM_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let (mut missed, mut unconfirmed) = (0, 0);
    for world in (0..seeds).map(run) {
        missed += world.missed.len();
        unconfirmed += world.unconfirmed.len();
    }
    assert!(missed > 0 && unconfirmed > 0, "the faults were too mild");
}

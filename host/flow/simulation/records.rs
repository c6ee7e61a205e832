//! The streams of records and timers, a handler that uses them, and what must hold of both.
//!
//! The handler is not deterministic: each run has a number of its own, which it writes into its
//! outputs and appends to its key's value. So the value says which runs were committed, in order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

use super::account::{Invariant, Item, Kind};
use super::broker::Broker;
use super::world::{SECOND, World};
use crate::model::*;
use crate::stored::record::{Head, Name, Record, Stored, Subjects};
use crate::stored::timer::Fired;

/// What the broker counts for each timer.
const TIMER_BYTES: u64 = 500;

#[derive(Default)]
pub struct Stores {
    /// The last message on each subject of the state's stream.
    pub records: BTreeMap<String, (u64, Bytes)>,
    pub commits: u64,
    /// By the item that each will become.
    pub schedules: BTreeMap<usize, Write>,
    due: BTreeSet<(Duration, usize)>,
    pub max_timer_bytes: Option<u64>,
    /// How far the broker's clock is ahead of the hosts'.
    pub skew: Duration,
    runs: Vec<Run>,
    /// The runs that each key's value has had, and the timer that each of its names last had.
    logs: BTreeMap<u16, Vec<u32>>,
    names: BTreeMap<(u16, String), usize>,
    listed: BTreeMap<u16, Vec<usize>>,
    /// The share of runs that use timers, in hundredths.
    pub timer_share: u8,
    /// What every run does with timers, in place of chance.
    pub script: BTreeMap<usize, Vec<Use>>,
}

struct Run {
    item: usize,
    sets: Vec<(Option<String>, usize)>,
    cancels: Vec<String>,
}

#[derive(Clone)]
pub enum Use {
    Set { name: Option<&'static str>, is_reminder: bool, after: Duration },
    Cancel(&'static str),
}

/// Of an item that is a timer.
#[derive(Debug)]
pub struct Alarm {
    pub due: Duration,
    pub set_by: usize,
    /// The run that set it was not committed, or a message from before its time has cancelled it.
    pub is_void: bool,
}

impl Stores {
    pub fn next_due(&self) -> Option<Duration> {
        self.due.first().map(|(due, _)| due.saturating_sub(self.skew))
    }

    pub fn waiting(&self) -> usize {
        self.due.len()
    }

    pub fn timer_room(&self, fired: usize) -> Option<u64> {
        let used = (self.waiting() + fired) as u64 * TIMER_BYTES;
        self.max_timer_bytes.map(|most| (most - most / 8).saturating_sub(used))
    }

    pub fn read(&self, name: Name) -> Stored {
        let subjects = Subjects::new(&Namespace::default(), "p");
        let Some((revision, payload)) = self.records.get(&subjects.head(name)) else {
            return Stored::default();
        };
        let (record, has_parts) = self.join(name, payload);
        Stored { record, revision: *revision, has_parts }
    }

    fn join(&self, name: Name, payload: &[u8]) -> (Record, bool) {
        match Head::decode(payload).unwrap() {
            Head::Whole(record) => (record, false),
            Head::InParts(parts) => {
                let subjects = Subjects::new(&Namespace::default(), "p");
                let part = |index| &*self.records[&subjects.part(name, parts.hash, index)].1;
                let content = (0..parts.count).map(part).collect::<Vec<_>>().concat();
                (parts.decode(&content).unwrap(), true)
            }
        }
    }

    pub fn free_parts(&mut self, name: Name, before: u64) {
        let prefix = Subjects::new(&Namespace::default(), "p").all_parts(name).replace('>', "");
        let parts = self.records.range(prefix.clone()..).take_while(|it| it.0.starts_with(&prefix));
        let old = Vec::from_iter(parts.filter(|(_, it)| it.0 < before).map(|it| it.0.clone()));
        old.iter().for_each(|subject| _ = self.records.remove(subject));
    }

    /// The items that a key's value has, in order.
    pub fn applied(&self, key: u16) -> Vec<usize> {
        self.logs.get(&key).into_iter().flatten().map(|run| self.runs[*run as usize].item).collect()
    }
}

fn runs_in(value: &[u8]) -> impl Iterator<Item = u32> {
    value.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes))
}

impl Broker {
    fn check_exact(&mut self, holds: bool, index: usize, what: &str) {
        self.account.check_item(Invariant::Exact, holds, index, what);
    }

    pub fn store_record(&mut self, write: &Write) -> Answer {
        let revision = self.stores.records.get(&write.subject).map_or(0, |(revision, _)| *revision);
        let expected = headers::find(&write.headers, headers::EXPECTED_LAST_ON_SUBJECT);
        if expected.is_some_and(|it| it != revision.to_string()) {
            return Answer::Conflict;
        }
        self.revision += 1;
        self.stores.records.insert(write.subject.clone(), (self.revision, write.payload.clone()));
        if let Some(key) = write.subject.strip_prefix("caddis.state.p.key.") {
            self.stores.commits += 1;
            let (record, _) = self.stores.join(Name::Key(key.parse().unwrap()), &write.payload);
            self.committed(&record);
        }
        Answer::Stored(self.revision, Keeper::new("CADDIS_STATE_p", self.domain))
    }

    fn committed(&mut self, record: &Record) {
        let key: u16 = record.key.parse().unwrap();
        if self.account.settings.state.is_none() {
            return self.follow_list(key, record);
        }
        let new = Vec::from_iter(runs_in(record.value.as_deref().unwrap_or_default()));
        let old = self.stores.logs.insert(key, new.clone()).unwrap_or_default();
        let what = |_: &_| format!("a commit has turned the runs {old:?} into {new:?}");
        self.account.check(Invariant::Exact, new.starts_with(&old), what);
        let in_stream = |broker: &Self, run: &u32| {
            let index = broker.stores.runs[*run as usize].item;
            Some(index).filter(|_| !broker.account.items[index].is_replay)
        };
        let mut latest = old.iter().rev().find_map(|run| in_stream(self, run));
        for run in new.iter().skip(old.len()) {
            self.run_committed(*run);
            if let Some(index) = in_stream(self, run) {
                let is_in_turn = latest.replace(index) < Some(index);
                self.account.check_item(Invariant::InOrder, is_in_turn, index, "was applied late");
            }
        }
    }

    fn run_committed(&mut self, run: u32) {
        let Run { item: index, sets, cancels } = &self.stores.runs[run as usize];
        let (index, sets, cancels) = (*index, sets.clone(), cancels.clone());
        let item = &mut self.account.items[index];
        let (key, is_first) = (item.key, item.applied.replace(run).is_none());
        let may_apply = item.letters.is_empty() || item.is_excused || item.is_replayed;
        let since = Some(item.published_at).filter(|_| !item.is_replay && !item.is_excused);
        self.check_exact(is_first, index, "was applied twice");
        self.check_exact(may_apply, index, "was applied beside its dead letter");
        self.took_effect(index);
        if self.account.items[index].kind == Kind::Silent {
            (0..2).for_each(|output| self.account.output_stored(index, output, self.now));
        }
        let cancelled = cancels.into_iter().filter_map(|it| self.stores.names.remove(&(key, it)));
        let mut ended = Vec::from_iter(cancelled);
        for (name, timer) in sets {
            ended.extend(name.and_then(|name| self.stores.names.insert((key, name), timer)));
            self.set_live(timer);
        }
        for timer in ended {
            let item = &mut self.account.items[timer];
            let alarm = item.alarm.as_mut().unwrap();
            alarm.is_void = since.is_some_and(|at| at + self.stores.skew < alarm.due);
            let is_in_time = !alarm.is_void || item.applied.is_none() && item.outputs[0].0 == 0;
            item.is_excused = true;
            self.check_exact(is_in_time, timer, "overtook the message that cancels it");
        }
    }

    fn set_live(&mut self, timer: usize) {
        let item = &mut self.account.items[timer];
        item.is_excused = false;
        item.alarm.as_mut().unwrap().is_void = false;
    }

    /// With no value to show which runs were committed, the record's own list must do.
    fn follow_list(&mut self, key: u16, record: &Record) {
        let listed = Vec::from_iter(record.timers.values().map(|id| self.ids[id]));
        for timer in self.stores.listed.insert(key, listed.clone()).unwrap_or_default() {
            self.account.items[timer].is_excused = true;
        }
        listed.into_iter().for_each(|timer| self.set_live(timer));
    }

    fn took_effect(&mut self, index: usize) {
        let Some(Alarm { due, is_void, .. }) = self.account.items[index].alarm else { return };
        self.check_exact(!is_void, index, "took effect although it is void");
        self.check_exact(self.now >= due, index, "took effect early");
    }

    /// An output must be that of the run which was committed.
    pub fn check_output(&mut self, index: usize, write: &Write) {
        self.took_effect(index);
        let item = &self.account.items[index];
        let settings = &self.account.settings;
        if (settings.state.is_some() || settings.once.is_some()) && !item.calls.is_empty() {
            let is_committed = runs_in(&write.payload).next() == item.applied;
            self.check_exact(is_committed, index, "has an output of a run that was not committed");
            let log = self.stores.logs.get(&self.account.items[index].key).into_iter().flatten();
            let runs = log.take_while(|run| Some(**run) != self.account.items[index].applied);
            let mut earlier = runs.map(|run| self.stores.runs[*run as usize].item);
            // A dead letter's outputs wait for its replay.
            let is_in_turn = self.account.items[index].is_replayed
                || self.account.items[index].is_excused
                || earlier.all(|it| self.account.is_safe(it) || self.is_doomed(it));
            let what = "has an output before that of an earlier commit";
            self.account.check_item(Invariant::InOrder, is_in_turn, index, what);
        }
    }

    /// Whether one of its outputs will be refused.
    fn is_doomed(&self, index: usize) -> bool {
        matches!(self.account.items[index].kind, Kind::Oversized | Kind::Stray)
    }

    pub fn store_timer(&mut self, write: &Write) -> Answer {
        let index = self.ids[&write.subject.rsplit('.').next().unwrap().parse().unwrap()];
        let due = self.account.items[index].alarm.as_ref().unwrap().due;
        if headers::find(&write.headers, "Nats-Schedule").is_none() {
            self.stores.due.remove(&(due, index));
        } else {
            self.stores.schedules.insert(index, write.clone());
            self.stores.due.insert((due, index));
            if self.account.settings.state.is_none()
                && headers::find(&write.headers, "Caddis-Key").is_none()
            {
                self.set_live(index);
            }
            let count = self.stores.due.len() + self.streams[Source::Timer as usize].len();
            let fits =
                self.stores.max_timer_bytes.is_none_or(|it| count as u64 * TIMER_BYTES <= it);
            self.account.check(Invariant::NothingLost, fits, |_| "timers are evicted".into());
        }
        Answer::Stored(1, Keeper::new("CADDIS_TIMERS_p", self.domain))
    }

    /// Now and then a timer fires twice, as it does when the server is killed.
    pub fn fire_timers(&mut self) {
        while self.stores.next_due().is_some_and(|due| due <= self.now) {
            let (_, index) = self.stores.due.pop_first().unwrap();
            let may_repeat = self.account.settings.has_records() && self.random.u8(..8) == 0;
            (0..=u8::from(may_repeat)).for_each(|_| self.append(Source::Timer, index));
            self.account.progress_at = self.now;
        }
    }

    pub fn fired_timer(&self, index: usize, delivered: Message) -> Message {
        let write = &self.stores.schedules[&index];
        let (subject, block) = (b"caddis.timers.p.due", headers::block(&write.headers));
        Message::decode(
            delivered.position,
            delivered.attempt,
            subject,
            block,
            write.payload.clone(),
        )
    }

    /// As `caddis state set` does, with the value that the key has.
    pub fn touch_records(&mut self) {
        let heads = self.stores.records.iter_mut().filter(|it| it.0.contains(".key."));
        for (_, (revision, _)) in heads.filter(|_| self.random.bool()) {
            self.revision += 1;
            *revision = self.revision;
        }
    }
}

impl World {
    /// What a run that succeeds does beside its outputs, which it marks as its own.
    pub fn changes(&mut self, message: &Message, outputs: &mut Vec<Write>) -> Option<Box<Changes>> {
        let pipeline = &self.settings.pipeline;
        let (has_state, has_timers) = (pipeline.state.is_some(), pipeline.timers.is_some());
        if !has_state && !has_timers {
            return None;
        }
        let (index, run) = (self.broker.ids[&message.id], self.broker.stores.runs.len() as u32);
        if self.broker.account.items[index].kind == Kind::Silent {
            outputs.clear();
        }
        for output in outputs {
            output.payload = [&run.to_le_bytes(), &output.payload[4..]].concat().into();
        }
        let value = message.state.as_ref().filter(|_| has_state).map(|state| {
            Some([state.value.as_deref().unwrap_or_default(), &run.to_le_bytes()].concat().into())
        });
        let mut changes = Changes { value, ..Changes::default() };
        let mut sets = Vec::new();
        let uses = if has_timers { self.uses_of_timers(index, message) } else { Vec::new() };
        for each in uses {
            match each {
                Use::Cancel(name) => changes.cancelled.push(name.into()),
                Use::Set { name, is_reminder, after } => {
                    let (timer, item) = self.new_timer(index, is_reminder, after);
                    sets.push((name.map(String::from), item));
                    changes.timers.push(Timer { name: name.map(String::from), ..timer });
                }
            }
        }
        let cancels = changes.cancelled.clone();
        self.broker.stores.runs.push(Run { item: index, sets, cancels });
        Some(Box::new(changes))
    }

    fn uses_of_timers(&mut self, index: usize, message: &Message) -> Vec<Use> {
        let (stores, random) = (&self.broker.stores, &mut self.random);
        if let Some(uses) = stores.script.get(&index) {
            return uses.clone();
        }
        // Fewer reminders set timers, so that they come to an end.
        let share = stores.timer_share / if Fired::of(message).is_some() { 3 } else { 1 };
        if random.u8(..100) >= share {
            return Vec::new();
        }
        let has_key = message.state.is_some();
        let name = random.choice([None, Some("a"), Some("b")]).unwrap().filter(|_| has_key);
        let (is_reminder, after) = (has_key && random.bool(), (3 * SECOND).mul_f64(random.f64()));
        match name {
            Some(name) if random.u8(..3) == 0 => vec![Use::Cancel(name)],
            _ => vec![Use::Set { name, is_reminder, after }],
        }
    }

    /// It is an item from now on, but void until its run is committed.
    pub fn new_timer(
        &mut self,
        parent: usize,
        is_reminder: bool,
        after: Duration,
    ) -> (Timer, usize) {
        let (items, due) = (&mut self.broker.account.items, self.broker.now + after);
        let kinds = [Kind::Flaky, Kind::Rejected, Kind::Healthy, Kind::Healthy, Kind::Healthy];
        let is_scripted = self.broker.stores.script.contains_key(&parent);
        let kind = self.random.choice(kinds).filter(|_| is_reminder && !is_scripted);
        let (index, key) = (items.len(), items[parent].key);
        items.push(Item {
            is_replay: true,
            is_excused: true,
            alarm: Some(Alarm { due, set_by: parent, is_void: true }),
            // A timer with a subject has one output.
            outputs: [(0, Duration::ZERO), (u32::from(!is_reminder), Duration::ZERO)],
            ..Item::new(kind.unwrap_or(Kind::Healthy), key, 0, 400, self.broker.now)
        });
        let id = self.broker.message(index, 0, 1).id;
        let subject = if is_reminder { String::new() } else { format!("out.{index}.0") };
        let output = Write::new(subject, Vec::new(), Bytes::from_static(&[0; 8]), Route::Stored);
        let timer = Timer { id, due: Timestamp::UNIX_EPOCH + due, name: None, output };
        (timer, index)
    }
}

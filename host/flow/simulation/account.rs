//! What has become of each input, and the invariants.

use std::collections::BTreeSet;
use std::time::Duration;

use super::records::Alarm;
use crate::config::{Key, Mode, Order, Pipeline};
use crate::dead_letter::Ending;

pub const OUTPUTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// Every input ends as its outputs or one dead letter, unless the broker deleted it.
    NothingLost,
    /// Without a crash or a lost connection, a finished message never runs again.
    NoRerun,
    /// No two hosts start calls for one key at once, and a key's calls start in stream order.
    InOrder,
    /// No message is a dead letter before it has itself failed as often as the settings say.
    AllAttempts,
    /// When faults stop, work drains. While it cannot, a blocker says why.
    NeverSilent,
    /// What a host holds stays within its budget.
    InBudget,
    /// A message changes its key's state once, and only the committed run has outputs and timers. No
    /// timer is early, or takes effect after a message from before its time has cancelled it.
    Exact,
    /// In no stretch of time do all hosts together start more than `rate` allows.
    WithinRate,
    /// Under `per_key`, each key stays within its concurrency and its rate.
    InLimits,
}

#[derive(Clone, Debug)]
pub struct Violation(pub Invariant, pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Healthy,
    /// Changes its key's state, and has no outputs.
    Silent,
    /// Fails its first attempt.
    Flaky,
    /// Fails every attempt.
    Poison,
    /// Fails every attempt, at a service that asks for no delay.
    Hurried,
    Rejected,
    /// The stream refuses its second output for good.
    Oversized,
    /// No stream stores its second output. In core mode that may be a reply, which is denied.
    Stray,
    /// Unavailable until the faults are over, at a service that asks for this delay.
    Straggler(Option<Duration>),
    Malformed,
    /// It lacks the order key.
    Keyless,
    /// The stream's note that a subject's last message has gone.
    Marker,
}

#[derive(Debug)]
pub struct Item {
    pub kind: Kind,
    pub key: u16,
    pub dedupe_key: u8,
    pub bytes: usize,
    pub is_replay: bool,
    pub published_at: Duration,
    pub calls: Vec<Duration>,
    pub deliveries: u32,
    /// How many pages of parked messages have it.
    pub copies: u32,
    /// Whether a host that it was delivered to crashed, froze or was cut off before it was settled.
    pub is_disturbed: bool,
    pub failures: u32,
    /// Deliveries that a crash, a lost connection or a hand-back with no record used up.
    pub wasted: u32,
    /// How often each was stored, and when it last was.
    pub outputs: [(u32, Duration); OUTPUTS],
    pub letters: BTreeSet<String>,
    /// The consumers for which a host has finished it.
    pub finished_by: BTreeSet<usize>,
    /// The broker deleted it, or would not deliver it.
    pub is_excused: bool,
    /// What hosts have said of a replay.
    pub reports: Vec<Ending>,
    /// Nobody asked for that.
    pub is_evicted: bool,
    /// A host has known that it had the last copy.
    pub had_last_copy: bool,
    /// The run that its key's state has, or that its database has committed.
    pub applied: Option<u32>,
    /// Its own dead letter has been replayed.
    pub is_replayed: bool,
    pub alarm: Option<Alarm>,
}

impl Item {
    pub fn new(kind: Kind, key: u16, dedupe_key: u8, bytes: usize, published_at: Duration) -> Self {
        Self {
            kind,
            key,
            dedupe_key,
            bytes,
            is_replay: false,
            published_at,
            calls: Vec::new(),
            deliveries: 0,
            copies: 0,
            is_disturbed: false,
            failures: 0,
            wasted: 0,
            outputs: Default::default(),
            letters: Default::default(),
            finished_by: Default::default(),
            is_excused: false,
            reports: Vec::new(),
            is_evicted: false,
            had_last_copy: false,
            applied: None,
            is_replayed: false,
            alarm: None,
        }
    }

    pub fn has_outputs(&self) -> bool {
        self.outputs.iter().all(|(count, _)| *count > 0)
    }
}

pub struct Account {
    pub items: Vec<Item>,
    pub settings: Pipeline,
    /// For each host, until when a crash, a freeze or a lost connection affects what it is given.
    pub disturbed_until: Vec<Duration>,
    /// For each host, what it has been given since it was last disturbed.
    pub given: Vec<Vec<usize>>,
    pub duplicate_window: Duration,
    pub progress_at: Duration,
    pub violation: Option<Violation>,
}

impl Account {
    pub fn check(&mut self, invariant: Invariant, holds: bool, what: impl FnOnce(&Self) -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(Violation(invariant, what(self)));
        }
    }

    pub fn check_item(&mut self, invariant: Invariant, holds: bool, index: usize, what: &str) {
        self.check(invariant, holds, |it| format!("message {index} {what}: {:?}", it.items[index]));
    }

    fn twins(&self, index: usize) -> impl Iterator<Item = &Item> {
        let has_twins = self.settings.dedupe.is_some() || self.commits_by_key();
        let key = has_twins.then_some(self.items[index].dedupe_key);
        let key = key.filter(|_| self.items[index].alarm.is_none());
        let all = self.items.iter().enumerate().take(key.map_or(0, |_| usize::MAX));
        let others = all.filter(move |(other, item)| *other != index && item.alarm.is_none());
        others.map(|(_, item)| item).filter(move |item| Some(item.dedupe_key) == key)
    }

    fn commits_by_key(&self) -> bool {
        self.settings.once.as_ref().is_some_and(|once| once.key != Key::Id)
    }

    /// Its outputs are then that twin's to store.
    pub fn has_committed_twin(&self, index: usize) -> bool {
        self.commits_by_key() && self.twins(index).any(|twin| twin.applied.is_some())
    }

    /// Whether it may leave the broker.
    pub fn is_safe(&self, index: usize) -> bool {
        let item = &self.items[index];
        item.has_outputs()
            || !item.letters.is_empty()
            || item.is_excused
            || item.kind == Kind::Marker
            || self.twins(index).any(Item::has_outputs)
            || self.has_committed_twin(index)
    }

    pub fn settled(&mut self, index: usize) {
        let is_safe = self.is_safe(index) || self.items[index].copies > 0;
        self.check_item(Invariant::NothingLost, is_safe, index, "was acked with nothing stored");
    }

    pub fn reported(&mut self, index: usize, ending: Ending) {
        let is_true = match ending {
            Ending::Handled => self.items[index].has_outputs(),
            Ending::Skipped if self.has_committed_twin(index) => true,
            Ending::Skipped => self.twins(index).chain([&self.items[index]]).any(Item::has_outputs),
            Ending::DeadLetter(sequence) => sequence > 0 && !self.items[index].letters.is_empty(),
        };
        self.items[index].reports.push(ending);
        self.check_item(Invariant::NothingLost, is_true, index, "was reported falsely");
    }

    pub fn replay_settled(&mut self, index: usize) {
        let is_reported = !self.items[index].reports.is_empty() || self.items[index].copies > 0;
        self.check_item(Invariant::NothingLost, is_reported, index, "was acked with no report");
    }

    pub fn ended(&mut self) {
        for index in 0..self.items.len() {
            // A timer is an output, and is lost with the message that was still to store it.
            let setter = self.items[index].alarm.as_ref().map(|alarm| &self.items[alarm.set_by]);
            let is_unsent =
                setter.is_some_and(|it| it.is_excused) && self.items[index].deliveries == 0;
            let item = &mut self.items[index];
            item.is_excused |= is_unsent;
            // What a host holds when it dies is lost where nothing is delivered again.
            let is_lost_with_its_host =
                item.is_disturbed && (item.is_excused || !self.settings.has_retries());
            item.is_excused = is_lost_with_its_host || item.is_excused && !item.had_last_copy;
            self.settled(index);
        }
    }

    pub fn had_hard_fault(&self) -> bool {
        self.disturbed_until.iter().any(|until| !until.is_zero())
    }

    pub fn disturb(&mut self, host: usize, until: Duration) {
        self.disturbed_until[host] = until;
        self.given[host].drain(..).for_each(|index| self.items[index].is_disturbed = true);
    }

    pub fn delivered(&mut self, index: usize, host: usize, now: Duration) {
        let item = &mut self.items[index];
        item.deliveries += 1;
        self.given[host].push(index);
        item.is_disturbed |= now < self.disturbed_until[host];
    }

    pub fn deadline_passed(&mut self, index: usize) {
        self.items[index].wasted += 1;
        let holds = self.items[index].is_disturbed;
        self.check_item(Invariant::NoRerun, holds, index, "was neither renewed nor settled");
    }

    /// `running` are the messages in calls that began before this one and may still act.
    pub fn call_started(
        &mut self,
        index: usize,
        consumer: usize,
        running: &[usize],
        now: Duration,
    ) {
        let item = &self.items[index];
        let is_first = !item.finished_by.contains(&consumer);
        let same_key = |other: &Item| match self.settings.order {
            Some(Order::By(_)) => other.key == item.key && other.kind != Kind::Malformed,
            Some(Order::Strict) => !other.is_replay,
            None => false,
        };
        let is_behind = |earlier: usize| {
            let other = &self.items[earlier];
            same_key(other) && !other.is_replay && !self.is_safe(earlier)
        };
        // A last copy has lost its place in the stream.
        let is_in_turn = || item.is_replay || item.is_excused || !(0..index).any(is_behind);
        let is_alone = !matches!(self.settings.order, Some(Order::By(_)))
            || !running.iter().any(|other| same_key(&self.items[*other]));
        // Such a handler runs ahead of its commits, and it is their order that counts.
        let runs_ahead = self.settings.has_records()
            && !self.settings.allow.reaches_out()
            && self.settings.dedupe.is_none();
        let is_in_turn = runs_ahead || is_in_turn();
        let is_alone = runs_ahead || is_alone;
        if !runs_ahead {
            self.check_limits(index, running, now);
        }
        self.items[index].calls.push(now);
        let may_run = is_first || self.items[index].is_disturbed;
        self.check_item(Invariant::NoRerun, may_run, index, "ran after it was finished");
        self.check_item(Invariant::InOrder, is_in_turn, index, "overtook an earlier one");
        self.check_item(Invariant::InOrder, is_alone, index, "ran beside another of its key");
    }

    pub fn output_stored(&mut self, index: usize, output: usize, now: Duration) {
        let (count, at) = &mut self.items[index].outputs[output];
        if *count > 0 && now < *at + self.duplicate_window {
            return;
        }
        *count += 1;
        *at = now;
        self.progress_at = now;
        let item = &self.items[index];
        // A twin may take over from a holder that the broker has given up or deleted.
        // So it may from one that is a dead letter, though a host that was away still runs its copy.
        let is_done = |it: &Item| {
            it.has_outputs() && !it.is_excused && (it.letters.is_empty() || !it.is_disturbed)
        };
        let has_twin = is_done(item) && self.twins(index).any(is_done);
        let is_in_turn = self.settings.order.is_none() || output == 0 || item.outputs[0].0 > 0;
        self.check_item(Invariant::InOrder, is_in_turn, index, "had its outputs reordered");
        let is_only = !has_twin || self.had_long_absence();
        self.check_item(Invariant::NothingLost, is_only, index, "was done, and so was its twin");
    }

    /// An adopted consumer can give up on a holder that has stored its outputs.
    fn had_long_absence(&self) -> bool {
        self.had_hard_fault() && self.settings.mode == Mode::Adopt
    }

    pub fn letter_stored(
        &mut self,
        index: usize,
        id: String,
        cause: &str,
        max_deliver: Option<u32>,
        now: Duration,
    ) {
        if !self.items[index].letters.insert(id) {
            return;
        }
        self.progress_at = now;
        let (item, retry) = (&self.items[index], &self.settings.retry);
        let allowed = match item.kind {
            _ if !self.settings.has_retries() => 1,
            // Being unavailable while others succeed spends attempts too.
            Kind::Poison | Kind::Flaky | Kind::Hurried => {
                retry.max_attempts.min(retry.max_unavailable_attempts)
            }
            _ => retry.max_unavailable_attempts,
        };
        let is_given_up = max_deliver.is_some_and(|most| item.deliveries >= most);
        let is_earned = match cause {
            "max-deliveries" => is_given_up || item.is_excused,
            "malformed" => matches!(item.kind, Kind::Malformed | Kind::Keyless),
            "reject" => item.kind == Kind::Rejected,
            "output" => matches!(item.kind, Kind::Oversized | Kind::Stray),
            _ => item.failures > 0 && (is_given_up || item.failures + item.wasted >= allowed),
        };
        let is_one = item.letters.len() == 1 || self.settings.mode == Mode::Ephemeral;
        self.check_item(Invariant::AllAttempts, is_earned, index, "is a dead letter too soon");
        self.check_item(Invariant::NothingLost, is_one, index, "has two dead letters");
    }
}

//! What is published. All about an input follows from its number.

use std::ops::Range;

use async_nats::HeaderMap;
use serde_json::json;

use crate::faults::setup::Key;

const MAX_KEYS: usize = 10_000;
const MIN_IN_A_ROUND: usize = 300;
/// So many inputs in a row have one key, once in each round. They share commits, or are parked.
const BURST: usize = 60;
/// The place in the burst of the input that calls for the fault.
const CUE: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    FailsOnce,
    /// One run in three is rejected. Its dead letters are replayed until one succeeds.
    Unlucky,
    /// These two make every kind of change first.
    Rejected,
    Traps,
    Sets(Timer),
    /// Cancels its key's named timer.
    Cancels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timer {
    /// All have the same name, so each replaces its key's last.
    pub is_named: bool,
    pub effect: Effect,
    pub delay_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Output,
    /// It adds its input's amount once more.
    Reminder,
    UnluckyReminder,
}

impl Kind {
    pub fn succeeds(self) -> bool {
        !matches!(self, Self::Rejected | Self::Traps)
    }

    pub fn ends_the_named_timer(self) -> bool {
        matches!(self, Self::Cancels | Self::Sets(Timer { is_named: true, .. }))
    }
}

#[derive(Clone, Copy)]
pub struct Inputs {
    key: Key,
    has_timers: bool,
    rounds: usize,
    in_a_round: usize,
}

impl Inputs {
    pub fn new(key: Key, has_timers: bool, rounds: usize, in_a_round: usize) -> Self {
        Self { key, has_timers, rounds, in_a_round: in_a_round.max(MIN_IN_A_ROUND) }
    }

    pub fn count(self) -> usize {
        self.rounds * self.in_a_round
    }

    pub fn keys(self) -> usize {
        (self.count() / 100).clamp(50, MAX_KEYS)
    }

    pub fn round(self, round: usize) -> Range<usize> {
        round * self.in_a_round..(round + 1) * self.in_a_round
    }

    /// What the handler logs when it is time for the round's fault.
    pub fn cue(round: usize) -> String {
        format!("the cue of round {round}.")
    }

    fn place_in_burst(self, number: usize) -> Option<usize> {
        (number % self.in_a_round).checked_sub(self.in_a_round / 4).filter(|place| *place < BURST)
    }

    pub fn key(self, number: usize) -> usize {
        (number - self.place_in_burst(number).unwrap_or(0)) % self.keys()
    }

    pub fn amount(number: usize) -> i64 {
        1 + number as i64
    }

    pub fn kind(self, number: usize) -> Kind {
        let mut random = fastrand::Rng::with_seed(number as u64);
        let delay_ms = random.u64(..2_500);
        let sets = |is_named, effect| Kind::Sets(Timer { is_named, effect, delay_ms });
        match random.u32(..200) {
            _ if self.place_in_burst(number) == Some(CUE) => Kind::Plain,
            0 => Kind::Traps,
            1..=2 => Kind::Rejected,
            3..=6 => Kind::FailsOnce,
            7..=14 => Kind::Unlucky,
            _ if !self.has_timers => Kind::Plain,
            15..=18 => sets(false, Effect::Output),
            19..=22 => sets(true, Effect::Output),
            23..=26 => sets(false, Effect::Reminder),
            27..=34 => sets(true, Effect::Reminder),
            35..=36 => sets(false, Effect::UnluckyReminder),
            37..=44 => Kind::Cancels,
            _ => Kind::Plain,
        }
    }

    fn script(self, number: usize) -> String {
        let add = format!("add {}", Self::amount(number));
        let changes =
            if self.has_timers { "cancel n; remind +0 - add 1; timer out.timer +0" } else { "ok" };
        let rest = match self.kind(number) {
            Kind::Plain => "ok".into(),
            Kind::FailsOnce => "retry-until 2".into(),
            Kind::Unlucky => "chance".into(),
            Kind::Rejected => format!("{changes}; reject"),
            Kind::Traps => format!("{changes}; panic"),
            Kind::Cancels => "cancel n".into(),
            Kind::Sets(Timer { is_named, effect, delay_ms }) => {
                let when = format!("+{delay_ms} {}", if is_named { "n" } else { "-" });
                match effect {
                    Effect::Output => format!("timer out.timer {when}"),
                    Effect::Reminder => format!("remind {when} {add}"),
                    Effect::UnluckyReminder => format!("remind {when} {add},chance"),
                }
            }
        };
        let first = match self.place_in_burst(number) {
            Some(CUE) => format!("log {}; ", Self::cue(number / self.in_a_round)),
            // The burst must last until the fault strikes.
            Some(_) => "sleep 3; ".into(),
            None => String::new(),
        };
        format!("{first}{add}; {rest} #{number}")
    }

    /// Only the part that the pipeline reads has the key.
    pub fn message(self, number: usize) -> (String, HeaderMap, Vec<u8>) {
        let (key, mut script, mut headers) =
            (self.key(number), self.script(number), HeaderMap::new());
        match self.key {
            Key::Subject => {}
            Key::Header => headers.insert("Account", key.to_string()),
            Key::Json => script = json!({ "account": key, "script": script }).to_string(),
        }
        let token = if self.key == Key::Subject { key } else { number % 7 };
        (format!("in.{token}"), headers, script.into())
    }
}

//! A time in a case or on the command line.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use toml::Value;

use crate::config::Period;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Moment {
    At(Timestamp),
    FromNow(SignedDuration),
}

impl Moment {
    /// The latest that a message's position can say.
    const LATEST: Timestamp =
        Timestamp::constant(Duration::from_nanos(u64::MAX).as_secs() as i64, 0);

    pub fn parse(written: &str) -> Result<Self, String> {
        let (sign, length) = written.strip_prefix('-').map_or((1, written), |rest| (-1, rest));
        let span = || SignedDuration::try_from(Period::try_from(Value::from(length)).ok()?.0).ok();
        match written.parse() {
            Ok(time) if (Timestamp::UNIX_EPOCH..=Self::LATEST).contains(&time) => {
                Ok(Self::At(time))
            }
            _ => span().map(|span| Self::FromNow(span * sign)).ok_or(format!(
                "`{written}` is not a time from 1970 to 2554; write one with its zone, such as \
                 2026-01-31T09:00:00Z, or a distance from the clock, such as \"30m\" or \"-2m\""
            )),
        }
    }

    pub fn at(self, now: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::FromNow(span) => {
                now.saturating_add(span).unwrap_or(now).clamp(Timestamp::UNIX_EPOCH, Self::LATEST)
            }
        }
    }
}

impl TryFrom<Value> for Moment {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Self::parse(&match value {
            Value::String(text) => text,
            Value::Datetime(time) => time.to_string(),
            other => other.to_string(),
        })
    }
}

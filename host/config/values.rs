//! Single values that check themselves as they are read. An error reads "problem; fix".

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _};
use toml::Value;

use crate::model::{Cause, subject, text};

/// A length of time, such as "30s" or "1m 30s".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Value")]
pub struct Period(pub Duration);

impl Period {
    /// Far below the 292 years at which the broker's nanosecond counts overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<Value> for Period {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        const FIX: &str = "write it with a unit, such as \"500ms\", \"30s\", \"1m 30s\" or \"7d\"";
        let Value::String(written) = value else {
            return Err(format!("a duration needs a unit and quotes; {FIX}"));
        };
        if written.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err("`M` could be minutes or months; write \"m\" or \"months\"".into());
        }
        match humantime::parse_duration(&written.trim().to_lowercase()) {
            Ok(duration) if duration <= Self::LONGEST => Ok(Self(duration)),
            Ok(_) => Err("this is over 100 years; write a shorter time".into()),
            Err(_) => Err(format!("{written:?} is not a duration; {FIX}")),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::duration(self.0).fmt(f)
    }
}

/// A number of bytes, such as "64 MB" or "128MiB".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let bytes = match &value {
            Value::Integer(bytes) => u64::try_from(*bytes).ok(),
            Value::String(written) => written.trim().parse().ok().map(|s: bytesize::ByteSize| s.0),
            _ => None,
        };
        bytes.filter(|bytes| (1..1 << 62).contains(bytes)).map(Self).ok_or_else(|| {
            format!("{value} is not a size above zero; write one such as \"64 MB\" or \"128MiB\"")
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).fmt(f)
    }
}

/// Reads a whole number from `LEAST` to `MOST`.
pub(super) fn between<'de, D, T, const LEAST: u64, const MOST: u64>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<u64>,
{
    let value = Value::deserialize(from)?;
    let number = match value {
        Value::Integer(number) => u64::try_from(number).ok(),
        Value::Float(number) if number.fract() == 0.0 => Some(number as u64),
        _ => None,
    };
    number
        .filter(|number| (LEAST..=MOST).contains(number))
        .and_then(|number| T::try_from(number).ok())
        .ok_or_else(|| {
            let most = if MOST == ANY { "up".into() } else { format!("to {MOST}") };
            D::Error::custom(format!(
                "{value} is not allowed here; write a whole number from {LEAST} {most}, without quotes"
            ))
        })
}

/// As [`between`], for a key that may be left out.
pub(super) fn some_between<'de, D, const LEAST: u64, const MOST: u64>(
    from: D,
) -> Result<Option<u64>, D::Error>
where
    D: Deserializer<'de>,
{
    between::<D, u64, LEAST, MOST>(from).map(Some)
}

pub(super) fn causes_among<'de, D: Deserializer<'de>>(
    from: D,
    choices: &'static [&'static str],
) -> Result<Vec<Cause>, D::Error> {
    let read = |name: String| {
        let cause = name.parse().ok().filter(|_| choices.contains(&&*name));
        cause.ok_or_else(|| D::Error::unknown_variant(&name, choices))
    };
    Vec::deserialize(from)?.into_iter().map(read).collect()
}

/// The largest number that TOML and the broker hold.
pub(super) const ANY: u64 = i64::MAX as u64;

/// Declares a string type whose values have passed a check.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $check(&text).map(|()| Self(text))
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                self
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

checked_text!(
    /// The name of a pipeline or a bucket.
    Name,
    check_name
);
checked_text!(
    /// The name of a stream or a consumer. Others may have chosen it, so NATS's own rule applies.
    StreamName,
    check_stream_name
);
checked_text!(
    /// A subject that may hold wildcards.
    Filter,
    check_filter
);

fn check_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    if (1..=128).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(format!("{name:?} is not a valid name; use 1 to 128 letters, digits, `-` or `_`"))
}

fn check_stream_name(name: &str) -> Result<(), String> {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || ".*>/\\".contains(c);
    if (1..=255).contains(&name.len()) && !name.contains(forbidden) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a valid name; use one such as ORDERS, with no space, dot, slash, `*` or `>`"
    ))
}

fn check_filter(filter: &str) -> Result<(), String> {
    let partly_wild = |token: &str| token.len() > 1 && token.contains(['*', '>']);
    match subject::validate_filter(filter) {
        Ok(()) if filter.split('.').any(partly_wild) => Err("a wildcard must be a whole token"),
        Ok(()) if filter.contains(',') => {
            Err("it holds a comma, but each subject needs its own entry in the list")
        }
        result => result,
    }
    .map_err(|problem| {
        format!(
            "{filter:?} is not a valid subject: {problem}; write one such as \"orders.created\", \
             \"orders.*\" or \"orders.>\""
        )
    })
}

//! The settings of the consumer patterns: order, dedupe, batches, rates and redrive.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::Period;
use super::values::{between, causes_among};
use crate::model::{Cause, Header};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Caddis creates one durable consumer, which all hosts share.
    #[default]
    Durable,
    /// Caddis reads an existing durable consumer, and does not change it.
    Adopt,
    /// Each host creates its own consumer, which is deleted when the host stops.
    Ephemeral,
    /// Caddis subscribes to core NATS in a queue group. A message is delivered at most once.
    Core,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Ack {
    #[default]
    Explicit,
    All,
    None,
}

impl Ack {
    /// As both the file and the broker spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The part of a message that groups it with others.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Key {
    Id,
    Subject,
    /// Counted from 0.
    Token(usize),
    Header(String),
    /// The steps of a JSON pointer.
    Json(Vec<String>),
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let step = |escaped: &str| escaped.replace("~1", "/").replace("~0", "~");
        let key = match written.split_once(':').map(|(kind, rest)| (kind, rest.trim())) {
            None if written == "id" => Some(Self::Id),
            None if written == "subject" => Some(Self::Subject),
            Some(("subject", token)) => {
                token.parse().ok().and_then(|n: usize| n.checked_sub(1)).map(Self::Token)
            }
            Some(("header", name)) => {
                Header::new(name, "").validate().ok().map(|()| Self::Header(name.into()))
            }
            Some(("json", pointer)) => pointer
                .strip_prefix('/')
                .map(|path| Self::Json(path.split('/').map(step).collect())),
            _ => None,
        };
        key.ok_or(format!(
            "{written:?} is not a key; write \"id\", \"subject\", \"subject:2\" for the second token, \
             \"header:Name\" or \"json:/customer/id\""
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub enum Order {
    Strict,
    By(Key),
}

impl TryFrom<Value> for Order {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match (&value, value.get("key")) {
            (Value::String(word), _) if word == "strict" => Ok(Self::Strict),
            (Value::Table(table), Some(Value::String(key))) if table.len() == 1 => {
                key.clone().try_into().map(Self::By)
            }
            _ => Err(
                "this is not an order; write \"strict\", or a key such as { key = \"subject\" }"
                    .into(),
            ),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { key = \"header:Idempotency-Key\", ttl = \"24h\" }"
)]
pub struct Dedupe {
    /// The part of a message that identifies its duplicates.
    pub key: Key,
    /// How long a key is remembered.
    #[serde(default = "a_day")]
    pub ttl: Period,
}

fn a_day() -> Period {
    Period::from_secs(86_400)
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table, such as { size = 100, wait = \"50ms\" }"
)]
pub struct Batch {
    /// The most messages in one call.
    #[serde(deserialize_with = "between::<_, _, 1, 10_000>")]
    #[schemars(range(min = 1, max = 10_000))]
    pub size: usize,
    /// How long a batch that is not full waits for more messages.
    pub wait: Period,
}

impl Default for Batch {
    fn default() -> Self {
        Self { size: 100, wait: Period(Duration::from_millis(50)) }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table, such as { rounds = 3, initial_delay = \"1h\" }"
)]
pub struct Redrive {
    /// How many times a dead letter is replayed.
    #[serde(deserialize_with = "between::<_, _, 1, 20>")]
    #[schemars(range(min = 1, max = 20))]
    pub rounds: usize,
    /// The delay before the first replay. Each later delay is twice as long as the one before.
    pub initial_delay: Period,
    /// Only dead letters with one of these causes are replayed.
    #[serde(deserialize_with = "redrivable_causes")]
    #[schemars(with = "Vec<String>", extend("items" = { "enum": REDRIVABLE }))]
    pub causes: Vec<Cause>,
}

impl Default for Redrive {
    fn default() -> Self {
        Self {
            rounds: 3,
            initial_delay: Period::from_secs(3_600),
            causes: vec![Cause::Retry, Cause::Timeout],
        }
    }
}

const REDRIVABLE: &[&str] =
    &["retry", "reject", "trap", "fuel", "memory", "timeout", "output", "max-deliveries"];

fn redrivable_causes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Cause>, D::Error> {
    causes_among(from, REDRIVABLE)
}

/// So many messages in so much time, such as "100/s" or "5/10m".
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Rate {
    /// The time from one message to the next.
    pub interval: Duration,
}

impl Rate {
    pub fn parse_or_per_second(written: &str) -> Result<Self, String> {
        Self::parse(&if written.contains('/') { written.into() } else { format!("{written}/s") })
    }

    pub fn parse(written: &str) -> Result<Self, String> {
        let interval = || {
            let (count, span) = written.split_once('/')?;
            let (count, span) = (count.trim().replace('_', "").parse::<f64>().ok()?, span.trim());
            let one = if span.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
            let span = Period::try_from(Value::from(format!("{one}{span}"))).ok()?;
            Duration::try_from_secs_f64(span.0.as_secs_f64() / count).ok()
        };
        let interval =
            interval().filter(|interval| (Duration::from_nanos(1)..=a_day().0).contains(interval));
        let wrong = || {
            format!(
                "{written:?} is not a rate of one a day or more; write one such as \"100/s\", \"20/min\" or \"5/10s\""
            )
        };
        interval.map(|interval| Self { interval }).ok_or_else(wrong)
    }
}

impl TryFrom<Value> for Rate {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Self::parse(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fuzz_a_key_is_shown_as_it_can_be_written_and_points_where_serde_json_does() {
        let samples =
            ["id", "subject", "subject:2", "header:Tenant", "json:/customer/id", "json:/a~1b/~01/"];
        crate::fuzz::text(&samples, |written| {
            let key = match Key::try_from(written.to_owned()) {
                Ok(key) => key,
                Err(error) => return assert!(!error.contains(['\r', '\n']), "{error}"),
            };
            assert_eq!(Key::try_from(key.to_string()).as_ref(), Ok(&key));
            if let Key::Json(steps) = key
                && steps.len() < 100
            {
                let nested =
                    steps.iter().rev().fold(json!(1), |inner, step| json!({ step: inner }));
                assert_eq!(nested.pointer(written["json:".len()..].trim()), Some(&json!(1)));
            }
        });
    }
}

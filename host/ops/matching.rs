//! `KEY=VALUE`, which picks messages by a key as `order` and `dedupe` read it.

use std::fmt;
use std::str::FromStr;

use memchr::memchr;
use memchr::memmem::Finder;

use crate::broker::StoredMessage;
use crate::config::{Config, Key};
use crate::dead_letter::DeadLetter;
use crate::flow::key;
use crate::model::{Id, subject};
use crate::stored::timer::Fired;

#[derive(Clone, Debug)]
pub struct Match {
    key: Key,
    value: String,
    /// The value's first word, since a header's value may go on in another line.
    word: Box<Finder<'static>>,
    /// The pipelines whose own key this is. Their timers have the value of the message that set them.
    pipelines: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Has,
    Lacks,
    /// The payload holds the value somewhere, but is not JSON.
    Unreadable,
}

impl FromStr for Match {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let (key, value) = written
            .split_once('=')
            .filter(|(_, value)| !value.is_empty())
            .ok_or("write a key, `=` and a value, such as json:/id=1234 or header:Tenant=north")?;
        let key = Key::try_from(key.to_owned())?;
        let value = match key {
            Key::Id => &value.parse::<Id>().map(|id| id.to_string()).map_err(|_| {
                format!("a message's id has 32 hex digits; for an id in the payload, write json:/id={value}")
            })?,
            Key::Token(_) if ["*", ">"].contains(&value) => {
                return Err("a token cannot be a wildcard; write one such as subject=orders.*".into());
            }
            _ => value,
        };
        let word = Finder::new(value.split([' ', '\t']).next().unwrap_or(value)).into_owned();
        Ok(Self { key, value: value.into(), word: Box::new(word), pipelines: Vec::new() })
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

impl PartialEq for Match {
    fn eq(&self, other: &Self) -> bool {
        (&self.key, &self.value, &self.pipelines) == (&other.key, &other.value, &other.pipelines)
    }
}

impl Match {
    pub fn within(self, config: &Config) -> Self {
        let own = config.pipelines.iter().filter(|(_, it)| it.key() == Some(&self.key));
        Self { pipelines: own.map(|(name, _)| name.to_string()).collect(), ..self }
    }

    pub fn reads_json(&self) -> bool {
        matches!(self.key, Key::Json(_))
    }

    fn is_value(&self, text: &str) -> bool {
        self.subjects().map_or(text == self.value, |filter| subject::covers(filter, text))
    }

    pub fn has_letter(&self, letter: &DeadLetter) -> bool {
        let message = letter.message();
        let timer = Fired::of(&message).filter(|_| self.pipelines.contains(&letter.pipeline));
        key::written_in(&self.key, &message).is_some_and(|text| self.is_value(&text))
            || timer.and_then(Fired::key).is_some_and(|key| self.is_value(&key))
    }

    /// Rules most messages out without parsing them.
    pub fn judge(&self, stream: &str, stored: &StoredMessage) -> Verdict {
        let is_in = |bytes: &[u8]| self.word.find(bytes).is_some();
        let is_possible = match self.key {
            Key::Id | Key::Subject => true,
            Key::Token(_) => is_in(stored.subject.as_bytes()),
            Key::Header(_) => is_in(&stored.header_block),
            // JSON may spell any character as an escape.
            Key::Json(_) => is_in(&stored.payload) || memchr(b'\\', &stored.payload).is_some(),
        };
        if !is_possible {
            return Verdict::Lacks;
        }
        let is_unreadable =
            || is_in(&stored.payload) && key::json_error(&self.key, &stored.payload).is_some();
        match key::written_in(&self.key, &stored.clone().into_message(stream, 1)) {
            Some(text) if self.is_value(&text) => Verdict::Has,
            None if is_unreadable() => Verdict::Unreadable,
            _ => Verdict::Lacks,
        }
    }

    /// The value, if it is a subject. It may hold wildcards.
    fn subjects(&self) -> Option<&str> {
        (self.key == Key::Subject && subject::validate_filter(&self.value).is_ok())
            .then_some(&self.value)
    }

    /// The part of the work that the broker can do.
    pub fn filter(&self) -> &str {
        self.subjects().unwrap_or(">")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_look_passes_whatever_has_the_key() {
        let stored = StoredMessage {
            sequence: 1,
            stored_at: Default::default(),
            subject: "orders.eu.7".into(),
            header_block: "NATS/1.0\r\nTenant: far\r\n north\r\n\r\n".into(),
            payload: r#"{"id":"\u0041=1","n":12,"other":"13"}"#.into(),
        };
        let has =
            |written: &str| written.parse::<Match>().unwrap().judge("IN", &stored) == Verdict::Has;
        let id = format!("id={}", stored.position("IN").id());
        for written in [
            "json:/id=A=1",
            "json:/n=12",
            "subject:2=eu",
            "subject=*.eu.>",
            "header:tenant=far north",
            &id,
        ] {
            assert!(has(written), "{written}");
        }
        for written in
            ["json:/n=1", "json:/n=13", "subject=orders", "header:Tenant=far", "subject=*.*"]
        {
            assert!(!has(written), "{written}");
        }
        for written in ["json:/id", "json:/id=", "order=1", "=1", "id=1", "subject:2=*"] {
            assert!(written.parse::<Match>().is_err(), "{written}");
        }
    }
}

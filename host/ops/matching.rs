//! `KEY=VALUE`, which picks messages by a key as `order` and `dedupe` read it.

use std::fmt;
use std::str::FromStr;

use memchr::memchr;
use memchr::memmem::Finder;

use crate::broker::StoredMessage;
use crate::config::Key;
use crate::flow::key;
use crate::model::{Message, subject};

#[derive(Clone, Debug)]
pub struct Match {
    key: Key,
    value: String,
    /// The value's first word, since a header's value may go on in another line.
    word: Box<Finder<'static>>,
}

impl FromStr for Match {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let (key, value) = written
            .split_once('=')
            .filter(|(_, value)| !value.is_empty())
            .ok_or("write a key, `=` and a value, such as json:/id=1234 or header:Tenant=north")?;
        let word = Finder::new(value.split([' ', '\t']).next().unwrap_or(value)).into_owned();
        Ok(Self { key: key.to_owned().try_into()?, value: value.into(), word: Box::new(word) })
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

impl PartialEq for Match {
    fn eq(&self, other: &Self) -> bool {
        (&self.key, &self.value) == (&other.key, &other.value)
    }
}

impl Match {
    pub fn has(&self, message: &Message) -> bool {
        key::text(&self.key, message).is_some_and(|text| text == self.value)
    }

    /// Rules most messages out without parsing them.
    pub fn has_stored(&self, stream: &str, stored: &StoredMessage) -> bool {
        let is_in = |bytes: &[u8]| self.word.find(bytes).is_some();
        let is_possible = match self.key {
            Key::Id => true,
            Key::Subject | Key::Token(_) => is_in(stored.subject.as_bytes()),
            Key::Header(_) => is_in(&stored.header_block),
            // JSON may spell any character as an escape.
            Key::Json(_) => is_in(&stored.payload) || memchr(b'\\', &stored.payload).is_some(),
        };
        is_possible && self.has(&stored.clone().into_message(stream, 1))
    }

    /// The part of the work that the broker can do.
    pub fn filter(&self) -> &str {
        let is_subject = self.key == Key::Subject && subject::validate(&self.value).is_ok();
        if is_subject { &self.value } else { ">" }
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
        let has = |written: &str| written.parse::<Match>().unwrap().has_stored("IN", &stored);
        let id = format!("id={}", stored.position("IN").id());
        for written in
            ["json:/id=A=1", "json:/n=12", "subject:2=eu", "header:tenant=far north", &id]
        {
            assert!(has(written), "{written}");
        }
        for written in ["json:/n=1", "json:/n=13", "subject=orders", "header:Tenant=far", "id=1"] {
            assert!(!has(written), "{written}");
        }
        for written in ["json:/id", "json:/id=", "order=1", "=1"] {
            assert!(written.parse::<Match>().is_err(), "{written}");
        }
    }
}

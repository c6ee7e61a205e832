//! Finds a message's key for `order` and `dedupe`.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer as _};
use serde_json::value::RawValue;

use crate::config::Key;
use crate::model::{Cause, Failure, Id, IdBuilder, Message};
use crate::stored::record::MAX_KEY_BYTES;
use crate::stored::timer::Fired;

/// The key's hash, which is stored, or `None` if the message has no such key or an empty one.
pub fn hash(key: &Key, message: &Message) -> Option<Id> {
    match key {
        Key::Id if !message.subject.is_empty() => Some(message.id),
        _ => text(key, message).map(|text| hash_text(key, &text)),
    }
}

/// The hash of the messages whose key is this text.
pub fn hash_text(key: &Key, text: &str) -> Id {
    let id = (*key == Key::Id).then(|| text.parse().ok()).flatten();
    id.unwrap_or_else(|| IdBuilder::default().bytes(text).finish())
}

pub fn text<'a>(key: &Key, message: &'a Message) -> Option<Cow<'a, str>> {
    match Fired::of(message) {
        Some(timer) => timer.key().filter(|text| !text.is_empty()).map(Cow::Owned),
        None => written_in(key, message),
    }
}

/// What the message itself has there. For a timer, that is not the key under which it runs.
pub fn written_in<'a>(key: &Key, message: &'a Message) -> Option<Cow<'a, str>> {
    let text: Cow<'_, str> = match key {
        Key::Id => message.id.to_string().into(),
        Key::Subject => message.subject.as_str().into(),
        Key::Token(index) => message.subject.split('.').nth(*index)?.into(),
        Key::Header(name) => message.header(name)?.into(),
        Key::Json(steps) => pointed_at(&message.payload, steps)?,
    };
    (!text.is_empty()).then_some(text)
}

/// The key as its record holds it, or why a pipeline with state cannot take the message.
pub fn of_record<'a>(key: &Key, message: &'a Message) -> Result<Cow<'a, str>, Box<Failure>> {
    let (code, problem) = match text(key, message) {
        Some(text) if text.len() <= MAX_KEY_BYTES => return Ok(text),
        Some(text) => {
            let size = text.len();
            (
                "long-key",
                format!("it has {size} bytes in this message, and the limit is {MAX_KEY_BYTES}"),
            )
        }
        None => ("no-key", why_missing(key, message)),
    };
    let reason = format!("state needs the order key `{key}`, but {problem}");
    Err(Box::new(Failure::new(Cause::Malformed, code, reason)))
}

pub fn why_missing(key: &Key, message: &Message) -> String {
    match json_error(key, &message.payload) {
        Some(error) => format!("the payload is not JSON: {error}"),
        None => "this message has no value for it".into(),
    }
}

/// Why a key that points into JSON cannot read this payload.
pub fn json_error(key: &Key, payload: &[u8]) -> Option<serde_json::Error> {
    let Key::Json(_) = key else { return None };
    let json = payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(payload);
    serde_json::from_slice::<&RawValue>(json).err()
}

/// A string's content, or any other value as it is written. Numbers stay text, since long ones
/// that differ would be equal as floats.
pub fn pointed_at<'a>(payload: &'a [u8], steps: &[String]) -> Option<Cow<'a, str>> {
    let whole = str::from_utf8(payload).ok()?;
    let mut value = whole.strip_prefix('\u{feff}').unwrap_or(whole);
    if steps.is_empty() {
        value = serde_json::from_str::<&RawValue>(value).ok()?.get();
    }
    for step in steps {
        let mut parser = serde_json::Deserializer::from_str(value);
        value = parser.deserialize_any(Member(step)).ok()??.get();
        parser.end().ok()?;
    }
    match value {
        "null" => None,
        _ if value.starts_with('"') => {
            Some(serde_json::from_str(value).map_or(value.into(), |Text(text)| text))
        }
        _ => Some(value.into()),
    }
}

/// Copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Finds the last member with this name, or the element with this index.
struct Member<'s>(&'s str);

impl<'a> Visitor<'a> for Member<'_> {
    type Value = Option<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((Text(name), value)) = members.next_entry()? {
            if name == self.0 {
                found = Some(value);
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<Self::Value, A::Error> {
        let (wanted, mut index, mut found) = (self.0.parse().ok(), 0_usize, None);
        while let Some(element) = elements.next_element()? {
            if wanted == Some(index) {
                found = Some(element);
            }
            index += 1;
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn says_whether_a_key_is_missing_or_the_payload_is_not_json() {
        for (key, payload, expected) in [
            ("json:/id", "{\"id\": 1", "the payload is not JSON: EOF"),
            ("json:/id", "\u{feff}{}", "has no value"),
            ("header:Id", "text", "has no value"),
        ] {
            let message = Message::decode(None, 1, b"in", "".into(), payload.into());
            let reason =
                of_record(&Key::try_from(key.to_owned()).unwrap(), &message).unwrap_err().reason;
            assert!(reason.contains(expected), "{reason}");
        }
    }

    #[test]
    fn finds_each_kind_of_key() {
        let payload = "\u{feff}{\"a/b\": [{\"n\": 123456789012345678901}, \"\\u0078\"], \"none\": null, \"empty\": \"\"}";
        let message = Message::decode(
            None,
            1,
            b"orders.eu.7",
            "NATS/1.0\r\nTenant: north\r\n\r\n".into(),
            payload.into(),
        );
        for (key, expected) in [
            ("subject", Some("orders.eu.7")),
            ("subject:2", Some("eu")),
            ("subject:4", None),
            ("header:TENANT", Some("north")),
            ("header:Other", None),
            ("json:/a~1b/0/n", Some("123456789012345678901")),
            ("json:/a~1b/1", Some("x")),
            ("json:/a~1b/2", None),
            ("json:/none", None),
            ("json:/empty", None),
            ("json:/empty/deeper", None),
        ] {
            let expected = expected.map(|text| IdBuilder::default().bytes(text).finish());
            assert_eq!(hash(&key.to_owned().try_into().unwrap(), &message), expected, "{key}");
        }
    }

    #[test]
    fn fuzz_a_json_key_is_what_a_json_pointer_finds() {
        let samples = [
            r#"{"a":[{"b":"x"},7],"a/":null}"#,
            r#"{"a": [ {"b": "\u0078\n"} ]}"#,
            r#"{"a":{"0":{"b":true}}}"#,
        ];
        let key = Key::try_from("json:/a/0/b".to_owned()).unwrap();
        crate::fuzz::bytes(&samples, |payload| {
            let message = Message::decode(None, 1, b"in", "".into(), payload.to_vec().into());
            let found = text(&key, &message);
            // This parser refuses some payloads whose key can be read, such as deeply nested ones.
            let Ok(whole) = serde_json::from_slice::<Value>(payload) else { return };
            match whole.pointer("/a/0/b") {
                None | Some(Value::Null) => assert_eq!(found, None),
                Some(Value::String(string)) => assert_eq!(&found.unwrap_or_default(), string),
                Some(other) => {
                    assert_eq!(&serde_json::from_str::<Value>(&found.unwrap()).unwrap(), other)
                }
            }
        });
    }
}

//! Finds a message's key for `order` and `dedupe`.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::config::Key;
use crate::model::{Id, IdBuilder, Message};

/// The key's hash, which is stored, or `None` if the message has no such key or an empty one.
pub fn of(key: &Key, message: &Message) -> Option<Id> {
    let text: Cow<'_, str> = match key {
        Key::Id => return Some(message.id),
        Key::Subject => message.subject.as_str().into(),
        Key::Token(index) => message.subject.split('.').nth(*index)?.into(),
        Key::Header(name) => message.header(name)?.into(),
        Key::Json(steps) => pointed_at(&message.payload, steps)?,
    };
    (!text.is_empty()).then(|| IdBuilder::default().bytes(&*text).finish())
}

/// A string's content, or any other value as it is written. Numbers stay text, since long ones
/// that differ would be equal as floats.
fn pointed_at<'a>(payload: &'a [u8], steps: &[String]) -> Option<Cow<'a, str>> {
    let mut value: &RawValue =
        serde_json::from_slice(payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(payload))
            .ok()?;
    for step in steps {
        value = match value.get().starts_with('[') {
            true => serde_json::from_str::<Vec<&RawValue>>(value.get())
                .ok()?
                .get(step.parse::<usize>().ok()?)?,
            false => {
                serde_json::from_str::<HashMap<String, &RawValue>>(value.get()).ok()?.get(step)?
            }
        };
    }
    match value.get() {
        "null" => None,
        written => Some(serde_json::from_str::<String>(written).map_or(written.into(), Cow::Owned)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(of(&key.to_owned().try_into().unwrap(), &message), expected, "{key}");
        }
    }
}

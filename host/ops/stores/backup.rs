//! The file that `caddis state export` writes and `import` reads: JSON Lines, with a heading, a line
//! for each key and each receipt, and an end.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::model::{Id, TimerName, text};
use crate::stored::record::{Applied, Head, Record};

pub const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct BadFile {
    pub line: u64,
    pub problem: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Heading {
    pub version: u32,
    pub pipeline: String,
    pub order_key: String,
    pub exported_at: Timestamp,
    pub stream: String,
    /// The state has the effect of every message up to this sequence of the stream, and of some later.
    pub settled: u64,
}

/// A key's line. Without the last two fields, it is also what `list` and `get` print.
#[derive(Serialize)]
pub struct Entry<'a> {
    key: &'a str,
    /// Absent if the value is not text, and null if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    applied: Option<&'a Applied>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    timers: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

impl<'a> Entry<'a> {
    /// `value` is the record's, unless that has expired.
    pub fn new(record: &'a Record, value: Option<&'a Bytes>) -> Self {
        let text = value.map(|value| str::from_utf8(value)).transpose().ok();
        Self {
            key: &record.key,
            value: text,
            value_base64: value.filter(|_| text.is_none()).map(|it| BASE64_STANDARD.encode(it)),
            set_at: value.and_then(|_| Timestamp::from_millisecond(record.set_at_ms).ok()),
            applied: None,
            timers: Vec::new(),
        }
    }

    pub(super) fn whole(record: &'a Record, value: Option<&'a Bytes>) -> Self {
        let timers = record.timers.iter().map(|(name, id)| Listed {
            id: id.to_string(),
            name: if let TimerName::Named(name) = name { Some(name.clone()) } else { None },
        });
        Self {
            applied: record.applied.as_ref(),
            timers: timers.collect(),
            ..Self::new(record, value)
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Written<'a> {
    Heading {
        caddis_state: Heading,
    },
    Key(Entry<'a>),
    /// It may hold outputs that are owed, so it goes as it is stored.
    Receipt {
        receipt: String,
        record_base64: String,
    },
    End {
        end: bool,
    },
}

impl Written<'_> {
    pub fn receipt(id: Id, record: &Record) -> Self {
        let record_base64 = BASE64_STANDARD.encode(record.encode());
        Self::Receipt { receipt: id.to_string(), record_base64 }
    }
}

#[derive(Debug)]
pub enum Line {
    Heading(Heading),
    Key(Record),
    Receipt(Id, Record),
    End,
}

/// The fields of every kind of line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Fields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
    set_at: Option<Timestamp>,
    applied: Option<Applied>,
    #[serde(default)]
    timers: Vec<Listed>,
    receipt: Option<String>,
    record_base64: Option<String>,
    caddis_state: Option<serde_json::Value>,
    end: Option<bool>,
}

fn even_null<'a, D: Deserializer<'a>>(from: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(from).map(Some)
}

/// A string's content, or any other value as it is written, as with an order key in JSON.
fn content(value: &RawValue) -> Result<Option<Cow<'_, str>>, String> {
    Ok(match value.get() {
        "null" => None,
        quoted if quoted.starts_with('"') => {
            Some(serde_json::from_str::<String>(quoted).map_err(|it| without_place(&it))?.into())
        }
        other => Some(other.into()),
    })
}

/// The parser sees one line at a time, so its own line number would mislead.
fn without_place(error: &serde_json::Error) -> String {
    let said = error.to_string();
    text::clip(said.rsplit_once(" at line ").map_or(&said, |(what, _)| what), 200)
}

fn decoded(field: &str, text: &str) -> Result<Vec<u8>, String> {
    BASE64_STANDARD.decode(text).map_err(|error| format!("`{field}` is not base64: {error}"))
}

fn id(text: &str) -> Result<Id, String> {
    text.parse().map_err(|_| "an id must be 32 hex digits".into())
}

impl Line {
    /// `now` is when a value counts as set, if the line does not say.
    pub fn parse(line: &[u8], now: Timestamp) -> Result<Self, String> {
        const SHAPE: &str = r#"each line must be one object, such as {"key": "a", "value": "1"}"#;
        let line = str::from_utf8(line).map_err(|_| "it is not UTF-8; save the file as that")?;
        if !line.trim_start().starts_with('{') {
            return Err(SHAPE.into());
        }
        let fields: Fields<'_> = serde_json::from_str(line).map_err(|error| {
            format!("{} (column {}); {SHAPE}", without_place(&error), error.column())
        })?;
        match fields {
            Fields { key: Some(_), .. } => fields.into_record(now).map(Self::Key),
            Fields { caddis_state: Some(heading), .. } if heading["version"] == VERSION => {
                serde_json::from_value(heading).map(Self::Heading).map_err(|it| without_place(&it))
            }
            Fields { caddis_state: Some(_), .. } => {
                Err("the file has a newer format; upgrade Caddis".into())
            }
            Fields { receipt: Some(receipt), record_base64: Some(record), .. } => {
                match Head::decode(&decoded("record_base64", &record)?) {
                    Ok(Head::Whole(record)) => Ok(Self::Receipt(id(&receipt)?, record)),
                    _ => Err("the receipt is damaged".into()),
                }
            }
            Fields { end: Some(true), .. } => Ok(Self::End),
            _ => Err(format!("it has no `key`; {SHAPE}")),
        }
    }
}

impl Fields<'_> {
    fn into_record(self, now: Timestamp) -> Result<Record, String> {
        let value = match (self.value, &self.value_base64) {
            (Some(value), None) => content(value)?.map(|it| it.into_owned().into()),
            (None, Some(text)) => Some(decoded("value_base64", text)?.into()),
            _ => return Err("it needs exactly one of `value` and `value_base64`".into()),
        };
        let timers = self.timers.into_iter().map(|Listed { id: text, name }| {
            id(&text).map(|id| (name.map_or(TimerName::Unnamed(id), TimerName::Named), id))
        });
        Ok(Record {
            key: self.key.map(content).transpose()?.flatten().unwrap_or_default().into(),
            value,
            set_at_ms: self.set_at.unwrap_or(now).as_millisecond(),
            applied: self.applied,
            timers: Arc::new(timers.collect::<Result<_, _>>()?),
            turns: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Record, String> {
        match Line::parse(line.as_bytes(), Timestamp::UNIX_EPOCH)? {
            Line::Key(record) => Ok(record),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_record_comes_back_whole() {
        let (named, unnamed) = (Id::random(), Id::random());
        let timers =
            [(TimerName::Named("é".into()), named), (TimerName::Unnamed(unnamed), unnamed)];
        for value in [Some(&b"\xff\x00"[..]), Some(b"\"a\"\n"), Some(b"null"), Some(b""), None] {
            let record = Record {
                key: "a \"b\"\n\u{1b}".into(),
                value: value.map(Bytes::from_static),
                set_at_ms: if value.is_some() { 1_234 } else { 0 },
                applied: Some(Applied { stream: "IN".into(), sequence: 7, stored_at_ns: u64::MAX }),
                timers: Arc::new(timers.clone().into()),
                turns: Vec::new(),
            };
            let line =
                serde_json::to_string(&Entry::whole(&record, record.value.as_ref())).unwrap();
            assert_eq!(read(&line), Ok(record), "{line}");
        }
    }

    #[test]
    fn json_that_is_no_string_is_taken_as_written() {
        let record = read(r#"{"key": 12345678901234567890123, "value": {"a": 1.50}}"#).unwrap();
        assert_eq!(&*record.key, "12345678901234567890123");
        assert_eq!(record.value.unwrap(), r#"{"a": 1.50}"#);
    }

    #[test]
    fn a_bad_line_is_explained() {
        for (line, problem) in [
            ("a,1", "one object"),
            (r#"["a", "1"]"#, "one object"),
            (r#"{"key": "a", "val": 1}"#, "unknown field `val`"),
            (r#"{"key": "a"}"#, "exactly one of"),
            (r#"{"value": 1}"#, "no `key`"),
            (r#"{"key": "a", "value_base64": "?"}"#, "not base64"),
            (r#"{"key": "a", "value": "1"#, "EOF"),
            (r#"{"caddis_state": {"version": 2}}"#, "upgrade"),
        ] {
            let said = read(line).unwrap_err();
            assert!(said.contains(problem) && !said.contains("at line"), "{line}: {said}");
        }
    }
}

//! The messages, timers and values that a case gives or expects.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::{Spanned, Value};

use super::{Fault, Moment};
use crate::config::diagnostic::Source;
use crate::config::read_bytes;
use crate::model::{Header, subject, text};

/// A message, or one side of an exchange. Where it is expected, what it leaves out may be anything.
#[derive(Clone, Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { subject = \"a.b\", text = \"hello\" }"
)]
pub struct Part {
    pub subject: Option<String>,
    #[serde(default, rename = "headers")]
    typed_headers: Typed,
    #[serde(skip)]
    headers: BTreeMap<String, String>,
    text: Option<String>,
    json: Option<Value>,
    base64: Option<String>,
    file: Option<PathBuf>,
    /// From whichever of those four is given.
    #[serde(skip)]
    pub body: Option<Vec<u8>>,
}

/// A timer that waits, or that is expected. A reminder has an empty subject.
#[derive(Deserialize)]
#[serde(from = "WrittenTimer")]
pub struct TimerPart {
    pub key: Option<String>,
    pub name: Option<String>,
    pub due: Option<Moment>,
    pub part: Part,
}

/// serde cannot both flatten a [`Part`] and refuse unknown keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { name = \"expire\", due = \"30m\" }")]
struct WrittenTimer {
    key: Option<String>,
    name: Option<String>,
    due: Option<Moment>,
    subject: Option<String>,
    #[serde(default)]
    headers: Typed,
    text: Option<String>,
    json: Option<Value>,
    base64: Option<String>,
    file: Option<PathBuf>,
}

impl From<WrittenTimer> for TimerPart {
    fn from(written: WrittenTimer) -> Self {
        let WrittenTimer { key, name, due, subject, headers, text, json, base64, file } = written;
        let part =
            Part { subject, typed_headers: headers, text, json, base64, file, ..Part::default() };
        Self { key, name, due, part }
    }
}

impl TimerPart {
    pub(super) fn complete(&mut self, source: &Source) -> Result<(), Fault> {
        let empty = self.part.subject.take_if(|subject| subject.is_empty());
        self.part.complete(source)?;
        self.part.subject = empty.or(self.part.subject.take());
        Ok(())
    }
}

/// Text as it is, and anything else as JSON.
#[derive(Deserialize)]
#[serde(from = "Value")]
pub struct Stored(pub String);

impl From<Value> for Stored {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self(text),
            other => Self(to_json(other).to_string()),
        }
    }
}

fn to_json(value: Value) -> serde_json::Value {
    match value {
        Value::Array(items) => items.into_iter().map(to_json).collect(),
        Value::Table(table) => {
            table.into_iter().map(|(key, value)| (key, to_json(value))).collect()
        }
        Value::Datetime(time) => time.to_string().into(),
        scalar => serde_json::json!(scalar),
    }
}

/// Values that the handler reads as text.
pub type Typed = BTreeMap<String, Spanned<Value>>;

/// A number is what was typed, as it is in the config. `source` is the text of the file.
pub fn texts(table: &Typed, source: &str) -> BTreeMap<String, String> {
    let text = |value: &Spanned<Value>| match (value.get_ref(), source.get(value.span())) {
        (Value::Integer(_) | Value::Float(_) | Value::Datetime(_), Some(typed)) => typed.into(),
        (other, _) => Stored::from(other.clone()).0,
    };
    table.iter().map(|(key, value)| (key.clone(), text(value))).collect()
}

impl Part {
    pub fn headers(&self) -> Vec<Header> {
        self.headers.iter().map(|(name, value)| Header::new(name, value)).collect()
    }

    pub fn is_json(&self) -> bool {
        self.json.is_some()
    }

    pub(super) fn complete(&mut self, source: &Source) -> Result<(), Fault> {
        let folder = source.path().parent().unwrap_or(Path::new(""));
        self.headers = texts(&self.typed_headers, source.text());
        if let Some(given) = &self.subject {
            subject::validate(given)
                .map_err(|problem| (format!("the subject {given:?} is invalid: {problem}"), ""))?;
        }
        for header in self.headers() {
            header.validate().map_err(|problem| {
                (format!("the header {:?} is invalid: {problem}", header.name), "")
            })?;
        }
        self.body = match (&self.text, &self.json, &self.base64, &self.file) {
            (None, None, None, None) => None,
            (Some(text), None, None, None) => Some(text.clone().into()),
            (None, Some(json), None, None) => {
                let Stored(json) = json.clone().into();
                serde_json::from_str::<IgnoredAny>(&json).map_err(|error| {
                    (
                        format!("`json = {:?}` is not JSON: {error}", text::clip(&json, 40)),
                        "write a table, or use `text`",
                    )
                })?;
                Some(json.into())
            }
            (None, None, Some(encoded), None) => Some(
                BASE64_STANDARD
                    .decode(encoded.split_whitespace().collect::<String>())
                    .map_err(|error| (format!("`base64` is invalid: {error}"), ""))?,
            ),
            (None, None, None, Some(file)) => {
                Some(read_bytes(&folder.join(file)).map_err(|problem| {
                    (
                        format!("cannot read {}: {problem}", file.display()),
                        "the path is relative to this file",
                    )
                })?)
            }
            _ => {
                return Err((
                    "a body is given twice".into(),
                    "keep one of `text`, `json`, `base64` and `file`",
                ));
            }
        };
        Ok(())
    }
}

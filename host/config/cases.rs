//! The cases that `caddis test` runs. `docs/testing.md` describes the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};
use url::Url;

use super::diagnostic::Source;
use super::values::{between, some_between};
use super::{Config, ConfigError, read_text};
use crate::model::{Header, subject, text};

/// Values by bucket and key.
pub type Contents = BTreeMap<String, BTreeMap<String, Stored>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    case: Vec<Spanned<Case>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, which begins with [[case]]")]
pub struct Case {
    pub name: String,
    pipeline: Option<String>,
    #[serde(default)]
    pub message: Part,
    #[serde(default = "first", deserialize_with = "between::<_, _, 1, 1_000_000_000>")]
    pub attempt: u32,
    #[serde(default, rename = "config")]
    typed_config: Typed,
    #[serde(skip)]
    pub config: BTreeMap<String, String>,
    #[serde(default)]
    pub kv: Contents,
    #[serde(default)]
    pub http: Vec<Exchange>,
    pub outputs: Option<Vec<Part>>,
    pub failure: Option<ExpectedFailure>,
    #[serde(default)]
    pub kv_after: Contents,
    #[serde(skip)]
    pub line: usize,
}

fn first() -> u32 {
    1
}

/// A message, or one side of an HTTP exchange. Where it is expected, what it leaves out may be anything.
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

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Exchange {
    #[serde(deserialize_with = "url")]
    pub url: Url,
    pub method: Option<String>,
    #[serde(default)]
    pub request: Part,
    #[serde(default, deserialize_with = "some_between::<_, 100, 599>")]
    pub status: Option<u64>,
    #[serde(default)]
    pub response: Part,
    #[serde(default)]
    pub no_answer: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { cause = \"reject\" }")]
pub struct ExpectedFailure {
    #[serde(deserialize_with = "cause")]
    pub cause: String,
    pub code: Option<String>,
    /// A part of it.
    pub reason: Option<String>,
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
type Typed = BTreeMap<String, Spanned<Value>>;

/// A number is what was typed, as it is in the config. `source` is the text of the file.
fn texts(table: &Typed, source: &str) -> BTreeMap<String, String> {
    let text = |value: &Spanned<Value>| match (value.get_ref(), source.get(value.span())) {
        (Value::Integer(_) | Value::Float(_) | Value::Datetime(_), Some(typed)) => typed.into(),
        (other, _) => Stored::from(other.clone()).0,
    };
    table.iter().map(|(key, value)| (key.clone(), text(value))).collect()
}

fn cause<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    const CAUSES: &[&str] =
        &["retry", "unavailable", "reject", "trap", "fuel", "memory", "timeout", "output"];
    let name = String::deserialize(from)?;
    if name == "panic" {
        return Err(D::Error::custom(
            "`panic` is a code; write cause = \"trap\", code = \"panic\"",
        ));
    }
    if CAUSES.contains(&&*name) { Ok(name) } else { Err(D::Error::unknown_variant(&name, CAUSES)) }
}

fn url<'de, D: Deserializer<'de>>(from: D) -> Result<Url, D::Error> {
    let wrong = |error| {
        D::Error::custom(format!("this is not a URL: {error}; write all of it, from https://"))
    };
    String::deserialize(from)?.parse().map_err(wrong)
}

/// A problem and its fix.
type Fault = (String, &'static str);

impl Part {
    pub fn headers(&self) -> Vec<Header> {
        self.headers.iter().map(|(name, value)| Header::new(name, value)).collect()
    }

    pub fn is_json(&self) -> bool {
        self.json.is_some()
    }

    fn complete(&mut self, source: &Source) -> Result<(), Fault> {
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
                Some(super::read_bytes(&folder.join(file)).map_err(|problem| {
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

impl Case {
    /// A case that the pipeline could never meet would prove nothing by passing.
    fn fit_to(&self, config: &Config) -> Result<String, Fault> {
        let only = config.pipelines.keys().next().filter(|_| config.pipelines.len() == 1);
        let name = self.pipeline.as_deref().or(only.map(|name| &**name));
        let name = name.ok_or((
            "the config has several pipelines".into(),
            "add `pipeline = \"NAME\"` to the case",
        ))?;
        let pipeline = config.pipeline(name).map_err(|error| (error.summary().into(), ""))?;
        let stored = config.streams.get(&pipeline.stream).map(|stream| &stream.subjects);
        let read = Some(&pipeline.subjects).filter(|filters| !filters.is_empty()).or(stored);
        if let Some((sent, filters)) = self.message.subject.as_ref().zip(read)
            && !subject::any_covers(filters, sent)
        {
            return Err((
                format!("pipeline `{name}` never gets a message on `{sent}`"),
                "correct the subject, or leave it out",
            ));
        }
        for (bucket, entries) in self.kv.iter().chain(&self.kv_after) {
            if !pipeline.allow.has_bucket(bucket) {
                return Err((
                    format!("pipeline `{name}` may not use bucket `{bucket}`"),
                    "correct the name, or list it under `allow.kv`",
                ));
            }
            for key in entries.keys() {
                subject::validate_key(key)
                    .map_err(|fix| (format!("{key:?} is not a valid key"), fix))?;
            }
        }
        Ok(name.into())
    }

    fn complete(&mut self, source: &Source) -> Result<(), Fault> {
        self.config = texts(&self.typed_config, source.text());
        if self.outputs.is_some() == self.failure.is_some() {
            let help = "give one of them; `outputs = []` expects a success with no output";
            return Err(("a case expects either `outputs` or a `failure`".into(), help));
        }
        for Exchange { request, response, status, no_answer, .. } in &mut self.http {
            request.complete(source)?;
            response.complete(source)?;
            if request.subject.is_some() || response.subject.is_some() {
                return Err(("HTTP has no `subject`".into(), "remove it"));
            }
            if *no_answer && (status.is_some() || response.body.is_some()) {
                return Err(("`no_answer` stands beside an answer".into(), "remove one"));
            }
        }
        let mut parts = self.outputs.iter_mut().flatten().chain([&mut self.message]);
        parts.try_for_each(|part| part.complete(source))
    }
}

/// Each case comes with the name of its pipeline.
pub fn load(path: &Path, config: &Config) -> Result<Vec<(String, Case)>, ConfigError> {
    let text = read_text(path).map_err(|problem| {
        ConfigError::plain(&format!("cannot read {}: {problem}", path.display()), "")
    })?;
    let source = Source::new(path, &text);
    let file: File = toml::from_str(source.text()).map_err(|error| source.explain_toml(&error))?;
    let line_starts: Vec<usize> = source.text().match_indices('\n').map(|(at, _)| at).collect();
    let complete = |case: Spanned<Case>| {
        let (span, mut case) = (case.span(), case.into_inner());
        case.line = line_starts.partition_point(|at| *at < span.start) + 1;
        match case.complete(&source).and_then(|()| case.fit_to(config)) {
            Ok(pipeline) => Ok((pipeline, case)),
            Err((problem, help)) => Err(source.explain_at(span, &problem, help)),
        }
    };
    file.case.into_iter().map(complete).collect()
}

//! The part of a URL that chooses dead letters.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::page::Problem;
use crate::config::Config;
use crate::model::subject;
use crate::ops::content::{Content, parse_digest, parse_id};
use crate::ops::dead_letters::{Group, Selection, parse_time};
use crate::ops::matching::Match;

/// Fields are as they were typed, and an empty one filters nothing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pipeline: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cause: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub code: String,
    /// Only letters without a code.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_code: bool,
    /// The code is a group's, and has a space at an end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exact_code: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subject: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub since: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub until: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub handler: String,
    #[serde(rename = "match", skip_serializing_if = "String::is_empty")]
    pub matching: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub contains: String,
}

/// Reads a query or a form.
pub fn decode<T: DeserializeOwned>(encoded: &[u8]) -> Result<T, Problem> {
    serde_html_form::from_bytes(encoded)
        .map_err(|error| Problem::invalid(format!("The request is malformed: {error}")))
}

fn given(text: &str) -> Option<String> {
    Some(text.to_owned()).filter(|text| !text.is_empty())
}

/// Reads a field, unless it is empty.
fn parsed<T, E: std::fmt::Display>(
    label: &str,
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, String> {
    given(text).map(|text| parse(&text)).transpose().map_err(|fix| format!("{label}: {fix}."))
}

impl Filter {
    /// Without the spaces that were typed by mistake. Those that may be a message's own stay, since
    /// the filter would take other letters without them.
    fn trimmed(&self) -> Self {
        let trim = |text: &String| text.trim().to_owned();
        Self {
            pipeline: trim(&self.pipeline),
            cause: trim(&self.cause),
            code: if self.exact_code { self.code.clone() } else { trim(&self.code) },
            subject: trim(&self.subject),
            since: trim(&self.since),
            until: trim(&self.until),
            id: trim(&self.id),
            handler: trim(&self.handler),
            matching: self.matching.trim_start().into(),
            ..self.clone()
        }
    }

    pub fn selection(&self, config: &Config) -> Result<Selection, String> {
        let it = self.trimmed();
        parsed("Subject", &it.subject, subject::validate_filter)?;
        Ok(Selection {
            pipeline: given(&it.pipeline),
            cause: parsed("Cause", &it.cause, str::parse)?,
            code: given(&it.code).or_else(|| it.no_code.then(String::new)),
            subject: given(&it.subject),
            since: parsed("Since", &it.since, parse_time)?,
            until: parsed("Until", &it.until, parse_time)?,
            content: Content {
                id: parsed("Message id", &it.id, parse_id)?,
                handler: parsed("Handler", &it.handler, parse_digest)?,
                matching: parsed("Key and value", &it.matching, str::parse::<Match>)?
                    .map(|matching| matching.within(config)),
                contains: given(&it.contains),
            },
            ..Selection::default()
        })
    }

    /// With "2h" turned into a time, so that it means the same letters later.
    pub fn pinned(&self, selection: &Selection) -> Self {
        let text = |time: Option<Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
        Self { since: text(selection.since), until: text(selection.until), ..self.clone() }
    }

    pub fn narrowed_to(&self, group: &Group) -> Self {
        let (pipeline, cause, code) =
            (group.pipeline.clone(), group.cause.clone(), group.code.clone());
        let (no_code, exact_code) = (code.is_empty(), code != code.trim());
        Self { pipeline, cause, no_code, exact_code, code, ..self.clone() }
    }

    /// Each part that is set, with its label. Quotes show a space at an end.
    pub fn parts(&self) -> Vec<(&'static str, String)> {
        let it = self.trimmed();
        let code = if it.no_code && it.code.is_empty() { "(none)".into() } else { it.code };
        let parts = [
            ("Pipeline", it.pipeline),
            ("Cause", it.cause),
            ("Code", code),
            ("Subject", it.subject),
            ("Since", it.since),
            ("Until", it.until),
            ("Payload contains", it.contains),
            ("Key and value", it.matching),
            ("Message id", it.id),
            ("Handler", it.handler),
        ];
        let shown =
            |value: String| if value == value.trim() { value } else { format!("“{value}”") };
        let set = parts.into_iter().filter(|(_, value)| !value.is_empty());
        set.map(|(label, value)| (label, shown(value))).collect()
    }

    /// `more` is further parameters, already encoded.
    pub fn link(&self, path: &str, more: &str) -> String {
        let own = serde_html_form::to_string(self).unwrap_or_default();
        let parts: Vec<&str> = [&own, more].into_iter().filter(|part| !part.is_empty()).collect();
        if parts.is_empty() { path.into() } else { format!("{path}?{}", parts.join("&")) }
    }
}

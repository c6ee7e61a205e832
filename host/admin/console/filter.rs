//! The part of a URL that chooses dead letters.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::page::Problem;
use crate::model::subject;
use crate::ops::content::{Content, parse_digest, parse_id};
use crate::ops::dead_letters::{Group, Selection, parse_time};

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
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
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
    pub fn selection(&self) -> Result<Selection, String> {
        parsed("Subject", &self.subject, subject::validate_filter)?;
        Ok(Selection {
            pipeline: given(&self.pipeline),
            cause: parsed("Cause", &self.cause, str::parse)?,
            code: given(&self.code).or_else(|| self.no_code.then(String::new)),
            subject: given(&self.subject),
            since: parsed("Since", &self.since, parse_time)?,
            until: parsed("Until", &self.until, parse_time)?,
            content: Content {
                id: parsed("Message id", &self.id, parse_id)?,
                handler: parsed("Handler", &self.handler, parse_digest)?,
                matching: parsed("Key and value", &self.matching, str::parse)?,
                contains: given(&self.contains),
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
        Self { pipeline, cause, no_code: code.is_empty(), code, ..self.clone() }
    }

    /// Each part that is set, with its label.
    pub fn parts(&self) -> Vec<(&'static str, &str)> {
        let code = if self.no_code && self.code.is_empty() { "(none)" } else { self.code.trim() };
        let mut parts = vec![
            ("Pipeline", self.pipeline.trim()),
            ("Cause", self.cause.trim()),
            ("Code", code),
            ("Subject", self.subject.trim()),
            ("Since", self.since.trim()),
            ("Until", self.until.trim()),
            ("Payload contains", self.contains.trim()),
            ("Key and value", self.matching.trim()),
            ("Message id", self.id.trim()),
            ("Handler", self.handler.trim()),
        ];
        parts.retain(|(_, value)| !value.is_empty());
        parts
    }

    /// `more` is further parameters, already encoded.
    pub fn link(&self, path: &str, more: &str) -> String {
        let own = serde_html_form::to_string(self).unwrap_or_default();
        let parts: Vec<&str> = [&own, more].into_iter().filter(|part| !part.is_empty()).collect();
        if parts.is_empty() { path.into() } else { format!("{path}?{}", parts.join("&")) }
    }
}

//! The part of a URL that chooses dead letters.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::page::Problem;
use crate::model::subject;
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
}

/// Reads a query or a form.
pub fn decode<T: DeserializeOwned>(encoded: &[u8]) -> Result<T, Problem> {
    serde_html_form::from_bytes(encoded)
        .map_err(|error| Problem::invalid(format!("The request is malformed: {error}")))
}

impl Filter {
    pub fn selection(&self) -> Result<Selection, String> {
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let time = |label: &str, text: &str| {
            given(text)
                .map(|text| parse_time(&text))
                .transpose()
                .map_err(|fix| format!("{label}: {fix}."))
        };
        let subject = given(&self.subject);
        subject
            .as_deref()
            .map_or(Ok(()), subject::validate_filter)
            .map_err(|problem| format!("Subject: {problem}."))?;
        Ok(Selection {
            pipeline: given(&self.pipeline),
            cause: given(&self.cause)
                .map(|cause| cause.parse())
                .transpose()
                .map_err(|fix| format!("Cause: {fix}."))?,
            code: Some(self.code.clone()).filter(|code| self.no_code || !code.is_empty()),
            subject,
            since: time("Since", &self.since)?,
            until: time("Until", &self.until)?,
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
        let code = if self.no_code && self.code.is_empty() { "(none)" } else { &self.code };
        let mut parts = vec![
            ("Pipeline", self.pipeline.trim()),
            ("Cause", self.cause.trim()),
            ("Code", code),
            ("Subject", self.subject.trim()),
            ("Since", self.since.trim()),
            ("Until", self.until.trim()),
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

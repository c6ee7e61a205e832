//! The list of dead letters that someone came from. It travels through every page that leads on
//! from there, so that the way back never ends at a wider list.

use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::filter::{Filter, decode};

/// Holds only that list's query, so it cannot lead elsewhere.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Back {
    back: String,
}

impl Back {
    /// `from` is the letter at which the page begins.
    pub fn to(filter: &Filter, from: Option<u64>) -> Self {
        let link = filter.link("", &from.map(|from| format!("from={from}")).unwrap_or_default());
        Self { back: link.trim_start_matches('?').into() }
    }

    pub fn in_query(query: Option<&str>) -> Option<Self> {
        decode::<Self>(query?.as_bytes()).ok().filter(|it| !it.back.is_empty())
    }

    pub fn href(&self) -> String {
        if self.back.is_empty() { "/letters".into() } else { format!("/letters?{}", self.back) }
    }

    /// A link that passes it on.
    pub fn carry(&self, link: &str) -> String {
        if self.back.is_empty() {
            return link.into();
        }
        let joint = if link.contains('?') { '&' } else { '?' };
        format!("{link}{joint}{}", serde_html_form::to_string(self).unwrap_or_default())
    }

    pub fn letter(&self, sequence: u64) -> String {
        self.carry(&format!("/letters/{sequence}"))
    }

    /// Passes it on in a form that makes its own query.
    pub fn field(&self) -> Markup {
        html! { @if !self.back.is_empty() { input type="hidden" name="back" value=(self.back); } }
    }
}

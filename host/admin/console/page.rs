//! The frame around every page, and the pages that say what went wrong.

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

use super::access::Visitor;
use super::widgets::{plain, with_code};
use crate::letter_store::ReadError;
use crate::model::Blocker;

#[derive(Clone)]
pub struct Page {
    title: String,
    body: Markup,
    section: Section,
    /// The browser fetches it again every two seconds.
    is_live: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    None,
    Pipelines,
    Letters,
}

impl Page {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, section: Section::None, is_live: false }
    }

    pub fn under(self, section: Section) -> Self {
        Self { section, ..self }
    }

    pub fn live_if(self, is_live: bool) -> Self {
        Self { is_live, ..self }
    }
}

/// The guard, which knows the visitor, makes the HTML.
impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

pub fn frame(page: &Page, visitor: Option<&Visitor>) -> String {
    let tab = |section, href: &str, label: &str| {
        html! { a href=(href) aria-current=[(page.section == section).then_some("page")] { (label) } }
    };
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · Caddis" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/console.css";
                script src="/assets/console.js" defer {}
            }
            body {
                @if let Some(visitor) = visitor {
                    a.skip href="#main" { "Skip to the content" }
                    header.top {
                        div.inner {
                            a.brand href="/" { img src="/assets/icon.svg" alt="" width="24" height="24"; span { "Caddis" } }
                            nav aria-label="Sections" {
                                (tab(Section::Pipelines, "/", "Pipelines"))
                                (tab(Section::Letters, "/letters", "Dead letters"))
                            }
                            form method="post" action="/sign-out" { (visitor.proof_field()) button.link { "Sign out" } }
                        }
                    }
                    p #stale role="alert" hidden {
                        strong { "This host does not answer, so the page is out of date. " }
                        "It keeps trying. Check that " code { "caddis" } " is running, or open another host’s console."
                    }
                }
                main #main data-live[page.is_live] { (page.body) }
            }
        }
    };
    document.into_string()
}

pub struct Problem {
    status: StatusCode,
    title: String,
    detail: String,
    advice: String,
}

impl Problem {
    pub fn new(status: StatusCode, title: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { status, title: title.into(), detail: String::new(), advice: advice.into() }
    }

    pub fn not_found(title: impl Into<String>) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            title,
            "Check the address, or start again from the links below.",
        )
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        let problem = Self::new(
            StatusCode::BAD_REQUEST,
            "That cannot be done",
            "Nothing was changed. Go back and correct it.",
        );
        Self { detail: detail.into(), ..problem }
    }

    pub fn too_large() -> Self {
        let advice =
            "Nothing was changed. For a large payload, use `caddis dlq replay SEQ --payload FILE`.";
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "The form is too large", advice)
    }

    pub fn slow() -> Self {
        let advice = "The broker or this host is slow. Reload the page, and see `caddis status` if it lasts.";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "That took too long", advice)
    }
}

impl From<Blocker> for Problem {
    fn from(Blocker { kind, detail }: Blocker) -> Self {
        Self {
            detail,
            ..Self::new(StatusCode::SERVICE_UNAVAILABLE, "No answer from the broker", kind.advice())
        }
    }
}

impl From<ReadError> for Problem {
    fn from(error: ReadError) -> Self {
        if let ReadError::Broker(blocker) = error {
            return blocker.into();
        }
        let advice = "`caddis dlq drop SEQ` removes it.";
        Self {
            detail: error.to_string(),
            ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, "The letter is damaged", advice)
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = html! {
            section.card.empty {
                h1 { (self.title) }
                @if !self.detail.is_empty() { p.bad.sentence { (plain(&self.detail)) } }
                p { (with_code(&self.advice)) }
                p.actions { a.button href="/" { "Pipelines" } a.button href="/letters" { "Dead letters" } }
            }
        };
        let may_pass = self.status == StatusCode::SERVICE_UNAVAILABLE;
        (self.status, Page::new(self.title, body).live_if(may_pass)).into_response()
    }
}

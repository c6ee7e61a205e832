//! The frame around every page, and the pages that say what went wrong.

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use maud::{DOCTYPE, Markup, html};

use super::access::Visitor;
use super::back::Back;
use super::filter::decode;
use super::widgets::with_code;
use crate::letter_store::ReadError;
use crate::model::{Blocker, BlockerKind};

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
                            (super::search::search_box(None))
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

#[derive(Clone)]
pub struct Problem {
    status: StatusCode,
    title: String,
    detail: String,
    advice: String,
    more: Markup,
    /// The change that met it may have been made all the same.
    is_in_doubt: bool,
}

/// A change that someone asked for.
pub struct Attempt {
    /// A GET of it offers the change again.
    pub address: String,
    /// Absent unless it came from this session's own page.
    pub form: Option<Bytes>,
}

impl Problem {
    pub fn new(status: StatusCode, title: impl Into<String>, advice: impl Into<String>) -> Self {
        let (title, advice) = (title.into(), advice.into());
        Self {
            status,
            title,
            detail: String::new(),
            advice,
            more: Markup::default(),
            is_in_doubt: false,
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub fn with(self, more: Markup) -> Self {
        Self { more, ..self }
    }

    pub fn in_doubt(self) -> Self {
        Self { is_in_doubt: true, ..self }
    }

    pub fn not_found(title: impl Into<String>) -> Self {
        let advice = "Check the address, or start again from the links below.";
        Self::new(StatusCode::NOT_FOUND, title, advice)
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        let advice = "Go back and correct it.";
        Self::new(StatusCode::BAD_REQUEST, "The request has a mistake", advice).because(detail)
    }

    pub fn too_large() -> Self {
        let advice = "For a large payload, use `caddis dlq replay SEQ --payload FILE`.";
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "The form is too large", advice)
    }

    pub fn slow() -> Self {
        let advice = "The broker or this host is slow. See `caddis status` if that lasts.";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "That took too long", advice).in_doubt()
    }

    /// A write that got no answer may have arrived.
    pub fn of_write(blocker: Blocker) -> Self {
        Self { is_in_doubt: blocker.kind == BlockerKind::Broker, ..blocker.into() }
    }

    /// For a change, it first says whether that was made, and then offers it again.
    pub fn page(self, attempt: Option<&Attempt>, back: &Back) -> Page {
        let may_pass =
            [StatusCode::SERVICE_UNAVAILABLE, StatusCode::TOO_MANY_REQUESTS].contains(&self.status);
        let can_be_corrected =
            [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN].contains(&self.status);
        let title = match attempt {
            Some(_) if self.is_in_doubt => "That may or may not have been done",
            Some(_) => "That was not done",
            None => &self.title,
        };
        let body = html! {
            section.card.empty role="alert" {
                h1 { (title) }
                @if attempt.is_some() { p.bad { (self.title) "." } }
                @if !self.detail.is_empty() { p.detail { (with_code(&self.detail)) } }
                p { (with_code(&self.advice)) }
                (self.more)
                div.actions {
                    @match attempt {
                        Some(Attempt { address, form: Some(form) }) if may_pass => form method="post" action=(address) {
                            @for (name, value) in decode::<Vec<(String, String)>>(form).unwrap_or_default() {
                                input type="hidden" name=(name) value=(value);
                            }
                            button.primary { "Try again" }
                        },
                        Some(Attempt { address, .. }) if may_pass || can_be_corrected => a.button.primary href=(address) { "Start again" },
                        _ => {},
                    }
                    a.button href="/" { "Pipelines" }
                    a.button href=(back.href()) { "Dead letters" }
                }
            }
        };
        Page::new(title, body).live_if(may_pass)
    }
}

impl From<Blocker> for Problem {
    fn from(Blocker { kind, detail }: Blocker) -> Self {
        let title = match kind {
            BlockerKind::Broker => "No answer from the broker",
            _ => "The broker refused",
        };
        Self::new(StatusCode::SERVICE_UNAVAILABLE, title, kind.advice()).because(detail)
    }
}

impl From<ReadError> for Problem {
    fn from(error: ReadError) -> Self {
        if let ReadError::Broker(blocker) = error {
            return blocker.into();
        }
        let advice = "`caddis dlq drop SEQ` removes it.";
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "The letter is damaged", advice)
            .because(error.to_string())
    }
}

/// The guard, which knows what was asked for, makes the page.
impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

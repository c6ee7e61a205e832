//! Corrects a dead letter's payload, and replays it.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::{Path, RawQuery};
use axum::http::StatusCode;
use axum::response::{IntoResponse as _, Response};
use bytes::Bytes;
use maud::html;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::access::Visitor;
use super::back::Back;
use super::filter::decode;
use super::jobs::{self, Order, Ticket};
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain};
use super::{App, State, confirm, letter};
use crate::letter_store::Letter;
use crate::ops::dead_letters::Selection;
use crate::ops::replay::{Deed, hitches};

const MAX_BYTES: usize = 1 << 20;
pub const NOT_EDITABLE: &str = "The payload is binary, is over 1 MiB, or mixes line endings. \
    To correct it, save it, change it, and run `caddis dlq replay SEQ --payload FILE`.";

#[derive(Deserialize)]
struct Answer {
    payload: String,
    /// In spite of the warning.
    #[serde(default)]
    anyway: bool,
}

/// The text for a form, and its line ending. A browser sends every line ending as CRLF, so only a
/// payload with one kind of them comes back as it was.
pub fn editable(payload: &[u8]) -> Result<(&str, &'static str), Problem> {
    let text =
        str::from_utf8(payload).ok().filter(|text| text.len() <= MAX_BYTES && !text.contains('\0'));
    let with_ending = text.and_then(|text| {
        let [returns, feeds, pairs] =
            ["\r", "\n", "\r\n"].map(|ending| text.matches(ending).count());
        (returns == 0)
            .then_some((text, "\n"))
            .or((returns == pairs && feeds == pairs).then_some((text, "\r\n")))
    });
    with_ending.ok_or_else(|| {
        Problem::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "This payload cannot be edited here",
            NOT_EDITABLE,
        )
    })
}

/// What is wrong with an edit, if it or the payload before it is meant to be JSON.
fn mistake(before: &str, edited: &str) -> Option<serde_json::Error> {
    let is_meant = [before, edited].iter().any(|text| text.trim_start().starts_with(['{', '[']));
    serde_json::from_str::<IgnoredAny>(edited).err().filter(|_| is_meant)
}

async fn form(
    app: &App,
    visitor: &Visitor,
    back: &Back,
    (sequence, letter): &Letter,
    text: &str,
    mistake: Option<serde_json::Error>,
) -> Result<Page, Problem> {
    let title = format!("Edit and replay dead letter {sequence}");
    let hitches =
        hitches(app.store().await?, &BTreeMap::from([(letter.pipeline.clone(), 1)])).await?;
    let body = html! {
        form.dialog.roomy method="post" action=(back.carry(&format!("/letters/{sequence}/edit"))) {
            (visitor.proof_field())
            (Ticket::field())
            h1 { (title) }
            p {
                "It goes back to " strong { (letter.pipeline) } " with your payload, and with its own subject, headers and id. "
                "If it fails again, the new dead letter keeps the original payload in its history."
            }
            p { (widgets::failure(&letter.cause, &letter.code)) " " (plain(&letter.reason)) }
            (confirm::warnings(&hitches))
            @if let Some(mistake) = &mistake {
                p.notice.danger role="alert" { strong { "Nothing was replayed yet. " } "Your payload is not valid JSON: " (mistake) "." }
            }
            p.notice #draft hidden { "This is your unsent edit. Cancel throws it away." }
            // A browser drops the first line break of this element.
            label { "Payload" textarea name="payload" data-letter=(letter.key) rows="16" spellcheck="false" autofocus { "\n" (text) } }
            div.actions {
                button.primary { "Replay 1 dead letter" }
                @if mistake.is_some() { button.danger name="anyway" value="true" { "Replay it anyway" } }
                a.button data-drops-draft href=(back.letter(*sequence)) { "Cancel" }
            }
        }
    };
    Ok(Page::new(title, body).under(Section::Letters))
}

pub async fn ask(
    app: State,
    visitor: Extension<Visitor>,
    Path(sequence): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Page, Problem> {
    let back = Back::in_query(query.as_deref()).unwrap_or_default();
    let letter = letter::fetch(&app, &sequence).await?;
    form(&app, &visitor, &back, &letter, editable(&letter.1.payload)?.0, None).await
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    Path(sequence): Path<String>,
    RawQuery(query): RawQuery,
    sent: Bytes,
) -> Result<Response, Problem> {
    let (Answer { payload, anyway }, ticket) = (decode(&sent)?, Ticket::of(&sent));
    let back = Back::in_query(query.as_deref()).unwrap_or_default();
    let letter = letter::fetch(&app, &sequence).await;
    // The first click of two may have taken the letter by now.
    if let Some(job) = app.jobs.begun_with(ticket) {
        return Ok(job.into_response());
    }
    let letter = letter?;
    let (before, ending) = editable(&letter.1.payload)?;
    let payload = payload.replace("\r\n", ending);
    if payload.len() > app.broker().await?.max_payload() {
        return Err(Problem::invalid("The payload is larger than the broker takes."));
    }
    if let mistake @ Some(_) = mistake(before, &payload).filter(|_| !anyway) {
        let page = form(&app, &visitor, &back, &letter, &payload, mistake).await?;
        return Ok((StatusCode::UNPROCESSABLE_ENTITY, page).into_response());
    }
    let order = Order {
        deed: Deed::Replay { rate: None, payload: Some(payload.into()) },
        selection: Selection { sequences: vec![letter.0], ..Selection::default() },
        up_to: letter.0,
        total: 1,
        confirmed: 1,
        newest: vec![letter.0],
        ticket,
        back,
    };
    Ok(jobs::start(&app, &visitor, order)?.into_response())
}

//! One dead letter's whole story, and its downloads.

use axum::extract::{Path, RawQuery};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse as _, Response};
use bytes::Bytes;
use maud::{Markup, html};
use serde::Deserialize;

use super::back::Back;
use super::filter::decode;
use super::page::{Page, Problem, Section};
use super::payload::{View, lines};
use super::widgets::{self, plain, with_code};
use super::{App, State, edit};
use crate::config::Size;
use crate::dead_letter::DeadLetter;
use crate::letter_store::Detail;
use crate::model::{RERUN, text};
use crate::ops::dead_letters::Selection;
use crate::ops::export::whole;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    view: Option<View>,
}

pub async fn fetch(app: &App, sequence: &str) -> Result<(u64, DeadLetter), Problem> {
    let sequence = sequence.parse().ok().filter(|number| *number > 0);
    let sequence = sequence.ok_or_else(|| Problem::not_found("That is not a letter’s number"))?;
    let gone = || {
        let advice = "A replay or a drop has taken it, or it has expired. A replay that fails again gets a new number.";
        let selection = Selection { sequences: vec![sequence], ..Selection::default() };
        Problem::new(StatusCode::NOT_FOUND, format!("There is no dead letter {sequence}"), advice)
            .with(app.jobs.that_had(&selection, sequence, None))
    };
    Ok((sequence, app.store().await?.get(sequence, Detail::Whole).await?.ok_or_else(gone)?))
}

pub async fn show(
    app: State,
    Path(sequence): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Page, Problem> {
    let back = Back::in_query(query.as_deref()).unwrap_or_default();
    let Choice { view } = decode(query.unwrap_or_default().as_bytes())?;
    let (sequence, letter) = fetch(&app, &sequence).await?;
    let block = letter.header_block.strip_prefix(b"NATS/1.0\r\n").unwrap_or(&letter.header_block);
    let part = |title: &str, id: &str, content: &[u8]| {
        html! {
            @if !content.trim_ascii().is_empty() {
                section { h2 { (title) } pre.card id=(id) tabindex="0" { (lines(content.trim_ascii_end())) } }
            }
        }
    };
    let is_editable = edit::editable(&letter.payload).is_ok();
    let confirm = |action: &str| {
        back.carry(&format!("/letters/confirm?action={action}&seq={sequence}&letter={sequence}"))
    };
    let body = html! {
        p.crumb { a href=(back.href()) { "Dead letters" } " / " a href={ "/letters?pipeline=" (letter.pipeline) } { (letter.pipeline) } }
        div.heading {
            h1 { "Dead letter " (sequence) }
            div.actions {
                @if letter.holds_message() {
                    a.button.primary href=(confirm("replay")) { "Replay…" }
                    @if is_editable { a.button href=(back.carry(&format!("/letters/{sequence}/edit"))) { "Edit and replay…" } }
                }
                a.button href={ "/letters/" (sequence) "/json" } download { "Download" }
                a.button.danger href=(confirm("drop")) { "Drop…" }
            }
        }
        section.notice.danger {
            p { (widgets::failure(&letter.cause, &letter.code)) }
            pre #reason { (lines(letter.reason.as_bytes())) }
        }
        div.columns {
            div {
                (payload(&back, sequence, &letter.payload, view))
                @if !is_editable { p.quiet.breakdown { (with_code(edit::NOT_EDITABLE)) } }
                (part("Headers", "headers", block))
                (part("Backtrace", "backtrace", letter.backtrace.as_bytes()))
                (part("Handler output", "output", letter.guest_output.as_bytes()))
            }
            div {
                section { h2 { "Message" } (facts(&letter)) }
                section {
                    h2 { "Reproduce it" }
                    div.card.padded {
                        pre.command { "caddis invoke --dlq " (sequence) }
                        p.quiet { "Runs it under the pipeline’s limits and config, with no side effects. Name a " code { ".wasm" } " file to try a fix, or add " code { "--http" } " to send its requests." }
                    }
                }
                @if !letter.history.is_empty() { (history(sequence, &letter)) }
            }
        }
    };
    Ok(Page::new(format!("Dead letter {sequence}"), body).under(Section::Letters))
}

fn payload(back: &Back, sequence: u64, payload: &[u8], chosen: Option<View>) -> Markup {
    let views = View::all_for(payload);
    let view = chosen.filter(|view| views.contains(view)).unwrap_or(views[0]);
    let (shown, is_cut) = view.show(payload);
    html! {
        section {
            div.heading {
                h2 { "Payload " span.quiet { (Size(payload.len() as u64)) } }
                nav.tabs aria-label="Views of the payload" {
                    @for other in views {
                        a href=(back.carry(&format!("?view={}", other.label().to_lowercase()))) aria-current=[(*other == view).then_some("true")] { (other.label()) }
                    }
                    a href={ "/letters/" (sequence) "/payload" } download { "Save" }
                }
            }
            @if payload.is_empty() {
                p.card.padded.quiet { "The payload is empty." }
            } @else {
                // A browser drops the first line break of this element.
                pre.card.unwrapped[view == View::Hex] #payload tabindex="0" { "\n" (shown) }
            }
            @if is_cut { p.quiet { "This is only the beginning. Save the payload to see all of it." } }
        }
    }
}

fn facts(letter: &DeadLetter) -> Markup {
    html! {
        dl.card.facts {
            dt { "Pipeline" } dd { a href={ "/pipelines/" (letter.pipeline) } { (letter.pipeline) } }
            dt { "Subject" } dd { code #subject { (text::escaped(&letter.subject)) } }
            dt { "Failed" } dd { (widgets::clock(letter.failed_at)) br; span.quiet { (widgets::ago(letter.failed_at)) } }
            dt { "Attempts" } dd { (letter.attempts) }
            dt { "Replays" } dd { (letter.replays) }
            @if let Some(position) = &letter.position {
                dt { "Stored" }
                dd { (plain(&position.stream)) " #" (position.sequence) br; span.quiet { (widgets::clock(position.stored_at())) } }
            }
            dt { "Id" } dd { code { (plain(&letter.id)) } }
            dt { "Handler" } dd { code title=(plain(&letter.handler_digest)) { (format!("{:.12}", plain(&letter.handler_digest))) } }
        }
    }
}

fn history(sequence: u64, DeadLetter { history, original_payload, .. }: &DeadLetter) -> Markup {
    html! {
        section {
            h2 { "History" }
            ol.card.rows #history { @for past in history.iter().rev() { li { @if past.cause == RERUN {
                p { "Sent again by " code { "caddis rerun" } ", " (widgets::ago(past.failed_at)) }
            } @else {
                p { (widgets::failure(&past.cause, &past.code)) " " (plain(&past.reason)) }
                p.quiet {
                    "Letter " (past.seq) ", " (widgets::ago(past.failed_at)) ", after " (text::count(past.attempts, "attempt"))
                    @if past.replay_run == "redrive" { "; replayed by redrive" } @else { "; replayed by hand" }
                }
            } } }
            @if !original_payload.is_empty() {
                @let (shown, is_cut) = View::all_for(original_payload)[0].show(original_payload);
                li {
                    p { "Someone corrected the payload. " a href={ "/letters/" (sequence) "/original" } download { "Save the original" } }
                    pre #original tabindex="0" { "\n" (shown) @if is_cut { "…" } }
                }
            } }
        }
    }
}

/// Never under a type that a browser would run or render.
fn download(name: String, content: Bytes) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    (
        [
            (header::CONTENT_TYPE, "application/octet-stream"),
            (header::CONTENT_DISPOSITION, &disposition),
        ],
        content,
    )
        .into_response()
}

pub async fn download_payload(
    app: State,
    Path(sequence): Path<String>,
) -> Result<Response, Problem> {
    let (sequence, letter) = fetch(&app, &sequence).await?;
    Ok(download(format!("payload-{sequence}.bin"), letter.payload))
}

pub async fn download_original(
    app: State,
    Path(sequence): Path<String>,
) -> Result<Response, Problem> {
    let (sequence, letter) = fetch(&app, &sequence).await?;
    let original = Some(letter.original_payload).filter(|original| !original.is_empty());
    Ok(download(format!("original-{sequence}.bin"), original.unwrap_or(letter.payload)))
}

pub async fn download_json(app: State, Path(sequence): Path<String>) -> Result<Response, Problem> {
    let (sequence, letter) = fetch(&app, &sequence).await?;
    let json = serde_json::to_vec(&whole(sequence, &letter)).unwrap_or_default();
    Ok(download(format!("dead-letter-{sequence}.json"), json.into()))
}

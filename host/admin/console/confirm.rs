//! Asks before a replay or a drop, and starts it.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::{Path, RawQuery};
use axum::http::StatusCode;
use axum::response::Redirect;
use bytes::Bytes;
use maud::{Markup, html};
use serde::Deserialize;

use super::access::Visitor;
use super::filter::{Filter, decode};
use super::jobs::{self, Order};
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain, with_code};
use super::{App, State, letter, letters};
use crate::config::Rate;
use crate::dead_letter::DeadLetter;
use crate::letter_store::Detail;
use crate::model::text;
use crate::ops::dead_letters::{Group, Listing, Selection, Summary};
use crate::ops::index::Coverage;
use crate::ops::replay::{Deed, Hitch, hitches};

const MAX_SELECTED: usize = 200;
const MAX_EDITED_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Request {
    action: Action,
    #[serde(default)]
    seq: Vec<u64>,
    /// Every letter that passes the filter. That is never meant by omission.
    #[serde(default)]
    all: bool,
    /// The last letter that was counted, so that later ones are left alone.
    up_to: Option<u64>,
    /// When the stream was made, since in a new one the same numbers are other letters.
    stream: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Replay,
    Drop,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    rate: String,
    payload: Option<String>,
}

/// What a request comes to.
struct Counted {
    filter: Filter,
    selection: Selection,
    groups: Vec<Group>,
    /// A row for each letter, if they were picked one by one.
    picked: Vec<Markup>,
    by_pipeline: BTreeMap<String, u64>,
    total: u64,
    up_to: u64,
    stream: i64,
    coverage: Coverage,
}

async fn count(app: &App, request: &Request, query: &[u8]) -> Result<Counted, Problem> {
    if request.all != request.seq.is_empty() || request.seq.len() > MAX_SELECTED {
        return Err(Problem::invalid(format!(
            "Select from 1 to {MAX_SELECTED} letters, or use “Replay all” or “Drop all”."
        )));
    }
    let live = app.broker().await?.stream(&app.namespace.dead_letter_stream()).await?;
    let stream = live.map_or(0, |live| live.created.as_second());
    if request.stream.is_some_and(|then| then != stream) {
        return Err(Problem::invalid(
            "The dead-letter stream has been replaced since these were counted.",
        ));
    }
    let filter: Filter = decode(query)?;
    let selection = Selection {
        sequences: request.seq.clone(),
        ..filter.selection().map_err(Problem::invalid)?
    };
    let mut picked = Vec::new();
    let (groups, up_to, coverage) = if request.all {
        let found = app.catalogue.find(&selection, request.up_to).await?;
        (found.groups, found.read_to, found.coverage)
    } else {
        let (mut listing, mut summary) =
            (Listing::new(app.store().await?, selection.clone()).await?, Summary::default());
        while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
            picked.push(row(sequence, &letter));
            summary.add(sequence, letter);
        }
        (summary.groups(), listing.range.1, Coverage::Whole)
    };
    let mut by_pipeline = BTreeMap::<String, u64>::new();
    groups
        .iter()
        .for_each(|group| *by_pipeline.entry(group.pipeline.clone()).or_default() += group.count);
    let (filter, total) = (filter.pinned(&selection), by_pipeline.values().sum());
    Ok(Counted {
        filter,
        selection,
        groups,
        picked,
        by_pipeline,
        total,
        up_to: up_to.min(request.up_to.unwrap_or(up_to)),
        stream,
        coverage,
    })
}

fn row(sequence: u64, letter: &DeadLetter) -> Markup {
    html! { tr {
        th scope="row" { a href={ "/letters/" (sequence) } { "#" (sequence) } }
        td.when { (widgets::ago(letter.failed_at)) }
        td.wide { code { (plain(&text::clip(&letter.subject_text(), 60))) } }
        td.wide.reason { (letters::reason(letter)) }
    } }
}

/// Which letters are meant.
fn scope(filter: &Filter, picked: &[Markup]) -> Markup {
    let parts = filter.parts();
    html! {
        @if !parts.is_empty() {
            dl.card.facts #filter aria-label="The filter" { @for (label, value) in parts { dt { (label) } dd { (plain(value)) } } }
        } @else if picked.is_empty() {
            p.notice.warning #filter { "There is no filter, so this takes the letters of every pipeline." }
        }
        @if !picked.is_empty() {
            div.card { table.stack #picked aria-label="The letters" { tbody { @for row in picked { (row) } } } }
        }
    }
}

pub async fn ask(
    app: State,
    visitor: Extension<Visitor>,
    RawQuery(query): RawQuery,
) -> Result<Page, Problem> {
    let query = query.unwrap_or_default().into_bytes();
    let request: Request = decode(&query)?;
    let Counted { filter, groups, picked, by_pipeline, total, up_to, stream, coverage, .. } =
        count(&app, &request, &query).await?;
    if let Coverage::Reading(_) = coverage {
        let body = html! { div.dialog { h1 { "Counting…" } (letters::coverage(coverage)) } };
        return Ok(Page::new("Counting", body).under(Section::Letters).live_if(true));
    }
    if total == 0 {
        return Err(Problem::invalid(
            "None of those letters is left. They may have been replayed or dropped.",
        ));
    }
    let is_replay = request.action == Action::Replay;
    let (verb, what) = (if is_replay { "Replay" } else { "Drop" }, widgets::letters(total));
    let chosen: String = request.seq.iter().map(|sequence| format!("&seq={sequence}")).collect();
    let more = format!(
        "action={}&all={}&up_to={up_to}&stream={stream}{chosen}",
        verb.to_lowercase(),
        request.all
    );
    let back = match request.seq[..] {
        [only] => format!("/letters/{only}"),
        _ => filter.link("/letters", ""),
    };
    let body = html! {
        form.dialog method="post" action=(filter.link("/letters/confirm", &more)) {
            (visitor.proof_field())
            h1 { (verb) " " (what) "?" }
            @if is_replay {
                p { "Each goes back to its own pipeline alone, with new attempts. One that fails again becomes a new dead letter." }
                (warnings(&app, &by_pipeline).await?)
            } @else {
                p { "This deletes them for good. To keep a copy, use " code { "caddis dlq drop --export FILE" } " instead." }
            }
            (letters::coverage(coverage))
            div.card { table { tbody {
                @for group in groups.iter().take(10) { tr {
                    th.number scope="row" { (widgets::count(Some(group.count))) }
                    td { (group.pipeline) }
                    td { (widgets::failure(&group.cause, &group.code)) }
                } }
                @if groups.len() > 10 { tr { td.quiet colspan="3" { "and " (groups.len() - 10) " smaller groups" } } }
            } } }
            (scope(&filter, &picked))
            @if is_replay && total > 1 {
                label {
                    "Pace"
                    input name="rate" value="100/s" aria-describedby="pace";
                    span.quiet #pace { "Such as 100/s or 20/min. Leave it empty for full speed." }
                }
            }
            div.actions { button.primary.danger[!is_replay] { (verb) " " (what) } a.button href=(back) { "Cancel" } }
        }
    };
    Ok(Page::new(format!("{verb} {what}?"), body).under(Section::Letters))
}

pub async fn warnings(app: &App, pipelines: &BTreeMap<String, u64>) -> Result<Markup, Problem> {
    let hitches = hitches(app.store().await?, pipelines).await?;
    Ok(html! {
        @for (_, why) in hitches {
            p.notice.warning { strong { "Note: " } (with_code(&why)) ". Replays are stored, and wait until it runs again." }
        }
    })
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    RawQuery(query): RawQuery,
    form: Bytes,
) -> Result<Redirect, Problem> {
    let query = query.unwrap_or_default().into_bytes();
    let (request, answer): (Request, Answer) = (decode(&query)?, decode(&form)?);
    if request.all && request.up_to.is_none() {
        return Err(Problem::invalid("The count has not been confirmed."));
    }
    let Counted { selection, by_pipeline, total, up_to, coverage, .. } =
        count(&app, &request, &query).await?;
    if matches!(coverage, Coverage::Reading(_)) && Some(up_to) != request.up_to {
        let advice = "Nothing was changed. Go back, and try again in a few seconds.";
        return Err(Problem::new(
            StatusCode::CONFLICT,
            "This host is still reading the dead letters",
            advice,
        ));
    }
    let rate = Some(answer.rate.trim()).filter(|rate| !rate.is_empty());
    let rate = rate.map(Rate::parse_or_per_second).transpose().map_err(Problem::invalid)?;
    if rate.is_some()
        && let Some((_, why)) = hitches(app.store().await?, &by_pipeline)
            .await?
            .iter()
            .find(|(hitch, _)| *hitch == Hitch::Paused)
    {
        return Err(Problem::invalid(format!(
            "The pace cannot be kept while {why}. Resume it first, or leave the pace empty."
        )));
    }
    let deed = match request.action {
        Action::Replay => Deed::Replay { rate, payload: None },
        Action::Drop => Deed::Drop,
    };
    jobs::start(&app, &visitor, Order { deed, selection, up_to, total })
}

/// The text for a form, and its line ending. A browser sends every line ending as CRLF, so only a
/// payload with one kind of them comes back as it was.
fn editable(payload: &[u8]) -> Result<(&str, &'static str), Problem> {
    let text = str::from_utf8(payload)
        .ok()
        .filter(|text| text.len() <= MAX_EDITED_BYTES && !text.contains('\0'));
    let with_ending = text.and_then(|text| {
        let [returns, feeds, pairs] =
            ["\r", "\n", "\r\n"].map(|ending| text.matches(ending).count());
        (returns == 0)
            .then_some((text, "\n"))
            .or((returns == pairs && feeds == pairs).then_some((text, "\r\n")))
    });
    with_ending.ok_or_else(|| {
        let advice = "It is binary, over 1 MiB, or mixes line endings. Save it, change it, and run `caddis dlq replay SEQ --payload FILE`.";
        Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "This payload cannot be edited here", advice)
    })
}

pub async fn edit(
    app: State,
    visitor: Extension<Visitor>,
    Path(sequence): Path<String>,
) -> Result<Page, Problem> {
    let (sequence, letter) = letter::fetch(&app, &sequence).await?;
    let (text, _) = editable(&letter.payload)?;
    let title = format!("Edit and replay dead letter {sequence}");
    let body = html! {
        form.dialog.roomy method="post" action={ "/letters/" (sequence) "/edit" } {
            (visitor.proof_field())
            h1 { (title) }
            p {
                "It goes back to " strong { (letter.pipeline) } " with its subject, headers and id. Your payload replaces the original, so "
                a href={ "/letters/" (sequence) "/payload" } download { "save that" } " if you may need it."
            }
            p { (widgets::failure(&letter.cause, &letter.code)) " " (widgets::plain(&letter.reason)) }
            (warnings(&app, &BTreeMap::from([(letter.pipeline.clone(), 1)])).await?)
            // A browser drops the first line break of this element.
            label { "Payload" textarea name="payload" rows="16" spellcheck="false" autofocus { "\n" (text) } }
            div.actions { button.primary { "Replay 1 dead letter" } a.button href={ "/letters/" (sequence) } { "Cancel" } }
        }
    };
    Ok(Page::new(title, body).under(Section::Letters))
}

pub async fn replay_edited(
    app: State,
    visitor: Extension<Visitor>,
    Path(sequence): Path<String>,
    form: Bytes,
) -> Result<Redirect, Problem> {
    let edited = decode::<Answer>(&form)?
        .payload
        .ok_or_else(|| Problem::invalid("The form has no payload."))?;
    let (sequence, letter) = letter::fetch(&app, &sequence).await?;
    let payload = edited.replace("\r\n", editable(&letter.payload)?.1);
    if payload.len() > app.broker().await?.max_payload() {
        return Err(Problem::invalid("The payload is larger than the broker takes."));
    }
    let deed = Deed::Replay { rate: None, payload: Some(payload.into()) };
    let selection = Selection { sequences: vec![sequence], ..Selection::default() };
    jobs::start(&app, &visitor, Order { deed, selection, up_to: sequence, total: 1 })
}

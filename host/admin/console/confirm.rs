//! Asks before a replay or a drop, and starts it.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use axum::response::Redirect;
use bytes::Bytes;
use maud::{Markup, html};
use serde::Deserialize;

use super::access::Visitor;
use super::back::Back;
use super::filter::{Filter, decode};
use super::jobs::{self, Order, Ticket};
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain, with_code};
use super::{App, State, letters};
use crate::config::Rate;
use crate::dead_letter::DeadLetter;
use crate::letter_store::Detail;
use crate::model::text;
use crate::ops::dead_letters::{Group, Listing, Selection, Summary};
use crate::ops::index::Coverage;
use crate::ops::replay::{Deed, Hitch, hitches};

const MAX_SELECTED: usize = 200;
/// A job remembers so many of its letters, to tell whoever misses one.
const MAX_REMEMBERED: usize = 10_000;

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
    /// How many the confirmation showed.
    confirmed: Option<u64>,
    /// It began on the page of this letter, and Cancel leads there.
    letter: Option<u64>,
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
}

/// What a request comes to.
struct Counted {
    filter: Filter,
    selection: Selection,
    groups: Vec<Group>,
    /// A row for each letter, if they were picked one by one.
    picked: Vec<Markup>,
    newest: Vec<u64>,
    back: Back,
    by_pipeline: BTreeMap<String, u64>,
    total: u64,
    up_to: u64,
    stream: i64,
    coverage: Coverage,
}

async fn count(app: &App, request: &Request, query: &str) -> Result<Counted, Problem> {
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
    let filter: Filter = decode(query.as_bytes())?;
    let back = Back::in_query(Some(query)).unwrap_or_else(|| Back::to(&filter, None));
    let selection = Selection {
        sequences: request.seq.clone(),
        ..filter.selection(&app.config()).map_err(Problem::invalid)?
    };
    let (mut picked, mut newest) = (Vec::new(), Vec::new());
    let (groups, up_to, coverage) = if request.all {
        let found = app.catalogue.find(&selection, request.up_to).await?;
        newest.extend(found.sequences.iter().take(MAX_REMEMBERED));
        (found.groups, found.read_to, found.coverage)
    } else {
        let (mut listing, mut summary) =
            (Listing::new(app.store().await?, selection.clone()).await?, Summary::default());
        while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
            picked.push(row(&back, sequence, &letter));
            newest.push(sequence);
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
        newest,
        back,
        by_pipeline,
        total,
        up_to: up_to.min(request.up_to.unwrap_or(up_to)),
        stream,
        coverage,
    })
}

fn row(back: &Back, sequence: u64, letter: &DeadLetter) -> Markup {
    html! { tr {
        th scope="row" { a href=(back.letter(sequence)) { "#" (sequence) } }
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
            dl.card.facts #filter aria-label="The filter" { @for (label, value) in parts { dt { (label) } dd { (plain(&value)) } } }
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
    let query = query.unwrap_or_default();
    let request: Request = decode(query.as_bytes())?;
    let Counted {
        filter,
        selection,
        groups,
        picked,
        back,
        by_pipeline,
        total,
        up_to,
        stream,
        coverage,
        ..
    } = count(&app, &request, &query).await?;
    if let Coverage::Reading(_) = coverage {
        let body = html! { div.dialog { h1 { "Counting…" } (letters::coverage(coverage)) } };
        return Ok(Page::new("Counting", body).under(Section::Letters).live_if(true));
    }
    if total == 0 {
        let advice = "A replay or a drop has taken them, or they have expired.";
        let problem = Problem::new(StatusCode::NOT_FOUND, "None of those letters is left", advice);
        return Err(problem.with(app.jobs.that_had(&selection, request.up_to.unwrap_or(0), None)));
    }
    let is_replay = request.action == Action::Replay;
    let hitches =
        if is_replay { hitches(app.store().await?, &by_pipeline).await? } else { Vec::new() };
    let (verb, what) = (if is_replay { "Replay" } else { "Drop" }, widgets::letters(total));
    let chosen: String = request.seq.iter().map(|sequence| format!("&seq={sequence}")).collect();
    let more = format!(
        "action={}&all={}&up_to={up_to}&stream={stream}&confirmed={total}{chosen}",
        verb.to_lowercase(),
        request.all
    );
    let cancel = request.letter.map_or(back.href(), |sequence| back.letter(sequence));
    let gone = (request.seq.len() as u64).saturating_sub(total);
    let body = html! {
        form.dialog method="post" action=(back.carry(&filter.link("/letters/confirm", &more))) {
            (visitor.proof_field())
            (Ticket::field())
            h1 { (verb) " " (what) "?" }
            @if is_replay {
                p { "Each goes back to its own pipeline alone, with new attempts. One that fails again becomes a new dead letter." }
            } @else {
                p { "This deletes them for good. To keep a copy, use " code { "caddis dlq drop --export FILE" } " instead." }
            }
            (warnings(&hitches))
            @if gone > 0 { p.notice.warning { "You selected " (request.seq.len()) ", but " (gone) " of them went meanwhile." } }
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
                @if pause(&hitches).is_some() {
                    p { "They will all run at once when the pause ends. To set a pace, resume the pipeline first." }
                } @else {
                    label {
                        "Pace"
                        input name="rate" value="100/s" aria-describedby="pace";
                        span.quiet #pace { "Such as 100/s or 20/min. Leave it empty for full speed." }
                    }
                }
            }
            div.actions { button.primary.danger[!is_replay] { (verb) " " (what) } a.button href=(cancel) { "Cancel" } }
        }
    };
    Ok(Page::new(format!("{verb} {what}?"), body).under(Section::Letters))
}

/// Replays pile up in a pause, so no pace can be kept then.
fn pause(hitches: &[(Hitch, String)]) -> Option<&str> {
    hitches.iter().find(|(hitch, _)| *hitch == Hitch::Paused).map(|(_, why)| &**why)
}

pub fn warnings(hitches: &[(Hitch, String)]) -> Markup {
    html! {
        @for (_, why) in hitches {
            p.notice.warning { strong { "Note: " } (with_code(why)) ". Replays are stored, and wait until it runs again." }
        }
    }
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    RawQuery(query): RawQuery,
    form: Bytes,
) -> Result<Redirect, Problem> {
    let (query, ticket) = (query.unwrap_or_default(), Ticket::of(&form));
    let (request, answer): (Request, Answer) = (decode(query.as_bytes())?, decode(&form)?);
    if request.all && request.up_to.is_none() {
        return Err(Problem::invalid("The count has not been confirmed."));
    }
    let Counted { selection, newest, back, by_pipeline, total, up_to, coverage, .. } =
        count(&app, &request, &query).await?;
    if matches!(coverage, Coverage::Reading(_)) && Some(up_to) != request.up_to {
        let title = "This host is still reading the dead letters";
        return Err(Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            title,
            "Try again in a few seconds.",
        ));
    }
    let rate = Some(answer.rate.trim()).filter(|rate| !rate.is_empty());
    let rate = rate.map(Rate::parse_or_per_second).transpose().map_err(Problem::invalid)?;
    if rate.is_some()
        && let Some(why) = pause(&hitches(app.store().await?, &by_pipeline).await?)
    {
        return Err(Problem::invalid(format!("No pace can be kept, because {why} now.")));
    }
    let deed = match request.action {
        Action::Replay => Deed::Replay { rate, payload: None },
        Action::Drop => Deed::Drop,
    };
    let confirmed = request.confirmed.unwrap_or(total);
    jobs::start(
        &app,
        &visitor,
        Order { deed, selection, up_to, total, confirmed, newest, ticket, back },
    )
}

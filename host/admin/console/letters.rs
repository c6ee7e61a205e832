//! The dead letters: grouped, filtered and paged.

use std::collections::BTreeSet;

use axum::extract::RawQuery;
use axum::http::StatusCode;
use futures_util::{StreamExt as _, stream};
use maud::{Markup, html};
use serde::Deserialize;

use super::back::Back;
use super::filter::{Filter, decode};
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain};
use super::{App, State};
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Store};
use crate::model::{Cause, text};
use crate::ops::index::{Coverage, Found};

const ROWS: usize = 50;
const MAX_GROUPS: usize = 20;
const REASON_BYTES: usize = 160;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Paging {
    /// The page begins at this letter, or at the next older one.
    from: Option<u64>,
}

pub async fn show(app: State, RawQuery(query): RawQuery) -> Result<(StatusCode, Page), Problem> {
    let query = query.unwrap_or_default().into_bytes();
    let (filter, paging, store): (Filter, Paging, _) =
        (decode(&query)?, decode(&query)?, app.store().await?);
    let back = Back::to(&filter, paging.from);
    let (mut status, mut is_live) = (StatusCode::OK, false);
    let content = match filter.selection(&app.config()) {
        Err(complaint) => {
            status = StatusCode::BAD_REQUEST;
            html! { p.notice.danger role="alert" { (plain(&complaint)) } }
        }
        Ok(selection) => {
            let found = app.catalogue.find(&selection, None).await?;
            // A list that moved could put another letter under the pointer.
            is_live = matches!(found.coverage, Coverage::Reading(_)) || found.sequences.is_empty();
            html! {
                (coverage(found.coverage))
                @if !found.unreadable.is_empty() {
                    section.notice.warning { p {
                        "Some letters are damaged or in a newer format, and are not listed:"
                        @for sequence in &found.unreadable { " " a href={ "/letters/" (sequence) } { "#" (sequence) } }
                    } }
                }
                @if !found.sequences.is_empty() {
                    (groups(store, &filter, &back, &found).await)
                    @if !is_live { (list(store, &filter, &found, paging.from).await) }
                } @else if !matches!(found.coverage, Coverage::Reading(_)) && found.unreadable.is_empty() {
                    (nothing(&filter))
                }
            }
        }
    };
    let body = html! {
        div.heading { h1 { "Dead letters" } }
        div.notices { (app.jobs.under_way()) }
        (form(&app, store, &filter).await)
        div { (content) }
    };
    Ok((status, Page::new("Dead letters", body).under(Section::Letters).live_if(is_live)))
}

pub fn coverage(coverage: Coverage) -> Markup {
    html! {
        @match coverage {
            Coverage::Whole => {},
            Coverage::Reading(share) => section.notice {
                h2 { "Reading the dead letters" }
                p { "The counts below grow until that is done." }
                progress value=(format!("{share:.2}")) aria-label="Read so far" {}
            },
            Coverage::Oldest(count) => section.notice.warning {
                p { "Only the oldest " (widgets::letters(count as u64)) " are shown. The " code { "caddis dlq" } " commands reach all." }
            },
        }
    }
}

async fn form(app: &App, store: Store<'_>, filter: &Filter) -> Markup {
    // A pipeline that has left the file may still have letters.
    let mut pipelines: BTreeSet<String> =
        store.counts().await.unwrap_or_default().into_keys().collect();
    pipelines.extend(app.config().pipelines.keys().map(ToString::to_string));
    pipelines.extend(Some(filter.pipeline.trim().to_owned()).filter(|name| !name.is_empty()));
    let choice = |label: &str, name: &str, chosen: &str, values: Vec<&str>| {
        html! {
            label { (label) select name=(name) {
                option value="" { "Any" }
                @for value in values { option selected[value == chosen] { (value) } }
            } }
        }
    };
    let field = |label: &str, name: &str, value: &str, example: &str| {
        html! {
            label { (label) input name=(name) value=(value) placeholder=(example) spellcheck="false" autocapitalize="off"; }
        }
    };
    html! {
        // After Back, a browser would fill in a filter that the list below does not have.
        form.card.filters action="/letters" autocomplete="off" role="search" {
            (choice("Pipeline", "pipeline", filter.pipeline.trim(), pipelines.iter().map(|name| &**name).collect()))
            (choice("Cause", "cause", &filter.cause, Cause::ALL.map(Cause::name).into()))
            @if filter.no_code {
                label { "Code" span.check { input type="checkbox" name="no_code" value="true" checked; "Has none" } }
            } @else {
                (field("Code", "code", &filter.code, "Any"))
                @if filter.exact_code { input type="hidden" name="exact_code" value="true"; }
            }
            (field("Subject", "subject", &filter.subject, "orders.>"))
            (field("Since", "since", &filter.since, "2h, or a time"))
            (field("Until", "until", &filter.until, "Now"))
            (field("Payload contains", "contains", &filter.contains, "Any text"))
            (field("Key and value", "match", &filter.matching, "json:/id=1234"))
            (field("Message id", "id", &filter.id, "Any"))
            (field("Handler", "handler", &filter.handler, "Any digest"))
            div.actions { button { "Filter" } @if *filter != Filter::default() { a href="/letters" { "Clear" } } }
        }
    }
}

fn nothing(filter: &Filter) -> Markup {
    html! {
        section.card.empty {
            @if *filter == Filter::default() {
                h2 { "No dead letters" }
                p { "A message that is rejected, or fails its last attempt, appears here with the reason. There is nothing to do." }
            } @else {
                h2 { "No dead letter passes this filter" }
                p { "Widen it, or " a href="/letters" { "show them all" } "." }
            }
        }
    }
}

/// In order, without their bulk. One that has gone, or cannot be read now, is `None`.
async fn fetch(store: Store<'_>, sequences: Vec<u64>) -> Vec<Option<DeadLetter>> {
    let get = async |sequence| {
        let letter = store.get(sequence, Detail::Summary).await.ok()??;
        Some(DeadLetter { payload: Default::default(), ..letter })
    };
    stream::iter(sequences).map(get).buffered(4).collect().await
}

pub fn reason(letter: &DeadLetter) -> String {
    plain(&text::clip(&letter.reason, REASON_BYTES))
}

async fn groups(store: Store<'_>, filter: &Filter, back: &Back, found: &Found) -> Markup {
    let shown = &found.groups[..found.groups.len().min(MAX_GROUPS)];
    let samples = fetch(store, shown.iter().map(|group| group.sample_seq).collect()).await;
    let total = found.sequences.len() as u64;
    html! {
        section {
            div.heading {
                h2 { (widgets::letters(total)) " in " (text::count(text::grouped(found.groups.len() as u64), "group")) }
                div.actions {
                    a.button.primary href=(back.carry(&filter.link("/letters/confirm", "action=replay&all=true"))) { "Replay all " (text::grouped(total)) "…" }
                    a.button.danger href=(back.carry(&filter.link("/letters/confirm", "action=drop&all=true"))) { "Drop all " (text::grouped(total)) "…" }
                }
            }
            div.card {
                table.stack #groups {
                    thead { tr { th.number { "Count" } th { "Pipeline" } th { "Cause and code" } th { "Latest reason" } th { "First" } th { "Last" } } }
                    tbody { @for (group, sample) in shown.iter().zip(samples) { tr {
                        th.number scope="row" { a href=(filter.narrowed_to(group).link("/letters", "")) { (text::grouped(group.count)) } }
                        td { (group.pipeline) }
                        td.wide { a.bare href=(filter.narrowed_to(group).link("/letters", "")) tabindex="-1" { (widgets::failure(&group.cause, &group.code)) } }
                        td.wide.reason { @if let Some(sample) = sample { a.bare href=(back.letter(group.sample_seq)) { (reason(&sample)) } } }
                        td.when data-label="First" { (widgets::ago(group.first_failed_at)) }
                        td.when data-label="Last" { (widgets::ago(group.last_failed_at)) }
                    } } }
                }
                @if found.groups.len() > shown.len() {
                    p.quiet.footnote { "These are the " (shown.len()) " largest groups. Filter to see the others." }
                }
            }
        }
    }
}

async fn list(store: Store<'_>, filter: &Filter, found: &Found, from: Option<u64>) -> Markup {
    let (all, back) = (&found.sequences, Back::to(filter, from));
    let start = from.map_or(0, |from| all.partition_point(|sequence| *sequence > from));
    let start = if start < all.len() { start } else { all.len().saturating_sub(ROWS) };
    let page = &all[start..all.len().min(start + ROWS)];
    let letters = fetch(store, page.to_vec()).await;
    let link = |index: usize| {
        filter.link(
            "/letters",
            &all.get(index)
                .filter(|_| index > 0)
                .map(|from| format!("from={from}"))
                .unwrap_or_default(),
        )
    };
    html! {
        // After Back, a browser would tick the same rows, which may hold other letters by then.
        form #selection action="/letters/confirm" autocomplete="off" {
            (back.field())
            div.heading {
                h2 { "Newest first" }
                div.actions {
                    label.every hidden { input #every type="checkbox"; "Select this page" }
                    button name="action" value="replay" { "Replay selected…" }
                    button.danger name="action" value="drop" { "Drop selected…" }
                }
            }
            div.card {
                table.stack #letters {
                    thead { tr {
                        td.pick {}
                        th { "Letter" } th { "Failed" } th { "Pipeline" } th { "Cause and code" } th { "Subject" } th { "Reason" }
                    } }
                    tbody { @for (sequence, letter) in page.iter().zip(letters) { @if let Some(letter) = letter { tr {
                        td.pick { label { input type="checkbox" name="seq" value=(sequence) aria-label={ "Select letter " (sequence) }; } }
                        th scope="row" { a href=(back.letter(*sequence)) { "#" (sequence) } }
                        td.when { (widgets::ago(letter.failed_at)) }
                        td { (letter.pipeline) }
                        td.wide { (widgets::failure(&letter.cause, &letter.code)) }
                        td.wide { code { (plain(&text::clip(&letter.subject_text(), 60))) } }
                        td.wide.reason { (reason(&letter)) }
                    } } @else { tr {
                        td.pick {}
                        th scope="row" { a href=(back.letter(*sequence)) { "#" (sequence) } }
                        td.wide.quiet colspan="5" { "It has just gone, or the broker cannot read it now." }
                    } } } }
                }
            }
            nav.paging aria-label="Pages" {
                span.quiet { (text::grouped(start as u64 + 1)) "–" (text::grouped((start + page.len()) as u64)) " of " (text::grouped(all.len() as u64)) }
                @if start > 0 { a.button rel="prev" href=(link(start.saturating_sub(ROWS))) { "Newer" } }
                @if start + ROWS < all.len() { a.button rel="next" href=(link(start + ROWS)) { "Older" } }
            }
        }
    }
}

//! One pipeline: its hosts, what it uses, its settings, and the switch that pauses it.

use std::time::Duration;

use axum::Extension;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Redirect;
use maud::{Markup, html};

use super::State;
use super::access::Visitor;
use super::chart::figures;
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain, with_code};
use crate::config::{Allow, Limits, Pipeline, Size};
use crate::model::{self, HostStatus, Measure, Usage, text};
use crate::ops::partitions::PartitionStatus;
use crate::ops::pause::set_paused;
use crate::ops::status::PipelineStatus;
use crate::ops::stores::Figures;

fn unknown() -> Problem {
    Problem::not_found("This host’s config has no such pipeline")
}

pub async fn show(
    app: State,
    visitor: Extension<Visitor>,
    Path(name): Path<String>,
) -> Result<Page, Problem> {
    let (config, reading) = (app.config(), app.readings.latest(&app).await);
    let status = reading.pipelines.iter().find(|status| status.pipeline == name);
    let (settings, status) = config.pipelines.get(&*name).zip(status).ok_or_else(unknown)?;
    let is_paused = status.state == model::State::Paused;
    let versions = match settings.deploy {
        true => super::versions::section(&app, &name).await,
        false => Markup::default(),
    };
    let body = html! {
        p.crumb { a href="/" { "Pipelines" } }
        div.heading {
            h1 { (name) " " (widgets::state(status.state)) }
            div.actions {
                a.button href={ "/letters?pipeline=" (name) } { "Dead letters" }
                // Each keeps its place, or a refresh would put the opposite under a finger.
                @for (switch, label, is_done) in [("pause", "Pause", is_paused), ("resume", "Resume", !is_paused)] {
                    form method="post" action={ "/pipelines/" (name) "/" (switch) } {
                        (visitor.proof_field())
                        button.primary[is_paused && !is_done] disabled[is_done] { (label) }
                    }
                }
            }
        }
        div.notices {
            @if let Some(trouble) = &reading.trouble { (widgets::disconnected(trouble)) } @else { (notice(status)) }
        }
        (figures(&reading, &[status]))
        (breakdown(status))
        div.columns {
            div {
                section { h2 { "Hosts" } div.card { (hosts(&status.hosts)) } }
                (versions)
                (stores(&status.stores))
                (super::databases::section(&status.hosts))
                @if !status.partitions.is_empty() {
                    section { h2 { "Partitions" } div.card { (partitions(&status.partitions)) } }
                }
                @if let Some(keys) = &status.keys { (super::keys::section(keys)) }
                section { h2 { "Use against limits" } div.card { (usage(&status.hosts, &settings.limits)) } }
                section { h2 { "Grants" } div.card { (grants(&settings.allow)) } }
                section { h2 { "Config" } div.card { (own_config(settings)) } }
            }
            section {
                h2 { "Settings" }
                dl.card.facts { @for (key, value) in settings.describe(&name) { dt { code { (key) } } dd { (value) } } }
            }
        }
    };
    Ok(Page::new(name, body).under(Section::Pipelines).live_if(true))
}

pub async fn switch(
    app: State,
    visitor: Extension<Visitor>,
    Path((name, switch)): Path<(String, String)>,
) -> Result<Redirect, Problem> {
    let config = app.config();
    if !["pause", "resume"].contains(&&*switch) || !config.pipelines.contains_key(&*name) {
        return Err(unknown());
    }
    let broker = app.broker().await?;
    tracing::info!(peer = %visitor.peer, pipeline = name, "console: {switch}");
    let result = set_paused(&config, broker, &name, switch == "pause").await;
    app.readings.outdate();
    let failed = |error| {
        Problem::new(StatusCode::BAD_GATEWAY, "Not every host has done it", format!("{error:#}"))
    };
    result.map(|_| Redirect::to(&format!("/pipelines/{name}"))).map_err(failed)
}

fn notice(status: &PipelineStatus) -> Markup {
    let blocker = status.hosts.iter().find_map(|host| host.blocker.as_ref());
    html! {
        @match (status.state, blocker) {
            (model::State::Paused, _) => {
                section.notice.warning {
                    h2 { "Paused on every host" }
                    p { "It takes no messages until someone resumes it, even after a restart." }
                }
                (widgets::deletions(status))
            },
            (_, Some(blocker)) => {
                (widgets::blocked(html! { "Blocked" }, blocker))
                (widgets::deletions(status))
            },
            _ => @if !status.detail.is_empty() { section.notice.warning { p.sentence { (with_code(&status.detail)) } } },
        }
    }
}

fn breakdown(status: &PipelineStatus) -> Markup {
    let left = status.pace.and_then(|pace| pace.drain_seconds).filter(|seconds| *seconds > 0);
    html! {
        p.quiet.breakdown hidden[status.waiting() == 0] {
            "Of those waiting, " (widgets::count(status.backlog)) " were never delivered, "
            (widgets::count(status.unacked)) " are unacked and " (text::grouped(status.replaying)) " are replays."
            @if let Some(parked @ 1..) = status.parked() { " The other " (text::grouped(parked)) " are parked." }
            @if let Some(seconds) = left { " At this pace they are done in " (widgets::span(seconds)) "." }
        }
    }
}

fn stores(figures: &Figures) -> Markup {
    let counted = [
        ("Keys with state", figures.state_keys.map(text::grouped)),
        ("Size of the state", figures.state_bytes.map(|bytes| Size(bytes).to_string())),
        ("Timers set", figures.timers.map(text::grouped)),
        ("Timers due", figures.timers_due.map(text::grouped)),
    ];
    html! {
        @if counted.iter().any(|(_, figure)| figure.is_some()) {
            section {
                h2 { "State and timers" }
                dl.card.facts #stores {
                    @for (label, figure) in counted { @if let Some(figure) = figure { dt { (label) } dd { (figure) } } }
                    @for fill in figures.fills.iter().flatten() {
                        dt { "Store of " (fill.kind.to_string()) } dd { (format!("{:.0}% full", fill.share * 100.0)) }
                    }
                }
            }
        }
    }
}

fn hosts(hosts: &[HostStatus]) -> Markup {
    html! {
        @if hosts.is_empty() {
            p.padded { "No host runs this pipeline. Start one with " code { "caddis run" } "." }
        } @else {
            table.stack #hosts {
                thead { tr { th { "Host" } th { "State" } th { "Handler" } th.number { "Held" } th.number { "Settled" } } }
                tbody { @for host in hosts { tr {
                    th scope="row" { (plain(&host.host)) }
                    td { (widgets::state(host.state)) }
                    td data-label="Handler" {
                        @let digest = plain(host.handler_digest.as_deref().unwrap_or("not loaded"));
                        code title=(digest) { (format!("{digest:.12}")) }
                    }
                    td.number data-label="Held" { (text::grouped(host.held as u64)) }
                    td.number data-label="Settled" { (text::grouped(host.settled)) }
                } } }
            }
        }
    }
}

fn partitions(partitions: &[PartitionStatus]) -> Markup {
    html! {
        table.stack #partitions {
            thead { tr { th { "Partition" } th { "Owner" } th.number { "Lag" } th.number { "Unacked" } } }
            tbody { @for status in partitions { tr {
                th scope="row" { (status.partition) }
                td data-label="Owner" {
                    @if let Some(owner) = &status.owner { (plain(owner)) } @else { span.quiet { "nobody" } }
                }
                td.number data-label="Lag" { (text::grouped(status.lag)) }
                td.number data-label="Unacked" { (text::grouped(status.unacked)) }
            } } }
        }
    }
}

fn usage(hosts: &[HostStatus], limits: &Limits) -> Markup {
    let usages = || hosts.iter().filter_map(|host| host.usage);
    let calls = usages().fold(0, |sum: u64, usage| sum.saturating_add(usage.calls));
    let row = |label: &str, of: fn(Usage) -> Measure, limit: f64, show: fn(f64) -> String| {
        let most = usages().map(|usage| of(usage).most).fold(0.0, f64::max);
        let mean = usages().map(|usage| of(usage).sum).sum::<f64>() / calls as f64;
        html! { tr {
            th scope="row" { (label) }
            @for (column, value) in [("Mean", mean), ("Highest", most), ("Limit", limit)] {
                td.number data-label=(column) { @if calls > 0 || column == "Limit" { (show(value)) } @else { "–" } }
            }
            td.wide { meter value=(most / limit) low="0.6" high="0.9" optimum="0" aria-label={ (label) ": the highest, as a share of the limit" } {} }
        } }
    };
    let time =
        |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
    html! {
        table.stack #usage {
            thead { tr { th { "Each call" } th.number { "Mean" } th.number { "Highest" } th.number { "Limit" } td {} } }
            tbody {
                (row("Fuel", |usage| usage.fuel, limits.fuel as f64, |fuel| text::grouped(fuel as u64)))
                (row("Memory", |usage| usage.memory_bytes, limits.memory.0 as f64, |bytes| Size(bytes as u64).to_string()))
                (row("Time", |usage| usage.seconds, limits.timeout.0.as_secs_f64(), time))
            }
        }
        p.quiet.footnote { "Over " (text::count(text::grouped(calls), "call")) " since the hosts loaded the handler. Time leaves out waits for a core, as its limit does." }
    }
}

fn grants(allow: &Allow) -> Markup {
    fn texts(values: &[impl ToString]) -> Vec<String> {
        values.iter().map(ToString::to_string).collect()
    }
    let Allow { publish, publish_core, kv, http, request, .. } = allow;
    let lists = [
        ("publish", texts(publish)),
        ("publish_core", texts(publish_core)),
        ("sql", texts(&allow.sql)),
        ("kv", texts(kv)),
        ("http", texts(http)),
        ("request", texts(request)),
    ];
    html! {
        dl.facts { @for (key, values) in lists {
            dt { code { (key) } }
            dd { @if values.is_empty() { span.quiet { "nothing" } } @for value in values { span.tag { (value) } " " } }
        } }
    }
}

fn own_config(settings: &Pipeline) -> Markup {
    html! {
        @if settings.describe_config().next().is_none() {
            p.quiet.padded { "The pipeline has no " code { "config" } " table." }
        } @else {
            dl.facts { @for (key, value) in settings.describe_config() { dt { code { (key) } } dd { (text::clip(&value, 500)) } } }
        }
    }
}

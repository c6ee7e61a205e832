//! One pipeline: its hosts, what it uses and its settings.

use axum::Extension;
use axum::extract::{Path, RawQuery};
use maud::{Markup, html};

use super::access::Visitor;
use super::chart::figures;
use super::concerns::{self, Health};
use super::page::{Page, Problem, Section};
use super::readings::Reading;
use super::widgets::{self, plain};
use super::{State, databases, keys, pausing, usage, versions};
use crate::config::{Allow, Pipeline, Size};
use crate::model::{HostStatus, text};
use crate::ops::partitions::PartitionStatus;
use crate::ops::status::PipelineStatus;
use crate::ops::stores::Figures;

pub fn find<'a>(reading: &'a Reading, name: &str) -> Result<&'a PipelineStatus, Problem> {
    let status = reading.pipelines.iter().find(|status| status.pipeline == name);
    status.ok_or_else(|| match &reading.trouble {
        // It may be another host's.
        Some(blocker) => blocker.clone().into(),
        None => Problem::not_found("No host has such a pipeline"),
    })
}

pub async fn show(
    app: State,
    visitor: Extension<Visitor>,
    Path(name): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Page, Problem> {
    let (config, reading) = (app.config(), app.readings.latest(&app).await);
    let (status, settings) = (find(&reading, &name)?, config.pipelines.get(&*name));
    let health = Health::of_pipeline(&reading, status);
    let versions = match reading.trouble.is_none() && settings.is_some_and(|it| it.deploy) {
        true => versions::section(&app, &name).await,
        false => Markup::default(),
    };
    let body = html! {
        p.crumb { a href="/" { "Pipelines" } }
        div.heading.steady {
            h1 { (name) " " (health.badge()) }
            div.actions {
                a.button href={ "/letters?pipeline=" (name) } { "Dead letters" }
                (pausing::buttons(&app, &visitor, status))
            }
        }
        div.notices {
            (app.receipts.show(&query.unwrap_or_default()))
            (concerns::disconnected(&reading))
            (health.notice(&[html! { (name) }]))
            (reading.attendance.notice(Some(&name)))
        }
        (figures(&reading, &[status]))
        (breakdown(status))
        div.columns {
            div {
                section { h2 { "Hosts" } div.card { (hosts(&health, &status.hosts)) } }
                (versions)
                @if let Some(keys) = &status.keys { (keys::section(keys)) }
                (stores(&status.stores))
                (databases::section(&status.hosts))
                @if !status.partitions.is_empty() {
                    section { h2 { "Partitions" } div.card.long tabindex="0" { (partitions(&status.partitions)) } }
                }
                (usage::section(&status.hosts))
                @if let Some(settings) = settings {
                    section { h2 { "Grants" } div.card { (grants(&settings.allow)) } }
                    (own_config(settings))
                }
            }
            section {
                h2 { "Settings on this host" }
                @if let Some(settings) = settings {
                    dl.card.facts { @for (key, value) in settings.describe(&name) { dt { code { (key) } } dd { (value) } } }
                } @else {
                    p.card.padded.quiet {
                        "This host’s config does not have the pipeline. For its settings, versions, state and timers, open the console of a host that runs it."
                    }
                }
            }
        }
    };
    Ok(Page::new(format!("{name} ({})", health.label()), body)
        .under(Section::Pipelines)
        .live_if(true))
}

fn breakdown(status: &PipelineStatus) -> Markup {
    let left = status.pace.and_then(|pace| pace.drain_seconds).filter(|seconds| *seconds > 0);
    html! {
        p.quiet.breakdown hidden[status.waiting() == 0] {
            "Of those waiting, " @if let Some(backlog) = status.backlog { (text::grouped(backlog)) " were never delivered, " }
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

fn hosts(health: &Health, hosts: &[HostStatus]) -> Markup {
    html! {
        @if hosts.is_empty() {
            p.padded { "No host runs this pipeline. Start one with " code { "caddis run" } "." }
        } @else {
            table.stack #hosts {
                thead { tr { th { "Host" } th { "State" } th { "Started" } th { "Handler" } th.number { "Held" } th.number { "Settled" } } }
                tbody { @for host in hosts { tr {
                    th scope="row" { (plain(&host.host)) }
                    td { (health.of_host(host).badge()) }
                    td data-label="Started" { @if let Some(at) = host.started_at { (widgets::ago(at)) } }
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
    let granted = Vec::from_iter(lists.iter().filter(|(_, values)| !values.is_empty()));
    html! {
        dl.facts hidden[granted.is_empty()] { @for (key, values) in &granted {
            dt { code { (key) } }
            dd { @for value in values { span.tag { (value) } " " } }
        } }
        @if granted.is_empty() { p.quiet.padded { "The handler may publish nothing, and reach nothing outside its sandbox." } }
    }
}

fn own_config(settings: &Pipeline) -> Markup {
    html! { @if settings.describe_config().next().is_some() {
        section {
            h2 { "The handler’s config" }
            dl.card.facts { @for (key, value) in settings.describe_config() { dt { code { (key) } } dd { (text::clip(&value, 500)) } } }
        }
    } }
}

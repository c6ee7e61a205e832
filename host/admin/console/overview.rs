//! Every pipeline at a glance.

use maud::{Markup, html};

use super::chart::{Series, chart, figures};
use super::concerns::{self, Concerns, Health};
use super::diagram::diagram;
use super::page::{Page, Section};
use super::readings::Reading;
use super::{State, crons, webhooks, widgets};
use crate::config::Config;
use crate::model::text;
use crate::ops::status::PipelineStatus;

pub async fn show(app: State) -> Page {
    // The dead letters are usually next.
    app.catalogue.warm();
    let (config, reading) = (app.config(), app.readings.latest(&app).await);
    let (all, concerns) = (Vec::from_iter(&reading.pipelines), Concerns::of(&reading));
    let body = html! {
        div.heading {
            h1 { "Pipelines" }
            p.quiet hidden[reading.trouble.is_some()] {
                (text::count(all.len(), "pipeline")) " on " (text::count(reading.attendance.count(), "host"))
            }
        }
        div.notices { (concerns::disconnected(&reading)) (concerns.notices()) (reading.attendance.notice(None)) }
        (figures(&reading, &all))
        div.card {
            table.stack #pipelines {
                thead { tr {
                    th { "Pipeline" } th { "State" } th.number { "Backlog" } th.number { "Unacked" }
                    th.number { "Settled/s" } th.number { "Failures/s" } th.number { "Dead letters" } th.number { "Hosts" }
                } }
                tbody { @for status in &all { (row(&config, &reading, status)) } }
            }
        }
        (crons::table(&reading))
        (webhooks::table(&reading))
        section {
            h2 { "Flow" }
            (diagram(&config, &reading))
        }
    };
    let summary = match reading.trouble {
        Some(_) => Some("No broker".into()),
        None => concerns.summary().or(reading.attendance.summary().map(Into::into)),
    };
    let title = summary.map_or("Pipelines".into(), |summary| format!("{summary} · Pipelines"));
    Page::new(title, body).under(Section::Pipelines).live_if(true)
}

fn row(config: &Config, reading: &Reading, status: &PipelineStatus) -> Markup {
    let (name, pace, health) =
        (&status.pipeline, status.pace, Health::of_pipeline(reading, status));
    let cell = |label: &str, value: String, series| {
        html! { td.number data-label=(label) { div.trend { (chart(reading, &[status], series)) span { (value) } } } }
    };
    html! {
        tr class=(health.tone()) {
            th scope="row" { a href={ "/pipelines/" (name) } { (name) } small { (features(config, status).join(" · ")) } }
            td { (health.badge()) }
            (cell("Backlog", widgets::count(status.backlog), Series::Waiting))
            td.number data-label="Unacked" { (widgets::count(status.unacked)) }
            (cell("Settled/s", widgets::rate(pace.map(|pace| pace.out_per_second)), Series::Settled))
            (cell("Failures/s", widgets::rate(pace.map(|pace| pace.failed_per_second)), Series::Failed))
            td.number data-label="Dead letters" {
                @if status.dead > 0 {
                    a.bad href={ "/letters?pipeline=" (name) } { (text::grouped(status.dead)) }
                } @else {
                    (widgets::count(reading.known(0)))
                }
            }
            td.number data-label="Hosts" { (widgets::count(reading.known(status.hosts.len() as u64))) }
        }
    }
}

/// A few words for each feature that the pipeline uses. Its own page has the rest.
fn features(config: &Config, status: &PipelineStatus) -> Vec<String> {
    let counted = |count: Option<u64>, noun| Some(text::count(text::grouped(count?), noun));
    let is_foreign = !config.pipelines.contains_key(&*status.pipeline);
    let has_database = status.hosts.iter().any(|host| !host.databases.is_empty());
    let all = [
        is_foreign.then(|| "not in this host’s config".into()),
        counted(Some(status.partitions.len() as u64).filter(|count| *count > 0), "partition"),
        counted(status.stores.state_keys, "key").map(|keys| format!("state of {keys}")),
        counted(status.stores.timers, "timer"),
        status.keys.as_ref().map(|_| "limits for each key".into()),
        status
            .parked()
            .filter(|count| *count > 0)
            .map(|it| format!("{} parked", text::grouped(it))),
        has_database.then(|| "PostgreSQL".into()),
        status.live.as_ref().map(|digest| format!("version {digest:.8}")),
        status.canary.as_ref().map(|digest| format!("canary {digest:.8}")),
    ];
    all.into_iter().flatten().collect()
}

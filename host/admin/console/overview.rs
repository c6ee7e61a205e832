//! Every pipeline at a glance.

use maud::{Markup, html};

use super::chart::{Series, chart, figures};
use super::diagram::diagram;
use super::page::{Page, Section};
use super::readings::Reading;
use super::widgets::{self, with_code};
use super::{State, crons, webhooks};
use crate::model::{self, text};
use crate::ops::status::PipelineStatus;

pub async fn show(app: State) -> Page {
    // The dead letters are usually next.
    app.catalogue.warm();
    let reading = app.readings.latest(&app).await;
    let all: Vec<&PipelineStatus> = reading.pipelines.iter().collect();
    let blocked: Vec<_> =
        all.iter().filter(|status| status.state == model::State::Blocked).collect();
    let hosts = all.iter().flat_map(|status| &status.hosts);
    let host_count =
        hosts.clone().map(|host| &host.host).collect::<std::collections::BTreeSet<_>>().len();
    let body = html! {
        div.heading {
            h1 { "Pipelines" }
            p.quiet { (text::count(all.len(), "pipeline")) " on " (text::count(host_count, "host")) }
        }
        div.notices {
            @if let Some(trouble) = &reading.trouble {
                (widgets::disconnected(trouble))
            } @else {
                @for PipelineStatus { pipeline, hosts, .. } in &blocked {
                    @if let Some(blocker) = hosts.iter().find_map(|host| host.blocker.as_ref()) {
                        (widgets::blocked(html! { a href={ "/pipelines/" (pipeline) } { (pipeline) } " is blocked" }, blocker))
                    }
                }
                @for status in &all { (widgets::deletions(status)) }
                (crons::notices(&reading.crons))
                (webhooks::notices(&reading.webhooks))
            }
            @if let Some((host, error)) = hosts.into_iter().find_map(|host| Some((&host.host, host.reload_error.as_ref()?))) {
                section.notice.warning {
                    h2 { "The last reload failed on " (widgets::plain(host)) }
                    p { (with_code(error)) }
                    p { strong { "What to do: " } "Mend that and send SIGHUP again. The old version runs meanwhile." }
                }
            }
        }
        (figures(&reading, &all))
        div.card {
            table.stack #pipelines {
                thead { tr {
                    th { "Pipeline" } th { "State" } th.number { "Backlog" } th.number { "Unacked" }
                    th.number { "Settled/s" } th.number { "Failures/s" } th.number { "Dead letters" } th.number { "Hosts" }
                } }
                tbody { @for status in &all { (row(&reading, status)) } }
            }
        }
        (crons::table(&reading.crons))
        (webhooks::table(&reading.webhooks))
        section {
            h2 { "Flow" }
            div.card.scroll.padded tabindex="0" { (diagram(&app.config(), &reading)) }
        }
    };
    let title = if blocked.is_empty() {
        "Pipelines".into()
    } else {
        format!("{} blocked · Pipelines", blocked.len())
    };
    Page::new(title, body).under(Section::Pipelines).live_if(true)
}

fn row(reading: &Reading, status: &PipelineStatus) -> Markup {
    let (name, pace) = (&status.pipeline, status.pace);
    let cell = |label: &str, value: String, series| {
        html! { td.number data-label=(label) { div.trend { (chart(reading, &[status], series)) span { (value) } } } }
    };
    html! {
        tr class=(status.state) {
            th scope="row" { a href={ "/pipelines/" (name) } { (name) } }
            td { (widgets::state(status.state)) }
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
            td.number data-label="Hosts" { (status.hosts.len()) }
        }
    }
}

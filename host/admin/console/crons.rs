//! The crons, on the overview.

use jiff::Timestamp;
use maud::{Markup, html};

use super::widgets;
use crate::ops::cron::CronStatus;

pub fn notices(crons: &[CronStatus]) -> Markup {
    html! {
        @for status in crons.iter().filter(|status| !status.detail.is_empty()) {
            @let blocker = status.hosts.iter().find_map(|host| host.blocker.as_ref());
            (widgets::trouble(&format!("Cron {}", status.cron), &status.detail, blocker))
        }
    }
}

pub fn table(crons: &[CronStatus]) -> Markup {
    let time = |tick: Option<Timestamp>| tick.map_or("–".into(), widgets::clock);
    html! {
        @if !crons.is_empty() {
            section {
                h2 { "Cron" }
                div.card { table.stack #crons {
                    thead { tr {
                        th { "Cron" } th { "State" } th { "Schedule" } th { "Subject" } th { "Last tick" } th { "Next tick" }
                    } }
                    tbody { @for status in crons {
                        tr class=(status.state) {
                            th scope="row" { (status.cron) }
                            td { (widgets::state(status.state)) }
                            td data-label="Schedule" { code { (status.schedule) } }
                            td data-label="Subject" { code { (widgets::plain(&status.subject)) } }
                            td data-label="Last tick" { (time(status.last_tick)) }
                            td data-label="Next tick" { (time(status.next_tick)) }
                        }
                    } }
                } }
            }
        }
    }
}

//! The crons, on the overview.

use jiff::Timestamp;
use maud::{Markup, html};

use super::concerns::Health;
use super::readings::Reading;
use super::widgets;

pub fn table(reading: &Reading) -> Markup {
    let crons = &reading.crons;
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
                        @let health = Health::of_cron(reading, status);
                        tr class=(health.tone()) {
                            th scope="row" { (status.cron) }
                            td { (health.badge()) }
                            td data-label="Schedule" { (widgets::if_known(&status.schedule)) }
                            td data-label="Subject" { (widgets::if_known(&status.subject)) }
                            td data-label="Last tick" { (time(status.last_tick)) }
                            td data-label="Next tick" { (time(status.next_tick)) }
                        }
                    } }
                } }
            }
        }
    }
}

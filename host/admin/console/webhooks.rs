//! The webhooks, on the overview.

use maud::{Markup, html};

use super::concerns::Health;
use super::readings::Reading;
use super::widgets;

pub fn table(reading: &Reading) -> Markup {
    let webhooks = &reading.webhooks;
    html! {
        @if !webhooks.is_empty() {
            section {
                h2 { "Webhooks" }
                div.card { table.stack #webhooks {
                    thead { tr {
                        th { "Webhook" } th { "State" } th { "Path" } th { "Subject" } th { "Verified by" }
                        th.number { "Stored" } th.number { "Repeated" } th.number { "Refused" } th { "Last accepted" }
                    } }
                    tbody { @for status in webhooks {
                        @let health = Health::of_webhook(reading, status);
                        tr class=(health.tone()) {
                            th scope="row" { (status.webhook) }
                            td { (health.badge()) }
                            td.wide data-label="Path" { (widgets::if_known(&status.path)) }
                            td data-label="Subject" { (widgets::if_known(&status.subject)) }
                            td data-label="Verified by" { (widgets::if_known(status.scheme)) }
                            @for (label, count) in [("Stored", status.stored), ("Repeated", status.repeated), ("Refused", status.refused)] {
                                td.number data-label=(label) { (widgets::count(Some(count))) }
                            }
                            td data-label="Last accepted" {
                                @if let Some(time) = status.last_accepted { (widgets::ago(time)) } @else { "–" }
                            }
                        }
                    } }
                } }
            }
        }
    }
}

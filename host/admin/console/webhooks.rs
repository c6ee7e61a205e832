//! The webhooks, on the overview.

use maud::{Markup, html};

use super::widgets;
use crate::ops::webhooks::WebhookStatus;

pub fn notices(webhooks: &[WebhookStatus]) -> Markup {
    html! {
        @for status in webhooks.iter().filter(|status| !status.detail.is_empty()) {
            @let blocker = status.hosts.iter().find_map(|host| host.blocker.as_ref());
            (widgets::trouble(&format!("Webhook {}", status.webhook), &status.detail, blocker))
        }
    }
}

pub fn table(webhooks: &[WebhookStatus]) -> Markup {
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
                        tr class=(status.state) {
                            th scope="row" { (status.webhook) }
                            td { (widgets::state(status.state)) }
                            td data-label="Path" { code { (status.path) } }
                            td data-label="Subject" { code { (widgets::plain(&status.subject)) } }
                            td data-label="Verified by" { (status.scheme) }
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

//! A pipeline's connections to its databases, host by host.

use maud::{Markup, html};

use super::widgets::plain;
use crate::model::{HostStatus, text};

pub fn section(hosts: &[HostStatus]) -> Markup {
    let pools =
        || hosts.iter().flat_map(|host| host.databases.iter().map(move |pool| (host, pool)));
    html! {
        @if pools().next().is_some() {
            section { h2 { "Databases" } div.card {
                table.stack #databases {
                    thead { tr {
                        th { "Database" } th { "Host" } th.number { "In use" } th.number { "Waiting" }
                        th.number { "Committed" } th.number { "Rolled back" }
                    } }
                    tbody { @for (host, pool) in pools() { tr {
                        th scope="row" { (plain(&pool.database)) }
                        td data-label="Host" { (plain(&host.host)) }
                        td.number data-label="In use" { (pool.in_use) " of " (pool.max_connections) }
                        td.number data-label="Waiting" { (text::grouped(pool.waiting as u64)) }
                        td.number data-label="Committed" { (text::grouped(pool.committed)) }
                        td.number data-label="Rolled back" { (text::grouped(pool.rolled_back)) }
                    } } }
                }
            } }
        }
    }
}

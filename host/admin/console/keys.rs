//! The keys of a pipeline with `per_key` that wait most.

use maud::{Markup, html};

use super::widgets::{self, plain};
use crate::model::text;
use crate::ops::keys::Keys;

pub fn section(keys: &Keys) -> Markup {
    html! {
        section #keys { h2 { "Keys that wait most" } div.card {
            @if keys.waiting_keys.is_empty() {
                p.quiet.padded { "No host has a key that waits." }
            } @else {
                table.stack {
                    thead { tr { th { "Key" } th { "Why" } th.number { "Waiting" } th.number { "Parked" } } }
                    tbody { @for key in &keys.waiting_keys { tr {
                        th scope="row" { code { (plain(key.name())) } }
                        td.wide data-label="Why" {
                            (key.why)
                            @if let Some(reason) = &key.reason { " " span.quiet { (plain(reason)) } }
                        }
                        td.number data-label="Waiting" { (text::grouped(key.waiting)) }
                        td.number data-label="Parked" { (text::grouped(key.parked)) }
                    } } }
                }
            }
            p.quiet.footnote {
                "Parked in all: " (widgets::count(keys.parked)) "."
                @if !keys.paused_keys.is_empty() { " Paused: " }
                @for key in &keys.paused_keys { span.tag { (plain(&text::clip(key, 100))) } " " }
            }
        } }
    }
}

//! Small parts that several pages show.

use jiff::Timestamp;
use maud::{Markup, html};

use crate::model::text::{self, Line};

/// As a class, it colours a notice or a badge.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Good,
    Neutral,
    Warning,
    Danger,
}

/// Others' text, without the characters that would reorder or hide what is around it. The
/// templates escape markup.
pub fn plain(text: &str) -> String {
    Line(text).to_string()
}

/// Shows what stands between backticks as code.
pub fn with_code(text: &str) -> Markup {
    html! {
        @for (index, piece) in plain(text).split('`').enumerate() {
            @if index % 2 == 1 { code { (piece) } } @else { (piece) }
        }
    }
}

pub fn count(count: Option<u64>) -> String {
    count.map_or("–".into(), text::grouped)
}

pub fn letters(count: u64) -> String {
    text::count(text::grouped(count), "dead letter")
}

pub fn rate(per_second: Option<f64>) -> String {
    match per_second {
        Some(rate) if rate > 0.0 && rate < 10.0 => format!("{rate:.1}"),
        rate => count(rate.map(|rate| rate.round() as u64)),
    }
}

/// "3 min".
pub fn span(seconds: u64) -> String {
    match seconds {
        ..90 => format!("{seconds} s"),
        90..5_400 => format!("{} min", (seconds + 30) / 60),
        5_400..172_800 => format!("{} h", (seconds + 1_800) / 3_600),
        _ => format!("{} days", seconds / 86_400),
    }
}

pub fn ago(time: Timestamp) -> Markup {
    let seconds = Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0);
    html! { time datetime=(format!("{time:.0}")) title=(clock(time)) { (span(seconds)) " ago" } }
}

pub fn clock(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// A cause and, if there is one, a code.
pub fn failure(cause: &str, code: &str) -> Markup {
    html! { span.tag { (plain(cause)) } @if !code.is_empty() { " " code { (plain(code)) } } }
}

pub fn figure(label: &str, value: &str, chart: Markup) -> Markup {
    html! { div.card.figure { dt { (label) } dd { strong { (value) } (chart) } } }
}

/// A text of the config, which this host does not have for what only others run.
pub fn if_known(text: &str) -> Markup {
    html! { @if text.is_empty() { "–" } @else { code { (plain(text)) } } }
}

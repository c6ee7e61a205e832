//! Which hosts answer, and which have stopped answering. Hosts store nothing about themselves, so
//! a console knows only of those that it has heard.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use maud::{Markup, html};

use super::widgets::{self, plain};
use crate::model::text;

const TOLD_FOR: SignedDuration = SignedDuration::from_hours(1);
const MAX_KEPT: usize = 100;
const MAX_SHOWN: usize = 5;

/// By host, the pipelines that it runs.
pub type Present = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Default)]
pub struct Attendance {
    present: Present,
    heard_at: Timestamp,
    /// The latest first.
    gone: Vec<Departure>,
}

#[derive(Clone)]
struct Departure {
    host: String,
    pipelines: BTreeSet<String>,
    heard_at: Timestamp,
    /// How many hosts answered then.
    among: usize,
}

impl Attendance {
    pub fn advance(&mut self, present: Present, now: Timestamp) {
        let before = std::mem::replace(&mut self.present, present);
        let (heard_at, among) = (std::mem::replace(&mut self.heard_at, now), before.len());
        let all = before.into_iter();
        self.gone.splice(
            ..0,
            all.map(|(host, pipelines)| Departure { host, pipelines, heard_at, among }),
        );
        self.gone.retain(|it| !self.present.contains_key(&it.host) && now - TOLD_FOR < it.heard_at);
        self.gone.truncate(MAX_KEPT);
    }

    pub fn count(&self) -> usize {
        self.present.len()
    }

    /// Whether a host has gone, and no other has come in its place.
    pub fn is_short(&self) -> bool {
        self.gone.iter().any(|it| it.among > self.count())
    }

    /// Of all hosts, or of those that ran this pipeline.
    pub fn notice(&self, pipeline: Option<&str>) -> Markup {
        let is_meant = |it: &&Departure| pipeline.is_none_or(|name| it.pipelines.contains(name));
        let gone = Vec::from_iter(self.gone.iter().filter(is_meant));
        html! { @if !gone.is_empty() {
            section.notice.warning[self.is_short()] #gone {
                h2 { (text::count(gone.len(), "host")) " stopped answering in the last hour" }
                ul { @for it in gone.iter().take(MAX_SHOWN) { li {
                    code { (plain(&it.host)) } " last answered " (widgets::ago(it.heard_at))
                    @if !it.pipelines.is_empty() {
                        ", and ran " (plain(&text::clip(&Vec::from_iter(it.pipelines.iter().cloned()).join(", "), 200)))
                    }
                } } }
                p {
                    @if self.is_short() {
                        strong { "What to do: " } "Unless you stopped it, read its log and start it again."
                    } @else {
                        "As many hosts answer now as before, so this was probably a restart."
                    }
                }
            }
        } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_missed_for_an_hour_unless_it_answers_again() {
        let mut attendance = Attendance::default();
        let mut hear = |minute: i64, hosts: &[&str]| {
            let present = hosts.iter().map(|host| (host.to_string(), BTreeSet::new())).collect();
            attendance.advance(present, Timestamp::from_second(minute * 60).unwrap());
            (attendance.gone.len(), attendance.is_short())
        };
        assert_eq!(hear(0, &["a", "b"]), (0, false));
        assert_eq!(hear(1, &["a"]), (1, true));
        assert_eq!(hear(2, &["a", "b"]), (0, false));
        assert_eq!(hear(3, &["a"]), (1, true));
        assert_eq!(hear(61, &["a", "c"]), (1, false));
        assert_eq!(hear(62, &["a", "c"]), (0, false));
    }
}

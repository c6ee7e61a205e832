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
/// More restarts of one host than a deploy and a rollback explain.
const MANY_RESTARTS: usize = 3;

/// By host.
pub type Present = BTreeMap<String, Process>;

#[derive(Clone, Default)]
pub struct Process {
    pub started_at: Option<Timestamp>,
    pub pipelines: BTreeSet<String>,
}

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
    process: Process,
    heard_at: Timestamp,
    /// How many hosts answered then.
    among: usize,
}

impl Attendance {
    pub fn advance(&mut self, present: Present, now: Timestamp) {
        let before = std::mem::replace(&mut self.present, present);
        let (heard_at, among) = (std::mem::replace(&mut self.heard_at, now), before.len());
        let all = before.into_iter();
        self.gone
            .splice(..0, all.map(|(host, process)| Departure { host, process, heard_at, among }));
        let is_back = |it: &Departure| {
            let same_name =
                self.present.get(&it.host).map(|now| now.started_at.zip(it.process.started_at));
            same_name.is_some_and(|starts| starts.is_none_or(|(now, then)| now == then))
        };
        self.gone.retain(|it| !is_back(it) && now - TOLD_FOR < it.heard_at);
        self.gone.truncate(MAX_KEPT);
    }

    pub fn count(&self) -> usize {
        self.present.len()
    }

    /// Whether a host has gone, and no other has come in its place.
    fn is_short(&self) -> bool {
        self.gone.iter().any(|it| it.among > self.count())
    }

    fn keeps_restarting(&self) -> bool {
        fn machine(host: &str) -> &str {
            host.rsplit_once(':').map_or(host, |(machine, _)| machine)
        }
        self.gone.iter().any(|one| {
            let is_there = |host: &&String| machine(host) == machine(&one.host);
            let gone = || self.gone.iter().filter(|it| is_there(&&it.host));
            // Hosts that were merely stopped have no successor.
            let all = self.present.iter().chain(gone().map(|it| (&it.host, &it.process)));
            let last_start =
                all.filter(|(host, _)| is_there(host)).filter_map(|(_, it)| it.started_at).max();
            let restarts = gone().filter(|it| Some(it.heard_at) < last_start).count();
            restarts >= MANY_RESTARTS * self.present.keys().filter(is_there).count().max(1)
        })
    }

    /// For the title of the tab.
    pub fn summary(&self) -> Option<&'static str> {
        let restarting = self.keeps_restarting().then_some("A host keeps restarting");
        restarting.or(self.is_short().then_some("A host has gone"))
    }

    /// Of all hosts, or of those that ran this pipeline.
    pub fn notice(&self, pipeline: Option<&str>) -> Markup {
        let is_meant =
            |it: &&Departure| pipeline.is_none_or(|name| it.process.pipelines.contains(name));
        let gone = Vec::from_iter(self.gone.iter().filter(is_meant));
        html! { @if !gone.is_empty() {
            section.notice.warning[self.summary().is_some()] #gone {
                h2 { (text::count(gone.len(), "host")) " stopped answering in the last hour" }
                ul { @for it in gone.iter().take(MAX_SHOWN) { li {
                    code { (plain(&it.host)) } " last answered " (widgets::ago(it.heard_at))
                    @if !it.process.pipelines.is_empty() {
                        ", and ran " (plain(&text::clip(&Vec::from_iter(it.process.pipelines.iter().cloned()).join(", "), 200)))
                    }
                } } }
                p {
                    @if self.keeps_restarting() {
                        strong { "What to do: " } "A host keeps restarting. Read the end of its last log, and see whether it ran out of memory."
                    } @else if self.is_short() {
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
            let present = hosts.iter().map(|host| (host.to_string(), Process::default())).collect();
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

    #[test]
    fn hosts_that_stop_for_good_have_not_restarted() {
        let mut attendance = Attendance::default();
        let process = Process { started_at: Some(Timestamp::UNIX_EPOCH), ..Process::default() };
        for (second, hosts) in [(1, 4), (2, 1)] {
            let present = (0..hosts).map(|id| (format!("box:{id}"), process.clone())).collect();
            attendance.advance(present, Timestamp::from_second(second).unwrap());
        }
        assert_eq!(attendance.summary(), Some("A host has gone"));
    }

    #[test]
    fn restarts_count_whether_or_not_the_process_id_changes() {
        for ids in [[1; 4], [7, 8, 9, 10]] {
            let mut attendance = Attendance::default();
            let summaries = Vec::from_iter((0..).zip(ids).map(|(second, id)| {
                let now = Timestamp::from_second(second).unwrap();
                let process = Process { started_at: Some(now), ..Process::default() };
                attendance.advance([(format!("pod:{id}"), process)].into(), now);
                attendance.summary()
            }));
            assert_eq!(summaries, [None, None, None, Some("A host keeps restarting")]);
        }
    }
}

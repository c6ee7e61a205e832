//! What is worth saying about a pipeline, from what its hosts report.

use jiff::{SignedDuration, Timestamp};

use crate::broker::ConsumerInfo;
use crate::model::{Failing, HostStatus, State, text};
use crate::ops::subscriptions;

/// So many failed attempts in a row are no longer chance.
const FAILING_FROM: u64 = 3;
/// How long they are told of once no message waits.
const WORTH_TELLING: SignedDuration = SignedDuration::from_mins(10);

pub(super) fn sum(hosts: &[HostStatus], count: fn(&HostStatus) -> u64) -> u64 {
    hosts.iter().map(count).fold(0, u64::saturating_add)
}

/// Messages that back off make no new failures, so the note stays for as long as they wait.
pub(super) fn failing(hosts: &[HostStatus], unacked: Option<u64>) -> Option<String> {
    let is_current =
        |it: &Failing| unacked > Some(0) || Timestamp::now() - WORTH_TELLING < it.last_at;
    let failing =
        Vec::from_iter(hosts.iter().filter_map(|host| {
            Some((&host.host, host.failing.as_ref().filter(|it| is_current(it))?))
        }));
    worst_run(&failing, hosts.len())
}

/// A restart forgets the failures of the messages that back off, and they make no new ones.
pub(super) fn left_over(hosts: &[HostStatus], consumer: &ConsumerInfo) -> Option<String> {
    let is_untried = |host: &HostStatus| {
        host.state == State::Running
            && (host.settled, host.failed, host.held) == (0, 0, 0)
            && consumer.delivered.last_active < host.started_at
    };
    let mut active = hosts.iter().filter(|host| host.state != State::Standby).peekable();
    (consumer.unacked > 0 && active.peek().is_some() && active.all(is_untried)).then(|| {
        format!(
            "nothing has run since its hosts started, and a retry is still to come for {}",
            text::count(consumer.unacked, "earlier message")
        )
    })
}

/// Where only some hosts fail, one stray failure on another must not hide the worst of them.
fn worst_run(failing: &[(&String, &Failing)], hosts: usize) -> Option<String> {
    let attempts = failing.iter().map(|(_, it)| it.attempts).fold(0, u64::saturating_add);
    let (attempts, place, latest) = match failing.len() == hosts {
        true => (attempts, String::new(), failing.iter().max_by_key(|(_, it)| it.last_at)?.1),
        false => {
            let (host, worst) = failing.iter().max_by_key(|(_, it)| it.attempts)?;
            (worst.attempts, format!(" on {host}"), *worst)
        }
    };
    (attempts >= FAILING_FROM).then(|| {
        let attempts = text::grouped(attempts);
        format!(
            "the last {attempts} attempts{place} all failed, the latest with {}",
            latest.last_failure
        )
    })
}

pub(super) fn notes_on(hosts: &[HostStatus]) -> Vec<String> {
    let mut blockers = Vec::from_iter(hosts.iter().filter_map(|host| host.blocker.as_ref()));
    blockers.sort_by_key(|blocker| blocker.kind);
    blockers.dedup_by_key(|blocker| blocker.kind);
    let mut notes = Vec::from_iter(blockers.iter().map(|blocker| blocker.detail.clone()));
    notes.extend(
        hosts.iter().find_map(|host| host.subscriptions_needed).map(subscriptions::shortage),
    );
    if !hosts.is_empty() && hosts.iter().all(|host| host.state == State::Standby) {
        notes.push("the active host does not answer; another takes over within ack_wait".into());
    }
    notes.extend(hosts.iter().find_map(|HostStatus { host, reload_error, .. }| {
        Some(format!(
            "the last reload failed on {host}, which runs the old version: {}",
            reload_error.as_ref()?
        ))
    }));
    let mut digests = hosts.iter().filter_map(|host| host.handler_digest.as_ref());
    if digests.next().is_some_and(|first| digests.any(|other| other != first)) {
        notes.push("its hosts run different handlers".into());
    }
    if let shed @ 1.. = sum(hosts, |host| host.shed) {
        notes.push(format!(
            "its hosts dropped {}, since they could not keep up",
            text::count(shed, "message")
        ));
    }
    if let calls @ 1.. = sum(hosts, |host| host.waiting_for_memory as u64) {
        notes.push(format!(
            "{} waiting for memory; see `memory_budget`",
            text::count(calls, "call")
        ));
    }
    let waiting = |host: &HostStatus| {
        host.databases.iter().fold(0, |sum: u64, pool| sum.saturating_add(pool.waiting as u64))
    };
    if let calls @ 1.. = sum(hosts, waiting) {
        let calls = text::count(calls, "call");
        notes.push(format!("{calls} waiting for a database connection; see `max_connections`"));
    }
    notes.extend(deletions(hosts));
    if let Some(count @ 1..) = hosts.iter().map(|host| host.passed_over).max() {
        let count = text::count(count, "stored message");
        notes.push(format!("the broker skipped at least {count}; the log says how to get them"));
    }
    notes
}

/// What the stream has deleted unhandled since these hosts started, if anything.
pub fn deletions(hosts: &[HostStatus]) -> Option<String> {
    let most = |count: fn(&HostStatus) -> u64| hosts.iter().map(count).max().unwrap_or(0);
    let certain =
        sum(hosts, |host| host.deleted_unacked).saturating_add(most(|host| host.deleted_backlog));
    let count = match (certain, most(|host| host.deleted_unseen)) {
        (0, 0) => return None,
        (_, 0) => text::count(certain, "message").to_string(),
        (_, unseen) => format!("between {certain} and {} messages", certain.saturating_add(unseen)),
    };
    Some(format!("the stream deleted {count} before they were handled"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_failure_on_another_host_does_not_hide_a_host_that_fails_everything() {
        let run = |attempts, last_at| Failing { attempts, last_at, last_failure: "trap".into() };
        let (a, b) = ("a".to_owned(), "b".to_owned());
        let failing = [(&a, &run(500, Timestamp::MIN)), (&b, &run(1, Timestamp::MAX))];
        assert!(worst_run(&failing, 3).unwrap().starts_with("the last 500 attempts on a all"));
        assert!(worst_run(&failing, 2).unwrap().starts_with("the last 501 attempts all"));
        assert_eq!(worst_run(&failing[1..], 3), None);
    }
}

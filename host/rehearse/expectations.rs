//! Holds what a step did against what it expects. Each change leads from the second to the first.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::canned::Record;
use super::case::{SetTimer, Trail};
use super::difference::{self, Change};
use super::{Keys, KvWrites, Performance};
use crate::config::cases::{Case, ExpectedFailure, Part, Step, Stored, TimerPart};
use crate::model::{Write, text};

/// Also says whether the step ended as it should. If not, other differences only follow from that.
pub fn of_calls(step: &Step, trail: &Trail, record: Record) -> (Vec<Change>, bool) {
    let next_answer = record.unused().next();
    let unanswered = record.unanswered.as_ref().map(|request| &*request.name);
    let mut changes =
        Vec::from_iter(Change::between("request", unanswered.and(next_answer), unanswered));
    changes.extend_from_slice(&record.changes);
    if let Some(change) = of_ending(step.failure.as_ref(), trail.failed.as_ref()) {
        changes.push(change);
        return (changes, false);
    }
    changes.extend(record.unused().filter_map(|it| Change::between("request", Some(it), None)));
    if let Some(failure) = &step.failure {
        if let Some(wanted) = failure.delay {
            let found = trail
                .delay
                .map_or("none: a dead letter".into(), |it| text::duration(it).to_string());
            changes.extend(Change::between("delay", Some(&wanted.to_string()), Some(&found)));
        }
        return (changes, true);
    }
    let outputs = step.outputs.as_deref().unwrap_or_default();
    changes.extend(in_order("output", outputs, &trail.outputs, of_output));
    if let Some(timers) = &step.timers {
        changes.extend(in_order("timer", timers, &trail.timers, of_timer));
    }
    if let Some(cancelled) = &step.cancelled {
        let [wanted, found] = [cancelled, &trail.cancelled]
            .map(|names| format!("{:?}", Vec::from_iter(BTreeSet::from_iter(names))));
        changes.extend(Change::between("cancelled", Some(&wanted), Some(&found)));
    }
    (changes, true)
}

fn of_ending(expected: Option<&ExpectedFailure>, failed: Option<&Performance>) -> Option<Change> {
    let (is_met, wanted) = match expected {
        None => (failed.is_none(), "ok".into()),
        Some(expected) => {
            let found = failed
                .filter(|it| it.ending() == expected.cause)
                .and_then(|it| it.failure.as_ref());
            let is_met = found.is_some_and(|found| {
                expected.code.as_ref().is_none_or(|code| *code == found.code)
                    && expected.reason.as_ref().is_none_or(|part| found.reason.contains(part))
            });
            let code = expected.code.iter().map(|code| format!(" [{code}]"));
            let reason = expected.reason.iter().map(|part| format!(": …{part}…"));
            (is_met, code.chain(reason).fold(expected.cause.clone(), |all, more| all + &more))
        }
    };
    (!is_met).then(|| Change {
        at: "outcome".into(),
        old: Some(wanted),
        new: Some(failed.map_or("ok".into(), Performance::describe)),
    })
}

fn in_order<E, F>(
    noun: &str,
    expected: &[E],
    found: &[F],
    compare: impl Fn(String, Option<&E>, Option<&F>) -> Vec<Change>,
) -> Vec<Change> {
    let at =
        |index| compare(format!("{noun} {}", index + 1), expected.get(index), found.get(index));
    (0..expected.len().max(found.len())).flat_map(at).collect()
}

/// Compares a field if the case gives it.
fn of_field(at: &str, field: &str, expected: Option<&str>, found: Option<&str>) -> Option<Change> {
    Change::between(format!("{at} {field}"), Some(expected?), found)
}

fn of_output(at: String, expected: Option<&Part>, found: Option<&Write>) -> Vec<Change> {
    let Some((expected, found)) = expected.zip(found) else {
        let old = expected.map(|Part { subject, body, .. }| {
            difference::summary(
                subject.as_deref().unwrap_or("*"),
                body.as_deref().unwrap_or_default(),
            )
        });
        let new = found.map(|output| difference::summary(&output.subject, &output.payload));
        return vec![Change { at, old, new }];
    };
    let wanted = expected.subject.as_deref().map(difference::subject);
    let subject = of_field(&at, "subject", wanted, Some(difference::subject(&found.subject)));
    let rest = difference::of_part(&at, expected, &found.headers, &found.payload);
    subject.into_iter().chain(rest).collect()
}

fn of_timer(at: String, expected: Option<&TimerPart>, found: Option<&SetTimer>) -> Vec<Change> {
    let mut changes = Vec::new();
    if let Some((expected, SetTimer { timer, key, set_at })) = expected.zip(found) {
        let show = |due| difference::due(due, *set_at);
        let due = expected.due.map(|due| show(due.at(*set_at)));
        changes.extend(of_field(&at, "due", due.as_deref(), Some(&show(timer.due))));
        changes.extend(of_field(&at, "name", expected.name.as_deref(), timer.name.as_deref()));
        changes.extend(of_field(&at, "key", expected.key.as_deref(), key.as_deref()));
    }
    changes.extend(of_output(at, expected.map(|it| &it.part), found.map(|it| &it.timer.output)));
    changes
}

pub fn of_state(step: &Step, keys: &Keys<'_>, now: Timestamp) -> Vec<Change> {
    let set = step.state_after.iter().map(|(key, Stored(value))| (key, Some(value.as_bytes())));
    let compare = |(key, expected): (&String, Option<&[u8]>)| {
        let at = format!("state {key}");
        if keys.knows(key) {
            return difference::of_payloads(&at, expected, keys.value(key, now).as_deref());
        }
        Vec::from_iter(Change::between(at, Some("a message with this key"), None))
    };
    set.chain(step.state_cleared.iter().map(|key| (key, None))).flat_map(compare).collect()
}

pub fn of_buckets(case: &Case, step: &Step, writes: &KvWrites) -> Vec<Change> {
    let mut changes = Vec::new();
    for (bucket, entries) in &step.kv_after {
        for (key, Stored(expected)) in entries {
            let before = || Some(case.kv.get(bucket)?.get(key)?.0.as_bytes());
            let found =
                writes.get(&(bucket.clone(), key.clone())).map_or_else(before, Option::as_deref);
            changes.extend(difference::of_payloads(
                &format!("kv {bucket} {key}"),
                Some(expected.as_bytes()),
                found,
            ));
        }
    }
    changes
}

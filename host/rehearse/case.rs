//! Runs a written case, and holds the result against what it expects.

use std::sync::Arc;

use super::difference::{self, Change};
use super::{Canned, Performance, Snapshot, Stage, sample};
use crate::config::cases::{Case, Part, Stored};
use crate::config::{Config, Pipeline};
use crate::model::Write;

/// The changes lead from what is expected to what was found.
pub async fn run(
    stage: &Stage,
    config: &Config,
    pipeline: &Pipeline,
    case: &Case,
) -> anyhow::Result<(Performance, Vec<Change>)> {
    let (buckets, http) = (Snapshot::default(), Arc::new(Canned::new(case.http.clone())));
    for (bucket, entries) in &case.kv {
        entries
            .iter()
            .try_for_each(|(key, Stored(value))| buckets.put(bucket, key, value.clone().into()))?;
    }
    let Case { message, attempt, .. } = case;
    let subject = message.subject.clone().unwrap_or_else(|| config.sample_subject(pipeline));
    let payload = message.body.clone().unwrap_or_default().into();
    let message = sample(pipeline, &subject, message.headers(), payload, *attempt);
    let performance = stage.perform(Arc::new(message), Arc::new(buckets), http.clone()).await?;

    let record = http.take_record();
    let next_answer = record.unused.first().map(|unused| unused.url.as_str());
    let unanswered = record.unanswered.map(|request| request.to_string());
    let mut changes = Vec::from_iter(Change::between(
        "request",
        unanswered.as_ref().and(next_answer),
        unanswered.as_deref(),
    ));
    changes.extend(record.changes);
    match of_ending(case, &performance) {
        Some(change) => changes.push(change),
        None => {
            let unused = record.unused.iter();
            changes.extend(
                unused.filter_map(|unused| {
                    Change::between("request", Some(unused.url.as_str()), None)
                }),
            );
            changes.extend(of_outputs(
                case.outputs.as_deref().unwrap_or_default(),
                &performance.outputs,
            ));
            changes.extend(of_buckets(case, &performance));
        }
    }
    Ok((performance, changes))
}

fn of_ending(case: &Case, performance: &Performance) -> Option<Change> {
    let (is_met, wanted) = match (&case.failure, &performance.failure) {
        (None, found) => (found.is_none(), "ok".into()),
        (Some(expected), found) => {
            let is_met = found.as_ref().is_some_and(|found| {
                expected.cause == performance.ending()
                    && expected.code.as_ref().is_none_or(|code| *code == found.code)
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
        new: Some(performance.describe()),
    })
}

fn of_outputs(expected: &[Part], found: &[Write]) -> Vec<Change> {
    let mut changes = Vec::new();
    for index in 0..expected.len().max(found.len()) {
        let at = format!("output {}", index + 1);
        match (expected.get(index), found.get(index)) {
            (Some(expected), Some(found)) => {
                let subject = expected.subject.as_deref().unwrap_or(&found.subject);
                changes.extend(Change::between(
                    format!("{at} subject"),
                    Some(subject),
                    Some(&found.subject),
                ));
                changes.extend(difference::of_part(&at, expected, &found.headers, &found.payload));
            }
            (expected, found) => changes.push(Change {
                at,
                old: expected.map(|part| {
                    difference::summary(
                        part.subject.as_deref().unwrap_or("*"),
                        part.body.as_deref().unwrap_or_default(),
                    )
                }),
                new: found.map(|output| difference::summary(&output.subject, &output.payload)),
            }),
        }
    }
    changes
}

fn of_buckets(case: &Case, performance: &Performance) -> Vec<Change> {
    let mut changes = Vec::new();
    for (bucket, entries) in &case.kv_after {
        for (key, Stored(expected)) in entries {
            let before = || Some(case.kv.get(bucket)?.get(key)?.0.as_bytes());
            let found = performance
                .kv_writes
                .get(&(bucket.clone(), key.clone()))
                .map_or_else(before, Option::as_deref);
            changes.extend(difference::of_payloads(
                &format!("kv {bucket} {key}"),
                Some(expected.as_bytes()),
                found,
            ));
        }
    }
    changes
}

//! Finds the messages that a trace begins with.

use jiff::Timestamp;

use super::case::Trail;
use super::reading::may_have_lost;
use super::{Query, Step, Traced, Tracer, Wanted};
use crate::broker::{Lookup, StoredMessage, StreamInfo};
use crate::config::Retention;
use crate::model::{Blocker, BlockerKind, text};
use crate::ops::dead_letters::Examples;
use crate::ops::matching::{Match, Verdict};

pub async fn matches(
    tracer: Tracer<'_>,
    query: &Query,
    trail: &mut Trail<'_>,
) -> Result<(), Blocker> {
    let stream = tracer.broker.led_stream(&query.stream).await?;
    let searched = match &query.wanted {
        Wanted::Sequence(sequence) => by_sequence(tracer, &stream, *sequence, trail).await,
        Wanted::Matching { matching, since, limit } => {
            let since = since.unwrap_or(Timestamp::MIN);
            by_key(tracer, &stream, matching, since, usize::from(*limit), trail).await
        }
    };
    match searched {
        Err(_) if tracer.stop.is_cancelled() => {}
        Err(blocker) if trail.report.messages.is_empty() => return Err(blocker),
        Err(blocker) => {
            trail.report.has_failed = true;
            trail.report.notices.push(format!("the search is not whole: {}", blocker.detail))
        }
        Ok(()) => {}
    }
    Ok(())
}

async fn by_key(
    tracer: Tracer<'_>,
    stream: &StreamInfo,
    matching: &Match,
    since: Timestamp,
    limit: usize,
    trail: &mut Trail<'_>,
) -> Result<(), Blocker> {
    let name = &stream.config.name;
    if may_have_lost(stream, since) {
        let notice = format!("{}, so only its dead letters show those", loss(stream));
        trail.report.notices.push(notice);
    }
    let mut unreadable = Examples::default();
    let visit = |stored: StoredMessage, is_gone: bool| {
        trail.report.searched += u64::from(!is_gone);
        let verdict = matching.judge(name, &stored);
        if verdict == Verdict::Unreadable && !unreadable.first.contains(&stored.sequence) {
            unreadable.add(stored.sequence);
        }
        if verdict != Verdict::Has || trail.has(name, &stored) {
            return true;
        }
        if trail.report.messages.len() < limit {
            return trail.add(name, stored, is_gone).is_some();
        }
        trail.report.notices.push(format!(
            "more messages match than the {limit} that are shown; use --since to see later ones"
        ));
        false
    };
    let range = tracer.range(stream, since).await?;
    let searched = tracer.each_message(stream, matching.filter(), range, since, visit).await;
    if let Some(first) = unreadable.first.first() {
        trail.report.notices.push(format!(
            "the value is in the payload of {} whose JSON is invalid; try `caddis trace {name} {first}`, or `caddis dlq list --contains`",
            text::count(text::grouped(unreadable.count), "message")
        ));
    }
    searched
}

async fn by_sequence(
    tracer: Tracer<'_>,
    stream: &StreamInfo,
    sequence: u64,
    trail: &mut Trail<'_>,
) -> Result<(), Blocker> {
    let (name, last) = (&stream.config.name, stream.state.last_seq);
    if sequence > last {
        let has =
            if last == 0 { "it has never had one".into() } else { format!("its last is {last}") };
        return Err(
            BlockerKind::Missing.because(format!("stream {name} has no message {sequence}; {has}"))
        );
    }
    if let Some(stored) = tracer.broker.stored_message(name, Lookup::Sequence(sequence)).await? {
        trail.add(name, stored, false);
        return Ok(());
    }
    let keep = |copy| {
        trail.add(name, copy, true);
        false
    };
    tracer.each_copy(stream, stream.created, |it| it == sequence, keep).await?;
    if trail.report.messages.is_empty() {
        let why = format!(
            "{}; this one has gone and has no dead letter, so nothing is left to trace it by",
            loss(stream)
        );
        let readers = tracer.config.pipelines.iter().filter(|(_, it)| *it.stream == **name);
        let step =
            |name: String| Step { pipeline: name, notes: vec![why.clone()], ..Step::default() };
        trail.report.messages.push(Traced {
            stream: name.clone(),
            seq: sequence,
            is_gone: true,
            steps: readers.map(|(name, _)| step(name.to_string())).collect(),
            ..Traced::default()
        });
    }
    Ok(())
}

/// How a stream comes to lack messages.
pub fn loss(stream: &StreamInfo) -> String {
    let name = &stream.config.name;
    match stream.config.retention {
        Retention::Limits => format!("stream {name} has deleted messages"),
        _ => format!("stream {name} deletes messages once they are acked"),
    }
}

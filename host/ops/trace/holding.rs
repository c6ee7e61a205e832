//! The streams in which a message waits after its source has been acked: the queue of a pipeline
//! with partitions, and the parked messages of one with `per_key`.

use std::collections::{BTreeSet, HashMap};

use super::case::{Cases, Finding};
use super::{State, Tracer};
use crate::flow::partition_of;
use crate::letter_store::absent_if_missing;
use crate::model::{Blocker, Id, Position, text};
use crate::ops::partitions;
use crate::stored::page::Page;

pub async fn look(tracer: Tracer<'_>, cases: &mut Cases<'_>) {
    if let Err(blocker) = in_queue(tracer, cases).await {
        cases.doubt(&format!("its partition cannot be read: {}", blocker.detail));
    }
    if cases.pipeline.per_key.is_none() {
        return;
    }
    if let Err(blocker) = in_parking(tracer, cases).await {
        cases.doubt(&format!("the parked messages cannot be read: {}", blocker.detail));
    }
}

/// A stream that was deleted has taken its copies with it.
async fn doubt_if_younger(
    tracer: Tracer<'_>,
    cases: &mut Cases<'_>,
    name: &str,
) -> Result<(), Blocker> {
    let created = tracer.own_stream(name).await?.map(|stream| stream.created);
    for case in &mut cases.each {
        if case.finding.state == State::Done && case.may_have_gone_with(created) {
            let why = format!(
                "stream {name} is missing or newer than this message, so a copy may have been lost with it"
            );
            case.finding = Finding::unknown(why).over();
        }
    }
    Ok(())
}

async fn in_parking(tracer: Tracer<'_>, cases: &mut Cases<'_>) -> Result<(), Blocker> {
    let delivered = cases.each.iter().filter(|case| case.may_have_outputs);
    let keys: BTreeSet<Option<Id>> = delivered.map(|case| case.key).collect();
    for key in keys {
        among_parked(tracer, cases, key).await?;
    }
    doubt_if_younger(tracer, cases, &tracer.config.namespace.parked_stream(cases.name)).await
}

async fn in_queue(tracer: Tracer<'_>, cases: &mut Cases<'_>) -> Result<(), Blocker> {
    let (broker, namespace) = (tracer.broker, &tracer.config.namespace);
    if cases.pipeline.key().is_none() || !cases.each.iter().any(|case| case.finding.is_over) {
        return Ok(());
    }
    let layout = broker.layout(namespace, cases.name).await?;
    if layout.is_none() && cases.pipeline.partitions.is_none() {
        return Ok(());
    }
    let count = layout.as_ref().map_or(0, |layout| layout.partitions);
    let all = partitions::of_pipeline(broker, namespace, cases.name, count).await?;
    // While the layout changes, a copy may be in any partition.
    let is_steady =
        layout == Some(cases.pipeline.layout()) && all.iter().all(|it| it.partition < count);
    for case in cases.each.iter_mut().filter(|case| case.finding.is_over) {
        let own = partition_of(case.key, count.max(1));
        let lag: u64 =
            all.iter().filter(|it| !is_steady || it.partition == own).map(|it| it.lag).sum();
        if case.finding.state != State::Skipped && lag > 0 {
            let place = if is_steady { format!("partition {own}") } else { "the queue".into() };
            case.finding = Finding::unknown(format!(
                "it was copied to {place}, which has {} left; the broker does not say whether this is one",
                text::count(lag, "message")
            ));
        }
    }
    doubt_if_younger(tracer, cases, &namespace.queue_stream(cases.name)).await
}

/// Goes through the key's pages. The last of them says which of their messages are finished.
async fn among_parked(
    tracer: Tracer<'_>,
    cases: &mut Cases<'_>,
    key: Option<Id>,
) -> Result<(), Blocker> {
    let namespace = &tracer.config.namespace;
    let (parking, stream) =
        (tracer.broker.parking(namespace, cases.name), namespace.parked_stream(cases.name));
    let mut numbers: HashMap<Id, Option<(u64, u64)>> =
        cases.each.iter().map(|case| (case.input.stub.id, None)).collect();
    let (mut from, mut last) = (1, None);
    while let Some((spot, page)) = absent_if_missing(parking.next_page(key, from).await)? {
        tracer.go_on()?;
        let position =
            Position { stream: (*stream).into(), sequence: spot.sequence, stored_at_ns: 0 };
        for (number, copy) in page.numbers().zip(page.copies) {
            let id = Page::message_of(copy, position.clone()).id;
            numbers.entry(id).and_modify(|it| *it = Some((page.ledger.spell, number)));
        }
        (from, last) = (spot.sequence + 1, Some(page.ledger));
    }
    let Some(ledger) = last else { return Ok(()) };
    for case in cases.each.iter_mut().filter(|case| case.finding.state != State::Dead) {
        if let Some(Some((spell, number))) = numbers.get(&case.input.stub.id).copied()
            && spell == ledger.spell
            && !ledger.progress.are_finished(number..number + 1)
        {
            let left = text::count(ledger.left(), "parked message");
            let has_run = ledger.progress.attempt(number) > 1;
            let state = if has_run { State::Pending } else { State::Waiting };
            case.finding = Finding::new(state, format!("it is parked; its key has {left}"));
        }
    }
    Ok(())
}

//! The streams in which a message waits after its source has been acked: the queue of a pipeline
//! with partitions, and the parked messages of one with `per_key`.

use std::collections::{BTreeSet, HashMap};

use super::case::{Case, Cases, Finding};
use super::{State, Tracer};
use crate::flow::{key, partition_of};
use crate::letter_store::absent_if_missing;
use crate::model::{Blocker, Id, Namespace, Position, text};
use crate::ops::partitions::{self, PartitionStatus};
use crate::stored::copy::{self, Content};
use crate::stored::page::Page;

/// A queue is read one copy at a time.
const MAX_COPIES_READ: usize = 5_000;
/// Keys are listed by their hashes, so the first are a fair sample.
const KEYS_SAMPLED: usize = 32;

pub async fn look(tracer: Tracer<'_>, cases: &mut Cases<'_>) {
    if let Err(blocker) = in_queue(tracer, cases).await {
        cases.doubt(&format!("its partition cannot be read: {}", blocker.detail));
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

/// The file may have changed since a message was parked, so the stream has the last word.
async fn in_parking(tracer: Tracer<'_>, cases: &mut Cases<'_>) -> Result<(), Blocker> {
    let (broker, namespace) = (tracer.broker, &tracer.config.namespace);
    let stream = namespace.parked_stream(cases.name);
    let parks = cases.pipeline.per_key.is_some();
    if !parks {
        let names = broker.stream_names(&namespace.parked_subject(cases.name, ">")).await?;
        if !names.iter().any(|it| **it == *stream) {
            return Ok(());
        }
    }
    let delivered = cases.each.iter().filter(|case| case.may_have_outputs);
    let mut keys: BTreeSet<Option<Id>> = delivered.map(|case| case.key).collect();
    if cases.each.iter().any(|case| case.finding.is_over) {
        keys.extend(keys_if_changed(tracer, cases).await?);
    }
    for key in keys {
        among_parked(tracer, cases, key).await?;
    }
    if parks { doubt_if_younger(tracer, cases, &stream).await } else { Ok(()) }
}

/// All parked keys, if some were parked by another `key` than the file has now.
async fn keys_if_changed(
    tracer: Tracer<'_>,
    cases: &Cases<'_>,
) -> Result<Vec<Option<Id>>, Blocker> {
    let parking = tracer.broker.parking(&tracer.config.namespace, cases.name);
    let keys = absent_if_missing(parking.keys().await.map(Some))?.unwrap_or_default();
    for &parked in keys.iter().take(KEYS_SAMPLED) {
        let Some((_, page)) = parking.next_page(parked, 1).await? else { continue };
        let position = Position { stream: "".into(), sequence: 0, stored_at_ns: 0 };
        let mut messages = page.copies.into_iter().map(|it| Page::message_of(it, position.clone()));
        if messages.any(|it| cases.pipeline.key().and_then(|key| key::hash(key, &it)) != parked) {
            return Ok(keys);
        }
    }
    Ok(Vec::new())
}

async fn in_queue(tracer: Tracer<'_>, cases: &mut Cases<'_>) -> Result<(), Blocker> {
    let (broker, namespace) = (tracer.broker, &tracer.config.namespace);
    if !cases.each.iter().any(|case| case.finding.is_over) {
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
    let mut reads_left = MAX_COPIES_READ;
    for status in all.iter().filter(|it| it.lag > 0) {
        let may_be_there = |case: &&mut Case<'_>| {
            case.finding.is_over
                && case.finding.state != State::Skipped
                && (!is_steady || partition_of(case.key, count.max(1)) == status.partition)
        };
        let own = cases.each.iter_mut().filter(may_be_there).collect();
        in_partition(tracer, cases.name, status, own, &mut reads_left).await?;
    }
    doubt_if_younger(tracer, cases, &namespace.queue_stream(cases.name)).await
}

/// Reads the partition's copies, oldest first, until each case is found. A rerun, a replay or a
/// consumer that was moved back can put a message anywhere among them.
async fn in_partition(
    tracer: Tracer<'_>,
    pipeline: &str,
    &PartitionStatus { partition, lag, .. }: &PartitionStatus,
    mut open: Vec<&mut Case<'_>>,
    reads_left: &mut usize,
) -> Result<(), Blocker> {
    if open.is_empty() {
        return Ok(());
    }
    let namespace = &tracer.config.namespace;
    let (name, filter) =
        (namespace.queue_stream(pipeline), namespace.copy_subject(pipeline, partition, "*"));
    let consumer = tracer.broker.consumer(&name, &Namespace::queue_consumer(partition)).await?;
    let delivered = consumer.map_or(0, |it| it.delivered.stream_seq);
    let last = tracer.broker.led_stream(&name).await?.state.last_seq;
    let mut reading = tracer.read(&name, &filter, (1, last), false);
    let left = text::count(lag, "message");
    while !open.is_empty() && *reads_left > 0 {
        let Some(stored) = reading.next().await? else { return Ok(()) };
        *reads_left -= 1;
        let state = if stored.sequence <= delivered { State::Pending } else { State::Waiting };
        let copy = stored.into_message(&name, 1);
        let messages = match copy::decode(&copy) {
            Content::Whole(message) => vec![*message],
            Content::Pack(pack) => pack.messages(&copy).collect(),
            Content::Blank => Vec::new(),
            Content::InParts(_) => break,
        };
        for message in messages {
            for case in open.extract_if(.., |case| case.input.stub.id == message.id) {
                case.finding = Finding::new(
                    state,
                    format!("it is in partition {partition}, which has {left} left"),
                );
            }
        }
    }
    for case in open {
        case.finding = Finding::unknown(format!(
            "it was copied to partition {partition}, which has {left} left; not all of those were read"
        ));
    }
    Ok(())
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

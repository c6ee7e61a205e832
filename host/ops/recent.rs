//! Finds a pipeline's latest stored messages. It reads by sequence and makes no consumer, since a
//! work queue would refuse one and an interest stream would keep or drop messages for it.

use futures_util::future::try_join_all;

use crate::broker::{Broker, Lookup};
use crate::config::{Mode, Pipeline};
use crate::model::{Blocker, BlockerKind};

/// The sequences of up to `limit` of them, oldest first.
pub async fn recent(
    broker: &Broker,
    name: &str,
    pipeline: &Pipeline,
    limit: usize,
) -> Result<Vec<u64>, Blocker> {
    let stream = &pipeline.stream;
    let missing = || BlockerKind::Missing.because(format!("stream {stream} does not exist"));
    let state = broker.stream(stream).await?.ok_or_else(missing)?.state;
    let mut filters: Vec<String> = pipeline.subjects.iter().map(ToString::to_string).collect();
    if pipeline.mode == Mode::Adopt
        && let Some(consumer) = broker.consumer(stream, pipeline.consumer(name)).await?
    {
        filters = consumer.config.filters();
    }
    filters.extend(filters.is_empty().then(|| ">".into()));
    let next = async |from: u64| {
        let lookups = filters
            .iter()
            .map(|filter| broker.stored_position(stream, Lookup::Next { filter, from }));
        Ok::<_, Blocker>(
            try_join_all(lookups).await?.iter().flatten().map(|stored| stored.sequence).min(),
        )
    };
    // The broker searches only forwards. So step back in spans that grow while they are empty, and
    // read one only if it cannot hold far more than is wanted.
    let (first, mut end, mut span) =
        (state.first_seq.max(1), state.last_seq.saturating_add(1), limit as u64);
    let mut newest_first = Vec::new();
    while end > first && newest_first.len() < limit {
        let start = end.saturating_sub(span).max(first);
        let mut found = next(start).await?.filter(|sequence| *sequence < end);
        match found {
            None => (end, span) = (start, span.saturating_mul(2)),
            Some(sequence) if end - sequence > limit as u64 => span = (end - sequence).div_ceil(2),
            Some(_) => {
                let mut in_span = Vec::new();
                while let Some(sequence) = found {
                    in_span.push(sequence);
                    found =
                        next(sequence + 1).await?.filter(|next| (sequence + 1..end).contains(next));
                }
                newest_first.extend(in_span.into_iter().rev());
                end = start;
            }
        }
    }
    Ok(newest_first.into_iter().take(limit).rev().collect())
}

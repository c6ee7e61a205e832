//! Replays chosen dead letters unasked, at growing delays.
//!
//! Every host does this, and needs no agreement with the others: only the first to replay a letter
//! queues it.

use std::time::Duration;

use jiff::Timestamp;

use super::dead_letters::{Listing, Selection};
use crate::config::Redrive;
use crate::letter_store::{Detail, Queued, Store};
use crate::model::{Blocker, text};

/// Never returns.
pub async fn keep_redriving(store: Store<'_>, pipeline: &str, redrive: &Redrive) {
    // Letters are in the order of their failures, so each round needs only a place to go on from.
    let mut places = vec![0; redrive.rounds];
    let pause =
        (redrive.initial_delay.0 / 10).clamp(Duration::from_millis(100), Duration::from_secs(30));
    loop {
        tokio::time::sleep(pause).await;
        for (round, place) in places.iter_mut().enumerate() {
            match replay_due(store, pipeline, redrive, round as u32, place).await {
                Ok(0) => {}
                Ok(count) => tracing::info!(
                    pipeline,
                    "redrive round {}: replayed {}",
                    round + 1,
                    text::count(count, "dead letter")
                ),
                Err(blocker) => {
                    tracing::warn!(pipeline, "redrive waits: {blocker}");
                    tokio::time::sleep(Duration::from_secs(10)).await;
                    break;
                }
            }
        }
    }
}

async fn replay_due(
    store: Store<'_>,
    pipeline: &str,
    redrive: &Redrive,
    round: u32,
    place: &mut u64,
) -> Result<u64, Blocker> {
    let mut listing =
        Listing::new(store, Selection { pipeline: Some(pipeline.into()), ..Selection::default() })
            .await?;
    // A place past the end is from a stream that has been made again.
    if *place <= listing.range.1 + 1 {
        listing.position = listing.position.max(*place);
    }
    let failed_by = Timestamp::now()
        .checked_sub(redrive.initial_delay.0.saturating_mul(1 << round))
        .unwrap_or(Timestamp::MIN);
    let mut replayed = 0;
    while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
        if letter.failed_at > failed_by {
            *place = sequence;
            return Ok(replayed);
        }
        if letter.replays == round
            && !letter.subject.is_empty()
            && redrive.causes.iter().any(|cause| cause.name() == letter.cause)
        {
            match store.get(sequence, Detail::Whole).await {
                Ok(Some(whole)) => {
                    let queued = store.replay(sequence, &whole, "redrive", false).await?;
                    replayed += u64::from(matches!(queued, Queued::Now(_)));
                }
                Err(crate::letter_store::ReadError::Broker(blocker)) => return Err(blocker),
                // Another host was quicker, or it is damaged.
                Ok(None) | Err(_) => {}
            }
        }
        *place = sequence + 1;
    }
    *place = listing.range.1 + 1;
    Ok(replayed)
}

//! Replays chosen dead letters unasked, at growing delays.
//!
//! Every host does this, and needs no agreement with the others: only the first to replay a letter
//! queues it.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::dead_letters::{Listing, Selection};
use crate::config::Redrive;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Queued, ReadError, Store};
use crate::model::{Blocker, text};

/// With this many letters to come back to, a round goes no further until one of them has left.
const MAX_PUT_OFF: usize = 10_000;

#[derive(Clone, Default)]
struct Progress {
    /// Letters are in the order of their failures, so a round needs only a place to go on from.
    place: u64,
    /// The letters before that place which a drop's mark or another replay has held up.
    put_off: VecDeque<u64>,
}

/// Never returns.
pub async fn keep_redriving(store: Store<'_>, pipeline: &str, redrive: &Redrive) {
    let mut rounds = vec![Progress::default(); redrive.rounds];
    let pause =
        (redrive.initial_delay.0 / 10).clamp(Duration::from_millis(100), Duration::from_secs(30));
    loop {
        tokio::time::sleep(pause).await;
        for (round, progress) in rounds.iter_mut().enumerate() {
            match replay_due(store, pipeline, redrive, round as u32, progress).await {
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
    Progress { place, put_off }: &mut Progress,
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
    let is_chosen = |letter: &DeadLetter| {
        letter.pipeline == pipeline
            && letter.failed_at <= failed_by
            && letter.replays == round
            && !letter.subject.is_empty()
            && redrive.causes.iter().any(|cause| cause.name() == letter.cause)
    };
    let (mut replayed, probed) = (0, OnceCell::new());
    // A try may take seconds, so the first letter that is still held up ends these, and goes last.
    while let Some(&sequence) = put_off.front() {
        match replay(store, sequence, is_chosen, &probed).await? {
            Queued::Reserved | Queued::BehindAnother => {
                put_off.rotate_left(1);
                break;
            }
            Queued::Now(_) => replayed += 1,
            Queued::Taken => {}
        }
        put_off.pop_front();
    }
    while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
        if letter.failed_at > failed_by || put_off.len() >= MAX_PUT_OFF {
            *place = sequence;
            return Ok(replayed);
        }
        if is_chosen(&letter) {
            match replay(store, sequence, is_chosen, &probed).await? {
                Queued::Reserved | Queued::BehindAnother => put_off.push_back(sequence),
                Queued::Now(_) => replayed += 1,
                Queued::Taken => {}
            }
        }
        *place = sequence + 1;
    }
    *place = listing.range.1 + 1;
    Ok(replayed)
}

async fn replay(
    store: Store<'_>,
    sequence: u64,
    is_chosen: impl Fn(&DeadLetter) -> bool,
    probed: &OnceCell<()>,
) -> Result<Queued, Blocker> {
    match store.get(sequence, Detail::Whole).await {
        Ok(Some(letter)) if is_chosen(&letter) => {
            probed.get_or_try_init(|| store.broker.refuse_twin(store.namespace)).await?;
            store.replay(sequence, &letter, "redrive", false).await
        }
        Err(ReadError::Broker(blocker)) => Err(blocker),
        // Another host was quicker, it is damaged, or the stream has been made again.
        Ok(_) | Err(_) => Ok(Queued::Taken),
    }
}

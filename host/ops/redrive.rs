//! Replays chosen dead letters unasked, at growing delays.
//!
//! Every host does this, and needs no agreement with the others: only the first to replay a letter
//! queues it.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::dead_letters::{Listing, Selection};
use crate::config::Redrive;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Letter, MAX_BATCH, MAX_BATCH_BYTES, Queued, ReadError, Store};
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
        listing.range.0 = listing.range.0.max(*place);
    }
    let failed_by = Timestamp::now()
        .checked_sub(redrive.initial_delay.0.saturating_mul(1 << round))
        .unwrap_or(Timestamp::MIN);
    let is_chosen = |letter: &DeadLetter| {
        letter.pipeline == pipeline
            && letter.failed_at <= failed_by
            && letter.replays == round
            && redrive.causes.iter().any(|cause| cause.name() == letter.cause)
    };
    let (mut replayed, probed) = (0, OnceCell::new());
    let read_whole = |sequence: u64| async move {
        match store.get(sequence, Detail::Whole).await {
            Err(ReadError::Broker(blocker)) => Err(blocker),
            Err(error) => {
                tracing::warn!(pipeline, "{}", text::Line(&error.to_string()));
                Ok(None)
            }
            // Another host may have been quicker, or the stream may have been made again.
            Ok(letter) => Ok(letter
                .filter(|it| is_chosen(it) && it.holds_message())
                .map(|letter| (sequence, letter))),
        }
    };
    // A try may take seconds, so the first letter that is still held up ends these, and goes last.
    while let Some(&sequence) = put_off.front() {
        let letters = Vec::from_iter(read_whole(sequence).await?);
        let (count, held_up) = replay(store, &letters, &probed).await?;
        if !held_up.is_empty() {
            put_off.rotate_left(1);
            break;
        }
        replayed += count;
        put_off.pop_front();
    }
    loop {
        let mut chosen = Vec::new();
        let (next_place, is_done) = loop {
            let Some((sequence, letter)) = listing.next(Detail::Summary).await? else {
                break (listing.range.1 + 1, true);
            };
            if letter.failed_at > failed_by || put_off.len() >= MAX_PUT_OFF {
                break (sequence, true);
            }
            if is_chosen(&letter) {
                chosen.push(sequence);
            }
            if chosen.len() == MAX_BATCH {
                break (sequence + 1, false);
            }
        };
        let mut letters = Vec::new();
        for wave in chosen.chunks(store.broker.reads_at_once()) {
            let read = try_join_all(wave.iter().copied().map(read_whole)).await?;
            letters.extend(read.into_iter().flatten());
            let bytes: usize = letters.iter().map(|(_, letter)| letter.weight()).sum();
            if bytes >= MAX_BATCH_BYTES || wave.last() == chosen.last() {
                let (count, held_up) = replay(store, &letters, &probed).await?;
                replayed += count;
                put_off.extend(held_up);
                *place = wave.last().map_or(*place, |last| last + 1);
                letters.clear();
            }
        }
        *place = next_place;
        if is_done {
            return Ok(replayed);
        }
    }
}

/// Returns how many it has queued, and those that are held up.
async fn replay(
    store: Store<'_>,
    letters: &[Letter],
    probed: &OnceCell<()>,
) -> Result<(u64, Vec<u64>), Blocker> {
    let (mut count, mut held_up) = (0, Vec::new());
    let tell = |(sequence, _): &Letter, queued| match queued {
        Queued::Now(_) => count += 1,
        Queued::Reserved | Queued::BehindAnother => held_up.push(*sequence),
        Queued::Taken => {}
    };
    if !letters.is_empty() {
        probed.get_or_try_init(|| store.broker.refuse_twin(store.namespace)).await?;
        store.replay(letters, "redrive", false, tell).await?;
    }
    Ok((count, held_up))
}

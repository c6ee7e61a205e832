//! Keeps a replay's pace where it matters: at the handler. Replays that pile up in their queue would
//! run all at once, so at most a second's worth may wait there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::dead_letters::Listing;
use super::replay::{Hitch, hitches};
use crate::config::Rate;
use crate::dead_letter::DeadLetter;
use crate::flow::Pace;
use crate::letter_store::{Detail, Store};
use crate::model::text::Line;
use crate::model::{Blocker, BlockerKind};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Long enough for a host to restart.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Throttle {
    pace: Pace,
    in_a_second: u64,
    /// How many more replays each pipeline's queue has room for.
    room: BTreeMap<String, u64>,
}

impl Throttle {
    pub fn new(rate: Rate) -> Self {
        let in_a_second = in_a_second(rate);
        Self { pace: Pace::new(rate.interval, Instant::now()), in_a_second, room: BTreeMap::new() }
    }

    /// The next letter, once it is its time.
    pub async fn next(
        &mut self,
        listing: &mut Listing<'_>,
    ) -> Result<Option<(u64, DeadLetter)>, Blocker> {
        sleep_until(self.pace.next_at().into()).await;
        while let Some((sequence, letter)) = listing.next(Detail::Whole).await? {
            if self.take_room(listing.store, &letter.pipeline).await? {
                self.pace.spend(1, Instant::now());
                return Ok(Some((sequence, letter)));
            }
            let (store, pipeline) = (listing.store, &letter.pipeline);
            wait_until(store, pipeline, || async { Ok(self.room_in(store, pipeline).await? > 0) })
                .await?;
            // Someone may have dropped it meanwhile.
            listing.put_back(sequence);
        }
        Ok(None)
    }

    async fn take_room(&mut self, store: Store<'_>, pipeline: &str) -> Result<bool, Blocker> {
        let room = match self.room.get(pipeline) {
            Some(room @ 1..) => *room,
            _ => self.room_in(store, pipeline).await?,
        };
        self.room.insert(pipeline.into(), room.saturating_sub(1));
        Ok(room > 0)
    }

    async fn room_in(&self, store: Store<'_>, pipeline: &str) -> Result<u64, Blocker> {
        Ok(self.in_a_second.saturating_sub(backlog(store, pipeline).await?))
    }
}

pub(super) fn in_a_second(rate: Rate) -> u64 {
    (Duration::from_secs(1).div_duration_f64(rate.interval) as u64).max(1)
}

/// How many replays no host has taken yet. Where none has ever run, any counts as too many.
pub(super) async fn backlog(store: Store<'_>, pipeline: &str) -> Result<u64, Blocker> {
    Ok(match store.broker.consumer(&store.namespace.replay_stream(), pipeline).await? {
        Some(reader) => reader.backlog,
        None => store.next_waiting(pipeline, 1).await?.map_or(0, |_| u64::MAX),
    })
}

/// Waits for the pipeline to work off its replays. Fails if only an operator could make it.
pub(super) async fn wait_until<F: Future<Output = Result<bool, Blocker>>>(
    store: Store<'_>,
    pipeline: &str,
    has_room: impl Fn() -> F,
) -> Result<(), Blocker> {
    let (began, mut ask_at, mut said) = (Instant::now(), Instant::now() + PATIENCE, None);
    while !has_room().await? {
        sleep(LOOK_EVERY.min(began.elapsed() / 4)).await;
        if Instant::now() < ask_at {
            continue;
        }
        ask_at = Instant::now() + PATIENCE;
        let Some((hitch, why)) = hitches(store, &[(pipeline.into(), 0)].into()).await?.pop() else {
            continue;
        };
        if hitch.needs_operator() {
            let fix = if hitch == Hitch::Paused { "resume it" } else { "get it running" };
            return Err(BlockerKind::Missing.because(format!(
                "{why}, so further replays would pile up and then run all at once; {fix} first"
            )));
        }
        if said.replace(why.clone()).as_ref() != Some(&why) {
            tracing::warn!("the replay waits: {}", Line(&why));
        }
    }
    Ok(())
}

//! Replays or drops a selection of dead letters, and learns how the replays fared.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{TryStreamExt as _, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::dead_letters::{Listing, Selection};
use crate::config::Rate;
use crate::dead_letter::{DeadLetter, Detail, Store};
use crate::model::{Blocker, Id};

const AT_ONCE: usize = 32;

pub enum Deed {
    Replay { rate: Option<Rate>, payload: Option<Bytes> },
    Drop,
}

/// What has been done so far, which stands even if the rest fails.
pub struct Run {
    id: String,
    /// By pipeline.
    pub done: BTreeMap<String, u64>,
    /// Letters that could not be read, or that hold no message.
    pub passed_over: u64,
}

impl Default for Run {
    fn default() -> Self {
        Self { id: Id::random().to_string(), done: BTreeMap::new(), passed_over: 0 }
    }
}

impl Run {
    pub fn total(&self) -> u64 {
        self.done.values().sum()
    }

    /// `progress` is told each sequence as it is done.
    pub async fn carry_out(
        &mut self,
        listing: &mut Listing<'_>,
        deed: &Deed,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Blocker> {
        let (store, id) = (listing.store, &self.id);
        let (detail, rate) = match deed {
            Deed::Replay { rate, .. } => (Detail::Whole, *rate),
            Deed::Drop => (Detail::Summary, None),
        };
        let letters =
            stream::try_unfold((&mut *listing, Instant::now()), async |(listing, due)| {
                let mut next = due;
                if let Some(rate) = rate {
                    sleep_until(due).await;
                    // A stall is not made up for in a burst.
                    next = due.max(Instant::now() - Duration::from_millis(5)) + rate.interval;
                }
                Ok(listing.next(detail).await?.map(|letter| (letter, (listing, next))))
            });
        let deeds = letters.map_ok(async |(sequence, mut letter): (u64, DeadLetter)| {
            match deed {
                Deed::Drop => store.drop(sequence, Some(&letter)).await?,
                Deed::Replay { .. } if letter.subject.is_empty() => {
                    tracing::warn!("dead letter {sequence} holds no message to replay");
                    return Ok((sequence, None));
                }
                Deed::Replay { payload, .. } => {
                    letter.payload = payload.clone().unwrap_or(letter.payload);
                    store.replay(sequence, &letter, id).await?;
                }
            }
            Ok::<_, Blocker>((sequence, Some(letter.pipeline)))
        });
        {
            let mut deeds = pin!(deeds.try_buffered(AT_ONCE));
            while let Some((sequence, pipeline)) = deeds.try_next().await? {
                *pipeline.map_or(&mut self.passed_over, |pipeline| {
                    self.done.entry(pipeline).or_default()
                }) += 1;
                progress(sequence);
            }
        }
        self.passed_over += listing.unreadable;
        Ok(())
    }

    /// Waits until the replays are settled, and counts those that failed again. `after` is the
    /// last dead letter from before the run.
    pub async fn failures(&self, store: Store<'_>, after: u64) -> Result<u64, Blocker> {
        let stream = store.namespace.replay_stream();
        let last = store.broker.stream(&stream).await?.map_or(0, |queue| queue.state.last_seq);
        for pipeline in self.done.keys() {
            let lookup = crate::broker::Lookup::Next {
                filter: &store.namespace.replay_subject(pipeline, "*"),
                from: 1,
            };
            while store
                .broker
                .stored_message(&stream, lookup)
                .await?
                .is_some_and(|waiting| waiting.sequence <= last)
            {
                sleep(Duration::from_millis(200)).await;
            }
        }
        let mut listing = Listing::new(store, Selection::default()).await?;
        listing.position = listing.position.max(after + 1);
        let mut failures = 0;
        while let Some((_, letter)) = listing.next(Detail::Summary).await? {
            failures +=
                u64::from(letter.history.last().is_some_and(|past| past.replay_run == self.id));
        }
        Ok(failures)
    }
}

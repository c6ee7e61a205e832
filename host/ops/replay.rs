//! Replays or drops a selection of dead letters, and learns how the replays fared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::dead_letters::{Examples, Listing, Selection};
use crate::broker::Lookup;
use crate::config::Rate;
use crate::dead_letter::DeadLetter;
use crate::flow::Pace;
use crate::letter_store::{Detail, Store};
use crate::model::{Blocker, Id, State};

const AT_ONCE: usize = 32;

pub enum Deed {
    Replay { rate: Option<Rate>, payload: Option<Bytes> },
    Drop,
}

impl Deed {
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Replay { .. } => "replay",
            Self::Drop => "drop",
        }
    }
}

/// What has been done so far, which stands even if the rest fails.
pub struct Run {
    id: String,
    /// By pipeline.
    pub done: BTreeMap<String, u64>,
    /// Letters that could not be read, hold no message or have another replay waiting.
    pub passed_over: u64,
    /// Once cancelled, it starts on no more letters, and finishes those under way.
    pub stop: CancellationToken,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            id: Id::random().to_string(),
            done: BTreeMap::new(),
            passed_over: 0,
            stop: CancellationToken::new(),
        }
    }
}

impl Run {
    pub fn total(&self) -> u64 {
        self.done.values().sum()
    }

    /// `progress` is told how many are done, after each.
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
        if let Some(rate) = rate {
            let in_a_second = Duration::from_secs(1).div_duration_f64(rate.interval);
            listing.most_at_once = listing.most_at_once.min(in_a_second as u64);
        }
        let pace = rate.map(|rate| Pace::new(rate.interval, Instant::now()));
        let letters = stream::try_unfold((&mut *listing, pace), |(listing, mut pace)| async move {
            if let Some(pace) = &mut pace {
                sleep_until(pace.next_at().into()).await;
                pace.spend(1, Instant::now());
            }
            Ok(listing.next(detail).await?.map(|letter| (letter, (listing, pace))))
        });
        let letters = letters.take_until(self.stop.clone().cancelled_owned());
        let deeds = letters.map_ok(|(sequence, mut letter): (u64, DeadLetter)| async move {
            match deed {
                Deed::Drop => store.drop(sequence, Some(&letter)).await?,
                Deed::Replay { .. } if letter.subject.is_empty() => {
                    tracing::warn!("dead letter {sequence} holds no message to replay");
                    return Ok(None);
                }
                Deed::Replay { payload, .. } => {
                    letter.payload = payload.clone().unwrap_or(letter.payload);
                    if !store.replay(sequence, &letter, id).await? {
                        tracing::warn!(
                            "another replay of dead letter {sequence} is waiting already"
                        );
                        return Ok(None);
                    }
                }
            }
            Ok::<_, Blocker>(Some(letter.pipeline))
        });
        {
            let mut deeds = deeds.try_buffered(AT_ONCE).boxed();
            let mut count = 0;
            while let Some(pipeline) = deeds.try_next().await? {
                *pipeline.map_or(&mut self.passed_over, |pipeline| {
                    self.done.entry(pipeline).or_default()
                }) += 1;
                count += 1;
                progress(count);
            }
        }
        self.passed_over += listing.unreadable.count;
        Ok(())
    }

    /// Waits until the replays are settled, and finds those that failed again. `after` is the last
    /// dead letter from before the run.
    pub async fn failures(&self, store: Store<'_>, after: u64) -> Result<Examples, Blocker> {
        let stream = store.namespace.replay_stream();
        let last = store.broker.stream(&stream).await?.map_or(0, |queue| queue.state.last_seq);
        for pipeline in self.done.keys() {
            let filter = &store.namespace.replay_subject(pipeline, "*");
            while store
                .broker
                .stored_message(&stream, Lookup::Next { filter, from: 1 })
                .await?
                .is_some_and(|waiting| waiting.sequence <= last)
            {
                sleep(Duration::from_millis(200)).await;
            }
        }
        let mut listing = Listing::new(store, Selection::default()).await?;
        listing.position = listing.position.max(after + 1);
        let mut failures = Examples::default();
        while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
            if letter.history.last().is_some_and(|past| past.replay_run == self.id) {
                failures.add(sequence);
            }
        }
        Ok(failures)
    }
}

/// Why a pipeline takes no replays now.
#[derive(PartialEq, Eq)]
pub enum Hitch {
    NoHost,
    Paused,
    Blocked(Blocker),
}

/// A sentence for each of these pipelines whose replays would have to wait.
pub async fn hitches(
    store: Store<'_>,
    pipelines: &BTreeMap<String, u64>,
) -> Result<Vec<(Hitch, String)>, Blocker> {
    let mut running = store.broker.gather_status(store.namespace).await?;
    let hitch = |name: &String| {
        let hosts = running.remove(name).unwrap_or_default();
        if hosts.is_empty() {
            return Some((Hitch::NoHost, format!("no running host has pipeline `{name}`")));
        }
        if hosts.iter().all(|host| host.state == State::Paused) {
            return Some((Hitch::Paused, format!("pipeline `{name}` is paused")));
        }
        let blockers: Option<Vec<Blocker>> = hosts.into_iter().map(|host| host.blocker).collect();
        let blocker = blockers?.pop()?;
        let sentence = format!("pipeline `{name}` is blocked ({blocker})");
        Some((Hitch::Blocked(blocker), sentence))
    };
    Ok(pipelines.keys().filter_map(hitch).collect())
}

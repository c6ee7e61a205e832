//! Replays a selection of dead letters.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::dead_letters::Listing;
use super::throttle::Throttle;
use crate::config::Rate;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, MAX_BYTES_AHEAD, Queued, Store};
use crate::model::{Blocker, BlockerKind, Id, State};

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
    pub(super) id: Id,
    /// The letters whose fate this run decided, by pipeline.
    pub done: BTreeMap<String, u64>,
    /// The queue's sequences of each pipeline's first replay and of its last.
    pub(super) queued: BTreeMap<String, (u64, u64)>,
    /// Letters that another replay or drop reached first.
    pub taken: u64,
    /// Letters that stay, each with a warning in the log.
    pub passed_over: u64,
    /// Once cancelled, it starts on no more letters, and finishes those under way.
    pub stop: CancellationToken,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            id: Id::random(),
            done: BTreeMap::new(),
            queued: BTreeMap::new(),
            taken: 0,
            passed_over: 0,
            stop: CancellationToken::new(),
        }
    }
}

impl Run {
    pub fn total(&self) -> u64 {
        self.done.values().sum()
    }

    /// `progress` is told how many are done, from time to time.
    pub async fn carry_out(
        &mut self,
        listing: &mut Listing<'_>,
        deed: &Deed,
        progress: impl FnMut(u64),
    ) -> Result<(), Blocker> {
        match deed {
            Deed::Replay { rate, payload } => self.replay(listing, *rate, payload, progress).await,
            Deed::Drop => self.drop(listing, None, progress).await,
        }
    }

    async fn replay(
        &mut self,
        listing: &mut Listing<'_>,
        rate: Option<Rate>,
        payload: &Option<Bytes>,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Blocker> {
        let (store, id, stop) = (listing.store, &self.id.to_string(), &self.stop.clone());
        store.broker.refuse_twin(store.namespace).await?;
        let (throttle, memory) = (rate.map(Throttle::new), &Semaphore::new(MAX_BYTES_AHEAD));
        if let Some(throttle) = &throttle {
            listing.most_at_once = listing.most_at_once.min(throttle.in_a_second);
        }
        let source = (&mut *listing, throttle);
        let letters = stream::try_unfold(source, |(listing, mut throttle)| async move {
            let next = stop.run_until_cancelled(async {
                match &mut throttle {
                    Some(throttle) => throttle.next(listing).await,
                    None => listing.next(Detail::Whole).await,
                }
            });
            let Some((sequence, letter)) = next.await.transpose()?.flatten() else {
                return Ok(None);
            };
            let room = memory.acquire_many(letter.weight().min(MAX_BYTES_AHEAD) as u32).await;
            let replay = async move {
                let _room = room;
                replay_one(store, sequence, letter, id, payload).await
            };
            Ok::<_, Blocker>(Some((replay, (listing, throttle))))
        });
        {
            let mut replays = letters.try_buffered(AT_ONCE).boxed();
            while let Some((pipeline, queued)) = replays.try_next().await? {
                match queued {
                    Some(Queued::Now(at)) => {
                        let (first, last) = self.queued.entry(pipeline.clone()).or_insert((at, at));
                        (*first, *last) = (at.min(*first), at.max(*last));
                        *self.done.entry(pipeline).or_default() += 1;
                    }
                    Some(_) => self.taken += 1,
                    None => self.passed_over += 1,
                }
                progress(self.total());
            }
        }
        self.passed_over += listing.unreadable.count;
        Ok(())
    }
}

/// Returns the letter's pipeline, and `None` if the letter was passed over.
async fn replay_one(
    store: Store<'_>,
    sequence: u64,
    mut letter: DeadLetter,
    run: &str,
    payload: &Option<Bytes>,
) -> Result<(String, Option<Queued>), Blocker> {
    letter.payload = payload.clone().unwrap_or(letter.payload);
    let why = match letter.subject.is_empty() {
        true => "it holds no message",
        false => match store.replay(sequence, &letter, run, payload.is_some()).await? {
            Queued::BehindAnother => "another replay of it is waiting already",
            Queued::Reserved => "a drop of it was cut short; drop it, or wait ten minutes",
            Queued::Taken if payload.is_some() => "another replay or a drop took it first",
            queued => return Ok((letter.pipeline, Some(queued))),
        },
    };
    tracing::warn!("dead letter {sequence} is not replayed: {why}");
    Ok((letter.pipeline, None))
}

/// Why a pipeline takes no replays now.
#[derive(PartialEq, Eq)]
pub enum Hitch {
    NoHost,
    Paused,
    Blocked(Blocker),
}

impl Hitch {
    /// Whether waiting cannot end it.
    pub fn needs_operator(&self) -> bool {
        !matches!(self, Self::Blocked(blocker) if blocker.kind != BlockerKind::Handler)
    }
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

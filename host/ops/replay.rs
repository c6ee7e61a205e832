//! Replays a selection of dead letters.

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::batches::Batches;
use super::dead_letters::Listing;
use super::throttle::Throttle;
use crate::config::Rate;
use crate::letter_store::{Detail, Letter, Queued, Store};
use crate::model::{Blocker, BlockerKind, Id, State};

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

    pub(super) fn count(&mut self, pipeline: &str) {
        match self.done.get_mut(pipeline) {
            Some(count) => *count += 1,
            None => _ = self.done.insert(pipeline.into(), 1),
        }
    }

    pub(super) fn note_queued(&mut self, pipeline: &str, at: u64) {
        let (first, last) = self.queued.entry(pipeline.into()).or_insert((at, at));
        *first = at.min(*first);
        *last = at.max(*last);
        self.count(pipeline);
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
        let (store, id, is_corrected) = (listing.store, self.id.to_string(), payload.is_some());
        store.broker.refuse_twin(store.namespace).await?;
        let (mut batches, reading) =
            Batches::of(listing, Detail::Whole, rate.map(Throttle::new), self.stop.clone());
        let work = async {
            while let Some(mut batch) = batches.next().await? {
                for (sequence, _) in batch.extract_if(.., |(_, letter)| !letter.holds_message()) {
                    self.pass_over(sequence, "it holds no message");
                }
                if let Some(payload) = payload {
                    batch.iter_mut().for_each(|(_, letter)| letter.correct(payload.clone()));
                }
                let tell = |letter: &Letter, queued| self.note(letter, queued, is_corrected);
                let result = store.replay(&batch, &id, is_corrected, tell).await;
                progress(self.total());
                result?;
            }
            Ok::<_, Blocker>(())
        };
        tokio::select! {
            result = work => result?,
            never = reading => match never {},
        }
        self.passed_over += listing.unreadable.count;
        Ok(())
    }

    fn note(&mut self, (sequence, letter): &Letter, queued: Queued, is_corrected: bool) {
        let why = match queued {
            Queued::Now(at) => return self.note_queued(&letter.pipeline, at),
            Queued::Taken if is_corrected => "another replay or a drop took it first",
            Queued::Taken => return self.taken += 1,
            Queued::BehindAnother => "another replay of it is waiting already",
            Queued::Reserved => {
                "a `dlq drop` of it was interrupted; drop it again, or wait ten minutes"
            }
        };
        self.pass_over(*sequence, why);
    }

    fn pass_over(&mut self, sequence: u64, why: &str) {
        tracing::warn!("dead letter {sequence} is not replayed: {why}");
        self.passed_over += 1;
    }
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

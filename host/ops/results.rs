//! Learns how the replays of one run fared. Each counts only as what its host has reported.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::replay::Run;
use crate::dead_letter::{Ending, Report};
use crate::letter_store::Store;
use crate::model::Blocker;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A report is sent before its replay's ack, but takes another way.
const GRACE: Duration = Duration::from_secs(2);
const PAGE: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Results {
    pub succeeded: u64,
    /// Acked without running, since the work of their dedupe key was done.
    pub skipped: u64,
    pub failed: u64,
    /// They left the queue, and no report came.
    pub unknown: u64,
    /// The earliest of the new dead letters.
    pub first_failure: Option<u64>,
}

#[derive(Default)]
struct Tally {
    /// A byte for each letter: 0 until it is reported, and then the rank of its ending.
    pages: BTreeMap<u64, [u8; PAGE as usize]>,
    by_rank: [u64; 4],
    first_failure: Option<u64>,
}

impl Tally {
    /// A replay is reported again if its ack is lost. A new dead letter stands whatever another
    /// run of it did, and a replay that is skipped because of its own success has succeeded.
    fn add(&mut self, Report { letter, ending }: Report) {
        let rank = match ending {
            Ending::Skipped => 1,
            Ending::Handled => 2,
            Ending::DeadLetter(sequence) => {
                self.first_failure = self.first_failure.into_iter().chain([sequence]).min();
                3
            }
        };
        let page = self.pages.entry(letter / PAGE).or_insert([0; _]);
        let known = &mut page[(letter % PAGE) as usize];
        if rank > *known {
            let before = &mut self.by_rank[usize::from(std::mem::replace(known, rank))];
            *before = before.saturating_sub(1);
            self.by_rank[usize::from(rank)] += 1;
        }
    }

    fn results(&self, replayed: u64) -> Results {
        let [_, skipped, succeeded, failed] = self.by_rank;
        let unknown = replayed.saturating_sub(skipped + succeeded + failed);
        Results { succeeded, skipped, failed, unknown, first_failure: self.first_failure }
    }
}

pub struct Listener {
    tally: Arc<Mutex<Tally>>,
    _listening: AbortOnDropHandle<()>,
}

impl Listener {
    /// Call this before the run queues anything. A rerun gives the range of its own stream.
    pub async fn start(
        store: Store<'_>,
        run: &Run,
        range: Option<(u64, u64)>,
    ) -> Result<Self, Blocker> {
        let mut reports = store.broker.subscribe(&store.namespace.report_subject(run.id), None);
        // The answer comes on the same connection, so by then the server has the subscription.
        let (first, last) = range.unwrap_or(store.range().await?);
        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        let listening = tokio::spawn(async move {
            while let Some(message) = reports.next().await {
                if let Ok(report) = serde_json::from_slice::<Report>(&message.payload)
                    && (first..=last).contains(&report.letter)
                {
                    shared.lock().add(report);
                }
            }
        });
        Ok(Self { tally, _listening: AbortOnDropHandle::new(listening) })
    }

    /// Waits until the run's replays are settled.
    pub async fn results(&self, store: Store<'_>, run: &Run) -> Result<Results, Blocker> {
        let (mut give_up_at, mut copied_by) = (None, BTreeMap::new());
        loop {
            let mut is_queued = false;
            for (pipeline, (first, last)) in &run.queued {
                is_queued = is_queued
                    || store.next_waiting(pipeline, *first).await?.is_some_and(|at| at <= *last);
            }
            let results = self.tally.lock().results(run.total());
            for pipeline in run.queued.keys().filter(|_| results.unknown > 0) {
                is_queued =
                    is_queued || may_be_in_partition(store, pipeline, &mut copied_by).await?;
            }
            // Another run's replays may lie between these, and take much longer.
            let signs = [!is_queued, results.unknown == 0];
            if signs == [true; 2]
                || signs.contains(&true)
                    && *give_up_at.get_or_insert(Instant::now() + GRACE) <= Instant::now()
            {
                return Ok(results);
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

/// A replay leaves its own queue when it is copied to its partition. `copied_by` keeps each
/// pipeline's last sequence in that other queue, as of the first call.
async fn may_be_in_partition<'a>(
    Store { broker, namespace }: Store<'_>,
    pipeline: &'a str,
    copied_by: &mut BTreeMap<&'a str, Option<u64>>,
) -> Result<bool, Blocker> {
    if !copied_by.contains_key(pipeline) && broker.layout(namespace, pipeline).await?.is_none() {
        copied_by.insert(pipeline, None);
    }
    if copied_by.get(pipeline) == Some(&None) {
        return Ok(false);
    }
    let Some(queue) = broker.stream(&namespace.queue_stream(pipeline)).await? else {
        return Ok(false);
    };
    let last = *copied_by.entry(pipeline).or_insert(Some(queue.state.last_seq));
    Ok(queue.state.messages > 0 && Some(queue.state.first_seq) <= last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replay_that_is_reported_twice_counts_once() {
        let mut tally = Tally::default();
        for (letter, endings) in [
            (1, [Ending::Handled, Ending::Skipped]),
            (2, [Ending::Handled, Ending::DeadLetter(900)]),
            (65, [Ending::DeadLetter(800), Ending::Handled]),
            (66, [Ending::Skipped, Ending::Skipped]),
        ] {
            endings.into_iter().for_each(|ending| tally.add(Report { letter, ending }));
        }
        assert_eq!(
            tally.results(5),
            Results { succeeded: 1, skipped: 1, failed: 2, unknown: 1, first_failure: Some(800) }
        );
    }
}

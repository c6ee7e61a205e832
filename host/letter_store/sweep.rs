//! Deletes the parts that no letter and no replay refers to.
//!
//! Parts have no age limit, since a replay may wait for any time. They are left behind when their
//! letter expires, and when a host or a command dies between two writes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Store;
use crate::broker::Broker;
use crate::dead_letter::{Parts, parts_grace};
use crate::model::{Blocker, Id, Share, clock};

/// As long as the replay queue remembers an id.
const CLAIMS_LAST: Duration = Duration::from_secs(600);

/// What the sweeps so far have learnt, so that each letter is read once.
#[derive(Default)]
pub struct Sweeper {
    /// When the stream of parts was made, and its last sequence, at the sweep before.
    mark: Option<(Timestamp, u64)>,
    /// A time, and the replay queue's last sequence then.
    queue_mark: Option<(Instant, u64)>,
    letters: Owners,
    replays: Owners,
}

/// The messages of one stream that have parts.
#[derive(Default)]
struct Owners {
    stream_created: Timestamp,
    read_to: u64,
    /// How many messages had ever left the stream when the owners were last checked.
    removed: u64,
    sequences: BTreeMap<Id, u64>,
}

impl Sweeper {
    /// How long to wait for the next sweep. A host with another file may have raised `max_age`.
    pub async fn pause(store: Store<'_>, max_age: Option<Duration>) -> Duration {
        let live = store.broker.stream(&store.namespace.dead_letter_stream()).await.ok().flatten();
        let live = live.and_then(|stream| stream.snapshot(0, Share::All).max_age);
        parts_grace(max_age).max(parts_grace(live))
    }

    /// Spares what was stored since the sweep before, whose letter may be on its way. Returns of how
    /// many letters it deleted the parts.
    pub async fn sweep(&mut self, store: Store<'_>) -> Result<usize, Blocker> {
        let (Store { broker, namespace }, name) = (store, store.namespace.parts_stream());
        let Some(stream) = broker.stream(&name).await? else { return Ok(0) };
        let before = self.mark.replace((stream.created, stream.state.last_seq));
        let Some((_, mark)) = before.filter(|(created, _)| *created == stream.created) else {
            return Ok(0);
        };
        // They do no harm, so the sweep goes on.
        if let Err(blocker) = self.forget_claims(store).await {
            tracing::debug!(
                "cannot delete the markers that `dlq drop` left in the replay stream: {blocker}"
            );
        }
        let prefix = namespace.parts_subject("");
        // Not only first parts: a purge can come between a letter's first part and its next.
        let parts = broker.count_by_subject(&name, &format!("{prefix}>")).await?;
        let id_of = |subject: &String| subject.strip_prefix(&prefix)?.get(..32)?.parse().ok();
        let mut orphans: BTreeSet<Id> = parts.keys().filter_map(id_of).collect();
        // In this order, since a letter is deleted only once its replay is stored.
        self.letters.rule_out(&mut orphans, broker, &namespace.dead_letter_stream()).await?;
        self.replays.rule_out(&mut orphans, broker, &namespace.replay_stream()).await?;
        let mut swept = 0;
        for id in orphans {
            let subject = &namespace.parts_subject(&format!("{id}.>"));
            if store.part(subject).await?.is_some_and(|newest| newest.sequence <= mark) {
                // Whoever stores the letter or its replay after all writes the parts again first.
                broker.purge(&name, subject, Some(mark + 1)).await?;
                swept += 1;
            }
        }
        Ok(swept)
    }

    /// Purges the marks and intents that drops and replays have left behind.
    async fn forget_claims(
        &mut self,
        Store { broker, namespace }: Store<'_>,
    ) -> Result<(), Blocker> {
        if self.queue_mark.is_some_and(|(at, _)| clock::now() < at + CLAIMS_LAST) {
            return Ok(());
        }
        let queue = namespace.replay_stream();
        let last = broker.led_stream(&queue).await?.state.last_seq;
        if let Some((_, old)) = self.queue_mark.replace((clock::now(), last))
            && (1..=last).contains(&old)
        {
            for subject in [namespace.drop_subject("*"), namespace.intent_subject()] {
                broker.purge(&queue, &subject, Some(old + 1)).await?;
            }
        }
        Ok(())
    }
}

impl Owners {
    /// Takes out of `orphans` the parts that a message of this stream refers to.
    async fn rule_out(
        &mut self,
        orphans: &mut BTreeSet<Id>,
        broker: &Broker,
        name: &str,
    ) -> Result<(), Blocker> {
        if orphans.is_empty() {
            return Ok(());
        }
        // A cluster may say for a moment that a stream does not exist, so that proves nothing here.
        let stream = broker.led_stream(name).await?;
        let state = stream.state;
        if stream.created != self.stream_created || state.last_seq < self.read_to {
            *self = Self { stream_created: stream.created, ..Self::default() };
        }
        self.sequences.retain(|_, sequence| *sequence >= state.first_seq);
        let removed = state.last_seq.saturating_sub(state.messages);
        if removed != self.removed {
            let known: BTreeSet<u64> = self.sequences.values().copied().collect();
            let stored = broker.existing(name, &Vec::from_iter(known)).await?;
            self.sequences.retain(|_, sequence| stored.binary_search(sequence).is_ok());
            self.removed = removed;
        }
        orphans.retain(|id| !self.sequences.contains_key(id));
        // Past the last sequence that it was told, since a letter may have become a replay since.
        let mut scan = broker.scan(name, ">", (self.read_to + 1, u64::MAX), true);
        while !orphans.is_empty()
            && let Some(stored) = scan.next().await?
        {
            for id in Parts::named_in(&stored.header_block) {
                self.sequences.insert(id, stored.sequence);
                orphans.remove(&id);
            }
            self.read_to = stored.sequence;
        }
        Ok(())
    }
}

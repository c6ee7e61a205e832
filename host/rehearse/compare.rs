//! Runs two versions of a handler on the same messages, and keeps count.

use std::sync::Arc;

use serde::Serialize;

use super::difference::{self, Change};
use super::{Canned, Performance, Snapshot, Stage};
use crate::model::{HostFault, Message};

pub struct Comparison {
    stages: [Stage; 2],
    pub totals: Totals,
}

#[derive(Default, Serialize)]
pub struct Totals {
    pub same: u64,
    pub changed_verdicts: u64,
    /// With the same verdict, but other outputs or bucket writes.
    pub changed_outputs: u64,
    pub not_compared: u64,
    /// One of those: its sequence, and why.
    pub not_compared_sample: Option<(u64, String)>,
    pub old: Costs,
    pub new: Costs,
}

/// Of the messages that were compared.
#[derive(Default, Serialize)]
pub struct Costs {
    pub total_fuel: u64,
    pub total_seconds: f64,
    pub most_memory_bytes: usize,
}

impl Costs {
    fn add(&mut self, Performance { cost, time, .. }: &Performance) {
        self.total_fuel = self.total_fuel.saturating_add(cost.fuel);
        self.total_seconds += time.as_secs_f64();
        self.most_memory_bytes = self.most_memory_bytes.max(cost.memory_bytes);
    }
}

impl Totals {
    pub fn compared(&self) -> u64 {
        self.same + self.changed_verdicts + self.changed_outputs
    }
}

impl Comparison {
    pub fn new(old: Stage, new: Stage) -> Self {
        Self { stages: [old, new], totals: Totals::default() }
    }

    /// Each version starts from the same buckets, and sees only its own writes.
    pub async fn add(
        &mut self,
        sequence: u64,
        message: Message,
        buckets: Snapshot,
    ) -> Result<Vec<Change>, HostFault> {
        let (message, buckets, http) =
            (Arc::new(message), Arc::new(buckets), Arc::new(Canned::default()));
        let perform =
            |side: usize| self.stages[side].perform(message.clone(), buckets.clone(), http.clone());
        let (old, new) = (perform(0).await?, perform(1).await?);
        let totals = &mut self.totals;
        let needs_http = http.take_record().unanswered.map(|_| "it needs HTTP".into());
        if let Some(why) = needs_http.or(buckets.outage()) {
            totals.not_compared += 1;
            totals.not_compared_sample.get_or_insert((sequence, why));
            return Ok(Vec::new());
        }
        totals.old.add(&old);
        totals.new.add(&new);
        // A reason may hold anything, such as a line number, so only the code counts.
        let verdict = |side: &Performance| {
            (side.ending(), side.failure.as_ref().map(|failure| failure.code.clone()))
        };
        let mut changes = difference::of_outputs(&old, &new);
        changes.extend(difference::of_kv_writes(&old.kv_writes, &new.kv_writes));
        if verdict(&old) != verdict(&new) {
            totals.changed_verdicts += 1;
            changes.insert(
                0,
                Change {
                    at: "verdict".into(),
                    old: Some(old.describe()),
                    new: Some(new.describe()),
                },
            );
        } else {
            *if changes.is_empty() { &mut totals.same } else { &mut totals.changed_outputs } += 1;
        }
        Ok(changes)
    }
}

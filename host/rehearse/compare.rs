//! Runs two versions of a handler on the same messages, and keeps count.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::difference::{self, Change};
use super::sql::{self, Sql};
use super::{Canned, Keys, Performance, Snapshot, Stage, Unsent, World};
use crate::model::{HostFault, Message};

pub struct Comparison<'a> {
    stages: [Stage; 2],
    /// As the old version leaves them, so that one difference does not show in every later message.
    pub keys: Keys<'a>,
    pub totals: Totals,
}

#[derive(Default, Serialize)]
pub struct Totals {
    pub same: u64,
    pub changed_verdicts: u64,
    /// With the same verdict, but other outputs, state, timers, bucket writes, statements or requests.
    pub changed_outputs: u64,
    /// With no difference as far as they ran, which was not to the end.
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

impl<'a> Comparison<'a> {
    pub fn new(old: Stage, new: Stage, keys: Keys<'a>) -> Self {
        Self { stages: [old, new], keys, totals: Totals::default() }
    }

    /// Each version starts from the same buckets and state, and sees only its own writes.
    pub async fn add(
        &mut self,
        sequence: u64,
        message: Message,
        buckets: Snapshot,
        clock: Option<Timestamp>,
    ) -> Result<Vec<Change>, HostFault> {
        let now = clock.unwrap_or_default();
        let (message, buckets) = (Arc::new(self.keys.prepare(message, now)), Arc::new(buckets));
        let perform = async |side: usize| {
            let canned = Arc::new(Canned::default());
            let mut world = World::new(buckets.clone(), canned.clone(), clock);
            world.sql = Sql::real(&self.stages[side].plan.pools);
            let performance = self.stages[side].perform(message.clone(), &world).await?;
            Ok::<_, HostFault>((performance, canned.take_record().unanswered, world))
        };
        let (old, old_request, old_world) = perform(0).await?;
        // Or the new version would wait for the old one's locks.
        let old_statements = old_world.sql.end().await;
        let (new, new_request, new_world) = perform(1).await?;
        let new_statements = new_world.sql.end().await;
        let state = message.state.as_deref();
        self.keys.apply(state.map(|state| &*state.key), &old.changes, now);
        // A reason may hold anything, such as a line number, so only the code counts.
        let verdict = |side: &Performance| {
            (side.ending(), side.failure.as_ref().map(|failure| failure.code.clone()))
        };
        let describe = |side: &Performance, request: &Option<Unsent>| match request {
            Some(_) => format!("a request, and with no answer to it: {}", side.describe()),
            None => side.describe(),
        };
        let changed_verdict = (verdict(&old) != verdict(&new)).then(|| Change {
            at: "verdict".into(),
            old: Some(describe(&old, &old_request)),
            new: Some(describe(&new, &new_request)),
        });
        let mask = &self.stages[0].plan.handler.settings.config.mask;
        let mut changes = Vec::from_iter(changed_verdict.clone());
        changes.extend(difference::of_requests([old_request.as_ref(), new_request.as_ref()], mask));
        changes.extend(difference::of_outputs(&old.outputs, &new.outputs));
        let before = state.and_then(|state| state.value.as_deref());
        changes.extend(difference::of_changes(before, &old.changes, &new.changes));
        changes.extend(difference::of_kv_writes(&old_world.kv_writes(), &new_world.kv_writes()));
        changes.extend(sql::of_statements(&old_statements, &new_statements, mask));

        // A bucket or a database may have failed one version only. It cannot explain a failure of the new one's
        // own, since a failure that follows an outage is `unavailable`.
        let outage = buckets.outage().or(old_world.sql.outage()).or(new_world.sql.outage());
        let is_newly_broken =
            changed_verdict.is_some() && new.failure.is_some() && !new.is_unavailable;
        if outage.is_some() && !is_newly_broken {
            changes.clear();
        }
        let stop = new_request.map(|request| {
            let kind = if request.is_http { "HTTP" } else { "NATS" };
            format!("both versions stopped at the same {kind} request")
        });
        let totals = &mut self.totals;
        if let Some(why) = outage.or(stop).filter(|_| changes.is_empty()) {
            totals.not_compared += 1;
            totals.not_compared_sample.get_or_insert((sequence, why));
            return Ok(changes);
        }
        totals.old.add(&old);
        totals.new.add(&new);
        *match changed_verdict {
            Some(_) => &mut totals.changed_verdicts,
            None if changes.is_empty() => &mut totals.same,
            None => &mut totals.changed_outputs,
        } += 1;
        Ok(changes)
    }
}

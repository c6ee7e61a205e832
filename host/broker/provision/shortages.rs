//! Finds the streams of Caddis's own that have little room left, or none.

use super::preview::Preview;
use super::{StoreSpec, Visit};
use crate::broker::resources::limit;
use crate::config::{Discard, Size, Storage};
use crate::model::Blocker;

/// A stream refuses what does not fit, so it seldom reaches its limit. Below this, few dead letters fit.
const LEAST_ROOM: u64 = 4 << 10;

pub struct Shortage {
    pub is_full: bool,
    pub problem: String,
}

impl Shortage {
    /// `least` is the room below which it counts as full. A tenth or less is worth a warning.
    fn of(used: u64, most: u64, least: u64, say: impl FnOnce(&str) -> String) -> Option<Self> {
        let room = most.saturating_sub(used);
        let is_full = room < least.min(used);
        let problem = || say(if is_full { "full" } else { "nearly full" });
        (is_full || room < most / 10).then(|| Self { is_full, problem: problem() })
    }
}

impl Visit<'_> {
    pub async fn shortages(&self, preview: &Preview) -> Result<Vec<Shortage>, Blocker> {
        const RESULT: &str = "and a pipeline blocks when it cannot write there";
        let (account, namespace) = (self.account().await?, &self.config.namespace);
        let mut found = Vec::new();
        for stream in preview.own.iter().filter_map(|name| preview.streams.get(name)) {
            let (config, state, name) = (&stream.config, &stream.state, &stream.config.name);
            let fix =
                match [namespace.dead_letter_stream(), namespace.parts_stream()].contains(name) {
                    true => "replay or drop dead letters, or raise `max_bytes` under [dlq]".into(),
                    false => format!("raise its limit with `nats stream edit {name}`"),
                };
            let mut stores =
                self.config.pipelines.iter().flat_map(|(name, it)| StoreSpec::all_of(name, it));
            let store = stores.find(|store| store.stream(namespace) == *name);
            let fix = store.filter(|_| self.config.provision).map_or(fix, |it| {
                format!("raise `{}.max_bytes` under [pipelines.{}]", it.kind, it.pipeline)
            });
            let blocks = config.discard == Discard::New || config.has_schedules();
            let refusing = |most| limit(most).filter(|_| blocks);
            if let Some(most) = refusing(config.max_bytes) {
                let (used, most) = (Size(state.bytes), Size(most as u64));
                let usable = used.0 + stream.room().unwrap_or(0);
                found.extend(Shortage::of(used.0, usable, LEAST_ROOM, |how| {
                    format!("stream {name} is {how}, with {used} of {most}, {RESULT}; {fix}")
                }));
            }
            if let Some(most) = refusing(config.max_msgs) {
                let used = state.messages;
                found.extend(Shortage::of(used, most as u64, 1, |how| {
                    format!("stream {name} is {how}, with {used} of {most} messages, {RESULT}; raise its limit with `nats stream edit {name}`")
                }));
            }
            let quota = account.tier(config.num_replicas).map(|tier| tier.quota(config.storage));
            if let Some((used, Some(most))) = quota.map(|quota| (Size(quota.used), quota.total)) {
                let kind = if config.storage == Storage::File { "file" } else { "memory" };
                found.extend(Shortage::of(used.0, most, LEAST_ROOM, |how| {
                    let most = Size(most);
                    format!("the account's {kind} storage is {how}, with {used} of {most}, {RESULT}; delete messages, or raise the account's limit")
                }));
            }
        }
        Ok(found)
    }
}

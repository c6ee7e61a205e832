//! What the hosts have seen of a canary. It is JSON in the control bucket, and this is version 1.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Failure, Id, text};

/// Its key is this and the pipeline's name.
pub const KEY_PREFIX: &str = "canary";
const FORMAT: u32 = 1;
/// A host that starts again is a new one. Beyond this many, those that saw least are forgotten.
const MAX_HOSTS: usize = 256;

/// How messages ended their first call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub live_succeeded: u64,
    pub live_failed: u64,
    pub canary_succeeded: u64,
    /// The live version then succeeded, or was not tried because the canary had acted.
    pub canary_failed: u64,
    /// It failed with the canary, and then with the live version.
    pub both_failed: u64,
    /// The latest of `canary_failed`, in words.
    pub example: String,
}

#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Seen {
    LiveSucceeded,
    LiveFailed,
    CanarySucceeded,
    CanaryFailed(std::sync::Arc<Failure>),
    BothFailed,
}

#[derive(Serialize, Deserialize)]
pub struct Tallies {
    version: u32,
    /// The id of the canary's version.
    canary: String,
    /// Each host's count from the start, so that writing one again changes nothing.
    hosts: BTreeMap<String, Tally>,
}

impl Tally {
    pub fn count(&mut self, seen: &Seen) {
        *match seen {
            Seen::LiveSucceeded => &mut self.live_succeeded,
            Seen::LiveFailed => &mut self.live_failed,
            Seen::CanarySucceeded => &mut self.canary_succeeded,
            Seen::BothFailed => &mut self.both_failed,
            Seen::CanaryFailed(failure) => {
                self.example = format!("{}: {}", failure.cause, text::clip(&failure.reason, 200));
                &mut self.canary_failed
            }
        } += 1;
    }

    pub fn of_live(&self) -> u64 {
        self.live_succeeded.saturating_add(self.live_failed)
    }

    pub fn of_canary(&self) -> u64 {
        self.canary_succeeded.saturating_add(self.canary_failed).saturating_add(self.both_failed)
    }
}

impl Tallies {
    /// Those of an earlier canary, or in another format, count as none.
    pub fn decode(bytes: &[u8], canary: Id) -> Self {
        let canary = canary.to_string();
        let read = serde_json::from_slice::<Self>(bytes).ok();
        let own = read.filter(|it| it.version == FORMAT && it.canary == canary);
        own.unwrap_or(Self { version: FORMAT, canary, hosts: BTreeMap::new() })
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Returns whether that is news.
    pub fn set(&mut self, host: &str, tally: &Tally) -> bool {
        if self.hosts.get(host).unwrap_or(&Tally::default()) == tally {
            return false;
        }
        self.hosts.remove(host);
        let least = self.hosts.iter().min_by_key(|(_, tally)| tally.of_canary());
        if let Some(least) = least.filter(|_| self.hosts.len() >= MAX_HOSTS).map(|it| it.0.clone())
        {
            self.hosts.remove(&least);
        }
        self.hosts.insert(host.into(), tally.clone());
        true
    }

    pub fn total(&self) -> Tally {
        let sum = |of: fn(&Tally) -> u64| self.hosts.values().map(of).fold(0, u64::saturating_add);
        let worst = self.hosts.values().max_by_key(|tally| tally.canary_failed);
        Tally {
            live_succeeded: sum(|it| it.live_succeeded),
            live_failed: sum(|it| it.live_failed),
            canary_succeeded: sum(|it| it.canary_succeeded),
            canary_failed: sum(|it| it.canary_failed),
            both_failed: sum(|it| it.both_failed),
            example: worst.map(|tally| tally.example.clone()).unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"canary":"00000000000000000000000000000007","hosts":{"a":{"live_succeeded":9,"live_failed":1,"canary_succeeded":2,"canary_failed":3,"both_failed":4,"example":"trap: x"}}}"#;

    #[test]
    fn each_host_counts_once_and_only_for_its_canary() {
        let id = "00000000000000000000000000000007".parse().unwrap();
        let mut tallies = Tallies::decode(FORMAT_1.as_bytes(), id);
        assert_eq!(tallies.encode(), FORMAT_1.as_bytes());
        let one = tallies.total();
        assert_eq!([tallies.set("a", &one), tallies.set("b", &one)], [false, true]);
        assert_eq!((tallies.total().of_live(), tallies.total().of_canary()), (20, 18));
        assert_eq!(Tallies::decode(FORMAT_1.as_bytes(), Id::random()).total(), Tally::default());
    }
}

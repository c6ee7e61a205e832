//! The stored record of which host has which partitions, with each host's lease.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    version: u32,
    /// In the order in which they joined.
    pub hosts: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub token: String,
    /// Others remove the host once this has not changed for `term_ms` by their own clocks.
    pub renewals: u64,
    pub term_ms: u64,
    pub wish: Wish,
    pub partitions: BTreeSet<u16>,
}

/// Partitions go to the hosts whose wish comes first here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wish {
    Work,
    /// It cannot work, and another might.
    Rest,
    Leave,
}

impl Default for Assignment {
    fn default() -> Self {
        Self { version: VERSION, hosts: Vec::new() }
    }
}

impl Member {
    pub fn term(&self) -> Duration {
        Duration::from_millis(self.term_ms)
    }
}

impl Assignment {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|record: &Self| record.version == VERSION)
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// How many of `count` partitions a host should have. The odd ones go to the oldest hosts, so
    /// a join raises nobody else's quota, and a leave lowers none.
    pub fn quota(&self, token: &str, count: u16) -> usize {
        let best = self.hosts.iter().map(|host| host.wish).fold(Wish::Rest, Wish::min);
        let takers = || self.hosts.iter().filter(|host| host.wish == best);
        let place = takers().position(|host| host.token == token);
        place.map_or(0, |place| usize::from(count).saturating_sub(place).div_ceil(takers().count()))
    }

    pub fn unowned(&self, count: u16) -> Vec<u16> {
        let mut is_owned = vec![false; count.into()];
        for partition in self.hosts.iter().flat_map(|host| &host.partitions) {
            if let Some(is_owned) = is_owned.get_mut(usize::from(*partition)) {
                *is_owned = true;
            }
        }
        (0..count).zip(is_owned).filter(|(_, is_owned)| !is_owned).map(|(it, _)| it).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"hosts":[{"token":"0","renewals":7,"term_ms":30000,"wish":"work","partitions":[0,2]}]}"#;

    fn with(wishes: &[Wish]) -> Assignment {
        let member = |(index, wish): (usize, &Wish)| Member {
            token: index.to_string(),
            renewals: 7,
            term_ms: 30_000,
            wish: *wish,
            partitions: [0, 2].into(),
        };
        Assignment { version: VERSION, hosts: wishes.iter().enumerate().map(member).collect() }
    }

    fn quotas(wishes: &[Wish], count: u16) -> Vec<usize> {
        let record = with(wishes);
        record.hosts.iter().map(|host| record.quota(&host.token, count)).collect()
    }

    #[test]
    fn the_format_is_fixed() {
        let record = with(&[Wish::Work]);
        assert_eq!(str::from_utf8(&record.encode()), Ok(FORMAT_1));
        assert_eq!(Assignment::decode(FORMAT_1.as_bytes()).as_ref(), Some(&record));
        assert_eq!(record.unowned(4), [1, 3]);
        assert_eq!(Assignment::decode(FORMAT_1.replace(":1,", ":2,").as_bytes()), None);
    }

    #[test]
    fn quotas_are_even_and_a_join_raises_none() {
        for count in [1, 2, 7, 16, 256] {
            let mut before = Vec::new();
            for hosts in 1..20 {
                let now = quotas(&vec![Wish::Work; hosts], count);
                assert_eq!(now.iter().sum::<usize>(), usize::from(count));
                assert!(now[0] - now[hosts - 1] <= 1 && now.is_sorted_by(|a, b| a >= b));
                assert!(now.iter().zip(&before).all(|(now, before)| now <= before));
                before = now;
            }
        }
    }

    #[test]
    fn a_host_that_cannot_work_has_partitions_only_if_none_can() {
        assert_eq!(quotas(&[Wish::Rest, Wish::Work, Wish::Leave], 5), [0, 5, 0]);
        assert_eq!(quotas(&[Wish::Rest, Wish::Rest, Wish::Leave], 5), [3, 2, 0]);
        assert_eq!(quotas(&[Wish::Leave], 5), [0]);
    }
}

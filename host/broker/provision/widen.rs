//! Keeps an older nats-server from skipping a consumer's backlog.
//!
//! When a purge or a rollup takes all that one filter matches, such a server moves the consumer past
//! the messages of its other filters too. It judges that by the filter's text. So `orders.eu` goes to
//! the broker as `*.eu`, which matches the same messages of a stream of `orders.>`.

use crate::broker::resources::{ConsumerConfig, STATED_FILTERS, StreamConfig};
use crate::config::Retention;
use crate::model::subject;

/// The first nats-server known not to skip a consumer's other subjects when one is purged.
const PURGES_SAFELY: [u64; 3] = [2, 15, 1];

pub fn skips_on_purge(version: &str) -> bool {
    is_before(version, PURGES_SAFELY)
}

pub(super) fn is_before(version: &str, other: [u64; 3]) -> bool {
    version.split(['.', '-']).map_while(|number| number.parse::<u64>().ok()).lt(other)
}

pub fn is_exposed(filters: usize, stream: &StreamConfig, version: &str) -> bool {
    filters > 1 && skips_on_purge(version) && !stream.is_on("deny_purge")
}

/// Whether the wider filters would match no other subject of the stream. If it gains one later, hosts
/// ack those messages unseen, which on a work queue would delete another's jobs.
pub fn is_possible(filters: &[impl AsRef<str>], stream: &StreamConfig) -> bool {
    let wide: Vec<String> = filters.iter().map(|filter| subject::widen(filter.as_ref())).collect();
    let is_exact = |(at, filter): (usize, &String)| {
        let mut matched = stream.subjects.iter().filter_map(|it| subject::intersection(it, filter));
        filter.starts_with("*.")
            && matched.all(|matched| subject::covers(filters[at].as_ref(), &matched))
            && !subject::any_overlap(&[filter], &wide[..at])
    };
    !stream.is_fed()
        && stream.retention != Retention::Workqueue
        && wide.iter().enumerate().all(is_exact)
}

impl ConsumerConfig {
    pub(super) fn widen_if_exposed(&mut self, stream: &StreamConfig, version: &str) {
        let filters = self.filters();
        if is_exposed(filters.len(), stream, version) && is_possible(&filters, stream) {
            self.filter_subjects = filters.iter().map(|filter| subject::widen(filter)).collect();
            self.metadata.insert(STATED_FILTERS.into(), filters.join(" "));
        }
    }

    pub(super) fn take_filters_of(&mut self, other: &Self) {
        self.filter_subject.clone_from(&other.filter_subject);
        self.filter_subjects.clone_from(&other.filter_subjects);
        match other.metadata.get(STATED_FILTERS) {
            Some(stated) => self.metadata.insert(STATED_FILTERS.into(), stated.clone()),
            None => self.metadata.remove(STATED_FILTERS),
        };
    }

    /// One of these filters that takes in what the consumer's hosts now ack unseen.
    pub(super) fn first_unwanted<'a>(&self, filters: &'a [String]) -> Option<&'a String> {
        let (stated, wide) = (self.filters(), self.widened_filters()?);
        filters.iter().find(|filter| {
            let mut matched = wide.iter().filter_map(|it| subject::intersection(it, filter));
            matched.any(|matched| !subject::any_covers(&stated, &matched))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(["2.10.27", "2.14.12", "2.15.0", "2.15.0-RC.1"].into_iter().all(skips_on_purge));
        assert!(!["2.15.1", "2.15.10", "2.16.0-dev", "3.0.0"].into_iter().any(skips_on_purge));
    }

    #[test]
    fn filters_are_widened_only_where_they_match_the_same_subjects() {
        for (stored, filters, expected) in [
            ("a.>", ["a.x", "a.y.>"], true),
            ("a.x b.y", ["a.x", "b.y"], true),
            ("$KV.b.>", ["$KV.b.x", "$KV.b.y"], true),
            ("a.> b.>", ["a.x", "a.y"], false),
            ("a.x b.x", ["a.x", "b.x"], false),
            ("*.*", ["a.x", "a.y"], false),
            ("a a.x", ["a", "a.x"], false),
        ] {
            let subjects = stored.split(' ').map(String::from).collect();
            let stream = StreamConfig { subjects, ..StreamConfig::default() };
            assert_eq!(is_possible(&filters, &stream), expected, "{filters:?} of {stored}");
        }
    }
}

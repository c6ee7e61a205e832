//! What one active host needs to keep order: a line for each key, and proof that nothing is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::model::{Id, Ticket};

/// Messages without the key share one line.
pub type LineKey = Option<Id>;

#[derive(Default)]
pub struct Lines {
    lines: BTreeMap<LineKey, Line>,
    /// Lines that have a message waiting and none under way.
    free: BTreeSet<LineKey>,
}

#[derive(Default)]
struct Line {
    is_busy: bool,
    waiting: BTreeSet<Ticket>,
}

impl Lines {
    /// Returns whether the message has others ahead of it.
    pub fn join(&mut self, key: LineKey, ticket: Ticket) -> bool {
        let line = self.lines.entry(key).or_default();
        line.waiting.insert(ticket);
        if !line.is_busy {
            self.free.insert(key);
        }
        line.is_busy || line.waiting.len() > 1
    }

    /// The oldest message of some free line, which is then busy.
    pub fn next(&mut self) -> Option<Ticket> {
        let line = self.lines.get_mut(&self.free.pop_first()?)?;
        line.is_busy = true;
        line.waiting.pop_first()
    }

    pub fn finished(&mut self, key: LineKey) {
        match self.lines.get_mut(&key) {
            Some(line) if !line.waiting.is_empty() => {
                line.is_busy = false;
                self.free.insert(key);
            }
            _ => _ = self.lines.remove(&key),
        }
    }
}

/// After a takeover or a lost delivery, newer messages can arrive before older pending ones. So the
/// host is in doubt until it holds as many as the broker has pending.
pub struct Completeness {
    doubt: Option<Doubt>,
    last_delivery: Option<u64>,
    /// When a delivery that was lost will have come again.
    lost_until: Option<Instant>,
}

struct Doubt {
    began: Instant,
    /// Only a count that was asked for after this settles it.
    renewed: Instant,
}

impl Completeness {
    pub fn in_doubt(now: Instant) -> Self {
        Self {
            doubt: Some(Doubt { began: now, renewed: now }),
            last_delivery: None,
            lost_until: None,
        }
    }

    pub fn doubted_since(&self) -> Option<Instant> {
        self.doubt.as_ref().map(|doubt| doubt.began)
    }

    pub fn doubt(&mut self, now: Instant) {
        self.doubt = Some(Doubt { began: self.doubted_since().unwrap_or(now), renewed: now });
    }

    /// The host has handed everything back, so deliveries that it misses from now on are not lost.
    pub fn start_over(&mut self, now: Instant) {
        (self.last_delivery, self.lost_until) = (None, None);
        self.doubt(now);
    }

    /// A gap in the consumer's numbers is a delivery that went elsewhere, or nowhere. A count alone
    /// would miss it if the broker has meanwhile deleted a message that the host holds.
    pub fn delivered(&mut self, number: u64, ack_wait: Duration, now: Instant) {
        let last = self.last_delivery.replace(number);
        if last.is_some_and(|last| number.saturating_sub(last) > 1) {
            self.lost_until = Some(now + ack_wait + ack_wait / 4);
        }
        if last.is_none_or(|last| last.saturating_add(1) != number) {
            self.doubt(now);
        }
    }

    /// At some time after `asked_at`, the consumer had made `deliveries`, and `is_all_held` tells
    /// whether the host holds what was pending then.
    pub fn counted(
        &mut self,
        asked_at: Instant,
        deliveries: u64,
        is_all_held: impl FnOnce() -> bool,
    ) {
        let is_late_enough =
            |doubt: &Doubt| Some(asked_at) >= self.lost_until.max(Some(doubt.renewed));
        if self.doubt.take_if(|doubt| is_late_enough(doubt) && is_all_held()).is_some() {
            self.last_delivery.get_or_insert(deliveries);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_adds_up_does_not_excuse_a_skipped_delivery() {
        let (start, ack_wait) = (Instant::now(), Duration::from_secs(30));
        let mut completeness = Completeness::in_doubt(start);
        completeness.counted(start, 8, || true);
        assert_eq!(completeness.doubted_since(), None);

        completeness.delivered(10, ack_wait, start);
        completeness.counted(start + ack_wait / 2, 10, || true);
        assert_eq!(completeness.doubted_since(), Some(start));
        completeness.counted(start + 2 * ack_wait, 11, || true);
        assert_eq!(completeness.doubted_since(), None);
    }
}

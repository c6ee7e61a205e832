//! Counts the messages that the stream deleted before it had delivered them.
//!
//! The broker announces none of these, so the count comes from one snapshot and the next. Where every
//! message of the stream is the pipeline's, it is the sequences that the consumer has passed less
//! those that it delivered, and while it rests also the holes ahead of it. Where others share the stream,
//! only what was seen in the backlog is certain.

use std::collections::VecDeque;

use crate::model::{ConsumerSnapshot, Share, StreamSnapshot, Undelivered};

const MAX_REDELIVERIES: usize = 1 << 16;

#[derive(Default)]
pub struct Backlog {
    last: Option<Mark>,
    /// An earlier snapshot, whose backlog is followed until it has been delivered or deleted.
    followed: Mark,
    /// How many of that backlog have been counted.
    counted: u64,
    /// Holes ahead of the consumer that have been counted, or that were there when the count began.
    known_holes: u64,
    /// How many more there may have been then, hidden by messages that came between the two readings.
    hidden_holes: u64,
    /// Messages that left the backlog by the last snapshot, and whose holes had yet to be counted.
    vanished: u64,
    /// The numbers of the redeliveries to this host that no snapshot has covered yet.
    redeliveries: VecDeque<u64>,
    /// Redeliveries that the last snapshot showed, and that had not come to this host by then.
    unmatched: u64,
    /// How far the count had come for an earlier consumer.
    counted_to: u64,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    deliveries: u64,
    /// Everything up to this sequence has been delivered, skipped or deleted.
    passed: u64,
    last_sequence: u64,
    backlog: u64,
    gaps: Option<u64>,
}

impl Mark {
    /// Sequences ahead of the consumer that are not in its backlog.
    fn holes(&self) -> u64 {
        self.last_sequence.saturating_sub(self.passed) - self.backlog
    }
}

impl Backlog {
    /// For a consumer that was made again, which may start before what has been counted.
    pub fn restart(&mut self) {
        let counted_to = self.last.map_or(self.counted_to, |last| last.passed);
        *self = Self { counted_to, known_holes: self.known_holes, ..Self::default() };
    }

    pub fn on_redelivery(&mut self, number: u64) {
        if self.redeliveries.len() < MAX_REDELIVERIES {
            self.redeliveries.push_back(number);
        }
    }

    /// What has been deleted since the last snapshot. `consumer` was read after `stream`.
    pub fn count(&mut self, stream: &StreamSnapshot, consumer: &ConsumerSnapshot) -> Undelivered {
        let gone_to = stream.first_sequence.saturating_sub(1);
        let passed = consumer.reached.max(gone_to);
        let ahead = stream.last_sequence.saturating_sub(passed);
        let now = Mark {
            deliveries: consumer.deliveries,
            passed,
            last_sequence: stream.last_sequence,
            backlog: consumer.backlog.min(ahead),
            gaps: stream.gaps,
        };
        let overtaken = passed - consumer.reached;
        let Some(last) = self.last.replace(now) else {
            let counted_before = self.known_holes.saturating_sub(now.holes());
            self.begin(now);
            return match stream.share {
                _ if stream.drops_unwanted => Undelivered::default(),
                // A pull that its host has left behind moves the consumer on, and delivers nothing.
                Share::All => {
                    let from = consumer.rested_at.unwrap_or(consumer.reached).max(self.counted_to);
                    let certain = passed.saturating_sub(from).saturating_sub(counted_before);
                    Undelivered { certain, possible: 0 }
                }
                _ if consumer.backlog > 0 => Undelivered { certain: 0, possible: overtaken },
                _ => Undelivered::default(),
            };
        };
        if now.deliveries < last.deliveries || now.passed < last.passed {
            // A server that was killed has forgotten its latest deliveries.
            self.begin(now);
            return Undelivered::default();
        }
        let skipped = self.skipped(last, now);
        // With replicas, deliveries show in the backlog before they show in their own count.
        let is_at_rest = now.deliveries == last.deliveries;
        let shrinkage = if is_at_rest { last.backlog.saturating_sub(consumer.backlog) } else { 0 };
        if stream.share != Share::Part {
            self.follow(now);
            let holes = if is_at_rest { holes_in_both(last, now, consumer.backlog) } else { 0 };
            let lost = self.less_known_holes(skipped, holes, last, now);
            if stream.share == Share::All {
                return Undelivered { certain: lost, possible: 0 };
            }
            // Another subject's messages may have come and gone between two snapshots.
            let seen = last.backlog.saturating_sub(last.last_sequence.saturating_sub(now.passed));
            let seen = seen.saturating_sub(now.deliveries - last.deliveries).max(shrinkage);
            let certain = (seen + std::mem::take(&mut self.vanished)).min(lost);
            self.vanished = seen - certain.min(seen);
            return Undelivered { certain, possible: lost - certain };
        }
        self.note_holes(now);
        let new_gaps = now.gaps.zip(last.gaps).map_or(0, |(now, then)| now.saturating_sub(then));
        let from_middle = shrinkage.min(new_gaps);
        self.followed.backlog = self.followed.backlog.saturating_sub(from_middle);
        let followed_to = self.followed.last_sequence.max(last.passed);
        let certain = from_middle + self.missing_from_followed(now, gone_to);
        let is_behind = overtaken > 0 && consumer.backlog > 0 && stream.has_limits;
        let unseen = gone_to.saturating_sub(followed_to).min(skipped);
        Undelivered { certain, possible: if is_behind { unseen } else { 0 } }
    }

    fn begin(&mut self, now: Mark) {
        self.follow(now);
        self.note_holes(now);
    }

    /// The holes that are there now may never have been the pipeline's messages.
    fn note_holes(&mut self, now: Mark) {
        self.known_holes = now.holes();
        self.hidden_holes = if now.holes() > 0 || now.gaps > Some(0) { now.backlog } else { 0 };
    }

    /// How many are new among the sequences that the consumer has `skipped` and the `holes` ahead of it.
    fn less_known_holes(&mut self, skipped: u64, holes: u64, last: Mark, now: Mark) -> u64 {
        let arrivals = now.last_sequence.saturating_sub(last.last_sequence);
        let known = self.known_holes + std::mem::take(&mut self.hidden_holes).min(arrivals);
        let ahead = now.last_sequence.saturating_sub(now.passed);
        self.known_holes = known.saturating_sub(skipped).max(holes).min(ahead);
        // A redelivery has hidden the passing of these, and must not count them again when it comes.
        self.unmatched += known.saturating_sub(skipped).saturating_sub(ahead);
        (skipped + holes).saturating_sub(known)
    }

    /// Sequences passed with no delivery. A redelivery to another host hides one of them.
    fn skipped(&mut self, last: Mark, now: Mark) -> u64 {
        let mut covered = |to: u64| {
            let count = self.redeliveries.iter().take_while(|number| **number <= to).count();
            self.redeliveries.drain(..count).count() as u64
        };
        let (late, timely) = (covered(last.deliveries), covered(now.deliveries));
        let first_deliveries = (now.deliveries - last.deliveries).saturating_sub(timely);
        let passed = now.passed - last.passed;
        let unmatched =
            std::mem::replace(&mut self.unmatched, first_deliveries.saturating_sub(passed));
        passed.saturating_sub(first_deliveries) + late.saturating_sub(unmatched)
    }

    fn missing_from_followed(&mut self, now: Mark, gone_to: u64) -> u64 {
        let then = self.followed;
        let undelivered =
            then.backlog.saturating_sub(now.deliveries.saturating_sub(then.deliveries));
        let is_all_gone = gone_to >= then.last_sequence;
        let waiting = if is_all_gone { 0 } else { now.backlog };
        let missing = undelivered.saturating_sub(waiting).min(gone_to.saturating_sub(then.passed));
        let more = missing.saturating_sub(self.counted);
        self.counted += more;
        if is_all_gone || undelivered <= self.counted {
            self.follow(now);
        }
        more
    }

    fn follow(&mut self, mark: Mark) {
        self.followed = mark;
        self.counted = 0;
    }
}

/// Holes that two snapshots agree on. A consumer hears of a message a little after its stream has
/// stored it, so one snapshot alone can show a hole where there is none.
fn holes_in_both(last: Mark, now: Mark, backlog: u64) -> u64 {
    let since = last.last_sequence.saturating_sub(now.passed).saturating_sub(backlog);
    since.min(last.holes()).min(now.gaps.unwrap_or(u64::MAX))
}

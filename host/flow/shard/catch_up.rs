//! Proves that the active host holds every pending message.
//!
//! After a takeover or a lost delivery, newer messages can arrive before older pending ones. It is
//! not enough to hold as many as the broker has pending: the host may hold one that has been settled
//! since, and lack another. So there are two proofs.
//!
//! - The host saw how many were pending before its first pull. It has since had every delivery, by
//!   their numbers, and that many of them were redeliveries.
//! - It holds as many as are pending, and has pulled for long enough that any it missed has come again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::model::ConsumerSnapshot;

pub struct CatchUp {
    /// The number of the last delivery.
    last_number: u64,
    /// How far the consumer had come in its stream by then.
    reached: u64,
    is_pulling: bool,
    /// At most this many that the broker counts as pending have been deleted.
    deleted: u64,
    /// `None` once it has caught up.
    behind: Option<Behind>,
}

struct Behind {
    since: Instant,
    /// For the first proof.
    owed: Option<Owed>,
    /// For the second: only a snapshot that is asked for after this counts.
    count_from: Instant,
    /// False if no delivery is known to be missing, and the count only has to show lost acks.
    awaits_redelivery: bool,
}

struct Owed {
    pending: u64,
    /// They all have this sequence or a lower one.
    reached: u64,
    received: BTreeSet<u64>,
}

/// By then the broker has delivered again whatever nobody renews.
fn redelivered_by(now: Instant, ack_wait: Duration) -> Instant {
    now + ack_wait + ack_wait / 4
}

impl CatchUp {
    pub fn new(now: Instant) -> Self {
        let mut catch_up =
            Self { last_number: 0, reached: 0, is_pulling: false, deleted: 0, behind: None };
        catch_up.require(now);
        catch_up
    }

    pub fn since(&self) -> Option<Instant> {
        self.behind.as_ref().map(|behind| behind.since)
    }

    /// The number of the last delivery, unless an earlier one may be missing.
    pub fn has_all_up_to(&self) -> Option<u64> {
        self.behind.is_none().then_some(self.last_number)
    }

    /// Whether the message with this sequence is finished, unless the host holds it.
    pub fn has_passed(&self, sequence: u64) -> bool {
        self.behind.is_none() && sequence <= self.reached
    }

    /// The host has had no delivery since this snapshot was taken.
    pub fn begin(&mut self, consumer: &ConsumerSnapshot, now: Instant) {
        let (pending, reached) = (consumer.pending, consumer.reached);
        (self.last_number, self.reached) = (consumer.deliveries, reached);
        self.behind = (pending > 0).then(|| Behind {
            since: now,
            owed: Some(Owed { pending, reached, received: BTreeSet::new() }),
            count_from: redelivered_by(now, consumer.ack_wait),
            awaits_redelivery: true,
        });
    }

    /// The consumer was made again. What the host lacked is not pending with the new one, but must
    /// still come before what it holds.
    pub fn begin_again(&mut self, consumer: &ConsumerSnapshot, now: Instant) {
        let since = self.since();
        self.begin(consumer, now);
        if let Some(since) = since {
            let count_from = redelivered_by(now, consumer.ack_wait);
            self.behind = Some(Behind { since, owed: None, count_from, awaits_redelivery: true });
        }
    }

    pub fn require(&mut self, now: Instant) {
        let new = Behind { since: now, owed: None, count_from: now, awaits_redelivery: false };
        let behind = self.behind.get_or_insert(new);
        behind.count_from = behind.count_from.max(now);
    }

    /// What is due cannot reach a host that has no pull open, so that time does not count as waited.
    pub fn note_pulling(&mut self, is_pulling: bool, now: Instant, ack_wait: Duration) {
        let was_pulling = std::mem::replace(&mut self.is_pulling, is_pulling);
        let waiting = self.behind.as_mut().filter(|behind| behind.awaits_redelivery);
        if let Some(behind) = waiting.filter(|_| !(was_pulling && is_pulling)) {
            behind.count_from = behind.count_from.max(now + ack_wait / 4);
        }
    }

    pub fn excuse(&mut self, deleted: u64) {
        self.deleted = deleted;
    }

    pub fn on_delivery(&mut self, sequence: u64, number: u64, ack_wait: Duration, now: Instant) {
        self.reached = self.reached.max(sequence);
        let expected = std::mem::replace(&mut self.last_number, number).saturating_add(1);
        if number != expected {
            // A delivery went elsewhere or nowhere, or the consumer has lost some of its state.
            self.reached = sequence;
            let since = self.since().unwrap_or(now);
            let count_from = redelivered_by(now, ack_wait);
            self.behind = Some(Behind { since, owed: None, count_from, awaits_redelivery: true });
        }
        self.behind.take_if(|behind| {
            behind.owed.as_mut().filter(|owed| sequence <= owed.reached).is_some_and(|owed| {
                owed.received.insert(sequence);
                owed.received.len() as u64 >= owed.pending
            })
        });
    }

    /// `held` counts the messages that the host holds between the consumer's floor and its reach.
    pub fn on_consumer_info(
        &mut self,
        consumer: &ConsumerSnapshot,
        asked_at: Instant,
        held: impl FnOnce() -> u64,
    ) {
        if self.behind.is_some() {
            self.reached = self.reached.min(consumer.reached);
        }
        // With nothing pending and no delivery since, nothing can be missing.
        let is_clear = consumer.pending == 0
            && consumer.deliveries == self.last_number
            && (consumer.deliveries > 0 || consumer.backlog == 0);
        self.behind.take_if(|behind| {
            let has_waited =
                asked_at >= behind.count_from && (self.is_pulling || !behind.awaits_redelivery);
            is_clear && asked_at >= behind.since
                || has_waited && held() + self.deleted >= consumer.pending
        });
        if self.behind.is_none() {
            self.deleted = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACK_WAIT: Duration = Duration::from_secs(30);

    fn consumer(pending: u64, deliveries: u64) -> ConsumerSnapshot {
        ConsumerSnapshot {
            pending,
            deliveries,
            reached: 8,
            ack_wait: ACK_WAIT,
            ..Default::default()
        }
    }

    #[test]
    fn the_redelivery_of_all_that_was_pending_is_proof_at_once() {
        let (now, mut catch_up) = (Instant::now(), CatchUp::new(Instant::now()));
        catch_up.begin(&consumer(2, 8), now);
        for (sequence, number) in [(9, 9), (7, 10), (7, 11)] {
            catch_up.on_delivery(sequence, number, ACK_WAIT, now);
            assert_eq!(catch_up.since(), Some(now));
        }
        catch_up.on_delivery(3, 12, ACK_WAIT, now);
        assert_eq!(catch_up.since(), None);
    }

    #[test]
    fn a_count_that_comes_out_right_by_accident_is_no_proof() {
        let (now, mut catch_up) = (Instant::now(), CatchUp::new(Instant::now()));
        catch_up.begin(&consumer(2, 8), now);
        catch_up.note_pulling(true, now, ACK_WAIT);
        catch_up.on_delivery(7, 9, ACK_WAIT, now);
        // The old leader's late ack has settled message 7, and message 3 is still missing.
        catch_up.on_consumer_info(&consumer(1, 9), now + ACK_WAIT / 2, || 1);
        assert_eq!(catch_up.since(), Some(now));
        catch_up.on_consumer_info(&consumer(1, 9), now + 2 * ACK_WAIT, || 1);
        assert_eq!(catch_up.since(), None);
    }

    #[test]
    fn a_count_that_adds_up_does_not_excuse_a_skipped_delivery() {
        let (now, mut catch_up) = (Instant::now(), CatchUp::new(Instant::now()));
        catch_up.begin(&consumer(0, 8), now);
        catch_up.note_pulling(true, now, ACK_WAIT);
        catch_up.on_delivery(10, 10, ACK_WAIT, now);
        catch_up.on_consumer_info(&consumer(1, 10), now + ACK_WAIT / 2, || 1);
        assert_eq!(catch_up.since(), Some(now));
    }
}

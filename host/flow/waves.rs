//! Holds messages back until the pipeline has read all that its stream had when they came.
//!
//! A timer that has fired waits so, since a message that cancels it may be in that backlog. So does a
//! replay whose key's record names a message that this host has yet to get.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::held::{Kind, Slot, State};
use super::shard::Phase;
use super::{Depth, Flow};
use crate::model::{ConsumerSnapshot, StreamSnapshot};

/// A wave that is older is behind a backlog, and usual snapshots will do.
const URGENT_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Waves {
    /// What has come since the last snapshot was asked for, and when.
    newcomers: VecDeque<(Slot, Instant)>,
    waves: VecDeque<Wave>,
}

struct Wave {
    slots: Vec<Slot>,
    since: Instant,
    last_sequence: u64,
    /// Once the consumer has come that far: the number of a delivery by which it had.
    delivery: Option<u64>,
}

impl Waves {
    /// The consumer had delivered all that it ever will of the sequences up to this one.
    pub fn note_delivered(&mut self, sequence: u64, consumer: &ConsumerSnapshot) {
        for wave in self.waves.iter_mut().take_while(|wave| wave.last_sequence <= sequence) {
            // The last delivery may have gone to another host, which has settled it.
            let is_settled = consumer.pending == 0 || consumer.floor >= wave.last_sequence;
            let delivery = if is_settled { 0 } else { consumer.deliveries };
            // A consumer that is made again counts from 0.
            wave.delivery = Some(wave.delivery.unwrap_or(u64::MAX).min(delivery));
        }
    }
}

impl Flow {
    pub(super) fn join_wave(&mut self, slot: Slot) {
        self.held.set_state(slot, State::Behind);
        self.waves.newcomers.push_back((slot, self.port.now));
    }

    /// Does nothing to a message that is in no wave.
    pub(super) fn leave_wave(&mut self, slot: Slot) {
        if self.held.get(slot).is_some_and(|it| it.state() == State::Behind && it.tie.is_none()) {
            self.proceed(slot);
        }
    }

    /// `consumer` was read after `stream`, and both after `asked_at`.
    pub(super) fn follow_waves(
        &mut self,
        stream: &StreamSnapshot,
        consumer: &ConsumerSnapshot,
        asked_at: Instant,
    ) {
        let (waves, last_sequence) = (&mut self.waves, stream.last_sequence);
        // A stream that is made again counts from 0.
        waves
            .waves
            .iter_mut()
            .for_each(|it| it.last_sequence = it.last_sequence.min(last_sequence));
        let count = waves.newcomers.partition_point(|(_, at)| *at <= asked_at);
        if count > 0 {
            let slots = waves.newcomers.drain(..count).map(|(slot, _)| slot).collect();
            waves.waves.push_back(Wave { slots, since: asked_at, last_sequence, delivery: None });
        }
        waves.note_delivered(consumer.reached, consumer);
        let awaits_end = self.shard.order.as_keys().is_some_and(|keys| keys.awaits_end());
        let is_open = waves.waves.back().is_some_and(|wave| wave.last_sequence > consumer.reached);
        if consumer.backlog == 0 && (is_open || awaits_end) {
            self.look_for_the_end(consumer, last_sequence);
        }
    }

    /// Lets messages join their keys' queues, behind all that the host has by now.
    pub(super) fn release_waves(&mut self) {
        let (now, waves) = (self.port.now, &mut self.waves);
        if waves.newcomers.is_empty() && waves.waves.is_empty() {
            return;
        }
        // They have all been handed back.
        if self.held.count(&[Kind::Behind]) == 0 {
            waves.newcomers.clear();
            return waves.waves.clear();
        }
        let is_urgent = |wave: &Wave| wave.delivery.is_none() && now < wave.since + URGENT_FOR;
        if !waves.newcomers.is_empty() || waves.waves.back().is_some_and(is_urgent) {
            self.refresher.request(Depth::Quick);
        }
        let may_release = self.shard.phase == Phase::Running;
        let received = self.shard.ownership.catch_up().and_then(|it| it.has_all_up_to());
        let is_over =
            |wave: &mut Wave| may_release && wave.delivery.is_some() && wave.delivery <= received;
        while let Some(wave) = self.waves.waves.pop_front_if(is_over) {
            wave.slots.into_iter().for_each(|slot| self.leave_wave(slot));
        }
    }
}

//! Messages that share a copy, and so an ack.

use std::ops::RangeInclusive;

use super::partitions::partitioned;
use super::*;
use crate::config::Ack;
use crate::flow::ControlKey;
use crate::flow::simulation::broker::MAX_PAYLOAD;
use crate::flow::simulation::consumer::Consumer;
use crate::flow::simulation::partitions::consumer_of;
use crate::flow::simulation::world::Sabotage;
use crate::model::Source;
use crate::stored::progress::Progress;

impl World {
    /// Small ones, with the keys from 1 to 5 in turn.
    fn send_small(&mut self, kind: Kind, count: u16) {
        for number in 0..count {
            let key = if kind == Kind::Healthy { 1 + number % 5 } else { 0 };
            let index = self.publish(kind, key, 0, false);
            self.broker.account.items[index].bytes = 10;
        }
    }

    /// Whether each of these keys' messages has run, and the last runs were in order.
    fn ends_in_order(&self, mut keys: RangeInclusive<u16>) -> bool {
        let own = |key| self.items().iter().filter(move |item| item.key == key);
        keys.all(|key| {
            own(key).all(Item::has_outputs) && own(key).is_sorted_by_key(|it| it.calls.last())
        })
    }

    /// Its consumer is deleted, and the next has this `max_ack_pending`. Returns the usual one.
    fn remake_partition(&mut self, max_ack_pending: usize) -> usize {
        let (broker, mut new) =
            (&mut self.broker, Consumer::new(Source::Stream, Ack::Explicit, max_ack_pending));
        new.created = broker.now;
        (0..2).for_each(|host| broker.account.disturb(host, broker.now + 60 * SECOND));
        std::mem::replace(&mut broker.consumers[consumer_of(0)], new).max_ack_pending
    }

    fn owner(&self) -> usize {
        self.shares().iter().position(|it| !it.is_empty()).unwrap()
    }

    fn lingering(&self) -> u64 {
        let record = &self.broker.control[&ControlKey::PartitionHandBacks(0)];
        Progress::in_record(&record.value).unwrap().lingering
    }
}

/// One partition, in whose first pack a message waits for a retry.
fn behind_a_retry(seed: u64, settings: &str) -> World {
    let mut world = partitioned(seed, 2, 1, &format!("{SLOW_RETRIES}ack_wait = '2s'\n{settings}"));
    world.longest_call = Duration::from_millis(5);
    world.run_until_shared(&[1]);
    world.run_for(SECOND).unwrap();
    world.send_small(Kind::Healthy, 3);
    world.send_small(Kind::Poison, 1);
    world.send_small(Kind::Healthy, 120);
    world
}

#[test]
fn what_runs_again_after_a_crash_leaves_each_key_at_its_last_message() {
    let ends_in_order = |seed, sabotage| {
        let mut world = behind_a_retry(seed, "");
        world.sabotage = sabotage;
        world.run_for(SECOND / 25 * seed as u32).unwrap();
        world.end(Fault::Crash(world.owner()), world.owner()).unwrap();
        world.run_for(8 * SECOND).unwrap();
        assert!(world.broker.queue.packed > 100);
        world.ends_in_order(1..=5)
    };
    assert_eq!((0..16).find(|seed| !ends_in_order(*seed, None)), None);
    assert!(!ends_in_order(15, Some(Sabotage::LoseRecords)));
}

#[test]
fn a_retry_holds_up_only_its_own_pack_and_keeps_its_attempts() -> Outcome {
    let mut world = behind_a_retry(0, "");
    world.run_for(3 * SECOND)?;
    let pending = Vec::from_iter(world.broker.partitions.values().flat_map(|it| it.values()));
    assert_eq!((pending.len(), world.lingering() + 1), (1, pending[0].len() as u64));
    assert!(world.lingering() > 0);
    // Each new owner tries at once.
    for _ in 0..2 {
        world.strike_and_run(Fault::Stop(world.owner(), Stop::Shutdown), 6)?;
    }
    let mut expected = vec![1; 124];
    expected[3] = 3;
    assert_eq!((world.calls(), world.items()[3].letters.len()), (expected, 1));
    assert_eq!(world.lingering(), 0);
    world.drain()
}

#[test]
fn a_takeover_opens_no_more_than_may_be_pending_or_than_its_progress_can_list() -> Outcome {
    for (max_ack_pending, most) in [(64, 64), (400, MAX_PAYLOAD / 32 - 32)] {
        let mut world = behind_a_retry(0, &format!("max_ack_pending = {max_ack_pending}"));
        world.send_small(Kind::Poison, 1_000);
        world.run_for(3 * SECOND)?;
        world.end(Fault::Crash(world.owner()), world.owner())?;
        world.run_for(12 * SECOND)?;
        let held = world.statuses().map(|status| status.held.messages).sum::<usize>();
        let packs = world.broker.queue.stored.len();
        assert!((most..=most + 31 + packs).contains(&held), "{held} of {packs} packs");
        let (kind, text) = world.blocker().unwrap();
        assert!(
            kind == BlockerKind::MaxAckPending && text.contains(&format!("({most})")),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn a_host_that_stops_after_its_consumer_was_deleted_stores_what_it_finished() -> Outcome {
    // The new consumer delivers no pack again, or only some, so not all can be handed back.
    for redelivered in 0..4 {
        let mut world = behind_a_retry(0, "");
        world.longest_call = SECOND / 2;
        world.run_for(SECOND / 2)?;
        let most = world.remake_partition(redelivered);
        world.run_for(2 * SECOND)?;
        world.end(Fault::Stop(world.owner(), Stop::Shutdown), world.owner())?;
        world.broker.consumers[consumer_of(0)].max_ack_pending = most;
        world.run_for(30 * SECOND)?;
        assert!(world.items().iter().filter(|it| it.key > 0).all(|it| it.calls.len() == 1));
    }
    Ok(())
}

#[test]
fn a_pause_after_its_consumer_was_deleted_loses_no_member() -> Outcome {
    let mut world = behind_a_retry(0, "max_ack_pending = 64");
    world.run_for(SECOND)?;
    // Key 0 keeps later packs unopened until its retries are over. Key 6 is stuck for longer.
    for number in 0..100 {
        let (kind, key) = if number < 8 { (Kind::Poison, 6) } else { (Kind::Healthy, 0) };
        let index = world.publish(kind, key, 0, false);
        world.broker.account.items[index].bytes = 10;
    }
    world.run_for(SECOND)?;
    world.remake_partition(64);
    world.run_for(2 * SECOND)?;
    world.strike_and_run(Fault::Pause(true), 3)?;
    world.strike(Fault::Pause(false));
    for _ in 0..100 {
        world.run_for(10 * SECOND)?;
        let is_queued =
            |index| world.broker.partitions[&consumer_of(0)].values().any(|it| it.contains(&index));
        let is_open = |it: &Item| !it.has_outputs() && it.letters.is_empty();
        assert!((0..224).all(|index| is_queued(index) || !is_open(&world.items()[index])));
    }
    Ok(())
}

#[test]
fn a_parked_key_never_gets_ahead_of_a_member_that_would_run_again() -> Outcome {
    for step in 0..16 {
        let mut world = behind_a_retry(step.into(), "per_key.max_waiting = 4");
        world.broker.parking.slow.insert(3, 2 * SECOND);
        world.run_for(SECOND)?;
        world.broker.parking.slow.clear();
        assert!(world.broker.queue.packed > 100);
        assert!(world.statuses().any(|it| it.keys.as_ref().is_some_and(|it| it.parked > Some(0))));
        world.run_for(SECOND + SECOND / 40 * step)?;
        world.end(Fault::Crash(world.owner()), world.owner())?;
        world.run_for(8 * SECOND)?;
        assert!(world.ends_in_order(1..=5), "step {step}");
    }
    Ok(())
}

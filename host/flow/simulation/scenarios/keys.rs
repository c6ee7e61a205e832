//! `per_key`: keys that are slow, down, paused or many, beside a healthy one.

use super::*;
use crate::flow::simulation::parking::KeyFault;
use crate::model::{Holdup, KeysStatus};

const HEALTHY: u16 = 9;

fn keyed(hosts: usize, per_key: &str, more: &str) -> World {
    let mut world =
        world(0, hosts, &format!("per_key = {{ key = 'subject:2', {per_key} }}\n{more}"));
    world.longest_latency = SECOND / 500;
    world.longest_call = SECOND / 100;
    world
}

impl World {
    fn flood(&mut self, key: u16, count: usize) {
        (0..count).for_each(|_| _ = self.publish(Kind::Healthy, key, 0, false));
    }

    fn keys(&self) -> KeysStatus {
        KeysStatus::merge(self.statuses().filter_map(|status| status.keys.as_deref()))
    }

    fn calls_of(&self, key: u16) -> Vec<Duration> {
        let own = self.items().iter().filter(|item| item.key == key);
        let mut times = Vec::from_iter(own.flat_map(|item| item.calls.clone()));
        times.sort_unstable();
        times
    }

    fn handles_a_healthy_key_at_once(&mut self) -> Outcome {
        let index = self.publish(Kind::Healthy, HEALTHY, 0, false);
        self.run_for(SECOND / 5)?;
        assert!(self.items()[index].has_outputs());
        Ok(())
    }
}

#[test]
fn a_slow_a_dead_and_a_paused_key_delay_no_other() -> Outcome {
    for order in ["", ORDERED] {
        let mut world = keyed(2, "max_waiting = 20", &format!("max_ack_pending = 200\n{order}"));
        world.broker.parking.slow.insert(0, 15 * SECOND);
        world.strike(Fault::Key(KeyFault::Down(1, true)));
        world.strike_and_run(Fault::Key(KeyFault::Pause(2, true)), 1)?;
        (0..3).for_each(|key| world.flood(key, 300 + 10 * usize::from(key)));
        world.run_for(10 * SECOND)?;
        world.handles_a_healthy_key_at_once()?;
        let named = world.keys().waiting_keys.into_iter().map(|it| (it.key.unwrap(), it.why));
        let expected =
            [("2", Holdup::Paused), ("1", Holdup::Unavailable), ("0", Holdup::Concurrency)];
        assert_eq!(Vec::from_iter(named), expected.map(|(key, why)| (key.to_owned(), why)));
        assert!(world.keys().parked > Some(900) && world.blocker().is_none());
        assert!(world.calls_of(2).is_empty() && world.calls_of(1).len() < 10);
        world.broker.parking.slow.clear();
        world.drain()?;
        assert!(world.items().iter().all(Item::has_outputs));
    }
    Ok(())
}

#[test]
fn each_keys_rate_is_even_and_fully_used_through_parking_and_a_handover() -> Outcome {
    let mut world = keyed(2, "rate = '5/s', max_waiting = 10", "");
    (0..3).for_each(|key| world.flood(key, 100));
    world.run_for(8 * SECOND)?;
    assert!(world.keys().waiting_keys.iter().all(|it| it.why == Holdup::Rate && it.parked > 0));
    world.strike(Fault::Stop(world.leader(), Stop::Shutdown));
    world.drain()?;
    for times in (0..3).map(|key| world.calls_of(key)) {
        let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        assert!(gaps.len() == 99 && gaps.iter().all(|gap| *gap >= SECOND / 5 - SECOND / 200));
        assert!(gaps.iter().filter(|gap| **gap > SECOND / 4).count() <= 1, "{gaps:?}");
    }
    Ok(())
}

#[test]
fn a_new_owner_with_no_keys_says_that_nothing_is_parked() -> Outcome {
    let mut world = keyed(2, "", "");
    world.strike_and_run(Fault::Stop(world.leader(), Stop::Shutdown), 20)?;
    assert_eq!(world.keys().parked, Some(0));
    Ok(())
}

#[test]
fn a_rate_outlives_an_empty_queue() -> Outcome {
    let mut world = keyed(1, "rate = '1/10s'", "");
    for _ in 0..2 {
        world.flood(0, 1);
        world.run_for(2 * SECOND)?;
    }
    world.drain()?;
    assert_eq!(world.calls_of(0)[1] - world.calls_of(0)[0], 10 * SECOND);
    Ok(())
}

#[test]
fn many_dead_keys_are_parked_whole_and_spend_no_attempt() -> Outcome {
    let more = "max_ack_pending = 40\nretry = { max_attempts = 2, max_unavailable_attempts = 2 }";
    let mut world = keyed(1, "", more);
    for key in 10..=250 {
        world.strike(Fault::Key(KeyFault::Down(key, true)));
        world.flood(key, 2);
    }
    world.run_for(40 * SECOND)?;
    world.handles_a_healthy_key_at_once()?;
    assert!(world.keys().parked_keys > 200 && world.blocker().is_none());
    world.drain()?;
    assert!(world.items().iter().all(Item::has_outputs));
    Ok(())
}

#[test]
fn messages_that_are_always_unavailable_do_not_stop_their_key() -> Outcome {
    let mut world = keyed(1, "concurrency = 1", "");
    world.send(Kind::Straggler(None), 3);
    world.send(Kind::Healthy, 20);
    world.run_for(60 * SECOND)?;
    assert!(world.items()[3..].iter().all(Item::has_outputs));
    world.drain()
}

#[test]
fn a_parked_message_keeps_its_attempts_through_handovers() -> Outcome {
    let retry = "retry = { initial_delay = '1m', max_attempts = 3 }";
    let mut world = keyed(2, "max_waiting = 2", &format!("{ORDERED}{retry}"));
    world.strike_and_run(Fault::Key(KeyFault::Pause(0, true)), 1)?;
    world.send(Kind::Poison, 1);
    world.send(Kind::Healthy, 10);
    world.run_for(SECOND)?;
    assert_eq!(world.keys().parked, Some(11));
    world.strike_and_run(Fault::Key(KeyFault::Pause(0, false)), 2)?;
    for _ in 0..2 {
        world.strike_and_run(Fault::Stop(world.leader(), Stop::Shutdown), 15)?;
    }
    assert_eq!((world.calls()[0], world.items()[0].letters.len()), (3, 1));
    world.drain()
}

#[test]
fn a_replay_goes_behind_its_keys_parked_messages() -> Outcome {
    let mut world = keyed(1, "max_waiting = 2", ORDERED);
    world.strike(Fault::Key(KeyFault::Down(0, true)));
    world.flood(0, 30);
    world.run_for(2 * SECOND)?;
    let replay = world.publish(Kind::Healthy, 0, 0, true);
    world.run_for(2 * SECOND)?;
    world.drain()?;
    assert_eq!(world.items()[replay].calls, [*world.calls_of(0).last().unwrap()]);
    Ok(())
}

#[test]
fn parked_messages_wait_for_earlier_ones_that_no_consumer_shows() -> Outcome {
    let add_partitions = |world: &mut World| {
        world.settings.pipeline.partitions = Some(2);
        world.broker.account.settings.partitions = Some(2);
    };
    let lag = |world: &mut World| {
        world.strike(Fault::RemakeConsumer);
        world.broker.consumers[DURABLE].lags_from = Some(1);
    };
    for hide in [add_partitions, lag] {
        let mut world =
            keyed(1, "max_waiting = 2", &format!("{ORDERED}state = true\nack_wait = '2s'"));
        world.strike(Fault::Key(KeyFault::Down(0, true)));
        world.flood(0, 30);
        world.run_for(3 * SECOND)?;
        assert!(world.keys().parked > Some(20) && world.keys().parked < Some(30));
        hide(&mut world);
        world.strike(Fault::Key(KeyFault::Down(0, false)));
        world.strike_and_run(Fault::Crash(0), 15)?;
        world.broker.consumers[DURABLE].lags_from = None;
        world.drain()?;
        assert_eq!(world.broker.stores.applied(0), Vec::from_iter(0..30));
    }
    Ok(())
}

#[test]
fn a_parked_replay_that_has_failed_does_not_run_again_after_a_crash() -> Outcome {
    let mut world = keyed(1, "max_waiting = 2", &format!("{ORDERED}state = true\nack_wait = '2s'"));
    (world.longest_call, world.longest_latency) = (SECOND / 5_000, SECOND / 5_000);
    world.strike(Fault::Key(KeyFault::Down(0, true)));
    world.flood(0, 6);
    world.run_for(2 * SECOND)?;
    let replay = world.publish(Kind::Rejected, 0, 0, true);
    world.run_for(2 * SECOND)?;
    world.flood(0, 3);
    world.run_for(2 * SECOND)?;
    world.strike(Fault::Key(KeyFault::Down(0, false)));
    while world.items()[replay + 1].applied.is_none() {
        world.run_for(SECOND / 10_000)?;
    }
    world.strike(Fault::Crash(0));
    world.drain()?;
    assert_eq!(world.calls()[replay], 1);
    Ok(())
}

#[test]
fn purged_pages_that_a_killed_server_brings_back_are_passed_over() -> Outcome {
    let mut world = keyed(1, "max_waiting = 2", &format!("{ORDERED}ack_wait = '2s'"));
    let park = |world: &mut World| {
        world.strike(Fault::Key(KeyFault::Down(0, true)));
        world.flood(0, 10);
        world.run_for(3 * SECOND)
    };
    park(&mut world)?;
    let mut purged = world.broker.parking.pages.clone();
    purged.values_mut().for_each(|(.., items)| items.clear());
    assert!(!purged.is_empty());
    world.settle_down()?;
    park(&mut world)?;
    world.broker.parking.pages.append(&mut purged);
    world.strike(Fault::Crash(0));
    world.drain()?;
    assert!(world.broker.parking.pages.is_empty());
    Ok(())
}

#[test]
fn a_full_stream_is_named_and_its_keys_still_run() -> Outcome {
    let mut world = keyed(1, "rate = '10/s', max_waiting = 5", "");
    world.strike(Fault::Key(KeyFault::Full(true)));
    world.flood(0, 100);
    world.run_for(5 * SECOND)?;
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Full);
    world.handles_a_healthy_key_at_once()?;
    world.run_for(10 * SECOND)?;
    assert!(world.items().iter().all(Item::has_outputs) && world.blocker().is_none());
    world.drain()
}

#[test]
fn a_key_with_steady_traffic_does_not_stay_parked() -> Outcome {
    let mut world = keyed(1, "rate = '20/s', max_waiting = 20", "");
    world.flood(0, 60);
    for _ in 0..150 {
        world.flood(0, 1);
        world.run_for(SECOND / 10)?;
    }
    assert!(world.broker.parking.copies > 50 && world.broker.parking.pages.is_empty());
    world.drain()
}

#[test]
fn a_backlog_of_many_healthy_keys_stays_in_its_stream() -> Outcome {
    let mut world = keyed(1, "", "max_ack_pending = 1000");
    (0..2_000).for_each(|index| world.flood((index % 200) as u16, 1));
    world.drain()?;
    assert_eq!((world.broker.parking.copies, world.broker.parking.errands), (0, 1));
    Ok(())
}

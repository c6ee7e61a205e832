//! Drives the ledger through seeded schedules against a model of the broker, in virtual time.

mod broker;
mod world;

use std::time::Duration;

use broker::{Kind, OUTPUTS};
use world::World;

const SECOND: Duration = Duration::from_secs(1);

fn mixed(world: &mut World) {
    let kinds =
        [Kind::Healthy, Kind::Healthy, Kind::Healthy, Kind::Flaky, Kind::Poison, Kind::Oversized];
    for _ in 0..world.random.usize(1..40) {
        let kind = *world.random.choice(&kinds).unwrap();
        world.publish(kind);
    }
}

/// The model's broker fails the test on any loss, healthy dead letter or broken order.
fn through_faults(seeds: u64, settings: &str) -> impl Iterator<Item = World> {
    (0..seeds).map(move |seed| {
        let mut world = World::new(seed, settings);
        mixed(&mut world);
        for _ in 0..world.random.usize(1..8) {
            world.inject_fault();
            let pause = Duration::from_millis(world.random.u64(..3_000));
            world.run_for(pause);
        }
        world.heal();
        world.run_until_settled();
        world
    })
}

#[test]
fn faults_lose_nothing_and_dead_letter_no_healthy_message() {
    assert!(through_faults(2_000, "").any(|world| world.broker.lapsed_leases > 0));
}

#[test]
fn order_holds_through_faults_and_stubs() {
    for settings in ["order.key = 'subject'", "order.key = 'subject'\nack = 'all'\nbatch.size = 3"]
    {
        assert!(through_faults(400, settings).map(|world| world.fetches).sum::<u32>() > 0);
    }
}

#[test]
fn ack_all_settles_only_a_stored_prefix() {
    assert_eq!(through_faults(600, "ack = 'all'").count(), 600);
}

#[test]
fn a_dedupe_key_succeeds_at_most_once() {
    for world in through_faults(600, "dedupe.key = 'subject'") {
        let mut keys: Vec<u8> = world
            .broker
            .stream
            .iter()
            .filter(|m| m.outputs == [true; OUTPUTS])
            .map(|m| m.key)
            .collect();
        keys.sort();
        assert!(keys.windows(2).all(|pair| pair[0] != pair[1]), "{keys:?}");
    }
}

#[test]
fn without_faults_no_lease_lapses_and_no_attempt_is_wasted() {
    for (seed, settings) in
        (0..300).zip(["", "batch.size = 4", "rate_per_host = '1/3s'"].into_iter().cycle())
    {
        let mut world = World::new(seed, settings);
        world.longest_call = 5 * SECOND;
        mixed(&mut world);
        world.run_until_settled();
        assert_eq!(world.broker.lapsed_leases, 0, "seed {seed}");
        for message in &world.broker.stream {
            assert_eq!(message.calls, message.deliveries, "seed {seed}");
            assert!(message.kind != Kind::Healthy || message.deliveries == 1, "seed {seed}");
        }
    }
}

#[test]
fn a_rate_is_even_and_fully_used() {
    for seed in 0..16 {
        let mut world = World::new(seed, "rate_per_host = '5/s'");
        (0..50).for_each(|_| world.publish(Kind::Healthy));
        world.run_until_settled();
        assert!(
            world.call_times.windows(2).all(|pair| pair[1] - pair[0] == SECOND / 5),
            "seed {seed}"
        );
    }
}

#[test]
fn a_full_stream_pauses_pulls_and_reruns_nothing() {
    for seed in 0..50 {
        let mut world = World::new(seed, "");
        (0..200).for_each(|_| world.publish(Kind::Healthy));
        world.broker.is_full = true;
        world.run_for(60 * SECOND);
        assert!(world.ledger.blocker().is_some(), "seed {seed}");
        assert!(world.broker.stream.iter().any(|message| message.deliveries == 0), "seed {seed}");
        world.heal();
        world.run_until_settled();
        assert!(
            world.broker.stream.iter().all(|message| (message.calls, message.deliveries) == (1, 1)),
            "seed {seed}"
        );
    }
}

#[test]
fn an_hour_of_outage_costs_a_few_probes_and_no_attempt() {
    for seed in 0..2 {
        let mut world = World::with_default_settings(seed);
        (0..600).for_each(|_| world.publish(Kind::Healthy));
        world.dependency_is_down = true;
        world.run_for(3_600 * SECOND);
        // One first wave, then a probe every 12 to 15 seconds.
        assert!(
            (240..=340).contains(&world.call_times.len()),
            "seed {seed}: {} calls",
            world.call_times.len()
        );
        world.heal();
        world.run_for(30 * SECOND);
        assert!(
            world.broker.stream.iter().all(|message| message.is_settled && message.deliveries == 1),
            "seed {seed}"
        );
    }
}

#[test]
fn a_message_that_is_always_unavailable_blocks_nobody() {
    for seed in 0..100 {
        let mut world = World::new(seed, "");
        world.publish(Kind::Straggler);
        for _ in 0..60 {
            world.publish(Kind::Healthy);
            world.run_for(SECOND);
            assert!(world.broker.stream.last().unwrap().is_settled, "seed {seed}");
        }
        let straggler = &world.broker.stream[0];
        assert!(
            straggler.has_dead_letter && straggler.deliveries >= world::UNAVAILABLE_ATTEMPTS,
            "seed {seed}"
        );
    }
}

#[test]
fn a_run_of_such_messages_delays_others_only_until_they_are_known() {
    let mut world = World::with_default_settings(0);
    (0..60).for_each(|_| world.publish(Kind::Straggler));
    for patience in [30, 2, 2, 2] {
        world.publish(Kind::Healthy);
        world.run_for(patience * SECOND);
        assert!(world.broker.stream.last().unwrap().is_settled);
        world.run_for(100 * SECOND);
    }
}

#[test]
fn a_message_that_is_unavailable_alone_spends_no_attempt() {
    let mut world = World::new(0, "");
    world.publish(Kind::Straggler);
    world.run_for(600 * SECOND);
    assert_eq!((world.broker.stream[0].deliveries, world.broker.stream[0].is_settled), (1, false));
}

//! Drives the ledger through seeded schedules against a model of the broker, in virtual time.

mod world;

use std::time::Duration;

use world::{Kind, World};

const SECOND: Duration = Duration::from_secs(1);

fn mixed(world: &mut World) {
    let kinds =
        [Kind::Healthy, Kind::Healthy, Kind::Healthy, Kind::Flaky, Kind::Poison, Kind::Oversized];
    for _ in 0..world.random.usize(1..40) {
        let kind = *world.random.choice(&kinds).unwrap();
        world.publish(kind);
    }
}

#[test]
fn faults_lose_nothing_and_dead_letter_no_healthy_message() {
    for seed in 0..3_000 {
        let mut world = World::new(seed);
        mixed(&mut world);
        for _ in 0..world.random.usize(1..8) {
            world.inject_fault();
            let pause = Duration::from_millis(world.random.u64(..3_000));
            world.run_for(pause);
        }
        world.heal();
        world.run_until_settled();
    }
}

#[test]
fn without_faults_no_lease_lapses_and_no_attempt_is_wasted() {
    for seed in 0..300 {
        let mut world = World::new(seed);
        world.longest_call = 5 * SECOND;
        mixed(&mut world);
        world.run_until_settled();
        assert_eq!(world.lapsed_leases, 0, "seed {seed}");
        for message in &world.stream {
            assert_eq!(message.calls, message.deliveries, "seed {seed}");
            assert!(message.kind != Kind::Healthy || message.deliveries == 1, "seed {seed}");
        }
    }
}

#[test]
fn a_full_stream_pauses_pulls_and_reruns_nothing() {
    for seed in 0..100 {
        let mut world = World::new(seed);
        (0..200).for_each(|_| world.publish(Kind::Healthy));
        world.streams_are_full = true;
        world.run_for(60 * SECOND);
        assert!(world.ledger.blocker().is_some(), "seed {seed}");
        assert!(world.stream.iter().any(|message| message.deliveries == 0), "seed {seed}");
        world.heal();
        world.run_until_settled();
        assert!(
            world.stream.iter().all(|message| (message.calls, message.deliveries) == (1, 1)),
            "seed {seed}"
        );
    }
}

#[test]
fn an_hour_of_outage_costs_a_few_probes_and_no_attempt() {
    for seed in 0..5 {
        let mut world = World::with_default_settings(seed);
        (0..400).for_each(|_| world.publish(Kind::Healthy));
        world.dependency_is_down = true;
        world.run_for(3_600 * SECOND);
        let calls: u32 = world.stream.iter().map(|message| message.calls).sum();
        // One first wave, then a probe every 12 to 15 seconds.
        assert!((240..=340).contains(&calls), "seed {seed}: {calls} calls");
        world.heal();
        world.run_for(30 * SECOND);
        assert!(
            world.stream.iter().all(|message| message.is_settled && message.deliveries == 1),
            "seed {seed}"
        );
    }
}

#[test]
fn a_message_that_is_always_unavailable_blocks_nobody() {
    for seed in 0..200 {
        let mut world = World::new(seed);
        world.publish(Kind::Straggler);
        for _ in 0..60 {
            world.publish(Kind::Healthy);
            world.run_for(SECOND);
            assert!(world.stream.last().unwrap().is_settled, "seed {seed}");
        }
        let straggler = &world.stream[0];
        assert!(straggler.has_dead_letter, "seed {seed}");
        assert_eq!(straggler.deliveries, world::UNAVAILABLE_ATTEMPTS, "seed {seed}");
    }
}

#[test]
fn a_message_that_is_unavailable_alone_spends_no_attempt() {
    let mut world = World::new(0);
    world.publish(Kind::Straggler);
    world.run_for(600 * SECOND);
    assert_eq!((world.stream[0].deliveries, world.stream[0].is_settled), (1, false));
}

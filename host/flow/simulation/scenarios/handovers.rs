//! Stops, pauses, reloads and changes of leader.

use super::*;

#[test]
fn finished_messages_behind_a_retry_do_not_run_again_after_a_hand_back() -> Outcome {
    let mut world = world(0, 2, &format!("ack = 'all'\n{SLOW_RETRIES}"));
    world.send(Kind::Poison, 1);
    world.send(Kind::Healthy, 100);
    world.run_for(5 * SECOND)?;
    world.strike_and_run(Fault::Pause(true), 2)?;
    assert!(
        world.statuses().all(|status| status.state == State::Paused && status.held.messages == 0)
    );
    world.strike_and_run(Fault::Pause(false), 2)?;
    world.strike_and_run(Fault::Stop(world.leader(), Stop::Shutdown), 4)?;
    assert!(world.broker.is_drained(DURABLE));
    assert_eq!(world.calls(), [vec![3], vec![1; 100]].concat());
    Ok(())
}

#[test]
fn hand_backs_spend_no_attempt() -> Outcome {
    for (settings, fault) in [(ORDERED, Fault::Full(true)), ("", Fault::ShortOfMemory(0, true))] {
        let mut world = world(0, 1, &format!("{settings}retry.max_attempts = 3"));
        world.send(Kind::Healthy, 1);
        world.send(Kind::Poison, 1);
        for _ in 0..3 {
            world.strike_and_run(fault, 1)?;
            world.strike(Fault::Stop(0, Stop::Reload));
            while world.hosts[0].is_some() {
                world.run_for(SECOND / 1_000)?;
            }
            while world.hosts[0].is_none() {
                world.run_for(SECOND / 1_000)?;
            }
        }
        world.drain()?;
        assert_eq!((world.calls()[1], world.items()[1].letters.len()), (3, 1), "{settings}");
    }
    Ok(())
}

#[test]
fn a_leader_that_cannot_run_calls_gives_way() -> Outcome {
    let mut world = world(0, 2, ORDERED);
    world.send(Kind::Healthy, 10);
    world.strike_and_run(Fault::ShortOfMemory(world.leader(), true), 8)?;
    assert_eq!(world.calls(), [1; 10]);
    Ok(())
}

#[test]
fn a_reload_reaches_what_is_waiting() -> Outcome {
    for has_new_handler in [false, true] {
        let mut world = world(0, 1, &format!("{ORDERED}{SLOW_RETRIES}"));
        world.send(Kind::Flaky, 1);
        world.run_for(2 * SECOND)?;
        if !has_new_handler {
            world.reload(false);
            world.run_for(2 * SECOND)?;
            assert_eq!(world.calls(), [1]);
            world.settings.pipeline.retry.initial_delay = Period(SECOND);
        }
        world.reload(has_new_handler);
        world.run_for(2 * SECOND)?;
        assert_eq!(world.calls(), [2]);
    }
    Ok(())
}

#[test]
fn a_pause_makes_no_new_attempts() -> Outcome {
    let mut world = world(
        0,
        1,
        "ack = 'all'\nretry = { max_attempts = 1000, initial_delay = '50ms', factor = 1.0 }",
    );
    world.send(Kind::Poison, 100);
    world.run_for(5 * SECOND)?;
    world.strike_and_run(Fault::Pause(true), 1)?;
    let calls = world.calls();
    world.run_for(5 * SECOND)?;
    assert_eq!((world.calls(), world.statuses().next().unwrap().held.messages), (calls, 0));
    Ok(())
}

#[test]
fn a_frozen_leaders_open_pull_does_not_hold_up_the_next() -> Outcome {
    let mut world = world(0, 2, &format!("{ORDERED}ack_wait = '2s'"));
    world.strike(Fault::Freeze(world.leader()));
    world.send(Kind::Healthy, 1);
    world.run_for(8 * SECOND)?;
    assert_eq!(world.calls(), [1]);
    Ok(())
}

#[test]
fn a_backlog_that_limits_evict_is_counted_in_a_pause_and_in_a_burst() -> Outcome {
    for (seed, is_paused) in (0..20).zip([true, false].into_iter().cycle()) {
        let mut world = world(seed, 1, "concurrency = 1\nretry.initial_delay = '100ms'");
        world.strike_and_run(Fault::Pause(is_paused), 1)?;
        for sequence in 1..=600_u64 {
            world.send(if sequence % 3 == 0 { Kind::Flaky } else { Kind::Healthy }, 1);
            world.broker.delete(sequence.saturating_sub(30), Deletion::Evict);
            world.run_for(SECOND / 200)?;
        }
        world.run_for(2 * SECOND)?;
        let counted = world.hosts[0].as_ref().unwrap().undelivered;
        assert!(counted > 400 && counted == world.broker.undelivered, "{counted} with seed {seed}");
    }
    Ok(())
}

#[test]
fn a_host_that_takes_no_messages_keeps_its_consumers_alive() -> Outcome {
    for fault in
        [Fault::Pause(true), Fault::Full(true), Fault::ServiceDown(true), Fault::Twin(true)]
    {
        let mut world = World::new(0, world::parse(ORDERED).unwrap(), 2, Budget::USUAL);
        world.broker.inactive_threshold = Some(3 * SECOND);
        world.send(Kind::Healthy, 50);
        world.run_for(SECOND)?;
        // The standby is left alone until the lease has passed.
        world.strike(Fault::Freeze(world.leader()));
        world.strike_and_run(fault, 120)?;
        for consumer in [REPLAYS, DURABLE].map(|id| &world.broker.consumers[id]) {
            let neglect = consumer.longest_neglect.max(world.broker.now - consumer.kept_alive_at);
            assert!(neglect < 2 * SECOND, "{neglect:?} with {fault:?}");
        }
    }
    Ok(())
}

#[test]
fn a_pause_lets_a_large_pull_expire_though_it_seems_quiet() -> Outcome {
    let mut world = world(0, 1, "concurrency = 2");
    (world.longest_call, world.longest_latency) = (SECOND / 10_000, SECOND / 10_000);
    world.send(Kind::Healthy, 1_000);
    while world.calls().contains(&0) {
        world.run_for(SECOND / 100)?;
    }
    world.strike(Fault::Pause(true));
    for (wait, state) in [(SECOND / 5, State::Running), (SECOND / 2, State::Paused)] {
        world.run_for(wait)?;
        assert_eq!(world.statuses().next().unwrap().state, state);
    }
    Ok(())
}

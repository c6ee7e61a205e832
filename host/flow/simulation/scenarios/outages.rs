//! Services and streams that fail for a while.

use super::*;

#[test]
fn a_full_stream_stops_pulls_and_reruns_nothing() -> Outcome {
    let mut world = world(0, 2, "");
    world.send(Kind::Healthy, 400);
    world.strike_and_run(Fault::Full(true), 60)?;
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Full);
    assert!(world.broker.consumers[DURABLE].reached < 200);
    world.drain()?;
    assert_eq!(world.calls(), [1; 400]);
    Ok(())
}

#[test]
fn an_output_whose_reader_is_gone_waits_for_another_and_spends_no_attempt() -> Outcome {
    for settings in ["", ORDERED] {
        let mut world = world(0, 1, settings);
        for readers in ["out.*.*", "out.other.*"] {
            world.broker.output_readers = Some(vec![readers.into()]);
            world.run_for(60 * SECOND)?;
        }
        world.send(Kind::Healthy, 3);
        world.run_for(600 * SECOND)?;
        assert_eq!(world.blocker().unwrap().0, BlockerKind::Missing);
        assert!(!world.items().iter().any(Item::has_outputs));
        world.broker.output_readers = Some(vec!["out.*.*".into()]);
        world.drain()?;
        assert_eq!(world.calls(), [1; 3]);
    }
    Ok(())
}

#[test]
fn an_hour_of_outage_costs_a_few_probes_and_no_attempt() -> Outcome {
    let mut world = world(0, 1, "");
    world.send(Kind::Healthy, 600);
    world.strike_and_run(Fault::ServiceDown(true), 3_600)?;
    // One first wave, then a probe every 12 to 15 seconds.
    let calls: usize = world.calls().iter().sum();
    assert!((240..=340).contains(&calls), "{calls} calls");
    world.strike_and_run(Fault::ServiceDown(false), 30)?;
    assert!(world.items().iter().all(Item::has_outputs));
    assert_eq!(world.broker.consumers[DURABLE].deliveries, 600);
    Ok(())
}

#[test]
fn a_message_that_is_always_unavailable_blocks_nobody() -> Outcome {
    for seed in 0..20 {
        let mut world =
            world(seed, 1, "retry = { max_unavailable_attempts = 5, initial_delay = '200ms' }");
        world.send(Kind::Straggler(None), 1);
        for _ in 0..60 {
            world.send(Kind::Healthy, 1);
            world.run_for(SECOND)?;
            assert!(world.items().last().unwrap().has_outputs(), "seed {seed}");
        }
        assert_eq!(world.items()[0].letters.len(), 1, "seed {seed}");
    }
    Ok(())
}

#[test]
fn a_run_of_such_messages_delays_others_only_until_they_are_known() -> Outcome {
    let mut world = world(0, 1, "");
    world.send(Kind::Straggler(None), 60);
    for patience in [30, 2, 2, 2] {
        world.send(Kind::Healthy, 1);
        world.run_for(patience * SECOND)?;
        assert!(world.items().last().unwrap().has_outputs());
        world.run_for(100 * SECOND)?;
    }
    Ok(())
}

#[test]
fn a_message_that_is_unavailable_alone_spends_no_attempt() -> Outcome {
    let mut world = world(0, 1, "");
    world.send(Kind::Straggler(None), 1);
    world.run_for(600 * SECOND)?;
    assert_eq!(world.broker.consumers[DURABLE].deliveries, 1);
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Unavailable);
    Ok(())
}

#[test]
fn retry_after_delays_only_its_own_message() -> Outcome {
    for seed in 0..5 {
        let mut world = world(seed, 1, "");
        for _ in 0..60 {
            world.send(Kind::Straggler(Some(60 * SECOND)), 3);
            world.send(Kind::Healthy, 1);
            world.run_for(5 * SECOND)?;
        }
        for item in world.items() {
            assert!(item.calls[0] - item.published_at < SECOND / 2, "{item:?}");
            assert!(item.calls.windows(2).all(|pair| pair[1] - pair[0] >= 60 * SECOND), "{item:?}");
        }
    }
    Ok(())
}

#[test]
fn a_service_that_asks_for_short_waits_gets_ever_longer_ones() -> Outcome {
    let outage = |wait| Kind::Straggler(Some(wait));
    for kind in [Kind::Hurried, outage(Duration::ZERO), outage(SECOND)] {
        for settings in ["", ORDERED] {
            let mut world = world(0, 1, settings);
            world.send(kind, 1);
            world.run_for(20 * SECOND)?;
            let item = &world.items()[0];
            let waits: Vec<_> = item.calls.windows(2).map(|pair| pair[1] - pair[0]).collect();
            assert!(waits.len() == 4 && waits.is_sorted() && item.letters.is_empty(), "{item:?}");
        }
    }
    Ok(())
}

#[test]
fn messages_that_wait_for_long_make_room_for_others() -> Outcome {
    for (settings, kind) in [("", Kind::Straggler(Some(60 * SECOND))), (DEDUPED, Kind::Healthy)] {
        let pipeline = world::parse(&format!("{settings}{SLOW_RETRIES}")).unwrap();
        let mut world = World::new(0, pipeline, 1, BUDGET);
        world.send(Kind::Flaky, 1);
        for round in 1..=40 {
            world.run_for(SECOND / 2)?;
            world.send(kind, 3);
            let healthy = world.publish(Kind::Healthy, 0, round, false);
            world.run_for(SECOND / 2)?;
            assert!(world.items()[healthy].has_outputs(), "{settings} in round {round}");
        }
    }
    Ok(())
}

#[test]
fn a_letter_that_waits_for_room_stores_its_parts_again() -> Outcome {
    let mut world = world(0, 1, "");
    world.broker.refuses_letters = true;
    let index = world.publish(Kind::Rejected, 0, 0, false);
    world.broker.account.items[index].bytes = MAX_PAYLOAD - 101;
    world.run_for(60 * SECOND)?;
    assert_eq!(world.blocker().map(|(kind, _)| kind), Some(BlockerKind::Full));
    world.broker.refuses_letters = false;
    world.drain()?;
    assert_eq!((world.items()[index].letters.len(), world.broker.parts.len()), (1, 1));
    Ok(())
}

#[test]
fn a_denied_reply_fails_only_its_own_request() -> Outcome {
    let mut world = world(0, 1, "mode = 'core'");
    world.send(Kind::Stray, 1);
    world.send(Kind::Healthy, 5);
    world.run_for(2 * SECOND)?;
    assert_eq!((world.blocker(), world.items()[0].letters.len()), (None, 1));
    world.drain()
}

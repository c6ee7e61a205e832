//! Messages that leave their stream while they wait or are held.

use super::*;

#[test]
fn deleted_messages_are_dropped_and_evicted_ones_still_run() -> Outcome {
    type Removal = fn(&mut World);
    let cases: [(Removal, _); 4] = [
        (|world| world.strike(Fault::Purge), 0),
        (|world| world.strike(Fault::PurgeKey(1)), 0),
        (
            |world| (2..=4).rev().for_each(|sequence| world.broker.delete(sequence, Deletion::One)),
            0,
        ),
        (|world| (1..=4).for_each(|sequence| world.broker.delete(sequence, Deletion::Evict)), 1),
    ];
    for (case, (remove, later_runs)) in cases.into_iter().enumerate() {
        let mut world = world(0, 1, &format!("{ORDERED}{SLOW_RETRIES}"));
        world.send(Kind::Healthy, 1);
        for kind in [Kind::Flaky, Kind::Healthy, Kind::Healthy] {
            world.publish(kind, 1, 0, false);
        }
        world.run_for(3 * SECOND)?;
        remove(&mut world);
        world.run_for(3 * SECOND)?;
        assert_eq!(world.gone, 3 - 3 * later_runs, "case {case}");
        world.drain()?;
        assert_eq!(world.calls(), [1, 1 + later_runs, later_runs, later_runs], "case {case}");
    }
    Ok(())
}

#[test]
fn a_host_that_stops_keeps_last_copies_as_dead_letters() -> Outcome {
    let mut world = world(0, 1, &format!("ack = 'all'\n{SLOW_RETRIES}"));
    world.send(Kind::Flaky, 2);
    world.run_for(2 * SECOND)?;
    // The server then takes the first as acked.
    world.broker.delete(2, Deletion::One);
    world.run_for(2 * SECOND)?;
    world.strike_and_run(Fault::Stop(0, Stop::Shutdown), 2)?;
    assert_eq!(world.items().iter().map(|item| item.letters.len()).collect::<Vec<_>>(), [1, 0]);
    Ok(())
}

#[test]
fn purged_messages_that_the_broker_still_counts_hold_up_nothing() -> Outcome {
    for settings in [
        "order = 'strict'\n",
        ORDERED,
        "order.key = 'subject:2'\nack = 'all'\n",
        "order = 'strict'\nack = 'all'\n",
    ] {
        let mut world = world(0, 1, &format!("{settings}{SLOW_RETRIES}"));
        world.broker.keeps_purged_pending = true;
        world.publish(Kind::Poison, 1, 0, false);
        world.run_for(2 * SECOND)?;
        world.strike_and_run(Fault::Pause(true), 2)?;
        world.send(Kind::Healthy, 1);
        world.strike(Fault::PurgeKey(1));
        world.strike_and_run(Fault::Pause(false), 45)?;
        assert_eq!(world.calls(), [1, 1], "{settings}");
    }
    Ok(())
}

#[test]
fn last_copies_outlive_a_drain_that_runs_out_of_time_and_a_lost_lease() -> Outcome {
    for fault in [Fault::Stop(0, Stop::Shutdown), Fault::CutOff(0)] {
        let mut world = world(0, 1, &format!("{ORDERED}ack_wait = '2s'"));
        world.longest_call = 10_000 * SECOND;
        world.send(Kind::Healthy, 3);
        world.run_for(2 * SECOND)?;
        (1..=3).for_each(|sequence| world.broker.delete(sequence, Deletion::Evict));
        world.run_for(2 * SECOND)?;
        world.strike_and_run(fault, 15)?;
        world.drain()?;
        assert!(world.items().iter().all(|item| item.letters.len() == 1), "{fault:?}");
    }
    Ok(())
}

#[test]
fn in_a_shared_stream_the_backlog_that_was_seen_is_counted() -> Outcome {
    let mut world = world(0, 1, "");
    world.broker.share = Share::Part;
    world.strike_and_run(Fault::Pause(true), 1)?;
    world.send(Kind::Healthy, 20);
    for gone in [0, 5, 20] {
        (1..=gone).for_each(|sequence| world.broker.delete(sequence, Deletion::Evict));
        world.run_for(2 * SECOND)?;
        assert_eq!(world.hosts[0].as_ref().unwrap().undelivered, gone);
    }
    Ok(())
}

#[test]
fn a_delete_marker_is_acked_with_no_call() -> Outcome {
    for settings in ["", ORDERED, DEDUPED, "ack = 'all'"] {
        let mut world = world(0, 1, settings);
        world.send(Kind::Marker, 1);
        world.send(Kind::Healthy, 1);
        world.drain()?;
        assert_eq!(world.calls(), [0, 1], "{settings}");
    }
    Ok(())
}

#[test]
fn deletions_from_the_middle_of_a_backlog_show_in_a_pause_and_count_once() -> Outcome {
    for share in [Share::All, Share::AllSoFar, Share::Part] {
        for had_holes in [false, true] {
            let mut world = world(0, 1, "");
            world.broker.share = share;
            world.strike_and_run(Fault::Pause(true), 1)?;
            world.send(Kind::Healthy, 20);
            if had_holes {
                world.broker.delete(3, Deletion::One);
                world.strike(Fault::Stop(0, Stop::Shutdown));
            }
            world.run_for(5 * SECOND)?;
            let counted = |world: &World| world.hosts[0].as_ref().unwrap().undelivered;
            (5..10).for_each(|sequence| world.broker.delete(sequence, Deletion::One));
            world.run_for(3 * SECOND)?;
            assert_eq!(counted(&world), 5, "{share:?}, {had_holes}");
            world.drain()?;
            world.run_for(15 * SECOND)?;
            assert_eq!(counted(&world), 5, "{share:?}, {had_holes}");
        }
    }
    Ok(())
}

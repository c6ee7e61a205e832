//! Single situations, with figures that random faults cannot pin down.

use std::time::Duration;

use super::account::{Item, Kind, Violation};
use super::broker::{DURABLE, Deletion, MAX_PAYLOAD, REPLAYS};
use super::faults::Fault;
use super::world::{self, SECOND, World};
use crate::config::Period;
use crate::dead_letter::Ending;
use crate::flow::{Budget, Input, Stop};
use crate::model::{BlockerKind, LinkEvent, Share, State};

type Outcome = Result<(), Violation>;

const ORDERED: &str = "order.key = 'subject:2'\n";
const DEDUPED: &str = "dedupe.key = 'subject:3'\n";
const SLOW_RETRIES: &str = "retry = { initial_delay = '5m', max_attempts = 3 }\n";

/// With the defaults for all that `settings` leaves out, and its hosts running.
fn world(seed: u64, hosts: usize, settings: &str) -> World {
    let mut world = World::new(seed, world::parse(settings).unwrap(), hosts, Budget::USUAL);
    world.run_for(SECOND).unwrap();
    world
}

impl World {
    fn send(&mut self, kind: Kind, count: usize) {
        (0..count).for_each(|_| _ = self.publish(kind, 0, 0, false));
    }

    fn items(&self) -> &[Item] {
        &self.broker.account.items
    }

    fn calls(&self) -> Vec<usize> {
        self.items().iter().map(|item| item.calls.len()).collect()
    }

    fn blocker(&self) -> Option<(BlockerKind, String)> {
        self.statuses().find_map(|status| status.blocker.clone()).map(|it| (it.kind, it.detail))
    }

    fn leader(&self) -> usize {
        self.statuses().position(|status| status.state == State::Running).unwrap()
    }

    fn strike_and_run(&mut self, fault: Fault, seconds: u32) -> Outcome {
        self.strike(fault);
        self.run_for(seconds * SECOND)
    }
}

#[test]
fn without_faults_no_delivery_is_wasted() -> Outcome {
    for (seed, settings) in
        (0..30).zip(["", "batch.size = 4", "rate_per_host = '1/3s'"].iter().cycle())
    {
        let mut world = world(seed, 2, &format!("ack_wait = '2s'\n{settings}"));
        world.longest_call = 5 * SECOND;
        world.send(Kind::Healthy, 20);
        world.send(Kind::Flaky, 5);
        world.drain()?;
        assert_eq!(
            (world.calls().iter().sum(), world.broker.consumers[DURABLE].deliveries),
            (30, 30)
        );
    }
    Ok(())
}

#[test]
fn a_rate_is_even_and_fully_used() -> Outcome {
    let mut world = world(0, 1, "rate_per_host = '5/s'");
    world.send(Kind::Healthy, 50);
    world.drain()?;
    let times: Vec<Duration> = world.items().iter().map(|item| item.calls[0]).collect();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] == SECOND / 5), "{times:?}");
    Ok(())
}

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
        let mut world = World::new(0, pipeline, 1, super::BUDGET);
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
fn a_twin_runs_unless_the_work_is_done() -> Outcome {
    for (first, runs) in [(Kind::Rejected, 1), (Kind::Poison, 1), (Kind::Flaky, 0)] {
        let mut world = world(0, 2, &format!("{DEDUPED}retry.max_attempts = 3"));
        world.longest_latency = Duration::ZERO;
        world.send(first, 1);
        world.send(Kind::Healthy, 1);
        world.drain()?;
        assert_eq!(world.calls()[1], runs, "{first:?}");
    }
    Ok(())
}

#[test]
fn a_twin_takes_over_from_a_holder_that_was_deleted() -> Outcome {
    let mut world = world(0, 2, &format!("{DEDUPED}{SLOW_RETRIES}"));
    world.send(Kind::Poison, 1);
    world.run_for(SECOND)?;
    world.send(Kind::Healthy, 1);
    world.run_for(20 * SECOND)?;
    assert_eq!(world.calls(), [1, 0]);
    world.broker.delete(1, Deletion::One);
    world.run_for(3 * SECOND)?;
    assert_eq!(world.calls(), [1, 1]);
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
fn a_key_that_fills_max_ack_pending_is_named() -> Outcome {
    let mut world = world(0, 1, &format!("{ORDERED}max_ack_pending = 100"));
    (0..300).for_each(|_| _ = world.publish(Kind::Healthy, 7, 0, false));
    world.run_for(5 * SECOND)?;
    let (kind, detail) = world.blocker().unwrap();
    assert!(kind == BlockerKind::MaxAckPending && detail.contains("of key `7`"), "{detail}");
    world.drain()
}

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
fn acks_that_cannot_be_sent_stay_within_the_budget() -> Outcome {
    let mut world = world(0, 1, "");
    world.longest_latency = Duration::ZERO;
    world.send(Kind::Healthy, 10);
    world.run_for(SECOND / 10_000)?;
    world.input(0, Input::Link(LinkEvent::Lost(world::unreachable())));
    world.run_for(20 * SECOND)?;
    assert!(world.items().iter().all(Item::has_outputs));
    assert_eq!(world.statuses().next().unwrap().held.messages, 10);
    world.input(0, Input::Link(LinkEvent::Opened { max_payload: 0 }));
    world.drain()?;
    assert_eq!((world.calls(), world.broker.consumers[DURABLE].deliveries), (vec![1; 10], 10));
    Ok(())
}

#[test]
fn each_replay_is_reported_as_what_it_came_to() -> Outcome {
    let mut world = world(0, 1, DEDUPED);
    for (kind, dedupe_key) in [(Kind::Flaky, 0), (Kind::Healthy, 0), (Kind::Rejected, 1)] {
        world.publish(kind, 0, dedupe_key, true);
        world.run_for(5 * SECOND)?;
    }
    let reports: Vec<_> = world.items().iter().map(|item| item.reports.clone()).collect();
    assert_eq!(reports, [[Ending::Handled], [Ending::Skipped], [Ending::DeadLetter(1)]]);
    world.drain()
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
fn no_message_is_taken_while_there_is_a_twin() -> Outcome {
    let mut world = World::new(0, world::parse("").unwrap(), 2, Budget::USUAL);
    world.broker.domain = "hub";
    for deliveries in [0, 5] {
        world.strike(Fault::Twin(true));
        world.run_for(if deliveries == 0 { Duration::ZERO } else { 11 * SECOND })?;
        world.send(Kind::Healthy, 5);
        world.run_for(30 * SECOND)?;
        assert_eq!(world.blocker().unwrap().0, BlockerKind::Conflict);
        assert_eq!(world.broker.consumers[DURABLE].deliveries, deliveries);
        world.drain()?;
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

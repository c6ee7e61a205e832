//! Single situations, with figures that random faults cannot pin down.

mod canary;
mod deletions;
mod handovers;
mod keys;
mod outages;
mod packs;
mod partitions;
mod rates;
mod state;
mod timers;
mod twins;

use std::time::Duration;

use super::BUDGET;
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
fn a_key_that_fills_max_ack_pending_is_named() -> Outcome {
    let mut world = world(0, 1, &format!("{ORDERED}max_ack_pending = 100"));
    (0..300).for_each(|_| _ = world.publish(Kind::Healthy, 7, 0, false));
    world.run_for(5 * SECOND)?;
    let (kind, detail) = world.blocker().unwrap();
    assert!(kind == BlockerKind::MaxAckPending && detail.contains("of key `7`"), "{detail}");
    world.drain()
}

#[test]
fn a_message_that_cannot_be_read_again_waits_whole() -> Outcome {
    let mut world = World::new(0, world::parse(ORDERED).unwrap(), 1, BUDGET);
    world.broker.max_reread = Some(MAX_PAYLOAD / 2);
    world.run_for(SECOND)?;
    (0..100).for_each(|_| _ = world.publish(Kind::Flaky, 7, 0, false));
    world.drain()?;
    assert!((1..=MAX_PAYLOAD / 2).contains(&world.broker.heaviest_reread));
    Ok(())
}

#[test]
fn busy_keys_leave_their_backlog_with_the_broker() -> Outcome {
    let mut world = world(0, 1, &format!("{ORDERED}concurrency = 2"));
    (world.longest_call, world.longest_latency) = (SECOND / 100, SECOND / 1_000);
    (0..600).for_each(|number| _ = world.publish(Kind::Healthy, (number % 30) as u16, 0, false));
    for _ in 0..20 {
        world.run_for(SECOND / 10)?;
        let held = world.statuses().next().unwrap().held.messages;
        assert!(held <= 200, "it holds {held} messages, and handles 100 in a quarter of a second");
    }
    assert!(world.items().iter().all(Item::has_outputs));
    world.drain()
}

#[test]
fn keys_that_wait_for_a_retry_do_not_slow_the_others() -> Outcome {
    let mut world = world(0, 1, &format!("{ORDERED}{SLOW_RETRIES}concurrency = 2"));
    (world.longest_call, world.longest_latency) = (SECOND / 100, SECOND / 1_000);
    for number in 0..600 {
        let kind = if number < 30 { Kind::Flaky } else { Kind::Healthy };
        world.publish(kind, (number % 30 + number / 300 * 30) as u16, 0, false);
    }
    world.run_for(3 * SECOND / 2)?;
    assert!(world.items()[300..].iter().all(Item::has_outputs));
    assert_eq!(world.calls()[30..300], [0; 270]);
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
fn no_dead_letter_is_stored_while_there_is_a_twin() -> Outcome {
    for was_refused in [false, true] {
        let mut world = world(0, 1, "mode = 'core'");
        world.broker.refuses_letters = true;
        world.send(Kind::Rejected, was_refused.into());
        world.strike_and_run(Fault::Twin(true), 11)?;
        world.broker.refuses_letters = false;
        world.send(Kind::Rejected, 1);
        world.send(Kind::Healthy, 1);
        world.run_for(60 * SECOND)?;
        assert!(world.items().iter().all(|item| item.letters.is_empty()), "{was_refused}");
        assert!(world.items().last().unwrap().has_outputs());
        world.drain()?;
        assert_eq!(world.items()[0].letters.len(), 1);
    }
    Ok(())
}

#[test]
fn a_denial_of_acks_is_shown_for_as_long_as_it_lasts() -> Outcome {
    let mut world = world(0, 1, "");
    world.broker.denies_acks = true;
    world.send(Kind::Healthy, 1);
    for _ in 0..20 {
        world.run_for(SECOND / 2)?;
        assert_eq!(world.blocker().unwrap().0, BlockerKind::Denied);
    }
    world.broker.denies_acks = false;
    world.run_for(2 * SECOND)?;
    assert_eq!(world.blocker(), None);
    Ok(())
}

#[test]
fn what_only_a_widened_filter_brings_is_acked_unseen_unless_it_was_just_added() -> Outcome {
    for settings in ["", ORDERED, "ack = 'all'", "ack = 'none'"] {
        let mut world = world(0, 1, settings);
        world.broker.stated_filter = Some("in.0.*");
        world.run_for(11 * SECOND)?;
        let unwanted = world.publish(Kind::Healthy, 1, 0, false);
        world.broker.account.items[unwanted].is_excused = true;
        world.send(Kind::Healthy, 1);
        world.run_for(5 * SECOND)?;
        world.broker.stated_filter = Some("in.*.*");
        world.publish(Kind::Healthy, 1, 0, false);
        world.drain()?;
        assert_eq!(world.calls(), [0, 1, 1], "{settings}");
    }
    Ok(())
}

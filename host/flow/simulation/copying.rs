//! Copiers alone, in front of partitions that run whatever they are given.

use std::time::Duration;

use super::account::{Invariant, Kind, OUTPUTS, Violation};
use super::faults::Fault;
use super::queue::partition;
use super::world::{SECOND, Sabotage, World, parse};
use super::{BUDGET, setting};
use crate::config::{Layout, Period};
use crate::flow::{ControlKey, Role, Stop};
use crate::model::{BlockerKind, State};
use crate::stored::copy::{self, Content};
use crate::stored::ledger::Ledger;
use crate::stored::timer::{Scheduled, Subjects};

const SETTINGS: &str = "order.key = 'subject:2'\npartitions = 4\ntimers = true";

fn copiers(seed: u64, hosts: usize) -> World {
    let mut pipeline = parse(SETTINGS).unwrap();
    pipeline.ack_wait = Period(2 * SECOND);
    pipeline.retry.max_delay = Period(2 * SECOND);
    pipeline.max_ack_pending = [12, 60, 20_000][seed as usize % 3];
    let mut world = World::new(seed, pipeline, hosts, BUDGET);
    world.settings.role = Role::Copier;
    world
}

impl World {
    /// Runs for a while, in which every partition but one keeps up.
    fn run_partitions(&mut self, span: Duration, stuck: Option<u16>) -> Result<(), Violation> {
        let end = self.broker.now + span;
        while self.broker.now < end {
            self.run_for((end - self.broker.now).min(SECOND / 5))?;
            let (now, broker) = (self.broker.now, &mut self.broker);
            for (sequence, (subject, _)) in broker.queue.stored.clone() {
                if partition(&subject).is_none_or(|it| Some(it) == stuck) {
                    continue;
                }
                let messages = broker.queue.open(sequence, 1);
                for &index in messages.iter().filter_map(|it| broker.ids.get(&it.id)) {
                    (0..OUTPUTS)
                        .for_each(|output| broker.account.output_stored(index, output, now));
                }
                if let Content::InParts(parts) =
                    copy::decode(&broker.queue.copy(sequence, 1).unwrap())
                {
                    broker.queue.purge(&parts.filter());
                }
                broker.queue.stored.remove(&sequence);
            }
        }
        Ok(())
    }

    fn finish_copying(&mut self) -> Result<(), Violation> {
        self.heal();
        self.broker.queue.loses_one_in = None;
        for _ in 0..200 {
            self.run_partitions(SECOND, None)?;
            let has_copies = self.broker.queue.stored.values().any(|it| partition(&it.0).is_some());
            if self.is_drained() && !has_copies {
                break;
            }
        }
        self.drain()
    }

    fn publish_many(&mut self, count: usize, key: Option<u16>) {
        for _ in 0..count {
            let key = key.unwrap_or_else(|| self.random.u16(..12));
            self.publish(Kind::Healthy, key, 0, false);
        }
    }

    /// As if the message had set a reminder.
    fn remind(&mut self, index: usize, after: Duration) {
        let (timer, reminder) = self.new_timer(index, true, after);
        let item = &mut self.broker.account.items[reminder];
        item.is_excused = false;
        item.alarm.iter_mut().for_each(|alarm| alarm.is_void = false);
        let scheduled = Scheduled { timer, key: Some(item.key.to_string()) };
        self.broker.store_timer(&Subjects::new(&self.settings.namespace, "p").schedule(&scheduled));
    }

    fn ledger(&self) -> Ledger {
        Ledger::decode(&self.broker.control[&ControlKey::Ledger].value).unwrap()
    }

    fn recorded_layout(&self) -> Layout {
        self.ledger().head.layout
    }

    fn active_copier(&self) -> usize {
        let is_active =
            |index: &usize| self.hosts[*index].as_ref().unwrap().status.state == State::Running;
        (0..self.hosts.len()).find(is_active).unwrap()
    }
}

fn run(seed: u64, prepare: impl FnOnce(&mut World)) -> Result<(), Violation> {
    let world = &mut copiers(seed, 2 + seed as usize % 2);
    let random = &mut fastrand::Rng::with_seed(!seed);
    world.longest_latency = Duration::from_millis(random.choice([1, 20, 80]).unwrap());
    world.broker.keeps_purged_pending = random.bool();
    world.broker.queue.max_messages = random.choice([6, 30, 1_000]).unwrap();
    world.broker.queue.loses_one_in = random.choice([None, None, Some(40)]).unwrap();
    prepare(world);
    world.run_for(SECOND / 2)?;
    for _ in 0..random.usize(1..=8) {
        for _ in 0..random.choice([2, 8, 40, 40]).unwrap() {
            let odd =
                random.choice([Kind::Malformed, Kind::Marker]).filter(|_| random.u8(..20) == 0);
            let is_replay = odd.is_none() && random.u8(..10) == 0;
            let index = world.publish(odd.unwrap_or(Kind::Healthy), random.u16(..12), 0, is_replay);
            if random.u8(..10) == 0 {
                world.remind(index, SECOND.mul_f64(random.f64()));
            }
            // Its copy has parts.
            world.broker.account.items[index].bytes |= if random.u8(..8) == 0 { 3_072 } else { 0 };
            world.broker.account.items[index].bytes %= 3_900;
        }
        let stuck = random.choice([None, None, Some(1)]).unwrap();
        let [before, after] =
            [world.longest_latency * 10, 4 * SECOND].map(|most| most.mul_f64(random.f64()));
        world.run_partitions(before, stuck)?;
        world.strike_at_random(true);
        world.run_partitions(after, stuck)?;
    }
    world.finish_copying()
}

#[test]
fn each_message_is_copied_in_order_and_once_through_faults() {
    let (first, count) = (setting("SIM_FIRST", 0), setting("SIM_SEEDS", 1_000).div_ceil(4));
    let failures = (first..first + count).filter_map(|seed| {
        let Violation(invariant, what) = run(seed, |world| world.is_traced = count == 1).err()?;
        Some(format!("SIM_FIRST={seed} breaks {invariant:?}: {what}"))
    });
    let failures = Vec::from_iter(failures.take(10));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn order_and_once_can_fail() {
    let fails = |what: &str, invariant, prepare: fn(&mut World)| {
        let is_caught =
            |seed| run(seed, prepare).is_err_and(|it| it.0 == invariant && it.1.contains(what));
        assert!((0..200).any(is_caught), "no message {what}");
    };
    fails("was copied before", Invariant::InOrder, |it| {
        it.broker.queue.ignores_expectations = true
    });
    fails("was copied twice", Invariant::NoRerun, |it| it.sabotage = Some(Sabotage::LoseBookings));
}

#[test]
fn a_stuck_partition_is_named_and_back_pressure_is_not() -> Result<(), Violation> {
    // With so few pending, nothing is packed.
    let world = &mut copiers(0, 1);
    world.broker.queue.max_messages = 10;
    world.publish_many(900, None);
    for _ in 0..15 {
        world.run_partitions(SECOND, None)?;
        assert_eq!(world.statuses().find_map(|status| status.blocker.clone()), None);
    }
    assert!((200..900).contains(&world.broker.queue.copied.len()));
    world.finish_copying()?;

    world.publish_many(1, Some(7));
    world.run_for(SECOND)?;
    let stuck = world.broker.queue.stored.values().find_map(|it| partition(&it.0));
    world.publish_many(30, Some(7));
    world.run_partitions(13 * SECOND, stuck)?;
    let blocker = world.statuses().find_map(|status| status.blocker.clone()).unwrap();
    let cause = format!("in partition {}, the oldest with key `7`", stuck.unwrap());
    assert!(blocker.kind == BlockerKind::Full && blocker.detail.contains(&cause), "{blocker}");
    world.finish_copying()
}

#[test]
fn a_strangers_message_in_the_queue_costs_no_copy() -> Result<(), Violation> {
    let world = &mut copiers(2, 1);
    world.broker.queue.had_strangers = true;
    for _ in 0..3 {
        world.publish_many(10, None);
        world.run_partitions(2 * SECOND, None)?;
        world.broker.queue.append("caddis.queue.p.0.1".into(), "hello".into());
        let index = world.publish(Kind::Healthy, 1, 0, false);
        world.broker.account.items[index].bytes = 10;
    }
    world.finish_copying()?;
    assert_eq!(world.broker.queue.copied.len(), 33);
    Ok(())
}

#[test]
fn a_reminder_that_was_booked_goes_before_a_backlog_that_came_since() -> Result<(), Violation> {
    let world = &mut copiers(2, 1);
    world.publish_many(1, None);
    world.run_partitions(SECOND, None)?;
    world.strike(Fault::Full(true));
    world.remind(0, Duration::ZERO);
    world.run_for(SECOND)?;
    world.strike(Fault::Crash(0));
    world.publish_many(1_000, None);
    world.finish_copying()
}

#[test]
fn a_copier_that_leaves_hands_over_within_two_seconds() -> Result<(), Violation> {
    for seed in 0..10 {
        let world = &mut copiers(seed, 2);
        world.longest_latency = Duration::from_millis(2);
        world.broker.queue.max_messages = 20;
        world.publish_many(600, None);
        world.run_partitions(SECOND + SECOND / 10 * seed as u32, None)?;
        let leaving = world.active_copier();
        world.strike(Fault::Stop(leaving, Stop::Shutdown));
        world.run_partitions(SECOND / 10, None)?;
        let before = world.broker.queue.copied.len();
        world.run_partitions(2 * SECOND - SECOND / 10, None)?;
        assert!(world.broker.queue.copied.len() > before, "seed {seed}");
        world.finish_copying()?;
    }
    Ok(())
}

#[test]
fn an_idle_copier_leaves_a_short_ledger() -> Result<(), Violation> {
    let world = &mut copiers(2, 1);
    world.longest_latency = Duration::ZERO;
    world.publish_many(25, None);
    world.broker.account.items.iter_mut().for_each(|item| item.bytes = 10);
    let rows = |world: &World| world.ledger().bookings.iter().flat_map(|it| &it.keys).count();
    world.run_for(SECOND / 2)?;
    assert!(rows(world) > 16 && world.broker.queue.copied.len() == 25);
    world.run_for(SECOND)?;
    assert_eq!(rows(world), 0);

    (0..25).for_each(|index| world.remind(index, Duration::ZERO));
    world.run_partitions(3 * SECOND, None)?;
    assert!(world.ledger().copied.len() > 8);
    world.run_partitions(2 * world.settings.pipeline.ack_wait.0 + 15 * SECOND, None)?;
    assert!(world.ledger().copied.len() <= 8);
    world.finish_copying()
}

#[test]
fn the_layout_changes_only_when_the_queue_is_empty() -> Result<(), Violation> {
    let world = &mut copiers(2, 1);
    world.publish_many(20, None);
    world.run_for(2 * SECOND)?;
    let old = world.recorded_layout();

    let file = parse("order.key = 'subject:2'").unwrap();
    for (role, pipeline) in [(Role::Whole, file.clone()), (Role::Copier, file.closing(&old))] {
        (world.settings.role, world.settings.pipeline) = (role, pipeline);
        world.strike(Fault::Stop(0, Stop::Shutdown));
        world.run_for(3 * SECOND)?;
        world.publish_many(5, None);
        world.run_for(3 * SECOND)?;
        let blocker = world.statuses().find_map(|status| status.blocker.clone()).unwrap();
        assert!(blocker.detail.contains("runs with 4 partitions by `subject:2`"), "{blocker}");
        assert!(world.broker.account.items.iter().all(|item| item.calls.is_empty()));
        assert_eq!((world.recorded_layout(), world.broker.queue.copied.len()), (old.clone(), 20));
    }
    world.run_partitions(2 * SECOND, None)?;
    assert_eq!(world.recorded_layout(), Layout::default());

    (world.settings.role, world.settings.pipeline) = (Role::Whole, file);
    world.strike(Fault::Stop(0, Stop::Shutdown));
    world.drain()?;
    assert_eq!(world.broker.account.items.iter().filter(|it| it.calls.len() == 1).count(), 10);
    Ok(())
}

//! Runs several flows against a model of the broker, through seeded faults, in virtual time.
//!
//! `SIM_SEEDS` sets how many seeds run, and `SIM_FIRST` the first. With `SIM_SEEDS=1` every input and
//! output is printed. `SIM_ONLY` leaves out the seeds whose settings lack that text.

mod account;
mod agenda;
mod broker;
mod canary;
mod consumer;
mod copying;
mod database;
mod faults;
mod host;
mod lookups;
mod parking;
mod partitions;
mod progress;
mod queue;
mod rate;
mod records;
mod requests;
mod scenarios;
mod world;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::config::{Mode, Order, Period, Pipeline, Rate};
use crate::model::{Amount, Share, Source};
use account::{Invariant, Kind, Violation};
use broker::DURABLE;
use faults::Fault;
use world::{SECOND, Sabotage, World};

/// Small, so that a few dozen messages meet every limit.
const BUDGET: Amount = Amount { messages: 16, bytes: 80_000 };

const BOTH: &str = "state = { max_value = '1KiB' }\ntimers = true";

const CHOICES: &[&[&str]] = &[
    &["", "mode = 'adopt'", "mode = 'ephemeral'", "mode = 'core'"],
    &["", "ack = 'all'", "ack = 'none'"],
    &["", "order = 'strict'", "order.key = 'subject:2'"],
    &["", "dedupe.key = 'subject:3'"],
    &["", "batch.size = 3"],
    &[
        "",
        "state = true",
        "timers = true",
        BOTH,
        "state = true\ntimers = true\nallow.http = ['http://a']",
    ],
    &["", "per_key.key = 'subject:2'"],
    &["", "partitions = 5"],
];

/// Every combination that the config allows.
static COMBINATIONS: LazyLock<Vec<(String, Pipeline)>> = LazyLock::new(|| {
    let all = CHOICES.iter().fold(vec![String::new()], |texts, choices| {
        let with = |text: &String| {
            choices.iter().map(|line| format!("{text}{line}\n")).collect::<Vec<_>>()
        };
        texts.iter().flat_map(with).collect()
    });
    let allowed = |text: String| {
        Some((text.split_whitespace().collect::<Vec<_>>().join(" "), world::parse(&text)?))
    };
    all.into_iter().filter_map(allowed).collect()
});

const KINDS: [Kind; 10] = [
    Kind::Flaky,
    Kind::Flaky,
    Kind::Poison,
    Kind::Hurried,
    Kind::Rejected,
    Kind::Oversized,
    Kind::Stray,
    Kind::Straggler(None),
    Kind::Straggler(Some(SECOND)),
    Kind::Malformed,
];

/// The seed chooses the settings, the hosts, the messages and the faults.
fn world_of(seed: u64) -> World {
    let mut random = fastrand::Rng::with_seed(!seed);
    let mut pipeline = COMBINATIONS[seed as usize % COMBINATIONS.len()].1.clone();
    pipeline.ack_wait = Period(2 * SECOND);
    pipeline.limits.timeout = Period(8 * SECOND);
    pipeline.concurrency = random.usize(1..=8);
    pipeline.rate_per_host = Some(Rate { interval: SECOND / 20 }).filter(|_| random.u8(..6) == 0);
    let has_rate = fastrand::Rng::with_seed(seed).u8(..5) == 0;
    pipeline.rate = has_rate.then_some(Rate { interval: SECOND / 15 });
    pipeline.retry.initial_delay = Period(Duration::from_millis(200));
    pipeline.retry.max_delay = Period(2 * SECOND);
    pipeline.retry.max_attempts = 3;
    pipeline.retry.max_unavailable_attempts = 5;
    if pipeline.order != Some(Order::Strict) {
        pipeline.max_ack_pending = random.choice([12, 60, 20_000]).unwrap();
    }
    parking::choose_limits(&mut pipeline, &mut random);
    let has_max_deliver = pipeline.mode == Mode::Adopt && random.bool();
    let most_hosts = if pipeline.partitions.is_some() { 4 } else { 3 };
    pipeline.partitions = pipeline.partitions.map(|most| random.u16(1..=most));
    let mut world = World::new(seed, pipeline, random.usize(2..=most_hosts), BUDGET);
    world.broker.consumers[DURABLE].max_deliver = has_max_deliver.then_some(3);
    world.broker.keeps_purged_pending = random.bool();
    world.longest_call = Duration::from_millis(random.choice([2, 100, 100, 600]).unwrap());
    world.longest_latency = Duration::from_millis(random.choice([1, 20, 80]).unwrap());
    world.broker.share = random.choice([Share::All, Share::Part]).unwrap();
    world.broker.inactive_threshold = random.bool().then_some(3 * SECOND);
    let stores = &mut world.broker.stores;
    stores.timer_share = random.choice([20, 90]).unwrap();
    stores.max_timer_bytes = random.choice([None, None, Some(50_000)]).unwrap();
    stores.skew = Duration::from_millis(random.choice([0, 300]).unwrap());
    world
}

fn run(world: &mut World) -> Result<(), Violation> {
    let may_be_hard = world.random.u8(..5) >= 2;
    let (keys, dedupe_keys) = (world.random.u16(1..=12), world.random.u8(4..=80));
    world.run_for(SECOND / 2)?;
    for _ in 0..world.random.usize(1..=8) {
        for _ in 0..world.random.choice([0, 2, 8, 8, 40]).unwrap() {
            let kind = world.random.choice(KINDS).filter(|_| world.random.u8(..3) == 0);
            let (key, dedupe_key) = (world.random.u16(..keys), world.random.u8(..dedupe_keys));
            let is_replay = world.random.u8(..15) == 0;
            let has_state = world.settings.pipeline.state.is_some();
            let usual = if has_state && world.random.bool() { Kind::Silent } else { Kind::Healthy };
            let index = world.publish(kind.unwrap_or(usual), key, dedupe_key, is_replay);
            // A message may have two dead letters, if the duplicate window has passed between them.
            if has_state && is_replay && kind.is_none() {
                world.broker.append(Source::Replay, index);
            }
        }
        let [before, after] =
            [SECOND / 2, 2 * SECOND].map(|most| most.mul_f64(world.random.f64().powi(2)));
        world.run_for(before)?;
        world.strike_at_random(may_be_hard);
        world.strike_a_key();
        world.run_for(after)?;
    }
    // Now and then a fault lasts, which some host must then name.
    if world.random.u8(..12) == 0 {
        let lasting = world.random.choice([Fault::Full(true), Fault::ServiceDown(true)]).unwrap();
        world.run_for(5 * SECOND)?;
        world.strike(lasting);
        world.publish(Kind::Healthy, 0, u8::MAX, false);
        world.run_for(28 * SECOND)?;
    }
    world.drain()
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn every_combination_keeps_the_invariants_through_faults() {
    let (first, count) = (setting("SIM_FIRST", 0), setting("SIM_SEEDS", 1_000));
    let (next, messages, hard) = (AtomicU64::new(first), AtomicU64::new(0), AtomicU64::new(0));
    let only = std::env::var("SIM_ONLY").unwrap_or_default();
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let seeds = seeds.take_while(|seed| *seed < first + count);
        let is_wanted =
            |seed: &u64| COMBINATIONS[*seed as usize % COMBINATIONS.len()].0.contains(&only);
        let failures = seeds.filter(is_wanted).filter_map(|seed| {
            let mut world = world_of(seed);
            world.is_traced = count == 1;
            let result = run(&mut world);
            messages.fetch_add(world.broker.account.items.len() as u64, Relaxed);
            hard.fetch_add(world.broker.account.had_hard_fault().into(), Relaxed);
            let (Violation(invariant, what), at) = (result.err()?, world.broker.now);
            let settings = &COMBINATIONS[seed as usize % COMBINATIONS.len()].0;
            Some(format!("SIM_FIRST={seed} [{settings}] breaks {invariant:?} at {at:.3?}: {what}"))
        });
        failures.take(10).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    let failures: Vec<String> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!(
        "{count} seeds from {first}, {hard:?} with hard faults, over {} combinations: {messages:?} messages",
        COMBINATIONS.len()
    );
}

#[test]
fn each_invariant_can_fail() {
    for (invariant, sabotage, settings) in [
        (Invariant::NothingLost, Sabotage::ConfirmRefusedWrites, ""),
        (Invariant::NoRerun, Sabotage::LoseRecords, "ack = 'all'"),
        (Invariant::InOrder, Sabotage::HidePending, "order.key = 'subject:2'"),
        (Invariant::AllAttempts, Sabotage::LoseRecords, "order.key = 'subject:2'"),
        (Invariant::InOrder, Sabotage::ShortenLeases, "order.key = 'subject:2' partitions = 5"),
        (
            Invariant::InOrder,
            Sabotage::HideParked,
            "order.key = 'subject:2' per_key.key = 'subject:2'",
        ),
        (Invariant::InLimits, Sabotage::RaiseLimits, "per_key.key = 'subject:2'"),
        (Invariant::NeverSilent, Sabotage::HideBlockers, ""),
        (Invariant::WithinRate, Sabotage::HideBookings, ""),
        (Invariant::InBudget, Sabotage::IgnorePullSizes, ""),
        (Invariant::Exact, Sabotage::ForgetPositions, "order.key = 'subject:2' state = true"),
        (
            Invariant::Exact,
            Sabotage::HideBacklog,
            "order.key = 'subject:2' state = { max_value = '1KiB' } timers = true",
        ),
    ] {
        let first = COMBINATIONS.iter().position(|(text, _)| text == settings).unwrap() as u64;
        let is_caught = (first..).step_by(COMBINATIONS.len()).take(200).any(|seed| {
            let mut world = world_of(seed);
            world.sabotage = Some(sabotage);
            run(&mut world).is_err_and(|violation| violation.0 == invariant)
        });
        assert!(is_caught, "{invariant:?} holds in spite of {sabotage:?}");
    }
}

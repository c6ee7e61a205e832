//! The fault suite: real hosts and servers under load and faults, with every input accounted for
//! from outside. CHAOS_SEED, CHAOS_MESSAGES and CHAOS_FAULTS set each run's seed and size.

mod account;
mod site;

use std::time::{Duration, Instant};

use crate::support::*;
use site::{Fault, Site};

/// On 2.10 a write that met a leader change can be refused for a whole duplicate window, and that
/// of the dead letters is ten minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(11 * 60);

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// The pipeline's settings, each with an invariant of its own in `account`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Plain,
    Ordered,
    AckAll,
    /// Every input has a twin with the same key.
    Dedupe,
    Batch,
}

impl Pattern {
    fn settings(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Ordered => "order.key = \"subject\"",
            Self::AckAll => "ack = \"all\"",
            Self::Dedupe => "dedupe.key = \"subject\"",
            Self::Batch => "batch.size = 20",
        }
    }

    /// Mostly healthy; some fail once, some are rejected, and a few always trap.
    fn input(self, number: usize) -> (String, Vec<u8>) {
        let (key, kind) =
            if self == Self::Dedupe { (number / 2, number / 2) } else { (number % 97, number) };
        let script = match kind % 100 {
            0 => "panic always",
            1..=3 => "reject always",
            4..=8 => "retry-until 2; echo",
            _ => "echo",
        };
        (format!("in.{key}"), format!("{script} #{number}").into())
    }
}

/// Publishes a share of the messages around each fault, so that every fault meets work in flight.
fn run(
    version: Version,
    nodes: usize,
    pattern: Pattern,
    kinds: &[Fault],
    messages: usize,
    faults: usize,
) {
    let (seed, began) = (setting("CHAOS_SEED", 1), Instant::now());
    let name = format!("{pattern:?} on {version:?} with {nodes} nodes");
    println!("{name}: CHAOS_SEED={seed}");
    let mut random = fastrand::Rng::with_seed((seed * 100 + nodes * 10 + version as usize) as u64);
    let mut site = Site::start(version, nodes, pattern.settings());
    let (publisher, share) = (site.nats.clone(), messages.div_ceil(faults));
    let mut schedule = Vec::new();
    for round in 0..faults {
        if schedule.is_empty() {
            schedule = kinds.to_vec();
            random.shuffle(&mut schedule);
        }
        let (fault, before) = (schedule.pop().unwrap(), site.nats.count("OUT"));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                publisher.publish_all(
                    (round * share..(round + 1) * share).map(|number| pattern.input(number)),
                )
            });
            wait_up_to(LONGEST_PAUSE, "the hosts to be at work", || {
                (site.nats.count("OUT") > before).then_some(())
            });
            std::thread::sleep(Duration::from_millis(random.u64(..30)));
            site.strike(fault, &mut random);
        });
    }
    let deliveries = site.settle();
    let tally = account::for_every_input(&site.nats, pattern, share * faults);
    println!(
        "{name}: {faults} faults, {deliveries} deliveries, {tally}, in {:.0?}",
        began.elapsed()
    );
}

fn survives(version: Version, nodes: usize) {
    let kinds = if nodes == 1 { Fault::FOR_ONE_SERVER } else { Fault::FOR_A_CLUSTER };
    run(
        version,
        nodes,
        Pattern::Plain,
        kinds,
        setting("CHAOS_MESSAGES", 10_000),
        setting("CHAOS_FAULTS", kinds.len()),
    );
}

#[test]
fn survives_on_the_oldest_server() {
    survives(Version::Oldest, 1);
}

#[test]
fn survives_on_the_newest_server() {
    survives(Version::Newest, 1);
}

#[test]
fn survives_on_the_oldest_cluster() {
    survives(Version::Oldest, 3);
}

#[test]
fn survives_on_the_newest_cluster() {
    survives(Version::Newest, 3);
}

#[test]
fn leader_changes_on_2_10_lose_and_double_nothing() {
    run(Version::Oldest, 3, Pattern::Plain, &[Fault::ChangeLeaders], 10_000, 5);
}

/// A quarter of the size of the plain runs.
fn pattern_holds(pattern: Pattern, version: Version) {
    let kinds = Fault::FOR_ONE_SERVER;
    run(
        version,
        1,
        pattern,
        kinds,
        setting("CHAOS_MESSAGES", 16_000) / 4,
        setting("CHAOS_FAULTS", 4 * kinds.len()) / 4,
    );
}

#[test]
fn survives_with_order() {
    Version::BOTH.into_iter().for_each(|version| pattern_holds(Pattern::Ordered, version));
}

#[test]
fn survives_with_ack_all() {
    Version::BOTH.into_iter().for_each(|version| pattern_holds(Pattern::AckAll, version));
}

#[test]
fn survives_with_dedupe() {
    pattern_holds(Pattern::Dedupe, Version::Oldest);
}

#[test]
fn survives_with_batches() {
    pattern_holds(Pattern::Batch, Version::Newest);
}

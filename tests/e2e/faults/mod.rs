//! The fault suite: real hosts and servers under load and faults, with every input and its runs
//! accounted for from outside.
//!
//! CHAOS_MESSAGES and CHAOS_FAULTS are totals over all set-ups. Without them, each kind of fault
//! strikes once in each. CHAOS_SEED picks the schedules of faults. CHAOS_ONLY keeps the set-ups
//! whose names contain it, each at the size that it has in the whole.

mod account;
mod host;
mod inputs;
mod posting;
mod runs;
mod setup;
mod site;
mod sql;
mod state;
mod tally;

use std::thread;
use std::time::Instant;

use parking_lot::Mutex;

use inputs::Inputs;
use runs::RunCounter;
use setup::{SETUPS, Setup};
use site::{Fault, Site};
use tally::Tally;

const MAX_ATTEMPTS: u32 = 3;
/// A run mostly waits for its faults to pass.
const RUNS_AT_ONCE: usize = 7;

#[test]
fn survives_with_every_input_accounted_for() {
    let (seed, began) = (setting("CHAOS_SEED").unwrap_or(1), Instant::now());
    let only = std::env::var("CHAOS_ONLY").unwrap_or_default();
    let is_plain_run = only.is_empty() && setting("CHAOS_MESSAGES").is_none();
    let is_wanted = |setup: &Setup| {
        if is_plain_run { !setup.is_on_request } else { setup.to_string().contains(&only) }
    };
    let waiting = Mutex::new(SETUPS.into_iter().enumerate().filter(|(_, setup)| is_wanted(setup)));
    let (total, failed) = (Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let next = || waiting.lock().next();
    let work = || {
        while let Some((index, setup)) = next() {
            println!("{setup}: starts with CHAOS_SEED={seed}");
            let random = fastrand::Rng::with_seed((seed * SETUPS.len() + index) as u64);
            // A thread of its own names the run in a panic, and lets the others go on.
            let running = thread::Builder::new().name(setup.to_string());
            let tally = running.spawn(move || run(setup, random)).unwrap().join();
            if let Ok(tally) = &tally {
                total.lock().add(tally);
            }
            if !tally.is_ok_and(|tally| tally.flaws.is_empty()) {
                failed.lock().push(setup.to_string());
            }
        }
    };
    thread::scope(|scope| (0..RUNS_AT_ONCE).for_each(|_| _ = scope.spawn(work)));

    let (total, failed) = (total.into_inner(), failed.into_inner());
    println!("total with CHAOS_SEED={seed}: {total}, in {:.0?}", began.elapsed());
    assert!(failed.is_empty(), "these failed with CHAOS_SEED={seed}: {failed:?}");
    assert!(total.inputs > 0, "no set-up has CHAOS_ONLY={only} in its name");
}

fn setting(name: &str) -> Option<usize> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {value:?}")))
}

/// A set-up's part of a total.
fn share(total: &str, parts: fn(&Setup) -> usize, setup: Setup) -> usize {
    (setting(total).unwrap_or(0) * parts(&setup)).div_ceil(SETUPS.iter().map(parts).sum())
}

/// Goes through the set-up's kinds of fault as often as it takes, in a new order each time.
fn schedule(setup: Setup, random: &mut fastrand::Rng) -> Vec<Fault> {
    let mut cycle = setup.cycle();
    let count = share("CHAOS_FAULTS", |setup| setup.share_of_faults, setup).max(cycle.len());
    let shuffled = || {
        random.shuffle(&mut cycle);
        cycle.clone()
    };
    std::iter::repeat_with(shuffled).flatten().take(count).collect()
}

fn run(setup: Setup, mut random: fastrand::Rng) -> Tally {
    let (schedule, began) = (schedule(setup, &mut random), Instant::now());
    // Rounds with a purge come on top, since most of their inputs may never be handled.
    let whole_rounds = schedule.iter().filter(|fault| **fault != Fault::PurgeInputs).count();
    let messages = share("CHAOS_MESSAGES", |setup| setup.share_of_messages, setup);
    let in_a_round = messages.div_ceil(whole_rounds);
    let mut rounds = Rounds { schedule, random };
    let tally = match setup.state() {
        Some(state) => state::run(setup, state, &mut rounds, in_a_round),
        None if setup.has_database() => sql::run(setup, &mut rounds, in_a_round),
        None => run_without_state(setup, &mut rounds, in_a_round),
    };
    let Rounds { schedule, .. } = rounds;
    let tally = Tally { faults: schedule.len(), ..tally };
    println!("{setup}: {tally}, in {:.0?}", began.elapsed());
    if !tally.flaws.is_empty() {
        println!("{setup}: the faults were {schedule:?}\n  {}", tally.examples.join("\n  "));
    }
    tally
}

/// Each fault strikes when its round's slow call begins.
fn run_without_state(setup: Setup, rounds: &mut Rounds, in_a_round: usize) -> Tally {
    let inputs = Inputs::new(setup, rounds.schedule.len(), in_a_round);
    let counter = RunCounter::start(inputs);
    let mut site = Site::start(setup, |host| counter.settings(host), || counter.tap());
    let (publisher, mut sequences) = (site.nats.clone(), Vec::with_capacity(inputs.count()));
    let messages = |round| inputs.round(round).map(|number| inputs.message(number));
    let senders = posting::Senders::of(&site, inputs);
    rounds.play(
        &mut site,
        |round| match &senders {
            Some(senders) => senders.post_round(round),
            None => sequences.extend(publisher.publish_all(messages(round))),
        },
        |site, round| counter.wait_for_slow_call(inputs.round(round).start, site.patience),
    );
    let sequences = senders.map_or(sequences, |senders| senders.sequences(&site));
    let deliveries = site.settle(sequences.iter().copied().max().unwrap()) as usize;
    if setup.has_parking() {
        site.wait_until_unparked();
    }
    Tally { deliveries, ..account::for_every_input(&site, inputs, &sequences, &counter) }
}

struct Rounds {
    schedule: Vec<Fault>,
    random: fastrand::Rng,
}

impl Rounds {
    /// Feeds the hosts one round around each fault, which strikes the host that `find_busy` awaits.
    fn play(
        &mut self,
        site: &mut Site,
        mut feed: impl FnMut(usize) + Send,
        find_busy: impl Fn(&Site, usize) -> usize,
    ) {
        for (round, fault) in self.schedule.iter().enumerate() {
            site.prepare_for(*fault);
            thread::scope(|scope| {
                scope.spawn(|| feed(round));
                let busy = find_busy(site, round);
                site.strike(*fault, busy, &mut self.random);
            });
        }
    }
}

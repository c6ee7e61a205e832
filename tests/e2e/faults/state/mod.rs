//! The set-ups with state: each input adds to its key's total, and some set or cancel a timer.

mod chains;
mod inputs;
mod outputs;
mod replays;
mod timers;

use std::thread;
use std::time::SystemTime;

use super::Rounds;
use super::setup::{Handler, PARKED_STREAM, REPLAY_STREAM, STATE_STREAM, Setup, State};
use super::site::Site;
use super::tally::Tally;
use crate::support::*;
use inputs::Inputs;
use replays::Replayer;

/// The broker's confirmation of an input.
#[derive(Clone, Copy, Debug)]
struct Receipt {
    sequence: u64,
    /// It had come by then. All times are in milliseconds since the Unix epoch.
    by: u64,
}

/// Each fault strikes in the midst of its round's burst, while dead letters are replayed.
pub fn run(setup: Setup, state: State, rounds: &mut Rounds, in_a_round: usize) -> Tally {
    let inputs = Inputs::new(state.key, setup.has_timers(), rounds.schedule.len(), in_a_round);
    // The grant alone makes the handler wait, so nothing listens there.
    let port = Port::reserve();
    let grant = match state.handler {
        Handler::RunsAhead => String::new(),
        Handler::Waits => format!("allow.http = [\"http://127.0.0.1:{}\"]", port.number),
    };
    let mut site = Site::start(setup, |_| grant.clone(), || |_: &[u8]| {});
    let (nats, mut receipts) = (site.nats.clone(), Vec::with_capacity(inputs.count()));
    let mut replayer = Replayer::new(&site);
    let feed = |round| {
        thread::scope(|scope| {
            scope.spawn(|| replayer.replay());
            publish(&nats, inputs, round, &mut receipts);
        })
    };
    rounds.play(&mut site, feed, |site, round| site.wait_for_host_that_logs(&Inputs::cue(round)));

    let last = receipts.iter().map(|receipt| receipt.sequence).max().unwrap();
    let deliveries = site.settle(last) as usize;
    wait_up_to(site.patience, "`dlq replay` to find nothing more, and not to fail", || {
        wait_until_quiet(&site, setup);
        replayer.replay().filter(|count| *count == 0)
    });
    site.settle(last);

    let Replayer { replays, restored, .. } = replayer;
    let mut tally =
        Tally { inputs: inputs.count(), deliveries, replays, restored, ..Tally::default() };
    let outputs = outputs::read(&site, inputs, &mut tally);
    chains::judge(&site, inputs, &receipts, &outputs, &mut tally);
    timers::judge(inputs, &receipts, &outputs, &mut tally);
    assert!(replays > 0 && restored > 0, "no letter was replayed twice");
    if setup.has_timers() && tally.flaws.is_empty() {
        assert!(tally.fired > 0 && tally.cancelled > 0, "no timer fired, or none was cancelled");
    }
    tally
}

/// In small groups, so that it is known closely when each input was stored.
fn publish(nats: &Client, inputs: Inputs, round: usize, receipts: &mut Vec<Receipt>) {
    for group in Vec::from_iter(inputs.round(round)).chunks(500) {
        let sequences = nats.publish_all_with_headers(group.iter().map(|it| inputs.message(*it)));
        let by = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 1;
        receipts.extend(sequences.into_iter().map(|sequence| Receipt { sequence, by }));
    }
}

/// Work moves from one stream to another, so all must be empty in two looks with no write between.
fn wait_until_quiet(site: &Site, setup: Setup) {
    let mut streams = setup.own_streams();
    streams.retain(|name| *name != STATE_STREAM);
    let mut before = None;
    wait_up_to(site.patience, &format!("{streams:?} to be empty"), || {
        if setup.has_parking() {
            site.wait_until_unparked();
        }
        let last_if_empty = |name: &&str| {
            let state = site.stream(name)["state"].take();
            let is_empty = match *name {
                // A `dlq replay` that a fault cuts short leaves its intent for the next sweep.
                REPLAY_STREAM => !site.has_subjects(name, "caddis.replay.p.*"),
                _ => state["messages"] == 0 || *name == PARKED_STREAM,
            };
            state["last_seq"].as_u64().filter(|_| is_empty)
        };
        let now: Option<Vec<u64>> = streams.iter().map(last_if_empty).collect();
        (std::mem::replace(&mut before, now.clone()) == now).then_some(now?)
    });
}

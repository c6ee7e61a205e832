//! Ways to use too much.

use std::hint::black_box;

use caddis_sdk::{Failure, Result, info};
use wasip2::clocks::monotonic_clock;
use wasip2::random::random::get_random_bytes;

use crate::Words;

pub fn obey(verb: &str, words: Words<'_>) -> Result<()> {
    let megabytes = || black_box(vec![1_u8; words.number(0).unwrap_or(1_usize) << 20]);
    match verb {
        "exit" => std::process::exit(0),
        "spin" => loop {
            black_box(());
        },
        "compute" => compute(words.number(0).unwrap_or(0)),
        "recurse" => _ = recurse(0),
        "alloc" => drop(megabytes()),
        // Address space only: no page is touched.
        "reserve" => _ = black_box(Vec::<u8>::with_capacity(words.number(0).unwrap_or(1) << 20)),
        "leak" => _ = megabytes().leak(),
        "random" => _ = get_random_bytes(words.number(0).unwrap_or(0)),
        "loop-on-import" => loop {
            black_box(get_random_bytes(64 << 10));
        },
        "flood-log" => loop {
            info!("{}", "flood ".repeat(1_000));
        },
        "flood-stdout" => loop {
            println!("{}", "flood ".repeat(1_000));
        },
        "flood-handles" => loop {
            std::mem::forget(monotonic_clock::subscribe_duration(1));
        },
        "long-authority" => {
            let request =
                wasip2::http::types::OutgoingRequest::new(wasip2::http::types::Fields::new());
            request.set_authority(Some(&"a".repeat(1 << 20))).ok();
        }
        "log-megabytes" => info!("{}", "x".repeat(words.number(0).unwrap_or(1_usize) << 20)),
        _ => return Err(Failure::reject("that is no command").code("unknown")),
    }
    Ok(())
}

/// Keeps a core busy for this long on any machine. A leap of the clock is time spent off the core.
fn compute(millis: u64) {
    let (mut nanos_left, mut before) = (millis * 1_000_000, monotonic_clock::now());
    while nanos_left > 0 {
        let now = monotonic_clock::now();
        nanos_left = nanos_left.saturating_sub((now - before).min(20_000));
        before = now;
    }
}

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if depth == u64::MAX { 0 } else { recurse(depth + 1).rotate_left(1) ^ recurse(depth + 2) }
}

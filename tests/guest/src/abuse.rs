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
        "compute" => (0..words.number(0).unwrap_or(0_u64)).for_each(|step| _ = black_box(step)),
        "recurse" => _ = recurse(0),
        "alloc" => drop(megabytes()),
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

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if depth == u64::MAX { 0 } else { recurse(depth + 1).rotate_left(1) ^ recurse(depth + 2) }
}

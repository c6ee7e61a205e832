//! `make bench`: Caddis beside native workers, on one real server. `docs/performance.md` has the
//! method. Arguments choose sections, and BENCH_ROUNDS the number of rounds. It needs Linux.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod chart;
mod console;
mod footprint;
mod latency;
mod letters;
mod native;
mod scaling;
mod stage;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/e2e/support/mod.rs"]
mod support;
mod throughput;
#[path = "guest/src/work.rs"]
mod work;

/// The native workers get the allocator that Caddis has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SECTIONS: [(&str, fn()); 14] = [
    ("transform", throughput::transform),
    ("consume", throughput::consume),
    ("large", throughput::large),
    ("languages", throughput::languages),
    ("patterns", throughput::patterns),
    ("order", scaling::keys_against_strict),
    ("latency", latency::at_a_steady_pace),
    ("memory", footprint::memory),
    ("idle", footprint::idle),
    ("start", footprint::start),
    ("http", scaling::waiting_on_http),
    ("neighbour", scaling::beside_spinners),
    ("console", console::with_many_letters),
    ("letters", letters::a_million),
];

fn main() {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [flag, kind] = &arguments[..]
        && flag == native::FLAG
    {
        return native::run(kind);
    }
    let names = SECTIONS.map(|(name, _)| name);
    assert!(arguments.iter().all(|word| names.contains(&&**word)), "the sections are {names:?}");
    for (name, section) in SECTIONS {
        if arguments.is_empty() || arguments.iter().any(|word| word == name) {
            section();
        }
    }
    chart::save();
}

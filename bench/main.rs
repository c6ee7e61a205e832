//! `make bench`: Caddis beside native workers, on one real server. `docs/performance.md` has the
//! method. Arguments choose sections, BENCH_ROUNDS sets the number of rounds, and BENCH_SCALE
//! multiplies every backlog. It needs Linux.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod buckets;
#[path = "bucket-guest/src/call.rs"]
mod call;
mod chart;
mod commands;
mod comparison;
mod console;
mod deploys;
mod edits;
mod footprint;
mod keys;
mod latency;
mod letters;
mod native;
mod partitions;
mod rate;
mod requests;
mod rivals;
mod scaling;
mod sql;
mod stage;
mod start;
mod state;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/e2e/support/mod.rs"]
mod support;
mod throughput;
mod trace;
mod webhooks;
#[path = "guest/src/work.rs"]
mod work;

/// The native workers get the allocator that Caddis has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SECTIONS: &[(&str, fn())] = &[
    ("transform", throughput::transform),
    ("consume", throughput::consume),
    ("large", throughput::large),
    ("go", throughput::go),
    ("python", throughput::python),
    ("javascript", throughput::javascript),
    ("patterns", throughput::patterns),
    ("order", throughput::order_by_key),
    ("dedupe", throughput::dedupe),
    ("state", state::beside_no_state),
    ("state-keys", state::many_keys),
    ("timers", state::timers),
    ("buckets", buckets::gets_and_puts),
    ("sql", sql::inserts),
    ("requests", requests::and_replies),
    ("webhooks", webhooks::beside_an_empty_route),
    ("bad-requests", webhooks::beside_bad_requests),
    ("latency", latency::at_a_steady_pace),
    ("memory", footprint::memory),
    ("idle", footprint::idle),
    ("start", footprint::start),
    ("link", start::few_pipelines),
    ("pipelines", start::many_pipelines),
    ("chain", start::a_long_chain),
    ("http", scaling::waiting_on_http),
    ("rate", rate::over_all_hosts),
    ("hosts", partitions::over_hosts),
    ("partitions", partitions::on_one_host),
    ("leave", partitions::a_clean_leave),
    ("idle-partitions", partitions::idle),
    ("neighbour", scaling::beside_spinners),
    ("keys", keys::beside_a_flood),
    ("commands", commands::for_authors),
    ("edits", edits::under_dev),
    ("deploys", deploys::under_load),
    ("console", console::with_many_letters),
    ("letters", letters::a_million),
    ("trace", trace::a_million),
];

fn main() {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [flag, kind] = &arguments[..]
        && flag == native::FLAG
    {
        return native::run(kind.parse().unwrap());
    }
    if let [flag, port] = &arguments[..]
        && flag == webhooks::EMPTY_FLAG
    {
        return webhooks::serve_empty_route(port.parse().unwrap());
    }
    let names = SECTIONS.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    assert!(arguments.iter().all(|word| names.contains(&&**word)), "the sections are {names:?}");
    for (name, section) in SECTIONS {
        if arguments.is_empty() || arguments.iter().any(|word| word == name) {
            section();
        }
    }
    chart::save();
}

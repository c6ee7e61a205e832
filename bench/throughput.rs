//! How fast each worker empties a backlog, and at what cost.

use crate::chart;
use crate::comparison::Comparison;
use crate::rivals::{FASTSTREAM, GO, NODE, RAW_FASTSTREAM, RAW_NODE};
use crate::stage::{FRESH, REUSE, RUST, Stage, TUTORIAL, Worker, order, scaled};
use crate::support::build_handler;

const WORKERS: [Worker; 5] = [TUTORIAL, RUST, GO, REUSE, FRESH];
const PLAIN: Worker = Worker::Caddis("plain", "");

pub fn transform() {
    let stage = Stage::new("transform", scaled(300_000), 0);
    let comparison = compare(&stage, &WORKERS, |worker| if worker == TUTORIAL { 20 } else { 1 });
    against_best_native("Transform", &comparison);
    chart::add("Transform", &comparison);
}

pub fn consume() {
    let comparison = compare(&Stage::new("consume", scaled(500_000), 0), &WORKERS, |_| 1);
    against_best_native("Consume", &comparison);
    chart::add("Consume", &comparison);
}

pub fn large() {
    for (title, work) in [("Transform, 10 KB", "transform"), ("Consume, 10 KB", "consume")] {
        let stage = Stage::new(work, scaled(50_000), 10_000);
        against_best_native(title, &compare(&stage, &WORKERS[1..], |_| 1));
    }
}

pub fn go() {
    language("Go", "go/totals.go", &[GO]);
}

pub fn python() {
    language("Python", "totals.py", &[FASTSTREAM, RAW_FASTSTREAM]);
}

pub fn javascript() {
    language("JavaScript", "totals.js", &[NODE, RAW_NODE]);
}

fn language(name: &str, source: &str, rivals: &[Worker]) {
    let handler = build_handler(&format!("bench/languages/{source}"));
    let [reuse, fresh] = [REUSE, FRESH].map(|worker| {
        let Worker::Caddis(name, settings) = worker else { unreachable!() };
        Worker::Caddis(name, format!("handler = {handler:?}\n{settings}").leak())
    });
    let (workers, title) = ([rivals, &[reuse, fresh]].concat(), format!("Transform in {name}"));
    let stage = Stage::new("transform", scaled(240_000), 0);
    let comparison = compare(&stage, &workers, |worker| match worker {
        RAW_NODE | GO => 1,
        NODE | RAW_FASTSTREAM => 2,
        _ => 4,
    });
    comparison.print(&title, rivals);
    chart::add(&title, &comparison);
}

pub fn patterns() {
    let workers = [
        PLAIN,
        Worker::Caddis("batches of 100", "batch.size = 100"),
        Worker::Caddis("`ack = \"all\"`", "ack = \"all\""),
    ];
    for (title, work, messages) in [
        ("Transform, with patterns", "transform", 150_000),
        ("Consume, with patterns", "consume", 300_000),
    ] {
        compare(&Stage::new(work, scaled(messages), 0), &workers, |_| 1).print(title, &[PLAIN]);
    }
}

pub fn order_by_key() {
    let stage = Stage::with_subjects("transform", scaled(200_000), |number| {
        (format!("in.{}.transform", number % 1_000), order(number, 0))
    });
    let workers = [PLAIN, Worker::Caddis("in order", "order = { key = \"subject:2\" }")];
    compare(&stage, &workers, |_| 1).print("Transform, over 1,000 order keys", &[PLAIN]);
}

pub fn dedupe() {
    let stage = Stage::new("transform", scaled(100_000), 0);
    let workers = [PLAIN, Worker::Caddis("with `dedupe`", "dedupe = { key = \"json:/id\" }")];
    compare(&stage, &workers, |_| 1).print("Transform, over distinct dedupe keys", &[PLAIN]);
}

/// The backlog is divided by a worker's `slowness`, so that all laps take about as long.
fn compare<'a>(
    stage: &Stage,
    workers: &'a [Worker],
    slowness: impl Fn(Worker) -> usize,
) -> Comparison<'a> {
    Comparison::of(workers, |worker| {
        let lap = stage.lap(worker, stage.messages / slowness(worker), "");
        stage.check_last_total();
        lap
    })
}

fn against_best_native(title: &str, comparison: &Comparison) {
    let best = std::cmp::max_by_key(RUST, GO, |worker| comparison.pace(*worker) as u64);
    comparison.print(title, &[best]);
}

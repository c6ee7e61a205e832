//! How fast each worker empties a backlog, and at what cost.

use crate::chart;
use crate::stage::{FRESH, Lap, REUSE, Spread, Stage, Worker, alternate, table};
use crate::support::build_handler;

const WORKERS: [Worker; 4] = [Worker::Tutorial, Worker::Native, REUSE, FRESH];

pub fn transform() {
    compare("Transform", "transform", 200_000, 0, &WORKERS);
}

pub fn consume() {
    compare("Consume", "consume", 300_000, 0, &WORKERS);
}

/// The native worker acks every message here too, so these ratios credit the setting, not the host.
pub fn patterns() {
    let workers = [
        Worker::Native,
        FRESH,
        Worker::Caddis("fresh, batches of 100", "batch.size = 100"),
        Worker::Caddis("fresh, `ack = \"all\"`", "ack = \"all\""),
        Worker::Caddis("fresh, both", "ack = \"all\"\nbatch.size = 100"),
    ];
    compare("Transform, with patterns", "transform", 100_000, 0, &workers);
    compare("Consume, with patterns", "consume", 200_000, 0, &workers);
}

pub fn languages() {
    let mut workers = vec![Worker::Native, FRESH];
    for (language, extension) in [("Python", "py"), ("JavaScript", "js")] {
        let handler = build_handler(&format!("bench/languages/totals.{extension}"));
        for instance in ["fresh", "reuse"] {
            let settings = format!("handler = {handler:?}\ninstance = {instance:?}");
            workers.push(Worker::Caddis(format!("{language}, {instance}").leak(), settings.leak()));
        }
    }
    compare("Transform, by language", "transform", 20_000, 0, &workers);
}

pub fn large() {
    compare("Transform, 10 KB", "transform", 40_000, 10_000, &WORKERS[1..]);
    compare("Consume, 10 KB", "consume", 40_000, 10_000, &WORKERS[1..]);
}

fn compare(title: &str, work: &str, messages: usize, bytes: usize, workers: &[Worker]) {
    let stage = Stage::new(work, messages, bytes);
    let share = |worker| {
        if worker == Worker::Tutorial && work == "transform" { messages / 10 } else { messages }
    };
    let laps = alternate(workers, |worker| stage.lap(worker, share(worker), ""));
    let native = &laps[workers.iter().position(|worker| *worker == Worker::Native).unwrap()];

    table(
        title,
        &[
            "Worker",
            "Messages a second",
            "Against best native",
            "Worker µs",
            "Broker µs",
            "Peak MiB",
        ],
    );
    for (worker, laps) in workers.iter().zip(&laps) {
        let spread = |measure: fn(&Lap) -> f64| Spread::of(laps.iter().map(measure));
        let pace = spread(|lap| lap.per_second);
        let ratio = Spread::of(
            laps.iter().zip(native).map(|(lap, native)| lap.per_second / native.per_second),
        );
        let [own, broker, peak] =
            [|l: &Lap| l.worker_micros, |l: &Lap| l.broker_micros, |l: &Lap| l.peak_mebibytes]
                .map(|m| spread(m).median());
        println!(
            "| {} | {pace} | {ratio:.2} | {own:.1} | {broker:.1} | {peak:.0} |",
            worker.name()
        );
        if workers == WORKERS {
            chart::add(title, worker.name(), pace.median());
        }
    }
}

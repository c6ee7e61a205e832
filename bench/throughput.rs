//! How fast each worker empties a backlog, and at what cost.

use crate::chart;
use crate::stage::{
    FRESH, Lap, REUSE, RUST, Spread, Stage, TUTORIAL, Worker, alternate, order, scaled, table,
};
use crate::support::build_handler;

const WORKERS: [Worker; 4] = [TUTORIAL, RUST, REUSE, FRESH];
const PLAIN: Worker = Worker::Caddis("plain", "");

pub fn transform() {
    compare("Transform", "transform", 200_000, 0, &WORKERS);
}

pub fn consume() {
    compare("Consume", "consume", 300_000, 0, &WORKERS);
}

/// The native worker acks every message here too, so these ratios credit the setting, not the host.
pub fn patterns() {
    let workers = [
        RUST,
        FRESH,
        Worker::Caddis("fresh, batches of 100", "batch.size = 100"),
        Worker::Caddis("fresh, `ack = \"all\"`", "ack = \"all\""),
        Worker::Caddis("fresh, both", "ack = \"all\"\nbatch.size = 100"),
    ];
    compare("Transform, with patterns", "transform", 100_000, 0, &workers);
    compare("Consume, with patterns", "consume", 200_000, 0, &workers);
}

pub fn languages() {
    let mut workers = vec![RUST, FRESH];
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

pub fn order_by_key() {
    let stage = Stage::with_subjects("transform", scaled(200_000), |number| {
        (format!("in.{}.transform", number % 1_000), order(number, 0))
    });
    let workers = [PLAIN, Worker::Caddis("in order", "order = { key = \"subject:2\" }")];
    Comparison::on(&stage, &workers).print("Transform, over 1,000 order keys", &[PLAIN]);
}

pub fn dedupe() {
    let stage = Stage::new("transform", scaled(100_000), 0);
    let workers = [PLAIN, Worker::Caddis("with `dedupe`", "dedupe = { key = \"json:/id\" }")];
    Comparison::on(&stage, &workers).print("Transform, over distinct dedupe keys", &[PLAIN]);
}

fn compare(title: &str, work: &str, messages: usize, bytes: usize, workers: &[Worker]) {
    let stage = Stage::new(work, scaled(messages), bytes);
    let is_slow = |worker| worker == TUTORIAL && work == "transform";
    let share = |worker| stage.messages / if is_slow(worker) { 10 } else { 1 };
    let comparison = Comparison::of(workers, |worker| stage.lap(worker, share(worker), ""));
    comparison.print(title, &[RUST]);
    if workers == WORKERS {
        workers
            .iter()
            .for_each(|&worker| chart::add(title, worker.name(), comparison.pace(worker)));
    }
}

/// Each worker's laps, round by round.
pub struct Comparison<'a> {
    pub workers: &'a [Worker],
    pub laps: Vec<Vec<Lap>>,
}

impl<'a> Comparison<'a> {
    pub fn of(workers: &'a [Worker], lap: impl FnMut(Worker) -> Lap) -> Self {
        Self { workers, laps: alternate(workers, lap) }
    }

    /// Each worker empties the whole backlog.
    fn on(stage: &Stage, workers: &'a [Worker]) -> Self {
        Self::of(workers, |worker| stage.lap(worker, stage.messages, ""))
    }

    fn laps_of(&self, worker: Worker) -> &[Lap] {
        &self.laps[self.workers.iter().position(|known| *known == worker).unwrap()]
    }

    fn spread(&self, worker: Worker, measure: fn(&Lap) -> f64) -> Spread {
        Spread::of(self.laps_of(worker).iter().map(measure))
    }

    fn pace(&self, worker: Worker) -> f64 {
        self.spread(worker, |lap| lap.per_second).median()
    }

    /// Sets each worker against the fastest of `yardsticks`.
    pub fn print(&self, title: &str, yardsticks: &[Worker]) {
        let best = *yardsticks.iter().max_by_key(|worker| self.pace(**worker) as u64).unwrap();
        let against = format!("Against {}", best.name());
        table(
            title,
            &["Worker", "Messages a second", &against, "Worker µs", "Broker µs", "Peak MiB"],
        );
        for &worker in self.workers {
            let rounds = self.laps_of(worker).iter().zip(self.laps_of(best));
            println!(
                "| {} | {} | {:.2} | {:.1} | {:.1} | {:.0} |",
                worker.name(),
                self.spread(worker, |lap| lap.per_second),
                Spread::of(rounds.map(|(lap, best)| lap.per_second / best.per_second)),
                self.spread(worker, |lap| lap.worker_micros).median(),
                self.spread(worker, |lap| lap.broker_micros).median(),
                self.spread(worker, |lap| lap.peak_mebibytes).median(),
            );
        }
    }
}

//! Workers' laps, set against each other round by round.

use crate::stage::{Lap, Spread, Worker, alternate, table};

pub struct Comparison<'a> {
    pub workers: &'a [Worker],
    /// For each worker, a lap from each round.
    pub laps: Vec<Vec<Lap>>,
}

impl<'a> Comparison<'a> {
    pub fn of(workers: &'a [Worker], lap: impl FnMut(Worker) -> Lap) -> Self {
        Self { workers, laps: alternate(workers, lap) }
    }

    fn laps_of(&self, worker: Worker) -> &[Lap] {
        &self.laps[self.workers.iter().position(|known| *known == worker).unwrap()]
    }

    fn spread(&self, worker: Worker, measure: fn(&Lap) -> f64) -> Spread {
        Spread::of(self.laps_of(worker).iter().map(measure))
    }

    pub fn pace(&self, worker: Worker) -> f64 {
        self.spread(worker, |lap| lap.per_second).median()
    }

    /// There is a column of ratios for each of `yardsticks`.
    pub fn print(&self, title: &str, yardsticks: &[Worker]) {
        let against = Vec::from_iter(yardsticks.iter().map(|it| format!("Against {}", it.name())));
        let mut columns = vec!["Worker", "Messages a second"];
        columns.extend(against.iter().map(String::as_str));
        columns.extend(["Worker µs", "Broker µs", "Peak MiB"]);
        table(title, &columns);
        for &worker in self.workers {
            let ratios = yardsticks.iter().map(|&yardstick| {
                let rounds = self.laps_of(worker).iter().zip(self.laps_of(yardstick));
                let ratio =
                    Spread::of(rounds.map(|(own, other)| own.per_second / other.per_second));
                if worker == yardstick { " |".into() } else { format!(" {ratio:.2} |") }
            });
            println!(
                "| {} | {} |{} {:.1} | {:.1} | {:.0} |",
                worker.name(),
                self.spread(worker, |lap| lap.per_second),
                String::from_iter(ratios),
                self.spread(worker, |lap| lap.worker_micros).median(),
                self.spread(worker, |lap| lap.broker_micros).median(),
                self.spread(worker, |lap| lap.peak_mebibytes).median(),
            );
        }
    }
}

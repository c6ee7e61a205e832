//! The time from publishing an order to seeing its output, at 1,000 messages a second.

use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use serde_json::{Value, json};

use crate::rivals::GO;
use crate::stage::{FRESH, REUSE, RUST, Spread, Stage, Worker, alternate, order, scaled, table};
use crate::work::OUTPUT_SUBJECT;

const WARM_UP: usize = 300;

pub fn at_a_steady_pace() {
    let workers = [RUST, GO, REUSE, FRESH];
    print("Latency in µs", &workers, &alternate(&workers, measure), &[RUST, GO]);
}

/// Sets each worker's runs against those of the native worker with the lowest median.
pub fn print(title: &str, workers: &[Worker], runs: &[Vec<Spread>], natives: &[Worker]) {
    let (best, best_runs) = (workers.iter().zip(runs))
        .filter(|(worker, _)| natives.contains(worker))
        .min_by_key(|(_, runs)| Spread::of(runs.iter().map(Spread::median)).median() as u64)
        .unwrap();
    let against = format!("Against {}", best.name());
    table(title, &["Worker", "Median", &against, "99th percentile", &against]);
    for (worker, own) in workers.iter().zip(runs) {
        let cells = [0.5, 0.99].map(|share| {
            let ratio = Spread::of(
                own.iter()
                    .zip(best_runs)
                    .map(|(run, native)| run.quantile(share) / native.quantile(share)),
            );
            format!("{} | {ratio:.2}", Spread::of(own.iter().map(|run| run.quantile(share))))
        });
        println!("| {} | {} |", worker.name(), cells.join(" | "));
    }
}

fn measure(worker: Worker) -> Spread {
    let messages = WARM_UP + scaled(2_000);
    let stage = Stage::new("transform", 1, 0);
    let _process = stage.start(worker, 1, "");
    stage.rig.nats.wait_for_count("OUT", 1);
    // One thread sends and receives, so that the measuring adds few wake-ups of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let latencies = runtime.block_on(async {
        let client = async_nats::connect(stage.rig.server.url()).await.unwrap();
        let mut outputs = client.subscribe(OUTPUT_SUBJECT).await.unwrap();
        let (mut sent, mut latencies) = (Vec::new(), Vec::new());
        let mut pace = tokio::time::interval(Duration::from_millis(1));
        while latencies.len() < messages {
            tokio::select! {
                _ = pace.tick(), if sent.len() < messages => {
                    let payload = order(sent.len(), 0);
                    sent.push(Instant::now());
                    client.publish("in.transform", payload.into()).await.unwrap();
                }
                output = tokio::time::timeout(Duration::from_secs(10), outputs.next()) => {
                    let now = Instant::now();
                    let priced: Value = serde_json::from_slice(&output.unwrap().unwrap().payload).unwrap();
                    assert_eq!(priced["total_cents"], json!(11_097));
                    let number: usize = priced["id"].as_str().unwrap().parse().unwrap();
                    latencies.push((now - sent[number]).as_secs_f64() * 1e6);
                }
            }
        }
        latencies
    });
    Spread::of(latencies.into_iter().skip(WARM_UP))
}

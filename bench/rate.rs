//! How closely one to eight hosts keep a `rate`.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::stage::{Stage, Worker, scaled, table};

const SECONDS: usize = 4;

pub fn over_all_hosts() {
    table(
        "A rate over all hosts",
        &[
            "`rate`",
            "Hosts",
            "Messages a second",
            "Of the rate",
            "Busiest second",
            "Bookings a second",
        ],
    );
    for rate in [100, scaled(50_000)] {
        let stage = Stage::new("consume", rate * (SECONDS + 4), 0);
        let rig = &stage.rig;
        for hosts in [1, 2, 4, 8] {
            let settings = format!("instance = 'reuse'\nrate = '{rate}/s'");
            let worker = Worker::Caddis("", settings.leak());
            // The pause lets all hosts begin together.
            let mut running = vec![stage.start(worker, stage.messages, "")];
            running[0].wait_for_log("INFO running");
            rig.caddis("pause p").succeeded();
            running.extend((1..hosts).map(|_| rig.run()));
            rig.caddis("resume p").succeeded();
            let readings = Vec::from_iter((0..=SECONDS).map(|_| {
                sleep(Duration::from_secs(1));
                let booked = rig.nats.stream("KV_caddis_control")["state"]["last_seq"].as_f64();
                (settled(&rig.nats.consumer("IN", "p")), Instant::now(), booked.unwrap())
            }));
            let pace = |from: usize, to: usize| {
                let ((early, began, booked), (late, ended, more)) = (readings[from], readings[to]);
                [late - early, more - booked].map(|count| count / (ended - began).as_secs_f64())
            };
            let [mean, bookings] = pace(0, SECONDS);
            let busiest =
                (0..SECONDS).map(|second| pace(second, second + 1)[0]).fold(0.0, f64::max);
            let share = mean / rate as f64;
            println!(
                "| {rate}/s | {hosts} | {mean:.0} | {share:.3} | {busiest:.0} | {bookings:.0} |"
            );
        }
    }
}

fn settled(consumer: &Value) -> f64 {
    consumer["delivered"]["stream_seq"].as_f64().unwrap()
        - consumer["num_ack_pending"].as_f64().unwrap()
}

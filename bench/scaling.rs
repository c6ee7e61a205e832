//! How a pipeline scales with `concurrency`, and what a bad neighbour costs it.

use serde_json::json;

use crate::stage::{FRESH, Spread, Stage, Worker, alternate, scaled, table};
use crate::support::*;

pub fn waiting_on_http() {
    let mock = Mock::start();
    let script = format!("http {}/slow?50", mock.origin());
    let stage = Stage::with("transform", scaled(60_000), |_| script.clone().into_bytes());
    table(
        "A handler that waits 50 ms on HTTP",
        &["`concurrency`", "Messages a second", "Of the ideal", "Worker µs", "Peak MiB"],
    );
    for concurrency in [10, 100, 1_000] {
        let settings = format!(
            "handler = {:?}\nconcurrency = {concurrency}\n{}",
            guest("unruly"),
            mock.grant()
        );
        let lap = stage.lap(Worker::Caddis("", settings.leak()), scaled(60 * concurrency), "");
        let ideal = lap.per_second / (20 * concurrency) as f64;
        println!(
            "| {concurrency} | {:.0} | {ideal:.2} | {:.0} | {:.0} |",
            lap.per_second, lap.worker_micros, lap.peak_mebibytes
        );
        mock.seen.lock().requests.clear();
    }
}

pub fn beside_spinners() {
    let stage = Stage::new("transform", scaled(100_000), 0);
    stage.rig.nats.create_stream(json!({ "name": "SPIN", "subjects": ["spin"] }));
    stage.rig.nats.publish_numbered("spin", "spin", 10_000);
    let spinners =
        format!("[pipelines.spinners]\nhandler = {:?}\nstream = 'SPIN'", guest("unruly"));
    let laps = alternate(&["", &spinners], |neighbour| {
        stage.lap(FRESH, stage.messages, neighbour).per_second
    });
    let spun = stage.rig.nats.consumer("SPIN", "spinners");
    assert!(spun["delivered"]["stream_seq"].as_u64() >= Some(16), "nothing spun");
    assert!(spun["num_pending"].as_u64() > Some(0), "the spinners ran out of work");
    let ratio = Spread::of(laps[1].iter().zip(&laps[0]).map(|(beside, alone)| beside / alone));
    println!("\nBeside 16 spinning handlers, a pipeline keeps {ratio:.2} of its pace");
}

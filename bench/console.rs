//! The console with 100,000 dead letters, and what it costs a pipeline.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::stage::{FRESH, Spread, Stage, Worker, alternate, table};
use crate::support::*;

const LETTERS: usize = 100_000;
const TOKEN: &str = "the-token-of-the-benchmark";
const PAGES: [&str; 4] =
    ["/", "/letters", "/letters?code=asked&subject=in.*&from=500", "/letters/50000"];

fn get(port: &Port, path: &str) -> Option<Reply> {
    request(port.number, &format!("GET {path}"), &[&format!("Authorization: Bearer {TOKEN}")], "")
}

pub fn with_many_letters() {
    let port = Port::reserve();
    let admin = format!("[admin]\nlisten = \"127.0.0.1:{}\"\ntoken = {TOKEN:?}", port.number);
    let stage = Stage::new("transform", 200_000, 0);
    let rejecting = format!("handler = {:?}\nconfig.script = \"reject no\"", guest("unruly"));
    let host = stage.start(Worker::Caddis("", rejecting.leak()), LETTERS, &admin);
    stage.rig.nats.wait_for_count("CADDIS_DLQ", LETTERS);

    let began = Instant::now();
    wait_until("it to read them", || {
        get(&port, "/letters").unwrap().text().contains("1–50 of 100,000")
    });
    println!("\nThe console first reads {LETTERS} dead letters in {:.1?}", began.elapsed());
    table("After that", &["Page", "Milliseconds"]);
    for path in PAGES {
        let times = (0..11).map(|_| {
            std::thread::sleep(Duration::from_millis(200));
            let began = Instant::now();
            assert_eq!(get(&port, path).unwrap().status, 200);
            began.elapsed().as_secs_f64() * 1e3
        });
        println!("| `{path}` | {} |", Spread::of(times));
    }
    drop(host);

    // Each lap has a new host, whose console must read the letters again while the pipeline runs.
    let laps = alternate(&[("", 0), (&admin, 0), (&admin, 8)], |(config, visitors)| {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            for visitor in 0..visitors {
                let (port, is_over) = (&port, &is_over);
                scope.spawn(move || {
                    while !is_over.load(Relaxed) {
                        get(port, PAGES[visitor % PAGES.len()]);
                        std::thread::sleep(Duration::from_millis(100));
                    }
                });
            }
            let lap = stage.lap(FRESH, stage.messages, config);
            is_over.store(true, Relaxed);
            lap.per_second
        })
    });
    let share = |case: usize| {
        Spread::of(laps[case].iter().zip(&laps[0]).map(|(with, without)| with / without))
    };
    println!(
        "\nWith [admin], a pipeline keeps {:.2} of its pace; with 8 visitors too, {:.2}",
        share(1),
        share(2)
    );
}

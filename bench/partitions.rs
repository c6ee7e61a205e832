//! What partitions gain over several hosts, and what they cost on one.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::stage::{Spread, Stage, Stopwatch, alternate, cpu_time, scaled, table};
use crate::support::*;

const ORDERED: &str = "subjects = []\norder.key = \"subject:2\"";

fn outputs(rig: &Rig) -> usize {
    rig.nats.count("OUT")
}

fn wait_for_outputs(rig: &Rig, count: usize) {
    let is_done = |_: &u32| {
        std::thread::sleep(Duration::from_millis(5));
        outputs(rig) >= count
    };
    (0..30_000).find(is_done).expect("the hosts finish");
}

fn wait_until_shared(rig: &Rig, hosts: usize, each: usize) {
    wait_until("the hosts to share the partitions", || {
        let status = rig.status("p");
        let has_its_share = |host: &&Value| {
            host["state"] == "running" && host["partitions"].as_array().unwrap().len() == each
        };
        status["hosts"].as_array().unwrap().iter().filter(has_its_share).count() == hosts
    });
}

pub fn over_hosts() {
    const PARTITIONS: usize = 48;
    table(
        "A handler that waits 50 ms, with `concurrency = 16` and 48 partitions",
        &["Hosts", "Messages a second", "Times one host"],
    );
    let mut alone = None;
    for hosts in [1, 3, 8] {
        let rig = Rig::new(&format!("{ORDERED}\nconcurrency = 16\npartitions = {PARTITIONS}"));
        let _hosts = Vec::from_iter((0..hosts).map(|_| rig.run()));
        wait_until_shared(&rig, hosts, PARTITIONS / hosts);
        let (messages, began) = (scaled(1_500 * hosts), Instant::now());
        let message = |number| (format!("in.{}", number % 5_000), "sleep 50; output out.x".into());
        rig.nats.publish_all((0..messages).map(message));
        wait_for_outputs(&rig, messages);
        let per_second = messages as f64 / began.elapsed().as_secs_f64();
        let times = per_second / *alone.get_or_insert(per_second);
        println!("| {hosts} | {per_second:.0} | {times:.2} |");
    }
}

pub fn on_one_host() {
    let stage = Stage::with_subjects("transform", scaled(200_000), |number| {
        (format!("in.{}.transform", number % 10_000), crate::stage::order(number, 0))
    });
    let (rig, cases) = (&stage.rig, [0, 16, 64, 256]);
    let mut number = 0;
    let laps = alternate(&cases, |partitions| {
        // A name of its own gives each lap a new consumer and a new queue.
        number += 1;
        rig.nats.try_api("STREAM.DELETE.OUT", Value::Null);
        rig.nats.create_stream(json!({ "name": "OUT", "subjects": ["out.>"] }));
        let mut settings = format!("handler = {:?}\n{ORDERED}\n", guest("totals"));
        if partitions > 0 {
            settings += &format!("partitions = {partitions}");
        }
        rig.write("config.toml", pipeline(&format!("p{number}"), &settings));
        let mut host = [rig.spawn("run")];
        wait_for_outputs(rig, 1);
        let (before, stopwatch) = (outputs(rig), Stopwatch::start(rig, &host));
        wait_for_outputs(rig, stage.messages);
        let lap = stopwatch.lap((stage.messages - before) as f64);
        host[0].stop();
        assert_eq!(outputs(rig), stage.messages);
        rig.nats.try_api(&format!("STREAM.DELETE.CADDIS_QUEUE_p{number}"), Value::Null);
        lap
    });
    table(
        "Order by key on one host",
        &["Partitions", "Messages a second", "Of none", "Worker µs", "Broker µs", "Peak MiB"],
    );
    for (partitions, own) in cases.iter().zip(&laps) {
        let median = |of: fn(&crate::stage::Lap) -> f64| Spread::of(own.iter().map(of)).median();
        let ratios = own.iter().zip(&laps[0]).map(|(own, none)| own.per_second / none.per_second);
        println!(
            "| {partitions} | {:.0} | {:.2} | {:.1} | {:.1} | {:.0} |",
            median(|lap| lap.per_second),
            Spread::of(ratios),
            median(|lap| lap.worker_micros),
            median(|lap| lap.broker_micros),
            median(|lap| lap.peak_mebibytes),
        );
    }
}

pub fn a_clean_leave() {
    const PARTITIONS: usize = 48;
    const KEYS: usize = 1_000;
    let laps = alternate(&[()], |()| {
        let rig = Rig::new(&format!("{ORDERED}\nconcurrency = 16\npartitions = {PARTITIONS}"));
        let mut hosts = Vec::from_iter((0..3).map(|_| rig.run()));
        wait_until_shared(&rig, 3, PARTITIONS / 3);
        let message = |number| (format!("in.{}", number % KEYS), "sleep 50; echo".into());
        rig.nats.publish_all((0..4 * KEYS).map(message));
        wait_for_outputs(&rig, KEYS / 2);
        let began = Instant::now();
        hosts[0].stop();
        let exited = began.elapsed();
        wait_until_shared(&rig, 2, PARTITIONS / 2);
        let shared = began.elapsed();
        assert!(rig.nats.echoes(4 * KEYS).iter().all(|echo| echo["attempt"] == 1));
        [exited, shared].map(|it| it.as_secs_f64() * 1e3)
    });
    table(
        "One of three hosts leaves, with 48 partitions and a backlog: ms from the signal until",
        &["It has exited", "The others have its partitions"],
    );
    let [exited, shared] = [0, 1].map(|it| Spread::of(laps[0].iter().map(|lap| lap[it])));
    println!("| {exited} | {shared} |");
}

pub fn idle() {
    // A pull lasts this long.
    const SPAN: Duration = Duration::from_secs(30);
    table(
        "One idle pipeline with an order key, on one host",
        &[
            "Partitions",
            "Connections",
            "Subscriptions",
            "MiB",
            "Of a core",
            "Sent a second",
            "Received a second",
        ],
    );
    side_by_side([0, 16, 256], |partitions| {
        let (monitor, server) = Monitor::with_server();
        let line =
            if partitions > 0 { format!("partitions = {partitions}") } else { String::new() };
        let rig = Rig::on(server, &config_of_p(&format!("{ORDERED}\n{line}")));
        let host = rig.run();
        rig.nats.publish_all((0..2_000).map(|key| (format!("in.{key}"), "echo".into())));
        wait_for_outputs(&rig, 2_000);
        std::thread::sleep(Duration::from_secs(5));
        let figures = || {
            let all = monitor.get("/connz");
            let is_the_hosts =
                |it: &&Value| it["name"].as_str().is_some_and(|it| it.contains("caddis"));
            let own =
                Vec::from_iter(all["connections"].as_array().unwrap().iter().filter(is_the_hosts));
            let sum = |name| own.iter().map(|it| it[name].as_f64().unwrap()).sum::<f64>();
            (own.len(), ["subscriptions", "in_msgs", "out_msgs"].map(sum), cpu_time(host.id()))
        };
        let (_, before, used) = figures();
        std::thread::sleep(SPAN);
        let (connections, after, now_used) = figures();
        let [sent, received] = [1, 2].map(|it| (after[it] - before[it]) / SPAN.as_secs_f64());
        println!(
            "| {partitions} | {connections} | {} | {} | {:.2}% | {sent:.1} | {received:.1} |",
            after[0],
            host.resident_mebibytes(),
            (now_used - used).div_duration_f64(SPAN) * 100.0,
        );
    });
}

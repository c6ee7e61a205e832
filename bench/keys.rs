//! `per_key`: a healthy key beside one that is slow, one that is told to wait, and one that is down
//! with a flood. Then the same flood spread over very many keys.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::stage::{Spread, Stage, Worker, scaled, table};
use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(600);
const OTHERS: [(&str, &str); 2] = [("in.slow", "sleep 3000"), ("in.limited", "unavailable 1000")];
const EACH_OTHER: usize = 2_000;

pub fn beside_a_flood() {
    let columns = [
        "Keys that are down",
        "Messages",
        "Seconds to park",
        "A healthy key's ms",
        "Seconds to drain",
        "Peak MiB",
    ];
    table("Keeping keys apart", &columns);
    run("one", scaled(500_000), 1, "");
    run("one, in order", scaled(500_000), 1, "order.key = 'subject:2'");
    run("many", scaled(500_000), scaled(40_000), "");
}

fn run(name: &str, flood: usize, keys: usize, order: &str) {
    let messages = flood + OTHERS.len() * EACH_OTHER;
    let stage =
        Stage::with_subjects("keys", messages, |number| match OTHERS.get(number / EACH_OTHER) {
            Some((subject, script)) => ((*subject).into(), (*script).into()),
            None => (format!("in.{}", number % keys), format!("unavailable #{number:0240}").into()),
        });
    let settings = format!(
        "handler = {:?}\ninstance = 'reuse'\nper_key.key = 'subject:2'\n{order}",
        guest("unruly")
    );
    let (rig, host) = (&stage.rig, stage.start(Worker::Caddis("", settings.leak()), messages, ""));
    let consumer = || rig.nats.try_api("CONSUMER.INFO.IN.p", serde_json::Value::Null);
    let seconds_until = |what: &str, holds: &dyn Fn() -> bool| {
        let began = Instant::now();
        wait_up_to(PATIENCE, what, || holds().then_some(()));
        began.elapsed().as_secs_f64()
    };
    seconds_until("a delivery", &|| {
        consumer().is_some_and(|it| it["delivered"]["stream_seq"] != 0)
    });
    let to_park = seconds_until("the flood to be read", &|| {
        consumer().is_some_and(|it| it["num_pending"] == 0)
    });

    let mut outputs = rig.nats.subscribe("out.echo");
    let latency = Spread::of((0..100).map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        let began = Instant::now();
        rig.nats.publish("in.healthy", "echo");
        outputs.next();
        began.elapsed().as_secs_f64() * 1e3
    }));

    // The handler now succeeds on every message.
    let config = std::fs::read_to_string(rig.path("config.toml")).unwrap();
    rig.write("config.toml", config.replace("instance =", "config.script = 'ok'\ninstance ="));
    host.signal(Signal::HUP);
    let to_drain = seconds_until("all to run", &|| rig.nats.count("CADDIS_PARKED_p") == 0);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.status("p")["hosts"][0]["settled"], messages + 100, "each ran once");
    let peak = peak_mebibytes(host.id()).unwrap();
    let name = if keys > 1 { &keys.to_string() } else { name };
    println!("| {name} | {flood} | {to_park:.1} | {latency:.1} | {to_drain:.1} | {peak:.0} |");
}

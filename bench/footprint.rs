//! Memory under a backlog, the cost of idling, and the time to start.

use std::time::{Duration, Instant};

use crate::stage::{FRESH, Spread, Stage, Worker, cpu_time, rounds, scaled, table};
use crate::support::*;

pub fn memory() {
    table("Peak resident memory at default settings", &["Backlog", "MiB"]);
    let stage = Stage::new("transform", scaled(1_000_000), 0);
    for messages in [100_000, 1_000_000].map(scaled) {
        println!("| {messages} orders | {:.0} |", stage.lap(FRESH, messages, "").peak_mebibytes);
    }
    let forward =
        format!("handler = {:?}\nconfig.script = \"forward out.copy\"", guest("unruly")).leak();
    let stage = Stage::with("transform", scaled(1_000), |_| vec![b'x'; (1 << 20) - 200]);
    println!(
        "| {} messages of 1 MiB, each copied to an output | {:.0} |",
        stage.messages,
        stage.lap(Worker::Caddis("", forward), stage.messages, "").peak_mebibytes
    );
}

fn with_pipelines(count: usize) -> Rig {
    let pipelines = (0..count)
        .map(|number| pipeline(&format!("p{number}"), &format!("handler = {:?}", guest("totals"))));
    Rig::with_config(Version::Newest, &(STREAMS.to_owned() + &pipelines.collect::<String>()))
}

pub fn idle() {
    const SPAN: Duration = Duration::from_secs(20);
    let rig = with_pipelines(100);
    let host = rig.run();
    (0..100).for_each(|number| {
        rig.nats.publish(&format!("in.p{number}"), crate::stage::order(number, 0))
    });
    (0..100).for_each(|number| _ = rig.nats.wait_until_settled("IN", &format!("p{number}")));
    std::thread::sleep(Duration::from_secs(3));
    let before = cpu_time(host.id());
    std::thread::sleep(SPAN);
    let share = (cpu_time(host.id()) - before).div_duration_f64(SPAN) * 100.0;
    println!(
        "\n100 idle pipelines: {share:.2}% of a core, {:.0} MiB",
        peak_mebibytes(host.id()).unwrap()
    );
}

pub fn start() {
    let rig = with_pipelines(1);
    rig.run().stop();
    let times = (0..rounds()).map(|_| {
        let mut outputs = rig.nats.subscribe("$JS.ACK.>");
        rig.nats.publish("in.p0", crate::stage::order(0, 0));
        let began = Instant::now();
        let mut host = rig.spawn("run");
        outputs.next();
        let took = began.elapsed();
        host.stop();
        took.as_secs_f64() * 1e3
    });
    println!("\nFrom a cached start to the first ack: {} ms", Spread::of(times));
}

//! What state costs, and how timers keep time while very many wait.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::comparison::Comparison;
use crate::stage::{Spread, Stage, Worker, order, scaled, table};
use crate::support::*;

const ORDER: &str = "order = { key = \"subject:2\" }";
const STATELESS: Worker = Worker::Caddis("without state", ORDER);

fn settings(more: &str) -> &'static str {
    format!("handler = {:?}\n{ORDER}\nstate = true\n{more}", guest("balances")).leak()
}

pub fn beside_no_state() {
    let workers = [STATELESS, Worker::Caddis("with state", settings(""))];
    for (work, keys, messages) in [
        ("transform", 1_000, 150_000),
        ("consume", 1_000, 300_000),
        ("transform", 1, 20_000),
        ("consume", 1, 100_000),
    ] {
        let stage = over_keys(work, scaled(messages), keys);
        let lap = |worker| {
            let lap = stage.lap(worker, stage.messages, "");
            if worker != STATELESS {
                let count = stage.rig.caddis("state get p 0").text();
                assert_eq!(count.trim(), stage.messages.div_ceil(keys).to_string());
            }
            lap
        };
        let title = format!("State: {work}, with {keys} order keys");
        Comparison::of(&workers, lap).print(&title, &[STATELESS]);
    }
}

pub fn many_keys() {
    table("State, with a new key in each message", &["Keys", "Messages a second", "Peak MiB"]);
    let stage = over_keys("consume", scaled(1_000_000), usize::MAX);
    for keys in [100_000, 1_000_000].map(scaled) {
        let lap = stage.lap(Worker::Caddis("", settings("")), keys, "");
        println!("| {keys} | {:.0} | {:.0} |", lap.per_second, lap.peak_mebibytes);
    }
}

fn over_keys(work: &str, messages: usize, keys: usize) -> Stage {
    Stage::with_subjects(work, messages, |number| {
        (format!("in.{}.{work}", number % keys), order(number, 0))
    })
}

pub fn timers() {
    let config = pipeline("p", &format!("subjects = []\n{}", settings("timers = true")));
    let rig = Rig::with_config(Version::Newest, &(STREAMS.to_owned() + &config));
    let host = rig.run();
    // Timed from the first message, so the publisher's work counts too.
    let pace = |count: usize, message: &dyn Fn(usize) -> (String, Vec<u8>)| {
        let began = Instant::now();
        rig.nats.publish_all((0..count).map(message));
        wait_up_to(Duration::from_secs(300), "the pipeline to catch up", || {
            let info = rig.nats.api("CONSUMER.INFO.IN.p", serde_json::Value::Null);
            (info["num_pending"] == 0 && info["num_ack_pending"] == 0).then_some(())
        });
        count as f64 / began.elapsed().as_secs_f64()
    };
    let live = || pace(scaled(150_000), &|it| (format!("in.{}.consume", it % 1_000), order(it, 0)));
    let timer = |key: String, number: usize, due: Timestamp| {
        let kind = ["remind", "later"][number % 2];
        (format!("in.{key}.{kind}"), due.as_millisecond().to_string().into_bytes())
    };

    table(
        "Timers, half of them reminders",
        &["Waiting", "Set a second", "Live messages a second", "Peak MiB"],
    );
    let (mut waiting, far) = (0, Timestamp::now() + Duration::from_secs(86_400));
    for more in [0, 100_000, 400_000].map(scaled) {
        let set = pace(more, &|number| timer(format!("far-{}", waiting + number), number, far));
        waiting += more;
        let live = Spread::of([live(), live(), live()]);
        println!("| {waiting} | {set:.0} | {live} | {:.0} |", peak_mebibytes(host.id()).unwrap());
    }

    table(
        "Milliseconds from the due time to the output",
        &["Due", "Least", "Median", "99%", "Most"],
    );
    for (title, count, micros_apart) in [("2,000 a second", 20_000, 500), ("all at once", 5_000, 0)]
    {
        let mut outputs = rig.nats.subscribe("out.due");
        let (count, first) = (scaled(count), Timestamp::now() + Duration::from_secs(5));
        let due = |number| first + Duration::from_micros(micros_apart * number as u64);
        pace(count, &|number| timer(format!("near-{number}"), number, due(number)));
        let lateness = Spread::of((0..count).map(|_| {
            let due: i64 = serde_json::from_slice(&outputs.next().payload).unwrap();
            (Timestamp::now().as_millisecond() - due) as f64
        }));
        let [least, median, p99, most] = [0.0, 0.5, 0.99, 1.0].map(|it| lateness.quantile(it));
        println!("| {count}, {title} | {least} | {median} | {p99} | {most} |");
    }
}

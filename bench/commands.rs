//! How long the commands that authors use take, on small and large inputs.

use std::time::{Duration, Instant};

use crate::stage::{Spread, order, rounds, scaled, table};
use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(20);

pub fn for_authors() {
    let old = guest("totals");
    let settings = format!("handler = {old:?}\nsubjects = [\"in.transform\"]");
    let rig = Rig::new(&settings);
    let far = Delay::to(rig.server.port.number, ROUND_TRIP);
    // An empty custom section makes it another version.
    rig.write("new.wasm", [&std::fs::read(&old).unwrap()[..], b"\0\x02\x01x"].concat());
    let old = old.display();

    table("Commands, with the handlers compiled", &["Command", "Input", "Milliseconds"]);
    let time = |input: &str, arguments: &str, expected: &str| {
        let times = (0..rounds()).map(|_| {
            let began = Instant::now();
            let run = rig.caddis(arguments);
            let took = began.elapsed();
            assert_has(run.text(), expected);
            took.as_secs_f64() * 1e3
        });
        let command = arguments.split(' ').next().unwrap();
        println!("| `{command}` | {input} | {} |", Spread::of(times));
    };

    let lines = scaled(200_000);
    rig.write("small.json", order(0, 0));
    rig.write("large.json", order(0, 1_000_000));
    rig.write("orders", Vec::from_iter((0..lines).map(|number| order(number, 0))).join(&b'\n'));
    rig.caddis("publish in.transform small.json").succeeded();
    time("one order", "publish in.transform small.json", "published 1 message");
    time(&format!("{lines} lines"), "publish in.transform orders --lines", "published");
    assert_eq!(rig.nats.count("IN"), 1 + rounds() * (1 + lines));

    rig.caddis("diff p new.wasm --limit 1").succeeded();
    time("one order", &format!("invoke {old} small.json"), "11097");
    time("an order of 1 MB", &format!("invoke {old} large.json"), "11097");

    for cases in [10, scaled(1_000)] {
        rig.write("cases.toml", String::from_iter((0..cases).map(case)));
        time(&format!("{cases} cases"), "test cases.toml", " passed");
    }

    let far_away = format!(", {ROUND_TRIP:?} of round trip away");
    for (messages, url, place) in [
        (10, rig.server.url(), ""),
        (scaled(10_000), rig.server.url(), ""),
        (scaled(1_000), far.url.clone(), &far_away),
    ] {
        let arguments = format!("diff p new.wasm --limit {messages} --nats-url {url} --json");
        time(&format!("{messages} messages{place}"), &arguments, &format!("\"same\":{messages},"));
    }
}

fn case(number: usize) -> String {
    format!(
        "[[case]]\nname = \"order {number}\"\nmessage.json = '{}'\n\
         outputs = [{{ json = {{ id = \"{number:08}\", total_cents = 11097 }} }}]\n",
        String::from_utf8(order(number, 0)).unwrap()
    )
}

use serde_json::Value;

use crate::support::*;

const KEY: &str = "dedupe.key = \"header:Idempotency-Key\"\n";

fn send(rig: &Rig, key: &str, script: &str) {
    rig.caddis_with_input(&format!("publish in.p -H idempotency-key:{key}"), script.as_bytes())
        .succeeded();
}

#[test]
fn one_message_runs_for_each_key_across_hosts() {
    let rig = Rig::new("subjects = []\ndedupe.key = \"subject\"");
    let hosts = [rig.run(), rig.run()];
    rig.nats
        .publish_all((0..600).map(|number| (format!("in.{}", number / 6), "mark; echo".into())));
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 600);
    assert_eq!(
        (rig.nats.count("OUT"), hosts[0].marks().len() + hosts[1].marks().len()),
        (100, 100)
    );
}

#[test]
fn the_owner_runs_again_until_it_is_done_and_a_dead_letter_frees_the_key() {
    let rig = Rig::new(&format!("{KEY}ack_wait = \"1s\"\nretry.initial_delay = \"50ms\""));
    let mut host = rig.run();
    send(&rig, "crash", "mark; sleep 2000; retry-until 3; echo");
    host.wait_for_log("mark");
    host.kill();
    let _next = rig.run();
    for (key, script) in [
        ("crash", "echo"),
        ("freed", "reject no"),
        ("freed", "echo"),
        ("freed", "echo"),
        ("", "echo"),
        ("", "echo"),
    ] {
        send(&rig, key, script);
        rig.nats.wait_until_settled("IN", "p");
    }
    assert_eq!(super::sequences(&rig.nats.echoes(4)), [1, 4, 6, 7]);
}

#[test]
fn a_key_expires() {
    let rig = Rig::new(&format!("{KEY}dedupe.ttl = \"1s\""));
    let _host = rig.run();
    wait_until("the key to run twice", || {
        send(&rig, "k", "echo");
        rig.nats.count("OUT") >= 2
    });
    let times: Vec<f64> =
        rig.nats.echoes(2).iter().map(|echo| echo["at"].as_f64().unwrap()).collect();
    assert!(times[1] - times[0] > 0.9, "{times:?}");
}

#[test]
fn the_pipeline_pauses_while_the_table_is_down() {
    let rig = Rig::new(&format!("{KEY}retry = {{ max_delay = \"1s\", max_attempts = 1 }}"));
    let host = rig.run();
    rig.nats.edit_stream("KV_caddis_dedupe_p", "max_bytes", 1.into());
    send(&rig, "k", "mark; echo");
    assert_has(rig.wait_until_blocked("p", "unavailable"), "the dedupe table is down");
    assert!(host.marks().is_empty());
    rig.nats.api("STREAM.DELETE.KV_caddis_dedupe_p", Value::Null);
    assert_eq!(rig.nats.echoes(1)[0]["attempt"], 1);
}

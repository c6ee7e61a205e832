use std::time::{Duration, Instant};

use caddis::model::IdBuilder;
use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "dedupe.key = \"header:Idempotency-Key\"\n";
const BY_TOKEN: &str = "subjects = []\ndedupe.key = \"subject:2\"\n";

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
fn a_claim_whose_answer_is_late_holds_up_no_other_key() {
    let key = IdBuilder::default().bytes("late").finish();
    let mapping = format!("mappings {{ \"$KV.caddis_dedupe_p.{key}\": \"elsewhere\" }}");
    let rig = Rig::on(Server::start(Version::Newest, &mapping), &config_of_p(BY_TOKEN));
    let (mut claims, _host) = (rig.nats.subscribe("elsewhere"), rig.run());
    rig.nats.publish("in.late", "echo");
    let claim = claims.next();
    rig.nats.publish("in.prompt", "echo");
    rig.nats.wait_for_count("OUT", 1);
    rig.nats.reply(&claim, json!({ "stream": "KV_caddis_dedupe_p", "seq": 9 }));
    assert_eq!(super::sequences(&rig.nats.echoes(2)), [2, 1]);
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
    assert_has(rig.wait_until_blocked("p", "full"), "the dedupe bucket is unavailable");
    assert!(host.marks().is_empty());
    rig.nats.api("STREAM.DELETE.KV_caddis_dedupe_p", Value::Null);
    assert_eq!(rig.nats.echoes(1)[0]["attempt"], 1);
}

#[test]
fn a_twin_runs_when_the_owner_just_before_it_is_rejected() {
    side_by_side([1, 2], |hosts| {
        let rig = Rig::new(BY_TOKEN);
        let _hosts: Vec<Process> = (0..hosts).map(|_| rig.run()).collect();
        let pair = |key| ["sleep 50; reject no", "echo"].map(|s| (format!("in.{key}"), s.into()));
        rig.nats.publish_all((0..50).flat_map(pair));
        rig.nats.wait_until_settled("IN", "p");
        assert_eq!(rig.nats.count("OUT"), 50);
    });
}

#[test]
fn a_twin_spends_no_attempt_while_it_waits_for_the_owner() {
    let retry = "retry = { max_attempts = 3, initial_delay = \"700ms\", factor = 1.0 }";
    let rig = Rig::new(&format!("{BY_TOKEN}ack_wait = \"1s\"\n{retry}"));
    let host = rig.run();
    rig.nats.publish("in.k", "mark; retry");
    host.wait_for_log("mark");
    rig.nats.publish("in.k", "mark; retry");
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(super::sequences(&host.marks()), [1, 1, 1, 2, 2, 2]);
    assert!(rig.dead_letters(2).iter().all(|letter| letter["attempts"] == 3));
}

#[test]
fn waiting_twins_hold_up_neither_their_owner_nor_other_keys_and_are_then_skipped() {
    let mut mock = Mock::stopped();
    let rig = Rig::new(&format!("{BY_TOKEN}concurrency = 1\n{}{PATIENT_RETRIES}", mock.grant()));
    let host = rig.run();
    rig.nats.publish("in.k", mock.retry_until_served());
    host.wait_for_log("retrying in");
    rig.nats.publish_numbered("in.k", "mark", 100);
    rig.nats.publish("in.other", "echo");
    rig.nats.wait_for_count("OUT", 1);
    wait_until("the other's ack", || rig.nats.consumer("IN", "p")["num_ack_pending"] == 101);

    mock.serve(None);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((rig.nats.count("OUT"), host.marks().len()), (2, 0));
}

/// `delete` removes the message on `in.k.owner`, which awaits a retry.
fn a_twin_takes_over(is_sent_first: bool, delete: impl Fn(&Rig)) {
    let rig = Rig::new(&format!("{BY_TOKEN}retry.initial_delay = \"5m\""));
    let host = rig.run();
    rig.nats.publish("in.k.owner", "retry");
    host.wait_for_log("retrying in");
    rig.wait_for_figure("p", "held", 0);
    if is_sent_first {
        rig.nats.publish("in.k.twin", "echo");
        wait_until("its delivery", || rig.nats.consumer("IN", "p")["num_pending"] == 0);
        delete(&rig);
    } else {
        delete(&rig);
        rig.nats.publish("in.k.twin", "echo");
    }
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.nats.count("OUT"), 1);
}

#[test]
fn a_key_runs_again_once_its_waiting_owner_is_deleted() {
    side_by_side(Deletion::ALL, |way| {
        a_twin_takes_over(false, |rig| rig.nats.delete("IN", "in.k.owner", way));
    });
}

#[test]
fn a_waiting_twin_runs_once_its_owner_is_deleted_or_evicted() {
    side_by_side([Some(Deletion::OneByOne), Some(Deletion::Purge), None], |way| {
        a_twin_takes_over(true, |rig| match way {
            Some(way) => rig.nats.delete("IN", "in.k.owner", way),
            None => rig.nats.edit_stream("IN", "max_msgs", json!(1)),
        });
    });
}

#[test]
fn the_table_keeps_its_stored_format() {
    // The hashes of the keys `finished`, `abandoned` and `fresh`.
    let [finished, abandoned, fresh] = [
        "9a692d9d2b6052bf7823ce94e7b68696",
        "fb09d216d7311d3bf003ba748fd0f3d7",
        "730f1a19ce2f0d22d0afbe2687584835",
    ]
    .map(|hash| format!("$KV.caddis_dedupe_p.{hash}"));
    let owner = "00112233445566778899aabbccddeeff";
    let rig = Rig::new(&format!(
        "{BY_TOKEN}ack_wait = \"1s\"\nretry.max_delay = \"1s\"\nlimits.timeout = \"1s\""
    ));
    let _host = rig.run();
    rig.nats.publish(&finished, format!("{owner} done"));
    let claimed_at = Instant::now();
    rig.nats.publish(&abandoned, owner);
    for key in ["finished", "fresh", "abandoned"] {
        rig.nats.publish(&format!("in.{key}"), "echo");
    }
    rig.nats.wait_until_settled("IN", "p");
    let waited = claimed_at.elapsed();

    let (echoes, table) = (rig.nats.echoes(1), rig.nats.read("KV_caddis_dedupe_p"));
    assert_eq!(echoes.len(), 2, "{echoes:?}");
    for (subject, key) in [("in.fresh", fresh), ("in.abandoned", abandoned)] {
        let echo = echoes.iter().find(|echo| echo["subject"] == subject).unwrap();
        let entry = table.iter().find(|entry| *entry.subject == key).unwrap();
        assert_eq!(entry.payload, format!("{} done", echo["id"].as_str().unwrap()));
    }
    // An owner that lives could be silent for max_delay, ack_wait and timeout together.
    assert!(waited >= Duration::from_secs(3), "taken over after {waited:?}");
}

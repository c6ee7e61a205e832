//! What handlers make of their state.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{STREAM, handle, settings, total};
use crate::support::*;

/// Each key's outputs must be those of the runs that were committed, each once and in order.
#[track_caller]
fn assert_chains(outputs: &[Value], keys: usize, each: usize) {
    let mut chains = BTreeMap::<&str, Vec<&Value>>::new();
    outputs
        .iter()
        .for_each(|it| chains.entry(it["subject"].as_str().unwrap()).or_default().push(it));
    assert_eq!(chains.len(), keys);
    for chain in chains.values() {
        assert_eq!(chain.len(), each);
        let number = |it: &Value| it["number"].as_str().unwrap().parse::<u64>().unwrap();
        for pair in chain.windows(2) {
            assert_eq!(pair[1]["previous"], pair[0]["nonce"]);
            assert!(number(pair[0]) < number(pair[1]), "{pair:?}");
        }
    }
}

fn additions(keys: usize, each: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..keys * each).map(move |n| (format!("in.k{}", n % keys), format!("add 2 #{n}").into()))
}

#[test]
fn totals_are_exact_through_kills() {
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(version, &config_of_p(&settings("ack_wait = \"2s\"")));
        rig.run().stop();
        rig.nats.publish_all(additions(10, 400));
        for reached in [300, 1_500] {
            let mut host = rig.run();
            rig.nats.wait_for_count("OUT", reached);
            host.kill();
        }
        let _host = rig.run();
        rig.nats.wait_until_settled("IN", "p");
        assert_chains(&rig.nats.echoes(4_000), 10, 400);
        (0..10).for_each(|key| assert_eq!(total(&rig, &format!("k{key}")), 800));
    });
}

#[test]
fn a_dead_letter_changes_nothing_until_it_is_replayed_and_then_once() {
    let rig = Rig::new(&settings("retry.max_attempts = 1\nallow.kv = [\"b\"]\n[buckets.b]"));
    let _host = rig.run();
    for script in
        ["add 1; kv-put b gate shut", "add 10; kv-create b gate open", "add 100; kv-delete b gate"]
    {
        handle(&rig, "a", script);
    }
    assert_eq!((total(&rig, "a"), rig.dead_letters(1).len()), (json!(101), 1));
    let letter = rig.nats.read("CADDIS_DLQ").remove(0);
    rig.caddis("dlq replay --all --wait --yes").succeeded();
    assert_eq!(total(&rig, "a"), 111);

    // As if a command had died before it deleted the letter.
    handle(&rig, "a", "kv-delete b gate");
    for stream in ["CADDIS_DLQ", "CADDIS_REPLAY"] {
        rig.nats.edit_stream(stream, "duplicate_window", json!(100_000_000));
    }
    wait_until("the letter to be stored again", || {
        let (subject, headers) = (letter.subject.clone(), letter.headers.clone().unwrap());
        let storing = rig.nats.0.request_with_headers(subject, headers, letter.payload.clone());
        RUNTIME.block_on(storing).unwrap();
        rig.nats.count("CADDIS_DLQ") == 1
    });
    rig.dead_letters(1);
    rig.caddis("dlq replay --all --yes").succeeded();
    rig.nats.wait_until_settled("CADDIS_REPLAY", "p");
    assert_eq!(total(&rig, "a"), 111);
}

#[test]
fn a_stream_that_is_made_again_goes_on_from_the_same_state() {
    let rig = Rig::new(&settings(""));
    let mut host = rig.run();
    (0..3).for_each(|_| handle(&rig, "a", "add 1"));
    host.stop();
    rig.nats.api("STREAM.DELETE.IN", Value::Null);
    let _host = rig.run();
    (0..2).for_each(|_| handle(&rig, "a", "add 10"));
    assert_eq!(total(&rig, "a"), 23);
}

#[test]
fn a_value_expires_after_its_ttl() {
    let rig = Rig::new(&settings("state.ttl = \"3s\""));
    let _host = rig.run();
    rig.nats.publish_numbered("in.a", "add 1", 2);
    assert_eq!(rig.nats.echoes(2)[1]["total"], 2);
    wait_until("the value to expire", || rig.caddis("state get p a").code == 1);
    handle(&rig, "a", "add 5");
    assert_eq!(rig.nats.echoes(3)[2]["total"], 5);
}

#[test]
fn a_publishers_second_copy_changes_nothing_and_a_message_needs_its_key() {
    let keys = "subjects = [\"in.>\"]\norder.key = \"subject:3\"\ndedupe.key = \"subject:2\"";
    let rig = Rig::new(&format!("{keys}\nstate = true"));
    let _host = rig.run();
    for subject in ["first.a", "first.a", "second.a", "keyless"] {
        handle(&rig, subject, "add 1");
    }
    assert_eq!((total(&rig, "a"), rig.nats.count("OUT")), (json!(2), 2));
    assert_eq!(rig.dead_letters(1)[0]["code"], "no-key");
}

#[test]
fn values_and_outputs_may_be_larger_than_a_message() {
    let rig = Rig::new(&settings("state.max_value = \"3MiB\""));
    let mut host = rig.run();
    handle(&rig, "a", "state-fill 2500000; repeat 4 output out.large 700000");
    assert_eq!(rig.nats.count("OUT"), 4);
    host.stop();
    assert_eq!(rig.caddis("state get p a").text().len(), 2_500_000);

    let _host = rig.run();
    handle(&rig, "a", "state-fill 4000000");
    assert_has(&rig.dead_letters(1)[0]["reason"], "max_value");
    handle(&rig, "a", "state-set small");
    wait_until("the parts to go", || rig.nats.count(STREAM) == 1);
    assert_eq!(rig.caddis("state get p a").text(), "small");
}

#[test]
fn a_set_beside_a_host_is_seen_by_the_next_message_and_outlasts_redeliveries() {
    let rig = Rig::new(&settings(""));
    let mut host = rig.run();
    handle(&rig, "a", "add 1");
    rig.caddis(r#"state set p a {"total":100}"#).succeeded();
    handle(&rig, "a", "add 1");
    assert_eq!(total(&rig, "a"), 101);
    rig.caddis("state delete p a").succeeded();
    handle(&rig, "a", "add 7");
    rig.caddis(r#"state set p a {"total":50}"#).succeeded();

    host.stop();
    rig.nats.api("CONSUMER.DELETE.IN.p", Value::Null);
    let _host = rig.run();
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 3);
    let totals = Vec::from_iter(rig.nats.echoes(3).iter().map(|it| it["total"].clone()));
    assert_eq!((total(&rig, "a"), json!(totals)), (json!(50), json!([1, 101, 7])));
}

#[test]
fn an_export_of_a_busy_pipeline_and_its_stream_restore_exact_totals() {
    let rig = Rig::new(&settings(""));
    rig.run().stop();
    rig.nats.publish_all(additions(100, 50));
    let mut host = rig.run();
    rig.nats.wait_for_count("OUT", 500);
    rig.caddis("state export p saved.jsonl").succeeded();
    rig.nats.publish_all(additions(100, 1));
    rig.nats.wait_until_settled("IN", "p");
    host.stop();

    rig.nats.api(&format!("STREAM.DELETE.{STREAM}"), Value::Null);
    let imported = rig.caddis("state import p saved.jsonl --json").json().remove(0);
    // Reading from further back must do no harm either.
    let start = imported["start"].as_u64().unwrap().saturating_sub(200).max(1);
    rig.write(
        "config.toml",
        config_of_p(&settings(&format!("consumer = \"again\"\nstart = {start}"))),
    );
    let _host = rig.run();
    rig.nats.wait_until_settled("IN", "again");
    let listed = rig.caddis("state list p --json").json();
    assert_eq!(listed.len(), 100);
    for line in listed {
        assert_has(line["value"].as_str().unwrap(), "\"total\":102");
    }
}

#[test]
fn a_sweep_spares_a_cleared_record_while_its_message_can_come_again() {
    let rig = Rig::new(&settings(
        "ack_wait = \"1s\"\nretry = { max_attempts = 9, initial_delay = \"1h\", max_delay = \"1h\" }",
    ));
    let _host = rig.run();
    rig.nats.publish("in.early", "state-clear; echo");
    rig.nats.wait_for_count("OUT", 1);
    // The first holds the ack floor back. All are as old, so one sweep comes to both records.
    let scripts = [("in.waiting", "retry later"), ("in.late", "state-clear; echo")];
    let waiting = rig.nats.publish_all(scripts.map(|(on, script)| (on.into(), script.into())))[0];
    rig.nats.wait_for_count("OUT", 2);
    let keys = || rig.caddis("state export p").text();
    wait_until("the first sweep", || !keys().contains("early"));
    assert_has(keys(), "late");
    rig.nats.api("STREAM.MSG.DELETE.IN", json!({ "seq": waiting }));
    wait_until("the second sweep", || !keys().contains("late"));
}

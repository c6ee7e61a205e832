//! What `trace` says of each kind of pipeline.

use serde_json::{Value, json};

use super::{SLOW_RETRY, VERSIONS, order, states, trace, wait_for_states};
use crate::support::*;

fn wait_for_unacked(rig: &Rig, stream: &str, delivered: u64, unacked: u64) {
    wait_until("the acks", || {
        let consumer = rig.nats.consumer(stream, "p");
        consumer["delivered"]["stream_seq"].as_u64() >= Some(delivered)
            && consumer["num_ack_pending"] == unacked
    });
}

#[test]
fn a_message_is_waiting_pending_done_or_dead_and_otherwise_unknown() {
    side_by_side(VERSIONS, |version| {
        let rig = Rig::with_config(version, &config_of_p(SLOW_RETRY));
        let mut host = rig.run();
        for script in ["echo", "reject no", "retry", "ok"] {
            rig.nats.publish("in.p", order(7, script));
            rig.nats.publish("in.other", order(8, script));
        }
        wait_for_unacked(&rig, "IN", 7, 1);
        let rows = trace(&rig, "IN --match json:/id=7");
        let of = |field: &str| json!(Vec::from_iter(rows.iter().map(|row| &row[field])));
        assert_eq!(of("seq"), json!([1, 3, 5, 7]));
        assert_eq!(of("subject"), json!(vec!["in.p"; 4]));
        assert_eq!(of("pipeline"), json!(vec!["p"; 4]));
        assert_eq!(of("state"), json!(["done", "dead", "pending", "done"]));
        assert_eq!(of("letter"), json!([null, 1, null, null]));
        let output = json!({ "stream": "OUT", "seq": 1, "subject": "out.echo" });
        assert_eq!(of("outputs"), json!([[output], [], [], []]));
        assert_eq!(rows[0]["id"], rig.nats.echoes(1)[0]["id"]);

        rig.nats.publish("in.p", order(7, "retry"));
        wait_for_unacked(&rig, "IN", 9, 2);
        host.stop();
        rig.nats.publish("in.p", order(7, "ok"));
        assert_eq!(
            states(&rig, "IN --match json:/id=7")[2..],
            ["IN 5 p pending", "IN 7 p unknown", "IN 9 p unknown", "IN 10 p waiting"]
        );
        assert_has(&trace(&rig, "IN 7")[0]["notes"], "2 messages from");
        assert_eq!(states(&rig, "IN 2"), ["IN 2 null skipped"]);
    });
}

#[test]
fn a_letter_is_followed_through_its_replay_and_a_dropped_one_is_not_done() {
    side_by_side(VERSIONS, |version| {
        let rig = Rig::with_config(version, &config_of_p(""));
        let mut host = rig.run();
        rig.nats.publish_numbered("in.p", "reject no", 2);
        let letters = rig.dead_letters(2);
        rig.nats.wait_until_settled("IN", "p");
        let [first, second] =
            [1, 2].map(|seq| trace(&rig, &format!("IN {seq}"))[0]["letter"].take());
        assert!(letters.iter().any(|letter| letter["seq"] == first) && first != second);
        rig.caddis(&format!("dlq replay {first} --wait --yes")).fails(1, &[]);
        let again = trace(&rig, "IN 1").remove(0);
        assert_eq!((&again["state"], &again["letter"]), (&json!("dead"), &json!(3)));

        host.stop();
        rig.caddis_with_input("dlq replay 3 --payload - --yes", b"echo").succeeded();
        rig.caddis(&format!("dlq drop {second} --yes")).succeeded();
        assert_eq!(states(&rig, "IN --match subject=in.p"), ["IN 1 p waiting", "IN 2 p unknown"]);
        assert_has(&trace(&rig, "IN 2")[0]["notes"], "dropped");
        let _host = rig.run();
        wait_for_states(&rig, "IN 1", &["IN 1 p done"]);
        assert_eq!(trace(&rig, "IN 1")[0]["outputs"][0]["seq"], 1);
        assert_has(&trace(&rig, "IN 1")[0]["notes"], "came of a replay");
    });
}

#[test]
fn a_letter_from_before_a_renaming_is_not_done() {
    for (consumer, state) in [("p", "dead"), ("other", "unknown")] {
        let settings = format!("consumer = {consumer:?}\nsubjects = [\"in.p\"]");
        let rig = Rig::new(&settings);
        let _host = rig.run();
        rig.nats.publish("in.p", "reject no");
        rig.dead_letters(1);
        rig.nats.wait_until_settled("IN", consumer);
        rig.write("config.toml", format!("{STREAMS}{}", pipeline("renamed", &settings)));
        assert_eq!(states(&rig, "IN 1"), [format!("IN 1 renamed {state}")]);
    }
}

#[test]
fn what_a_purge_has_made_the_consumer_pass_over_is_not_done() {
    let config = format!(
        "streams.OUT.subjects = [\"out.>\"]\n{}",
        pipeline("p", "mode = \"adopt\"\nsubjects = [\"in.other\", \"in.p\"]")
    );
    let rig = Rig::with_config(Version::Oldest, &config);
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    let filters = ["in.p", "in.other"];
    rig.nats.put_consumer(
        "IN",
        json!({ "durable_name": "p", "ack_policy": "explicit", "filter_subjects": filters }),
    );
    rig.run().stop();
    rig.nats.publish("in.p", "ok");
    rig.nats.api("STREAM.PURGE.IN", json!({ "filter": "in.other" }));
    assert_eq!(states(&rig, "IN 1"), ["IN 1 p unknown"]);
    assert_has(&trace(&rig, "IN 1")[0]["notes"], "passed it over");
}

#[test]
fn what_a_consumer_never_got_or_never_acks_is_not_done() {
    side_by_side(VERSIONS, |version| {
        let settings = [
            ("adopted", "mode = \"adopt\""),
            ("core", "mode = \"core\""),
            ("ephemeral", "mode = \"ephemeral\""),
            ("last", "start = \"last\""),
            ("new", "start = \"new\""),
            ("second", "start = 2"),
            ("unacked", "ack = \"none\""),
        ];
        let each =
            settings.map(|(name, it)| pipeline(name, &format!("subjects = [\"in.p\"]\n{it}")));
        let config = format!("[streams.OUT]\nsubjects = [\"out.>\"]\n{}", each.concat());
        let rig = Rig::with_config(version, &config);
        rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
        let adopted = json!({
            "durable_name": "adopted", "ack_policy": "explicit", "filter_subject": "in.p", "max_deliver": 5
        });
        rig.nats.put_consumer("IN", adopted);
        rig.nats.publish_numbered("in.p", "ok", 2);
        let _host = rig.run();
        rig.nats.publish("in.p", "ok");
        let expected = [
            "unknown unknown unknown skipped skipped skipped unknown",
            "unknown unknown unknown done skipped done unknown",
            "done unknown unknown done done done unknown",
        ];
        for (seq, states) in expected.iter().enumerate().rev() {
            let rows = settings.iter().zip(states.split(' '));
            let rows =
                Vec::from_iter(rows.map(|((name, _), it)| format!("IN {} {name} {it}", seq + 1)));
            let rows = Vec::from_iter(rows.iter().map(String::as_str));
            wait_for_states(&rig, &format!("IN {}", seq + 1), &rows);
        }
    });
}

#[test]
fn a_stream_that_deletes_what_is_acked_is_left_as_it_was() {
    let cases = VERSIONS.map(|version| [(version, "workqueue"), (version, "interest")]);
    side_by_side(cases.concat(), |(version, retention)| {
        let config = config_of_p(SLOW_RETRY)
            .replace("[streams.OUT]", &format!("retention = {retention:?}\n[streams.OUT]"));
        let rig = Rig::with_config(version, &config);
        let mut host = rig.run();
        for script in ["ok", "reject no", "retry"] {
            rig.nats.publish("in.p", order(7, script));
        }
        wait_for_unacked(&rig, "IN", 3, 1);
        wait_until("the deletions", || rig.nats.count("IN") == 1);
        host.stop();
        rig.nats.publish_numbered("in.p", "ok", 100);
        rig.nats.publish("in.p", order(7, "ok"));
        let look = || {
            let consumer = rig.nats.consumer("IN", "p");
            json!([rig.nats.stream("IN")["state"], consumer["delivered"], consumer["ack_floor"]])
        };
        let before = look();
        assert_eq!(
            states(&rig, "IN --match json:/id=7"),
            ["IN 3 p pending", "IN 104 p waiting", "IN 2 p dead"]
        );
        let (acked, dead) = (trace(&rig, "IN 1").remove(0), trace(&rig, "IN 2").remove(0));
        let brief = |row: &Value| json!([row["state"], row["subject"], row["gone"]]);
        assert_eq!(brief(&acked), json!(["unknown", null, true]));
        assert_eq!(brief(&dead), json!(["dead", "in.p", true]));
        assert_eq!(look(), before);
    });
}

#[test]
fn a_parked_message_waits_although_its_source_is_acked() {
    side_by_side(VERSIONS, |version| {
        let settings = "per_key = { key = \"json:/id\", max_waiting = 1 }";
        let rig = Rig::with_config(version, &config_of_p(settings));
        let mut host = rig.run();
        rig.caddis("pause p --key 7").succeeded();
        rig.nats.publish_all((0..5).map(|_| ("in.p".into(), order(7, "ok").into())));
        wait_until("parking", || rig.status("p")["parked"].as_u64() >= Some(4));
        let last = wait_for("the pages", || {
            trace(&rig, "IN 5").pop().filter(|row| row["notes"].to_string().contains("parked"))
        });
        assert_eq!(last["state"], "waiting");
        assert_lacks(states(&rig, "IN --match json:/id=7").concat(), "done");
        for edited in ["", "per_key.key = \"subject\""] {
            rig.write("config.toml", config_of_p(edited));
            assert_eq!(states(&rig, "IN 5"), ["IN 5 p waiting"], "{edited}");
        }
        rig.write("config.toml", config_of_p(settings));
        rig.caddis("resume p --key 7").succeeded();
        wait_for_states(&rig, "IN 5", &["IN 5 p done"]);
        host.stop();
        rig.nats.api("STREAM.DELETE.CADDIS_PARKED_p", json!(null));
        assert_has(&trace(&rig, "IN 5")[0]["notes"], "a copy may have been lost");
    });
}

#[test]
fn a_copy_in_a_partition_is_found_there_and_hides_no_other_message() {
    side_by_side(VERSIONS, |version| {
        let settings = format!("order.key = \"json:/id\"\npartitions = 2\n{SLOW_RETRY}");
        let rig = Rig::with_config(version, &config_of_p(&settings));
        // It is older than the streams that the host makes.
        rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
        rig.nats.publish("in.p", order(7, "ok"));
        let mut host = rig.run();
        wait_for_states(&rig, "IN 1", &["IN 1 p done"]);
        rig.nats.publish("in.p", order(7, "retry"));
        rig.nats.wait_until_settled("IN", "p");
        let row = trace(&rig, "IN 2").remove(0);
        assert_has(&row["notes"], "it is in partition");
        wait_for_states(&rig, "IN --match json:/id=7", &["IN 1 p done", "IN 2 p pending"]);

        host.stop();
        let file = std::fs::read_to_string(rig.path("config.toml")).unwrap();
        rig.write("config.toml", config_of_p(SLOW_RETRY));
        assert_eq!(states(&rig, "IN 2"), ["IN 2 p pending"]);
        rig.write("config.toml", file);
        let queue = "CADDIS_QUEUE_p";
        let consumers =
            rig.nats.api(&format!("CONSUMER.LIST.{queue}"), json!({}))["consumers"].take();
        let is_busy = |it: &&Value| it["num_ack_pending"] != 0 || it["num_pending"] != 0;
        let busy =
            consumers.as_array().unwrap().iter().find(is_busy).unwrap()["name"].as_str().unwrap();
        rig.nats.api(&format!("CONSUMER.DELETE.{queue}.{busy}"), json!(null));
        assert_has(&trace(&rig, "IN 2")[0]["notes"], "which has 1 message left");
        rig.nats.api(&format!("STREAM.DELETE.{queue}"), json!(null));
        assert_eq!(states(&rig, "IN 2"), ["IN 2 p unknown"]);
        rig.run().stop();
        assert_eq!(states(&rig, "IN 2"), ["IN 2 p unknown"]);
    });
}

//! Each test meets a refusal, and does what it says.

use serde_json::{Value, json};

use super::{both_accept, both_refuse, quoted};
use crate::support::*;

fn config(retention: &str, settings: &str) -> String {
    let streams = "[streams.OUT]\nsubjects = [\"out.>\"]\n[streams.IN]\nsubjects = [\"in.>\"]";
    format!("{streams}\nretention = \"{retention}\"\n{}", pipeline("p", settings))
}

/// Does what the advice's `nats consumer rm` or `nats stream rm` would.
#[track_caller]
fn remove(rig: &Rig, advice: &str, what: &str) {
    let command = format!("nats {what} rm ");
    let names = quoted(advice, &command)[command.len()..].replace(' ', ".");
    rig.nats.api(&format!("{}.DELETE.{names}", what.to_uppercase()), Value::Null);
}

/// The inputs that have been handled, in order.
fn handled(rig: &Rig, count: usize) -> Vec<u64> {
    let mut sequences: Vec<u64> =
        rig.nats.echoes(count).iter().map(|it| it["seq"].as_u64().unwrap()).collect();
    sequences.sort_unstable();
    sequences
}

/// Message 1 is on `in.other`, 2 is handled, and 3 waits.
fn with_history(version: Version, retention: &str) -> Rig {
    let rig = Rig::with_config(version, &config(retention, ""));
    let mut host = rig.run();
    ["in.other", "in.p"].iter().for_each(|subject| rig.nats.publish(subject, "echo"));
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    rig.nats.publish("in.p", "echo");
    rig
}

const WIDER: &str = "subjects = [\"in.p\", \"in.other\"]";

#[test]
fn widening_a_work_queue_runs_the_job_that_it_holds() {
    side_by_side(Version::BOTH, |version| {
        let rig = with_history(version, "workqueue");
        rig.write("config.toml", config("workqueue", WIDER));
        remove(&rig, &both_refuse(&rig, "could skip messages"), "consumer");
        let _host = both_accept(&rig);
        assert_eq!(handled(&rig, 3), [1, 2, 3]);
    });
}

#[test]
fn renaming_the_consumer_of_a_work_queue_loses_no_job() {
    let rig = with_history(Version::Oldest, "workqueue");
    rig.write("config.toml", config("workqueue", "consumer = \"next\""));
    remove(&rig, &both_refuse(&rig, "allows one consumer for each subject"), "consumer");
    let _host = both_accept(&rig);
    assert_eq!(handled(&rig, 2), [2, 3]);
}

#[test]
fn a_new_consumer_starts_where_the_advice_says() {
    side_by_side([("start = 3", vec![2, 3]), ("start = 1", vec![1, 2, 3])], |(start, expected)| {
        let rig = with_history(Version::Newest, "limits");
        rig.write("config.toml", config("limits", WIDER));
        let advice = both_refuse(&rig, "new `consumer` name");
        let settings = format!("{WIDER}\nconsumer = \"next\"\n{}", quoted(&advice, start));
        rig.write("config.toml", config("limits", &settings));
        let _host = both_accept(&rig);
        rig.nats.wait_until_settled("IN", "next");
        let mut sequences = handled(&rig, expected.len());
        sequences.dedup();
        assert_eq!(sequences, expected);
    });
}

#[test]
fn replacing_the_consumer_of_an_interest_stream_leaves_nothing_behind() {
    let rig = with_history(Version::Oldest, "interest");
    rig.write("config.toml", config("interest", "ack = \"all\""));
    both_refuse(&rig, "--deny-delete --deny-purge");
    rig.nats.edit_stream("IN", "deny_delete", json!(true));
    rig.nats.edit_stream("IN", "deny_purge", json!(true));
    let advice = both_refuse(&rig, "ack policy cannot change");
    let settings = format!("ack = \"all\"\nconsumer = \"next\"\n{}", quoted(&advice, "start = "));
    rig.write("config.toml", config("interest", &settings));
    let _host = both_accept(&rig);
    remove(&rig, &advice, "consumer");
    assert_eq!(handled(&rig, 2), [2, 3]);
    wait_until("the stream to empty", || rig.nats.count("IN") == 0);
}

#[test]
fn a_consumer_that_cannot_be_adopted_is_replaced() {
    let groups = json!({ "priority_groups": ["g"], "priority_policy": "overflow" });
    let cases = [
        ("has priority groups", groups),
        ("push consumer", json!({ "deliver_subject": "pushed" })),
    ];
    side_by_side(cases, |(reason, mut theirs)| {
        let rig = Rig::new("mode = \"adopt\"");
        rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
        (theirs["durable_name"], theirs["ack_policy"]) = (json!("p"), json!("explicit"));
        rig.nats.put_consumer("IN", theirs);
        rig.nats.publish("in.p", "echo");
        let advice = both_refuse(&rig, reason);
        assert_has(&advice, "remove `mode`, and give the pipeline a new `consumer` name");
        rig.write(
            "config.toml",
            config_of_p(&format!("consumer = \"own\"\n{}", quoted(&advice, "start = "))),
        );
        let _host = both_accept(&rig);
        assert_eq!(handled(&rig, 1), [1]);
    });
}

#[test]
fn a_foreign_consumer_is_adopted_and_corrected() {
    let rig = Rig::new("");
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    let mut theirs = json!({ "durable_name": "p", "ack_policy": "explicit", "filter_subject": "in.*", "headers_only": true });
    rig.nats.put_consumer("IN", theirs.clone());
    both_refuse(&rig, "Use it unchanged with mode = \"adopt\"");
    rig.write("config.toml", config_of_p("mode = \"adopt\""));
    both_refuse(&rig, "headers only; correct it with `nats consumer edit IN p`");
    theirs["headers_only"] = json!(false);
    rig.nats.put_consumer("IN", theirs);
    both_refuse(&rig, "remove `subjects`");
    rig.write("config.toml", config_of_p("mode = \"adopt\"").replace("subjects = [\"in.p\"]", ""));
    let _host = both_accept(&rig);
    rig.nats.publish("in.p", "echo");
    assert_eq!(handled(&rig, 1), [1]);
}

#[test]
fn another_namespaces_consumer_is_taken_over_with_its_namespace() {
    let rig = with_history(Version::Newest, "limits");
    rig.write("config.toml", format!("namespace = \"other\"\n{}", config("limits", "")));
    let advice = both_refuse(&rig, "belongs to namespace");
    rig.write(
        "config.toml",
        format!("{}\n{}", quoted(&advice, "namespace = "), config("limits", "")),
    );
    let _host = both_accept(&rig);
    assert_eq!(handled(&rig, 2), [2, 3]);
}

#[test]
fn a_stream_is_edited_where_it_can_be_and_otherwise_made_again() {
    let rig = with_history(Version::Oldest, "limits");
    rig.write("config.toml", config("interest", ""));
    both_refuse(&rig, "`nats stream edit IN`");
    rig.nats.edit_stream("IN", "retention", json!("interest"));
    both_accept(&rig).stop();

    rig.write("config.toml", config("workqueue", ""));
    remove(&rig, &both_refuse(&rig, "cannot change that setting"), "stream");
    both_accept(&rig).stop();

    rig.nats.edit_stream("CADDIS_DLQ", "subjects", json!(["caddis.dlq.*", "more"]));
    both_refuse(&rig, "Caddis needs that setting, so change the stream yourself");
    rig.nats.edit_stream("CADDIS_DLQ", "subjects", json!(["caddis.dlq.*"]));
    both_accept(&rig);
}

#[test]
fn an_output_stream_that_confirms_nothing_is_refused() {
    side_by_side(["nats stream edit OUT", "publish_core"], |way| {
        let rig = Rig::new("");
        rig.nats.create_stream(json!({ "name": "OUT", "subjects": ["out.>"], "no_ack": true }));
        assert_has(both_refuse(&rig, "stream OUT has no_ack"), way);
        match way {
            "publish_core" => rig.write(
                "config.toml",
                config_of_p("allow.publish = []\nallow.publish_core = [\"out.>\"]"),
            ),
            _ => rig.nats.edit_stream("OUT", "no_ack", json!(false)),
        }
        let _host = both_accept(&rig);
        rig.nats.publish("in.p", "echo");
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
        assert_eq!(handled(&rig, 1), [1]);
    });
}

#[test]
fn an_output_stream_that_stops_confirming_is_named() {
    let rig = Rig::new("");
    let _host = rig.run();
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_until_settled("IN", "p");
    rig.nats.edit_stream("OUT", "no_ack", json!(true));
    rig.nats.publish("in.p", "echo");
    assert_has(rig.wait_until_blocked("p", "conflict"), "stream OUT has no_ack");
    rig.nats.edit_stream("OUT", "no_ack", json!(false));
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(handled(&rig, 2), [1, 2]);
}

#[test]
fn a_backlog_that_an_old_server_skips_is_counted_and_recovered() {
    // With a second first token in the stream, wider filters would match more.
    let unwidened =
        |settings: &str| config("limits", settings).replace("[\"in.>\"]", "[\"in.>\", \"more.>\"]");
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(version, &unwidened(WIDER));
        let is_old = rig.caddis("check").text().contains("skip the backlog of the others");
        let mut host = rig.run();
        rig.pause("p");
        rig.nats.publish_numbered("in.p", "echo", 40);
        rig.nats.publish("in.other", "echo");
        rig.nats.delete("IN", "in.other", Deletion::PurgeSubject);
        assert_eq!(rig.nats.consumer("IN", "p")["num_pending"], if is_old { 0 } else { 40 });
        rig.caddis("resume p").succeeded();
        if is_old {
            rig.wait_for_figure("p", "passed_over", 40);
            // Only the message that was purged may count as deleted.
            assert!(rig.status("p")["hosts"][0]["deleted_backlog"].as_u64().unwrap() <= 1);
            host.stop();
            let log = host.log();
            let settings = format!("{WIDER}\nconsumer = \"next\"\n{}", quoted(&log, "start = "));
            rig.write("config.toml", unwidened(&settings));
            host = rig.run();
        }
        assert_eq!(handled(&rig, 40), Vec::from_iter(1..=40));
        assert_lacks(host.log(), "skipped");
    });
}

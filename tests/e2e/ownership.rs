//! The config against live state: what is applied, what is refused, and what is left alone.

use serde_json::json;

use crate::support::*;

fn config(stream: &str, settings: &str) -> String {
    let subjects = if stream.contains("subjects") { "" } else { "subjects = [\"in.>\"]" };
    format!(
        "[streams.OUT]\nsubjects = [\"out.>\"]\n[streams.IN]\n{subjects}\n{stream}\n{}",
        pipeline("p", settings)
    )
}

#[test]
fn safe_changes_are_applied_at_start() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &config("max_age = \"1h\"\nmax_messages = 10", ""));
        rig.run().stop();
        rig.nats.edit_stream("IN", "deny_purge", json!(true));
        let wider = "subjects = [\"in.>\", \"more\"]\nmax_age = \"2h\"\ndiscard = \"new\"\nmax_bytes = \"1MB\"";
        rig.write(
            "config.toml",
            config(
                wider,
                "subjects = [\"in.p\", \"more\"]\nack_wait = \"5s\"\nmax_ack_pending = 7",
            ),
        );
        assert_has(rig.caddis("check").text(), "will update stream IN");

        let host = rig.run();
        assert_has(host.log(), "max_age from 1h to 2h, max_messages from 10 to no limit");
        assert_has(host.log(), "ack_wait from 30s to 5s, max_ack_pending from 20000 to 7");
        let stream = &rig.nats.stream("IN")["config"];
        assert_eq!(
            (&stream["max_msgs"], &stream["max_bytes"], &stream["deny_purge"]),
            (&json!(-1), &json!(1_000_000), &json!(true))
        );
        rig.nats.publish("more", "echo");
        rig.nats.wait_for_count("OUT", 1);
        assert_lacks(rig.caddis("check").text(), "will");
    }
}

#[test]
fn unsafe_changes_are_refused_with_the_difference_and_the_way_forward() {
    let rig = Rig::with_config(Version::Oldest, &config("", ""));
    let mut host = rig.run();
    ["in.other", "in.p"].iter().for_each(|subject| rig.nats.publish(subject, "ok"));
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    rig.nats.publish("in.p", "ok");
    let snapshot =
        || (rig.nats.stream("IN")["config"].take(), rig.nats.consumer("IN", "p")["config"].take());
    let before = snapshot();
    for (stream, settings, difference, way) in [
        (
            "retention = \"interest\"",
            "",
            "its retention is \"limits\", and the file asks for \"interest\"",
            "nats stream edit IN",
        ),
        ("storage = \"memory\"", "", "its storage is \"file\"", "Make the file match"),
        (
            "max_age = \"1s\"",
            "",
            "its max_age is no limit, and the file asks for 1s",
            "could lose messages",
        ),
        ("max_messages = 1", "", "its max_messages is no limit", "could lose messages"),
        ("subjects = [\"in.p\"]", "", "its subjects is [\"in.>\"]", "could lose messages"),
        (
            "",
            "start = \"new\"",
            "has start = all, and the file asks for new",
            "new `consumer` name",
        ),
        (
            "",
            "subjects = [\"in.p\", \"in.other\"]",
            "could skip messages, such as number 1",
            "`start = 3`",
        ),
        (
            "",
            "subjects = [\"in.unused\"]",
            "could skip messages, such as number 3",
            "new `consumer` name",
        ),
    ] {
        rig.write("config.toml", config(stream, settings));
        ["check", "run"]
            .iter()
            .for_each(|command| rig.caddis(command).fails(2, &[difference, way]));
    }
    assert_eq!(snapshot(), before);
}

#[test]
fn what_others_made_is_never_edited_and_stops_only_its_own_pipeline() {
    let rig = Rig::with_config(Version::Newest, &(config("", "") + &pipeline("theirs", "")));
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"], "max_msgs": 50 }));
    rig.nats.put_consumer(
        "IN",
        json!({ "durable_name": "theirs", "ack_policy": "explicit", "max_deliver": 3 }),
    );
    let _host = rig.run();
    assert_has(rig.wait_until_blocked("theirs", "conflict"), "was not made by Caddis");
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
    assert_eq!(rig.nats.stream("IN")["config"]["max_msgs"], 50);
    assert_eq!(rig.nats.consumer("IN", "theirs")["config"]["max_deliver"], 3);

    rig.write("config.toml", config("max_messages = 60", ""));
    rig.caddis("check").fails(2, &["does not edit a stream that it did not make"]);
    rig.write("config.toml", format!("namespace = \"other\"\n{}", config("", "")));
    rig.caddis("check").fails(2, &["belongs to namespace `caddis`"]);
}

#[test]
fn a_delivery_limit_set_behind_the_hosts_back_stops_its_pulls() {
    let rig = Rig::new("");
    let _host = rig.run();
    let mut consumer = rig.nats.consumer("IN", "p")["config"].take();
    consumer["max_deliver"] = json!(2);
    rig.nats.put_consumer("IN", consumer.clone());
    assert_has(rig.wait_until_blocked("p", "conflict"), "max_deliver = 2");
    consumer["max_deliver"] = json!(-1);
    rig.nats.put_consumer("IN", consumer);
    wait_until("it to resume", || rig.status("p")["state"] == "running");
}

#[test]
fn hosts_with_different_files_follow_the_live_consumer() {
    let rig = Rig::new("ack_wait = \"60s\"\nmax_ack_pending = 100");
    let first = rig.run();
    rig.write(
        "other.toml",
        format!("{STREAMS}{}", pipeline("p", "ack_wait = \"3s\"\nmax_ack_pending = 200")),
    );
    let mut second = rig.spawn("run -c other.toml");
    second.wait_for_log("ack_wait from 1m to 3s, max_ack_pending from 100 to 200");
    second.wait_for_log("INFO running");
    second.stop();

    rig.nats.publish("in.p", "sleep 8000; echo");
    first.wait_for_log("changed elsewhere, and this host follows it: ack_wait from 1m to 3s");
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
    assert_eq!(rig.nats.consumer("IN", "p")["config"]["max_ack_pending"], 200);
}

#[test]
fn an_interest_stream_has_its_reader_before_anything_feeds_it() {
    let streams = "streams.IN.subjects = [\"in.>\"]\nstreams.OUT = { subjects = [\"out.>\"], retention = \"interest\" }";
    let reader = pipeline(
        "reader",
        "handler = \"later.wasm\"\nstream = \"OUT\"\nsubjects = []\nconfig.script = \"mark\"",
    );
    let rig = Rig::with_config(Version::Newest, &format!("{streams}{}{reader}", pipeline("p", "")));
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    rig.nats.publish_numbered("in.p", "echo", 20);
    let host = rig.run();
    rig.nats.wait_until_settled("IN", "p");
    assert_has(rig.wait_until_blocked("reader", "handler"), "later.wasm does not exist");
    std::fs::copy(guest("unruly"), rig.path("later.wasm")).unwrap();
    wait_until("the reader to get everything", || host.marks().len() == 20);
}

#[test]
fn no_output_goes_to_an_interest_stream_that_would_keep_nothing() {
    side_by_side(Version::BOTH, |version| {
        let streams = "streams.IN.subjects = [\"in.>\"]\nstreams.OUT = { subjects = [\"out.>\"], retention = \"interest\" }";
        let config = format!("{streams}{}", pipeline("p", "retry.max_attempts = 1"));
        let rig = Rig::with_config(version, &config);
        let unread = "interest stream OUT has no consumer for `out.>`";
        rig.caddis("check").fails(2, &[unread]);
        let _host = rig.run();
        ["forward out.read", "forward out.unread"]
            .iter()
            .for_each(|it| rig.nats.publish("in.p", *it));
        assert_has(rig.wait_until_blocked("p", "missing"), unread);

        let reader =
            json!({ "durable_name": "r", "ack_policy": "explicit", "filter_subject": "out.read" });
        rig.nats.put_consumer("OUT", reader);
        rig.nats.wait_until_settled("IN", "p");
        assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (1, 1));
        assert_has(&rig.dead_letters(1)[0], "no consumer of interest stream OUT reads it");
        rig.caddis("check").succeeded();
    });
}

#[test]
fn an_interest_stream_that_another_copies_counts_as_read() {
    let copies = [
        json!({ "name": "COPY", "sources": [{ "name": "OUT" }] }),
        json!({ "name": "COPY", "mirror": { "name": "OUT" } }),
    ];
    side_by_side(copies, |copy| {
        let config = format!("streams.IN.subjects = [\"in.>\"]{}", pipeline("p", ""));
        let rig = Rig::with_config(Version::Oldest, &config);
        rig.nats.create_stream(
            json!({ "name": "OUT", "subjects": ["out.>"], "retention": "interest" }),
        );
        rig.caddis("check").fails(2, &["interest stream OUT has no consumer"]);
        rig.nats.create_stream(copy);
        rig.caddis("check").succeeded();
        // What comes before the server has made the copy's consumer is dropped.
        wait_until("the copying to begin", || {
            rig.nats.publish("out.early", "");
            rig.nats.count("COPY") > 0
        });
        let _host = rig.run();
        rig.nats.publish("in.p", "forward out.late");
        wait_until("the copy of the output", || {
            rig.nats.read("COPY").iter().any(|it| it.subject.as_str() == "out.late")
        });
    });
}

#[test]
fn a_wider_filter_is_refused_where_the_server_has_looked_ahead() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &config("", ""));
        let mut host = rig.run();
        ["in.p", "in.other"].iter().for_each(|subject| rig.nats.publish(subject, "ok"));
        rig.nats.wait_until_settled("IN", "p");
        host.stop();
        rig.write("config.toml", config("", "subjects = [\"in.p\", \"in.other\"]"));
        rig.caddis("check").fails(2, &["could skip messages, such as number 2"]);
        rig.write("config.toml", format!("{STREAMS}{}", pipeline("renamed", "")));
        assert_has(
            rig.caddis("check").text(),
            "warning: will create consumer `renamed` of stream IN: it begins with the first of 2",
        );
    }
}

#[test]
fn a_pipeline_that_waits_to_start_undoes_no_later_edit() {
    let rig = Rig::with_config(Version::Newest, &config("", "stream = \"LATE\"\nsubjects = []"));
    let _host = rig.run();
    rig.nats.edit_stream("CADDIS_DLQ", "max_bytes", json!(1_000_000));
    rig.nats.create_stream(json!({ "name": "LATE", "subjects": ["late"] }));
    wait_until("it to start", || rig.status("p")["state"] == "running");
    assert_eq!(rig.nats.stream("CADDIS_DLQ")["config"]["max_bytes"], 1_000_000);
}

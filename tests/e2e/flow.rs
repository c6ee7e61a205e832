//! Messages that succeed: streams, consumers, sharing and pipelining.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_message_is_handled_stored_and_acked() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "")));
        let mut host = rig.run();
        rig.caddis_with_input("publish in.p -H Tenant:north", b"echo").succeeded();
        let echo = rig.nats.echoes(1).remove(0);
        assert_eq!(
            (&echo["subject"], &echo["stream"], &echo["seq"], &echo["attempt"]),
            (&json!("in.p"), &json!("IN"), &json!(1), &json!(1))
        );
        assert_eq!(echo["headers"], json!([["Tenant", "north"]]));
        assert_eq!(echo["id"].as_str().unwrap().len(), 32);
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);

        let consumer = &rig.nats.consumer("IN", "p")["config"];
        assert_eq!((&consumer["max_deliver"], &consumer["backoff"]), (&json!(-1), &Value::Null));
        assert_eq!(
            (&consumer["max_ack_pending"], &consumer["ack_wait"]),
            (&json!(20_000), &json!(30_000_000_000_u64))
        );
        host.stop();
        assert_lacks(host.log(), "WARN");
    }
}

#[test]
fn every_stream_key_and_the_namespace_reach_the_broker() {
    let config = format!(
        r#"namespace = "shop"
        dlq = {{ max_bytes = "1MiB", max_age = "90d" }}
        buckets.stock = {{ ttl = "1m", history = 5 }}
        {STREAMS}
        [streams.ALL]
        subjects = ["all.a", "all.b.>"]
        retention = "interest"
        storage = "memory"
        replicas = 1
        discard = "old"
        max_age = "7d"
        max_messages = 50_000
        max_bytes = "5 MB"
        duplicate_window = "1m 30s"
        description = "Everything"
        [streams.QUEUE]
        subjects = ["queue"]
        retention = "workqueue"
        {}"#,
        pipeline("p", "consumer = \"pricing\"")
    );
    let rig = Rig::with_config(Version::Oldest, &config);
    let _host = rig.run();
    let second = 1_000_000_000_u64;
    for (stream, expected) in [
        (
            "ALL",
            json!({ "subjects": ["all.a", "all.b.>"], "retention": "interest", "storage": "memory", "discard": "old" }),
        ),
        (
            "ALL",
            json!({ "max_age": 604_800 * second, "max_msgs": 50_000, "max_bytes": 5_000_000, "description": "Everything" }),
        ),
        ("ALL", json!({ "duplicate_window": 90 * second, "num_replicas": 1 })),
        ("QUEUE", json!({ "discard": "new" })),
        ("KV_stock", json!({ "max_age": 60 * second, "max_msgs_per_subject": 5 })),
        (
            "SHOP_DLQ",
            json!({ "subjects": ["shop.dlq.*"], "discard": "new", "max_bytes": 1 << 20, "max_age": 90 * 86_400 * second }),
        ),
    ] {
        let live = &rig.nats.stream(stream)["config"];
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert_eq!(&live[key], value, "{stream} {key}"));
    }
    rig.nats.publish("in.p", "reject no");
    rig.nats.wait_until_settled("IN", "pricing");
    assert_eq!(rig.nats.read("SHOP_DLQ")[0].subject.as_str(), "shop.dlq.p");
    assert_lacks(rig.caddis("check").text(), "will");
}

#[test]
fn pipelines_read_from_their_subjects_and_start() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, STREAMS);
        for subject in ["in.a", "in.b", "in.a", "in.c"] {
            rig.caddis_with_input(&format!("publish {subject}"), b"echo").succeeded();
        }
        let third =
            rig.nats.api("STREAM.MSG.GET.IN", json!({ "seq": 3 }))["message"]["time"].to_string();
        let cases = [
            ("all", "subjects = []".to_owned(), vec![1, 2, 3, 4, 5]),
            ("some", "subjects = [\"in.b\", \"in.c\"]".into(), vec![2, 4, 5]),
            ("new", "subjects = []\nstart = \"new\"".into(), vec![5]),
            ("last", "subjects = []\nstart = \"last\"".into(), vec![4, 5]),
            ("each", "subjects = []\nstart = \"last-per-subject\"".into(), vec![2, 3, 4, 5]),
            ("sequence", "subjects = []\nstart = 2".into(), vec![2, 3, 4, 5]),
            ("time", format!("subjects = []\nstart = {third}"), vec![3, 4, 5]),
        ];
        let pipelines = cases.iter().map(|(name, settings, _)| {
            pipeline(name, &format!("{settings}\nconfig.out = \"out.{name}\""))
        });
        rig.write("config.toml", format!("{STREAMS}{}", pipelines.collect::<String>()));
        let mut host = rig.run();
        rig.nats.publish("in.b", "echo");
        for (name, _, expected) in &cases {
            rig.nats.wait_until_settled("IN", name);
            let outputs = rig
                .nats
                .read("OUT")
                .into_iter()
                .filter(|output| *output.subject == format!("out.{name}"));
            let mut seen: Vec<u64> = outputs
                .map(|o| {
                    serde_json::from_slice::<Value>(&o.payload).unwrap()["seq"].as_u64().unwrap()
                })
                .collect();
            seen.sort();
            assert_eq!(&seen, expected, "{name} on {version:?}");
        }
        host.stop();
        assert_lacks(rig.run().log(), "WARN");
    }
}

#[test]
fn two_hosts_share_the_work() {
    let rig = Rig::new("concurrency = 2");
    let hosts = [rig.run(), rig.run()];
    rig.nats.publish_numbered("in.p", "mark; sleep 50; echo", 100);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 100);
    assert_eq!(rig.nats.count("OUT"), 100);
    let shares = hosts.each_ref().map(|host| host.marks().len());
    assert!(shares[0] + shares[1] == 100 && shares.iter().all(|share| *share >= 20), "{shares:?}");
    assert_eq!(rig.status("p")["hosts"].as_array().unwrap().len(), 2);
}

/// The test stands in for the output stream, and so decides when writes are confirmed.
fn with_withheld_outputs(settings: &str) -> Rig {
    Rig::with_config(
        Version::Newest,
        &format!("[streams.IN]\nsubjects = [\"in.>\"]\n{}", pipeline("p", settings)),
    )
}

#[test]
fn many_writes_are_in_flight_and_none_is_acked_before_its_confirmation() {
    let rig = with_withheld_outputs("concurrency = 1");
    let mut writes = rig.nats.subscribe("out.>");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "echo", 500);
    let unconfirmed: Vec<_> = (0..500).map(|_| writes.next()).collect();
    let ids: HashSet<_> = unconfirmed
        .iter()
        .map(|write| write.headers.as_ref().unwrap().get("Nats-Msg-Id").unwrap().to_string())
        .collect();
    assert_eq!(ids.len(), 500);
    assert_eq!(rig.nats.consumer("IN", "p")["num_ack_pending"], 500);
    unconfirmed
        .iter()
        .for_each(|write| rig.nats.reply(write, json!({ "stream": "OUT", "seq": 1 })));
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 500);
}

#[test]
fn unconfirmed_outputs_count_against_the_budget() {
    let rig = with_withheld_outputs("concurrency = 2");
    let mut writes = rig.nats.subscribe("out.>");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; output out.big 1000000", 300);
    writes.next();
    rig.wait_until_blocked("p", "broker");
    let calls = host.marks().len();
    assert!((2..=70).contains(&calls), "{calls} calls made a megabyte each");
}

#[test]
fn a_duplicate_with_sequence_zero_confirms_nothing() {
    let rig = with_withheld_outputs("retry.initial_delay = \"100ms\"");
    let mut writes = rig.nats.subscribe("out.>");
    let host = rig.run();
    rig.nats.publish("in.p", "mark; echo");
    let first = writes.next();
    rig.nats.reply(&first, json!({ "stream": "OUT", "seq": 0, "duplicate": true }));
    let second = writes.next();
    assert_eq!((&second.headers, &second.payload), (&first.headers, &first.payload));
    assert_eq!(rig.nats.consumer("IN", "p")["num_ack_pending"], 1);
    host.wait_for_log("a duplicate, although it has not stored");
    rig.nats.reply(&second, json!({ "stream": "OUT", "seq": 9, "duplicate": true }));
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), host.marks().len()), (1, 1));
}

#[test]
fn a_rerun_stores_its_outputs_once() {
    let rig = Rig::with_config(Version::Oldest, &format!("{STREAMS}{}", pipeline("p", "")));
    let _host = rig.run();
    // The server misses the real id if such a header comes before it.
    rig.nats.publish_numbered(
        "in.p",
        "echo; output out.same 1 2; header Orig-Nats-Msg-Id x; header Nats-Msg-Id mine",
        20,
    );
    rig.nats.publish_numbered("in.p", "output out.chosen 1; dedupe-id once", 5);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.nats.count("OUT"), 61);

    let mut again = rig.nats.consumer("IN", "p")["config"].take();
    drop(_host);
    rig.nats.api("CONSUMER.DELETE.IN.p", Value::Null);
    rig.nats.put_consumer("IN", again.take());
    let _host = rig.run();
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (25, 61));
}

/// Scenario: a handler that outlasts `ack_wait` runs once, though another host is asking.
#[test]
fn leases_are_renewed_for_a_slow_handler() {
    let rig = Rig::new("ack_wait = \"2s\"\nretry.initial_delay = \"3s\"");
    let hosts = [rig.run(), rig.run()];
    let consumer = &rig.nats.consumer("IN", "p")["config"];
    assert_eq!(
        (&consumer["ack_wait"], &consumer["backoff"]),
        (&json!(2_000_000_000), &Value::Null)
    );
    rig.nats.publish("in.p", "mark; sleep 7000; echo");
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
    assert_eq!(hosts[0].marks().len() + hosts[1].marks().len(), 1);
}

#[test]
fn a_slow_handler_leaves_the_backlog_to_others() {
    let rig = Rig::new("concurrency = 3");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; sleep 15000", 100);
    wait_until("three calls", || host.marks().len() == 3);
    let status = rig.status("p");
    assert_eq!(
        (&status["unacked"], &status["backlog"], &status["hosts"][0]["held"]),
        (&json!(3), &json!(97), &json!(3))
    );
}

#[test]
fn a_pull_sized_for_a_burst_does_not_stay_open_for_slow_work() {
    let rig = Rig::new("concurrency = 2");
    let mut pulls = rig.nats.subscribe("$JS.API.CONSUMER.MSG.NEXT.IN.p");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "ok", 1_500);
    let mut next = || serde_json::from_slice::<Value>(&pulls.next().payload).unwrap();
    let deep =
        std::iter::repeat_with(&mut next).find(|pull| pull["batch"].as_u64() > Some(2)).unwrap();
    assert!((1..=1_000_000_000).contains(&deep["expires"].as_u64().unwrap()), "{deep}");
}

//! The queue between a pipeline's stream and its partitions.

use std::collections::HashMap;

use async_nats::HeaderMap;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const QUEUE: &str = "CADDIS_QUEUE_p";

fn keyed(more: &str) -> String {
    format!("subjects = []\norder.key = \"subject:2\"\nack_wait = \"2s\"\n{more}")
}

fn config(replicas: usize, settings: &str) -> String {
    let stream = format!("[streams.IN]\nsubjects = [\"in.>\"]\nreplicas = {replicas}");
    format!("{stream}\n[streams.OUT]\nsubjects = [\"out.>\"]\n{}", pipeline("p", &keyed(settings)))
}

fn publish(nats: &Client, script: &str, count: usize) {
    nats.publish_all((0..count).map(|number| (format!("in.{}", number % 40), script.into())));
}

#[track_caller]
fn assert_in_order(echoes: &[Value]) {
    let mut latest = HashMap::new();
    for echo in echoes {
        let sequence = echo["seq"].as_u64();
        assert!(latest.insert(&echo["subject"], sequence).flatten() < sequence, "{echo}");
    }
}

fn copies_made(nats: &Client) -> u64 {
    nats.stream(QUEUE)["state"]["last_seq"].as_u64().unwrap()
}

#[test]
fn each_message_is_copied_once_through_a_freeze_a_kill_and_changes_of_leader() {
    // With so few pending nothing is packed, so the copies can be counted.
    const COUNT: usize = 4_000;
    side_by_side(Version::BOTH, |version| {
        let cluster = Cluster::start(version, 3);
        let nats = Client::connect(&cluster.urls());
        let project =
            Project::at(&cluster.urls(), &config(3, "partitions = 4\nmax_ack_pending = 15"));
        let mut hosts = vec![project.run()];
        hosts[0].wait_for_log("now copies messages");
        hosts.push(project.run());
        assert_eq!(nats.stream(QUEUE)["config"]["num_replicas"], 3);
        publish(&nats, "sleep 10; echo", COUNT);
        let after = |more: u64| {
            let copied = (copies_made(&nats) + more).min(COUNT as u64);
            wait_until("more copies", || copies_made(&nats) >= copied);
        };
        hosts[0].signal(Signal::STOP);
        after(700);
        hosts[0].signal(Signal::CONT);
        for _ in 0..2 {
            after(300);
            nats.api(&format!("STREAM.LEADER.STEPDOWN.{QUEUE}"), Value::Null);
        }
        after(300);
        hosts[1].kill();
        let echoes = nats.echoes(COUNT);
        assert_in_order(&echoes);
        nats.wait_until_settled("IN", "p");
        assert_eq!((echoes.len(), copies_made(&nats)), (COUNT, COUNT as u64));
    });
}

#[test]
fn handlers_dead_letters_and_replays_see_the_original() {
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(
            version,
            &config(1, "partitions = 4\nretry.max_attempts = 1\nallow.kv = [\"b\"]\n[buckets.b]"),
        );
        let _host = rig.run();
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Expected-Stream", "IN");
        let sent = rig.nats.0.publish_with_headers("in.a", headers, "echo".into());
        RUNTIME.block_on(sent).unwrap();
        let echo = &rig.nats.echoes(1)[0];
        assert_eq!(
            ["stream", "seq", "subject", "attempt", "headers"].map(|field| echo[field].clone()),
            [
                json!("IN"),
                json!(1),
                json!("in.a"),
                json!(1),
                json!([["Nats-Expected-Stream", "IN"]])
            ]
        );

        // The first is as large as a message can be, and must not be overtaken.
        let mut largest = b"sleep 2500; kv-create b gate open #".to_vec();
        largest.resize(1 << 20, b'x');
        rig.nats.publish("in.a", "kv-put b gate shut");
        for payload in [largest.clone(), "echo".into()] {
            let sent = rig.nats.0.request("in.a", payload.into());
            RUNTIME.block_on(sent).unwrap();
        }
        rig.nats.wait_for_count("OUT", 3);
        assert_eq!(rig.nats.count("CADDIS_DLQ"), 1);
        let letter = &rig.dead_letters(1)[0];
        let whole = rig.whole(letter);
        assert_eq!((&whole["stream"], &whole["stream_seq"]), (&json!("IN"), &json!(3)));
        assert_eq!(rig.payload_of(letter), largest);

        rig.nats.publish("in.a", "kv-delete b gate");
        rig.nats.wait_for_count("OUT", 4);
        assert_has(rig.caddis("dlq replay 1 --wait --yes").succeeded().all(), "1 succeeded");
        assert_eq!(rig.nats.echoes(5)[4]["seq"], 3);
        wait_until("the parts to go", || {
            rig.nats.count(QUEUE) + rig.nats.count("CADDIS_DLQ_PARTS") == 0
        });
    });
}

#[test]
fn a_backlog_stays_in_the_stream_and_a_stuck_key_is_named() {
    // With so few pending nothing is packed, so a copy is a message.
    let rig =
        Rig::new(&keyed("partitions = 4\nmax_ack_pending = 15\nretry.initial_delay = \"5m\""));
    let _host = rig.run();
    rig.nats.publish_numbered("in.tenant-7", "retry", 200);
    publish(&rig.nats, "echo", 40);
    wait_until("other partitions to run", || rig.nats.count("OUT") >= 20);
    rig.nats.publish_numbered("in.tenant-7", "retry", 800);
    let detail = rig.wait_until_blocked("p", "full");
    assert_has(&detail, "the oldest with key `tenant-7`");

    let status = rig.status("p");
    let partitions = status["partitions"].as_array().unwrap();
    let stuck = partitions.iter().find(|it| it["lag"] == 256).unwrap_or_else(|| panic!("{status}"));
    assert_has(&detail, &format!("in partition {}", stuck["partition"]));
    assert_eq!((partitions.len(), rig.nats.count(QUEUE)), (4, 256));
    let left = 1_040 - rig.nats.count("OUT");
    assert_eq!((&status["backlog"], &status["unacked"]), (&json!(left - 15), &json!(15)));
}

#[test]
fn partitions_are_added_changed_and_removed_with_no_pause() {
    side_by_side(Version::BOTH, |version| {
        // No lease may end on a busy machine, since that would spend attempts.
        let config = |replicas, settings| config(replicas, settings).replace("\"2s\"", "\"20s\"");
        let rig = Rig::with_config(version, &config(1, ""));
        let hosts = [rig.run(), rig.run()];
        let mut published = 0;
        for settings in ["partitions = 4", "partitions = 7", "partitions = 2", ""] {
            // Some are in the queue when the file changes, and others come just after.
            publish(&rig.nats, "sleep 40; echo", 400);
            for host in &hosts {
                assert_has(rig.reload(host, &config(1, settings)), " reloaded ");
            }
            publish(&rig.nats, "echo", 200);
            published += 600;
            rig.nats.wait_for_count("OUT", published);
            let count = settings.strip_prefix("partitions = ").map(|it| it.parse().unwrap());
            wait_until("the new layout", || {
                let status = rig.status("p");
                status["state"] == "running"
                    && status["partitions"].as_array().map(Vec::len) == count
            });
        }
        let echoes = rig.nats.echoes(published);
        assert_in_order(&echoes);
        assert_eq!(echoes.iter().find(|echo| echo["attempt"] != 1), None);
        assert_eq!((echoes.len(), rig.nats.count(QUEUE)), (published, 0));
        hosts.iter().for_each(|host| assert_lacks(host.log(), "the stream deleted"));
    });
}

#[test]
fn a_host_whose_file_differs_is_refused_and_never_overtakes_the_queue() {
    let others = [
        "order.key = \"subject:2\"",
        "order.key = \"subject\"\npartitions = 4",
        "order = \"strict\"",
    ];
    side_by_side(others, |other| {
        let rig = Rig::new(&keyed(
            "partitions = 4\nretry = { initial_delay = \"5m\", max_attempts = 2 }",
        ));
        let mut old = rig.run();
        rig.nats.publish("in.a", "retry-until 2; echo");
        rig.nats.publish_numbered("in.a", "echo", 20);
        rig.nats.wait_until_settled("IN", "p");
        old.wait_for_log("retrying");

        rig.write(
            "config.toml",
            config_of_p(&format!("subjects = []\nack_wait = \"2s\"\n{other}")),
        );
        assert_has(rig.caddis("check").all(), "runs with 4 partitions by `subject:2`");
        let new = rig.run();
        if other.contains("partitions") {
            new.wait_for_log("runs with 4 partitions by `subject:2`, and this host's file has 4 partitions by `subject`");
            assert_has(&rig.status("p")["detail"], "give every host the same config");
        }
        old.stop();
        rig.nats.publish_numbered("in.a", "echo", 20);
        let echoes = rig.nats.echoes(41);
        assert_in_order(&echoes);
        assert_eq!(echoes.len(), 41);
        new.wait_for_log("the pipeline now runs with");
    });
}

#[test]
fn state_and_reminders_outlast_a_change_of_partitions() {
    let settings = |more| config(1, &format!("state = true\ntimers = true\n{more}"));
    let rig = Rig::with_config(Version::Newest, &settings("partitions = 3"));
    let host = rig.run();
    publish(&rig.nats, "remind +1500 - add #1", 40);
    for (round, more) in ["partitions = 5", "", "partitions = 2"].into_iter().enumerate() {
        publish(&rig.nats, "sleep 20; add", 200);
        assert_has(rig.reload(&host, &settings(more)), " reloaded ");
        publish(&rig.nats, "add", 200);
        rig.nats.wait_for_count("OUT", 400 * (round + 1));
    }
    let totals = rig.nats.echoes(1_240);
    assert_eq!(totals.len(), 1_240);
    assert_eq!(totals.iter().filter(|it| it["count"] == 31).count(), 40);
}

#[test]
fn a_queue_that_is_deleted_is_made_again() {
    let rig = Rig::new(&keyed("partitions = 2"));
    let _host = rig.run();
    publish(&rig.nats, "echo", 100);
    rig.nats.wait_for_count("OUT", 100);
    rig.nats.api(&format!("STREAM.DELETE.{QUEUE}"), Value::Null);
    publish(&rig.nats, "echo", 100);
    assert_in_order(&rig.nats.echoes(200));
}

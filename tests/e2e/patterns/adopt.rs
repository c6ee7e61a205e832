use std::collections::BTreeSet;

use async_nats::{Message, Request};
use serde_json::{Value, json};

use crate::support::*;

const ADOPT: &str = "mode = \"adopt\"\nconsumer = \"old\"\nsubjects = []\n";
const SECOND: u64 = 1_000_000_000;

fn with_old_consumer(
    version: Version,
    retention: &str,
    mut consumer: Value,
    settings: &str,
) -> Rig {
    let rig = Rig::with_config(
        version,
        &format!(
            "streams.OUT.subjects = [\"out.>\"]{}",
            pipeline("p", &format!("{ADOPT}{settings}"))
        ),
    );
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"], "retention": retention }));
    (consumer["durable_name"], consumer["ack_policy"]) = ("old".into(), "explicit".into());
    rig.nats.put_consumer("IN", consumer);
    rig
}

/// One step of a hand-written worker.
fn old_worker_takes(rig: &Rig) -> Option<Message> {
    let pull = Request::new()
        .payload(r#"{"batch":1,"expires":200000000}"#.into())
        .inbox(rig.nats.0.new_inbox());
    let request = rig.nats.0.send_request("$JS.API.CONSUMER.MSG.NEXT.IN.old", pull);
    Some(RUNTIME.block_on(request).unwrap()).filter(|message| message.reply.is_some())
}

fn old_worker_says(rig: &Rig, message: Message, word: &'static str) {
    RUNTIME.block_on(rig.nats.0.request(message.reply.unwrap(), word.into())).unwrap();
}

fn old_worker_gives_up(rig: &Rig) {
    while let Some(message) = old_worker_takes(rig) {
        old_worker_says(rig, message, "-NAK");
    }
}

#[test]
fn it_works_beside_the_old_worker_and_edits_nothing() {
    let rig = with_old_consumer(
        Version::Newest,
        "workqueue",
        json!({ "max_deliver": 3, "max_batch": 5 }),
        "retry.initial_delay = \"20ms\"",
    );
    let before = rig.nats.consumer("IN", "old")["config"].take();
    assert_has(
        rig.caddis("check").text(),
        "max_deliver = 3, so a message is dead-lettered after 3 attempts",
    );
    rig.nats.publish_numbered("in.p", "sleep 100; echo", 300);
    let _host = rig.run();
    let mut by_hand = 0;
    while let Some(message) = old_worker_takes(&rig) {
        by_hand += 1;
        old_worker_says(&rig, message, "+ACK");
        rig.nats.wait_for_count("OUT", 1);
    }
    rig.nats.publish("in.p", "retry");
    rig.nats.wait_until_settled("IN", "old");
    let letter = rig.dead_letters(1).remove(0);
    assert_eq!((&letter["cause"], &letter["attempts"]), (&json!("retry"), &json!(3)));
    assert!(by_hand > 0 && by_hand + rig.nats.count("OUT") == 300);
    assert_eq!(
        (rig.nats.consumer("IN", "old")["config"].take(), rig.nats.count("IN")),
        (before, 0)
    );
}

#[test]
fn advisories_raised_while_no_host_ran_become_dead_letters() {
    for (version, has_own_stream) in [(Version::Oldest, false), (Version::Newest, true)] {
        let rig = with_old_consumer(version, "limits", json!({ "max_deliver": 2 }), "");
        if has_own_stream {
            rig.nats.create_stream(json!({ "name": "EVENTS", "subjects": ["$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES.>"] }));
        }
        rig.run().stop();
        for script in ["kept", "deleted"] {
            rig.caddis_with_input("publish in.p -H Tenant:north", script.as_bytes()).succeeded();
        }
        old_worker_gives_up(&rig);
        rig.nats.wait_for_count(if has_own_stream { "EVENTS" } else { "CADDIS_ADVISORIES_p" }, 2);
        rig.nats.api("STREAM.MSG.DELETE.IN", json!({ "seq": 2 }));

        let _host = rig.run();
        let mut letters: Vec<Value> =
            rig.dead_letters(2).iter().map(|letter| rig.whole(letter)).collect();
        letters.sort_by_key(|letter| letter["stream_seq"].as_u64());
        assert!(
            letters
                .iter()
                .all(|letter| letter["cause"] == "max-deliveries" && letter["attempts"] == 2)
        );
        assert_eq!(
            (rig.payload_of(&letters[0]), &letters[0]["headers"][0]["value"]),
            (b"kept".into(), &json!("north"))
        );
        assert_eq!((&letters[1]["code"], &letters[1]["stream_seq"]), (&json!("gone"), &json!(2)));
    }
}

#[test]
fn on_a_replicated_work_queue_before_2_12_5_nothing_goes_unreported() {
    let cluster = Cluster::start(Version::Oldest, 3);
    let config = pipeline("p", ADOPT);
    let (project, nats) = (Project::at(&cluster.urls(), &config), Client::connect(&cluster.urls()));
    nats.create_stream(
        json!({ "name": "IN", "subjects": ["in.>"], "retention": "workqueue", "num_replicas": 3 }),
    );
    nats.put_consumer("IN", json!({ "durable_name": "old", "ack_policy": "explicit", "max_deliver": 1, "ack_wait": SECOND }));
    let mut host = project.run();
    nats.publish_numbered("in.p", "mark; sleep 15000", 10);
    wait_until("ten calls", || host.marks().len() == 10);
    host.kill();
    let _next = project.run();
    let reported: BTreeSet<_> = project
        .dead_letters(10)
        .iter()
        .map(|letter| project.whole(letter)["stream_seq"].as_u64().unwrap())
        .collect();
    assert_eq!(reported, (1..=10).collect());
}

#[test]
fn a_backoff_shortens_leases_and_check_says_so() {
    let consumer = json!({ "max_deliver": 5, "backoff": [3 * SECOND, 10 * SECOND] });
    let rig = with_old_consumer(Version::Oldest, "limits", consumer, "ack_wait = \"60s\"");
    let findings = rig.caddis("check").text();
    [
        "a backoff of 3s, 10s",
        "keeps its own settings; the file would change ack_wait from 3s to 1m",
    ]
    .iter()
    .for_each(|part| assert_has(&findings, part));
    let hosts = [rig.run(), rig.run()];
    rig.nats.publish("in.p", "mark; sleep 10000; echo");
    assert_eq!(
        (rig.nats.wait_until_settled("IN", "old"), hosts[0].marks().len() + hosts[1].marks().len()),
        (1, 1)
    );
}

#[test]
fn a_push_consumer_or_none_is_refused() {
    let rig =
        with_old_consumer(Version::Newest, "limits", json!({ "deliver_subject": "pushed" }), "");
    ["check", "run"]
        .iter()
        .for_each(|command| rig.caddis(command).fails(2, &["is a push consumer"]));
    rig.nats.api("CONSUMER.DELETE.IN.old", Value::Null);
    rig.caddis("check").fails(2, &["nothing to adopt"]);
}

#[test]
fn a_message_that_the_broker_gives_up_on_frees_its_dedupe_key() {
    let consumer = json!({ "max_deliver": 1, "ack_wait": SECOND });
    let rig = with_old_consumer(Version::Newest, "limits", consumer, "dedupe.key = \"subject\"");
    let mut host = rig.run();
    rig.nats.publish("in.p", "mark; sleep 15000");
    host.wait_for_log("mark");
    host.kill();
    let _host = rig.run();
    assert_eq!(rig.dead_letters(1)[0]["cause"], "max-deliveries");
    wait_until("the advisory to be settled", || rig.status("p")["hosts"][0]["held"] == 0);
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
}

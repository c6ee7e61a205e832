//! Messages that fail: retries, their delays, and the way to the dead-letter stream.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::*;

#[test]
fn each_cause_has_its_attempts_and_its_story() {
    let rig = Rig::new(
        "retry = { max_attempts = 3, initial_delay = \"20ms\", skip_retries_on = [\"output\", \"memory\"] }
         limits = { fuel = 200_000_000, memory = \"16MiB\", timeout = \"2s\" }",
    );
    let _host = rig.run();
    let cases = [
        ("retry", "retry", 3, "asked to retry"),
        ("reject card declined", "reject", 1, "card declined"),
        ("print before; panic stock is negative", "trap", 3, "stock is negative"),
        ("exit", "trap", 3, "exited with status 0"),
        ("spin", "fuel", 3, "all of its 200000000 fuel"),
        ("alloc 20", "memory", 1, "limit of 16.0 MiB"),
        ("sleep 60000", "timeout", 3, "more than 2s"),
        (
            "echo; output elsewhere",
            "output",
            1,
            "[pipelines.p.allow]: publish = [\\\"elsewhere\\\"]",
        ),
    ];
    cases.iter().for_each(|(script, ..)| rig.nats.publish("in.p", *script));
    rig.nats.wait_until_settled("IN", "p");
    let letters = rig.dead_letters(cases.len());
    assert_eq!((letters.len(), rig.nats.count("OUT")), (cases.len(), 0));
    for (script, cause, attempts, reason) in cases {
        let letter =
            letters.iter().find(|letter| rig.payload_of(letter) == script.as_bytes()).unwrap();
        assert_eq!(
            (&letter["cause"], &letter["attempts"]),
            (&json!(cause), &json!(attempts)),
            "{script}"
        );
        assert_has(&letter["reason"], reason);
    }
    let panic = rig.whole(letters.iter().find(|letter| letter["code"] == "panic").unwrap());
    assert_has(&panic["reason"], "\"stock is negative (at tests/guest/src/lib.rs:");
    assert_has(&panic["backtrace"], "unruly::explode");
    assert_has(&panic["guest_output"], "before");
}

#[test]
fn a_retry_that_succeeds_keeps_its_id_and_leaves_no_dead_letter() {
    let rig = Rig::new("retry.initial_delay = \"20ms\"");
    let host = rig.run();
    rig.nats.publish("in.p", "mark; retry-until 3; echo");
    let echo = rig.nats.echoes(1).remove(0);
    assert_eq!((&echo["attempt"], rig.nats.wait_until_settled("IN", "p")), (&json!(3), 3));
    assert!(host.marks().iter().map(|mark| &mark["id"]).eq([&echo["id"]; 3]));
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_work_queue_is_empty_once_its_failure_is_a_dead_letter() {
    let settings = pipeline("p", "retry = { max_attempts = 3, initial_delay = \"50ms\" }");
    let rig = Rig::with_config(
        Version::Oldest,
        &format!("[streams.IN]\nsubjects = [\"in.>\"]\nretention = \"workqueue\"{settings}"),
    );
    let _host = rig.run();
    rig.caddis_with_input("publish in.p", b"retry").succeeded();
    wait_until("the queue to be empty", || rig.nats.count("IN") == 0);
    let letters = rig.caddis("dlq list --json").json();
    assert_eq!(
        (letters.len(), &letters[0]["cause"], &letters[0]["attempts"]),
        (1, &json!("retry"), &json!(3))
    );
    let status = rig.status("p");
    assert_eq!((&status["unacked"], &status["dead"]), (&json!(0), &json!(1)));
}

#[test]
fn delays_double_whatever_the_lease() {
    let retry = "retry = { initial_delay = \"1s\", factor = 2.0, jitter = 0.0, max_attempts = 4 }";
    let pipelines =
        ["2s", "30s"].map(|wait| pipeline(wait, &format!("ack_wait = \"{wait}\"\n{retry}")));
    let rig = Rig::with_config(Version::Oldest, &format!("{STREAMS}{}", pipelines.concat()));
    let host = rig.run();
    for subject in ["in.2s", "in.30s"] {
        rig.nats.publish(subject, "mark; retry");
        rig.nats.publish(subject, "mark; panic now");
    }
    rig.nats.wait_for_count("CADDIS_DLQ", 4);
    for sequence in 1..=4 {
        let times: Vec<f64> = host
            .marks()
            .iter()
            .filter(|mark| mark["seq"] == sequence)
            .map(|mark| mark["at"].as_f64().unwrap())
            .collect();
        let gaps: Vec<f64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        // Each gap is nearer to its own delay than to the next one.
        let is_near = gaps
            .iter()
            .zip([1.0, 2.0, 4.0])
            .all(|(gap, delay)| (delay - 0.05..delay * 1.9).contains(gap));
        assert!(gaps.len() == 3 && is_near, "message {sequence}: {gaps:?}");
    }
}

#[test]
fn a_replicated_work_queue_keeps_every_failure() {
    let cluster = Cluster::start(Version::Oldest, 3);
    let streams = "streams.IN = { subjects = [\"in.>\"], retention = \"workqueue\", replicas = 3 }
                   streams.OUT = { subjects = [\"out.>\"], replicas = 3 }";
    let settings = pipeline("p", "retry = { max_attempts = 2, initial_delay = \"50ms\" }");
    let (project, nats) = (
        Project::at(&cluster.urls(), &format!("{streams}{settings}")),
        Client::connect(&cluster.urls()),
    );
    let _host = project.run();
    let script = |number: usize| {
        format!("{} #{number}", if number.is_multiple_of(10) { "retry" } else { "echo" })
            .into_bytes()
    };
    nats.publish_all((0..300).map(|number| ("in.p".into(), script(number))));
    nats.wait_until_settled("IN", "p");
    let letters = project.dead_letters(30);
    let payloads: BTreeSet<_> = letters.iter().map(|letter| project.payload_of(letter)).collect();
    assert_eq!((letters.len(), payloads), (30, (0..300).step_by(10).map(script).collect()));
    assert_eq!(
        (nats.count("OUT"), &nats.stream("CADDIS_DLQ")["config"]["num_replicas"]),
        (270, &json!(3))
    );
}

#[test]
fn a_storm_of_failures_gives_a_few_lines() {
    let rig = Rig::new("");
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "reject no", 500);
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    assert!(host.log().lines().count() < 40, "{}", host.log());
    assert_has(host.log(), "more pipeline=\"p\" cause=reject");
}

use std::collections::HashMap;

use serde_json::Value;

use super::sequences;
use crate::support::*;

#[track_caller]
fn assert_each_subject_in_order(echoes: &[Value]) {
    let mut latest = HashMap::new();
    for echo in echoes {
        assert!(
            latest.insert(&echo["subject"], echo["seq"].as_u64()).flatten() < echo["seq"].as_u64(),
            "{echo}"
        );
    }
}

#[test]
fn strict_holds_through_retries_two_hosts_and_a_kill() {
    let rig = Rig::new("order = \"strict\"\nack_wait = \"1s\"\nretry.initial_delay = \"50ms\"");
    let mut hosts = [rig.run(), rig.run()];
    rig.nats.publish_all((0..100).map(|n| {
        ("in.p".into(), if n % 10 == 3 { "retry-until 3; echo" } else { "sleep 5; echo" }.into())
    }));
    rig.nats.wait_for_count("OUT", 30);
    hosts[0].kill();
    assert_eq!(sequences(&rig.nats.echoes(100)), (1..=100).collect::<Vec<_>>());
}

#[test]
fn a_failing_key_holds_back_only_itself() {
    let rig = Rig::new("subjects = []\norder.key = \"subject\"\nretry.initial_delay = \"3s\"");
    let _host = rig.run();
    rig.nats.publish("in.0", "retry-until 3; echo");
    rig.nats.publish_all((0..500).map(|number| (format!("in.{}", number % 50), "echo".into())));
    let echoes = rig.nats.echoes(501);
    assert_each_subject_in_order(&echoes);
    assert!(echoes[490..].iter().all(|echo| echo["subject"] == "in.0"), "the other 49 waited");
    assert_eq!((&echoes[490]["attempt"], rig.nats.wait_until_settled("IN", "p")), (&3.into(), 501));
}

#[test]
fn keys_stay_in_order_through_a_kill_a_handover_and_a_broker_restart() {
    let settings = pipeline(
        "p",
        "subjects = []\norder.key = \"subject:2\"\nack_wait = \"2s\"\nretry.initial_delay = \"50ms\"",
    );
    let mut rig = Rig::with_config(Version::Oldest, &format!("{STREAMS}{settings}"));
    let mut first = rig.run();
    first.wait_for_log("now the active one");
    let mut second = rig.run();
    second.wait_for_log("standing by");
    let script = |number: usize| {
        if number.is_multiple_of(71) { "retry-until 3; echo" } else { "sleep 20; echo" }
    };
    rig.nats.publish_all(
        (0..2_000).map(|number| (format!("in.{}", number % 50), script(number).into())),
    );
    rig.nats.wait_for_count("OUT", 200);
    first.kill();
    rig.nats.wait_for_count("OUT", 700);
    let _third = rig.run();
    second.stop();
    rig.nats.wait_for_count("OUT", 1_200);
    rig.server.stop();
    rig.server.resume();
    rig.nats.wait_until_settled("IN", "p");
    let echoes = rig.nats.echoes(2_000);
    assert_each_subject_in_order(&echoes);
    assert_eq!(echoes.len(), 2_000);
}

#[test]
fn a_long_line_of_large_messages_is_kept_as_positions() {
    let rig = Rig::new(
        "subjects = []\norder.key = \"subject\"\nretry = { initial_delay = \"5m\", max_attempts = 2 }",
    );
    let mut host = rig.run();
    rig.nats.publish("in.stuck", "retry");
    let large = format!("echo #{}", "x".repeat(1_000_000));
    (0..150).for_each(|_| rig.nats.publish("in.stuck", large.clone()));
    rig.nats.publish("in.free", "echo");
    assert_eq!(rig.nats.echoes(1)[0]["subject"], "in.free");
    assert!(host.resident_mebibytes() < 150, "{} MiB", host.resident_mebibytes());

    host.stop();
    let _next = rig.run();
    let echoes = rig.nats.echoes(151);
    assert_eq!(sequences(&echoes[1..]), (2..=151).collect::<Vec<_>>());
    assert_eq!(rig.dead_letters(1).len(), 1, "a dead letter frees its key");
}

#[test]
fn a_key_that_fills_max_ack_pending_is_named() {
    // Its messages either succeed, slowly, or wait for a retry.
    side_by_side(["sleep 200", "retry"], |script| {
        let rig = Rig::new(
            "subjects = []\norder.key = \"subject:2\"\nmax_ack_pending = 20\nretry.initial_delay = \"5m\"",
        );
        let _host = rig.run();
        rig.nats.publish_numbered("in.tenant-7", script, 500);
        rig.nats.publish_all((0..10).map(|key| (format!("in.{key}"), "echo".into())));
        assert_has(rig.wait_until_blocked("p", "max-ack-pending"), "tenant-7");
    });
}

//! Which letters a command acts on, and what it asks first.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;

use super::{run_mended, with_letters};
use crate::support::*;

/// The runbook's walk through an incident.
#[test]
fn three_problems_are_told_apart_and_one_is_replayed() {
    let rig = Rig::new("subjects = [\"in.>\"]\nretry.max_attempts = 1");
    let mut host = rig.run();
    for (subject, script, count) in
        [("in.a", "reject no", 300), ("in.b", "retry", 200), ("in.c", "panic oh", 100)]
    {
        rig.nats.publish_numbered(subject, script, count);
    }
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    let log = host.log();
    assert!(log.lines().filter(|line| line.contains("dead letter")).count() < 50, "{log}");
    assert_has(log, " more");

    let groups = rig.caddis("dlq summary --json").json();
    let shown: Vec<_> =
        groups.iter().map(|group| json!([group["count"], group["cause"]])).collect();
    assert_eq!(shown, [json!([300, "reject"]), json!([200, "retry"]), json!([100, "trap"])]);
    assert_eq!((&groups[0]["code"], &groups[0]["sample_reason"]), (&json!("asked"), &json!("no")));
    assert_has(rig.caddis("dlq summary").text(), "asked to retry");

    let filters = [
        ("--pipeline p", 600),
        ("--cause trap", 100),
        ("--code again", 200),
        ("--subject *.a", 300),
        ("--since 1h", 600),
        ("--until 1h", 0),
        ("--cause retry --limit 7", 7),
    ];
    for (filter, count) in filters {
        let run = |command: &str| rig.caddis(&format!("dlq {command} --json {filter}")).json();
        let summed: u64 = run("summary").iter().map(|group| group["count"].as_u64().unwrap()).sum();
        assert_eq!(
            [run("list").len(), run("export --all").len(), summed as usize],
            [count; 3],
            "{filter}"
        );
        for command in ["replay --all --dry-run", "drop --all --dry-run"] {
            assert_eq!(run(command), [json!({ "selected": count })], "{command} {filter}");
        }
    }

    let _host = run_mended(&rig, "subjects = [\"in.>\"]");
    let began = Instant::now();
    let outcome =
        rig.caddis("dlq replay --all --pipeline p --code again --rate 100/s --wait --yes");
    assert_has(outcome.text(), "replayed 200 dead letters: 200 succeeded");
    assert!(began.elapsed() >= Duration::from_millis(1_900));
    assert_has(rig.caddis("dlq drop --all --cause trap --yes").text(), "dropped 100");
    assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (200, 300));
}

#[test]
fn nothing_changes_without_a_yes() {
    let rig = with_letters(Version::Newest, 3);
    for verb in ["replay", "drop"] {
        let asked = rig.caddis_with_input(&format!("dlq {verb} --all"), b"y\n");
        asked.fails(2, &["3 dead letters", "--yes"]);
        rig.caddis(&format!("dlq {verb} --yes")).fails(2, &["--all"]);
        rig.caddis(&format!("dlq {verb} 1 9 --yes")).fails(1, &["no dead letter 9"]);
    }
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 3);
}

#[test]
fn an_export_keeps_every_byte() {
    let rig = Rig::new("");
    let _host = rig.run();
    let payloads = [(0..=255).rev().collect::<Vec<u8>>(), vec![0xff; (1 << 20) - 200]];
    for (index, payload) in payloads.iter().enumerate() {
        rig.nats.publish("in.p", payload.clone());
        rig.dead_letters(index + 1);
    }
    let lines = rig.caddis("dlq export --all").json();
    assert_eq!(lines.len(), 2);
    for (line, payload) in lines.iter().zip(payloads) {
        assert!(
            BASE64_STANDARD.decode(line["payload_base64"].as_str().unwrap()).unwrap() == payload
        );
        assert!(*line == rig.whole(line));
    }
}

//! How `trace` finds outputs and follows them.

use serde_json::json;

use super::{VERSIONS, states, trace, wait_for_states};
use crate::support::*;

#[test]
fn only_a_messages_own_outputs_are_followed_also_into_a_dead_letter() {
    side_by_side(VERSIONS, |version| {
        let next = "stream = \"WORK\"\nsubjects = []\nconfig.script = \"reject no\"";
        let config = config_of_p("allow.publish = [\"out.>\", \"work.>\"]")
            + &pipeline("q", next)
            + "[streams.WORK]\nsubjects = [\"work.>\"]\nretention = \"workqueue\"";
        let rig = Rig::with_config(version, &config);
        let _host = rig.run();
        let script = "output out.a 1 3; output out.a 2; output out.b; output work.x";
        for count in [1, 2] {
            rig.nats.publish("in.p", script);
            rig.dead_letters(count);
            rig.nats.wait_until_settled("IN", "p");
        }
        wait_until("the queue to empty", || rig.nats.count("WORK") == 0);
        assert_eq!(states(&rig, "IN 2"), ["IN 2 p done", "WORK 2 q dead"]);
        let rows = trace(&rig, "IN 1");
        let outputs = rows[0]["outputs"].as_array().unwrap().iter();
        let outputs = Vec::from_iter(outputs.map(|it| json!([it["stream"], it["seq"]])));
        let expected =
            json!([["OUT", 1], ["OUT", 2], ["OUT", 3], ["OUT", 4], ["OUT", 5], ["WORK", 1]]);
        assert_eq!(json!(outputs), expected);
        assert_eq!(
            json!([rows[1]["depth"], rows[1]["gone"], rows[1]["letter"]]),
            json!([1, true, 1])
        );

        rig.nats.publish("in.p", "output out.a; dedupe-id mine");
        wait_for_states(&rig, "IN 3", &["IN 3 p done"]);
        assert_has(&trace(&rig, "IN 3")[0]["notes"], "dedupe id");
        assert_has(rig.caddis("trace IN 1").stderr, "outputs with a dedupe id");
    });
}

#[test]
fn a_loop_and_a_wide_fan_out_are_cut_short_and_say_so() {
    let rig = Rig::new("allow.publish = [\"out.>\", \"in.p\"]\nlimits.hops = 12");
    let _host = rig.run();
    rig.nats.publish("in.p", "forward in.p");
    rig.dead_letters(1);
    let looped = rig.caddis("trace IN 1 --json");
    assert_has(&looped.stderr, "through 10 pipelines in a row");
    assert_eq!(looped.json().len(), 10);
    // Each is a match, and also the output of the one before.
    let all = rig.caddis("trace IN --match subject=in.p").text();
    assert_eq!((all.matches("-> p").count(), all.matches("a match too").count()), (13, 12));

    rig.nats.publish("in.p", "repeat 120 output out.ROUND");
    rig.nats.wait_for_count("OUT", 120);
    let row = trace(&rig, "IN 14").remove(0);
    assert_eq!(row["outputs"].as_array().unwrap().len(), 100);
    assert_has(&row["notes"], "it has more outputs");
}

#[test]
fn timers_are_listed_while_they_wait_and_are_outputs_once_they_fire() {
    let rig = Rig::new("timers = true\norder.key = \"subject\"");
    let _host = rig.run();
    rig.nats.publish("in.p", "timer out.other +3600000");
    rig.nats.publish("in.p", "timer out.soon +0; timer out.late +3600000; remind +3600000 nudge");
    rig.nats.wait_for_count("OUT", 1);
    let row = wait_for("the fired timer to go", || {
        let is_settled = |row: &serde_json::Value| {
            row["state"] == "done" && row["timers"].as_array().unwrap().len() == 2
        };
        trace(&rig, "IN 2").pop().filter(is_settled)
    });
    assert_eq!(row["outputs"], json!([{ "stream": "OUT", "seq": 1, "subject": "out.soon" }]));
    let text = rig.caddis("trace IN 2").text();
    assert_has(&text, "a timer on out.late is due at");
    assert_has(&text, "a reminder named \"nudge\" is due at");

    rig.nats.publish("in.p", "repeat 101 timer out.many +3600000");
    wait_for_states(&rig, "IN 3", &["IN 3 p done"]);
    assert_has(&trace(&rig, "IN 3")[0]["notes"], "it has more timers");

    // A reminder's letter has its pipeline's key, and that value under no other key.
    rig.nats.publish("in.p", "remind +0 bad reject no");
    let id = format!("id={}", rig.whole(&rig.dead_letters(1)[0])["id"].as_str().unwrap());
    let found = ["subject=in.p", &id, "json:/id=in.p", "header:X=in.p"]
        .map(|it| rig.caddis(&format!("dlq list --json --match {it}")).json().len());
    assert_eq!(found, [1, 1, 0, 0]);
}

#[test]
fn a_reading_that_ends_long_after_the_last_output_says_so() {
    let rig = Rig::new("");
    let _host = rig.run();
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_until_settled("IN", "p");
    let mut stamp = async_nats::HeaderMap::new();
    stamp.insert("Caddis-Hops", "9");
    rig.nats.publish_all_with_headers((0..50_000).map(|number| {
        let mut stamp = stamp.clone();
        stamp.insert("Nats-Msg-Id", format!("{number:032}"));
        ("out.other".into(), stamp, Vec::new())
    }));
    assert_has(&trace(&rig, "IN 1")[0]["notes"], "only 50,000 messages after the last output");
}

#[test]
fn outputs_behind_a_long_backlog_are_all_found_whether_or_not_their_place_can_be_guessed() {
    let rig = Rig::new("");
    rig.run().stop();
    rig.nats.publish_numbered("in.p", "ok", 2_000);
    rig.nats.publish_numbered("in.p", "output out.a 0 500", 200);
    let _host = rig.run();
    rig.nats.wait_for_count("OUT", 100_000);
    rig.nats.wait_until_settled("IN", "p");
    // Both inputs are near the end of their stream, but the second has early outputs.
    for (sequence, is_guessed) in [(2_200, true), (2_001, false)] {
        let row = trace(&rig, &format!("IN {sequence}")).remove(0);
        assert_eq!(row["outputs"].as_array().unwrap().len(), 100);
        assert_eq!(row["notes"].to_string().contains("before the first output"), is_guessed);
    }
}

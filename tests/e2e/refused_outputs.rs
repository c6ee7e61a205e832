//! A refusal that is about one message fails that message. One that is about a stream is an outage.

use serde_json::{Value, json};

use crate::support::*;

/// Pipeline `p` may publish on all of `out.>`, and the file declares no stream for that.
fn without_output_stream(version: Version, more_streams: &str) -> Rig {
    let settings = pipeline("p", "retry = { initial_delay = \"100ms\", max_delay = \"500ms\" }");
    Rig::with_config(
        version,
        &format!("streams.IN.subjects = [\"in.>\"]\n{more_streams}{settings}"),
    )
}

fn storing_one_token() -> Rig {
    without_output_stream(Version::Newest, "streams.OUT.subjects = [\"out.*\"]")
}

/// Sends `script`, then others, and expects that only the first fails. Returns its reason.
#[track_caller]
fn assert_fails_alone(rig: &Rig, script: &str) -> Value {
    let stored = rig.nats.count("OUT");
    rig.nats.publish("in.p", script);
    rig.nats.publish_all((0..50).map(|n| ("in.p".into(), format!("output out.n{n} 1").into())));
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((rig.nats.count("OUT") - stored, rig.nats.count("CADDIS_DLQ")), (50, 1));
    let letter = rig.dead_letters(1).remove(0);
    assert_eq!(letter["cause"], "output");
    assert_eq!(rig.payload_of(&letter), script.as_bytes());
    letter["reason"].clone()
}

#[test]
fn an_output_that_falls_beside_a_declared_stream_fails_only_its_message() {
    let rig = storing_one_token();
    let _host = rig.run();
    assert_has(assert_fails_alone(&rig, "output out.a.b 1"), "out.a.b");
}

#[test]
fn an_output_that_falls_beside_a_stream_made_elsewhere_fails_only_its_message() {
    let rig = without_output_stream(Version::Oldest, "");
    rig.nats.create_stream(json!({ "name": "OUT", "subjects": ["out.*"] }));
    let _host = rig.run();
    assert_has(assert_fails_alone(&rig, "output out.a.b 1"), "out.a.b");
}

#[test]
fn a_silent_subscriber_does_not_hide_that_no_stream_stores_an_output() {
    let rig = storing_one_token();
    let (_host, _listener) = (rig.run(), rig.nats.subscribe("out.a.b"));
    assert_fails_alone(&rig, "output out.a.b 1");
}

#[test]
fn a_subscriber_that_answers_with_a_sequence_confirms_nothing() {
    let rig = storing_one_token();
    let _host = rig.run();
    let _answering = rig.nats.answer_all("out.a.b", json!({ "seq": 7 }));
    assert_fails_alone(&rig, "output out.a.b 1");
}

#[test]
fn a_subject_that_is_full_fails_only_its_message() {
    side_by_side(Version::BOTH, |version| {
        let rig = without_output_stream(version, "");
        rig.nats.create_stream(json!({
            "name": "OUT", "subjects": ["out.>"],
            "max_msgs_per_subject": 1, "discard": "new", "discard_new_per_subject": true,
        }));
        rig.nats.publish("out.taken", "");
        let _host = rig.run();
        assert_has(assert_fails_alone(&rig, "output out.taken 1"), "out.taken");
    });
}

#[test]
fn a_stream_that_was_seen_and_is_gone_is_an_outage_though_another_shares_its_grant() {
    let rig = without_output_stream(Version::Newest, "streams.OUT.subjects = [\"out.*\"]");
    let theirs = json!({ "name": "THEIRS", "subjects": ["out.theirs.>"] });
    rig.nats.create_stream(theirs.clone());
    let _host = rig.run();
    rig.nats.publish("in.p", "output out.theirs.a 1");
    rig.nats.wait_until_settled("IN", "p");

    rig.nats.api("STREAM.DELETE.THEIRS", Value::Null);
    // No output has had this subject, so only the stream's own subjects tell that it belongs there.
    rig.nats.publish("in.p", "output out.theirs.b 1");
    assert_has(rig.wait_until_blocked("p", "missing"), "out.theirs.b");
    rig.nats.create_stream(theirs);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((rig.nats.count("THEIRS"), rig.nats.count("CADDIS_DLQ")), (1, 0));
}

//! A reload of a pipeline that is stuck: the work that it holds goes on under the new settings.

use serde_json::json;

use crate::support::*;

/// Without a reload, a probe or a write would wait for longer than these tests do.
const SLOW: &str = "retry = { initial_delay = \"5m\", jitter = 0.0 }";
const QUICK: &str = "retry = { initial_delay = \"100ms\", max_delay = \"100ms\" }";
const TWO_GRANTS: &str = "allow.publish = [\"out.>\", \"other.>\"]";

#[track_caller]
fn assert_goes_on(rig: &Rig, stream: &str, outputs: usize) {
    wait_up_to(PROMPTLY, "the held work to go on", || rig.nats.deliveries_if_settled("IN", "p"));
    assert_eq!((rig.nats.count(stream), rig.nats.count("CADDIS_DLQ")), (outputs, 0));
}

/// A host whose five outputs are stuck on `other.a`, with this blocker.
fn with_stuck_outputs(blocker: &str) -> (Rig, Process) {
    let rig = Rig::new(&format!("{TWO_GRANTS}\n{SLOW}\nconfig.out = \"other.a\""));
    if blocker == "full" {
        rig.nats.create_stream(
            json!({ "name": "OTHER", "subjects": ["other.>"], "max_msgs": 1, "discard": "new" }),
        );
        rig.nats.publish("other.a", "");
    }
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "echo", 5);
    rig.wait_until_blocked("p", blocker);
    (rig, host)
}

/// A host that holds ten messages, because the mock fails.
fn in_an_outage(mock: &Mock) -> (Rig, Process) {
    let rig = Rig::new(&format!("{}{SLOW}", mock.grant()));
    let host = rig.run();
    rig.nats.publish_numbered("in.p", &mock.call(), 10);
    rig.wait_until_blocked("p", "unavailable");
    (rig, host)
}

#[test]
fn stuck_outputs_are_made_again_under_a_new_config() {
    side_by_side(["missing", "full"], |blocker| {
        let (rig, host) = with_stuck_outputs(blocker);
        rig.reload_p(&host, &format!("{TWO_GRANTS}\n{SLOW}"));
        assert_goes_on(&rig, "OUT", 5);
    });
}

#[test]
fn outputs_stuck_on_a_full_stream_are_made_again_under_new_grants() {
    let (rig, host) = with_stuck_outputs("full");
    rig.reload_p(&host, SLOW);
    assert_goes_on(&rig, "OUT", 5);
}

#[test]
fn waiting_writes_follow_shorter_delays() {
    let (rig, host) = with_stuck_outputs("full");
    rig.reload_p(&host, &format!("{TWO_GRANTS}\n{QUICK}\nconfig.out = \"other.a\""));
    rig.nats.edit_stream("OTHER", "max_msgs", json!(-1));
    assert_goes_on(&rig, "OTHER", 6);
}

#[test]
fn messages_in_an_outage_run_at_once_under_a_new_config() {
    side_by_side([None, Some(280)], |retry_after| {
        let mock = Mock::failing(503, retry_after);
        let (rig, host) = in_an_outage(&mock);
        rig.reload_p(&host, &format!("{}{SLOW}\nconfig.script = \"echo\"", mock.grant()));
        assert_goes_on(&rig, "OUT", 10);
    });
}

#[test]
fn probes_follow_shorter_delays() {
    side_by_side([None, Some(280)], |retry_after| {
        let mock = Mock::failing(503, retry_after);
        let (rig, host) = in_an_outage(&mock);
        mock.recover();
        rig.reload_p(&host, &format!("{}{QUICK}", mock.grant()));
        assert_goes_on(&rig, "OUT", 10);
    });
}

#[test]
fn retries_held_in_memory_follow_shorter_delays() {
    side_by_side(["order.key = \"subject\"", "ack = \"all\""], |kind| {
        let rig = Rig::new(&format!("{kind}\n{SLOW}"));
        let host = rig.run();
        rig.nats.publish("in.p", "retry-until 2; echo");
        host.wait_for_log("retrying in");
        rig.reload_p(&host, &format!("{kind}\n{QUICK}"));
        assert_goes_on(&rig, "OUT", 1);
    });
}

#[test]
fn waiting_messages_follow_a_faster_rate() {
    side_by_side(["rate_per_host = \"100/s\"", ""], |faster| {
        let rig = Rig::new("rate_per_host = \"1/5m\"");
        let host = rig.run();
        rig.nats.publish_numbered("in.p", "echo", 5);
        rig.nats.wait_for_count("OUT", 1);
        rig.reload_p(&host, faster);
        assert_goes_on(&rig, "OUT", 5);
    });
}

#[test]
fn a_blocked_pipeline_changes_what_it_reads_without_waiting_for_drain_timeout() {
    let mended = "subjects = [\"in.p\", \"in.more\"]\nconfig.script = \"echo\"";
    side_by_side(["missing", "full", "unavailable"], |blocker| {
        let mock = Mock::failing(503, None);
        let ((rig, host), outputs) = match blocker {
            "unavailable" => (in_an_outage(&mock), 10),
            _ => (with_stuck_outputs(blocker), 5),
        };
        rig.reload_p(&host, mended);
        assert_goes_on(&rig, "OUT", outputs);
    });
}

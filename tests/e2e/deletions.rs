//! A held message leaves its stream. If someone deleted it, the host drops it. If the broker let go
//! of it unasked, the host has the last copy.

use std::time::Instant;

use serde_json::json;

use crate::support::*;

const ORDERED: &str = "subjects = []\norder.key = \"subject:2\"";

#[track_caller]
fn wait_until_dropped(rig: &Rig, dropped: u64, left: u64) {
    let deadline = Instant::now() + PROMPTLY;
    let figures = wait_for("the figures", || {
        let host = &rig.status("p")["hosts"][0];
        let figures = ["deleted_unacked", "held"].map(|figure| host[figure].as_u64().unwrap());
        (figures == [dropped, left] || Instant::now() > deadline).then_some(figures)
    });
    assert_eq!(figures, [dropped, left], "deleted_unacked and held");
}

#[test]
fn deleted_messages_that_wait_for_their_key_never_run() {
    let ways = [Deletion::OneByOne, Deletion::PurgeSubject];
    side_by_side(Version::BOTH.into_iter().flat_map(|v| ways.map(|way| (v, way))), |(v, way)| {
        let mut mock = Mock::stopped();
        let settings = format!("{ORDERED}\n{}{PATIENT_RETRIES}", mock.grant());
        let rig = Rig::with_config(v, &config_of_p(&settings));
        let host = rig.run();
        rig.nats.publish("in.k.first", mock.retry_until_served());
        rig.nats.publish_numbered("in.k.doomed", "mark", 3);
        rig.nats.publish("in.k.last", "echo");
        rig.wait_for_figure("p", "held", 5);
        rig.nats.delete("IN", "in.k.doomed", way);
        wait_until_dropped(&rig, 3, 2);

        mock.serve(None);
        rig.nats.wait_until_settled("IN", "p");
        assert_eq!((rig.nats.count("OUT"), host.marks().len()), (2, 0));
        wait_until_dropped(&rig, 3, 0);
    });
}

#[test]
fn a_deleted_message_that_awaits_a_retry_frees_its_key() {
    side_by_side(Deletion::ALL, |way| {
        // Limits that are far off do not make a deletion an eviction.
        let streams = "streams.IN = { subjects = [\"in.>\"], max_messages = 1000, max_age = \"1h\" }\n\
                       streams.OUT.subjects = [\"out.>\"]";
        let settings = pipeline("p", &format!("{ORDERED}\nretry.initial_delay = \"5m\""));
        let rig = Rig::with_config(Version::Newest, &format!("{streams}{settings}"));
        let host = rig.run();
        rig.nats.publish("in.k.doomed", "mark; retry");
        rig.nats.publish("in.k.next", "echo");
        host.wait_for_log("retrying in");
        rig.nats.delete("IN", "in.k.doomed", way);
        wait_until_dropped(&rig, 1, 0);
        assert_eq!(
            (rig.nats.count("OUT"), host.marks().len(), rig.nats.count("CADDIS_DLQ")),
            (1, 1, 0)
        );
    });
}

#[test]
fn deleting_the_messages_of_an_outage_ends_it() {
    side_by_side(Deletion::ALL, |way| {
        let rig = Rig::new("retry.initial_delay = \"5m\"");
        let host = rig.run();
        rig.nats.publish_numbered("in.p", "mark; unavailable 280000", 10);
        rig.wait_until_blocked("p", "unavailable");
        rig.wait_for_figure("p", "held", 10);
        rig.nats.delete("IN", "in.p", way);
        wait_until_dropped(&rig, 10, 0);

        let runs = host.marks().len();
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_for_count("OUT", 1);
        assert_eq!((host.marks().len(), rig.nats.count("CADDIS_DLQ")), (runs, 0));
    });
}

#[test]
fn a_deleted_message_that_waits_for_the_rate_never_runs() {
    side_by_side(Deletion::ALL, |way| {
        let rig = Rig::new("subjects = []\nrate_per_host = \"1/5m\"");
        let host = rig.run();
        rig.nats.publish("in.first", "ok");
        rig.nats.wait_until_settled("IN", "p");
        rig.nats.publish("in.doomed", "mark");
        rig.wait_for_figure("p", "held", 1);
        rig.nats.delete("IN", "in.doomed", way);
        wait_until_dropped(&rig, 1, 0);
        assert!(host.marks().is_empty());
    });
}

/// A host that holds one message in an outage, which the stream's `limit` has evicted.
fn with_an_evicted_message(settings: &str, limit: &str, mock: &Mock) -> (Rig, Process) {
    let streams = "streams.IN = { subjects = [\"in.>\"], duplicate_window = \"200ms\" }\n\
                   streams.OUT.subjects = [\"out.>\"]";
    let settings = pipeline("p", &format!("{settings}\n{}{PATIENT_RETRIES}", mock.grant()));
    let rig = Rig::with_config(Version::Newest, &format!("{streams}{settings}"));
    let host = rig.run();
    rig.nats.edit_stream("IN", "max_msgs", json!(2));
    rig.nats.publish("in.p", format!("{}; retry-until 3", mock.call()));
    wait_until("its first call", || mock.calls() > 0);
    match limit {
        "max_age" => rig.nats.edit_stream("IN", "max_age", json!(200_000_000)),
        _ => rig.nats.publish_numbered("in.unread", "", 2),
    }
    rig.nats.wait_until_settled("IN", "p");
    (rig, host)
}

#[test]
fn a_held_message_that_the_streams_limits_evict_still_runs_and_is_retried() {
    let cases = [("", "max_msgs"), ("", "max_age"), ("order.key = \"subject\"", "max_msgs")];
    side_by_side(cases, |(kind, limit)| {
        let mock = Mock::failing(503, None);
        let (rig, _host) = with_an_evicted_message(kind, limit, &mock);
        // These take longer than a host needs to drop a deleted message.
        let calls = mock.calls();
        wait_until("fifteen more probes", || mock.calls() >= calls + 15);
        mock.recover();
        assert_eq!(rig.nats.echoes(1)[0]["attempt"], 3);
    });
}

#[track_caller]
fn assert_last_copy_is_kept(rig: &Rig, payload: &str) {
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 1);
    let letter = rig.dead_letters(1).remove(0);
    assert_eq!([&letter["cause"], &letter["code"]], ["max-deliveries", "last-copy"]);
    assert_has(String::from_utf8(rig.payload_of(&letter)).unwrap(), payload);
}

#[test]
fn a_host_that_stops_keeps_an_evicted_message_as_a_dead_letter() {
    let mock = Mock::failing(503, None);
    let (rig, mut host) = with_an_evicted_message("", "max_msgs", &mock);
    host.stop();
    assert_last_copy_is_kept(&rig, &mock.call());
}

#[test]
fn a_pause_does_not_lose_an_evicted_message() {
    let mock = Mock::failing(503, None);
    let (rig, _host) = with_an_evicted_message("", "max_msgs", &mock);
    rig.pause("p");
    rig.caddis("resume p").succeeded();
    mock.recover();
    wait_until("its output or its dead letter", || {
        rig.nats.count("OUT") + rig.nats.count("CADDIS_DLQ") == 1
    });
}

/// A host under `ack = "all"` whose waiting retry the broker settled, along with a later message
/// that the stream deleted once an edit let it. That edit also blocks the pipeline.
fn with_a_wrongly_settled_message(version: Version, mock: &Mock) -> (Rig, Process) {
    let settings = format!("subjects = []\nack = \"all\"\n{}{PATIENT_RETRIES}", mock.grant());
    let rig = Rig::with_config(version, &config_of_p(&settings));
    let host = rig.run();
    rig.nats.publish("in.kept", format!("{} #in.kept", mock.retry_until_served()));
    rig.nats.publish("in.doomed", "ok");
    rig.wait_for_figure("p", "held", 2);
    rig.nats.edit_stream("IN", "max_msgs_per_subject", json!(1));
    rig.nats.publish("in.doomed", "ok");
    wait_until("the broker to settle both", || {
        rig.nats.consumer("IN", "p")["ack_floor"]["stream_seq"].as_u64() >= Some(2)
    });
    rig.wait_for_figure("p", "deleted_unacked", 1);
    (rig, host)
}

#[test]
fn under_ack_all_the_host_goes_on_with_what_a_deletion_settled() {
    side_by_side(Version::BOTH, |version| {
        let mut mock = Mock::stopped();
        let (rig, _host) = with_a_wrongly_settled_message(version, &mock);
        mock.serve(None);
        assert_eq!(rig.nats.echoes(1)[0]["subject"], "in.kept");
        wait_until_dropped(&rig, 1, 0);
        assert_eq!((mock.calls(), rig.nats.count("CADDIS_DLQ")), (1, 0));
    });
}

#[test]
fn under_ack_all_a_host_that_stops_keeps_what_a_deletion_settled_as_a_dead_letter() {
    side_by_side(Version::BOTH, |version| {
        let (rig, mut host) = with_a_wrongly_settled_message(version, &Mock::stopped());
        host.stop();
        assert_last_copy_is_kept(&rig, "#in.kept");
    });
}

//! A replay reaches its own pipeline once, as the message that it was.

use std::collections::BTreeSet;

use serde_json::json;

use super::{MENDED, printed, run_mended, with_letters};
use crate::support::*;

#[test]
fn a_replay_reaches_only_the_pipeline_that_failed() {
    for version in Version::BOTH {
        let config = |first: &str| {
            let other = pipeline("q", "subjects = [\"in.p\"]\nconfig.script = \"mark\"");
            format!("{STREAMS}{}{other}", pipeline("p", first))
        };
        let rig = Rig::with_config(version, &config(""));
        let mut host = rig.run();
        rig.caddis_with_input("publish in.p -H Tenant:blue", b"reject too dear").succeeded();
        let letter = rig.dead_letters(1).remove(0);
        rig.caddis("dlq show 1").fails(0, &["too dear", "Tenant: blue", "reject too dear"]);
        rig.nats.wait_until_settled("IN", "q");
        host.stop();
        let first_time = host.marks().remove(0);

        rig.write("config.toml", config(MENDED));
        let host = rig.run();
        let outcome = rig.caddis("dlq replay 1 --yes --wait --json").json();
        assert_eq!(outcome, [json!({ "replayed": 1, "succeeded": 1, "failed": 0 })]);
        let [again] = &rig.nats.echoes(1)[..] else { panic!("it ran more than once") };
        for field in ["subject", "headers", "payload", "seq", "stream", "attempt"] {
            assert_eq!(again[field], first_time[field], "{field}");
        }
        assert_eq!(again["id"], letter["id"]);
        assert_eq!(
            (host.marks().len(), rig.nats.count("IN"), rig.nats.count("CADDIS_DLQ")),
            (0, 1, 0)
        );
    }
}

#[test]
fn a_letter_outlives_its_message_in_an_interest_stream() {
    let streams = "streams.IN = { subjects = [\"in.>\"], retention = \"interest\" }\nstreams.OUT.subjects = [\"out.>\"]";
    let mut rig = Rig::with_config(Version::Oldest, &format!("{streams}{}", pipeline("p", "")));
    let mut host = rig.run();
    rig.nats.publish("in.p", "reject no");
    let letter = rig.dead_letters(1).remove(0);
    host.stop();
    rig.nats.put_consumer("IN", json!({ "durable_name": "browser", "ack_policy": "none" }));
    rig.nats.api("CONSUMER.DELETE.IN.browser", json!(null));
    rig.server.stop();
    rig.server.resume();
    assert_eq!(rig.payload_of(&letter), b"reject no");

    rig.write("config.toml", format!("{streams}{}", pipeline("p", MENDED)));
    let _host = rig.run();
    rig.caddis("dlq replay 1 --yes --wait").succeeded();
    assert_eq!((rig.nats.count("IN"), &rig.nats.echoes(1)[0]["payload"]), (0, &json!("reject no")));
}

#[test]
fn large_letters_replay_whole_and_free_their_parts() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "")));
        let host = rig.run();
        let payload = [b"reject no #".to_vec(), vec![b'x'; (1 << 20) - 200]].concat();
        (0..3).for_each(|_| rig.nats.publish("in.p", payload.clone()));
        rig.dead_letters(3);
        let each = rig.nats.count("CADDIS_DLQ_PARTS") / 3;
        assert!(each > 0);

        rig.caddis("dlq drop 1 --yes").succeeded();
        assert_eq!(rig.nats.count("CADDIS_DLQ_PARTS"), 2 * each);
        rig.caddis("dlq replay 2 --yes --wait").fails(1, &["1 failed again", "dlq show 4"]);
        assert!(rig.payload_of(&rig.dead_letters(2)[1]) == payload);
        assert_eq!(rig.nats.count("CADDIS_DLQ_PARTS"), 2 * each);

        drop(host);
        rig.write(
            "config.toml",
            format!("{STREAMS}{}", pipeline("p", "config.script = \"forward out.copy\"")),
        );
        let _host = rig.run();
        assert_has(rig.caddis("dlq replay --all --yes --wait").text(), "2 succeeded");
        assert!(rig.nats.read("OUT").iter().map(|copy| copy.payload == payload).eq([true; 2]));
        assert_eq!(rig.nats.count("CADDIS_DLQ_PARTS"), 0);
    }
}

#[test]
fn killing_a_replay_and_its_host_loses_and_doubles_nothing() {
    const LETTERS: usize = 1_500;
    let rig = with_letters(Version::Oldest, LETTERS);
    rig.write("config.toml", format!("{STREAMS}{}", pipeline("p", MENDED)));
    let mut replay = rig.spawn("dlq replay --all --yes --rate 400/s");
    wait_until("some to be queued", || rig.nats.count("CADDIS_REPLAY") >= 100);
    replay.kill();
    let mut rivals = [(); 2].map(|()| rig.spawn("dlq replay --all --yes"));
    rivals.iter_mut().for_each(|rival| assert_eq!(rival.exit_code(), Some(0), "{}", rival.log()));
    // The output stream would hide a second run, so count the queue.
    let queued = || {
        let filter = json!({ "subjects_filter": "caddis.replay.p.*" });
        let info = rig.nats.api("STREAM.INFO.CADDIS_REPLAY", filter);
        info["state"]["subjects"].as_object().map_or(0, serde_json::Map::len)
    };
    assert_eq!((queued(), rig.nats.count("CADDIS_DLQ")), (LETTERS, 0));

    let mut host = run_mended(&rig, "ack_wait = \"2s\"\nrate_per_host = \"300/s\"");
    wait_until("some to be handled", || rig.nats.count("OUT") >= 50);
    host.kill();
    let _host = run_mended(&rig, "ack_wait = \"2s\"");
    wait_until("the queue to empty", || queued() == 0);
    let outputs = rig.nats.echoes(LETTERS);
    let payloads: BTreeSet<_> = outputs.iter().map(|echo| echo["payload"].to_string()).collect();
    assert_eq!((outputs.len(), payloads.len()), (LETTERS, LETTERS));
}

#[test]
fn a_replay_that_fails_again_is_a_new_letter_with_its_history() {
    let rig = with_letters(Version::Newest, 20);
    let _host = rig.run();
    for _ in 0..2 {
        // It ends, although each replay adds a letter.
        let outcome = rig.caddis("dlq replay --all --yes --wait --json --rate 200");
        outcome.fails(1, &["20 replays failed again"]);
        let outcome = printed(&outcome.all());
        assert_eq!(outcome, json!({ "replayed": 20, "succeeded": 0, "failed": 20 }));
    }
    let letters = rig.dead_letters(20);
    let whole = rig.whole(&letters[0]);
    assert_eq!((letters.len(), &whole["seq"], &whole["replays"]), (20, &json!(41), &json!(2)));
    let history = whole["history"].as_array().unwrap();
    assert!(history.iter().map(|past| past["code"] == "asked").eq([true; 2]), "{history:?}");
    assert_has(rig.caddis("dlq show 41").text(), "Earlier dead letters");
}

#[test]
fn a_corrected_payload_takes_the_place_of_the_original() {
    let rig = with_letters(Version::Newest, 2);
    let id = rig.dead_letters(2)[0]["id"].clone();
    rig.write("fixed", "echo");
    rig.caddis("dlq replay --all --yes --payload fixed").fails(2, &["exactly one SEQ"]);
    rig.caddis("dlq replay 1 --yes --payload absent").fails(2, &["cannot read absent"]);
    rig.caddis("dlq replay 1 --yes --payload fixed")
        .fails(0, &["no running host has pipeline `p`"]);
    let _host = rig.run();
    let echo = &rig.nats.echoes(1)[0];
    assert_eq!((&echo["payload"], &echo["id"]), (&json!("echo"), &id));
}

#[test]
fn replays_reach_every_kind_of_pipeline() {
    let kinds = [
        "mode = \"core\"\nsubjects = [\"live\"]",
        "mode = \"ephemeral\"\nstart = \"new\"",
        "ack = \"all\"",
        "ack = \"none\"",
        "order = \"strict\"",
        "order = { key = \"subject\" }",
        "dedupe = { key = \"subject\" }",
        "batch.size = 10",
    ];
    for kind in kinds {
        let rig = Rig::new(kind);
        let mut host = rig.run();
        wait_until("it to run", || rig.status("p")["state"] == "running");
        let subject = if kind.contains("core") { "live" } else { "in.p" };
        rig.caddis_with_input(&format!("publish {subject}"), b"reject no").succeeded();
        rig.dead_letters(1);
        host.stop();
        let _host = run_mended(&rig, kind);
        rig.caddis("dlq replay 1 --yes").succeeded();
        assert_eq!(rig.nats.echoes(1)[0]["subject"], subject, "{kind}");
        wait_until(kind, || rig.nats.count("CADDIS_REPLAY") == 0);
    }
}

#[test]
fn a_replay_does_not_wait_behind_a_backlog() {
    let rig = with_letters(Version::Newest, 5);
    rig.nats.publish_numbered("in.p", "ok", 5_000);
    let _host = run_mended(&rig, "rate_per_host = \"20/s\"");
    assert_has(rig.caddis("dlq replay --all --yes --wait").text(), "5 succeeded");
    assert!(rig.status("p")["backlog"].as_u64() > Some(0));
}

#[test]
fn replays_that_wait_are_counted_and_a_pace_is_not_lost_to_a_pause() {
    let rig = with_letters(Version::Newest, 5);
    let _host = run_mended(&rig, "");
    rig.caddis("pause p").succeeded();
    rig.caddis("dlq replay --all --yes --rate 5/s").fails(1, &["resume it first"]);
    rig.caddis("dlq replay 1 2 --yes --wait").fails(1, &["replayed 2", "`p` is paused"]);
    let status = rig.status("p");
    assert_eq!((&status["dead"], &status["replaying"]), (&json!(3), &json!(2)));
}

#[test]
fn a_pace_is_not_lost_while_no_host_runs() {
    let rig = with_letters(Version::Newest, 30);
    rig.caddis("dlq replay --all --yes --rate 10/s").fails(1, &["replayed 10", "no running host"]);
    assert_eq!((rig.nats.count("CADDIS_REPLAY"), rig.nats.count("CADDIS_DLQ")), (10, 20));

    let _host = run_mended(&rig, "");
    assert_has(rig.caddis("dlq replay --all --yes --rate 10/s --wait").text(), "20 succeeded");
}

#[test]
fn a_full_queue_is_named_and_its_advice_works() {
    let rig = with_letters(Version::Newest, 50);
    let restart_with = |size: &str| {
        rig.write("config.toml", format!("dlq.max_replay_bytes = {size:?}\n{}", config_of_p("")));
        rig.run().stop();
    };
    restart_with("10kB");
    let advice = ["stream CADDIS_REPLAY", "is full", "`max_replay_bytes` under [dlq]"];
    let outcome = rig.caddis("dlq replay --all --yes");
    outcome.fails(1, &advice);
    let queued = rig.nats.count("CADDIS_REPLAY");
    assert_has(outcome.all(), &format!("replayed {queued} dead letters, then stopped"));
    assert_eq!(queued + rig.nats.count("CADDIS_DLQ"), 50);

    rig.caddis("pause p").succeeded();
    restart_with("1MB");
    rig.caddis("dlq replay --all --yes").succeeded();
    assert_eq!((rig.nats.count("CADDIS_REPLAY"), rig.nats.count("CADDIS_DLQ")), (50, 0));
}

#[test]
fn a_replay_stores_no_output_that_an_earlier_attempt_stored() {
    let config = |subjects: &str| {
        format!(
            "streams.IN.subjects = [\"in.>\"]\nstreams.OUT.subjects = {subjects}{}",
            pipeline("p", "")
        )
    };
    let rig = Rig::with_config(Version::Newest, &config("[\"out.*\"]"));
    let mut host = rig.run();
    rig.nats.publish("in.p", "output out.a 1 2; output out.b.c 1; output out.d 1");
    rig.dead_letters(1);
    rig.caddis("dlq replay 1 --yes --wait").fails(1, &["1 failed again"]);
    host.stop();

    rig.write("config.toml", config("[\"out.>\"]"));
    let _host = rig.run();
    // The correction adds a third copy of one output, and changes another.
    rig.write("fixed", "output out.a 1 3; output out.b.c 1; output out.d 2");
    rig.caddis("dlq replay 2 --yes --wait --payload fixed").succeeded();
    let stored = rig.nats.read("OUT");
    let subjects: Vec<_> = stored.iter().map(|output| output.subject.as_str()).collect();
    assert_eq!(subjects, ["out.a", "out.a", "out.d", "out.a", "out.b.c", "out.d"]);
}

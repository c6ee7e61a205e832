//! What the broker deletes, drops or refuses without a word.

use std::fs::{self, File};
use std::io::Write as _;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn with_stream(version: Version, settings: &str, mut stream: Value) -> Rig {
    let config = format!("streams.OUT.subjects = [\"out.>\"]\n{}", pipeline("p", settings));
    let rig = Rig::with_config(version, &config);
    stream["name"] = json!("IN");
    stream["subjects"] = json!(["in.>"]);
    rig.nats.create_stream(stream);
    rig
}

/// The certain deletions from the backlog, and the possible ones.
fn deleted(rig: &Rig) -> [u64; 2] {
    let host = &rig.status("p")["hosts"][0];
    ["deleted_backlog", "deleted_unseen"].map(|it| host[it].as_u64().unwrap())
}

#[test]
fn a_backlog_that_limits_delete_in_a_pause_is_counted() {
    let filters = ["subjects = []", ""];
    side_by_side(Version::BOTH.into_iter().zip(filters), |(version, filter)| {
        let rig = with_stream(version, filter, json!({ "max_msgs": 30 }));
        let _host = rig.run();
        rig.pause("p");
        rig.nats.publish_numbered("in.p", "echo", 600);
        wait_until("the count", || deleted(&rig).iter().sum::<u64>() == 570);
        rig.caddis("resume p").succeeded();
        rig.nats.wait_until_settled("IN", "p");
        let count = if filter.is_empty() { "and 570 messages" } else { "deleted 570 messages" };
        assert_has(&rig.status("p")["detail"], count);
    });
}

#[test]
fn a_backlog_that_is_superseded_in_a_pause_is_counted_at_once() {
    side_by_side(Version::BOTH, |version| {
        let rig = with_stream(version, "subjects = []", json!({ "max_msgs_per_subject": 1 }));
        let _host = rig.run();
        rig.pause("p");
        rig.nats.publish("in.first", "ok");
        rig.nats.publish_numbered("in.p", "ok", 50);
        wait_until("the count", || deleted(&rig) == [49, 0]);
        rig.caddis("resume p").succeeded();
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 2);
        // One more deletion shows that the first ones were not counted again before it.
        rig.pause("p");
        rig.nats.publish_numbered("in.p", "ok", 2);
        wait_until("the next count", || deleted(&rig) != [49, 0]);
        assert_eq!(deleted(&rig), [50, 0]);
    });
}

#[test]
fn a_backlog_that_limits_delete_in_a_burst_is_counted() {
    side_by_side(Version::BOTH, |version| {
        let rig = with_stream(version, "concurrency = 1", json!({ "max_msgs": 30 }));
        let _host = rig.run();
        rig.nats.publish("in.p", "ok");
        rig.nats.wait_until_settled("IN", "p");
        rig.nats.publish_numbered("in.p", "sleep 20", 600);
        let deliveries = rig.nats.wait_until_settled("IN", "p");
        assert!(deliveries < 500);
        wait_until("the count", || deleted(&rig).iter().sum::<u64>() == 601 - deliveries);
    });
}

#[test]
fn another_subject_that_comes_and_goes_unseen_is_no_certain_loss() {
    let rig = with_stream(Version::Newest, "", json!({}));
    let host = rig.run();
    rig.pause("p");
    host.signal(Signal::STOP);
    rig.nats.publish_numbered("in.other", "", 50);
    rig.nats.delete("IN", "in.other", Deletion::PurgeSubject);
    rig.nats.publish("in.p", "ok");
    host.signal(Signal::CONT);
    wait_until("a count", || deleted(&rig) != [0, 0]);
    assert_eq!(deleted(&rig), [0, 50]);
    rig.nats.delete("IN", "in.p", Deletion::PurgeSubject);
    wait_until("the one that was seen", || deleted(&rig) == [1, 50]);
}

#[test]
fn in_a_shared_stream_what_is_certain_is_told_from_what_is_possible() {
    let rig = with_stream(Version::Newest, "", json!({ "max_msgs": 30 }));
    rig.nats.publish("in.other", "");
    let _host = rig.run();
    rig.pause("p");
    let subject = |number: usize| if number.is_multiple_of(2) { "in.p" } else { "in.other" };
    rig.nats.publish_all((0..600).map(|number| (subject(number).into(), b"ok".into())));
    wait_until("a range that holds the 285 that were its own", || {
        let [certain, unseen] = deleted(&rig);
        (certain..=certain + unseen).contains(&285)
    });
    assert_has(&rig.status("p")["detail"], "the stream deleted between");
}

/// Two consumers that nobody serves, one after the other, show that the threshold has passed.
fn outlast_the_threshold(rig: &Rig) {
    for _ in 0..2 {
        rig.nats.put_consumer("IN", json!({ "durable_name": "idle", "ack_policy": "explicit" }));
        wait_until("its end", || rig.nats.try_api("CONSUMER.INFO.IN.idle", Value::Null).is_none());
    }
}

/// Messages that come in a pause longer than the threshold all run, on the same consumer.
#[track_caller]
fn assert_a_long_pause_loses_nothing(rig: &Rig) {
    let host = rig.run();
    rig.pause("p");
    rig.nats.publish_numbered("in.p", "echo", 10);
    outlast_the_threshold(rig);
    assert_eq!(rig.nats.consumer("IN", "p")["num_pending"], 10);
    rig.caddis("resume p").succeeded();
    rig.nats.wait_for_count("OUT", 10);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 10);
    assert_eq!(host.log().matches("created consumer `p` of stream IN").count(), 1);
}

fn expiring_stream() -> Value {
    let limits = json!({ "inactive_threshold": 2_000_000_000 });
    json!({ "name": "IN", "subjects": ["in.>"], "retention": "interest", "consumer_limits": limits })
}

#[test]
fn a_pipeline_that_starts_blocked_keeps_its_consumer() {
    side_by_side(Version::BOTH.into_iter().zip(["handler", "conflict"]), |(version, kind)| {
        let broken = match kind {
            "handler" => "[pipelines.p]\nhandler = \"absent.wasm\"\nstream = \"IN\"\n".into(),
            _ => pipeline("p", "ack = \"all\"\nconcurrency = 1"),
        };
        let streams = "streams.OUT.subjects = [\"out.>\"]\nstreams.Q.subjects = [\"q\"]";
        let sound = pipeline("q", "stream = \"Q\"\nsubjects = []");
        let rig = Rig::with_config(version, &format!("{streams}\n{broken}{sound}"));
        let stream = json!({ "name": "IN", "subjects": ["in.>"], "retention": "interest" });
        rig.nats.create_stream(stream);
        let mut consumer = json!({ "durable_name": "p", "ack_policy": "explicit" });
        rig.nats.put_consumer("IN", consumer.clone());
        rig.nats.publish_numbered("in.p", "echo", 10);
        let host = rig.run();
        rig.wait_until_blocked("p", kind);
        // Set only now, so that a slow start cannot use it up.
        consumer["inactive_threshold"] = json!(4_000_000_000_u64);
        rig.nats.put_consumer("IN", consumer);
        let mut idle = json!({ "durable_name": "idle", "ack_policy": "explicit" });
        idle["inactive_threshold"] = json!(6_000_000_000_u64);
        rig.nats.put_consumer("IN", idle);
        wait_until("its end", || rig.nats.try_api("CONSUMER.INFO.IN.idle", Value::Null).is_none());
        assert_lacks(host.log(), "created consumer `p` of stream IN");
        assert_eq!(rig.nats.consumer("IN", "p")["num_pending"], 10);
    });
}

#[test]
fn a_consumer_stays_alive_where_only_the_newer_acks_are_allowed() {
    let settings = denying("$JS.ACK.IN.p.>") + "feature_flags { js_ack_fc_v2: true }";
    let config = format!("{AS_APP}streams.OUT.subjects = [\"out.>\"]\n{}", pipeline("p", ""));
    let rig = Rig::on(Server::start(Version::Newest, &settings), &config);
    rig.nats.create_stream(expiring_stream());
    assert_a_long_pause_loses_nothing(&rig);
}

#[test]
fn a_consumer_stays_alive_while_its_handler_loads() {
    side_by_side([false, true], |is_reload| {
        let others = "streams.OUT.subjects = [\"out.>\"]\nstreams.Q.subjects = [\"q\"]".to_owned()
            + &pipeline("q", "stream = \"Q\"\nsubjects = []");
        let rig = Rig::with_config(Version::Newest, &others);
        let running = is_reload.then(|| rig.run());
        let adopting = "mode = \"adopt\"\nsubjects = []\nconfig.key = { file = \"slow\" }";
        rig.write("config.toml", others + &pipeline("p", adopting));
        // A pipe holds up the loading for as long as the test likes, as a compile would.
        assert!(rig.command("mkfifo").arg("slow").status().unwrap().success());
        let mut stream = expiring_stream();
        stream["consumer_limits"]["inactive_threshold"] = json!(3_000_000_000_u64);
        rig.nats.create_stream(stream);
        rig.nats.put_consumer("IN", json!({ "durable_name": "p", "ack_policy": "explicit" }));
        let _host = match running {
            Some(host) => {
                host.signal(Signal::HUP);
                host
            }
            None => rig.spawn("run"),
        };
        rig.nats.publish_numbered("in.p", "echo", 10);
        outlast_the_threshold(&rig);
        assert_eq!(rig.nats.count("IN"), 10);
        let mut pipe = File::options().write(true).open(rig.path("slow")).unwrap();
        fs::remove_file(rig.path("slow")).unwrap();
        rig.write("slow", "secret");
        pipe.write_all(b"secret").unwrap();
        drop(pipe);
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 10);
    });
}

#[test]
fn making_a_vanished_consumer_again_is_a_warning() {
    let rig = with_stream(Version::Newest, "", json!({ "retention": "interest" }));
    let host = rig.run();
    rig.nats.publish("in.p", "ok");
    rig.nats.wait_until_settled("IN", "p");
    rig.nats.api("CONSUMER.DELETE.IN.p", Value::Null);
    host.wait_for_log(
        "had vanished, so Caddis created it again; an interest stream kept no messages",
    );
}

#[test]
fn a_paused_pipeline_keeps_a_consumer_that_would_expire() {
    let cases = Version::BOTH.into_iter().flat_map(|v| ["explicit", "none"].map(|ack| (v, ack)));
    side_by_side(cases, |(version, ack)| {
        let retention = if ack == "none" { "limits" } else { "interest" };
        let limits = json!({ "inactive_threshold": 2_000_000_000 });
        let stream = json!({ "retention": retention, "consumer_limits": limits });
        let rig = with_stream(version, &format!("ack = {ack:?}"), stream);
        assert_has(rig.caddis("check").all(), "inactive_threshold of 2s");
        assert_a_long_pause_loses_nothing(&rig);
    });
}

#[test]
fn acks_that_reach_nobody_are_a_blocker_that_names_the_import() {
    let accounts = |acks: &str| {
        format!(
            r#"accounts {{
                JS {{ jetstream: enabled, users: [{{ user: js, password: js }}], exports: [
                    {{ service: "$JS.API.>", response_type: stream }}, {{ service: "$JS.ACK.>" }}
                ] }}
                APP {{ users: [{{ user: app, password: app }}], imports: [
                    {{ service: {{ account: JS, subject: "$JS.API.>" }}, to: "API.>" }}
                    {acks}
                ] }}
            }}
            no_auth_user: js"#
        )
    };
    let sign_in = "nats = { user = \"app\", password = \"app\", api_prefix = \"API\" }";
    let server = Server::start(Version::Newest, &accounts(""));
    let mut rig = Rig::on(server, &format!("{sign_in}\n{}", config_of_p("")));
    let _host = rig.run();
    assert_has(rig.wait_until_blocked("p", "missing"), "import the service `$JS.ACK.>`");
    rig.caddis("check").fails(2, &["import the service `$JS.ACK.>`"]);

    rig.server.stop();
    rig.server.configure(&accounts(r#"{ service: { account: JS, subject: "$JS.ACK.>" } }"#));
    rig.server.resume();
    rig.nats.publish("in.p", "ok");
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
}

#[test]
fn a_denial_of_acks_ends_with_its_cause() {
    let flags = ["", "feature_flags { js_ack_fc_v2: true }"];
    side_by_side(Version::BOTH.into_iter().zip(flags), |(version, flag)| {
        let server = Server::start(version, &(denying("$JS.ACK.>") + flag));
        let rig = Rig::on(server, &format!("{AS_APP}{}", config_of_p("ack_wait = \"10m\"")));
        let _host = rig.run();
        rig.nats.publish("in.p", "ok");
        assert_has(rig.wait_until_blocked("p", "denied"), "publish to `$JS.ACK.");
        rig.server.reload(&(denying("other") + flag));
        wait_until("the blocker to go", || rig.status("p")["state"] == "running");
    });
}

#[test]
fn a_delete_marker_is_acked_unseen_unless_it_is_a_buckets() {
    let subjects = "subjects = []\nconfig.script = \"echo\"";
    let config = format!("streams.OUT.subjects = [\"out.>\"]\n{}", pipeline("p", subjects));
    let rig = Rig::with_config(Version::Newest, &config);
    let second = 1_000_000_000_u64;
    rig.nats.create_stream(json!({
        "name": "IN", "subjects": ["in.p", "$KV.b.>"], "allow_msg_ttl": true,
        "subject_delete_marker_ttl": 60 * second,
    }));
    let _host = rig.run();
    ["in.p", "$KV.b.key"].into_iter().for_each(|subject| rig.nats.publish(subject, "value"));
    rig.nats.wait_until_settled("IN", "p");
    let mut config = rig.nats.stream("IN")["config"].take();
    (config["max_age"], config["duplicate_window"]) = (json!(second), json!(second));
    rig.nats.api("STREAM.UPDATE.IN", config);
    wait_until("both markers", || rig.nats.deliveries_if_settled("IN", "p") == Some(4));
    let echoes = rig.nats.echoes(3);
    assert_eq!((echoes.len(), &echoes[2]["subject"]), (3, &json!("$KV.b.key")));
    assert_has(&echoes[2]["headers"], r#"["KV-Operation","PURGE"]"#);
}

#[test]
fn a_busy_pipeline_causes_no_api_errors() {
    side_by_side(["", "order.key = \"subject\""], |settings| {
        let rig = Rig::new(settings);
        let _host = rig.run();
        rig.nats.publish("in.p", "ok");
        rig.nats.wait_until_settled("IN", "p");
        let errors = || rig.nats.api("INFO", Value::Null)["api"]["errors"].take();
        let before = errors();
        // Long enough for two looks at the pause.
        rig.nats.publish("in.p", "sleep 2500");
        rig.nats.wait_until_settled("IN", "p");
        assert_eq!(errors(), before);
    });
}

#[test]
fn a_consumer_with_no_room_for_a_pull_is_named_once_that_lasts() {
    side_by_side(Version::BOTH, |version| {
        let rig = with_stream(version, "mode = \"adopt\"\nsubjects = []", json!({}));
        let consumer = json!({ "durable_name": "p", "ack_policy": "explicit", "max_waiting": 1 });
        rig.nats.put_consumer("IN", consumer);
        let other = rig.nats.subscribe("other");
        let pull =
            rig.nats.0.publish_with_reply("$JS.API.CONSUMER.MSG.NEXT.IN.p", "other", "1".into());
        RUNTIME.block_on(pull).unwrap();
        wait_until("its pull", || rig.nats.consumer("IN", "p")["num_waiting"] == 1);

        let host = rig.run();
        assert_eq!(rig.status("p")["hosts"][0]["blocker"], Value::Null);
        assert_has(rig.wait_until_blocked("p", "conflict"), "max_waiting");
        drop(other);
        wait_until("the host to get a turn", || {
            rig.nats.publish("in.p", "echo");
            rig.nats.count("OUT") > 0
        });
        // A connection that is dropped is a blocker too.
        assert!(
            host.log()
                .lines()
                .filter(|it| it.contains("blocked"))
                .all(|it| it.contains("max_waiting"))
        );
    });
}

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn ack_all_waits_for_the_slowest_and_survives_a_kill() {
    for version in Version::BOTH {
        let settings = "ack = \"all\"\nack_wait = \"2s\"\nretry.initial_delay = \"5m\"";
        let streams = "streams.IN = { subjects = [\"in.>\"], retention = \"interest\" }\nstreams.OUT.subjects = [\"out.>\"]";
        let rig = Rig::with_config(version, &format!("{streams}{}", pipeline("p", settings)));
        let mut first = rig.run();
        first.wait_for_log("now the active one");
        let second = rig.run();
        second.wait_for_log("standing by");
        for script in ["echo", "retry-until 2; echo", "reject no", "echo"] {
            rig.nats.publish("in.p", script);
        }
        rig.nats.wait_for_count("OUT", 2);
        rig.dead_letters(1);
        wait_until("the prefix to be acked", || rig.nats.count("IN") == 3);
        assert_eq!(rig.nats.consumer("IN", "p")["ack_floor"]["stream_seq"], 1);
        let states: Vec<_> = rig.status("p")["hosts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|host| host["state"].clone())
            .collect();
        assert!(
            states.contains(&json!("running")) && states.contains(&json!("standby")),
            "{states:?}"
        );

        first.kill();
        rig.nats.wait_until_settled("IN", "p");
        assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (3, 1));
    }
}

/// Pipeline `p` on a stream IN that is made elsewhere.
fn on_foreign_stream(settings: &str) -> String {
    format!("streams.OUT.subjects = [\"out.>\"]{}", pipeline("p", settings))
}

#[test]
fn ack_all_is_refused_on_a_stream_that_deletes_from_its_middle() {
    let rig = Rig::with_config(Version::Newest, &on_foreign_stream("ack = \"all\""));
    let replace_stream = |mut config: Value| {
        rig.nats.try_api("STREAM.DELETE.IN", Value::Null);
        config["name"] = json!("IN");
        config["subjects"] = json!(["in.>"]);
        rig.nats.create_stream(config);
    };
    for (config, setting) in [
        (json!({ "max_msgs_per_subject": 1 }), "max_msgs_per_subject"),
        (json!({ "max_msgs_per_subject": 5, "discard": "new" }), "max_msgs_per_subject"),
        (json!({ "allow_rollup_hdrs": true }), "allow_rollup_hdrs"),
        (json!({ "allow_msg_ttl": true }), "allow_msg_ttl"),
        (json!({ "subject_delete_marker_ttl": 60_000_000_000_u64 }), "allow_msg_ttl"),
        (json!({ "allow_msg_schedules": true }), "allow_msg_schedules"),
    ] {
        replace_stream(config);
        for command in ["check", "run"] {
            rig.caddis(command).fails(2, &["pipelines.p.ack", setting, "remove `ack`"]);
        }
        assert_eq!(rig.nats.stream("IN")["state"]["consumer_count"], 0);
    }
    for half in ["deny_delete", "deny_purge"] {
        replace_stream(json!({ half: true }));
        for command in ["check", "run"] {
            let fix = "`nats stream edit IN --deny-delete --deny-purge`";
            rig.caddis(command).fails(2, &["pipelines.p.ack", fix]);
        }
    }
    for harmless in [
        json!({ "max_msgs": 10, "max_bytes": 10_000, "max_age": 600_000_000_000_u64 }),
        json!({ "max_msgs_per_subject": 1, "discard": "new", "discard_new_per_subject": true }),
    ] {
        replace_stream(harmless);
        rig.nats.edit_stream("IN", "deny_delete", json!(true));
        rig.nats.edit_stream("IN", "deny_purge", json!(true));
        rig.caddis("check").succeeded();
    }
}

#[test]
fn nobody_can_delete_from_the_middle_of_a_stream_that_was_made_for_ack_all() {
    let rig = Rig::new("ack = \"all\"");
    rig.run().stop();
    for (stream, subject) in [("IN", "in.p"), ("OUT", "out.x")] {
        rig.nats.publish(subject, "ok");
        rig.nats.try_api(&format!("STREAM.MSG.DELETE.{stream}"), json!({ "seq": 1 }));
        rig.nats.try_api(&format!("STREAM.PURGE.{stream}"), json!({ "filter": subject }));
    }
    assert_eq!((rig.nats.count("IN"), rig.nats.count("OUT")), (1, 0));
}

#[test]
fn a_reload_to_ack_all_is_refused_on_such_a_stream() {
    let rig = Rig::with_config(Version::Oldest, &on_foreign_stream(""));
    rig.nats
        .create_stream(json!({ "name": "IN", "subjects": ["in.>"], "max_msgs_per_subject": 1 }));
    let host = rig.run();
    let ending = rig.reload(&host, &on_foreign_stream("ack = \"all\"\nconsumer = \"p2\""));
    assert_has(&ending, "reload failed");
    assert_has(&ending, "max_msgs_per_subject");
    rig.nats.publish("in.p", "echo");
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (1, 1));
}

#[test]
fn ack_all_is_blocked_while_its_stream_is_edited_to_delete_from_its_middle() {
    let rig = Rig::new("ack = \"all\"");
    let _host = rig.run();
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_until_settled("IN", "p");
    rig.nats.edit_stream("IN", "max_msgs_per_subject", json!(100));
    // An idle host seldom looks at its stream.
    rig.nats.publish("in.p", "echo");
    assert_has(rig.wait_until_blocked("p", "conflict"), "max_msgs_per_subject");
    rig.nats.publish("in.p", "echo");
    rig.nats.edit_stream("IN", "max_msgs_per_subject", json!(-1));
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.nats.count("OUT"), 3);
}

#[test]
fn the_advice_for_leaving_ack_all_loses_and_repeats_nothing() {
    for version in Version::BOTH {
        let settings = "ack = \"all\"\nretry.initial_delay = \"5m\"";
        let rig = Rig::with_config(version, &on_foreign_stream(settings));
        rig.nats.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "deny_delete": true, "deny_purge": true,
        }));
        let mut host = rig.run();
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_until_settled("IN", "p");
        rig.nats.publish("in.p", "mark; retry");
        host.wait_for_log("mark");
        host.stop();
        rig.nats.edit_stream("IN", "max_msgs_per_subject", json!(10));
        rig.caddis("run").fails(2, &["remove `ack`", "`caddis check` then says how"]);

        rig.write("config.toml", on_foreign_stream(""));
        rig.caddis("check").fails(2, &["a new `consumer` name", "`start = 2`"]);
        let replaced = "consumer = \"p2\"\nstart = 2\nconfig.script = \"echo\"";
        rig.write("config.toml", on_foreign_stream(replaced));
        let _host = rig.run();
        assert_eq!(rig.nats.wait_until_settled("IN", "p2"), 1);
        assert_eq!(super::sequences(&rig.nats.echoes(2)), [1, 2]);
    }
}

#[test]
fn ack_none_runs_at_most_once_and_still_leaves_dead_letters() {
    for version in Version::BOTH {
        let rig =
            Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "ack = \"none\"")));
        let mut host = rig.run();
        ["retry", "echo", "mark; sleep 15000"]
            .iter()
            .for_each(|script| rig.nats.publish("in.p", *script));
        let letter = rig.dead_letters(1).remove(0);
        assert_eq!((&letter["cause"], &letter["attempts"]), (&json!("retry"), &json!(1)));
        host.wait_for_log("mark");
        host.kill();
        let next = rig.run();
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_for_count("OUT", 2);
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 4);
        assert_lacks(next.log(), "WARN");
        rig.write("config.toml", format!("{STREAMS}{}", pipeline("p", "")));
        rig.caddis("check").fails(2, &["has ack = none, and the file asks for explicit"]);
    }
}

#[test]
fn a_rate_spaces_calls_and_spends_no_attempt() {
    let rig = Rig::new("rate_per_host = \"5/s\"\nack_wait = \"1s\"");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "echo", 20);
    let times: Vec<f64> =
        rig.nats.echoes(20).iter().map(|echo| echo["at"].as_f64().unwrap()).collect();
    assert!(times[19] - times[0] > 3.4, "{times:?}");
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 20);
}

use serde_json::json;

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

//! `pause`, `resume` and `status --watch`.

use std::io::{BufRead as _, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::*;

#[test]
fn a_pause_holds_across_hosts_and_restarts() {
    for version in Version::BOTH {
        let mut rig = Rig::with_config(
            version,
            &format!("{STREAMS}{}{}", pipeline("p", ""), pipeline("q", "")),
        );
        let is_paused_on = |rig: &Rig, count: usize| {
            let hosts = rig.status("p")["hosts"].as_array().unwrap().clone();
            hosts.len() == count && hosts.iter().all(|host| host["state"] == "paused")
        };
        let hosts = [rig.run(), rig.run()];
        rig.caddis("pause pp").fails(2, &["pp"]);
        rig.caddis("pause p").succeeded();
        wait_until("both to pause", || is_paused_on(&rig, 2));
        rig.nats.publish_numbered("in.p", "echo", 10);
        rig.nats.publish("in.q", "echo");
        rig.nats.wait_for_count("OUT", 1);

        drop(hosts);
        rig.server.stop();
        rig.server.resume();
        assert_eq!(rig.status("p")["state"], "paused");
        let _host = rig.run();
        wait_until("a new host to pause", || is_paused_on(&rig, 1));
        assert_eq!((rig.status("p")["backlog"].as_u64(), rig.nats.count("OUT")), (Some(10), 1));

        rig.caddis("resume p").succeeded();
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 10);
    }
}

#[test]
fn a_pause_in_mid_flow_loses_nothing() {
    for kind in ["", "order = { key = \"subject\" }", "ack = \"all\"", "mode = \"ephemeral\""] {
        let rig = Rig::new(&format!("{kind}\nrate_per_host = \"150/s\""));
        let _host = rig.run();
        rig.nats.publish_numbered("in.p", "sleep 20; echo", 600);
        rig.caddis("pause p").succeeded();
        wait_until("it to hold nothing", || {
            let host = &rig.status("p")["hosts"][0];
            host["state"] == "paused" && host["held"] == 0
        });
        assert!(rig.nats.count("OUT") < 600, "{kind} finished before the pause");
        if kind.contains("order") {
            // A host that waits for a takeover says so after two seconds.
            std::thread::sleep(std::time::Duration::from_secs(4));
            assert_eq!(rig.status("p")["hosts"][0]["blocker"], Value::Null);
        }
        rig.nats.publish("in.p", "echo");
        rig.caddis("resume p").succeeded();
        assert_eq!(rig.nats.echoes(601).len(), 601, "{kind}");
    }
}

#[test]
fn a_watch_shows_the_pace_and_the_time_to_drain() {
    let rig = Rig::new("rate_per_host = \"20/s\"");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "ok", 2_000);
    let mut watch = rig
        .command(CADDIS)
        .args(["status", "--watch", "--json"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().take(20);
    let mut statuses = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let measured =
        statuses.find(|status| status["drain_seconds"].is_u64() && status["in_per_second"] == 0.0);
    watch.kill().unwrap();
    watch.wait().unwrap();
    let status = measured.unwrap();
    let [pace, left, backlog] =
        ["out_per_second", "drain_seconds", "backlog"].map(|key| status[key].as_f64().unwrap());
    assert!(pace > 0.0 && (0.9..1.1).contains(&(pace * left / backlog)), "{status}");
}

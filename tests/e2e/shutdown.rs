//! Stopping a host, gently and not.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn sigterm_under_load_settles_all_that_is_held() {
    let rig = Rig::new("");
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "sleep 20; echo", 5_000);
    rig.nats.wait_for_count("OUT", 100);
    host.stop();
    let (consumer, outputs) = (rig.nats.consumer("IN", "p"), rig.nats.count("OUT"));
    assert_eq!(
        (&consumer["num_ack_pending"], &consumer["num_pending"]),
        (&json!(0), &json!(5_000 - outputs))
    );
    assert!(outputs < 5_000, "the load was over before the signal");
}

#[test]
fn what_outlasts_drain_timeout_is_handed_back_at_once() {
    let settings =
        "ack_wait = \"10m\"\nlimits = { timeout = \"10m\", fuel = 1e18 }\nretry.max_attempts = 1";
    let rig = Rig::with_config(
        Version::Newest,
        &format!("drain_timeout = \"3s\"\n{STREAMS}{}", pipeline("p", settings)),
    );
    let mut host = rig.run();
    ["mark; spin", "mark; sleep 600000"]
        .iter()
        .for_each(|script| rig.nats.publish("in.p", *script));
    wait_until("both calls", || host.marks().len() == 2);
    host.stop();
    assert_has(host.log(), "handing back 2 messages");

    let next = rig.run();
    wait_until("the next host to get both", || next.marks().len() == 2);
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_second_signal_exits_at_once() {
    let settings = pipeline("p", "limits.timeout = \"10m\"");
    let rig =
        Rig::with_config(Version::Newest, &format!("drain_timeout = \"10m\"\n{STREAMS}{settings}"));
    let mut host = rig.run();
    rig.nats.publish("in.p", "mark; sleep 600000");
    host.wait_for_log("mark");
    host.signal(Signal::TERM);
    host.wait_for_log("draining");
    assert_eq!(rig.status("p")["state"], "draining");
    host.signal(Signal::INT);
    assert_eq!(host.exit_code(), Some(1));
}

#[test]
fn a_host_without_its_broker_still_stops() {
    let mut rig = Rig::new("");
    let mut running = rig.run();
    rig.server.kill();
    let mut waiting = rig.spawn("run");
    waiting.wait_for_log("waiting for it");
    running.stop();
    waiting.stop();
}

#[test]
fn after_kill_9_another_host_finishes_the_held_messages() {
    let rig = Rig::new("ack_wait = \"3s\"\nretry.max_attempts = 1");
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; sleep 4000; echo", 5);
    wait_until("five calls", || host.marks().len() == 5);
    host.kill();
    let status = rig.status("p");
    assert_eq!((&status["unacked"], &status["state"]), (&json!(5), &json!("stopped")));

    let _next = rig.run();
    assert!(rig.nats.echoes(5).iter().all(|echo| echo["attempt"] == 2));
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

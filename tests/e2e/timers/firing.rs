//! Which timers fire, and when.

use serde_json::{Value, json};

use super::{IN_AN_HOUR, STREAM, settings, wait_until_none_is_left, waiting};
use crate::state::{handle, total};
use crate::support::*;

#[test]
fn a_delayed_output_needs_no_key_and_is_never_early() {
    let rig = Rig::new("timers = true");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "timer out.later +1500", 20);
    rig.nats.wait_for_count("OUT", 20);
    wait_until_none_is_left(&rig);
    let outputs = rig.nats.echoes(20);
    assert_eq!(outputs.len(), 20);
    for (output, sequence) in outputs.iter().zip(1..) {
        let stored = rig.nats.api("STREAM.MSG.GET.OUT", json!({ "seq": sequence }));
        let at: jiff::Timestamp = stored["message"]["time"].as_str().unwrap().parse().unwrap();
        assert!(at.as_millisecond() >= output["due"].as_i64().unwrap(), "{at} {output}");
    }
}

#[test]
fn only_the_last_timer_of_a_name_fires_and_none_that_failed_or_was_cancelled() {
    let rig = Rig::new(&settings(""));
    let _host = rig.run();
    let scripts = [
        ("in.a", "remind +1000 n add 1; timer out.replaced +1000 t"),
        ("in.a", "remind +1500 n add 10; timer out.kept +1500 t"),
        ("in.a", "remind +1000 gone add 100; timer out.cancelled +1000 too"),
        ("in.a", "cancel gone; cancel too"),
        ("in.a", "remind +0 - add 1000; cancel n; reject no"),
        ("in.b", "remind +0 n add 5; remind +0 - add 50"),
    ];
    rig.nats.publish_all(scripts.map(|(subject, script)| (subject.into(), script.into())));
    rig.nats.wait_for_count("OUT", 4);
    wait_until_none_is_left(&rig);
    assert_eq!([total(&rig, "a"), total(&rig, "b")], [10, 55]);
    let mut subjects = Vec::from_iter(rig.nats.read("OUT").iter().map(|it| it.subject.to_string()));
    subjects.sort();
    assert_eq!(subjects, ["out.kept", "out.total", "out.total", "out.total"]);
}

#[test]
fn a_reminder_does_not_wait_for_messages_that_the_pipeline_never_reads() {
    let rig = Rig::new(&settings(""));
    let mut host = rig.run();
    host.stop();
    rig.nats.publish("in.a", "remind +0 n add 1");
    rig.nats.publish_numbered("in.for.another", "ok", 3);
    let _host = rig.run();
    rig.nats.wait_for_count("OUT", 1);
    assert_eq!(total(&rig, "a"), 1);
}

#[test]
fn timers_outlive_hosts_and_the_server_and_the_backlog_still_cancels_one() {
    let mut rig = Rig::new(&settings("ack_wait = \"2s\""));
    let mut host = rig.run();
    let scripts =
        ["paid", "unpaid"].map(|key| (format!("in.{key}"), "remind +4000 n add 1".into()));
    rig.nats.publish_all(scripts);
    rig.nats.wait_until_settled("IN", "p");
    host.kill();
    rig.server.stop();
    rig.server.resume();
    rig.nats.publish_all((0..3_000).map(|n| (format!("in.other{}", n % 50), "state-set 1".into())));
    rig.nats.publish("in.paid", "cancel n");
    wait_until("both to be due", || rig.status("p")["timers_due"] == 2);
    assert!(waiting(&rig).iter().all(|timer| timer["fired"] == true));

    let _host = rig.run();
    wait_until_none_is_left(&rig);
    assert_eq!((total(&rig, "unpaid"), rig.nats.count("OUT")), (json!(1), 1));
    rig.caddis("state get p paid").fails(1, &["no value"]);
}

#[test]
fn a_reminder_that_fails_is_a_dead_letter_and_can_be_replayed() {
    let rig = Rig::new(&settings("retry.max_attempts = 1\nallow.kv = [\"b\"]\n[buckets.b]"));
    let _host = rig.run();
    handle(&rig, "a", "kv-put b gate shut; remind +0 n add 1, kv-create b gate open");
    rig.dead_letters(1);
    handle(&rig, "a", &format!("kv-delete b gate; add 10; remind {IN_AN_HOUR} other"));
    rig.caddis("dlq replay --all --wait --yes").succeeded();
    assert_eq!(total(&rig, "a"), 11);
    assert_eq!(Vec::from_iter(waiting(&rig).iter().map(|it| &it["name"])), ["other"]);
}

#[test]
fn each_reminder_takes_effect_once_while_the_leader_changes() {
    let mut cluster = Cluster::start(Version::Newest, 3);
    let config = config_of_p(&settings("ack_wait = \"3s\""));
    let config = config.replace("subjects = [\"in.>\"]", "replicas = 3\nsubjects = [\"in.>\"]");
    let config = config.replace("[streams.OUT]", "[streams.OUT]\nreplicas = 3");
    let (project, nats) = (Project::at(&cluster.urls(), &config), Client::connect(&cluster.urls()));
    let _host = project.run();
    let remind =
        |n: usize| (format!("in.k{}", n % 10), format!("remind +{} - add 1", n * 20).into());
    nats.publish_all((0..300).map(remind));
    nats.wait_for_count("OUT", 50);
    let leader = nats.stream(STREAM)["cluster"]["leader"].take();
    cluster.servers.iter_mut().find(|it| leader == format!("n{}", it.port.number)).unwrap().kill();
    nats.wait_for_count("OUT", 300);
    wait_until("the last timer", || nats.count(STREAM) == 0);
    let totals = project.caddis("state list p --json").json().into_iter().map(|line| {
        serde_json::from_str::<Value>(line["value"].as_str().unwrap()).unwrap()["total"].take()
    });
    assert_eq!(Vec::from_iter(totals), [30; 10]);
}

#[test]
fn a_reminder_that_is_a_dead_letter_is_redriven() {
    let redrive = "redrive = { causes = [\"retry\"], initial_delay = \"1s\" }";
    let rig = Rig::new(&settings(&format!("{redrive}\nretry.max_attempts = 1")));
    let host = rig.run();
    handle(&rig, "a", "remind +0 n mark, retry");
    wait_until("a second run", || host.marks().len() > 1);
}

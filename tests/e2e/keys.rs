//! `per_key`: each key's limits, parking, and pausing one key.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const PARKED: &str = "CADDIS_PARKED_p";
const ORDERED: &str = "order.key = 'subject:2'\n";

fn config(per_key: &str, more: &str) -> String {
    let retry = "retry = { initial_delay = '100ms', max_delay = '300ms', max_attempts = 3 }";
    let per_key = format!("per_key = {{ key = 'subject:2', {per_key} }}");
    config_of_p(&format!("subjects = []\nack_wait = '2s'\n{retry}\n{per_key}\n{more}"))
}

/// For a script that begins with `tell`, which is unavailable while the mock is.
fn telling(mock: &Mock) -> String {
    format!("{}config.tell = {:?}\n", mock.grant(), mock.origin())
}

fn wait_until_parked(rig: &Rig, least: u64) -> Value {
    wait_for(&format!("{least} parked messages"), || {
        Some(rig.status("p")).filter(|status| status["parked"].as_u64() >= Some(least))
    })
}

fn wait_until_done(rig: &Rig) {
    rig.nats.wait_until_settled("IN", "p");
    wait_until("nothing to be parked", || rig.nats.count(PARKED) == 0);
    rig.nats.wait_until_settled("IN", "p");
}

/// Of one key's echoes, in the order in which they were stored.
fn of_key(echoes: &[Value], key: &str, field: &str) -> Vec<f64> {
    let own = echoes.iter().filter(|echo| echo["subject"] == format!("in.{key}"));
    own.map(|echo| echo[field].as_f64().unwrap()).collect()
}

#[test]
fn a_dead_key_is_parked_and_runs_in_order_when_it_returns() {
    side_by_side(Version::BOTH, |version| {
        let mock = Mock::failing(503, None);
        let more = format!("{ORDERED}max_ack_pending = 200\n{}", telling(&mock));
        let rig = Rig::with_config(version, &config("max_waiting = 20", &more));
        let mut host = rig.run();
        rig.nats.publish_numbered("in.dead", "tell; echo", 2);
        rig.nats.publish_numbered("in.dead", "echo", 598);
        rig.nats.publish_numbered("in.slow", "sleep 15000", 50);
        rig.nats.publish("in.well", "echo");
        assert_eq!(rig.nats.echoes(1)[0]["subject"], "in.well");
        let status = wait_for("both keys to be named", || {
            let status = rig.status("p");
            let named = |index: usize| &status["waiting_keys"][index]["waiting"];
            (*named(0) == 600 && *named(1) == 49).then_some(status)
        });
        let [dead, slow] = [0, 1].map(|index| &status["waiting_keys"][index]);
        assert_eq!([&dead["key"], &dead["why"]], ["dead", "unavailable"]);
        assert_eq!([&slow["key"], &slow["why"]], ["slow", "concurrency"]);
        assert!(status["state"] == "running" && status["parked"].as_u64() > Some(600), "{status}");
        assert_has(rig.caddis("status").text(), "unavailable: ");

        mock.recover();
        let echoes = rig.nats.echoes(601);
        assert_eq!(of_key(&echoes, "dead", "seq"), Vec::from_iter((1..=600).map(f64::from)));
        assert!(echoes.iter().all(|echo| echo["attempt"] == 1 && echo["stream"] == "IN"));
        host.kill();
        assert!((1..=50).contains(&rig.status("p")["parked"].as_u64().unwrap()));
        rig.write("config.toml", config_of_p("subjects = []"));
        rig.caddis("check").fails(2, &["has parked messages, which need `per_key`"]);
        rig.write("config.toml", config_of_p("subjects = []\norder.key = 'subject:2'"));
        let _host = rig.run();
        assert_has(rig.wait_until_blocked("p", "conflict"), "has parked messages");
    });
}

#[test]
fn each_key_keeps_its_rate_and_its_concurrency() {
    let mock = Mock::start();
    let rig = Rig::with_config(Version::Newest, &config("rate = '20/s', max_waiting = 5", ""));
    let mut host = rig.run();
    ["in.a", "in.b"].into_iter().for_each(|key| rig.nats.publish_numbered(key, "echo", 31));
    let echoes = rig.nats.echoes(62);
    let [a, b] = ["a", "b"].map(|key| of_key(&echoes, key, "at"));
    assert!(a[30] - a[0] > 1.2 && b[30] - b[0] > 1.2 && b[0] < a[30], "{a:?} {b:?}");
    host.stop();

    rig.write("config.toml", config("concurrency = 3", &mock.grant()));
    let _host = rig.run();
    rig.nats.publish_numbered("in.a", &format!("http {}/slow?100", mock.origin()), 30);
    rig.nats.wait_for_count("OUT", 92);
    assert_eq!(mock.seen.lock().most_at_once, 3);
}

#[test]
fn parking_is_exact_while_hosts_stop_freeze_and_die() {
    side_by_side(Version::BOTH, |version| {
        let more = format!("{ORDERED}max_ack_pending = 300");
        let rig = Rig::with_config(version, &config("max_waiting = 10", &more));
        let (mut hosts, keys, each) = (vec![rig.run(), rig.run()], ["a", "b", "c"], 100);
        let mut published = 0;
        for signal in [Signal::KILL, Signal::STOP, Signal::TERM, Signal::KILL] {
            let active = wait_for("an active host", || {
                let status = rig.status("p");
                let is_active = |process: &Process| {
                    let ending = format!("{}", process.id());
                    let mut said = status["hosts"].as_array().unwrap().iter();
                    said.any(|it| {
                        it["state"] == "running" && it["host"].as_str().unwrap().ends_with(&ending)
                    })
                };
                hosts.iter().position(is_active)
            });
            let round = (0..each)
                .flat_map(|_| keys.map(|key| (format!("in.{key}"), "sleep 2; echo".into())));
            published += rig.nats.publish_all(round).len();
            wait_until("parking to be under way", || rig.nats.count(PARKED) > 0);
            let struck = hosts.swap_remove(active);
            struck.signal(signal);
            hosts.push(rig.run());
            let before = rig.nats.count("OUT");
            rig.nats.wait_for_count("OUT", (before + 50).min(published));
            if signal == Signal::STOP {
                struck.signal(Signal::CONT);
                struck.wait_for_log("no longer the active one");
            }
        }
        let echoes = rig.nats.echoes(published);
        for sequences in keys.map(|key| of_key(&echoes, key, "seq")) {
            assert!(sequences.len() == 4 * each && sequences.is_sorted_by(|a, b| a < b));
        }
    });
}

#[test]
fn parked_keys_keep_their_order_when_the_partitions_change() {
    let config =
        |partitions| config("max_waiting = 5", &format!("{ORDERED}state = true\n{partitions}"));
    let rig = Rig::with_config(Version::Newest, &config("partitions = 4"));
    let keys = ["a", "b", "c", "d"];
    keys.iter().for_each(|key| _ = rig.caddis(&format!("pause p --key {key}")).succeeded());
    for (round, partitions) in (1..).zip(["partitions = 4", "partitions = 3", ""]) {
        rig.write("config.toml", config(partitions));
        let hosts = [rig.run(), rig.run()];
        keys.iter().for_each(|key| rig.nats.publish_numbered(&format!("in.{key}"), "echo", 50));
        assert_eq!(wait_until_parked(&rig, 200 * round)["parked"], 200 * round);
        hosts.into_iter().for_each(|mut host| host.stop());
    }
    rig.write("config.toml", config("partitions = 2"));
    let _hosts = [rig.run(), rig.run()];
    keys.iter().for_each(|key| _ = rig.caddis(&format!("resume p --key {key}")).succeeded());
    let echoes = rig.nats.echoes(600);
    for sequences in keys.map(|key| of_key(&echoes, key, "seq")) {
        assert!(sequences.len() == 150 && sequences.is_sorted_by(|a, b| a < b));
    }
    wait_until_done(&rig);
}

#[test]
fn a_paused_key_waits_through_restarts_with_any_text_and_any_size() {
    side_by_side(Version::BOTH, |version| {
        let (key, port) = ("a.>*\"<b>\u{1b}", Port::reserve());
        let admin = format!("[admin]\nlisten = '127.0.0.1:{}'\ntoken.env = 'TOKEN'", port.number);
        let config = config("max_waiting = 2", &admin).replace("subject:2", "header:Tenant");
        let mut rig = Rig::with_config(version, &config);
        rig.project.environment.push(("TOKEN".into(), "correct-horse-battery-staple".into()));
        assert_eq!(rig.caddis(&format!("pause p --key {key} --json")).json()[0]["key"], key);
        let mut host = rig.run();
        let stream = RUNTIME.block_on(async { async_nats::jetstream::new(rig.nats.0.clone()) });
        for size in [10, (1 << 20) - 100, 10, 300_000, 10] {
            let mut headers = async_nats::HeaderMap::new();
            headers.insert("Tenant", key);
            headers.insert("Nats-Expected-Stream", "IN");
            let payload = format!("echo #{}", "x".repeat(size));
            let sending = stream.publish_with_headers("in.p", headers, payload.into());
            RUNTIME.block_on(async { sending.await.unwrap().await.unwrap() });
        }
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_for_count("OUT", 1);
        let expected = json!([{ "key": key, "waiting": 5, "parked": 5, "why": "paused" }]);
        wait_until("the key to be parked", || rig.status("p")["waiting_keys"] == expected);
        assert_eq!(rig.status("p")["paused_keys"], json!([key]));
        assert_lacks(rig.caddis("status").text(), "\u{1b}");
        let get = |path: &str| {
            let token = ["Authorization: Bearer correct-horse-battery-staple"];
            request(port.number, &format!("GET {path}"), &token, "").unwrap().text()
        };
        assert_has(get("/metrics"), "caddis_parked_messages{pipeline=\"p\"} 5");
        assert_has(get("/metrics"), "key=\"a.>*\\\"<b>");
        wait_until("the console to name it", || {
            get("/pipelines/p").contains("a.&gt;*&quot;&lt;b&gt;")
        });
        let listed =
            rig.nats.api(&format!("STREAM.INFO.{PARKED}"), json!({ "subjects_filter": ">" }));
        let subjects = listed["state"]["subjects"].as_object().unwrap();
        let hashes =
            BTreeSet::from_iter(subjects.keys().map(|it| it.split('.').nth(3).unwrap().len()));
        assert_eq!(hashes, [32].into());

        host.stop();
        rig.server.stop();
        rig.server.resume();
        assert_eq!(rig.status("p")["parked"], 5);
        let _host = rig.run();
        wait_until("the key to be named", || rig.status("p")["waiting_keys"] == expected);
        assert_eq!(rig.nats.count("OUT"), 1);
        rig.caddis(&format!("resume p --key {key}")).succeeded();
        assert_eq!(rig.nats.echoes(6).iter().filter(|it| it["headers"][1].is_array()).count(), 5);
        wait_until_done(&rig);
    });
}

#[test]
fn only_a_pipeline_with_per_key_has_a_stream_or_pauses_a_key() {
    let rig = Rig::new("");
    let _host = rig.run();
    rig.caddis("pause p --key a").fails(1, &["per_key"]);
    assert_lacks(rig.nats.api("STREAM.NAMES", Value::Null), "PARKED");
}

#[test]
fn a_full_stream_is_a_blocker_that_loses_nothing() {
    side_by_side(Version::BOTH, |version| {
        let limits =
            |bytes| config(&format!("max_waiting = 10, max_parked_bytes = '{bytes}'"), ORDERED);
        let rig = Rig::with_config(version, &limits("200KiB"));
        let host = rig.run();
        rig.caddis("pause p --key big").succeeded();
        rig.nats.publish_numbered("in.big", &format!("echo #{:500}", ""), 500);
        assert_has(rig.wait_until_blocked("p", "full"), "max_parked_bytes");
        rig.nats.publish("in.well", "echo");
        rig.nats.wait_for_count("OUT", 1);

        rig.write("config.toml", limits("10MiB"));
        host.signal(Signal::HUP);
        wait_until_parked(&rig, 500);
        rig.caddis("resume p --key big").succeeded();
        let sequences = of_key(&rig.nats.echoes(501), "big", "seq");
        assert_eq!(sequences, Vec::from_iter((1..=500).map(f64::from)));
        wait_until_done(&rig);
    });
}

#[test]
fn a_parked_message_is_retried_dead_lettered_and_replayed_as_itself() {
    let rig = Rig::with_config(Version::Newest, &config("max_waiting = 2", ORDERED));
    let _host = rig.run();
    rig.caddis("pause p --key a").succeeded();
    rig.nats.publish("in.a", "retry");
    rig.nats.publish_numbered("in.a", "retry-until 2; echo", 3);
    wait_until_parked(&rig, 4);
    rig.caddis("resume p --key a").succeeded();
    let letter = rig.dead_letters(1).remove(0);
    assert_eq!((&letter["attempts"], rig.payload_of(&letter)), (&json!(3), b"retry".to_vec()));
    assert_eq!(of_key(&rig.nats.echoes(3), "a", "attempt"), [2.0; 3]);

    rig.caddis("pause p --key a").succeeded();
    rig.nats.publish_numbered("in.a", "echo", 5);
    wait_until_parked(&rig, 5);
    rig.caddis(&format!("dlq replay {} --yes", letter["seq"])).succeeded();
    wait_until_parked(&rig, 6);
    rig.caddis("resume p --key a").succeeded();
    assert_ne!(rig.dead_letters(1)[0]["seq"], letter["seq"]);
    assert_eq!(rig.nats.count("OUT"), 8);
}

#[test]
fn the_printed_permissions_are_enough_to_park() {
    let config = format!("provision = false\n{}", config("max_waiting = 2", ""));
    let check = Project::new(&config).caddis("check --offline --json").json();
    let needs = check.iter().find_map(|line| line.get("needs")).unwrap();
    let permissions = &needs["permissions"];
    let users = format!(
        "[{{user: admin, password: a}}, {{user: host, password: h, permissions: {permissions}}}]"
    );
    let server = Server::start(Version::Oldest, &format!("authorization {{ users: {users} }}"));
    let login = |user: &str| server.url().replace("://", &format!("://{user}@"));
    let options = async_nats::ConnectOptions::with_user_and_password("admin".into(), "a".into());
    let nats = Client::connect_with(&server.url(), options);
    needs["streams"].as_array().unwrap().iter().for_each(|it| nats.create_stream(it.clone()));
    for consumer in needs["consumers"].as_array().unwrap() {
        nats.put_consumer(consumer["stream"].as_str().unwrap(), consumer["config"].clone());
    }
    let rig = Rig { nats, project: Project::at(&login("host:h"), &config), server };
    let _host = rig.run();
    rig.caddis("pause p --key a").succeeded();
    rig.nats.publish_numbered("in.a", &format!("sleep 30; echo #{}", "x".repeat(300_000)), 20);
    wait_until_parked(&rig, 20);
    rig.caddis("resume p --key a").succeeded();
    rig.nats.wait_for_count("OUT", 20);
    wait_until_done(&rig);
    assert_lacks(rig.server.process().log(), "Violation");
}

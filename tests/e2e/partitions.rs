//! Hosts that share a pipeline's partitions.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const BY_SUBJECT: &str = "subjects = []\norder.key = \"subject:2\"";

type Owners = BTreeMap<String, BTreeSet<u64>>;

/// Waits until the running hosts have that many partitions each, and returns which.
#[track_caller]
fn wait_for_shares(rig: &Rig, shares: &[usize]) -> Owners {
    wait_for(&format!("shares of {shares:?}"), || {
        let status = rig.status("p");
        let owners = Owners::from_iter(status["hosts"].as_array()?.iter().map(|host| {
            let partitions = serde_json::from_value(host["partitions"].clone());
            (host["host"].as_str().unwrap().into(), partitions.unwrap_or_default())
        }));
        let mut counts = Vec::from_iter(owners.values().map(BTreeSet::len));
        counts.sort_unstable();
        (counts == shares && status["state"] == "running").then_some(owners)
    })
}

fn spread(rig: &Rig, script: &str, count: usize) {
    rig.nats.publish_all((0..count).map(|key| (format!("in.{key}"), script.into())));
}

/// Message `n` has key `n % keys`, and sequence `n + 1`.
#[track_caller]
fn assert_once_and_in_order(echoes: &[Value], count: usize, keys: u64) {
    let mut next = HashMap::new();
    for echo in echoes {
        let number = echo["seq"].as_u64().unwrap() - 1;
        let expected = next.insert(number % keys, number + keys).unwrap_or(number % keys);
        assert_eq!((number, &echo["stream"]), (expected, &json!("IN")), "{echo}");
    }
    assert_eq!(echoes.len(), count);
}

/// Of three hosts with six partitions, one dies, one freezes and one leaves, and a fourth joins.
fn disturb(rig: &Rig, hosts: &mut Vec<Process>) {
    rig.nats.wait_for_count("OUT", 200);
    hosts[0].kill();
    hosts.push(rig.run());
    rig.nats.wait_for_count("OUT", 600);
    hosts[1].signal(Signal::STOP);
    wait_for_shares(rig, &[3, 3]);
    hosts[1].signal(Signal::CONT);
    hosts[1].wait_for_log("could not renew its lease");
    hosts[2].stop();
}

#[test]
fn each_kind_of_key_keeps_its_order_while_hosts_join_leave_freeze_and_die() {
    const COUNT: usize = 1_800;
    let cases = [
        ("subject:2", Version::Oldest),
        ("header:Account", Version::Newest),
        ("json:/account", Version::Newest),
    ];
    side_by_side(cases, |(key, version)| {
        let settings = format!(
            "subjects = []\norder.key = {key:?}\npartitions = 6\nack_wait = \"3s\"\nconcurrency = 4\n\
             config.script = \"sleep 40; echo\""
        );
        let rig = Rig::with_config(version, &config_of_p(&settings));
        let mut hosts = vec![rig.run(), rig.run(), rig.run()];
        wait_for_shares(&rig, &[2, 2, 2]);
        RUNTIME.block_on(async {
            let jetstream = async_nats::jetstream::new(rig.nats.0.clone());
            for number in 0..COUNT {
                // Only the key that is set tells the accounts apart.
                let of = |kind| if key.starts_with(kind) { number % 60 } else { number };
                let mut headers = async_nats::HeaderMap::new();
                headers.insert("Account", of("header").to_string());
                let (subject, body) =
                    (format!("in.{}", of("subject")), json!({ "account": of("json") }));
                let sent =
                    jetstream.publish_with_headers(subject, headers, body.to_string().into());
                sent.await.unwrap().await.unwrap();
            }
        });
        disturb(&rig, &mut hosts);
        assert_once_and_in_order(&rig.nats.echoes(COUNT), COUNT, 60);
        wait_for_shares(&rig, &[3, 3]);
    });
}

#[test]
fn state_and_reminders_stay_exact_while_hosts_join_leave_freeze_and_die() {
    const COUNT: usize = 1_200;
    let rig = Rig::new(&format!(
        "{BY_SUBJECT}\npartitions = 6\nack_wait = \"3s\"\nconcurrency = 4\nstate = true\ntimers = true"
    ));
    let mut hosts = vec![rig.run(), rig.run(), rig.run()];
    wait_for_shares(&rig, &[2, 2, 2]);
    let script = |number| format!("sleep 60; add 1; remind +500 - add 100 #{number}");
    rig.nats.publish_all((0..COUNT).map(|n| (format!("in.{}", n % 60), script(n).into())));
    disturb(&rig, &mut hosts);
    let (outputs, mut latest) = (rig.nats.echoes(2 * COUNT), HashMap::new());
    for output in &outputs {
        let number: usize = output["number"].as_str().unwrap().parse().unwrap();
        let before = latest.insert(number % 60, output);
        assert_eq!(&output["previous"], before.map_or(&Value::Null, |it| &it["nonce"]), "{output}");
    }
    assert!(latest.values().all(|last| last["total"] == 101 * COUNT / 60), "{latest:?}");
    assert_eq!(outputs.len(), 2 * COUNT);
}

#[test]
fn a_join_moves_only_what_it_takes_and_no_hand_over_spends_an_attempt() {
    let rig = Rig::new(&format!(
        "{BY_SUBJECT}\npartitions = 8\nconcurrency = 4\nretry.max_attempts = 1\nack_wait = \"5m\""
    ));
    let mut first = rig.run();
    wait_for_shares(&rig, &[8]);
    rig.nats
        .publish_all((0..1_200).map(|n| (format!("in.{}", n % 80), "sleep 40; mark; echo".into())));
    let second = rig.run();
    let before = wait_for_shares(&rig, &[4, 4]);
    let third = rig.run();
    let after = wait_for_shares(&rig, &[2, 3, 3]);
    assert!(before.iter().all(|(host, had)| after[host].is_subset(had)), "{before:?} {after:?}");
    first.stop();
    // No lease ends within this test, so these were handed over.
    wait_for_shares(&rig, &[4, 4]);
    let echoes = rig.nats.echoes(1_200);
    assert_once_and_in_order(&echoes, 1_200, 80);
    assert!(echoes.iter().all(|echo| echo["attempt"] == 1));
    let calls = [&first, &second, &third].map(|host| host.marks().len());
    assert!(calls.iter().sum::<usize>() == 1_200 && !calls.contains(&0), "{calls:?}");
}

#[test]
fn a_spare_host_stands_by_and_a_dead_owner_is_a_blocker() {
    let rig = Rig::new(&format!("{BY_SUBJECT}\npartitions = 1\nack_wait = \"8s\""));
    let mut owner = rig.run();
    wait_for_shares(&rig, &[1]);
    let spare = rig.run();
    spare.wait_for_log("standing by");
    owner.kill();
    assert_has(rig.wait_until_blocked("p", "takeover"), "no host runs partition 0");
    spare.wait_for_log("now has partitions 0");
    spread(&rig, "echo", 3);
    rig.nats.echoes(3);
}

#[test]
fn a_pause_and_a_reload_reach_every_partition() {
    let settings = |out| format!("{BY_SUBJECT}\npartitions = 4\nconfig.out = \"out.{out}\"");
    let rig = Rig::new(&settings("old"));
    let hosts = [rig.run(), rig.run()];
    let owners = wait_for_shares(&rig, &[2, 2]);
    rig.caddis("pause p").succeeded();
    spread(&rig, "echo", 40);
    hosts.iter().for_each(|host| rig.reload_p(host, &settings("new")));
    assert_eq!((rig.nats.count("OUT"), &rig.status("p")["backlog"]), (0, &json!(40)));
    rig.caddis("resume p").succeeded();
    rig.nats.wait_for_count("OUT", 40);
    assert!(rig.nats.read("OUT").iter().all(|output| &*output.subject == "out.new"));
    assert_eq!(wait_for_shares(&rig, &[2, 2]), owners);
}

#[test]
fn partitions_share_batches_and_concurrency() {
    let mock = Mock::start();
    let rig = Rig::new(&format!(
        "{BY_SUBJECT}\npartitions = 64\nconcurrency = 2\nbatch = {{ size = 20, wait = \"5m\" }}\n{}",
        mock.grant()
    ));
    let _host = rig.run();
    spread(&rig, &format!("http {}/slow?10", mock.origin()), 120);
    assert!(rig.nats.echoes(120).iter().all(|echo| echo["batch"] == 20));
    assert!(mock.seen.lock().most_at_once <= 2);
}

#[test]
fn partitions_share_the_rate_of_their_host() {
    let rig = Rig::new(&format!("{BY_SUBJECT}\npartitions = 16\nrate_per_host = \"20/s\""));
    let _host = rig.run();
    let began = Instant::now();
    spread(&rig, "echo", 41);
    rig.nats.wait_for_count("OUT", 41);
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[test]
fn partitions_on_all_hosts_share_the_rate() {
    let rig = Rig::new(&format!("{BY_SUBJECT}\npartitions = 16\nrate = \"40/s\""));
    let _hosts = [rig.run(), rig.run()];
    wait_for_shares(&rig, &[8, 8]);
    let began = Instant::now();
    spread(&rig, "echo", 100);
    rig.nats.wait_for_count("OUT", 100);
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[test]
fn an_outage_is_probed_once_for_all_partitions() {
    let mock = Mock::failing(503, None);
    let rig = Rig::new(&format!(
        "{BY_SUBJECT}\npartitions = 64\nconcurrency = 4\n{PATIENT_RETRIES}\n{}",
        mock.grant()
    ));
    let _host = rig.run();
    wait_for_shares(&rig, &[64]);
    let began = Instant::now();
    spread(&rig, &mock.call(), 500);
    rig.wait_until_blocked("p", "unavailable");
    wait_until("some probes", || mock.calls() >= 25);
    let (calls, probes) = (mock.calls(), began.elapsed().as_millis() as usize / 200);
    assert!(calls <= 8 + 4 + probes + 1, "{calls} calls, with time for {probes} probes");
    mock.recover();
    assert!(rig.nats.echoes(500).iter().all(|echo| echo["attempt"] == 1));
}

#[test]
fn partitions_share_one_budget_and_take_messages_of_any_size() {
    let rig = Rig::new(&format!("{BY_SUBJECT}\npartitions = 256\nconcurrency = 2"));
    let host = rig.run();
    wait_for_shares(&rig, &[256]);
    let large = format!("sleep 40; echo #{}", "x".repeat(1_000_000));
    (0..300).for_each(|key| rig.nats.publish(&format!("in.{key}"), large.clone()));
    let mut most = 0;
    wait_up_to(3 * PATIENCE, "every output", || {
        most = most.max(
            rig.status("p")["partitions"]
                .as_array()?
                .iter()
                .filter_map(|it| it["unacked"].as_u64())
                .sum(),
        );
        (rig.nats.count("OUT") == 300).then_some(())
    });
    assert!((1..=40).contains(&most), "{most} messages were held at once\n{}", host.log());
}

#[test]
fn the_rest_of_a_pack_counts_as_finished_and_stays_so_through_a_crash() {
    side_by_side(Version::BOTH, |version| {
        let settings = "partitions = 1\nack_wait = \"3s\"\nretry.initial_delay = \"5m\"";
        let rig = Rig::with_config(version, &config_of_p(&format!("{BY_SUBJECT}\n{settings}")));
        // It makes the streams. The backlog then reaches the copier all at once.
        rig.run().stop();
        let message = |number| match number % 50 {
            10 => ("in.stuck".into(), "retry".into()),
            _ => (format!("in.{}", number % 7), "mark; echo".into()),
        };
        rig.nats.publish_all((0..200).map(message));
        let mut first = rig.run();
        rig.nats.wait_for_count("OUT", 196);
        wait_until("the lag", || rig.status("p")["partitions"][0]["lag"] == 4);
        assert!(rig.nats.stream("CADDIS_QUEUE_p")["state"]["last_seq"].as_u64() < Some(100));
        first.kill();
        let second = rig.run();
        rig.nats.publish("in.0", "mark; echo");
        rig.nats.wait_for_count("OUT", 197);
        wait_until("the call's log line", || !second.marks().is_empty());
        assert_eq!(second.marks().len(), 1);
    });
}

#[test]
fn status_the_metrics_and_the_console_show_each_partitions_owner_and_lag() {
    let port = Port::reserve();
    let mut rig = Rig::new(&format!(
        "{BY_SUBJECT}\npartitions = 2\nretry.initial_delay = \"5m\"\n\
         [admin]\nlisten = \"127.0.0.1:{}\"\ntoken.env = \"TOKEN\"",
        port.number
    ));
    rig.project.environment.push(("TOKEN".into(), "correct-horse-battery-staple".into()));
    let _host = rig.run();
    let host = wait_for_shares(&rig, &[2]).into_keys().next().unwrap();
    rig.nats.publish_numbered("in.a", "retry", 7);
    let stuck = wait_for("the lag", || {
        rig.status("p")["partitions"].as_array()?.iter().find(|it| it["lag"] == 7).cloned()
    });
    assert_eq!(stuck["owner"], host);
    assert_eq!(rig.caddis("status").text().matches(&host).count(), 3);
    let get = |path: &str| {
        let bearer = "Authorization: Bearer correct-horse-battery-staple";
        request(port.number, &format!("GET {path}"), &[bearer], "").unwrap().text()
    };
    let labels = format!(r#"{{pipeline="p",partition="{}"}}"#, stuck["partition"]);
    assert_has(get("/metrics"), &format!("caddis_partition_lag_messages{labels} 7.0\n"));
    assert_has(get("/metrics"), &format!("caddis_partition_owned{labels} 1.0\n"));
    wait_until("the console's table", || {
        get("/pipelines/p").split_once("id=\"partitions\"").is_some_and(|(_, table)| {
            table.contains(&host) && table.contains("data-label=\"Lag\">7<")
        })
    });
}

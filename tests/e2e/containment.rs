//! A handler can hurt only its own message.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

/// Timeouts count processor time, which other tests compete for.
const PATIENCE: Duration = Duration::from_secs(240);

fn beside_a_healthy_pipeline(settings: &str) -> Rig {
    let pipelines = pipeline("p", settings) + &pipeline("healthy", "");
    Rig::with_config(Version::Newest, &format!("drain_timeout = \"5s\"\n{STREAMS}{pipelines}"))
}

#[test]
fn abuse_ends_with_its_cause_while_a_neighbour_flows_and_memory_stays_bounded() {
    let rig = beside_a_healthy_pipeline(
        "concurrency = 4\nlimits = { fuel = 1e18, timeout = \"1s\", memory = \"64MiB\" }\nretry.max_attempts = 1",
    );
    let (began, mut host) = (Instant::now(), rig.run());
    let abuses = BTreeMap::from([
        ("spin", "timeout"),
        ("sleep 600000", "timeout"),
        ("loop-on-import", "timeout"),
        ("flood-log", "timeout"),
        ("flood-stdout", "timeout"),
        ("flood-handles", "memory"),
        ("alloc 500", "memory"),
        ("recurse", "trap"),
        ("output out.a 2000000", "output"),
        ("output out.a 0 20000", "output"),
    ]);
    abuses.keys().for_each(|script| rig.nats.publish("in.p", *script));
    let (mut healthy, mut most_resident) = (0, 0);
    wait_up_to(PATIENCE, "every abuse to end", || {
        healthy += 20;
        rig.nats.publish_numbered("in.healthy", "echo", 20);
        rig.nats.wait_for_count("OUT", healthy);
        most_resident = most_resident.max(host.resident_mebibytes());
        (rig.nats.count("CADDIS_DLQ") == abuses.len()).then_some(())
    });
    for letter in rig.dead_letters(abuses.len()) {
        assert_eq!(
            letter["cause"],
            abuses[str::from_utf8(&rig.payload_of(&letter)).unwrap()],
            "{letter}"
        );
    }
    assert_eq!(rig.nats.wait_until_settled("IN", "healthy"), healthy as u64);
    assert!(host.is_running() && most_resident < 250, "{most_resident} MiB");
    rig.nats.publish("in.p", ["log flood"; 3_000].join(";"));
    rig.nats.wait_until_settled("IN", "p");
    assert_has(host.log(), "the handler logs too much");
    assert!((host.log().lines().count() as u64) < 1_100 + 100 * (began.elapsed().as_secs() + 1));
}

#[test]
fn spinners_on_every_thread_time_out_and_stop_nothing_else() {
    let rig = beside_a_healthy_pipeline(
        "concurrency = 64\nlimits = { fuel = 1e18, timeout = \"50ms\" }\nretry.skip_retries_on = [\"timeout\"]",
    );
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "spin", 5_000);
    rig.nats.publish_numbered("in.healthy", "echo", 500);
    assert_eq!(rig.nats.wait_until_settled("IN", "healthy"), 500);
    wait_up_to(PATIENCE, "the timeouts", || (rig.nats.count("CADDIS_DLQ") >= 64).then_some(()));
    assert!(
        rig.dead_letters(64)
            .iter()
            .all(|letter| letter["cause"] == "timeout" && letter["attempts"] == 1)
    );
    wait_until("the host's answer", || rig.status("p")["state"] == "running");
    host.stop();
}

/// Each call computes for a small part of its timeout, and all together for several timeouts. Each
/// also waits for a service or a bucket, whose answer comes while the cores are busy.
#[test]
fn waiting_for_a_core_is_nobodys_timeout() {
    let (mock, threads) = (Mock::start(), std::thread::available_parallelism().unwrap().get());
    let calls = (128 * threads).min(512);
    let rig = Rig::new(&format!(
        r#"{}concurrency = {calls}
        limits = {{ timeout = "1500ms", http_timeout = "1s" }}
        retry = {{ max_attempts = 1, max_unavailable_attempts = 1 }}
        allow.kv = ["b"]
        [buckets.b]"#,
        mock.grant()
    ));
    rig.run().stop();
    let url = format!("{}/ok", mock.origin());
    for wait in
        ["sleep 1; echo", "kv-put b k v", &format!("http {url}"), &format!("wasi-http {url}")]
    {
        let script = format!("compute 15; {wait}; compute 15");
        rig.nats.publish_numbered("in.p", &script, calls / 4);
    }
    let _host = rig.run();
    wait_up_to(PATIENCE, "the calls to end", || {
        (rig.nats.count("OUT") + rig.nats.count("CADDIS_DLQ") >= calls).then_some(())
    });
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (calls, 0));
    assert!(rig.nats.echoes(calls).iter().all(|echo| echo["attempt"] == 1));
    assert_eq!(mock.calls(), calls / 2);
}

/// Both pipelines do the same work in each call, so their counts show their shares of the CPU.
#[test]
fn time_is_shared_between_pipelines_and_not_between_calls() {
    let threads = std::thread::available_parallelism().unwrap().get();
    let settings = |calls: usize| {
        format!(
            "concurrency = {calls}\nlimits = {{ fuel = 2e7, timeout = \"5m\" }}\nretry.max_attempts = 1"
        )
    };
    let pipelines =
        pipeline("many", &settings(20 * threads)) + &pipeline("few", &settings(2 * threads));
    let rig = Rig::with_config(Version::Newest, &format!("{STREAMS}{pipelines}"));
    rig.run().stop();
    ["in.many", "in.few"]
        .iter()
        .for_each(|subject| rig.nats.publish_numbered(subject, "spin", 1_000 * threads));
    let mut host = rig.run();
    rig.nats.wait_for_count("CADDIS_DLQ", 200 * threads);
    host.kill();
    let [many, few] = ["many", "few"].map(|name| rig.status(name)["dead"].as_f64().unwrap());
    assert!(few / (many + few) > 0.3, "{few} calls against {many}");
}

#[test]
fn a_guests_log_is_attributed_and_cannot_forge_lines() {
    let rig = Rig::new("");
    let host = rig.run();
    rig.nats.publish("in.p", "log one\nERROR forged \x1b[2J; print two\rERROR forged; echo");
    let id = rig.nats.echoes(1)[0]["id"].as_str().unwrap().to_owned();
    let log = host.log();
    assert_has(&log, &format!(r#"handler: one\nERROR forged \u{{1b}}[2J pipeline="p" id={id}"#));
    assert_has(&log, &format!(r#"handler: two\rERROR forged pipeline="p" id={id}"#));
    assert!(!log.contains(['\x1b', '\r']));
}

#[test]
fn a_publish_loop_ends_at_the_hop_limit() {
    for (setting, hops) in [("", 64), ("limits.hops = 5", 5)] {
        let forward = |to: &str| {
            format!("allow.publish = [\"in.{to}\"]\nconfig.script = \"forward in.{to}\"\n{setting}")
        };
        let rig = Rig::with_config(
            Version::Newest,
            &(STREAMS.to_owned() + &pipeline("a", &forward("b")) + &pipeline("b", &forward("a"))),
        );
        let _host = rig.run();
        rig.nats.publish("in.a", "round and round");
        let letter = rig.dead_letters(1).remove(0);
        assert_eq!(
            (&letter["cause"], &letter["code"], rig.nats.count("IN")),
            (&json!("output"), &json!("hop-limit"), hops + 1)
        );
    }
}

#[test]
fn concurrency_bounds_the_calls_that_a_service_sees() {
    for instance in ["fresh", "reuse"] {
        let mock = Mock::start();
        let rig = beside_a_healthy_pipeline(&format!(
            "{}concurrency = 4\nack_wait = \"3s\"\ninstance = \"{instance}\"",
            mock.grant()
        ));
        let _host = rig.run();
        rig.nats.publish_numbered("in.p", &format!("http {}/slow?100", mock.origin()), 200);
        rig.nats.publish_numbered("in.healthy", "echo", 50);
        assert_eq!(rig.nats.wait_until_settled("IN", "healthy"), 50);
        assert!(rig.nats.echoes(250).iter().all(|echo| echo["attempt"] == 1));
        assert_eq!((mock.calls(), mock.seen.lock().most_at_once), (200, 4));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_host_runs_in_8_gib_of_address_space_and_512_mib_of_memory() {
    let pipelines: String =
        ["a", "b", "c", "d"].map(|name| pipeline(name, "subjects = []")).concat();
    let rig = Rig::with_config(Version::Newest, &format!("{STREAMS}{pipelines}"));
    let host = Process::spawn(rig.command("sh").args([
        "-c",
        "ulimit -v 8388608 && exec \"$0\" run",
        CADDIS,
    ]));
    rig.nats.publish_numbered("in.p", "alloc 1; sleep 1; echo", 500);
    let mut most_resident = 0;
    wait_until("every output", || {
        most_resident = most_resident.max(host.resident_mebibytes());
        rig.nats.count("OUT") >= 4 * 500
    });
    rig.nats.publish("in.p", "alloc 100; echo");
    rig.nats.wait_for_count("OUT", 4 * 501);
    assert!(most_resident < 512, "{most_resident} MiB");
    assert_lacks(host.log(), "WARN");
}

#[test]
fn a_deep_backlog_drains_while_its_neighbours_spin_without_end() {
    let endless = pipeline("spinners", "limits = { fuel = 1e15, timeout = \"1h\" }");
    let rig =
        Rig::with_config(Version::Newest, &format!("{STREAMS}{}{endless}", pipeline("p", "")));
    let _host = rig.run();
    rig.nats.publish_numbered("in.spinners", "spin", 16);
    rig.nats.publish_numbered("in.p", "ok", 5_000);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 5_000);
}

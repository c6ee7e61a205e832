//! The `[admin]` address, and logs as JSON.

use serde_json::Value;

use super::{get, with_admin};
use crate::support::*;

#[track_caller]
fn wait_for_lines(port: &Port, lines: &[&str]) -> String {
    wait_for(&format!("{lines:?}"), || {
        let text = get(port, "/metrics")?.1;
        lines.iter().all(|line| text.contains(&format!("caddis_{line}\n"))).then_some(text)
    })
}

#[test]
fn a_broker_outage_fails_readiness_and_not_liveness() {
    let (mut rig, port) = with_admin("");
    let wait_for_readiness = |status| {
        wait_until("readiness to change", || {
            get(&port, "/readyz").is_some_and(|answer| answer.0 == status)
        });
        assert_eq!(get(&port, "/healthz").unwrap().0, 200);
    };
    rig.server.stop();
    let _host = rig.spawn("run");
    wait_for_readiness(503);
    rig.server.resume();
    wait_for_readiness(200);
    rig.caddis("run").fails(1, &["cannot listen", "[admin]"]);
    rig.server.kill();
    wait_for_readiness(503);
    let text = wait_for_lines(&port, &[r#"blocked{pipeline="p",kind="broker"} 1.0"#]);
    assert_lacks(text, "caddis_backlog_messages{");
}

#[test]
fn a_host_is_not_ready_until_every_handler_and_secret_has_loaded() {
    let (rig, port) = with_admin("");
    let second = pipeline("q", "handler = \"q.wasm\"\nconfig.key.file = \"key\"");
    rig.write("config.toml", std::fs::read_to_string(rig.path("config.toml")).unwrap() + &second);
    let whole = std::fs::read(guest("unruly")).unwrap();
    rig.write("q.wasm", &whole[..whole.len() / 2]);
    let _host = rig.run();
    for (problem, file, content) in [("key", "key", &b"hunter2"[..]), ("q.wasm", "q.wasm", &whole)]
    {
        wait_until(problem, || rig.wait_until_blocked("q", "handler").contains(problem));
        wait_until("the other to run", || rig.status("p")["state"] == "running");
        let (status, why) = get(&port, "/readyz").unwrap();
        assert_eq!(status, 503);
        assert_has(why, "pipeline `q` cannot load");
        rig.write(file, content);
    }
    wait_until("readiness", || get(&port, "/readyz").unwrap().0 == 200);
}

#[test]
fn the_time_shown_against_the_timeout_leaves_out_waits_for_a_core() {
    let calls = 16 * std::thread::available_parallelism().unwrap().get().min(100);
    let (rig, port) = with_admin(&format!("concurrency = {calls}"));
    rig.caddis_with_input("publish in.p --lines", "compute 40\n".repeat(calls).as_bytes())
        .succeeded();
    let _host = rig.run();
    let time = |least_calls: usize| {
        wait_for("the calls", || {
            let usage = rig.status("p")["hosts"][0]["usage"].take();
            (usage["calls"].as_u64()? >= least_calls as u64).then(|| usage["seconds"].clone())
        })
    };
    let counted = time(calls)["sum"].as_f64().unwrap();
    let text = get(&port, "/metrics").unwrap().1;
    let prefix = "caddis_handler_duration_seconds_sum{pipeline=\"p\"} ";
    let wall: f64 = text.lines().find_map(|it| it.strip_prefix(prefix)).unwrap().parse().unwrap();
    assert!(counted > 0.0 && counted < wall / 2.0, "{counted} of {wall}");
    rig.nats.publish("in.p", "sleep 400");
    assert!(time(calls + 1)["most"].as_f64() >= Some(0.39));
}

#[test]
fn metrics_count_outcomes_and_what_waits() {
    let (rig, port) =
        with_admin("subjects = [\"in.>\"]\nmax_ack_pending = 20\nretry.initial_delay = \"5m\"");
    let _host = rig.run();
    rig.nats.publish_numbered("in.telltale", "echo", 3);
    rig.nats.publish_numbered("in.telltale", "reject telltale", 2);
    rig.nats.wait_until_settled("IN", "p");
    rig.nats.publish_numbered("in.p", "retry", 20);
    let text = wait_for_lines(
        &port,
        &[
            r#"messages_total{pipeline="p",outcome="handled",cause=""} 3"#,
            r#"messages_total{pipeline="p",outcome="dead_lettered",cause="reject"} 2"#,
            r#"messages_total{pipeline="p",outcome="retried",cause="retry"} 20"#,
            r#"outputs_total{pipeline="p"} 3"#,
            r#"handler_duration_seconds_count{pipeline="p"} 25"#,
            r#"backlog_messages{pipeline="p"} 0.0"#,
            r#"unacked_messages{pipeline="p"} 20.0"#,
            r#"dead_letters{pipeline="p"} 2.0"#,
            r#"blocked{pipeline="p",kind="max-ack-pending"} 1.0"#,
        ],
    );
    for name in [
        "oldest_message_age_seconds",
        "handler_fuel_sum",
        "handler_memory_bytes_sum",
        "queue_duration_seconds_sum",
    ] {
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(&format!("caddis_{name}{{pipeline=\"p\"}} ")));
        assert!(value.unwrap().parse::<f64>().unwrap() > 0.0, "{name}");
    }
    assert_lacks(text, "telltale");
}

#[test]
fn health_answers_while_every_core_spins() {
    let (rig, port) = with_admin("limits = { fuel = 9000000000000000, timeout = \"10m\" }");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; spin", 16);
    wait_until("all to spin", || host.marks().len() == 16);
    assert_eq!(
        ["/healthz", "/readyz", "/metrics", "/"].map(|path| get(&port, path).unwrap().0),
        [200, 200, 200, 404]
    );
}

#[test]
fn logs_are_json_on_request() {
    let rig = Rig::new("");
    let mut host = rig.spawn("run --log-format json");
    host.wait_for_log("running");
    rig.nats.publish("in.p", "log a \"quote\"\nand a line; reject no");
    host.wait_for_log("dead letter 1");
    host.stop();
    let lines: Vec<Value> =
        host.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["pipeline"] == "p" && line["cause"] == "reject"),
        "{lines:?}"
    );
}

//! What `deploy/` ships for Prometheus and Grafana, against the real programs.

use std::fs;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{get, with_admin};
use crate::support::*;

fn program(name: &str) -> String {
    let found = Command::new(format!("{ROOT}/scripts/prometheus")).arg(name).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    String::from_utf8(found.stdout).unwrap().trim().into()
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    let rules = format!("{ROOT}/tests/e2e/observing/alerts.yml");
    let result =
        Command::new(program("promtool")).args(["test", "rules", &rules]).output().unwrap();
    assert!(
        result.status.success(),
        "{}",
        String::from_utf8_lossy(&[result.stdout, result.stderr].concat())
    );
}

#[test]
fn the_scaling_query_leaves_out_a_paused_pipeline() {
    let example = fs::read_to_string(format!("{ROOT}/deploy/kubernetes.yml")).unwrap();
    let query = example.lines().find_map(|line| line.trim().strip_prefix("query: ")).unwrap();
    let series = [("backlog_messages", "900x2"), ("unacked_messages", "5x2"), ("paused", "0 1 1")]
        .map(|(name, values)| json!({ "series": format!("caddis_{name}{{pipeline=\"p\"}}"), "values": values }));
    let cases = [("0m", 905), ("1m", 0)].map(|(at, value)| {
        json!({ "expr": query, "eval_time": at, "exp_samples": [{ "labels": "{}", "value": value }] })
    });
    let project = Project::new("");
    let test = json!({ "interval": "1m", "input_series": series, "promql_expr_test": cases });
    project.write("test.yml", json!({ "tests": [test] }).to_string());
    let result =
        project.command(&program("promtool")).args(["test", "rules", "test.yml"]).output().unwrap();
    assert!(result.status.success(), "{result:?}");
}

#[test]
fn every_shipped_query_finds_data_from_a_running_host() {
    let read = |name: &str| fs::read_to_string(format!("{ROOT}/deploy/{name}")).unwrap();
    let dashboard: Value = serde_json::from_str(&read("grafana.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut queries: Vec<String> =
        targets.map(|target| target["expr"].as_str().unwrap().into()).collect();
    queries.extend(
        read("kubernetes.yml")
            .lines()
            .filter_map(|line| line.trim().strip_prefix("query: ").map(String::from)),
    );
    let alerts = read("alerts.yml");
    let words = alerts.split(|c: char| c != '_' && !c.is_alphanumeric());
    queries.extend(words.filter(|word| word.starts_with("caddis_")).map(String::from));
    assert!(queries.len() > 20);

    let settings = "timers.max_bytes = '64MiB'\n[cron.c]\nschedule = '0 3 1 1 *'\nsubject = 'in.c'";
    let ((rig, admin), port) = (with_admin(settings), Port::reserve());
    let webhook =
        "\n[ingress]\nlisten = '127.0.0.1:0'\n[webhooks.w]\nsubject = 'in.p'\nverify = 'none'";
    rig.write("config.toml", fs::read_to_string(rig.path("config.toml")).unwrap() + webhook);
    let _host = rig.run();
    let job = json!({ "job_name": "caddis", "static_configs": [{ "targets": [format!("127.0.0.1:{}", admin.number)] }] });
    rig.write(
        "prometheus.yml",
        json!({ "global": { "scrape_interval": "1s" }, "scrape_configs": [job] }).to_string(),
    );
    let _prometheus = Process::spawn(rig.command(&program("prometheus")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address=127.0.0.1:{}", port.number),
    ]));
    for query in queries {
        let query = query.replace("$pipeline", "p").replace("$__rate_interval", "1m");
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(&query, NON_ALPHANUMERIC));
        wait_for(&query, || {
            ["echo", "reject no"].into_iter().for_each(|script| rig.nats.publish("in.p", script));
            let answer: Value = serde_json::from_str(&get(&port, &path)?.1).ok()?;
            answer["data"]["result"][0]["value"][1]
                .as_str()?
                .parse()
                .ok()
                .filter(|value: &f64| value.is_finite())
        });
    }
}

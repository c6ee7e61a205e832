use serde_json::{Value, json};

use super::broker_state;
use crate::support::*;

pub fn invoke(project: &Project, options: &str, script: &str) -> (i32, Value) {
    let arguments = format!("invoke {} --json {options}", guest("unruly").display());
    let run = project.caddis_with_input(arguments.trim_end(), script.as_bytes());
    (run.code, serde_json::from_slice(&run.stdout).unwrap_or_else(|_| panic!("{}", run.all())))
}

#[test]
fn it_needs_no_config_and_no_broker() {
    let project = Project::new("");
    std::fs::remove_file(project.path("config.toml")).unwrap();
    project.write(
        "message",
        "log hello\x1b[2J; print aside; kv-put any k v; output out.a 3; header Kind first",
    );
    let text = project.caddis(&format!("invoke {} message", guest("unruly").display())).text();
    for part in [
        "info: hello\\u{1b}[2J",
        "info: aside",
        "any k v",
        "out.a xxx",
        "Kind: first",
        "verdict  ack",
        "fuel",
    ] {
        assert_has(&text, part);
    }
    let (_, result) = invoke(&project, "--subject a.b -H Who:me --attempt 3", "echo");
    let echo: Value =
        serde_json::from_str(result["outputs"][0]["payload"].as_str().unwrap()).unwrap();
    assert_eq!(
        (&echo["subject"], &echo["headers"], &echo["attempt"]),
        (&json!("a.b"), &json!([["Who", "me"]]), &json!(3))
    );
    assert!(
        ["fuel", "memory_bytes", "seconds"].iter().all(|cost| result[cost].as_f64() > Some(0.0))
    );
    project.caddis("invoke absent.wasm message").fails(2, &["absent.wasm does not exist"]);
}

#[test]
fn it_applies_the_pipelines_limits_grants_and_retries() {
    let settings = "limits = { timeout = \"300ms\", fuel = 50_000_000 }\nconfig.secret.env = \"KEY\"\nretry.skip_retries_on = [\"timeout\"]";
    let project = Project::new(&pipeline("p", settings)).with("KEY", "hunter2");
    for (options, script, outcome, verdict) in [
        ("", "sleep 100000", "timeout", "dead-letter"),
        ("", "spin", "fuel", "retry"),
        ("", "output elsewhere", "output", "retry"),
        ("", "unavailable", "unavailable", "pause"),
        ("--attempt 10", "retry", "retry", "dead-letter"),
        ("", "log SECRET; reject SECRET", "reject", "dead-letter"),
    ] {
        let (code, result) = invoke(&project, options, script);
        assert_eq!(
            (code, &result["outcome"], &result["verdict"]),
            (1, &json!(outcome), &json!(verdict)),
            "{result}"
        );
        assert_lacks(result, "hunter2");
    }
    project.write("config.toml", pipeline("p", "") + &pipeline("q", ""));
    project.caddis(&format!("invoke {}", guest("unruly").display())).fails(2, &["--pipeline"]);
    assert_eq!(invoke(&project, "--pipeline q", "ok").0, 0);
}

#[test]
fn it_sends_http_only_when_asked() {
    let mock = Mock::start();
    let (project, script) =
        (Project::new(&pipeline("p", &mock.grant())), format!("http {}/ok", mock.origin()));
    assert_eq!(
        (&invoke(&project, "", &script).1["outcome"], mock.calls()),
        (&json!("unavailable"), 0)
    );
    let last_attempt = format!("http-or-retry {}/ok", mock.origin());
    let (code, result) = invoke(&project, "--attempt 10", &last_attempt);
    assert_eq!((code, &result["verdict"]), (1, &json!("stopped")));
    assert_eq!(result["stopped_at"], format!("GET {}/ok", mock.origin()));
    assert_eq!((invoke(&project, "--http", &script).0, mock.calls()), (0, 1));
}

#[test]
fn a_dead_letter_is_reproduced_with_no_side_effects() {
    let settings = "allow.kv = [\"b\"]\nretry.max_attempts = 1\nconfig.secret = \"from the config\"\n[buckets.b]";
    let rig = Rig::new(settings);
    let mut host = rig.run();
    rig.nats.publish("in.p", "mark; kv-count b n; panic SECRET");
    let letter = rig.dead_letters(1).remove(0);
    host.stop();
    let before = broker_state(&rig);
    // The real bucket holds 1.
    let id = letter["id"].as_str().unwrap();
    rig.caddis("invoke --dlq 1")
        .fails(1, &["trap [panic]: from the config", "explode", "b n 2", id, "dead-letter"]);
    let other = rig.caddis(&format!("invoke --dlq 1 {}", guest("price").display()));
    other.fails(1, &["it failed in handler", "invalid-json"]);
    rig.caddis("invoke --dlq 7").fails(1, &["there is no dead letter 7"]);
    assert_eq!(broker_state(&rig), before);
}

/// The unruly guest as it was built for 0.1.0. It must never be built again.
#[test]
fn a_component_built_for_the_first_release_still_runs() {
    let mock = Mock::start();
    let handler = format!(
        "handler = \"{ROOT}/tests/stored/component-0.1.0.wasm\"\nallow.kv = [\"b\"]\nconfig.out = \"out.kept\"\n{}",
        mock.grant()
    );
    for batch in ["", "batch.size = 2"] {
        let rig = Rig::new(&format!("{handler}{batch}\n[buckets.b]"));
        let host = rig.run();
        rig.nats.publish(
            "in.p",
            format!(
                "log kept; kv-count b n; kv-delete b n; http {0}/ok; wasi-http {0}/ok",
                mock.origin()
            ),
        );
        rig.nats.publish("in.p", "reject no");
        let results: Vec<Value> =
            rig.nats.echoes(4).iter().map(|echo| echo["result"].clone()).collect();
        assert_eq!(json!(results), json!([1, null, [200, "POST ping"], [200, "POST ping"]]));
        assert_eq!(
            (rig.nats.read("OUT")[0].subject.as_str(), &rig.dead_letters(1)[0]["code"]),
            ("out.kept", &json!("asked"))
        );
        assert_has(host.log(), "handler: kept");
    }
}

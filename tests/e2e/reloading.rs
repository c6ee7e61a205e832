//! SIGHUP: new handlers and settings, with no lost message and no spent attempt.

use std::fs;

use serde_json::json;

use crate::support::*;

/// The unruly guest with another digest: an empty custom section is added.
fn second_version(rig: &Rig) -> &'static str {
    rig.write(
        "second.wasm",
        [fs::read(guest("unruly")).unwrap(), b"\0\x02\x01v".to_vec()].concat(),
    );
    "handler = \"second.wasm\""
}

#[test]
fn reloads_under_load_lose_nothing_and_spend_no_attempt() {
    for kind in [
        "",
        "order = { key = \"subject\" }",
        "ack = \"all\"",
        "mode = \"ephemeral\"",
        "dedupe.key = \"id\"",
    ] {
        let rig = Rig::new(kind);
        let (host, second) = (rig.run(), second_version(&rig));
        let changes = [
            "concurrency = 2",
            second,
            "instance = \"reuse\"\nack_wait = \"9s\"",
            "batch.size = 7",
            "rate_per_host = \"900/s\"",
            "concurrency = 40",
        ];
        for (round, change) in changes.iter().enumerate() {
            // The first is in a call while the host reloads.
            rig.nats.publish("in.p", "mark; sleep 700; echo");
            rig.nats.publish_numbered("in.p", "sleep 3; echo", 149);
            wait_until("the slow call", || host.marks().len() > round);
            let settings = format!("{kind}\n{change}\nconfig.out = \"out.v{round}\"");
            assert_has(rig.reload(&host, &config_of_p(&settings)), "reloaded 1 pipeline");
        }
        rig.nats.publish("in.p", "echo");
        let echoes = rig.nats.echoes(901);
        assert_eq!(echoes.len(), 901, "{kind}");
        assert!(echoes.iter().all(|echo| echo["attempt"] == 1), "{kind}");
        assert!(rig.nats.read("OUT").iter().any(|output| output.subject.as_str() == "out.v5"));
        assert!(!kind.contains("order") || echoes.is_sorted_by_key(|echo| echo["seq"].as_u64()));
        assert_lacks(host.log(), "changed elsewhere");
    }
}

#[test]
fn messages_held_in_an_outage_go_to_the_mended_handler_on_their_first_attempt() {
    let rig = Rig::new("retry.initial_delay = \"100ms\"");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "unavailable", 30);
    rig.wait_until_blocked("p", "unavailable");
    rig.reload(&host, &config_of_p("config.script = \"echo\""));
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (30, 30));
}

#[test]
fn a_lower_concurrency_holds_through_the_change() {
    let mock = Mock::start();
    let limited = |most: usize| format!("concurrency = {most}\n{}", mock.grant());
    let rig = Rig::new(&limited(4));
    let (host, script) = (rig.run(), format!("http {}/slow?100", mock.origin()));
    rig.nats.publish_numbered("in.p", &script, 40);
    rig.reload(&host, &config_of_p(&limited(4)));
    rig.reload(&host, &config_of_p(&limited(2)));
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(std::mem::take(&mut mock.seen.lock().most_at_once), 4);
    rig.nats.publish_numbered("in.p", &script, 10);
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), mock.seen.lock().most_at_once), (50, 2));
}

#[test]
fn pipelines_come_go_and_change_their_pattern() {
    let rig = Rig::new("");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "sleep 20; echo", 200);
    rig.reload(
        &host,
        &(config_of_p("order = { key = \"id\" }\nmax_ack_pending = 500") + &pipeline("q", "")),
    );
    rig.nats.publish_numbered("in.q", "sleep 20; echo", 200);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 200);
    wait_until("the consumer to change", || {
        rig.nats.consumer("IN", "p")["config"]["max_ack_pending"] == 500
    });

    rig.nats.publish_numbered("in.q", "sleep 50; echo", 200);
    rig.reload(&host, &config_of_p(""));
    wait_until("q to finish what it holds", || {
        rig.nats.consumer("IN", "q")["num_ack_pending"] == 0
    });
    rig.write("config.toml", config_of_p("") + &pipeline("q", ""));
    assert_eq!(rig.status("q")["state"], "stopped");
    rig.reload(&host, &(config_of_p("") + &pipeline("q", "")));
    assert_eq!((rig.nats.wait_until_settled("IN", "q"), rig.nats.count("OUT")), (400, 600));
}

#[test]
fn a_bad_reload_keeps_the_running_version_and_shows_in_status() {
    let rig = Rig::new("");
    let host = rig.run();
    rig.write("junk.wasm", "junk");
    rig.nats.create_stream(json!({ "name": "FOREIGN", "subjects": ["elsewhere"] }));
    let digest = rig.status("p")["hosts"][0]["handler_digest"].clone();
    let changed = "config.script = \"reject changed\"";
    let bad = [
        (config_of_p(&format!("{changed}\nhandler = \"junk.wasm\"")), "is not WebAssembly"),
        (config_of_p(changed) + &pipeline("q", "handler = \"absent.wasm\""), "does not exist"),
        (config_of_p(&format!("{changed}\nconfig.key.env = \"UNSET\"")), "UNSET is not set"),
        (config_of_p(&format!("{changed}\nack = \"all\"")), "ack"),
        (config_of_p(&format!("{changed}\nstream = \"INN\"")), "stream INN does not exist"),
        (config_of_p(changed) + "[streams.TWIN]\nsubjects = [\"elsewhere\"]", "overlap"),
        (config_of_p(changed) + "[admin]", "restart the host"),
        (String::new(), "has no pipeline"),
        (config_of_p(&format!("{changed}\nconcurency = 1")), "did you mean `concurrency`"),
        (config_of_p(changed) + "[[[", "config.toml:"),
    ];
    for (round, (config, reason)) in bad.iter().enumerate() {
        assert_has(rig.reload(&host, config), reason);
        let shown = rig.caddis("status --json");
        let status: serde_json::Value =
            serde_json::from_slice(shown.stdout.split(|byte| *byte == b'\n').next().unwrap())
                .unwrap();
        assert_has(&status["detail"], reason);
        assert_eq!(
            (&status["state"], &status["hosts"][0]["handler_digest"]),
            (&json!("running"), &digest)
        );
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_for_count("OUT", round + 1);
    }
    rig.reload(&host, &config_of_p(second_version(&rig)));
    wait_until("the new handler", || rig.status("p")["hosts"][0]["handler_digest"] != digest);
    assert_eq!(rig.status("p")["detail"], "");
}

#[test]
fn a_stream_that_was_edited_by_hand_refuses_the_reload_and_stops_nothing() {
    let rig = Rig::new("");
    let host = rig.run();
    rig.nats.edit_stream("OUT", "subjects", json!(["out.>", "more.>"]));
    assert_has(rig.reload(&host, &config_of_p("")), "reload failed");
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
}

#[test]
fn outputs_with_nowhere_to_go_are_made_again_by_the_mended_version() {
    let rig = Rig::new("allow.publish = [\"uot.>\"]\nconfig.out = \"uot.a\"");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "echo", 5);
    rig.wait_until_blocked("p", "missing");
    rig.reload(&host, &config_of_p(""));
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (5, 5));
}

#[test]
fn a_shorter_ack_wait_lets_no_lease_lapse() {
    let rig = Rig::new("ack_wait = \"5m\"");
    let host = rig.run();
    rig.nats.publish("in.p", "sleep 9000");
    rig.nats.publish("in.p", "sleep 4000; echo");
    rig.nats.wait_for_count("OUT", 1);
    rig.reload(&host, &config_of_p("ack_wait = \"3s\""));
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 2);
    assert_eq!(rig.nats.consumer("IN", "p")["config"]["ack_wait"], 3_000_000_000_u64);
}

#[test]
fn a_pipeline_that_never_loaded_holds_up_no_reload() {
    let broken = pipeline("q", "handler = \"absent.wasm\"");
    let rig = Rig::with_config(Version::Newest, &(config_of_p("") + &broken));
    let host = rig.run();
    assert_has(rig.reload(&host, &(config_of_p("concurrency = 3") + &broken)), "reloaded");
    rig.wait_until_blocked("q", "handler");
    rig.reload(&host, &(config_of_p("") + &pipeline("q", "")));
    rig.nats.publish("in.q", "echo");
    rig.nats.wait_for_count("OUT", 1);
}

#[test]
#[cfg(target_os = "linux")]
fn a_hundred_reloads_leak_nothing() {
    let port = Port::reserve();
    let admin = format!("\n[admin]\nlisten = \"127.0.0.1:{}\"", port.number);
    let rig = Rig::new(&admin);
    let (host, second) = (rig.run(), second_version(&rig));
    let churn = |rounds: std::ops::Range<usize>| {
        for round in rounds {
            let config = if round % 2 == 0 {
                config_of_p(second) + &pipeline("q", "")
            } else {
                config_of_p("instance = \"reuse\"")
            };
            assert_has(rig.reload(&host, &(config + &admin)), "reloaded");
            rig.nats.publish_numbered("in.p", "ok", 20);
        }
        rig.nats.wait_until_settled("IN", "p");
    };
    // An instance pool that stayed would show here long before it showed as resident memory.
    let reserved_gibibytes = || host.memory_figure("vsz") >> 10;
    churn(0..20);
    let before = (host.resident_mebibytes(), reserved_gibibytes());
    let open_files = || fs::read_dir(format!("/proc/{}/fd", host.id())).unwrap().count();
    let files_before = open_files();
    churn(20..120);
    wait_until("the old connections to close", || open_files() <= files_before + 2);
    assert_lacks(request(port.number, "GET /metrics", &[], "").unwrap().text(), "pipeline=\"q\"");
    wait_until("the old pools to go", || reserved_gibibytes() <= before.1 + 4);
    assert!(
        host.resident_mebibytes() < before.0 + 16,
        "{} to {} MiB",
        before.0,
        host.resident_mebibytes()
    );
}

#[test]
fn status_says_when_hosts_run_different_settings_or_secrets() {
    const SECRET: &str = "config.key.file = \"key\"\nmode = \"ephemeral\"";
    let rig = Rig::new(SECRET);
    rig.write("key", "first");
    let hosts = [rig.run(), rig.run()];
    let wait_for_difference = |is_wanted: bool| {
        wait_until("the note to come or go", || {
            let status = rig.status("p");
            let hosts = status["hosts"].as_array().unwrap();
            hosts.iter().filter(|host| host["state"] == "running").count() == 2
                && status["detail"].to_string().contains("different settings") == is_wanted
        });
    };
    wait_for_difference(false);
    for (secret, settings) in [("second", ""), ("second", "limits.timeout = \"9s\"")] {
        rig.write("key", secret);
        for (host, differs) in hosts.iter().zip([true, false]) {
            rig.reload(host, &config_of_p(&format!("{SECRET}\n{settings}")));
            wait_for_difference(differs);
        }
    }
}

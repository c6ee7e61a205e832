//! One call at a time, with no broker: each abuse ends with the right cause.

use std::thread;
use std::time::Duration;

use caddis::model::{Cause, Outcome, Route};
use serde_json::json;

use crate::support::*;

const ENDLESS: &str = "limits = { fuel = 1e18, timeout = \"300ms\" }\n";

#[test]
fn every_way_of_taking_too_long_is_a_timeout() {
    let mock = Mock::start();
    let mut sandbox = Sandbox::new(&format!("{ENDLESS}{}", mock.grant()));
    let hang = format!("{}/hang", mock.origin());
    for script in [
        "spin",
        "sleep 600000",
        "loop-on-import",
        "flood-log",
        "flood-stdout",
        &format!("http {hang}"),
        &format!("wasi-http {hang}"),
        &format!("wasi-http-unread {}/ok; sleep 600000", mock.origin()),
    ] {
        let failure = sandbox.failure(script);
        assert_eq!(failure.cause, Cause::Timeout, "{script}: {}", failure.reason);
        assert!(failure.guest_output.len() < 5_000, "{script}");
    }
    sandbox.outputs("echo");
}

#[test]
fn an_answer_that_comes_while_every_guest_thread_is_busy_is_in_time() {
    for verb in ["http", "wasi-http"] {
        let mock = Mock::start();
        let limits = "limits = { timeout = \"1500ms\", http_timeout = \"1500ms\" }";
        let mut sandbox = Sandbox::new(&format!("{}{limits}", mock.grant()));
        let guests = sandbox.guests.clone();
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("the request", || mock.calls() == 1);
                for _ in 0..thread::available_parallelism().unwrap().get() {
                    guests.spawn(async { thread::sleep(Duration::from_secs(2)) });
                }
            });
            let echo = sandbox.echo(&format!("{verb} {}/slow?200; sleep 1", mock.origin()));
            assert_eq!(echo["result"], json!([200, "late"]));
        });
    }
}

#[test]
fn every_way_of_taking_too_much_has_its_cause() {
    let mut sandbox = Sandbox::new("limits.fuel = 2e9");
    for (script, cause, reason) in [
        ("spin", Cause::Fuel, "fuel"),
        ("alloc 129", Cause::Memory, "limit of 128.0 MiB"),
        ("flood-handles", Cause::Memory, "too many handles"),
        ("log-megabytes 33", Cause::Memory, "one call to the host"),
        ("long-authority", Cause::Trap, "longer than 1 KiB"),
        ("recurse", Cause::Trap, "call stack exhausted"),
        ("random 100000", Cause::Trap, "exceeds"),
        ("output out.a 1048502", Cause::Output, "takes 1048577 bytes"),
        ("output out.a 1000000 40", Cause::Output, "more data than one call may"),
        ("output out.a 0 10001", Cause::Output, "10001 outputs"),
    ] {
        let failure = sandbox.failure(script);
        assert_eq!(failure.cause, cause, "{script}: {}", failure.reason);
        assert_has(failure.reason, reason);
    }
    assert_eq!(sandbox.outputs("alloc 100; log-megabytes 8; output out.a 0 10000").len(), 10_000);
}

#[test]
fn a_panic_keeps_the_start_of_a_long_text() {
    let failure = Sandbox::new("").failure(&format!("panic first\nsecond {}", "x".repeat(50_000)));
    assert!(
        failure.reason.starts_with("first\nsecond xxx") && failure.reason.len() < 2_100,
        "{}",
        failure.reason
    );
    assert_has(&failure.backtrace, "panicked at tests/guest/src/lib.rs:");
    assert_has(&failure.backtrace, " 0: unruly::explode");
}

#[test]
fn no_grant_reaches_reserved_subjects_or_breaks_the_protocol() {
    let mut sandbox = Sandbox::new("allow.publish = [\">\"]\n[nats]\ninbox_prefix = \"replies\"");
    for subject in [
        "$JS.API.STREAM.DELETE.IN",
        "$KV.b.k",
        "_INBOX.a",
        "replies.a",
        "caddis.dlq.p",
        "caddis.status.ask",
    ] {
        assert_eq!(sandbox.failure(&format!("echo; output {subject}")).code, "denied", "{subject}");
    }
    let (long_subject, long_header) =
        (format!("output {}", "a".repeat(5_000)), format!("echo; header A {}", "a".repeat(70_000)));
    for script in [
        "output",
        "output a.*",
        "output a..b",
        "output a\r\nPUB",
        &long_subject,
        "echo; header A:B c",
        "echo; header A b\rc",
        &long_header,
    ] {
        assert_eq!(sandbox.failure(script).cause, Cause::Output, "{script:.40}");
    }
}

#[test]
fn the_host_alone_sets_steering_headers() {
    let mut sandbox = Sandbox::new("allow.publish_core = [\"live\"]");
    let writes = sandbox.outputs("output live; echo; header Nats-Rollup all; header caddis-hops 0; header nats-msg-id x; header Mine 1");
    assert_eq!(
        writes.iter().map(|write| write.route).collect::<Vec<_>>(),
        [Route::Stored, Route::Core]
    );
    let names: Vec<&str> = writes[0].headers.iter().map(|header| &*header.name).collect();
    assert_eq!((names, writes[0].stamp.unwrap().hops), (vec!["Mine"], 1));
}

#[test]
fn a_guest_has_no_files_environment_or_sockets() {
    let mock = Mock::start();
    let result = &Sandbox::new(&mock.grant())
        .echo(&format!("ambient {ROOT}/Cargo.toml 127.0.0.1:{}", mock.port.number))["result"];
    assert_eq!(
        result,
        &json!({ "environment": 0, "arguments": 0, "file": false, "tcp": false, "udp": false, "lookup": false })
    );
    assert!(mock.seen.lock().peers.is_empty());
}

#[test]
fn an_instance_is_fresh_unless_reused_and_never_survives_a_trap() {
    let mut fresh = Sandbox::new("");
    assert_eq!([1, 2].map(|_| fresh.echo("echo")["calls"].clone()), [1, 1]);

    let mut reused = Sandbox::new("instance = \"reuse\"\nlimits.fuel = 1e8");
    reused.failure("retry");
    assert_eq!([1, 2].map(|_| reused.echo("echo")["calls"].clone()), [2, 3]);
    for script in ["panic now", "spin", "exit"] {
        reused.failure(script);
        assert_eq!(reused.echo("echo")["calls"], 1, "{script}");
    }
}

#[test]
fn a_reused_instance_is_recycled_and_charges_nobody_for_leaks() {
    let mut sandbox = Sandbox::new("instance = \"reuse\"\nlimits.memory = \"32MiB\"");
    let most_calls = (0..60).map(|_| sandbox.echo("leak 1; echo")["calls"].as_u64().unwrap()).max();
    assert!((5..=12).contains(&most_calls.unwrap()), "{most_calls:?}");

    sandbox.failure("panic now");
    sandbox.outputs("leak 20");
    assert_eq!(sandbox.echo("alloc 20; echo")["calls"], 1);
    assert_eq!(sandbox.failure("alloc 40").cause, Cause::Memory);
}

#[test]
fn a_failure_after_the_hosts_own_kv_let_it_down_is_an_outage() {
    let mut sandbox = Sandbox::new(&format!(
        "{ENDLESS}allow.kv = [\"down\", \"hung\"]\n[buckets.down]\n[buckets.hung]"
    ));
    for script in ["kv-get down k", "kv-get-or-panic down k", "kv-get hung k"] {
        assert!(matches!(sandbox.run(script), Outcome::Unavailable(_)), "{script}");
    }
    assert_eq!(sandbox.failure("panic now").cause, Cause::Trap);
}

/// An instance that has been reset thousands of times still has its clock and its limits.
#[test]
fn limits_hold_after_thousands_of_quick_calls() {
    let rig = Rig::new(
        "limits = { timeout = \"2s\", fuel = 1e15 }\nretry.max_attempts = 1\nconcurrency = 2",
    );
    rig.run().stop();
    rig.nats.publish_numbered("in.p", "ok", 5_000);
    rig.nats.publish("in.p", "spin");
    let _host = rig.run();
    assert_eq!(rig.dead_letters(1)[0]["cause"], "timeout");
}

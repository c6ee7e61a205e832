//! A service that handlers need is down. The ledger's simulations cover the long outages.

use std::collections::HashSet;
use std::time::Duration;

use crate::support::*;

#[test]
fn an_outage_spends_no_attempt_and_starts_no_stampede() {
    let mock = Mock::start();
    let rig = Rig::new(&format!(
        "{}retry = {{ max_attempts = 1, initial_delay = \"200ms\", jitter = 0.0 }}\nack_wait = \"2s\"",
        mock.grant()
    ));
    let _host = rig.run();
    mock.seen.lock().outage = Some((503, None));
    rig.nats.publish_numbered("in.p", &format!("http {}/ok", mock.origin()), 300);
    assert_has(rig.wait_until_blocked("p", "unavailable"), "503");
    let last_gap = || match &mock.seen.lock().requests[..] {
        [.., (before, ..), (last, ..)] => *last - *before,
        _ => Duration::ZERO,
    };
    wait_until("the probes to slow down", || last_gap() > Duration::from_millis(1_500));
    assert!(mock.calls() <= 16 + 7, "{} calls", mock.calls());

    mock.seen.lock().outage = None;
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 300);
    assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (300, 0));
}

/// A pause would last for longer than a test waits.
const SLOW_PROBES: &str = "retry = { initial_delay = \"5m\", jitter = 0.0 }";

/// Sends healthy messages, which no pause may hold up.
#[track_caller]
fn assert_others_flow(rig: &Rig) {
    let outputs = rig.nats.count("OUT") + 20;
    rig.nats.publish_numbered("in.p", "echo", 20);
    wait_up_to(PROMPTLY, "the healthy messages", || {
        (rig.nats.count("OUT") >= outputs).then_some(())
    });
}

#[test]
fn retry_after_holds_back_its_own_message_and_no_probe_with_another() {
    let mock = Mock::failing(429, Some(280));
    let rig = Rig::new(&format!("{}concurrency = 1\nretry.initial_delay = \"10ms\"", mock.grant()));
    let host = rig.run();
    rig.nats.publish_numbered("in.p", &format!("mark; {}", mock.call()), 12);
    wait_until("a call for each", || mock.calls() >= 12);
    assert_others_flow(&rig);
    let tried: HashSet<_> = host.marks().iter().map(|mark| mark["seq"].as_u64()).collect();
    assert_eq!((tried.len(), mock.calls()), (12, 12));
}

#[test]
fn a_message_runs_again_when_its_retry_after_is_over() {
    let mock = Mock::failing(429, Some(2));
    let rig = Rig::new(&format!("{}retry.initial_delay = \"10ms\"", mock.grant()));
    let _host = rig.run();
    rig.nats.publish("in.p", mock.call());
    wait_until("two calls", || mock.calls() >= 2);
    let requests = &mock.seen.lock().requests;
    assert!(requests[1].0 - requests[0].0 >= Duration::from_secs(2));
}

#[test]
fn a_destination_that_asks_for_long_waits_does_not_delay_a_healthy_one() {
    let mock = Mock::failing(429, Some(280));
    let rig = Rig::new(&format!("{}{SLOW_PROBES}", mock.grant()));
    let _host = rig.run();
    for round in 1..=4 {
        rig.nats.publish_numbered("in.p", &mock.call(), 3);
        wait_until("a call for each", || mock.calls() >= 3 * round);
        assert_others_flow(&rig);
    }
    assert_eq!(mock.calls(), 12);
}

#[test]
fn seven_unavailable_messages_pause_nothing() {
    let rig = Rig::new(SLOW_PROBES);
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; sleep 200; unavailable", 7);
    wait_until("their calls", || host.marks().len() >= 7);
    rig.wait_until_blocked("p", "unavailable");
    assert_others_flow(&rig);
}

#[test]
fn the_eighth_unavailable_message_pauses_the_pipeline() {
    let rig = Rig::new(&format!("concurrency = 1\n{SLOW_PROBES}"));
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; unavailable", 40);
    wait_up_to(PROMPTLY, "eight calls", || (host.marks().len() >= 8).then_some(()));
    rig.wait_until_blocked("p", "unavailable");
    // The first probe may go at once.
    assert!(host.marks().len() <= 9, "{} calls", host.marks().len());
}

#[test]
fn the_success_of_a_call_that_began_before_the_pause_ends_it() {
    let rig = Rig::new(SLOW_PROBES);
    let _host = rig.run();
    let scripts = ["sleep 3000; echo"].into_iter().chain(["unavailable 280000"; 10]);
    rig.nats.publish_all(scripts.map(|script| ("in.p".into(), script.into())));
    rig.nats.wait_for_count("OUT", 1);
    assert_others_flow(&rig);
}

#[test]
fn one_message_that_is_always_unavailable_blocks_nobody() {
    let rig = Rig::new(
        "concurrency = 1\nretry = { max_unavailable_attempts = 3, initial_delay = \"100ms\", max_attempts = 1 }",
    );
    let _host = rig.run();
    rig.nats.publish("in.p", "unavailable");
    let mut healthy = 0;
    while rig.nats.count("CADDIS_DLQ") == 0 {
        healthy += 1;
        assert!(healthy < 2_000, "it is never dead-lettered");
        rig.nats.publish("in.p", "sleep 10; echo");
        rig.nats.wait_for_count("OUT", healthy);
    }
    let letter = rig.dead_letters(1).remove(0);
    assert_eq!((letter["cause"].as_str(), letter["attempts"].as_u64()), (Some("retry"), Some(3)));
}

#[test]
fn a_handlers_own_delay_replaces_the_backoff_while_others_flow() {
    let mut mock = Mock::stopped();
    let rig = Rig::new(&format!("{}retry.initial_delay = \"100ms\"", mock.grant()));
    let host = rig.run();
    rig.nats.publish("in.p", format!("mark; http-or-retry {}/ok 5000", mock.origin()));
    host.wait_for_log("retrying in 5s");
    mock.serve(None);
    rig.nats.publish("in.p", "echo");
    let echoes = rig.nats.echoes(2);
    assert_eq!([&echoes[0]["seq"], &echoes[1]["seq"], &echoes[1]["attempt"]], [2, 1, 2]);
    let times: Vec<f64> = host.marks().iter().map(|mark| mark["at"].as_f64().unwrap()).collect();
    assert!(times[1] - times[0] > 4.9, "{times:?}");
}

#[test]
fn draining_does_not_wait_out_an_outage() {
    let rig = Rig::with_config(
        Version::Newest,
        &format!("drain_timeout = \"10m\"\n{STREAMS}{}", pipeline("p", "")),
    );
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "unavailable", 50);
    rig.wait_until_blocked("p", "unavailable");
    host.stop();
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_message_that_asks_for_a_long_wait_waits_alone() {
    let rig = Rig::new("concurrency = 1");
    let host = rig.run();
    rig.nats.publish("in.p", "mark; unavailable 280000");
    rig.wait_until_blocked("p", "unavailable");
    rig.nats.publish_numbered("in.p", "echo", 20);
    rig.nats.wait_for_count("OUT", 20);
    assert_eq!((host.marks().len(), &rig.status("p")["state"]), (1, &"running".into()));
}

#[test]
fn plain_http_needs_no_certificates_on_the_machine() {
    let mock = Mock::start();
    let mut rig = Rig::new(&mock.grant());
    rig.write("none.pem", "");
    rig.project.environment.extend(
        [("SSL_CERT_FILE", "none.pem"), ("SSL_CERT_DIR", ".")].map(|(k, v)| (k.into(), v.into())),
    );
    let _host = rig.run();
    rig.nats.publish("in.p", format!("http {}/ok", mock.origin()));
    assert_eq!(rig.nats.echoes(1)[0]["result"][0], 200);
}

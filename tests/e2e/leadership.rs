//! Where one host is active: when it keeps the leader lease, when it gives way, and what it may
//! still do after losing it.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::*;

const ORDERED: &str = "subjects = []\norder.key = \"subject\"";

fn standby(rig: &Rig) -> Process {
    let host = rig.run();
    host.wait_for_log("standing by");
    host
}

#[test]
fn calls_that_were_frozen_past_the_lease_send_and_write_nothing() {
    assert!((0..4).any(|_| freeze_calls().is_some()), "the calls woke before each freeze");
}

/// `None` if the freeze came too late to show anything.
fn freeze_calls() -> Option<()> {
    const SLEEP: Duration = Duration::from_secs(2);
    let mock = Mock::start();
    // With so short a window, a stale output would be stored.
    let streams = "streams.IN.subjects = [\"in.>\"]\nbuckets.b = {}\n\
                   streams.OUT = { subjects = [\"out.>\"], duplicate_window = \"100ms\" }";
    // The calls use up the pull, so that no redelivery goes to the frozen host.
    let settings = format!(
        "{ORDERED}\nconcurrency = 8\nack_wait = \"2s\"\nallow.kv = [\"b\"]\n{}",
        mock.grant()
    );
    let rig = Rig::with_config(Version::Newest, &format!("{streams}{}", pipeline("p", &settings)));
    let mut frozen = rig.run();
    frozen.wait_for_log("now the active one");
    let _next = standby(&rig);
    let effects =
        [&mock.call(), &format!("wasi-http {}/ok", mock.origin()), "kv-put b k v", "echo"];
    let script = |key: usize| format!("mark; sleep {}; {}", SLEEP.as_millis(), effects[key % 4]);
    let last = |stream| rig.nats.stream(stream)["state"]["last_seq"].as_u64().unwrap();
    let requests_writes_and_outputs = || (mock.calls(), last("KV_b"), last("OUT"));
    let earliest_waking = Instant::now() + SLEEP;
    rig.nats.publish_all((0..8).map(|key| (format!("in.{key}"), script(key).into())));
    wait_until("every call to be asleep", || frozen.marks().len() >= 8);
    frozen.signal(Signal::STOP);
    if Instant::now() >= earliest_waking || requests_writes_and_outputs() != (0, 0, 0) {
        return None;
    }
    rig.nats.wait_until_settled("IN", "p");

    let before = requests_writes_and_outputs();
    frozen.signal(Signal::CONT);
    frozen.wait_for_log("standing by");
    frozen.stop();
    assert_eq!(requests_writes_and_outputs(), before);
    Some(())
}

#[test]
fn a_host_that_is_cut_off_past_its_lease_ends_its_calls() {
    let mock = Mock::start();
    let rig = Rig::new(&format!(
        "{ORDERED}\nack_wait = \"1s\"\nlimits.timeout = \"10m\"\n{}",
        mock.grant()
    ));
    let proxy = Proxy::to(rig.server.port.number);
    let _host = rig.spawn(&format!("run --nats-url {}", proxy.url));
    rig.nats.publish("in.a", format!("http-forever {}/slow?100", mock.origin()));
    wait_until("its requests", || mock.calls() > 0);
    proxy.stall(true);
    wait_up_to(PROMPTLY, "its requests to end", || {
        let (latest, ..) = *mock.seen.lock().requests.last().unwrap();
        (latest.elapsed() > Duration::from_secs(1)).then_some(())
    });
}

#[test]
fn an_active_host_that_is_short_of_memory_gives_way() {
    let rig = Rig::new(&format!(
        "{ORDERED}\nconcurrency = 1\nlimits.memory = \"2GiB\"\n\
         retry = {{ max_attempts = 1, initial_delay = \"200ms\" }}"
    ));
    // The handler asks for nearly all of this host's address space.
    let limited = ["-c", "ulimit -v 2097152 && exec \"$0\" run", CADDIS];
    let short = Process::spawn(rig.command("sh").args(limited));
    short.wait_for_log("now the active one");
    let well = standby(&rig);
    rig.nats.publish_numbered("in.a", "reserve 2000; mark; echo", 3);
    short.wait_for_log("cannot give a handler its memory");
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(
        (well.marks().len(), rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")),
        (3, 3, 0)
    );
}

#[test]
fn the_lease_outlasts_a_stalled_output_connection() {
    let rig = Rig::new(&format!("{ORDERED}\nack_wait = \"3s\""));
    let proxy = Proxy::to(rig.server.port.number);
    let active = rig.spawn(&format!("run --nats-url {}", proxy.url));
    active.wait_for_log("now the active one");
    let other = standby(&rig);
    proxy.stall_senders_of(Some("HPUB out."));
    rig.nats.publish("in.a", "mark; echo");
    active.wait_for_log("mark");
    let lease_and_more = Instant::now() + Duration::from_secs(5);
    wait_until("the lease's term to pass", || {
        assert_lacks(active.log(), "no longer the active one");
        Instant::now() > lease_and_more
    });
    proxy.stall_senders_of(None);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((active.marks().len(), other.marks().len()), (1, 0));
}

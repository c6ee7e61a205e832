use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use super::broker_state;
use crate::support::*;

/// To the unruly guest an order is no command, and to `price` a script is no JSON.
fn diff(rig: &Rig, new: &str, options: &str) -> (Vec<Value>, Value) {
    let mut lines =
        rig.caddis(format!("diff p {} --json {options}", guest(new).display()).trim_end()).json();
    let totals = lines.pop().unwrap();
    (lines, totals)
}

#[test]
fn it_shows_changed_outputs_and_verdicts_with_their_cost() {
    let rig = Rig::new(&format!("handler = {:?}\nallow.publish = [\"priced.>\"]", guest("price")));
    // The same component, but for the default currency.
    let mut wasm = std::fs::read(guest("price")).unwrap();
    let at = wasm.windows(3).position(|bytes| bytes == b"EUR").unwrap();
    wasm[at..at + 3].copy_from_slice(b"CHF");
    rig.write("new.wasm", wasm);
    rig.caddis(&format!("publish in.p {ROOT}/samples/orders.jsonl --lines")).succeeded();
    let text = rig.caddis("diff p new.wasm").text();
    for part in [
        "message 1 on in.p",
        "priced.orders /currency",
        "old \"EUR\"",
        "new \"CHF\"",
        "1 the same",
        "1 with other outputs",
        "MEAN FUEL",
    ] {
        assert_has(&text, part);
    }
    rig.caddis("diff p new.wasm --exit-code").fails(1, &["the versions differ"]);
    rig.caddis(&format!("diff p {} --exit-code", guest("price").display())).succeeded();
    let (changed, totals) = diff(&rig, "unruly", "");
    assert_eq!(
        (&totals["changed_verdicts"], &changed[0]["changes"][0]["old"]),
        (&json!(2), &json!("ok"))
    );
}

#[test]
fn it_reads_each_small_message_once() {
    let (rig, reads) = (Rig::new(""), Arc::new(AtomicUsize::new(0)));
    rig.caddis_with_input("publish in.p --lines", "ok\n".repeat(200).as_bytes()).succeeded();
    let counter = reads.clone();
    let proxy = Proxy::tapped(rig.server.port.number, move |line| {
        counter.fetch_add(line.starts_with(b"PUB $JS.API.STREAM.MSG.GET").into(), Relaxed);
    });
    let (changed, _) = diff(&rig, "price", &format!("--nats-url {}", proxy.url));
    assert!(changed.iter().map(|line| line["seq"].as_u64().unwrap()).eq(1..=200));
    assert_eq!(reads.load(Relaxed), 200);
}

#[test]
fn it_keeps_the_order_of_more_messages_than_it_holds_at_once() {
    let rig = Rig::new("");
    rig.caddis_with_input("publish in.p", b"ok").succeeded();
    rig.nats.publish_numbered("in.p", &format!("ok #{}", "x".repeat(300_000)), 65);
    let (changed, _) = diff(&rig, "price", "");
    assert!(changed.iter().map(|line| line["seq"].as_u64().unwrap()).eq(1..=66));
}

#[test]
fn it_takes_the_latest_messages_of_the_pipeline_however_sparse() {
    for version in Version::BOTH {
        let rig = Rig::with_config(
            version,
            &format!("{STREAMS}{}", pipeline("p", "subjects = [\"in.p\", \"in.r.*\"]")),
        );
        rig.caddis_with_input("publish in.p", b"ok").succeeded();
        for (subject, count) in [
            ("in.p", 29),
            ("in.other", 700),
            ("in.r.a", 2),
            ("in.other", 300),
            ("in.p", 1),
            ("in.other", 50),
        ] {
            rig.nats.publish_numbered(subject, "ok", count);
        }
        let sequences = |limit: &str| {
            Vec::from_iter(
                diff(&rig, "price", limit).0.iter().map(|line| line["seq"].as_u64().unwrap()),
            )
        };
        assert_eq!(sequences("--limit 5"), [29, 30, 731, 732, 1033]);
        assert_eq!((sequences("--limit 1"), sequences("").len()), (vec![1033], 33));
    }
}

#[test]
fn it_consumes_publishes_and_writes_nothing() {
    let mock = Mock::start();
    for retention in ["workqueue", "interest"] {
        let streams = format!(
            "streams.IN = {{ subjects = [\"in.>\"], retention = \"{retention}\" }}\nstreams.OUT.subjects = [\"out.>\"]\nbuckets.b = {{}}"
        );
        let config = streams + &pipeline("p", &format!("allow.kv = [\"b\"]\n{}", mock.grant()));
        let rig = Rig::with_config(Version::Oldest, &config);
        let mut host = rig.run();
        rig.nats.publish("in.p", "kv-put b n 7; reject no");
        rig.dead_letters(1);
        host.stop();
        rig.nats.publish("in.p", "kv-count b n; output out.a 1");
        rig.nats.publish("in.p", format!("http {}/ok", mock.origin()));
        let before = broker_state(&rig);

        let (changed, totals) = diff(&rig, "price", "");
        assert_eq!((&totals["changed_verdicts"], &totals["not_compared"]), (&json!(2), &json!(0)));
        assert!(
            changed[0]["changes"]
                .as_array()
                .unwrap()
                .contains(&json!({ "at": "kv b n", "old": "8", "new": null }))
        );
        assert_eq!(diff(&rig, "unruly", "--dlq").1["same"], 1);
        assert_has(&diff(&rig, "price", "--dlq").0[0]["changes"][0]["new"], "invalid-json");
        assert_eq!((broker_state(&rig), mock.calls(), rig.nats.count("IN")), (before, 0, 2));
    }
}

#[test]
fn it_compares_up_to_the_first_request_and_fails_a_gate_that_compared_little() {
    let rig = Rig::new("allow.http = [\"https://api.test\"]\nconfig.secret.file = \"key\"");
    rig.write("key", "hunter2");
    let scripts = format!("ok\n{}", "http https://api.test/?key=SECRET\n".repeat(3));
    rig.caddis_with_input("publish in.p --lines", scripts.as_bytes()).succeeded();
    let same = format!("diff p {} --exit-code", guest("unruly").display());
    rig.caddis(&same).fails(1, &["3 not compared", "only 1 of 4 messages"]);
    rig.caddis(&format!("{same} --min-compared 25")).succeeded();

    // This version sends the word itself in place of the secret.
    let mut wasm = std::fs::read(guest("unruly")).unwrap();
    let at = wasm.windows(6).position(|bytes| bytes == b"SECRET").unwrap();
    wasm[at] = b'Z';
    rig.write("new.wasm", wasm);
    let run = rig.caddis("diff p new.wasm --exit-code --min-compared 0");
    run.fails(
        1,
        &["the versions differ", "old POST https://api.test/?key=[secret]", "?key=SECRET"],
    );
    assert_lacks(run.all(), "hunter2");

    let (changed, totals) = diff(&rig, "price", "");
    assert_eq!((&totals["changed_verdicts"], &totals["not_compared"]), (&json!(4), &json!(0)));
    assert_has(&changed[3]["changes"][0]["new"], "reject");
}

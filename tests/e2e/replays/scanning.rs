//! Many letters are read in pages and deleted together, with the same result as one by one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use caddis::letter_store::{Store, Sweeper};
use caddis::model::Namespace;
use serde_json::{Value, json};

use super::{connect, padded, with_letters};
use crate::support::*;

fn sequences(letters: Vec<Value>) -> Vec<u64> {
    letters.iter().map(|letter| letter["seq"].as_u64().unwrap()).collect()
}

/// A proxy, and how many single messages have been asked for through it.
fn counting_reads(rig: &Rig) -> (Proxy, impl Fn() -> usize + use<>) {
    let reads = Arc::new(AtomicUsize::new(0));
    let count = reads.clone();
    let proxy = Proxy::tapped(rig.server.port.number, move |line| {
        count.fetch_add(line.starts_with(b"PUB $JS.API.STREAM.MSG.GET.").into(), SeqCst);
    });
    (proxy, move || reads.swap(0, SeqCst))
}

#[test]
fn a_listing_is_the_same_with_a_consumer_and_without() {
    side_by_side(Version::BOTH, |version| {
        let mut rig = with_letters(version, 700);
        let gaps = [1, 40, 41, 300, 700];
        for sequence in gaps {
            rig.nats.api("STREAM.MSG.DELETE.CADDIS_DLQ", json!({ "seq": sequence }));
        }
        let (proxy, reads) = counting_reads(&rig);
        let export = format!("dlq export --all --nats-url {}", proxy.url);
        let paged = rig.caddis(&export).json();
        assert!(reads() < 100);
        assert_eq!(rig.nats.stream("CADDIS_DLQ")["state"]["consumer_count"], 0);
        let expected: Vec<u64> = (1..=700).filter(|it| !gaps.contains(it)).collect();
        assert_eq!(sequences(paged.clone()), expected);

        rig.server.stop();
        rig.server.configure(
            r#"authorization { users: [{ user: a, password: a, permissions: {
                publish: { deny: ["$JS.API.CONSUMER.CREATE.>", "$JS.API.STREAM.PURGE.CADDIS_DLQ"] }
            } }] }
            no_auth_user: a"#,
        );
        rig.server.resume();
        assert!(rig.caddis(&export).json() == paged && reads() >= 695);
        assert_has(rig.caddis("dlq replay --all --yes").text(), "replayed 695");
        assert_eq!((rig.nats.count("CADDIS_REPLAY"), rig.nats.count("CADDIS_DLQ")), (695, 0));
    });
}

#[test]
fn deleting_many_spares_the_letters_between_them() {
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(version, &config_of_p("subjects = [\"in.*\"]"));
        let mut host = rig.run();
        for (subject, count) in [("in.a", 200), ("in.b", 1), ("in.a", 200), ("in.b", 1)] {
            rig.nats.publish_numbered(subject, "reject no", count);
            rig.nats.wait_until_settled("IN", "p");
        }
        host.stop();
        rig.nats.api("STREAM.MSG.DELETE.CADDIS_DLQ", json!({ "seq": 150 }));
        assert_has(rig.caddis("dlq drop --all --yes --subject in.a").text(), "dropped 399");
        assert_eq!(sequences(rig.dead_letters(2)), [201, 402]);
        assert_eq!(rig.nats.count("CADDIS_REPLAY"), 0);
    });
}

#[test]
fn a_filter_finds_whole_letters_among_large_ones() {
    let rig = Rig::on(
        Server::start(Version::Newest, "max_payload: 8MB"),
        &config_of_p("subjects = [\"in.*\"]"),
    );
    let mut host = rig.run();
    // The third is larger than a page.
    let letters = [("a", 300_000), ("b", 20), ("b", 5_000_000), ("a", 30), ("b", 20), ("a", 40)];
    for (token, size) in letters {
        rig.nats.publish(&format!("in.{token}"), padded("reject no", size));
        rig.nats.wait_until_settled("IN", "p");
    }
    host.stop();
    let exported = rig.caddis("dlq export --all --subject in.a").json();
    assert_eq!(sequences(exported.clone()), [1, 4, 6]);
    assert!(exported.iter().all(|letter| *letter == rig.whole(letter)));
}

#[test]
fn a_sweep_reads_only_the_headers_of_letters() {
    let rig = with_letters(Version::Newest, 300);
    rig.nats.publish(&format!("caddis.parts.{0}.{0}.0", "ab".repeat(16)), "orphan");
    let (proxy, reads) = counting_reads(&rig);
    let mut requests = rig.nats.subscribe("$JS.EVENT.ADVISORY.API");
    let (broker, mut sweeper) = (connect(&proxy.url), Sweeper::default());
    let store = Store { broker: &broker, namespace: &Namespace::default() };
    assert_eq!([(); 2].map(|()| RUNTIME.block_on(sweeper.sweep(store)).unwrap()), [0, 1]);
    assert!(reads() < 100);
    wait_until("its consumer", || {
        let audit: Value = serde_json::from_slice(&requests.next().payload).unwrap();
        audit["request"].as_str().is_some_and(|it| it.contains(r#""headers_only":true"#))
    });
}

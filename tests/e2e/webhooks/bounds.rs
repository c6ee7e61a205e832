//! Slow, endless, oversized and malformed requests.

use std::thread;

use super::{PATH, Site, head};
use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn oversized_endless_and_malformed_requests_are_refused() {
    let small = "[webhooks.small]\nsubject = 'in.p'\nverify = 'none'\nmax_body = 10";
    let site = Site::new(Version::Newest, "read_timeout = '5m'", small);
    let _host = site.run();
    let to_small = |bytes| site.ask(post_request("/hooks/small", &[], &vec![0; bytes])).status;
    assert_eq!([10, 11].map(to_small), [202, 413]);
    // The first fits `max_body`, but not the broker. The second is sent whole before any answer is read.
    assert_has(site.post(&[], vec![0; MIB]).text(), "max_payload");
    assert_eq!(site.ask(post_request(PATH, &[], &vec![0; 2 * MIB])).status, 413);

    let chunked = head("Transfer-Encoding: chunked");
    for (request, status) in [
        (head("Content-Length: 99999999999\r\nExpect: 100-continue"), 413),
        (head("Content-Length: -1"), 400),
        (head("Content-Length: 1\r\nContent-Length: 2"), 400),
        (head(&format!("Long: {}", "a".repeat(100_000))), 431),
        (head(&"A: b\r\n".repeat(200)), 431),
        (format!("{chunked}zz\r\n"), 400),
        (format!("{chunked}{}", "0".repeat(3 * MIB)), 400),
        ("\x16\x03\x01\x02\0\r\n\r\n".into(), 400),
    ] {
        let mut poster = site.connect();
        assert_eq!(poster.ask(&request).status, status, "{request:.200}");
        assert!(poster.is_closed(), "{request:.200}");
    }

    let (mut endless, chunk) = (site.connect(), format!("10000\r\n{}\r\n", "a".repeat(0x10000)));
    endless.send(chunked);
    (0..17).for_each(|_| assert!(endless.send(&chunk)));
    assert_eq!(endless.reply().unwrap().status, 413);
    assert!((0..20_000).any(|_| !endless.send(&chunk)), "it is read for ever");

    assert_eq!(site.nats.count("IN"), 1);
    site.wait_for_metric("webhook_requests_total{webhook=\"\",outcome=\"malformed\"} 5");
    site.wait_for_metric("webhook_requests_total{webhook=\"w\",outcome=\"too_large\"} 4");
    site.wait_for_metric("ingress_buffered_bytes 0");
}

#[test]
fn a_slow_request_gets_408_however_often_it_sends_a_byte() {
    let site = Site::new(Version::Newest, "read_timeout = '1s'\nidle_timeout = '5m'", "");
    let _host = site.run();
    let health = "GET /healthz HTTP/1.1\r\n\r\n";
    let [mut idle, mut reused] = [(); 2].map(|()| site.connect());
    assert_eq!([idle.ask(health).status, reused.ask(health).status], [200, 200]);
    let mut silent = site.connect();
    let slow = [(site.connect(), head("Content-Length: 9000")), (reused, "POST /".into())];
    thread::scope(|scope| {
        for (mut poster, start) in slow {
            scope.spawn(move || {
                poster.send(start);
                wait_until("the host to hang up", || !poster.send("a"));
                assert_eq!(poster.reply().unwrap().status, 408);
            });
        }
    });
    assert!(silent.is_closed());
    assert_eq!(idle.ask(health).status, 200);
    site.wait_for_metric("webhook_requests_total{webhook=\"w\",outcome=\"too_slow\"} 1");
}

#[test]
fn an_idle_connection_is_closed() {
    let site = Site::new(Version::Newest, "read_timeout = '5m'\nidle_timeout = '200ms'", "");
    let (_host, mut poster) = (site.run(), site.connect());
    assert_eq!(poster.ask(signed_request(PATH, &[], b"")).status, 202);
    assert!(poster.is_closed());
}

#[test]
fn stalled_connections_give_their_places_to_new_ones() {
    let site = Site::new(Version::Newest, "max_connections = 8\nread_timeout = '5m'", "");
    let _host = site.run();
    let mut stalled = Vec::from_iter((0..12).map(|_| site.connect()));
    stalled.iter_mut().for_each(|poster| assert!(poster.send(head("Content-Length: 9"))));
    site.wait_for_metric("ingress_connections 8");
    assert_eq!(site.post(&[], "a").status, 202);
    assert_eq!(stalled[0].reply().unwrap().status, 408);
    site.wait_for_metric("webhook_requests_total{webhook=\"w\",outcome=\"too_slow\"} 5");
    drop(stalled);
    site.wait_for_metric("ingress_connections 0");
}

#[test]
fn bodies_that_barely_begin_do_not_keep_a_large_one_out() {
    let site = Site::new(Version::Newest, "max_buffered = '1MiB'\nread_timeout = '5m'", "");
    let _host = site.run();
    let begun = head(&format!("Content-Length: {MIB}")) + &"a".repeat(33 << 10);
    let mut stalled = Vec::from_iter((0..5).map(|_| site.connect()));
    stalled.iter_mut().for_each(|poster| assert!(poster.send(&begun)));
    site.wait_for_metric(&format!("ingress_buffered_bytes {MIB}"));
    assert_eq!(site.post(&[], vec![0; MIB / 2]).status, 202);
}

#[test]
fn stalled_bodies_take_bounded_memory_and_stop_neither_senders_nor_pipelines() {
    let site = Site::new(
        Version::Newest,
        "max_buffered = '4MiB'\nread_timeout = '5m'",
        &pipeline("p", ""),
    );
    let host = site.run();
    let large = format!("mark #{}", "a".repeat(MIB / 2));
    assert_eq!(site.post(&[], &large).status, 202);
    wait_until("the handler", || host.marks().len() == 1);
    let before = peak_mebibytes(host.id()).unwrap();

    let unfinished = head(&format!("Content-Length: {MIB}")) + &"a".repeat(MIB - 1);
    let stall = || {
        let mut poster = site.connect();
        poster.send(&unfinished);
        poster
    };
    let _stalled: Vec<Poster> = thread::scope(|scope| {
        let senders = Vec::from_iter((0..150).map(|_| scope.spawn(stall)));
        site.wait_for_metric(&format!("ingress_buffered_bytes {}", 4 * MIB));
        assert_eq!(site.post(&[], "mark").status, 202);
        wait_until("the handler", || host.marks().len() == 2);
        senders.into_iter().map(|it| it.join().unwrap()).collect()
    });
    wait_until("a large body to get their memory", || {
        let mut poster = site.connect();
        poster.send(signed_request(PATH, &[], large.as_bytes()));
        poster.reply().is_some_and(|it| it.status == 202)
    });
    let grown = peak_mebibytes(host.id()).unwrap() - before;
    assert!(grown < 75.0, "150 MiB of bodies took {grown} MiB");
    assert!(site.webhook_status()["hosts"][0]["refused"]["busy"].as_u64() > Some(0));
}

//! What is stored, and what is not.

use serde_json::json;

use super::{PATH, Site};
use crate::support::*;

fn header_names(message: &async_nats::Message) -> Vec<String> {
    let mut names =
        Vec::from_iter(message.headers.iter().flat_map(|it| it.iter()).map(|it| it.0.to_string()));
    names.sort();
    names
}

#[test]
fn a_signed_body_is_stored_byte_for_byte_and_a_forged_one_is_not() {
    side_by_side(Version::BOTH, |version| {
        let site = Site::new(version, "", "");
        let _host = site.run();
        let large = Vec::from_iter((0..900_000).map(|index| (index % 251) as u8));
        let bodies: [&[u8]; 3] = [b" {\"a\":\xff}\r\n", b"", &large];
        let mut poster = site.connect();
        for (count, body) in (1..).zip(bodies) {
            assert_eq!(poster.ask(signed_request("/hooks/w?from=test", &[], body)).status, 202);
            assert_eq!(site.nats.count("IN"), count);
        }
        let signature = github_signature(HOOK_SECRET, b"in parts");
        let chunked = "Transfer-Encoding: chunked\r\nExpect: 100-continue";
        assert_eq!(
            poster.ask(format!("POST {PATH} HTTP/1.1\r\n{signature}\r\n{chunked}\r\n\r\n")).status,
            100
        );
        assert_eq!(poster.ask("3\r\nin \r\n5\r\nparts\r\n0\r\n\r\n").status, 202);

        assert_eq!(site.ask(post_request(PATH, &[&signature], b"in  parts")).status, 401);
        assert_has(
            site.ask(post_request(PATH, &[], b"x")).text(),
            "x-hub-signature-256 is missing",
        );
        assert_eq!(site.ask(signed_request("/hooks/other", &[], b"x")).status, 404);
        let got = site.ask(format!("GET {PATH} HTTP/1.1\r\n\r\n"));
        assert_eq!((got.status, got.header("allow")), (405, "POST"));
        let stored = Vec::from_iter(site.nats.read("IN").into_iter().map(|it| it.payload));
        assert!(stored == [&bodies[..], &[b"in parts"]].concat());
    });
}

#[test]
fn a_sender_cannot_steer_the_broker_or_leave_credentials() {
    let chosen = "[webhooks.few]\nsubject = 'in.few'\nverify = 'none'\nheaders = ['x-EVENT']";
    let site = Site::new(Version::Oldest, "", &format!("{chosen}{}", pipeline("p", "")));
    let host = site.run();
    let headers = [
        "X-Event: push é",
        "X-Twice: 1",
        "X-Twice: 2",
        "Authorization: Bearer a",
        "Proxy-Authorization: b",
        "Cookie: c",
        "X-Hub-Signature: sha1=d",
        "Nats-Msg-Id: same",
        "nats-expected-stream: OTHER",
        "Caddis-Webhook: other",
        "KV-Operation: DEL",
        "Connection: keep-alive",
    ];
    let mut request = signed_request(PATH, &[&headers[..], &["X-Latin: caf~"]].concat(), b"mark");
    *request.iter_mut().find(|byte| **byte == b'~').unwrap() = 0xe9;
    assert_eq!([site.ask(&request).status, site.ask(&request).status], [202, 202]);
    assert_eq!(site.ask(post_request("/hooks/few", &headers, b"")).status, 202);

    let stored = site.nats.read("IN");
    assert_eq!(header_names(&stored[1]), ["Caddis-Webhook", "x-event", "x-twice"]);
    assert_eq!(header_names(&stored[2]), ["Caddis-Webhook", "x-event"]);
    let values = |name| {
        Vec::from_iter(stored[0].headers.as_ref().unwrap().get_all(name).map(|it| it.as_str()))
    };
    assert_eq!(
        ["Caddis-Webhook", "x-event", "x-twice"].map(values),
        [&["w"][..], &["push é"], &["1", "2"]]
    );
    wait_until("the handler to get both", || host.marks().len() == 2);
}

#[test]
fn a_repeat_is_stored_once_and_no_two_webhooks_share_an_id() {
    side_by_side(Version::BOTH, |version| {
        let open = |name: &str, id: &str| {
            format!("[webhooks.{name}]\nsubject = 'in.p'\nverify = 'none'\nid = '{id}'\n")
        };
        let others =
            open("twin", "header:Delivery") + &open("json", "json:/a/id") + &open("body", "id");
        let site = Site::new(version, "", &format!("id = 'header:Delivery'\n{others}"));
        let _host = site.run();
        // A forged request must not use up the id.
        assert_eq!(
            site.ask(post_request(PATH, &["Delivery: 1", &github_signature("", b"")], b"")).status,
            401
        );
        let mut count = 0;
        for (webhook, header, body, is_new) in [
            ("w", "Delivery: 1", "a", true),
            ("w", "Hides: Nats-Msg-Id\r\ndelivery: 1", "a", false),
            // A replay cannot use up the id of an event that is yet to come.
            ("w", "Delivery: 1", "b", true),
            ("w", "Delivery: 2", "a", true),
            ("w", "Delivery:", "a", true),
            ("w", "Delivery:", "a", true),
            ("twin", "Delivery: 1", "a", true),
            ("twin", "Delivery: 1", "b", false),
            ("json", "A: 1", r#"{"a":{"id":1}}"#, true),
            ("json", "A: 2", r#"{"b":0,"a":{"id":1}}"#, false),
            ("json", "A: 1", "not JSON", true),
            ("json", "A: 1", "not JSON", true),
            ("body", "A: 1", "1", true),
            ("body", "A: 2", "1", false),
            ("body", "A: 1", "2", true),
        ] {
            let reply =
                site.ask(signed_request(&format!("/hooks/{webhook}"), &[header], body.as_bytes()));
            count += usize::from(is_new);
            let seen = (reply.status, reply.text() == "stored\n", site.nats.count("IN"));
            assert_eq!(seen, (202, is_new, count), "{webhook} {header} {body}");
        }
        let status = site.webhook_status();
        assert_eq!(
            json!([status["stored"], status["repeated"], status["refused"]]),
            json!([5, 1, 1])
        );
    });
}

#[test]
fn a_subscriber_that_replies_neither_confirms_nor_refuses() {
    let site = Site::new(Version::Newest, "", "");
    let (_host, _replying) = (site.run(), site.nats.answer_all("in.p", json!("mine")));
    let (mut copies, mut poster) = (site.nats.subscribe("in.p"), site.connect());
    // The reply comes ahead of the stream's only now and then.
    let ids = (0..200).map(|_| {
        assert_eq!(poster.ask(signed_request(PATH, &[], b"")).status, 202);
        copies.next().reply.unwrap().rsplit('.').next().unwrap().parse().unwrap()
    });
    let ids: Vec<u64> = ids.collect();
    assert!(!ids.is_sorted(), "the next reply subject can be guessed");
}

#[test]
fn a_full_stream_gets_503_everywhere_and_the_retry_is_stored() {
    side_by_side(Version::BOTH, |version| {
        let site = Site::new(version, "", "id = 'id'");
        let host = site.run();
        site.nats.edit_stream("IN", "discard", json!("new"));
        site.nats.edit_stream("IN", "max_msgs", json!(1));
        assert_eq!(site.post(&[], "first").status, 202);
        let refused = site.post(&[], "second");
        assert_eq!((refused.status, refused.header("retry-after")), (503, "5"));
        assert_lacks(refused.text(), "in.p");
        host.wait_for_log("make room");
        let status = site.webhook_status();
        assert_eq!(
            json!([status["state"], status["hosts"][0]["blocker"]["kind"]]),
            json!(["blocked", "full"])
        );
        assert_has(site.caddis("status").text(), "make room");
        site.wait_for_metric("webhook_blocked{webhook=\"w\"} 1.0");
        site.wait_for_metric("webhook_requests_total{webhook=\"w\",outcome=\"unavailable\"} 1");
        wait_until("the console to say so", || site.page("/").contains("Webhook w is blocked"));
        assert_has(site.page("/"), "w feeds IN");

        site.nats.edit_stream("IN", "max_msgs", json!(-1));
        assert_eq!(site.post(&[], "second").status, 202);
        assert_eq!(site.nats.count("IN"), 2);
        site.wait_for_metric("webhook_blocked{webhook=\"w\"} 0.0");
    });
}

#[test]
fn a_stream_that_would_keep_nothing_gets_no_request() {
    let site = Site::new(Version::Newest, "", "[webhooks.kept]\nsubject = 'kept'\nverify = 'none'");
    let _host = site.run();
    let post = |bytes| site.ask(post_request("/hooks/kept", &[], &vec![0; bytes])).status;
    assert_eq!(post(1), 503);
    site.nats.create_stream(
        json!({ "name": "KEPT", "subjects": ["kept"], "retention": "interest", "max_msg_size": 500 }),
    );
    wait_until("a look at it", || site.caddis("status").text().contains("has no consumer"));
    assert_eq!(post(1), 503);
    site.nats.put_consumer("KEPT", json!({ "durable_name": "c", "ack_policy": "explicit" }));
    wait_until("it to be taken", || post(1) == 202);
    assert_eq!((post(500), site.nats.count("KEPT")), (413, 1));

    site.nats.api("STREAM.DELETE.IN", json!(null));
    wait_until("the host to make its own stream again", || site.post(&[], "").status == 202);
}

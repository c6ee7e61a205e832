//! The host's own NATS client, against real servers.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use caddis::broker::link::{Connection, Event};
use caddis::broker::{Broker, Buckets, Notice, Writer};
use caddis::config;
use caddis::model::{Answer, WriterEvent};
use caddis::model::{
    BlockerKind, Header, Id, KeyValue as _, KvExpect, Refusal, Route, Stamp, Write, WriteId,
};
use futures_util::StreamExt as _;
use serde_json::{Value, json};

use crate::support::*;

fn run<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(Duration::from_secs(60), future).await.unwrap() })
}

fn connect(url: &str) -> Broker {
    run(Broker::connect(&config::Connection::to(url).unwrap())).unwrap()
}

fn new_writer(broker: &Broker) -> Writer {
    run(async { broker.writer() })
}

fn write(subject: &str, payload: impl Into<Vec<u8>>) -> Write {
    Write::new(subject.into(), Vec::new(), payload.into().into(), Route::Stored)
}

/// Takes events up to and including the first that matches.
fn events_until(writer: &mut Writer, is_last: impl Fn(&WriterEvent) -> bool) -> Vec<WriterEvent> {
    let mut events = Vec::new();
    while !events.iter().any(&is_last) {
        run(writer.receive(&mut events));
    }
    events
}

fn answer(writer: &mut Writer, id: WriteId, write: Write) -> Result<u64, Refusal> {
    writer.send(&[(id, Arc::new(write))]);
    let events = events_until(writer, |e| matches!(e, WriterEvent::Answer(to, _) if *to == id));
    let mut answers = events.into_iter().filter_map(|event| match event {
        WriterEvent::Answer(to, answer) if to == id => Some(answer),
        _ => None,
    });
    answers.next().unwrap().into_result("out")
}

fn kind(result: Result<u64, Refusal>) -> BlockerKind {
    match result {
        Err(Refusal::ForNow(blocker)) => blocker.kind,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_writer_keeps_order_and_bytes_and_its_id_is_seen() {
    for version in Version::BOTH {
        let server = Server::start(version, "");
        let (nats, broker) = (Client::connect(&server.url()), connect(&server.url()));
        nats.create_stream(json!({ "name": "OUT", "subjects": ["out"] }));
        let stamped = |number: u64| Write {
            stamp: Some(Stamp { id: Id::random(), hops: 1 }),
            headers: vec![Header::new("Orig-Nats-Msg-Id", "x")],
            ..write("out", vec![number as u8; (number * number) as usize])
        };
        let writes: Vec<_> = (1..=200).map(|n| (u64::MAX - n, Arc::new(stamped(n)))).collect();
        let mut writer = new_writer(&broker);
        // The second round holds only duplicates, which are confirmed with the same sequences.
        for _ in 0..2 {
            writer.send(&writes);
            let mut events = Vec::new();
            while events.len() < writes.len() {
                run(writer.receive(&mut events));
                events.retain(|event| !matches!(event, WriterEvent::Opened));
            }
            for event in events {
                let WriterEvent::Answer(id, Answer::Stored(sequence, _)) = event else {
                    panic!("{event:?}")
                };
                assert_eq!(sequence, u64::MAX - id);
            }
        }
        let stored: Vec<_> = nats.read("OUT").into_iter().map(|message| message.payload).collect();
        assert!(stored.iter().eq(writes.iter().map(|(_, write)| &write.payload)));
    }
}

#[test]
fn a_refusal_of_one_message_is_told_from_one_of_all() {
    for version in Version::BOTH {
        let server = Server::start(version, "max_payload: 100000");
        let (nats, broker) = (Client::connect(&server.url()), connect(&server.url()));
        nats.create_stream(json!({
            "name": "OUT", "subjects": ["out.*"], "max_msgs": 2, "max_msg_size": 90_000,
            "discard": "new", "discard_new_per_subject": true, "max_msgs_per_subject": 1,
        }));
        let mut writer = new_writer(&broker);
        let mut send = |write| answer(&mut writer, fastrand::u64(..), write);
        let with = |name: &str, value: &str| Write {
            headers: vec![Header::new(name, value)],
            ..write("out.b", "")
        };
        assert_eq!(send(write("out.a", "")), Ok(1));
        for (unfit, reason) in [
            (write("out.a", ""), "per subject"),
            (write("out.b", vec![0; 100_000]), "exceeds maximum"),
            (write("out.b", vec![0; 100_001]), "max_payload is 100000"),
            (write("out.b\r\nPING", ""), "control character"),
            (with("Long", &"x".repeat(70_000)), "header size"),
            (with("Nats-Expected-Stream", "OTHER"), "does not match"),
            (with("Nats-Rollup", "all"), "rollup"),
        ] {
            let refusal = send(unfit);
            assert!(
                matches!(&refusal, Err(Refusal::Never(said)) if said.contains(reason)),
                "{reason}: {refusal:?}"
            );
        }
        assert_eq!(send(write("out.b", "")), Ok(2));
        assert_eq!(kind(send(write("out.c", ""))), BlockerKind::Full);
        assert_eq!(kind(send(write("nowhere", ""))), BlockerKind::Missing);
        assert_eq!(send(Write { route: Route::Core, ..write("nowhere", "") }), Ok(0));
        nats.edit_stream("OUT", "sealed", json!(true));
        assert_eq!(kind(send(write("out.c", ""))), BlockerKind::Broker);
    }
}

#[test]
fn after_a_loss_subscriptions_return_and_no_write_overtakes_it() {
    let server = Server::start(Version::Newest, "");
    let (nats, proxy) = (Client::connect(&server.url()), Proxy::to(server.port.number));
    nats.create_stream(json!({ "name": "OUT", "subjects": ["out"] }));
    let broker = connect(&proxy.url);
    let (mut writer, mut notices) = (new_writer(&broker), broker.notices());
    let mut news = broker.subscribe("news", Some("group"));
    assert_eq!(answer(&mut writer, 1, write("out", "")), Ok(1));

    proxy.drop_connections();
    for _connection in ["control", "writes"] {
        while !matches!(run(notices.recv()), Ok(Notice::Connected)) {}
    }
    assert_eq!(kind(answer(&mut writer, 2, write("out", ""))), BlockerKind::Broker);
    assert_eq!(answer(&mut writer, 3, write("out", "")), Ok(2));
    broker.announce("news");
    assert_eq!(run(news.next()).unwrap().payload, "");
}

#[test]
fn a_denial_leaves_the_connection_open_and_flushes_come_in_order() {
    let user = r#"{ user: app, password: p, permissions: { publish: { deny: ["secret.>"] } } }"#;
    let server = Server::start(Version::Oldest, &format!("authorization {{ users: [{user}] }}"));
    let broker = connect(&server.url().replace("//", "//app:p@"));
    let mut seen = Vec::new();
    run(async {
        let mut connection = Connection::new(&broker, "test".into());
        connection.publish(b"secret.early", b"", b"");
        connection.receive(|event| assert!(matches!(event, Event::Opened { .. }))).await;
        connection.subscribe(7, "echo", None);
        connection.publish(br#"secret."a\b"#, b"", b"");
        connection.flush();
        connection.publish(b"echo", b"back", b"hello");
        connection.unsubscribe(7);
        connection.publish(b"echo", b"", b"unheard");
        connection.flush();
        connection.send_now();
        assert_eq!(connection.unsent_bytes(), 0);
        while seen.len() < 4 {
            let describe = |event: Event<'_>| match event {
                Event::Denied { subject, .. } => format!("denied {subject}"),
                Event::Message(m) => format!("{} {}", m.subscription, m.reply.escape_ascii()),
                other => format!("{other:?}"),
            };
            connection.receive(|event| seen.push(describe(event))).await;
        }
    });
    assert_eq!(seen, [r#"denied secret."a\b"#, "Flushed", "7 back", "Flushed"]);
}

#[test]
fn a_denied_inbox_is_named_at_each_call() {
    let user = r#"{ user: app, password: p, permissions: { subscribe: ["other"] } }"#;
    let server = Server::start(Version::Newest, &format!("authorization {{ users: [{user}] }}"));
    let broker = connect(&server.url().replace("//", "//app:p@"));
    for _ in 0..2 {
        assert_has(run(broker.stream("IN")).unwrap_err(), "permission to subscribe to `_INBOX.");
    }
}

#[test]
fn the_control_bucket_and_each_of_two_writers_have_their_own_connection() {
    let monitor = Port::reserve();
    let server = Server::start(Version::Newest, &format!("http: 127.0.0.1:{}", monitor.number));
    let (nats, broker) = (Client::connect(&server.url()), connect(&server.url()));
    nats.create_stream(json!({ "name": "KV_b", "subjects": ["$KV.b.>", "out"] }));
    let sends = |expected: Value| {
        wait_until(&format!("the connections to have sent {expected}"), || {
            let report = request(monitor.number, "GET /connz", &[], "").unwrap();
            let report: Value = serde_json::from_slice(&report.body).unwrap();
            let ours = report["connections"].as_array().unwrap().iter().filter_map(|client| {
                Some((client["name"].as_str()?.strip_prefix("caddis ")?, client["in_msgs"].clone()))
            });
            ours.collect::<Value>() == expected
        });
    };
    let control = Buckets::control(broker.clone());
    run(control.write("b", "k", Some("v".into()), KvExpect::Absent)).unwrap();
    let mut first = new_writer(&broker);
    assert_eq!(answer(&mut first, 1, write("out", "")), Ok(2));
    sends(json!({ "control": 1, "writes": 1 }));

    let mut others = [new_writer(&broker), new_writer(&broker)];
    for writer in &mut others {
        answer(writer, 1, write("out", "")).unwrap();
    }
    sends(json!({ "control": 1, "writes": 2, "writes 2": 1 }));
    drop(others);
    sends(json!({ "control": 1, "writes": 2 }));
}

#[test]
fn a_server_that_joined_later_takes_over() {
    let routes = [Port::reserve(), Port::reserve()];
    let urls = routes.each_ref().map(Port::url);
    let start = |route: &Port| {
        let listen = format!("listen: 127.0.0.1:{}", route.number);
        Server::start(
            Version::Oldest,
            &format!("cluster {{ name: c, {listen}, routes: {urls:?} }}"),
        )
    };
    let mut configured = start(&routes[0]);
    let broker = connect(&configured.url());
    let mut news = broker.subscribe("news", None);
    let joined = start(&routes[1]);
    let other = connect(&joined.url());
    let mut hears = |word: &'static str| {
        let word = Write { route: Route::Core, ..write("news", word) };
        wait_until("a message from the other server", || {
            run(async {
                other.store(&word).await;
                let heard = tokio::time::timeout(Duration::from_millis(100), news.next()).await;
                heard.is_ok_and(|message| message.unwrap().payload == word.payload)
            })
        });
    };
    hears("before");
    configured.kill();
    hears("after");
}

#[test]
fn a_panic_in_a_shared_connection_is_a_loss_that_mends() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("on purpose, in the connection's task");
        }
    }
    let server = Server::start(Version::Newest, "");
    let broker = connect(&server.url());
    let (mut writer, mut notices) = (new_writer(&broker), broker.notices());
    let core = Write { route: Route::Core, ..write("out", "") };
    assert_eq!(answer(&mut writer, 1, core.clone()), Ok(0));
    let waker = Waker::from(Arc::new(Panics));
    let mut events = Vec::new();
    let polled = pin!(writer.receive(&mut events)).poll(&mut Context::from_waker(&waker));
    assert!(polled.is_pending());
    writer.send(&[(2, Arc::new(core.clone()))]);

    let Ok(Notice::Disconnected(blocker)) = run(notices.recv()) else { panic!() };
    assert_has(blocker, "panicked");
    events_until(&mut writer, |event| matches!(event, WriterEvent::Opened));
    assert_eq!(answer(&mut writer, 3, core), Ok(0));
}

#[test]
fn a_writer_whose_connection_never_opens_uses_the_first() {
    let server = Server::start(Version::Newest, "max_connections: 2");
    let broker = connect(&server.url());
    let [_first, mut second] = [new_writer(&broker), new_writer(&broker)];
    events_until(&mut second, |event| matches!(event, WriterEvent::Opened));
    assert_eq!(answer(&mut second, 1, Write { route: Route::Core, ..write("out", "") }), Ok(0));
    assert_eq!(broker.trouble(), None);
}

#[test]
fn a_subscriber_of_an_output_cannot_answer_a_request() {
    let server = Server::start(Version::Newest, "");
    let (nats, broker) = (Client::connect(&server.url()), connect(&server.url()));
    let (mut outputs, mut requests) = (nats.subscribe("out"), nats.subscribe("asked"));
    let mut writer = new_writer(&broker);
    writer.send(&[(1, Arc::new(write("out", "")))]);
    let pending = broker.start_write(&write("asked", ""));
    let (mut forged, request) = (outputs.next(), requests.next());
    let [learned, real] = [&forged, &request].map(|it| it.reply.clone().unwrap().to_string());
    let [learned, real] = [&learned, &real].map(|it| it.split('.').collect::<Vec<_>>());
    forged.reply = Some([&learned[..2], &real[2..]].concat().join(".").into());
    nats.reply(&forged, json!({ "stream": "OUT", "seq": 1 }));
    nats.reply(&request, json!({ "stream": "OUT", "seq": 2 }));
    assert_eq!(run(pending.answer(PROMPTLY)).into_result("asked"), Ok(2));
}

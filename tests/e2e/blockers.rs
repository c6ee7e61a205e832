//! A pipeline that cannot go on says why, spends no attempt, and resumes unaided.

use serde_json::{Value, json};

use crate::support::*;

const QUICK: &str = "ack_wait = \"2s\"\nretry = { initial_delay = \"100ms\", max_delay = \"500ms\", max_attempts = 1 }";

fn with_foreign_output(version: Version) -> Rig {
    Rig::with_config(
        version,
        &format!("[streams.IN]\nsubjects = [\"in.>\"]\n{}", pipeline("p", QUICK)),
    )
}

#[test]
fn a_missing_then_full_output_stream_pauses_the_pipeline() {
    for version in Version::BOTH {
        let rig = with_foreign_output(version);
        let host = rig.run();
        rig.nats.publish_numbered("in.p", "mark; echo", 10);
        assert_has(rig.wait_until_blocked("p", "missing"), "no stream stores `out.echo`");
        rig.nats.create_stream(
            json!({ "name": "OUT", "subjects": ["out.>"], "max_msgs": 4, "discard": "new" }),
        );
        assert_has(rig.wait_until_blocked("p", "full"), "make room");
        host.wait_for_log("blocked: the stream that stores `out.echo` refuses");

        rig.nats.publish_numbered("in.p", "mark; echo", 290);
        assert!(rig.status("p")["backlog"].as_u64() > Some(200), "it went on pulling");
        rig.nats.edit_stream("OUT", "max_msgs", json!(-1));
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 300);
        assert_eq!(
            (rig.nats.count("OUT"), host.marks().len(), rig.nats.count("CADDIS_DLQ")),
            (300, 300, 0)
        );
        assert_eq!(rig.status("p")["state"], "running");
        host.wait_for_log("resumed");
    }
}

#[test]
fn a_full_dead_letter_stream_refuses_and_never_evicts() {
    let rig = Rig::with_config(
        Version::Oldest,
        &format!("dlq.max_bytes = \"4KB\"\n{STREAMS}{}", pipeline("p", QUICK)),
    );
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; reject no", 8);
    assert_has(rig.wait_until_blocked("p", "full"), "caddis.dlq.p");
    assert_eq!(rig.dead_letters(1)[0]["seq"], 1);
    wait_until("all eight to be stored in turn", || {
        rig.nats.api("STREAM.PURGE.CADDIS_DLQ", Value::Null);
        rig.nats.stream("CADDIS_DLQ")["state"]["last_seq"] == 8
    });
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), host.marks().len()), (8, 8));
}

#[test]
fn an_output_that_can_never_fit_is_the_handlers_failure() {
    for (version, limit) in [
        (Version::Oldest, "max_bytes"),
        (Version::Newest, "max_bytes"),
        (Version::Newest, "max_msg_size"),
    ] {
        let rig = with_foreign_output(version);
        rig.nats.create_stream(
            json!({ "name": "OUT", "subjects": ["out.>"], "discard": "new", limit: 10_000 }),
        );
        let _host = rig.run();
        rig.nats.publish("in.p", "output out.small 1; output out.big 20000");
        assert_eq!(
            (&rig.dead_letters(1)[0]["cause"], rig.nats.count("OUT")),
            (&json!("output"), 0)
        );

        // The host has not seen this limit yet, so the stream's refusal is the first it hears.
        rig.nats.edit_stream("OUT", limit, json!(1_000));
        rig.nats.publish("in.p", "output out.big 5000");
        assert_eq!(rig.dead_letters(2)[1]["cause"], "output");
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 2);
    }
}

#[test]
fn a_deleted_consumer_is_made_again_where_it_was() {
    for version in Version::BOTH {
        let rig =
            Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "start = \"new\"")));
        rig.run().stop();
        rig.nats.publish_numbered("in.p", "echo", 5);
        let mut first = rig.run();
        rig.nats.wait_until_settled("IN", "p");
        first.stop();

        let mut host = rig.run();
        rig.nats.api("CONSUMER.DELETE.IN.p", Value::Null);
        rig.nats.publish_numbered("in.p", "echo", 3);
        rig.nats.wait_for_count("OUT", 8);
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 3);
        host.stop();
        assert_lacks(rig.run().log(), "WARN");
    }
}

#[test]
fn deleted_streams_are_made_again_and_old_receipts_settle_nothing() {
    for version in Version::BOTH {
        let rig = Rig::with_config(
            version,
            &format!("{STREAMS}{}", pipeline("p", "retry.initial_delay = \"5m\"")),
        );
        let host = rig.run();
        rig.nats.publish("in.p", "mark; sleep 3000; echo");
        wait_until("the call", || host.marks().len() == 1);
        for stream in ["OUT", "CADDIS_DLQ", "IN"] {
            rig.nats.api(&format!("STREAM.DELETE.{stream}"), Value::Null);
        }
        // This has the sequence of the held message, whose ack must not settle it.
        rig.nats.publish("in.p", "mark; retry");
        rig.nats.publish("in.p", "reject no");
        rig.nats.wait_for_count("OUT", 1);
        assert_eq!(rig.dead_letters(1).len(), 1);
        wait_until("the host to hold nothing", || rig.status("p")["hosts"][0]["held"] == 0);
        assert_eq!(rig.status("p")["unacked"], 1);
    }
}

#[test]
fn a_pipeline_waits_for_a_stream_made_elsewhere_while_others_run() {
    let pipelines = pipeline("p", "") + &pipeline("late", "stream = \"LATE\"\nsubjects = []");
    let rig = Rig::with_config(Version::Newest, &format!("{STREAMS}{pipelines}"));
    let _host = rig.run();
    for round in 1..=2 {
        assert_has(rig.wait_until_blocked("late", "missing"), "stream LATE does not exist");
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_for_count("OUT", 2 * round - 1);
        rig.nats.create_stream(json!({ "name": "LATE", "subjects": ["late"] }));
        rig.nats.publish("late", "echo");
        rig.nats.wait_for_count("OUT", 2 * round);
        rig.nats.api("STREAM.DELETE.LATE", Value::Null);
    }
}

#[test]
fn a_host_waits_for_its_broker_at_start_and_after_a_loss() {
    let mut server = Server::stopped(Version::Newest, "");
    let project = Project::at(&server.url(), &format!("{STREAMS}{}", pipeline("p", "")));
    let host = project.spawn("run");
    host.wait_for_log("waiting for it");
    server.resume();
    let nats = Client::connect(&server.url());
    nats.publish("in.p", "echo");
    nats.wait_for_count("OUT", 1);
    assert_eq!(host.log().matches("cannot reach").count(), 1);

    server.kill();
    host.wait_for_log("blocked: cannot reach the broker");
    server.resume();
    nats.publish("in.p", "echo");
    nats.wait_for_count("OUT", 2);
    host.wait_for_log("resumed");
}

#[test]
fn a_half_open_connection_is_noticed_while_idle() {
    let rig = Rig::new("ack_wait = \"2s\"");
    let proxy = Proxy::to(rig.server.port.number);
    let host = rig.spawn(&format!("run --nats-url {}", proxy.url));
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
    proxy.half_open();
    host.wait_for_log("blocked");
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 2);
}

#[test]
fn retries_that_fill_max_ack_pending_are_reported() {
    let rig = Rig::new("max_ack_pending = 5\nretry = { initial_delay = \"8s\", jitter = 0.0 }");
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "retry-until 2; echo", 5);
    rig.nats.publish("in.p", "echo");
    assert_has(rig.wait_until_blocked("p", "max-ack-pending"), "max_ack_pending (5) is full");
    host.wait_for_log("blocked: max_ack_pending (5) is full");
    rig.nats.wait_for_count("OUT", 6);
    host.wait_for_log("resumed");
}

#[test]
fn messages_that_the_stream_deletes_are_counted() {
    for version in Version::BOTH {
        let streams = "streams.IN = { subjects = [\"in.p\"], max_messages = 3 }";
        let rig = Rig::with_config(
            version,
            &format!("{streams}{}", pipeline("p", "retry.initial_delay = \"5m\"")),
        );
        let mut host = rig.run();
        rig.nats.publish("in.p", "retry");
        host.wait_for_log("retrying in");
        for (settled, script) in (1..).zip(["reject no", "ok", "ok", "ok"]) {
            rig.nats.publish("in.p", script);
            rig.wait_for_figure("p", "settled", settled);
        }
        host.wait_for_log(
            "the stream deleted 1 message awaiting an ack or a retry, from sequence 1",
        );
        assert_has(&rig.status("p")["detail"], "the stream deleted 1 message");

        host.stop();
        rig.nats.publish_numbered("in.p", "ok", 10);
        rig.run().wait_for_log("the stream deleted 7 messages from the backlog");
    }
}

#[test]
fn a_broker_restart_keeps_the_receipts_of_held_messages() {
    let mut rig = Rig::with_config(Version::Oldest, &format!("{STREAMS}{}", pipeline("p", "")));
    let host = rig.run();
    rig.nats.publish("in.p", "mark; sleep 5000; echo");
    host.wait_for_log("mark");
    rig.server.stop();
    rig.server.resume();
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), host.marks().len()), (1, 1));
}

#[test]
fn a_consumer_deleted_before_its_first_ack_does_not_go_back_past_its_start() {
    let rig = Rig::with_config(
        Version::Oldest,
        &format!(
            "{STREAMS}{}",
            pipeline("p", "start = \"new\"\nmax_ack_pending = 1\nretry.initial_delay = \"5m\"")
        ),
    );
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    rig.nats.publish_numbered("in.p", "echo", 20);
    let host = rig.run();
    rig.nats.publish("in.p", "mark; retry");
    rig.wait_until_blocked("p", "max-ack-pending");
    rig.nats.api("CONSUMER.DELETE.IN.p", Value::Null);
    wait_until("the message to come again", || host.marks().len() == 2);
    assert_eq!(rig.nats.count("OUT"), 0);
}

#[test]
fn pulls_that_nobody_answers_are_reported() {
    let accounts = r#"accounts {
        JS { jetstream: enabled, users: [{ user: js, password: js }], exports: [{ service: "$JS.>" }] }
        APP { users: [{ user: app, password: app }], imports: [
            { service: { account: JS, subject: "$JS.ACK.>" } }
            { service: { account: JS, subject: "$JS.API.STREAM.>" }, to: "API.STREAM.>" }
            { service: { account: JS, subject: "$JS.API.CONSUMER.INFO.>" }, to: "API.CONSUMER.INFO.>" }
            { service: { account: JS, subject: "$JS.API.CONSUMER.CREATE.>" }, to: "API.CONSUMER.CREATE.>" }
        ] }
    }"#;
    let server = Server::start(Version::Newest, accounts);
    let config = format!(
        "nats = {{ user = \"app\", password = \"app\", api_prefix = \"API\" }}\n{STREAMS}{}",
        pipeline("p", "")
    );
    let project = Project::at(&server.url(), &config);
    let _host = project.run();
    assert_has(
        project.wait_until_blocked("p", "missing"),
        "nobody answers pulls on `API.CONSUMER.MSG.NEXT.IN.p`",
    );
}

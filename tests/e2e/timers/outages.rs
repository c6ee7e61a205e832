//! A store of timers that is full or gone stops the pipeline, and loses nothing.

use serde_json::{Value, json};

use super::{IN_AN_HOUR, STREAM, settings, wait_until_none_is_left, waiting};
use crate::state::handle;
use crate::support::*;

#[test]
fn a_full_store_blocks_and_evicts_nothing() {
    let sized = |size| format!("timers.max_bytes = \"{size}\"");
    let rig = Rig::new(&sized("128KiB"));
    let host = rig.run();
    rig.nats.publish_numbered("in.p", &format!("timer out.x {IN_AN_HOUR}"), 1_000);
    assert_has(rig.wait_until_blocked("p", "full"), "timers.max_bytes");
    assert_eq!(rig.nats.stream(STREAM)["state"]["first_seq"], 1);

    rig.reload_p(&host, &sized("4MiB"));
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!((waiting(&rig).len(), rig.nats.count("CADDIS_DLQ")), (1_000, 0));
}

#[test]
fn a_full_store_empties_itself_as_its_outputs_are_published() {
    let rig = Rig::new("timers.max_bytes = \"1MiB\"");
    let _host = rig.run();
    rig.nats.publish_numbered("in.p", "output out.x 8000; delay +15000", 120);
    rig.wait_until_blocked("p", "full");
    rig.nats.wait_for_count("OUT", 120);
}

#[test]
fn a_timer_that_came_due_while_the_account_was_full_fires_once_there_is_room() {
    let account = "jetstream { max_file: 1MB }, users: [{ user: a, password: a }]";
    let server = Server::start(
        Version::Newest,
        &format!("accounts {{ A {{ {account} }} }}\nno_auth_user: a"),
    );
    let rig = Rig::on(server, &config_of_p("timers = true"));
    let host = rig.run();
    rig.nats.create_stream(json!({ "name": "FILL", "subjects": ["fill"] }));
    handle(&rig, "p", "timer out.x +4000");
    for size in [100_000, 5_000, 200, 1] {
        let fits = || RUNTIME.block_on(rig.nats.0.request("fill", vec![0; size].into())).unwrap();
        while !fits().payload.starts_with(b"{\"error") {}
    }
    host.wait_for_log("cannot fire overdue timers");
    assert_eq!(rig.nats.count("OUT"), 0);
    rig.nats.api("STREAM.PURGE.FILL", Value::Null);
    wait_until_none_is_left(&rig);
    assert_eq!(rig.nats.count("OUT"), 1);
}

#[test]
fn a_store_that_has_gone_blocks_until_it_is_reset() {
    let rig = Rig::new(&settings(""));
    let _host = rig.run();
    handle(&rig, "a", &format!("remind {IN_AN_HOUR} lost"));
    rig.nats.api(&format!("STREAM.DELETE.{STREAM}"), Value::Null);
    rig.nats.publish("in.b", "timer out.x +0");
    wait_until("the way on", || rig.wait_until_blocked("p", "missing").contains("timers reset p"));
    rig.caddis("timers list p").fails(1, &["is gone"]);

    rig.caddis("timers reset p --yes").succeeded();
    rig.nats.wait_for_count("OUT", 1);
    assert_lacks(rig.caddis("state export p").text(), "lost");
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_timer_that_would_never_fit_fails_its_message() {
    let rig = Rig::new("timers.max_bytes = \"1MiB\"");
    let _host = rig.run();
    rig.nats.publish("in.p", "output out.x 20000; delay +1");
    assert_has(&rig.dead_letters(1)[0]["reason"], "raise `timers.max_bytes`");
}

#[test]
fn a_committed_timer_is_stored_once_whatever_becomes_of_the_outputs() {
    let settings =
        "order.key = \"subject\"\ntimers = true\nallow.publish = [\"out.>\", \"unread.>\"]";
    let unread = "[streams.UNREAD]\nsubjects = [\"unread.>\"]\nretention = \"interest\"\n";
    let rig = Rig::with_config(Version::Newest, &format!("{unread}{}", config_of_p(settings)));
    let mut host = rig.run();
    let read = |name| {
        let filter = format!("unread.{name}");
        let config = serde_json::json!({ "durable_name": name, "ack_policy": "explicit", "filter_subject": filter });
        rig.nats.put_consumer("UNREAD", config);
    };
    read("a");
    rig.nats.publish("in.p", "remind +100; output unread.b");
    assert_eq!(rig.dead_letters(1)[0]["code"], "no-consumer");
    rig.nats.wait_for_count("OUT", 1);

    // The next host finds the turn in the stored record.
    host.stop();
    let stored = rig.nats.stream(STREAM)["state"]["last_seq"].clone();
    read("b");
    let _host = rig.run();
    rig.caddis("dlq replay 1 --wait -y").succeeded();
    assert_eq!((rig.nats.count("UNREAD"), rig.nats.count("OUT")), (1, 1));
    assert_eq!(rig.nats.stream(STREAM)["state"]["last_seq"], stored);
}

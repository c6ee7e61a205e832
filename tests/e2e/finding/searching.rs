//! The search itself: its arguments, its end, and what it prints.

use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{SMALL_PULLS, VERSIONS, order, states};
use crate::docs::{blocks, configs};
use crate::support::*;

#[test]
fn the_manuals_example_prints_what_it_shows() {
    let page = Path::new(ROOT).join("docs/finding.md");
    let rig = Rig::with_config(Version::Newest, &configs(&page)[0]);
    std::fs::copy(guest("price"), rig.path("price.wasm")).unwrap();
    std::fs::copy(guest("unruly"), rig.path("bill.wasm")).unwrap();
    let _host = rig.run();
    rig.pause("bill");
    let item = r#"{"quantity":2,"unit_cents":450}"#;
    for (id, items) in [(1234, ""), (12345, item), (1234, item)] {
        rig.nats.publish("orders.created", format!(r#"{{"id":"{id}","items":[{items}]}}"#));
        rig.nats.wait_until_settled("ORDERS", "price");
    }
    let commands = blocks(&page, "sh");
    let run = |index: usize| rig.caddis(commands[index].trim().strip_prefix("caddis ").unwrap());
    let timeless = |text: &str| {
        let words = text.split_inclusive([' ', '\n']);
        String::from_iter(words.map(|word| if word.ends_with("Z\n") { "\n" } else { word }))
    };
    assert_eq!(timeless(&run(0).text()), timeless(&blocks(&page, "text")[0]));
    assert_has(run(1).text(), "empty-order");
}

#[test]
fn a_search_has_a_start_and_a_limit_and_shows_others_text_as_text() {
    let rig = Rig::new("");
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Tenant", "north");
    rig.nats.publish_all((0..200).map(|id| ("in.p".into(), order(id % 100, "ok").into())));
    let between = jiff::Timestamp::now();
    rig.nats.publish("in.p", order(5, "ok"));
    rig.nats.publish_all_with_headers([("in.\u{9b}\u{202e}".into(), headers, "\x1b[2J\n".into())]);

    let found = ["IN 6 p waiting", "IN 106 p waiting", "IN 201 p waiting"];
    assert_eq!(states(&rig, "IN --match json:/id=5"), found);
    assert_eq!(states(&rig, &format!("IN --match json:/id=5 --since {between}")), found[2..]);
    let limited = rig.caddis("trace IN --match subject:2=p --json");
    assert_has(&limited.stderr, "more messages match than the 100");
    assert_eq!(limited.json().len(), 100);
    for flag in ["", " --json"] {
        let text = rig.caddis(&format!("trace IN --match header:tenant=north{flag}")).text();
        assert_has(&text, "no pipeline in the config reads it");
        assert!(text.is_ascii() && !text.contains('\x1b'), "{text}");
    }
    assert_eq!(rig.nats.stream("IN")["state"]["consumer_count"], 0);

    assert_eq!(states(&rig, &format!("IN --match subject=*.p --since {between}")), found[2..]);
    rig.nats.publish("in.p", r#"{"id":100,"ite"#);
    let nothing =
        ["No message matches", "read 203 messages", "1 message whose JSON", "trace IN 203"];
    rig.caddis("trace IN --match json:/id=100").fails(0, &nothing);
    rig.caddis("trace IN json:/id=100").fails(2, &["put --match before it"]);
    rig.caddis("trace IN --match id=100").fails(2, &["json:/id=100"]);
    rig.caddis("trace IN 999").fails(1, &["its last is 203"]);
    rig.caddis("trace NONE 1").fails(1, &["stream NONE does not exist"]);
    for wrong in ["IN", "IN 0", "IN 1 --match id=1", "IN --match id", "IN.> 1", "IN 1 --since 1h"] {
        rig.caddis(&format!("trace {wrong}")).fails(2, &[]);
    }
}

#[test]
fn ctrl_c_prints_what_was_found_and_leaves_no_consumer() {
    side_by_side(VERSIONS, |version| {
        let server = Server::start(version, SMALL_PULLS);
        let rig = Rig::on(server, &config_of_p(""));
        rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
        rig.nats.publish_all((0..5_000).map(|id| ("in.p".into(), order(id, "ok").into())));
        let road = Delay::to(rig.server.port.number, Duration::from_millis(50));
        let mut search = rig.spawn(&format!("trace IN --match json:/id=0 --nats-url {}", road.url));
        search.wait_for_log("reading: stream IN");
        let consumers = || rig.nats.stream("IN")["state"]["consumer_count"].take();
        wait_until("its consumer", || consumers() == 1);
        search.signal(Signal::INT);
        assert_eq!(search.exit_code(), Some(1));
        assert_eq!(consumers(), 0);
        for part in ["IN 1  in.p", "-> p: waiting", "stopped before the end"] {
            assert_has(search.log(), part);
        }
    });
}

#[test]
fn without_the_dead_letters_nothing_is_called_done() {
    let rig = Rig::on(
        Server::start(Version::Newest, &denying("nothing")),
        &format!("{AS_APP}{}", config_of_p("")),
    );
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "reject no", 1);
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    rig.server.reload(&denying("$JS.API.STREAM.MSG.GET.CADDIS_DLQ"));
    let text = rig.caddis("trace IN 1").text();
    assert_has(&text, "-> p: unknown");
    assert_has(&text, "STREAM.MSG.GET.CADDIS_DLQ");
    // Once the stream has lost a message, the search itself goes on in the dead letters.
    rig.nats.publish("in.other", "");
    rig.nats.api("STREAM.MSG.DELETE.IN", json!({ "seq": 2 }));
    rig.caddis("trace IN --match subject=in.p --json").fails(1, &["failed before the end"]);

    rig.server.reload(&denying("nothing"));
    rig.nats.api("STREAM.DELETE.CADDIS_DLQ", json!(null));
    assert_eq!(states(&rig, "IN 1"), ["IN 1 p unknown"]);
    rig.run().stop();
    assert_eq!(states(&rig, "IN 1"), ["IN 1 p unknown"]);
}

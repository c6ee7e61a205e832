//! Reading large messages across the link must not cut it.

use caddis::broker::{Broker, Lookup};
use caddis::config::Connection;
use serde_json::json;

use super::{Sites, site};
use crate::support::*;

#[test]
fn large_messages_are_read_across_the_link_without_cutting_it() {
    side_by_side(["limits", "interest", "workqueue"], |retention| {
        let (sites, admin) = (Sites::start(Version::Newest), Port::reserve());
        let top = format!(
            "nats.domain = \"hub\"\nadmin.listen = \"127.0.0.1:{}\"\nstreams.IN.retention = {retention:?}",
            admin.number
        );
        // Under an order key, a message that waits for its retry is read again from its stream.
        let settings =
            "order.key = \"subject\"\nretry = { initial_delay = \"100ms\", max_attempts = 2 }";
        let leaf = Project::at(&sites.leaf.url(), &site(&top, "in", settings));
        let host = leaf.run();
        leaf.pause("p");
        let mut payload = b"retry #".to_vec();
        payload.resize(900_000, b'x');
        sites.at_hub.publish("in", payload.clone());
        wait_until("the age of the message", || {
            let text = request(admin.number, "GET /metrics", &[], "").unwrap().text();
            let age = text.lines().find_map(|line| {
                line.strip_prefix("caddis_oldest_message_age_seconds{pipeline=\"p\"} ")
            });
            sites.assert_link_was_never_cut();
            age.is_some_and(|age| age.parse::<f64>().unwrap() > 0.0)
        });
        leaf.caddis("resume p").succeeded();
        let letter = leaf.dead_letters(1).remove(0);
        assert!(letter["attempts"] == 2 && leaf.payload_of(&letter) == payload);
        leaf.caddis(&format!("dlq replay {} --yes", letter["seq"])).succeeded();
        wait_until("the replay to fail", || {
            sites.at_hub.stream("CADDIS_DLQ")["state"]["last_seq"] == 2
        });
        sites.assert_link_was_never_cut();
        assert_lacks(host.log(), "base64");
        wait_until("the readers to go", || {
            sites.at_hub.stream("IN")["state"]["consumer_count"] == 1
        });
    });
}

#[test]
fn every_lookup_across_the_link_gives_the_bytes_that_were_stored() {
    let cases = Version::BOTH.into_iter().flat_map(|v| ["IN", "KV_b"].map(|stream| (v, stream)));
    side_by_side(cases, |(version, stream)| {
        let sites = Sites::start(version);
        sites
            .at_hub
            .create_stream(json!({ "name": stream, "subjects": ["in.>"], "allow_direct": true }));
        // Only a bucket is read by direct get, which adds headers.
        let size = if stream == "IN" { (1 << 20) - 50 } else { 1_000_000 };
        let large: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        for (subject, payload) in
            [("in.a", &large[1..]), ("in.a", &large[..]), ("in.b", &[255][..])]
        {
            sites.at_hub.publish(subject, payload);
        }
        sites.at_hub.api(&format!("STREAM.MSG.DELETE.{stream}"), json!({ "seq": 1 }));
        let connect = |server: &Server, api_prefix: &str| {
            let mut settings = Connection::to(&server.url()).unwrap();
            settings.api_prefix = api_prefix.into();
            RUNTIME.block_on(Broker::connect(&settings)).unwrap()
        };
        let (near, far) = (connect(&sites.hub, "$JS.API"), connect(&sites.leaf, "$JS.hub.API"));
        for (lookup, sequence) in [
            (Lookup::Sequence(1), None),
            (Lookup::Sequence(2), Some(2)),
            (Lookup::Sequence(9), None),
            (Lookup::Last { subject: "in.a" }, Some(2)),
            (Lookup::Last { subject: "in.c" }, None),
            (Lookup::Next { filter: ">", from: 1 }, Some(2)),
            (Lookup::Next { filter: "in.b", from: 1 }, Some(3)),
            (Lookup::Next { filter: "in.*", from: 4 }, None),
        ] {
            let [expected, found] = [&near, &far].map(|broker| {
                let stored = RUNTIME.block_on(broker.stored_message(stream, lookup)).unwrap()?;
                Some((
                    stored.sequence,
                    stored.stored_at,
                    stored.subject,
                    stored.header_block,
                    stored.payload,
                ))
            });
            assert_eq!(found.as_ref().map(|found| found.0), sequence, "{lookup:?}");
            assert!(found == expected, "{lookup:?}");
        }
        sites.assert_link_was_never_cut();
    });
}

#[test]
fn a_scrape_of_a_work_queue_gives_the_age_only_where_that_is_safe() {
    let cases = [(false, 800_000), (true, (1 << 20) - 50)];
    let cases = cases.into_iter().flat_map(|case| [false, true].map(|shared| (case, shared)));
    side_by_side(cases, |((allow_direct, size), is_shared)| {
        let (sites, admin) = (Sites::start(Version::Newest), Port::reserve());
        sites.at_hub.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "retention": "workqueue", "allow_direct": allow_direct
        }));
        let top = format!("nats.domain = \"hub\"\nadmin.listen = \"127.0.0.1:{}\"", admin.number);
        let subject = if is_shared { "in.a" } else { "in.>" };
        let settings = pipeline("p", &format!("subjects = [{subject:?}]\nallow.publish = []"));
        let leaf = Project::at(&sites.leaf.url(), &format!("{top}\n{settings}"));
        let _host = leaf.run();
        leaf.pause("p");
        sites.at_hub.publish("in.a", vec![b'x'; size]);
        // The consumer hears of a message only after the stream has confirmed it.
        let age = wait_for("the backlog", || {
            let text = request(admin.number, "GET /metrics", &[], "").unwrap().text();
            sites.assert_link_was_never_cut();
            let figure = |name: &str| {
                let start = format!("caddis_{name}{{pipeline=\"p\"}} ");
                text.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok())
            };
            (figure("backlog_messages") == Some(1.0)).then(|| figure("oldest_message_age_seconds"))
        });
        assert_eq!(age.map(|age| age > 0.0 && age < 600.0), (!is_shared).then_some(true));
    });
}

/// Enough to fill a quarter of the budget, after which a message that waits gives up its payload.
const LARGE_MESSAGES: usize = 22;

#[test]
fn a_work_queues_large_messages_wait_for_a_retry_without_cutting_the_link() {
    side_by_side([(false, 900_000), (true, (1 << 20) - 100)], |(allow_direct, size)| {
        let sites = Sites::start(Version::Newest);
        sites.at_hub.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "retention": "workqueue", "allow_direct": allow_direct
        }));
        let settings = "subjects = []\nallow.publish = []\norder.key = \"subject\"\n\
                        retry.initial_delay = \"1s\"\nconfig.script = \"retry-until 2\"";
        let config = format!("nats.domain = \"hub\"\n{}", pipeline("p", settings));
        let leaf = Project::at(&sites.leaf.url(), &config);
        for key in 0..LARGE_MESSAGES {
            sites.at_hub.publish(&format!("in.{key}"), vec![b'x'; size]);
        }
        let diff = format!("diff p {}", guest("unruly").display());
        let mut host = leaf.run();
        wait_until("the queue to empty", || {
            sites.assert_link_was_never_cut();
            sites.at_hub.count("IN") == 0
        });
        host.stop();

        // Nothing tells how large the message that `diff` asks for is.
        sites.at_hub.publish("in.a", vec![b'x'; size]);
        leaf.caddis(&diff)
            .fails(1, &["would disconnect the leaf link", "--allow-direct --max-msg-size=1044376"]);
        sites.assert_link_was_never_cut();
        sites.at_hub.api("STREAM.PURGE.IN", json!({}));
        sites.at_hub.edit_stream("IN", "allow_direct", json!(true));
        sites.at_hub.edit_stream("IN", "max_msg_size", json!(1_044_376));
        (0..2).for_each(|_| sites.at_hub.publish("in.a", vec![b'x'; 1_000_000]));
        leaf.caddis(&diff).succeeded();
        sites.assert_link_was_never_cut();
    });
}

#[test]
fn a_message_at_max_payload_is_read_from_a_stream_that_allows_direct_get() {
    let sites = Sites::start(Version::Newest);
    let payload = vec![b'x'; (1 << 20) - 100];
    // The second is as version 0.1.0 could fill it.
    for name in ["IN", "CADDIS_DLQ"] {
        let metadata = json!({ "caddis.namespace": "caddis" });
        sites
            .at_hub
            .create_stream(json!({ "name": name, "allow_direct": true, "metadata": metadata }));
        sites.at_hub.publish(name, payload.clone());
        let mut settings = Connection::to(&sites.leaf.url()).unwrap();
        settings.api_prefix = "$JS.hub.API".into();
        let broker = RUNTIME.block_on(Broker::connect(&settings)).unwrap();
        let read = RUNTIME.block_on(broker.stored_message(name, Lookup::Sequence(1)));
        sites.assert_link_was_never_cut();
        assert!(read.unwrap().unwrap().payload == payload);
    }
}

//! Large letters, and how long their parts last.

use caddis::letter_store::{Store, Sweeper};
use caddis::model::Namespace;
use serde_json::json;

use super::{connect, padded};
use crate::support::*;

#[test]
fn large_letters_do_not_get_their_reader_cut_off() {
    let rig = Rig::on(Server::start(Version::Newest, "max_payload: 8MB"), &config_of_p(""));
    let mut host = rig.run();
    // After these, a reader asks for the next letter from each of 32 sequences at once.
    rig.nats.publish_numbered("in.p", "reject no", 31 + 32);
    rig.nats.wait_for_count("CADDIS_DLQ", 63);
    rig.nats.publish("in.p", padded("reject no", 8_000_000));
    rig.nats.wait_for_count("CADDIS_DLQ", 64);
    host.stop();
    // So with a gap there, one large letter is as much to read as 32.
    for sequence in 32..=63 {
        rig.nats.api("STREAM.MSG.DELETE.CADDIS_DLQ", json!({ "seq": sequence }));
    }
    assert_eq!(rig.caddis("dlq list --json").json().len(), 32);
    assert_has(rig.caddis("dlq replay --all --yes").text(), "replayed 32");
    assert_lacks(rig.server.process().log(), "Slow Consumer");
}

#[test]
fn parts_last_for_as_long_as_a_letter_or_a_replay_refers_to_them() {
    side_by_side(Version::BOTH, |version| {
        let config = |script: &str| format!("dlq.max_age = \"4s\"\n{}", config_of_p(script));
        let rig = Rig::on(Server::start(version, "max_payload: 8192"), &config(""));
        rig.run().stop();
        // As version 0.1.0 made it.
        rig.nats.edit_stream("CADDIS_DLQ_PARTS", "duplicate_window", json!(8_000_000_000_u64));
        rig.nats.edit_stream("CADDIS_DLQ_PARTS", "max_age", json!(8_000_000_000_u64));
        let mut host = rig.run();
        let payload = padded("reject no", 7_600);
        (0..2).for_each(|_| rig.nats.publish("in.p", payload.clone()));
        rig.nats.wait_for_count("CADDIS_DLQ", 2);
        host.stop();
        rig.caddis("dlq replay 1 --yes").succeeded();
        rig.caddis("pause p").succeeded();
        // As a host leaves it that dies before it has stored the letter.
        rig.nats.publish(&format!("caddis.parts.{0}.{0}.0", "ab".repeat(16)), "orphan");
        assert_eq!(rig.nats.count("CADDIS_DLQ_PARTS"), 3);

        rig.write("config.toml", config("config.script = \"output out.size 1\""));
        let host = rig.run();
        host.wait_for_log("deleted the parts that 2 dead letters left behind");
        let parts = rig.nats.read("CADDIS_DLQ_PARTS");
        assert!(parts.len() == 1 && parts[0].payload == payload);
        rig.caddis("resume p").succeeded();
        wait_until("the queue to empty", || rig.nats.count("CADDIS_REPLAY") == 0);
        assert_eq!((rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ_PARTS")), (1, 0));
    });
}

#[test]
fn a_sweep_spares_parts_that_are_new_or_have_an_owner() {
    // It has no need to purge the replay queue.
    let settings = r#"max_payload: 8192
        authorization { users: [{ user: a, password: a, permissions: {
            publish: { deny: ["$JS.API.STREAM.PURGE.CADDIS_REPLAY"] }
        } }] }
        no_auth_user: a"#;
    let rig = Rig::on(Server::start(Version::Oldest, settings), &config_of_p(""));
    let mut host = rig.run();
    let payload = padded("reject no", 7_600);
    (0..3).for_each(|_| rig.nats.publish("in.p", payload.clone()));
    rig.nats.wait_for_count("CADDIS_DLQ", 3);
    host.stop();

    let broker = connect(&rig.server.url());
    let store = Store { broker: &broker, namespace: &Namespace::default() };
    let mut sweeper = Sweeper::default();
    let mut sweep = || RUNTIME.block_on(sweeper.sweep(store)).unwrap();
    assert_eq!([sweep(), sweep()], [0, 0]);

    rig.caddis("dlq replay 1 --yes").succeeded();
    rig.nats.api("STREAM.MSG.DELETE.CADDIS_DLQ", json!({ "seq": 3 }));
    rig.nats.publish(&format!("caddis.parts.{0}.{0}.0", "ab".repeat(16)), "its letter may follow");
    assert_eq!([sweep(), sweep(), sweep()], [1, 1, 0]);
    assert_eq!(rig.nats.count("CADDIS_DLQ_PARTS"), 2);
    assert!(rig.payload_of(&rig.dead_letters(1)[0]) == payload);
}

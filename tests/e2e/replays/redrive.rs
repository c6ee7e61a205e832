//! Replays that nobody asks for.

use caddis::letter_store::{Detail, Store};
use caddis::model::Namespace;
use serde_json::json;

use super::{connect, run_mended, with_letters};
use crate::support::*;

#[test]
fn a_letter_that_cannot_be_redriven_yet_holds_up_no_other_and_has_its_turn() {
    let rig = with_letters(Version::Newest, 2);
    let broker = connect(&rig.server.url());
    let store = Store { broker: &broker, namespace: &Namespace::default() };
    // As a drop leaves it that is killed.
    let letter = RUNTIME.block_on(store.get(1, Detail::Whole)).unwrap().unwrap();
    RUNTIME.block_on(store.reserve(&[(1, letter)])).unwrap();

    let redrive = "redrive = { rounds = 1, initial_delay = \"1s\", causes = [\"reject\"] }";
    let _host = run_mended(&rig, redrive);
    rig.nats.wait_for_count("OUT", 1);
    assert_eq!(rig.dead_letters(1)[0]["seq"], 1);
    rig.nats.edit_stream("CADDIS_REPLAY", "duplicate_window", json!(100_000_000));
    rig.nats.wait_for_count("OUT", 2);
}

#[test]
fn chosen_causes_are_redriven_once_a_round_at_growing_delays() {
    let rig = Rig::new(
        "retry.max_attempts = 1\nredrive = { rounds = 2, initial_delay = \"1s\", causes = [\"retry\"] }",
    );
    let hosts = [rig.run(), rig.run()];
    rig.nats.publish("in.p", "reject no");
    rig.nats.publish("in.p", "mark; retry");
    wait_until("the last round", || rig.nats.stream("CADDIS_DLQ")["state"]["last_seq"] == 4);
    // A third round would come four seconds after the second.
    std::thread::sleep(std::time::Duration::from_secs(5));

    let marks = hosts.iter().flat_map(Process::marks);
    let mut times: Vec<f64> = marks.map(|mark| mark["at"].as_f64().unwrap()).collect();
    times.sort_by(f64::total_cmp);
    assert!(
        times.len() == 3 && times[1] - times[0] >= 1.0 && times[2] - times[1] >= 2.0,
        "{times:?}"
    );
    let replays: Vec<_> =
        rig.dead_letters(2).iter().map(|letter| rig.whole(letter)["replays"].clone()).collect();
    assert_eq!(replays, [0, 2]);
}

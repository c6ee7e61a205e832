//! What `dlq replay --wait` reports.

use rustix::process::Signal;
use serde_json::json;

use super::{printed, run_mended, with_letters};
use crate::support::*;

#[test]
fn a_replay_that_fails_again_is_no_success_although_its_new_letter_is_gone() {
    let rig = with_letters(Version::Oldest, 4);
    let script = "concurrency = 1\nconfig.script = \"sleep 300; reject no\"";
    rig.write("config.toml", config_of_p(script));
    let _host = rig.run();
    let mut replay = rig.spawn("dlq replay --all --yes --wait --json");
    wait_until("all to be queued", || rig.nats.stream("CADDIS_DLQ")["state"]["first_seq"] == 5);
    wait_until("one to fail again", || {
        rig.nats.stream("CADDIS_DLQ")["state"]["last_seq"].as_u64() > Some(4)
    });
    replay.signal(Signal::STOP);
    wait_until("all to fail again", || rig.nats.count("CADDIS_REPLAY") == 0);
    rig.caddis("dlq drop --all --yes").succeeded();
    replay.signal(Signal::CONT);
    assert_eq!(replay.exit_code(), Some(1));
    assert_eq!(printed(&replay.log()), json!({ "replayed": 4, "succeeded": 0, "failed": 4 }));
}

#[test]
fn a_replay_that_dedupe_skips_is_counted_apart() {
    let rig = with_letters(Version::Newest, 3);
    let _host = run_mended(&rig, "dedupe = { key = \"subject\" }");
    assert_eq!(
        rig.caddis("dlq replay --all --yes --wait --json").json(),
        [json!({ "replayed": 3, "succeeded": 1, "failed": 0, "skipped": 2 })]
    );
}

#[test]
fn a_replay_that_someone_deletes_has_no_result() {
    let rig = with_letters(Version::Newest, 2);
    rig.write("config.toml", config_of_p("config.script = \"retry 60000\""));
    let _host = rig.run();
    let mut replay = rig.spawn("dlq replay --all --yes --wait");
    wait_until("both to be queued", || rig.nats.count("CADDIS_DLQ") == 0);
    rig.nats.api("STREAM.PURGE.CADDIS_REPLAY", json!(null));
    assert_eq!(replay.exit_code(), Some(1));
    assert_has(replay.log(), "0 succeeded, 0 failed again, 2 with no result");
}

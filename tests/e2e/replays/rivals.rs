//! Each letter has one fate, and a drop saves what it takes.

use std::collections::BTreeSet;
use std::fs;

use caddis::letter_store::{Store, Sweeper};
use caddis::model::Namespace;
use serde_json::{Value, json};

use super::{MENDED, connect, padded, printed, with_letters};
use crate::support::*;

fn saved(rig: &Rig, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(rig.path(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Has drops and replays race for `count` letters, of which some have parts on a small broker.
fn race(project: &Project, url: &str, count: usize) {
    let nats = Client::connect(url);
    let mut host = project.run();
    let size = |index| if index % 20 == 0 { 8_000 } else { 20 };
    nats.publish_all((0..count).map(|index| ("in.p".into(), padded("reject no", size(index)))));
    nats.wait_for_count("CADDIS_DLQ", count);
    host.stop();
    let config = fs::read_to_string(project.path("config.toml")).unwrap();
    project.write("config.toml", config + MENDED);
    let _host = project.run();

    let spawn = |command| project.spawn(&format!("dlq {command} --all --yes --json"));
    // It reads ahead, so it is sure to hold letters that the others have taken since.
    let slow = spawn("replay --wait --rate 10/s");
    wait_until("it to read ahead", || nats.count("OUT") >= 8);
    let mut rivals = [slow, spawn("drop"), spawn("replay"), spawn("drop"), spawn("replay")];
    let results = rivals.each_mut().map(|rival| {
        assert_eq!(rival.exit_code(), Some(0), "{}", rival.log());
        printed(&rival.log())
    });
    let sum = |field| results.iter().filter_map(|it| it[field].as_u64()).sum::<u64>() as usize;
    assert_eq!(sum("replayed") + sum("dropped"), count, "{results:?}");
    assert_eq!(results[0]["succeeded"], results[0]["replayed"]);
    wait_until("the queue to empty", || nats.count("CADDIS_REPLAY") == 0);
    // A replay that loses may have stored parts again.
    let (broker, mut sweeper) = (connect(url), Sweeper::default());
    let store = Store { broker: &broker, namespace: &Namespace::default() };
    for _ in 0..2 {
        RUNTIME.block_on(sweeper.sweep(store)).unwrap();
    }
    let left = ["OUT", "CADDIS_DLQ", "CADDIS_DLQ_PARTS"].map(|stream| nats.count(stream));
    assert_eq!(left, [sum("replayed"), 0, 0], "{results:?}");
}

#[test]
fn drops_beside_replays_give_each_letter_one_fate() {
    for version in Version::BOTH {
        let rig = Rig::on(Server::start(version, "max_payload: 8192"), &config_of_p(""));
        race(&rig, &rig.server.url(), 600);
    }
}

#[test]
fn a_cluster_gives_each_letter_one_fate_too() {
    for version in Version::BOTH {
        let cluster = Cluster::start(version, 3);
        let project =
            Project::at(&cluster.urls(), &format!("dlq.replicas = 3\n{}", config_of_p("")));
        race(&project, &cluster.urls(), 300);
    }
}

#[test]
fn a_drop_leaves_a_letter_whose_replay_was_cut_short_to_that_replay() {
    let rig = with_letters(Version::Newest, 0);
    crate::dead_letters::store_sample(&rig, include_str!("../../stored/replay-v1.json"));
    rig.caddis("dlq drop 1 --yes --export saved").fails(0, &["dropped 0", "took 1 dead letter"]);
    assert_eq!((saved(&rig, "saved").len(), rig.nats.count("CADDIS_DLQ")), (0, 0));
    let _host = rig.run();
    assert_eq!(rig.nats.echoes(1)[0]["payload"], "echo");
}

#[test]
fn a_drop_needs_no_room_in_the_replay_queue() {
    let rig = with_letters(Version::Newest, 3);
    rig.nats.edit_stream("CADDIS_REPLAY", "max_bytes", json!(1));
    assert_has(rig.caddis("dlq drop --all --yes").text(), "dropped 3");
}

#[test]
fn a_drop_with_an_export_takes_exactly_what_it_has_saved() {
    let rig = with_letters(Version::Newest, 40);
    let before = rig.caddis("dlq export --all").json();
    rig.caddis("dlq drop --all --yes --export absent/saved").fails(2, &["cannot export"]);
    rig.caddis("dlq drop --all --dry-run --export saved").succeeded();
    assert!(!rig.path("saved").exists() && rig.nats.count("CADDIS_DLQ") == 40);

    // The file may grow to a few letters only. The shell ignores the signal, so the write fails.
    let script = "trap '' XFSZ; ulimit -f 16; exec \"$0\" dlq drop --all --yes --export saved";
    let cut_short = rig.command("sh").args(["-c", script, CADDIS]).output().unwrap();
    assert_has(String::from_utf8_lossy(&cut_short.stderr), "cannot write to");
    let sequences = |letters: Vec<Value>| -> BTreeSet<_> {
        letters.iter().map(|letter| letter["seq"].as_u64().unwrap()).collect()
    };
    let (gone, left) = (sequences(saved(&rig, "saved")), sequences(rig.dead_letters(1)));
    assert!(!gone.is_empty() && gone.is_disjoint(&left) && gone.len() + left.len() == 40);

    let marked = format!("dlq replay {} --yes", left.first().unwrap());
    rig.caddis(&marked).fails(1, &["replayed 0", "a `dlq drop` of it was interrupted"]);

    rig.nats.publish("caddis.dlq.p", "a stranger");
    rig.caddis("dlq drop 41 --yes --export saved").fails(1, &["dropped 0", "passed over 1"]);
    rig.caddis("dlq drop --all --yes --export saved").fails(1, &["passed over 1"]);
    assert_eq!((saved(&rig, "saved"), rig.nats.count("CADDIS_DLQ")), (before, 1));
}

//! The samples are what version 1 of each format stores. They must stay readable, so never edit them.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::{settings, total};
use crate::dead_letters::publish_raw;
use crate::support::*;

const EXPORT: &str = include_str!("../../stored/state-export-v1.jsonl");

fn store(rig: &Rig, sample: &str) {
    for message in serde_json::from_str::<Vec<Value>>(sample).unwrap() {
        let [subject, headers, payload] =
            ["subject", "headers", "payload_base64"].map(|it| message[it].as_str().unwrap());
        let payload = BASE64_STANDARD.decode(payload).unwrap();
        publish_raw(&rig.server, subject.as_bytes(), headers.as_bytes(), &payload);
    }
}

#[track_caller]
fn assert_holds_the_sample(rig: &Rig) {
    let records = |export: &str| {
        let mut lines = Vec::from_iter(export.lines().skip(1).map(String::from));
        lines.sort();
        lines
    };
    assert_eq!(records(&rig.caddis("state export p").text()), records(EXPORT));
}

#[test]
fn stored_records_and_timers_of_format_1_open_and_fire() {
    let rig = Rig::new(&settings("timers = true"));
    rig.run().stop();
    store(&rig, include_str!("../../stored/state-v1.json"));
    assert_holds_the_sample(&rig);
    store(&rig, include_str!("../../stored/timers-v1.json"));
    let _host = rig.run();
    rig.nats.wait_for_count("OUT", 3);
    assert_eq!(total(&rig, "ada"), 117);
    let later = rig.nats.read("OUT").into_iter().find(|it| *it.subject == *"out.later").unwrap();
    assert_eq!(later.headers.unwrap().get("Tenant").unwrap().as_str(), "north");
    assert_eq!(later.payload, "xxx");
}

#[test]
fn an_export_and_a_note_of_a_store_in_format_1_open() {
    let rig = Rig::new(&settings(""));
    let imported = rig.caddis_with_input("state import p --json", EXPORT.as_bytes()).json();
    assert_eq!(imported, [json!({ "imported": 2, "start": 8 })]);
    assert_holds_the_sample(&rig);
    let note = include_str!("../../stored/store-v1.json");
    rig.nats.publish("$KV.caddis_control.store.state.p", note);
    rig.caddis("state get p ada").fails(1, &["created again"]);
}

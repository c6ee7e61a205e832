use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{BEARER, Site, attribute};
use crate::support::*;

fn listed(page: &str) -> Vec<u64> {
    page.split("name=\"seq\" value=\"")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn pages_reach_every_letter_once_and_follow_what_commands_remove() {
    let site = Site::with_letters(120);
    let (mut page, mut seen) =
        (site.wait_for_page("/letters?pipeline=p", "1–50 of 120"), Vec::new());
    while page.contains("rel=\"next\"") {
        seen.extend(listed(&page));
        page = site.get(&attribute(&page, "rel=\"next\" href=\"")).text();
    }
    seen.extend(listed(&page));
    assert!(seen.into_iter().eq((1..=120).rev()));

    site.rig.caddis("dlq drop 1 60 120 --yes").succeeded();
    site.wait_for_page("/letters", "117 dead letters in 1 group");
    site.rig.nats.api("STREAM.PURGE.CADDIS_DLQ", json!({ "keep": 2 }));
    site.wait_for_page("/letters", "1–2 of 2");
    site.rig.nats.api("STREAM.DELETE.CADDIS_DLQ", Value::Null);
    site.wait_for_page("/letters", "No dead letters");
    site.rig.nats.publish("in.p", "reject again");
    assert_eq!(listed(&site.wait_for_page("/letters", "1–1 of 1")), [1]);
}

#[test]
fn a_drop_takes_only_the_letters_that_were_counted() {
    let site = Site::with_letters(30);
    site.rig.nats.publish("in.p", "not a command");
    site.rig.dead_letters(31);
    let action =
        site.confirmation("action=drop&all=true&code=asked&since=1h", "Drop 30 dead letters?");
    site.rig.nats.publish("in.p", "reject late");
    site.rig.dead_letters(32);
    assert_eq!(site.send("POST /letters/confirm?action=drop&all=true", &[BEARER], "").status, 400);
    site.wait_for_page(&site.submit(&action, ""), "Dropped 30 dead letters");
    let left: BTreeSet<_> =
        site.rig.dead_letters(2).iter().map(|letter| letter["seq"].as_u64().unwrap()).collect();
    assert_eq!(left, BTreeSet::from([31, 32]));
    assert_has(site.host.log(), "console: drop 30 dead letters: --all --code \"asked\" --since");
}

#[test]
fn a_slow_replay_can_be_stopped_and_loses_nothing() {
    let site = Site::with_letters(200);
    let action = site.confirmation("action=replay&all=true", "Replay 200 dead letters?");
    assert_eq!(site.send(&format!("POST {action}"), &[BEARER], "rate=fast").status, 400);
    let job = site.submit(&action, "rate=2%2Fs");
    site.wait_for_page("/letters", "is under way");
    let colleague = site.post(&action, "rate=2%2Fs").text();
    ["That was not done", "same letters is under way", &job]
        .iter()
        .for_each(|part| assert_has(&colleague, part));
    wait_until("a replay to fail again", || {
        site.rig.nats.stream("CADDIS_DLQ")["state"]["last_seq"].as_u64() > Some(200)
    });
    site.submit(&job, "");
    site.wait_for_page(&job, "Stopped after");
    wait_until("all to be dead letters", || {
        site.rig.nats.count("CADDIS_REPLAY") == 0 && site.rig.nats.count("CADDIS_DLQ") == 200
    });
}

#[test]
fn a_binary_payload_is_shown_as_hex_and_downloads_whole() {
    let (site, payload) = (Site::with_letters(0), b"\x00\xff<b>".repeat(5_000));
    site.rig.nats.publish("in.p", payload.clone());
    let page = site.wait_for_page("/letters/1", "000000  00 ff 3c 62 3e");
    assert_has(&page, "only the beginning");
    assert_lacks(page, "/letters/1/edit");
    let download = site.get("/letters/1/payload");
    assert_eq!(
        (download.header("content-type"), &download.body),
        ("application/octet-stream", &payload)
    );
    let whole: Value = serde_json::from_slice(&site.get("/letters/1/json").body).unwrap();
    assert_eq!(whole, site.rig.whole(&whole));
    assert_has(site.get("/letters/1/edit").text(), "cannot be edited here");
}

#[test]
fn a_letter_that_cannot_be_read_is_not_passed_over_in_silence() {
    let site = Site::with_letters(0);
    site.rig.nats.publish("caddis.dlq.p", "a stranger");
    assert_lacks(site.wait_for_page("/letters", "href=\"/letters/1\""), "No dead letters");
    assert_has(site.get("/letters/1").text(), "caddis dlq drop");
    site.rig.caddis("dlq drop 1 --yes").succeeded();
    site.wait_for_page("/letters", "No dead letters");
}

#[test]
fn a_replay_that_leaves_no_dead_letter_is_not_taken_for_a_success() {
    let site = Site::with_letters(3);
    site.rig.caddis("pause p").succeeded();
    wait_until("the pause", || site.rig.status("p")["hosts"][0]["state"] == "paused");
    let action = site.confirmation("action=replay&all=true", "all run at once when the pause ends");
    assert_lacks(site.get(&action).text(), "name=\"rate\"");
    let job = site.submit(&action, "");
    site.wait_for_page(&job, "Waiting for the result");
    site.rig.nats.api("STREAM.PURGE.CADDIS_REPLAY", Value::Null);
    assert_has(site.wait_for_page(&job, "succeeded"), "0 succeeded. No host reported on 3");
}

#[test]
fn a_backlog_that_the_stream_deletes_shows_on_the_overview_and_in_a_pause() {
    let site = Site::with_letters(0);
    site.rig.nats.edit_stream("IN", "max_msgs", json!(3));
    site.rig.pause("p");
    site.rig.nats.publish_numbered("in.p", "ok", 10);
    for path in ["/", "/pipelines/p"] {
        site.wait_for_page(path, " 7 messages before they were handled");
    }
}

#[test]
fn a_filter_takes_what_is_copied_from_a_page_with_spaces_around_it() {
    let site = Site::with_letters(2);
    let time = attribute(&site.wait_for_page("/letters/1", " UTC"), "Z\" title=\"");
    let fields = [("since", &*time), ("code", "asked"), ("pipeline", "p"), ("subject", "in.p")];
    let query = serde_html_form::to_string(fields.map(|(name, it)| (name, format!(" {it} "))));
    site.wait_for_page(&format!("/letters?{}", query.unwrap()), "1–2 of 2");
}

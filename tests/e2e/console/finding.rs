//! The search box, and the filters that look into dead letters.

use std::time::Duration;

use serde_json::json;

use super::browser::{Browser, PHONE};
use super::{BEARER, Site, TOKEN, admin, attribute};
use crate::finding::SMALL_PULLS;
use crate::support::*;

const MARKUP: &str = "<img src=x onerror=document.title='run'>";

#[test]
fn the_search_box_draws_a_messages_way_and_a_long_search_can_be_stopped() {
    let next = pipeline("q", "stream = \"OUT\"\nsubjects = []\nconfig.script = \"reject <b>no\"");
    let (port, server) = (Port::reserve(), Server::start(Version::Newest, SMALL_PULLS));
    let road = Delay::to(server.port.number, Duration::from_millis(20));
    let mut rig = Rig::on(server, &(config_of_p("") + &next + &admin(&port)));
    rig.project = rig.project.with("NATS_URL", &road.url).with("TOKEN", TOKEN);
    let site = Site { host: rig.run(), rig, port };
    let nats = &site.rig.nats;
    for id in [1234, 5] {
        nats.publish(
            "in.p",
            json!({ "id": id, "note": MARKUP, "script": "forward out.<i>" }).to_string(),
        );
    }
    site.rig.dead_letters(2);
    nats.wait_until_settled("IN", "p");
    let browser = Browser::signed_in(&site.port, "/", PHONE);
    browser.fill(".top [name=q]", "IN json:/id=1234 --since 1h\n");
    browser.wait_for(".way .step .state", "done");
    assert_eq!(browser.text(".way li li .state"), "dead");
    for part in [MARKUP, "out.<i>", "<b>no"] {
        assert_has(browser.text(".way"), part);
    }
    let count =
        |selector| browser.evaluate(&format!("document.querySelectorAll('{selector}').length"));
    assert_eq!((count(".way"), count(".way :is(img, b, i)")), (json!(1), json!(0)));
    browser.inspect("trace");
    browser.press("Dead letter");
    browser.wait_for("#reason", "<b>no");

    browser.fill(".top [name=q]", "json:/id=1234\n");
    browser.wait_for("main [role=alert]", "Begin with a stream, such as IN or OUT");

    nats.publish_numbered("in.other", "", 10_000);
    browser.fill("main [name=q]", "IN json:/id=5\n");
    browser.wait_for("#searching", "Reading stream IN");
    browser.press("Stop");
    browser.wait_for("#found", "stopped before the end");
    browser.wait_for(".way", "IN 2");
    assert_eq!(nats.stream("IN")["state"]["consumer_count"], 1);
    assert_eq!(json!(browser.complaints()), json!([]));
}

#[test]
fn letters_are_filtered_and_counted_for_a_drop_by_their_content() {
    let site = Site::with_letters(30);
    site.wait_for_page("/letters?contains=%232", "1–11 of 11");
    site.wait_for_page(
        "/letters/confirm?contains=%232&action=drop&all=true",
        "Drop 11 dead letters?",
    );
    site.rig.nats.publish("in.p", r##"{"id":"#2","script":"reject no"}"##);
    let letter = site.rig.whole(&site.rig.dead_letters(31)[30]);
    site.wait_for_page("/letters?contains=%232", "1–12 of 12");
    site.wait_for_page("/letters?contains=%232+", "No dead letter passes");
    site.wait_for_page("/letters?match=json:/id%3D%232", "1–1 of 1");
    site.wait_for_page(&format!("/letters?id={}", letter["id"].as_str().unwrap()), "1–1 of 1");
    let digest = letter["handler_digest"].as_str().unwrap();
    site.wait_for_page(&format!("/letters?handler={digest:.8}"), "1–31 of 31");
    site.wait_for_page(&format!("/letters?handler={}", &digest[1..]), "No dead letter passes");
    assert_has(site.get("/letters?match=id").text(), "Key and value: write a key");

    site.rig.nats.publish("in.p", "reject-as  asked");
    let page = site.wait_for_page("/letters?contains=reject-as", "1–1 of 1");
    let group = attribute(&page, "<th class=\"number\" scope=\"row\"><a href=\"");
    assert_has(&group, "exact_code=true");
    let query = group.replace("/letters?", "").replace("&contains=reject-as", "");
    site.confirmation(&format!("{query}&action=drop&all=true"), "Drop 1 dead letter?");

    let search = |from: &str| {
        site.send("GET /trace?q=IN+1", &[BEARER, &format!("Sec-Fetch-Site: {from}")], "")
    };
    assert_has(search("cross-site").text(), "Press Find to run this search");
    site.wait_for_page(
        search("none").header("location"),
        "Searched stream IN for the message with the sequence 1",
    );
}

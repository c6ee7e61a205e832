//! A page that changes under someone's hands, in a browser.

use serde_json::json;

use super::Site;
use super::browser::{Browser, DESKTOP, PHONE};
use crate::support::*;

#[test]
fn after_back_the_same_letters_are_ticked_and_dropped() {
    let site = Site::with_letters(5);
    let browser = Browser::signed_in(&site.port, "/letters", DESKTOP);
    browser.wait_for("main", "1–5 of 5");
    for sequence in [3, 4, 5] {
        browser.click(&format!("[name=seq][value='{sequence}']"));
    }
    browser.press("#4");
    browser.wait_for("h1", "Dead letter 4");
    site.rig.nats.publish_numbered("in.p", "reject late", 3);
    site.wait_for_page("/letters", "1–8 of 8");
    browser.back();
    browser.wait_for("main", "1–8 of 8");
    browser.press("Drop selected");
    browser.wait_for("h1", "Drop 3 dead letters?");
    let listed = "[...document.querySelectorAll('#picked th')].map((cell) => cell.textContent)";
    assert_eq!(browser.evaluate(listed), json!(["#3", "#4", "#5"]));
    browser.inspect("confirm-picked");
    browser.press("Drop 3 dead letters");
    browser.wait_for("h1", "Dropped 3");
    let left = site.rig.dead_letters(5);
    assert_eq!(json!(Vec::from_iter(left.iter().map(|it| &it["seq"]))), json!([1, 2, 6, 7, 8]));

    browser.open("/letters");
    browser.press("Drop all");
    browser.wait_for("#filter", "There is no filter");
    browser.open("/letters?code=asked&subject=in.p");
    browser.press("Drop all");
    browser.wait_for("#filter", "CodeaskedSubjectin.p");
    assert_eq!(json!(browser.complaints()), json!([]));
}

#[test]
fn pause_never_turns_into_resume_under_the_focus_or_the_pointer() {
    let site = Site::with_letters(0);
    let browser = Browser::signed_in(&site.port, "/pipelines/p", PHONE);
    browser.wait_for("h1", "running");
    browser.evaluate(
        "(() => {
            const pause = document.querySelector('form[action$=pause] button');
            pause.focus();
            window.spot = pause.getBoundingClientRect();
            addEventListener('submit', (event) => (sessionStorage.sent = event.target.action));
        })()",
    );
    site.rig.caddis("pause p").succeeded();
    browser.wait_for("h1", "paused");
    let under_the_pointer = browser.evaluate(
        "document.elementFromPoint(spot.x + spot.width / 2, spot.y + spot.height / 2).textContent",
    );
    browser.press_enter();
    assert_eq!(browser.evaluate("sessionStorage.sent ?? 'nothing'"), "nothing");
    assert_eq!(under_the_pointer, "Pause");
    assert_eq!(site.rig.status("p")["state"], "paused");
    browser.double_click("form[action$=resume] button");
    browser.wait_for("#receipt", "You resumed p.");
    browser.wait_for("h1", "running");
    browser.inspect("resumed");
}

#[test]
fn two_people_at_once_each_learn_what_they_did_and_keep_their_place() {
    let site = Site::with_letters(60);
    let list = "/letters?code=asked&from=10";
    let [desk, phone] = [DESKTOP, PHONE].map(|width| Browser::signed_in(&site.port, list, width));
    let tick = |browser: &Browser, sequences: &[u64]| {
        browser.wait_for("main", "51–60 of 60");
        sequences.iter().for_each(|it| browser.click(&format!("[name=seq][value='{it}']")));
    };
    tick(&phone, &[1]);
    phone.press("Drop selected");
    phone.press("Cancel");
    phone.wait_for_address(list);

    // Both confirm letter 2.
    tick(&phone, &[1, 2]);
    tick(&desk, &[2, 3]);
    for browser in [&phone, &desk] {
        browser.press("Drop selected");
        browser.wait_for("h1", "Drop 2 dead letters?");
    }
    phone.evaluate("addEventListener('submit', () => (sessionStorage.sent = true))");
    phone.end_double_click("button.primary");
    assert_eq!(phone.evaluate("sessionStorage.sent ?? 'nothing'"), "nothing");
    phone.double_click("button.primary");
    phone.wait_for("h1", "Dropped 2 dead letters");
    assert_lacks(phone.text("main"), "Another");
    desk.double_click("button.primary");
    desk.wait_for("h1", "Dropped 1 dead letter");
    assert_has(desk.text("#outcome"), "took 1 of your 2 dead letters first");
    assert_has(desk.text("#other"), "A drop of 2 dead letters began");
    desk.inspect("overtaken");
    desk.back();
    desk.wait_for("h1", "None of those letters is left");
    desk.press("Dead letters");
    desk.wait_for_address(list);
    phone.press("Back to the dead letters");
    phone.wait_for_address(list);

    // An edit outlasts Back, and is warned of if it is broken JSON.
    phone.press("#5");
    phone.press("Edit and replay");
    phone.fill("textarea", "{\"script\": \"ok\"");
    phone.back();
    phone.press("Edit and replay");
    wait_until("the draft", || phone.evaluate("document.querySelector('#draft').hidden") == false);
    phone.press("Replay 1 dead letter");
    phone.wait_for("main [role=alert]", "not valid JSON");
    phone.inspect("broken-edit");
    phone.fill("textarea", "{\"script\": \"echo\"}");
    phone.double_click("button.primary");
    phone.wait_for("#outcome", "1 succeeded");
    phone.press("Back to the dead letters");
    phone.wait_for_address(list);
    assert_eq!([site.rig.nats.count("OUT"), site.rig.nats.count("CADDIS_DLQ")], [1, 56]);
    assert_eq!(json!([desk.complaints(), phone.complaints()]), json!([[], []]));
}

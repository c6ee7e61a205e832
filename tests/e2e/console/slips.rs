//! A page that changes under someone's hands, in a browser.

use serde_json::json;

use super::browser::Browser;
use super::{Site, TOKEN};

fn signed_in(site: &Site, path: &str) -> Browser {
    let browser = Browser::start(&site.port);
    browser.open(path);
    browser.fill("[name=token]", &format!("{TOKEN}\n"));
    browser.wait_for(".top", "Sign out");
    browser
}

#[test]
fn after_back_the_same_letters_are_ticked_and_dropped() {
    let site = Site::with_letters(5);
    let browser = signed_in(&site, "/letters");
    browser.wait_for("main", "1–5 of 5");
    for sequence in [3, 4, 5] {
        browser.click(&format!("[name=seq][value='{sequence}']"));
    }
    browser.press("#4");
    browser.wait_for("h1", "Dead letter 4");
    site.rig.nats.publish_numbered("in.p", "reject late", 3);
    site.wait_for_page("/letters", "1–8 of 8");
    browser.evaluate("history.back()");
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
    let browser = signed_in(&site, "/pipelines/p");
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
    browser.press("Resume");
    browser.wait_for("h1", "running");
}

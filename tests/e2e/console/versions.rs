//! Versions and canaries, in a browser.

use serde_json::json;

use super::browser::Browser;
use super::*;

#[test]
fn a_canary_is_watched_promoted_and_rolled_back() {
    let site = Site::new(&format!("{STREAMS}{}", pipeline("p", "deploy = true")));
    let (rig, states) = (&site.rig, |rig: &Rig| {
        Vec::from_iter(rig.caddis("versions p --json").json().iter().map(|it| it["state"].clone()))
    });
    rig.write("one.wasm", component("", ""));
    rig.write("two.wasm", component("(func)", ""));
    rig.caddis("deploy p one.wasm --note <b>first</b>").succeeded();
    let mut command = rig.spawn("deploy p two.wasm --canary 50 --for 10m");
    let page = site.wait_for_page("/pipelines/p", "id=\"canary\"");
    let stale = attribute(page.split("Promote").nth(1).unwrap(), "href=\"");

    let browser = Browser::start(&site.port);
    browser.open("/pipelines/p");
    browser.fill("[name=token]", &format!("{TOKEN}\n"));
    browser.wait_for("#versions", "<b>first</b>");
    let counts = "[...document.querySelectorAll('#canary [data-label=Messages]')].map((cell) => +cell.textContent)";
    wait_until("both versions' messages", || {
        // The page shows a canary a moment before the host gives it messages.
        rig.nats.publish_numbered("in.p", "ok", 5);
        let counts = browser.evaluate(counts);
        let [canary, live] = [0, 1].map(|row| counts[row].as_u64().unwrap_or(0));
        canary > 0 && live > 0 && canary + live > 150
    });
    browser.inspect("canary");
    browser.press("Promote");
    browser.wait_for("h1", "Promote the canary?");
    browser.press("Promote the canary");
    assert_eq!(command.exit_code(), Some(0), "{}", command.log());
    assert_eq!(states(rig), ["live", "previous"]);
    assert_has(site.get(&stale).text(), "The versions have changed meanwhile");

    browser.wait_for("#receipt", "You promoted the canary");
    browser.wait_for("#versions", "previous");
    browser.press("Roll back to this");
    browser.wait_for("h1", "Roll back to this version?");
    browser.press("Roll back to this version");
    browser.wait_for("#versions", "rolled-back");
    assert_eq!(states(rig), ["live", "rolled-back"]);
    assert_eq!(json!(browser.complaints()), json!([]));
}

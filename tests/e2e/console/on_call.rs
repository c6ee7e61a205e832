//! The morning after an incident, in a browser.

use rustix::process::Signal;
use serde_json::json;

use super::browser::Browser;
use super::{Site, TOKEN, admin};
use crate::support::*;

const MARKUP: &str =
    "</pre></textarea><script>window.ran=1</script><img src=x onerror=window.ran=1>";

/// `receipts` has a full output stream, unless it is mended.
fn shop(is_mended: bool) -> String {
    let (price, unruly) = (guest("price"), guest("unruly"));
    let (room, script) =
        if is_mended { (1_000_000, "ok") } else { (20, "panic no exchange rate for CHF") };
    format!(
        r#"
        streams.ORDERS.subjects = ["orders.>"]
        streams.PRICED.subjects = ["priced.>"]
        streams.RECEIPTS = {{ subjects = ["receipts.>"], max_messages = {room}, discard = "new" }}
        streams.REFUNDS.subjects = ["refunds.>"]

        [pipelines.price]
        handler = {price:?}
        stream = "ORDERS"
        allow.publish = ["priced.orders"]
        config = {{ currency = "EUR", api_key.env = "TOKEN", password = "typed-in" }}

        [pipelines.receipts]
        handler = {unruly:?}
        stream = "PRICED"
        allow.publish = ["receipts.sent"]
        config.script = "forward receipts.sent"
        retry.max_delay = "1s"

        [pipelines.refunds]
        handler = {unruly:?}
        stream = "REFUNDS"
        retry.max_attempts = 1
        config.script = "log converting to EUR; {script}"

        [pipelines.audit]
        handler = {unruly:?}
        stream = "ORDERS"
        config.script = "ok"
        "#
    )
}

fn send_orders(site: &Site, count: usize, items: &str) {
    let order = |number| json!({ "id": format!("A-{number}"), "items": serde_json::from_str::<serde_json::Value>(items).unwrap() });
    site.rig.nats.publish_all(
        (0..count)
            .map(|number| ("orders.created".into(), order(1_000 + number).to_string().into())),
    );
}

#[test]
fn someone_on_call_finds_mends_and_replays() {
    const ITEMS: &str = r#"[{ "sku": "TEA-1", "quantity": 2, "unit_cents": 450 }]"#;
    let site = Site::new(&shop(false));
    let (browser, nats) = (Browser::start(&site.port), &site.rig.nats);

    // A shared link survives the sign-in.
    browser.open("/letters?cause=trap");
    browser.inspect("sign-in");
    browser.fill("[name=token]", "a guess\n");
    browser.wait_for("[role=alert]", "not the token");
    browser.fill("[name=token]", &format!("{TOKEN}\n"));
    browser.wait_for("main", "No dead letter passes this filter");
    browser.press("show them all");
    browser.wait_for("main", "No dead letters");
    browser.inspect("empty");

    // The overview follows the incident without being loaded again.
    browser.open("/");
    browser.evaluate("window.isSamePage = true");
    let mut dead = 0;
    for (good, empty, refunds) in
        [(150, 4, 20), (420, 12, 90), (300, 30, 160), (520, 9, 110), (260, 5, 40)]
    {
        send_orders(&site, good, ITEMS);
        send_orders(&site, empty, "[]");
        nats.publish_all((0..refunds).map(|number| {
            (
                "refunds.requested".into(),
                json!({ "order": format!("A-{number}"), "cents": 1250, "currency": "CHF" })
                    .to_string()
                    .into(),
            )
        }));
        dead += empty + refunds;
        browser.wait_for(".figure:last-child", &dead.to_string());
    }
    browser.wait_for(".notice.danger", "receipts is blocked");
    browser.wait_for(".notice.danger", "What to do: Make room in the stream");
    browser.wait_for(".diagram", "price feeds PRICED");
    wait_until("the chart", || {
        browser.evaluate("window.isSamePage && !!document.querySelector('.chart.waiting polyline')")
            == true
    });
    browser.inspect("overview");

    // Pausing, by keyboard alone.
    browser.tab_to("price");
    browser.wait_for("#usage", "Fuel");
    assert_has(browser.text("main"), "[secret] from the variable TOKEN");
    [TOKEN, "typed-in"]
        .iter()
        .for_each(|secret| assert_lacks(site.get("/pipelines/price").text(), secret));
    let digest = wait_for("the host's answer", || {
        site.rig.status("price")["hosts"][0]["handler_digest"].as_str().map(str::to_owned)
    });
    browser.wait_for("#hosts", &digest[..12]);
    browser.inspect("pipeline");
    browser.tab_to("Pause");
    browser.wait_for("h1", "paused");
    assert_eq!(site.rig.status("price")["state"], "paused");
    browser.tab_to("Resume");
    browser.wait_for("#receipt", "You resumed price.");
    // It is running, or else failing if the empty orders happened to end last.
    wait_until("the badge", || {
        ["running", "failing"].iter().any(|it| browser.text("h1").contains(it))
    });

    // Two problems, and the story of one.
    browser.open("/letters");
    browser.wait_for("main", "480 dead letters in 2 groups");
    browser.inspect("letters");
    browser.press("420");
    browser.wait_for("main", "420 dead letters in 1 group");
    let group = browser.evaluate("location.pathname + location.search");
    browser.click("#letters th a");
    browser.wait_for("#reason", "no exchange rate for CHF");
    for (selector, part) in [
        ("#backtrace", "explode"),
        ("#output", "converting"),
        ("#payload", "\n  \"cents\": 1250,"),
        ("#headers", "Nats-Msg-Id"),
    ] {
        assert_has(browser.text(selector), part);
    }
    let command = browser.text(".command");
    site.rig
        .caddis(command.strip_prefix("caddis ").unwrap())
        .fails(1, &["no exchange rate for CHF"]);

    // Too early: it fails again, and shows its history.
    browser.press("Replay…");
    browser.press("Replay 1 dead letter");
    browser.press("See why");
    browser.wait_for("#history", "replayed by hand");
    browser.inspect("letter");

    site.rig.write("config.toml", shop(true) + &admin(&site.port));
    site.host.signal(Signal::HUP);
    site.host.wait_for_log("reloaded");
    browser.open(group.as_str().unwrap());
    browser.press("Replay all 420");
    browser.wait_for("h1", "Replay 420 dead letters?");
    browser.inspect("confirm");
    browser.fill("[name=rate]", "200/s\n");
    browser.wait_for("#outcome", "420 succeeded");
    browser.inspect("replayed");

    // One order is corrected, and the rest are dropped.
    browser.press("Back to the dead letters");
    browser.wait_for_address(group.as_str().unwrap());
    browser.press("show them all");
    browser.wait_for("main", "60 dead letters in 1 group");
    browser.click("#letters th a");
    browser.press("Edit and replay");
    browser.fill("textarea", &format!("{{\"id\": \"mended\",\n\"items\": {ITEMS}}}"));
    browser.inspect("edit");
    browser.press("Replay 1 dead letter");
    browser.wait_for("#outcome", "1 succeeded");
    assert_has(String::from_utf8_lossy(&nats.read("PRICED").pop().unwrap().payload), "mended");
    browser.open("/letters");
    browser.click("#every");
    browser.click("[name=seq]");
    browser.press("Drop selected");
    browser.press("Drop 49 dead letters");
    browser.wait_for("h1", "Dropped 49");
    assert_eq!(nats.count("CADDIS_DLQ"), 10);
    wait_until("every receipt", || nats.count("RECEIPTS") == 1_651);
    assert_eq!(json!(browser.complaints()), json!([]));
}

#[test]
fn markup_stays_text_everywhere() {
    let site = Site::new(&format!(
        "{STREAMS}{}",
        pipeline("p", "subjects = [\"in.>\"]\nretry.max_attempts = 1")
    ));
    let (subject, payload) =
        ("in.<img/src=x/onerror=alert(1)", format!("\nlog {MARKUP};\nreject-as {MARKUP}"));
    site.rig
        .caddis_with_input(
            &format!("publish {subject} -H <b>:<script>window.ran=1</script>"),
            payload.as_bytes(),
        )
        .succeeded();
    site.rig.dead_letters(1);
    let browser = Browser::start(&site.port);
    browser.open("/");
    browser.fill("[name=token]", &format!("{TOKEN}\n"));
    browser.wait_for("h1", "Pipelines");
    let filtered = format!(
        "/letters?{}",
        serde_html_form::to_string([("code", format!("\">{MARKUP}")), ("pipeline", MARKUP.into())])
            .unwrap()
    );
    let stays_text = |part: &str| {
        browser.wait_for("main", part);
        let found = browser.evaluate(
            "[window.ran ?? 0, document.querySelectorAll('main :is(script, img, b)').length]",
        );
        assert_eq!(found, json!([0, 0]), "{part}");
    };
    for (path, part) in [
        ("/letters", subject),
        (&filtered, MARKUP),
        ("/letters/confirm?action=drop&seq=1", MARKUP),
        ("/letters/1?view=hex", "</pre>"),
        ("/letters/1/edit", MARKUP),
        ("/letters/1", MARKUP),
    ] {
        browser.open(path);
        stays_text(part);
    }
    assert_eq!(
        [browser.text("#payload"), browser.text("#reason"), browser.text("#subject")],
        [&payload, MARKUP, subject]
    );
    assert_has(browser.text("#output"), MARKUP);
    assert_has(browser.text("#headers"), "<b>: <script>");
    browser.inspect("markup");

    // An untouched form gives back every byte.
    browser.press("Edit and replay");
    browser.press("Replay 1 dead letter");
    browser.wait_for("#outcome", "1 failed again");
    assert_eq!(site.rig.payload_of(&site.rig.dead_letters(1)[0]), payload.as_bytes());
    browser.press("See why");
    browser.wait_for("#history", MARKUP);
    stays_text(MARKUP);
    assert!(browser.complaints().is_empty());

    // Even markup that got in would not run.
    browser.evaluate(
        "document.body.insertAdjacentHTML('beforeend', '<img src=x onerror=window.ran=1>')",
    );
    wait_until("the policy to block it", || !browser.complaints().is_empty());
    assert_eq!(browser.evaluate("window.ran ?? 0"), 0);
}

#[test]
fn a_page_says_when_the_broker_or_the_host_has_gone() {
    let mut site = Site::with_letters(0);
    let browser = Browser::start(&site.port);
    browser.open("/");
    browser.fill("[name=token]", &format!("{TOKEN}\n"));
    browser.wait_for("#pipelines", "running");
    site.rig.server.stop();
    browser.wait_for("#disconnected", "Check that nats-server can be reached");
    assert_lacks(browser.text("#pipelines"), "running");
    browser.inspect("no-broker");
    browser.open("/letters");
    browser.wait_for("h1", "No answer from the broker");
    site.rig.server.resume();
    browser.wait_for("main", "No dead letters");

    let is_stale =
        || browser.evaluate("document.querySelector('#stale').checkVisibility()") == true;
    assert!(!is_stale());
    site.host.stop();
    wait_until("the page to say so", is_stale);
    browser.inspect("no-host");
    site.host = site.rig.run();
    wait_until("the page to recover", || !is_stale());
    browser.click(".top button");
    browser.wait_for("[role=alert]", "You are signed out.");
}

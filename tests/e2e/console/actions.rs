//! Every action says what it did, or that it did nothing.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::{Site, attribute};
use crate::support::*;

#[test]
fn an_action_that_did_not_happen_says_so_and_is_offered_again() {
    let mut site = Site::with_letters(1);
    let [live, expired] = [i64::MAX, 1].map(|second| {
        let (name, value) = site.session_until(second);
        format!("Cookie: {name}={value}")
    });
    wait_until("the session to be known", || site.send("GET /", &[&live], "").status == 200);
    let actions = [
        ("/pipelines/p/pause", "Pause p?"),
        ("/pipelines/p/resume", "Resume p?"),
        ("/letters/confirm?action=drop&seq=1", "Drop 1 dead letter?"),
        ("/letters/1/edit", "Edit and replay"),
    ];
    for (path, offer) in actions {
        for (cookie, way_on) in
            [(&expired, "name=\"next\" value=\""), (&live, "class=\"button primary\" href=\"")]
        {
            let page = site.send(&format!("POST {path}"), &[cookie], "payload=ok&proof=old").text();
            assert_has(&page, "That was not done");
            site.wait_for_page(&attribute(&page, way_on), offer);
        }
    }

    site.rig.server.stop();
    site.wait_for_page("/letters", "No answer from the broker");
    for (path, _) in actions {
        let page = site.post(path, "payload=typed").text();
        for part in
            ["That was not done", "No answer from the broker", "value=\"typed\"", "Try again"]
        {
            assert_has(&page, part);
        }
        assert_eq!(attribute(page.split("<main").nth(1).unwrap(), "action=\""), path);
    }
    site.rig.server.resume();
    site.wait_for_page("/", "state good");
    site.wait_for_page("/letters", "1–1 of 1");
    for (switch, receipt) in [
        ("resume", "was not paused, so nothing changed"),
        ("pause", "You paused <code>p</code>."),
        ("pause", "was paused already, so nothing changed"),
    ] {
        site.wait_for_page(&site.submit(&format!("/pipelines/p/{switch}"), ""), receipt);
    }
}

#[test]
fn a_form_that_is_sent_twice_acts_once_and_a_late_one_says_who_came_first() {
    let site = Site::with_letters(4);
    let edit = || site.submit("/letters/4/edit", "ticket=a&payload=echo");
    let job = edit();
    site.wait_for_page(&job, "1 succeeded");
    assert_eq!((edit(), site.rig.nats.count("OUT")), (job.clone(), 1));
    let late = site.post("/letters/4/edit", "ticket=a&payload=other").text();
    ["That was not done", &job].iter().for_each(|part| assert_has(&late, part));

    let action = site.confirmation("action=replay&all=true", "Replay 3 dead letters?");
    let first = site.submit(&action, "ticket=b");
    site.wait_for_page(&first, "3 failed again");
    assert_eq!(site.submit(&action, "ticket=b"), first);
    let late = site.wait_for_page(&site.submit(&action, "ticket=c"), "Nothing was replayed");
    ["took 3 of your 3 dead letters first", &first].iter().for_each(|part| assert_has(&late, part));
    assert_lacks(late, "succeeded");
}

#[test]
fn a_broken_edit_is_warned_of_and_the_original_stays_in_the_history() {
    side_by_side(["", "order.key = 'subject'\npartitions = 2"], |settings| {
        let site = Site::new(&config_of_p(settings));
        // Too large for a header, so it is stored in parts.
        let original = format!(r#"{{"script": "reject no", "more": "{}"}}"#, "é".repeat(40_000));
        site.rig.nats.publish("in.p", original.clone());
        site.rig.dead_letters(1);
        let warned = site.post("/letters/1/edit", "payload={broken");
        assert_eq!(warned.status, 422);
        ["not valid JSON", "{broken</textarea>"]
            .iter()
            .for_each(|part| assert_has(warned.text(), part));
        for (sequence, form) in [(1, "payload={broken&anyway=true"), (2, "payload={}")] {
            site.wait_for_page(
                &site.submit(&format!("/letters/{sequence}/edit"), form),
                "1 failed again",
            );
        }
        assert_has(site.get("/letters/3").text(), "reject no&quot;");
        assert_eq!(
            [site.get("/letters/3/payload").text(), site.get("/letters/3/original").text()],
            ["{}", &original]
        );
        let whole = site.rig.whole(&site.rig.dead_letters(1)[0]);
        assert_eq!(whole["original_payload_base64"], BASE64_STANDARD.encode(&original));
        let title = format!("Original payload ({} bytes; --json gives all)", original.len());
        assert_has(site.rig.caddis("dlq show 3").text(), &title);
    });
}

#[test]
fn pausing_a_core_pipeline_says_that_its_messages_are_discarded() {
    let site = Site::new(&config_of_p("mode = \"core\""));
    assert_has(site.get("/pipelines/p").text(), "method=\"get\" action=\"/pipelines/p/pause\"");
    assert_has(site.get("/pipelines/p/pause").text(), "during the pause are discarded");
    site.submit("/pipelines/p/pause", "");
    site.wait_for_page("/", "during the pause are discarded");
}

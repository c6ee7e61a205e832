//! A host that uses every feature at once, in a browser.

use serde_json::json;

use super::Site;
use super::browser::{Browser, DESKTOP};
use crate::support::*;

#[test]
fn each_feature_shows_where_it_is_used_and_nowhere_else() {
    let (database, ingress, mock) =
        (Postgres::start(""), Port::reserve(), Mock::failing(503, None));
    let long = "deliveries-to-customers-abroad";
    let stores = "order.key = 'subject'\nstate = true\ntimers.max_bytes = '1MiB'\npartitions = 4";
    let keys = format!(
        "subjects = ['in.to.*']\nper_key.key = 'subject:3'\n{}config.tell = {:?}",
        mock.grant(),
        mock.origin()
    );
    let more = format!(
        "[cron.nightly]\nschedule = '0 3 * * *'\nsubject = 'in.nightly'\n\
         [ingress]\nlisten = '127.0.0.1:{}'\n\
         [webhooks.github]\nsubject = 'in.plain'\nverify = {{ scheme = 'github', secret = {HOOK_SECRET:?} }}\n",
        ingress.number
    );
    let site = Site::new(
        &[
            STREAMS.into(),
            pipeline("totals", stores),
            pipeline("ledger", "allow.sql = ['main']\nonce = true"),
            pipeline(long, &keys),
            pipeline("plain", ""),
            database.table(),
            more,
        ]
        .concat(),
    );
    let nats = &site.rig.nats;
    nats.publish_numbered("in.totals", "add 1; remind +3600000", 3);
    nats.publish_numbered("in.ledger", "sql select 1", 3);
    nats.publish_numbered("in.to.acme", "tell", 12);
    wait_until("the webhook to store", || {
        Poster::to(ingress.number).ask(signed_request("/hooks/github", &[], b"ok")).status < 300
    });

    let browser = Browser::signed_in(&site.port, "/", DESKTOP);
    for (selector, part) in [
        ("#pipelines", "4 partitions · state of 1 key · 3 timers"),
        ("#pipelines", "PostgreSQL"),
        (".notices", "an outage for 1 key: acme"),
        ("#crons", "0 3 * * *"),
        ("#webhooks", "/hooks/github"),
        (".diagram .pipeline.warning .name", long),
        ("#flow", &format!("IN → {long} → OUT")),
    ] {
        browser.wait_for(selector, part);
    }
    browser.inspect("features");
    for (name, selector, part) in [
        ("totals", "#stores", "Keys with state1"),
        ("ledger", "#databases [data-label=Committed]", "3"),
        (long, "#keys", "acme"),
    ] {
        browser.open(&format!("/pipelines/{name}"));
        browser.wait_for(selector, part);
        browser.inspect(&format!("features-{name}"));
    }
    assert_eq!(json!(browser.complaints()), json!([]));

    let page = site.wait_for_page("/pipelines/totals", "<dt>Timers set</dt><dd>3</dd>");
    assert_has(&page, "<dt>Store of timers</dt><dd>0% full</dd>");
    assert_eq!(page.matches("data-label=\"Owner\"").count(), 4);
    let page = site.wait_for_page("/pipelines/ledger", "<code>once</code></dt><dd>by id, for 30d");
    assert_lacks(page, PASSWORD);
    let page = site.get("/pipelines/plain").text();
    ["stores", "databases", "keys", "partitions"]
        .iter()
        .for_each(|id| assert_lacks(&page, &format!("id=\"{id}\"")));
}

use serde_json::json;

use super::{assert_quotes, config_of};
use crate::support::*;

#[test]
fn the_manual_shows_the_plugin_as_it_is() {
    assert_quotes("docs/delivering.md", "rust,ignore", "plugins/deliver/src/lib.rs");
    assert_quotes("docs/delivering.md", "toml", "plugins/deliver/config.toml");
}

#[test]
fn a_slow_and_a_dead_customer_delay_no_other() {
    let (healthy, slow, private) = (Mock::start(), Mock::start(), Mock::start());
    let dead = Mock::failing(503, None);
    // Mocks are on loopback, which only an exact origin reaches.
    let origins = json!(["http://*:*", healthy.origin(), slow.origin(), dead.origin()]);
    let config = config_of("deliver").replace(r#"["https://*:*"]"#, &origins.to_string());
    // Unless they are parked, either customer's messages fill this.
    let config = config + "max_ack_pending = 200\nretry.max_delay = \"2s\"\n";
    let rig = Rig::with_config(Version::Newest, &config);
    let _host = rig.run();
    for (customer, mock, path) in [
        ("healthy", &healthy, "ok"),
        ("slow", &slow, "slow?5000"),
        ("dead", &dead, "ok"),
        ("private", &private, "ok"),
    ] {
        let destination = json!({ "url": format!("{}/{path}", mock.origin()), "secret": "a2V5" });
        let command = format!("publish $KV.destinations.{customer}");
        rig.caddis_with_input(&command, destination.to_string().as_bytes()).succeeded();
    }
    let send = |customer: &str, count: usize| {
        let event = |n: usize| (format!("hooks.{customer}"), json!({ "n": n }).to_string().into());
        rig.nats.publish_all((0..count).map(event));
    };
    for (customer, count) in [("dead", 300), ("slow", 300), ("private", 1), ("nobody", 1)] {
        send(customer, count);
    }
    send("healthy", 20);

    wait_until("the healthy customer's events", || healthy.calls() == 20);
    assert!(slow.calls() < 100 && slow.seen.lock().most_at_once <= 4);
    let (_, headers, _) = healthy.seen.lock().requests[0].clone();
    assert!(headers["webhook-signature"].as_bytes().starts_with(b"v1,"));

    let mut letters = rig.dead_letters(2);
    letters.sort_by_key(|letter| letter["code"].to_string());
    assert_eq!([&letters[0]["code"], &letters[1]["code"]], ["bad-destination", "no-destination"]);
    assert_has(&letters[0]["reason"], "only public addresses");
    assert_eq!(private.calls(), 0);

    let refused = {
        let seen = &mut *dead.seen.lock();
        seen.outage = None;
        seen.requests.len()
    };
    wait_until("all of the dead customer's events", || {
        let requests = &dead.seen.lock().requests[refused..];
        let bodies = requests.iter().map(|(.., body)| body);
        bodies.collect::<std::collections::HashSet<_>>().len() == 300
    });
    assert_eq!(rig.dead_letters(2).len(), 2);
}

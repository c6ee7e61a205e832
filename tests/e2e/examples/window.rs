use jiff::Timestamp;
use serde_json::{Value, json};

use super::{assert_quotes, config_of};
use crate::support::*;

#[test]
fn the_manual_shows_the_plugin_as_it_is() {
    assert_quotes("docs/state.md", "rust,ignore", "plugins/window/src/lib.rs");
    assert_quotes("docs/state.md", "toml", "plugins/window/config.toml");
}

#[test]
fn its_cases_pass() {
    let project = Project::new(&config_of("window"));
    project.write("cases.toml", include_str!("../../../plugins/window/tests/window.toml"));
    assert_has(project.caddis("test cases.toml").text(), "5 cases passed");
}

#[test]
fn a_minute_is_totalled_once_through_a_backlog_and_a_replay() {
    let rig = Rig::with_config(Version::Newest, &config_of("window"));
    rig.run().stop();

    // The grace is chosen so that a minute which has ended closes in a few seconds.
    let now = Timestamp::now().as_second();
    let (minute, closes) = (now / 60 * 60 - 60, now + 6);
    let grace = format!("grace_seconds = {}", closes - (minute + 60));
    rig.write("config.toml", config_of("window").replace("grace_seconds = 30", &grace));
    let sale = |customer: &str, at: i64, cents: i64| {
        let sale = json!({ "customer": customer, "at": at, "cents": cents });
        ("sales.new".to_owned(), sale.to_string().into_bytes())
    };
    let customers = ["ada", "zoë 100%"];
    rig.nats.publish_all((0..200).map(|n| sale(customers[n as usize % 2], minute + n % 60, n)));
    rig.nats.publish_all([sale("ada", now + 3_600, 1)]);
    wait_until("the minute to close", || Timestamp::now().as_second() >= closes);

    // Every sale was stored in time, and is handled too late.
    let _host = rig.run();
    rig.nats.wait_for_count("TOTALS", 2);
    rig.nats.publish_all([sale("ada", minute, 1)]);
    let codes = |letters: Vec<Value>| Vec::from_iter(letters.iter().map(|it| it["code"].clone()));
    assert_eq!(codes(rig.dead_letters(2)), ["future", "late"]);
    assert_eq!(rig.caddis("dlq replay --all --code late --yes --wait").code, 1);
    assert_eq!(codes(rig.dead_letters(2)), ["future", "late"]);

    let mut totals: Vec<Value> = Vec::new();
    rig.nats.read_each("TOTALS", |_, it| totals.push(serde_json::from_slice(&it.payload).unwrap()));
    totals.sort_by_key(|total| total["cents"].as_i64());
    let total = |customer, cents| json!({ "customer": customer, "minute": minute, "cents": cents });
    assert_eq!(totals, [total(customers[0], 9_900), total(customers[1], 10_000)]);
}

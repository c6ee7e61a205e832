//! Exports, imports, and a store that has gone.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{STREAM, settings};
use crate::support::*;

fn contents(rig: &Rig) -> BTreeMap<String, Value> {
    let lines = rig.caddis("state list p --json").json().into_iter();
    lines.map(|line| (line["key"].as_str().unwrap().into(), line)).collect()
}

#[test]
fn any_key_and_any_value_move_to_another_broker() {
    let config = config_of_p(&settings("state.max_value = \"2MiB\""));
    let [from, to] = Version::BOTH.map(|version| Rig::with_config(version, &config));
    let mut lines = vec![
        json!({ "key": "a b\r\n*.>\u{1b}\u{202e}é", "value_base64": "AP8KDQ==" }),
        json!({ "key": "empty", "value": "" }),
        json!({ "key": "large", "value": "x".repeat(1_500_000) }),
        json!({ "key": 0, "value": "first" }),
    ];
    lines.extend((0..3_000).map(|number| json!({ "key": number, "value": { "n": number } })));
    lines.push(json!({ "key": 1, "value": "last" }));
    let file: String = lines.iter().map(|line| format!("{line}\r\n")).collect();
    from.caddis_with_input("state import p", format!("\u{feff}{file}\n").as_bytes()).succeeded();
    let before = contents(&from);
    assert_eq!(before.len(), 3_003);
    assert_eq!([&before["0"]["value"], &before["1"]["value"]], [r#"{"n":0}"#, "last"]);
    assert_eq!(before["a b\r\n*.>\u{1b}\u{202e}é"]["value_base64"], "AP8KDQ==");

    assert_has(from.caddis("state export p all.jsonl").text(), "exported 3003 values");
    std::fs::copy(from.path("all.jsonl"), to.path("all.jsonl")).unwrap();
    to.caddis("state set p 7 other").succeeded();
    assert_has(to.caddis("state import p all.jsonl").text(), "imported 3003 values");
    assert!(contents(&to) == before);
}

#[test]
fn a_bad_file_is_explained_and_changes_nothing() {
    let rig = Rig::new(&settings("state.max_value = 4"));
    rig.caddis("state set p a 1").succeeded();
    let export = rig.caddis("state export p").text();
    let cut_short = export.replace("{\"end\":true}\n", "");
    let good = "{\"key\":\"b\",\"value\":\"1\"}\n";
    for (file, problem) in [
        (format!("{good}{cut_short}"), "line 3: the export stops here"),
        (format!("{good}b,2"), "line 2: each line must be one object"),
        (format!("{good}{{\"key\":\"c\",\"value\":12345}}"), "line 2: the value is over"),
        (format!("{good}{{\"key\":\"\",\"value\":1}}"), "line 2: the key has 0 bytes"),
        (String::new(), "is empty"),
    ] {
        rig.caddis_with_input("state import p", file.as_bytes()).fails(2, &[problem]);
    }
    rig.caddis("state import p absent.jsonl").fails(2, &["cannot read absent.jsonl"]);
    rig.caddis_with_input("state import p --dry-run", good.as_bytes()).succeeded();
    assert_eq!(rig.nats.count(STREAM), 1);
}

#[test]
fn a_store_that_has_gone_is_not_made_again_until_an_operator_says_so() {
    let rig = Rig::new(&settings(""));
    let mut host = rig.run();
    rig.caddis("state set p a 1").succeeded();
    rig.caddis("state export p saved.jsonl").succeeded();
    let config = rig.nats.stream(STREAM)["config"].take();
    let delete = || rig.nats.api(&format!("STREAM.DELETE.{STREAM}"), Value::Null);
    let runs = || wait_until("p to run", || rig.status("p")["state"] == "running");
    // Times of creation that close count as one.
    let created: jiff::Timestamp =
        rig.nats.stream(STREAM)["created"].as_str().unwrap().parse().unwrap();
    wait_until("a second to pass", || jiff::Timestamp::now().duration_since(created).as_secs() > 0);
    delete();
    rig.look_again("p");
    assert_has(rig.wait_until_blocked("p", "missing"), "caddis state reset p");

    host.stop();
    let _host = rig.run();
    assert_has(rig.wait_until_blocked("p", "missing"), "is gone");
    for command in ["state get p a", "state set p a 2", "state export p saved.jsonl"] {
        rig.caddis(command).fails(1, &["is gone"]);
    }
    rig.caddis("check").fails(2, &["is gone"]);
    assert!(rig.nats.try_api(&format!("STREAM.INFO.{STREAM}"), Value::Null).is_none());

    rig.nats.create_stream(config);
    wait_until("the new stream to be refused", || {
        rig.wait_until_blocked("p", "missing").contains("created again")
    });
    rig.caddis("state import p saved.jsonl").succeeded();
    runs();
    assert_eq!(rig.caddis("state get p a").text(), "1");

    delete();
    rig.look_again("p");
    rig.wait_until_blocked("p", "missing");
    rig.caddis("state reset p --yes").succeeded();
    runs();
    assert_eq!(rig.nats.count(STREAM), 0);
}

//! Every pair of patterns either works or is refused with a reason.

use std::collections::BTreeSet;
use std::path::Path;

use caddis::config::Config;
use serde_json::json;

use crate::support::*;

const PATTERNS: [(&str, &str); 12] = [
    ("adopt", "mode = \"adopt\""),
    ("ephemeral", "mode = \"ephemeral\""),
    ("core", "mode = \"core\""),
    ("all", "ack = \"all\""),
    ("none", "ack = \"none\""),
    ("strict", "order = \"strict\""),
    ("keyed", "order = { key = \"subject\" }"),
    ("dedupe", "dedupe.key = \"id\""),
    ("batch", "batch = { size = 3, wait = \"20ms\" }"),
    ("rate", "rate_per_host = \"200/s\"\nrate = \"300/s\""),
    ("reuse", "instance = \"reuse\""),
    ("start", "start = 1"),
];

const REFUSED: &str = "adopt-all adopt-none adopt-strict adopt-keyed adopt-start ephemeral-dedupe core-all core-none \
                       core-strict core-keyed core-dedupe core-start none-strict none-keyed none-dedupe strict-batch";

#[test]
fn each_pair_works_or_is_refused() {
    let (mut working, mut refused, mut config) = (Vec::new(), BTreeSet::new(), STREAMS.to_owned());
    let key = |line: &'static str| line.split(' ').next();
    for (index, (first, one)) in PATTERNS.iter().enumerate() {
        for (second, other) in
            PATTERNS[index + 1..].iter().filter(|(_, other)| key(other) != key(one))
        {
            let name = format!("{first}-{second}");
            let table = pipeline(&name, &format!("{one}\n{other}\nconfig.out = \"out.{name}\""));
            match Config::parse(Path::new("config.toml"), &table) {
                Ok(_) => {
                    config += &table;
                    working.push(name);
                }
                Err(error) => {
                    assert_has(&error, "or the setting that it conflicts with");
                    refused.insert(name);
                }
            }
        }
    }
    assert_eq!(refused, REFUSED.split_whitespace().map(String::from).collect());

    let rig = Rig::with_config(Version::Oldest, &config);
    rig.nats.create_stream(json!({
        "name": "IN", "subjects": ["in.>"], "deny_delete": true, "deny_purge": true,
    }));
    for name in working.iter().filter(|name| name.starts_with("adopt")) {
        rig.nats.put_consumer("IN", json!({ "durable_name": name, "ack_policy": "explicit", "filter_subject": format!("in.{name}") }));
    }
    rig.caddis("check").succeeded();
    let mut host = rig.run();
    wait_until("every pipeline to run", || {
        rig.caddis("status --json").json().iter().all(|status| status["state"] == "running")
    });
    for name in &working {
        // Plain publishing, since a core pipeline would answer a request.
        for script in ["echo", "reject no", "echo", "echo"] {
            RUNTIME.block_on(rig.nats.0.publish(format!("in.{name}"), script.into())).unwrap();
        }
    }
    rig.nats.wait_for_count("OUT", 3 * working.len());
    let letters = rig.dead_letters(working.len());
    wait_until("everything to be settled", || {
        rig.caddis("status --json").json().iter().all(|status| status["unacked"] == 0)
    });
    host.stop();
    let outputs = rig.nats.read("OUT");
    for name in &working {
        assert_eq!(
            outputs.iter().filter(|output| *output.subject == format!("out.{name}")).count(),
            3,
            "{name}"
        );
        assert_eq!(
            letters.iter().filter(|letter| letter["pipeline"] == *name).count(),
            1,
            "{name}"
        );
    }
}

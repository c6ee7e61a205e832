//! Buckets, core publishing and secrets, through a real host.

use serde_json::{Value, json};

use crate::support::*;

const BUCKET: &str = "allow.kv = [\"b\"]\nretry.max_attempts = 1\n[buckets.b]\n[buckets.other]";

#[test]
fn every_kv_call_follows_revisions() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", BUCKET)));
        let _host = rig.run();
        let steps = "kv-get b a/k; kv-create b a/k one; kv-update b a/k two 1; kv-get b a/k; kv-delete b a/k 2; kv-get b a/k; \
                     kv-create b a/k three; kv-put b a/k four; kv-delete b gone";
        rig.nats.publish("in.p", steps);
        let results: Vec<Value> =
            rig.nats.echoes(9).iter().map(|echo| echo["result"].clone()).collect();
        assert_eq!(Value::from(results), json!([null, 1, 2, ["two", 2], null, null, 4, 5, null]));
        assert_eq!(rig.nats.read("KV_b")[0].payload, "four");

        let refused = [
            ("kv-create b a/k again", "conflict"),
            ("kv-update b a/k stale 4", "conflict"),
            ("kv-delete b a/k 4", "conflict"),
            ("kv-get b a.>", "invalid"),
            ("kv-put b a..b v", "invalid"),
            ("kv-get other k", "denied"),
        ];
        for (index, (script, code)) in refused.iter().enumerate() {
            rig.nats.publish("in.p", *script);
            assert_has(&rig.dead_letters(index + 1)[index]["code"], code);
        }
        assert_has(_host.log(), "add under [pipelines.p.allow]: kv = [\"other\"]");
    }
}

/// Runs a script, and returns the result of each of its `count` commands.
fn results(rig: &Rig, script: &str, count: usize) -> Vec<Value> {
    let before = rig.nats.count("OUT");
    rig.nats.publish("in.p", script);
    rig.nats.echoes(before + count)[before..].iter().map(|echo| echo["result"].clone()).collect()
}

#[test]
fn a_key_is_read_by_direct_get_but_never_from_a_mirror_that_is_behind() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", BUCKET)));
        let _host = rig.run();
        let mut gets = rig.nats.subscribe("$JS.API.DIRECT.GET.KV_b.$KV.b.k");
        assert_eq!(results(&rig, "kv-put b k old; kv-get b k", 2)[1], json!(["old", 1]));
        gets.next();
        drop(gets);

        // Its `k` is a copy of `old`, so it never follows the real one, and it has no other key.
        results(&rig, "kv-put b old old", 1);
        let transforms = json!([{ "src": "$KV.b.old", "dest": "$KV.b.k" }]);
        rig.nats.create_stream(json!({
            "name": "COPY", "allow_direct": true, "mirror_direct": true,
            "mirror": { "name": "KV_b", "subject_transforms": transforms },
        }));
        rig.nats.wait_for_count("COPY", 1);
        wait_until("the mirror to answer", || {
            let get = rig.nats.0.request("$JS.API.DIRECT.GET.KV_b.$KV.b.k", "".into());
            let headers = RUNTIME.block_on(get).unwrap().headers.unwrap();
            headers.get("Nats-Stream").unwrap().as_str() == "COPY"
        });
        results(&rig, "kv-put b k new; kv-put b other 1", 2);
        for (key, expected) in [("k", json!(["new", 3])), ("other", json!(["1", 4]))] {
            let script = vec![format!("kv-get b {key}"); 30].join(";");
            assert_eq!(results(&rig, &script, 30), vec![expected; 30]);
        }
    }
}

#[test]
fn a_key_is_read_where_direct_get_is_denied_or_turned_off() {
    let denying = "authorization { users: [{ user: u, password: p, \
                   permissions: { publish: { deny: \"$JS.API.DIRECT.>\" } } }] }\nno_auth_user: u";
    for settings in [denying, ""] {
        let rig = Rig::on(Server::start(Version::Newest, settings), &config_of_p(BUCKET));
        let host = rig.run();
        assert_eq!(results(&rig, "kv-put b k v; kv-get b k", 2)[1], json!(["v", 1]));
        rig.nats.edit_stream("KV_b", "allow_direct", false.into());
        assert_eq!(results(&rig, "mark; kv-get b k", 1), [json!(["v", 1])]);
        assert_eq!(host.marks().len(), 1, "the call had to run again");
    }
}

#[test]
fn two_hosts_that_count_by_compare_and_set_lose_no_increment() {
    let rig = Rig::new(&format!("concurrency = 3\n{BUCKET}"));
    let hosts = [rig.run(), rig.run()];
    rig.nats.publish_numbered("in.p", "mark; kv-count b total", 300);
    let mut counts: Vec<u64> =
        rig.nats.echoes(300).iter().map(|echo| echo["result"].as_u64().unwrap()).collect();
    counts.sort();
    assert_eq!(counts, (1..=300).collect::<Vec<_>>());
    assert!(hosts.iter().all(|host| !host.marks().is_empty()));
}

#[test]
fn a_deleted_bucket_is_an_outage_that_the_host_mends() {
    let rig = Rig::new(BUCKET);
    let host = rig.run();
    // A pipeline that is still starting would make the bucket again before any call missed it.
    rig.nats.publish("in.p", "ok");
    rig.nats.wait_until_settled("IN", "p");
    rig.nats.api("STREAM.DELETE.KV_b", Value::Null);
    rig.nats.publish("in.p", "kv-get-or-panic b k");
    assert_eq!(rig.nats.echoes(1)[0]["attempt"], 1);
    assert_has(host.log(), "blocked: the handler reports an outage: cannot read from stream KV_b");
}

#[test]
fn core_outputs_reach_subscribers_and_need_none() {
    let rig = Rig::new("allow.publish_core = [\"live.*\"]");
    let mut live = rig.nats.subscribe("live.heard");
    let _host = rig.run();
    rig.nats.publish("in.p", "output live.unheard 1; output live.heard 2; echo");
    assert_eq!((live.next().payload, rig.nats.count("OUT")), ("xx".into(), 1));
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
}

#[test]
fn check_warns_of_an_address_in_a_secret_that_is_unset_and_refuses_a_wrong_one() {
    let project =
        Project::new(&format!("admin.listen = {{ env = \"WHERE\" }}\n{}", config_of_p("")));
    assert_has(project.caddis("check --offline").succeeded().all(), "warning: admin.listen");
    project
        .with("WHERE", "9464")
        .caddis("check --offline")
        .fails(2, &["not an address and a port"]);
}

#[test]
fn secrets_reach_the_guest_and_no_log_or_dead_letter() {
    let mut rig = Rig::new("config.secret = { env = \"KEY\" }\nretry.max_attempts = 1");
    rig.caddis("run").fails(2, &["pipelines.p.config.secret", "KEY is not set"]);
    assert_has(rig.caddis("check").text(), "warning: pipelines.p.config.secret");
    rig.project.environment.push(("KEY".into(), "Hunter2".into()));
    let host = rig.run();
    rig.nats.publish("in.p", "output out.SECRET");
    rig.nats.wait_for_count("OUT", 1);
    assert_eq!(rig.nats.read("OUT")[0].subject.as_str(), "out.Hunter2");

    let scripts = [
        "log a SECRET; print b SECRET; reject c SECRET",
        "panic d SECRET",
        "output denied.SECRET",
        "http http://SECRET.test/",
    ];
    scripts.iter().for_each(|script| rig.nats.publish("in.p", *script));
    for letter in rig.dead_letters(4) {
        assert_has(&letter["reason"], "[secret]");
        assert_lacks(rig.whole(&letter), "unter2");
    }
    ["handler: a [secret]", "handler: b [secret]"]
        .iter()
        .for_each(|line| assert_has(host.log(), line));
    assert_lacks(host.log(), "unter2");
}

#[test]
fn the_checkout_plugin_reserves_and_charges_once_through_an_outage() {
    let (files, mut payments) = (Certificates::new(), Mock::stopped());
    let origin = payments.origin().replace("http", "https");
    let config = format!(
        r#"http.ca = {:?}
        streams.ORDERS.subjects = ["orders.>"]
        streams.OUT.subjects = ["paid.>"]
        buckets.stock = {{}}
        [pipelines.checkout]
        handler = {:?}
        stream = "ORDERS"
        retry.initial_delay = "100ms"
        allow = {{ publish = ["paid.orders"], kv = ["stock"], http = ["{origin}"] }}
        config = {{ payments_url = "{origin}/charge", api_key = {{ file = "key" }} }}"#,
        files.path("ca"),
        guest("checkout")
    );
    let rig = Rig::with_config(Version::Newest, &config);
    rig.write("key", "hunter2\n");
    let _host = rig.run();
    rig.nats.publish("$KV.stock.TEA-1", r#"{"available":10}"#);
    for customer in ["c-1", "declined"] {
        let order = json!({ "id": customer, "customer": customer, "items": [{ "sku": "TEA-1", "quantity": 2, "unit_cents": 450 }] });
        rig.nats.publish("orders.created", order.to_string());
    }
    rig.wait_until_blocked("checkout", "unavailable");
    payments.serve(Some(&files));
    assert_eq!(
        rig.nats.echoes(1),
        [json!({ "id": "c-1", "total_cents": 900, "charge_id": "ch_1" })]
    );
    let declined = rig.dead_letters(1).remove(0);
    assert_eq!(declined["code"], "card-declined");
    let stock: Value = serde_json::from_slice(&rig.nats.read("KV_stock")[0].payload).unwrap();
    assert_eq!(stock["available"], 8);
    let seen = payments.seen.lock();
    let (_, headers, _) =
        seen.requests.iter().find(|(.., body)| body.contains("declined")).unwrap();
    assert_eq!(headers["idempotency-key"], declined["id"].as_str().unwrap());
    assert_eq!(
        (seen.requests.len(), headers["authorization"].to_str().unwrap()),
        (2, "Bearer hunter2")
    );
}

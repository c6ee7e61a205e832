//! A running host: outages, figures, reloads and canaries.

use std::fs;

use super::*;

#[test]
fn an_outage_blocks_and_shows_and_a_reload_takes_a_new_password() {
    let (mut database, port) = (database(), Port::reserve());
    let config = |password: &str| {
        let admin = format!("[admin]\nlisten = \"127.0.0.1:{}\"", port.number);
        let table = format!("{}password = \"{password}\"\n{admin}", database.table());
        config_of_p(&format!("{AT_LEAST_ONCE}concurrency = 2\nretry.max_attempts = 1{table}"))
    };
    let [first, second] = [PASSWORD, "another"].map(config);
    let rig = Rig::with_config(Version::Newest, &first);
    let host = rig.run();
    let insert = |from: usize| {
        rig.nats.publish_numbered(
            "in.p",
            &format!("sql insert into t values ({from} + NUMBER)"),
            10,
        );
    };
    insert(0);
    rig.nats.publish("in.p", "sql insert into t values ('x')");
    assert_eq!(rig.dead_letters(1)[0]["code"], "sql-22P02");
    rig.nats.wait_until_settled("IN", "p");
    let metrics = request(port.number, "GET /metrics", &[], "").unwrap().text();
    for (name, rest) in [
        ("transactions_total", ",outcome=\"committed\"} 10"),
        ("transactions_total", ",outcome=\"rolled-back\"} 1"),
        ("statements_total", "} 11"),
        ("refused_statements_total", "} 1"),
        ("max_connections", "} 2"),
        ("connections", ",state=\"busy\"} 0"),
    ] {
        assert_has(&metrics, &format!("caddis_sql_{name}{{pipeline=\"p\",database=\"main\"{rest}"));
    }
    assert_has(rig.caddis("status").text(), "ROLLED BACK");

    // The same settings keep their connections, and their counts.
    assert_has(rig.reload(&host, &first), " reloaded ");
    insert(10);
    wait_until("20 commits", || rig.status("p")["hosts"][0]["databases"][0]["committed"] == 20);

    database.run("ALTER ROLE app PASSWORD 'another'");
    database.kill();
    insert(20);
    assert_has(rig.wait_until_blocked("p", "unavailable"), "database `main` is unavailable");
    database.resume();
    assert_has(rig.reload(&host, &second), " reloaded ");
    database.wait_for_count("t", 30);
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 1);
    assert_lacks(host.log() + &rig.caddis("status --json").text(), PASSWORD);
}

#[test]
fn a_canarys_failure_is_rolled_back_before_the_live_version_runs() {
    let database = database();
    database.run("CREATE SEQUENCE runs");
    let rig = rig(&database, &format!("{AT_LEAST_ONCE}deploy = true\nconcurrency = 1"));
    let _host = rig.run();
    // The same code with a custom section. Only the sequence tells its run from the live version's.
    rig.write("new.wasm", [&fs::read(guest("unruly")).unwrap()[..], b"\0\x02\x01n"].concat());
    let _deploy = rig.spawn("deploy p new.wasm --canary 99 --for 10m");
    wait_until("the canary", || rig.status("p")["canary"].is_string());
    let script =
        "sql insert into t values (nextval('runs')); sql select 1 / (1 - currval('runs') % 2)";
    let mut sent = 0;
    // The live version may get a message first, and then makes a dead letter of it.
    wait_until("the canary to fail a message", || {
        database.run("SELECT setval('runs', 1, false)");
        rig.nats.publish("in.p", script);
        rig.nats.wait_until_settled("IN", "p");
        sent += 1;
        rig.nats.count("CADDIS_DLQ") < sent
    });
    assert_eq!(numbers(&database), "2");
}

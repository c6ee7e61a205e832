//! A commit, and all that may bring its message or its key again.

use caddis::model::Fence;
use caddis::sandbox::Grants;
use serde_json::json;

use super::*;

const INSERT: &str = "query insert into runs values ('NONCE') returning nonce";

fn with_runs() -> Postgres {
    let database = database();
    database.run("CREATE TABLE runs (nonce text)");
    database
}

fn send(rig: &Rig, id: &str, script: &str) {
    rig.nats.publish("in.p", json!({ "id": id, "script": script }).to_string());
}

/// The outputs are exactly those of the runs that were committed.
#[track_caller]
fn assert_runs(rig: &Rig, database: &Postgres, count: usize) {
    let nonce = |echo: &Value| echo["result"]["rows"][0][0].as_str().map(String::from);
    let mut nonces = Vec::from_iter(rig.nats.echoes(count).iter().filter_map(nonce));
    nonces.sort();
    assert_eq!((nonces.len(), nonces), (count, database.run("SELECT * FROM runs ORDER BY 1")));
}

#[test]
fn a_senders_retry_is_skipped_until_its_key_is_pruned() {
    let database = with_runs();
    let settings = format!("{BY_ID}dedupe = {{ key = \"json:/id\", ttl = \"1s\" }}\n");
    let rig = rig(&database, &settings);
    let host = rig.run();
    let gate = close_gate(&database);
    send(&rig, "a", &format!("sql select gate(); {INSERT}"));
    wait_for_calls_at_gate(&database, 1);
    send(&rig, "a", INSERT);
    send(&rig, "", INSERT);
    drop(gate);
    assert_eq!(rig.dead_letters(1)[0]["code"], "no-key");
    rig.nats.wait_until_settled("IN", "p");
    wait_until("`dedupe` to forget the key", || rig.nats.count("KV_caddis_dedupe_p") == 0);
    send(&rig, "a", INSERT);
    rig.nats.wait_until_settled("IN", "p");
    assert_runs(&rig, &database, 1);
    assert_eq!(database.run("SELECT pipeline, key, version FROM caddis_handled"), ["caddis.p|a|1"]);
    rig.caddis("rerun p --since 1h --yes").fails(2, &["has `once`", "under a new name"]);

    database.run(
        "INSERT INTO caddis_handled SELECT owner, n, '', now() - interval '1 day', 1 \
         FROM unnest('{caddis.p,caddis.q}'::text[]) owner, generate_series(1, 2500) n;
         INSERT INTO caddis_handled VALUES ('caddis.p', 'young', '', now() + interval '1 day', 1)",
    );
    let config = config_of_p(&format!("{BY_ID}once.keep = \"1s\"{}", database.table()));
    assert_has(rig.reload(&host, &config), " reloaded ");
    database.wait_for_count("caddis_handled WHERE pipeline = 'caddis.p'", 1);
    assert_eq!(database.count("caddis_handled"), 2_501);
    send(&rig, "a", INSERT);
    assert_runs(&rig, &database, 2);
}

#[test]
fn a_commit_whose_answer_is_lost_is_not_repeated_and_keeps_its_outputs_and_timers() {
    let database = with_runs();
    let gate = close_gate(&database);
    database.run(
        "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM gate(); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON runs INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wait()",
    );
    let proxy = Proxy::to(database.port.number);
    let url = url_at(proxy.url.rsplit(':').next().unwrap().parse().unwrap());
    let settings =
        format!("{BY_ID}order.key = \"subject\"\ntimers = true\nlimits.timeout = \"10m\"");
    let rig = Rig::new(&format!("{settings}\n[databases.main]\nurl = \"{url}\""));
    let host = rig.run();
    send(&rig, "a", &format!("mark; {INSERT}; remind +0 later {INSERT} #1"));
    wait_for_calls_at_gate(&database, 1);
    proxy.stall(true);
    drop(gate);
    database.wait_for_count("runs", 1);
    assert_eq!(rig.nats.count("OUT"), 0);
    proxy.drop_connections();
    proxy.stall(false);
    assert_runs(&rig, &database, 2);
    assert_eq!(host.marks().len(), 1);
    assert_eq!(rig.status("p")["hosts"][0]["databases"][0]["in_doubt"], 1);
}

#[test]
fn a_replay_runs_what_was_rolled_back_and_only_finishes_what_was_committed() {
    let database = with_runs();
    let rig = rig(&database, &format!("{BY_ID}retry.max_attempts = 1\ndedupe.key = \"json:/id\""));
    let _host = rig.run();
    // The host has read the stream's limits by now, so only the stream can refuse the output.
    send(&rig, "first", INSERT);
    assert_runs(&rig, &database, 1);
    let gate = close_gate(&database);
    send(&rig, "committed", &format!("sql select gate(); {INSERT}"));
    wait_for_calls_at_gate(&database, 1);
    rig.nats.edit_stream("OUT", "max_msg_size", json!(10));
    drop(gate);
    assert_eq!(rig.dead_letters(1)[0]["cause"], "output");
    // A twin that is skipped meanwhile must not get the replay skipped too.
    send(&rig, "committed", INSERT);
    rig.nats.wait_until_settled("IN", "p");
    send(&rig, "rolled back", &format!("{INSERT}; sql select * from missing"));
    assert_eq!(rig.dead_letters(2)[1]["code"], "sql-42P01");
    assert_eq!(database.count("runs"), 2);

    database.run("CREATE TABLE missing ()");
    rig.nats.edit_stream("OUT", "max_msg_size", json!(-1));
    wait_until("the replays to succeed", || {
        rig.caddis("dlq replay --all --yes --wait");
        rig.nats.count("OUT") == 3
    });
    assert_runs(&rig, &database, 3);
}

#[test]
fn a_twin_waits_for_the_holder_of_its_key_at_any_isolation() {
    let database = database();
    let table = format!("{}isolation = \"serializable\"", database.table());
    let (sandbox, gate) = (Sandbox::new(&format!("{BY_ID}{table}")), close_gate(&database));
    let payload = &json!({ "id": 1, "script": "sql select gate()" }).to_string();
    let outcomes = std::thread::scope(|scope| {
        let calls = [1, 2].map(|waiting| {
            let mut sandbox = sandbox.sibling(&Sandbox::grants());
            let call = scope.spawn(move || sandbox.run(payload));
            database.wait_for_count("pg_locks WHERE NOT granted", waiting);
            call
        });
        drop(gate);
        calls.map(|call| call.join().unwrap())
    });
    assert!(matches!(outcomes, [Outcome::Outputs(..), Outcome::Duplicate]), "{outcomes:?}");
}

#[test]
fn a_host_that_has_lost_its_lease_commits_nothing() {
    let database = database();
    let (sandbox, fence) = (sandbox_at(&database.url(), BY_ID), Fence::default());
    let mut sandbox = sandbox.sibling(&Grants { fence: fence.clone(), ..Sandbox::grants() });
    fence.close();
    for script in ["sql insert into t values (1)", "ok"] {
        let outcome = sandbox.run(&json!({ "id": 1, "script": script }).to_string());
        assert!(matches!(outcome, Outcome::HostFault(_)), "{outcome:?}");
    }
    assert_eq!(database.count("t") + database.count("caddis_handled"), 0);
}

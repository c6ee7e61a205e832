//! What a call leaves on its connection, and what it can do to other calls.

use caddis::model::Cause;
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// Once straight to the server, and once through PgBouncer with one connection to it.
fn both_ways(test: impl Fn(&Postgres, &str) + Sync) {
    side_by_side([false, true], |is_pooled| {
        let database = database();
        let pooler = is_pooled.then(|| PgBouncer::start(&database, 1));
        test(&database, &url_at(pooler.as_ref().map_or(&database.port, |it| &it.port).number));
    });
}

const LEAVE: &str = "sql set search_path = nowhere; sql select set_config('work_mem', '77MB', false); \
    sql select pg_advisory_lock(7); sql listen news; sql create temp table mine (n int); \
    sql prepare mine as select 1; sql declare mine cursor with hold for select 1; \
    sql select nextval('public.counter'); sql set role visitor";

const LOOK: &str = "query select pg_backend_pid(), current_user::text, current_setting('search_path'), \
    current_setting('work_mem'), to_regclass('mine'), \
    (select count(*) from pg_locks where locktype = 'advisory'), \
    (select count(*) from pg_prepared_statements), (select count(*) from pg_cursors where name = 'mine'); \
    query select lastval(); query select pg_listening_channels()";

#[test]
fn nothing_of_a_session_reaches_the_next_call() {
    both_ways(|database, url| {
        database.run_as_admin("CREATE ROLE visitor ROLE app");
        database.run("CREATE SEQUENCE counter; CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
        let mut sandbox = sandbox_at(url, "allow.sql = [\"main\"]\nonce = true");
        let clean = answers(&mut sandbox, LOOK);
        assert_eq!(clean[1]["error"], "55000");
        // The output shows that its row is stored in spite of the role and the path.
        let spoilt = answers(&mut sandbox, &format!("{LEAVE}; {LOOK}"));
        let [clean_row, spoilt_row] =
            [&clean, &spoilt].map(|it| it[0]["rows"][0].as_array().unwrap());
        assert!(clean_row.iter().zip(spoilt_row).skip(1).all(|(a, b)| a != b), "{spoilt_row:?}");
        assert_eq!(answers(&mut sandbox, LOOK), clean);
        // The reset has this many tables to drop, which takes longer than that.
        let tables = "repeat 100 sql create temp table t_ROUND (n text primary key)";
        let hurried = sandbox.run(&format!("{tables}; {LEAVE}; sql set statement_timeout = 5"));
        assert!(!matches!(hurried, Outcome::Duplicate | Outcome::HostFault(_)), "{hurried:?}");
        assert_eq!(answers(&mut sandbox, LOOK)[0]["rows"][0][2], clean_row[2]);
        let clean = answers(&mut sandbox, LOOK);
        for script in [
            format!("{LEAVE}; reject"),
            format!("{LEAVE}; panic"),
            format!("sql insert into late values (1), (1); {LEAVE}"),
        ] {
            assert!(matches!(&*sandbox.failure(&script).code, "asked" | "panic" | "sql-23505"));
            assert_eq!(answers(&mut sandbox, LOOK), clean, "{script}");
        }
    });
}

#[test]
fn a_trap_a_timeout_or_a_rejection_leaves_no_row_and_no_lock() {
    both_ways(|database, url| {
        let settings = "allow.sql = [\"main\"]\nonce = true\nlimits.timeout = \"2s\"";
        let mut sandbox = sandbox_at(url, settings);
        for (ending, cause) in [
            ("reject", Cause::Reject),
            ("panic", Cause::Trap),
            ("output denied", Cause::Output),
            ("sleep 600000", Cause::Timeout),
            ("sql select pg_sleep(600)", Cause::Timeout),
        ] {
            let script =
                format!("sql insert into t values (1); sql select pg_advisory_lock(7); {ending}");
            assert_eq!(sandbox.failure(&script).cause, cause, "{ending}");
            // With no wait: they are free by the time that the call has its outcome.
            assert_eq!(
                database.count("pg_locks WHERE locktype = 'advisory' OR relation = 't'::regclass"),
                0
            );
            assert_eq!(database.count("t") + database.count("caddis_handled"), 0);
        }
        // By these the server frees the locks of a host that is lost.
        let script = "try nonsense; query select current_setting('idle_in_transaction_session_timeout'), \
            current_setting('client_connection_check_interval')";
        assert_eq!(answers(&mut sandbox, script)[0]["rows"], json!([["42s", "1s"]]));
    });
}

#[test]
fn a_database_that_hangs_or_dies_is_an_outage() {
    let mut database = database();
    let mut sandbox =
        sandbox_at(&database.url(), &format!("{AT_LEAST_ONCE}limits.timeout = \"2s\""));
    sandbox.outputs("sql select 1");
    database.signal_all(Signal::STOP);
    assert_has(outage(sandbox.run("sql insert into t values (1)")).reason, "it does not answer");
    database.kill();
    // Not even a handler that makes light of it.
    for script in ["try select 1", "try select 1; reject"] {
        assert_eq!(outage(sandbox.run(script)).code, "sql-unavailable");
    }
    database.resume();
    sandbox.outputs("sql insert into t values (2)");
    database.run_as_admin(&format!("SELECT pg_terminate_backend(pid, 60000) FROM {SESSIONS}"));
    wait_until("a call to succeed", || !sandbox.run("sql select 1").is_outage());
    assert_has(
        outage(sandbox.run("sql set transaction read only; try insert into t values (3)")).reason,
        "read-only",
    );
    assert_eq!(numbers(&database), "2");
}

#[test]
fn a_slow_query_takes_only_its_own_pipelines_connections_and_ends_with_its_host() {
    let database = database();
    let _gate = close_gate(&database);
    let settings = format!("{AT_LEAST_ONCE}concurrency = 4\nlimits.timeout = \"10m\"");
    let config = config_of_p(&settings) + &pipeline("q", &settings) + &database.table();
    let rig = Rig::with_config(Version::Newest, &(config + "max_connections = 4"));
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "sql insert into t values (NUMBER); sql select gate()", 10);
    wait_for_calls_at_gate(&database, 2);
    wait_until("calls to wait", || rig.status("p")["hosts"][0]["databases"][0]["waiting"] == 2);
    assert_has(&rig.status("p")["detail"], "2 calls waiting for a database connection");
    rig.nats.publish_numbered("in.q", "sql insert into t values (100 + NUMBER)", 10);
    database.wait_for_count("t", 10);

    host.kill();
    database.wait_for_count(SESSIONS, 0);
    assert_eq!(database.count("t WHERE n < 100"), 0);
}

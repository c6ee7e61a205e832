//! One call's statements and its transaction, with no broker.

use caddis::model::Cause;
use serde_json::json;

use super::*;

#[test]
fn values_keep_their_types_and_others_travel_as_text() {
    let database = database();
    let mut sandbox = sandbox_at(&database.url(), AT_LEAST_ONCE);
    let typed = json!([null, true, -7, i64::MIN, 0.30000000000000004, "é'\"\\", [0, 92, 255], []]);
    let script = format!("query select $1 a, $2, $3, $4, $5::float8, $6, $7, $8 | {typed}");
    let found = answers(&mut sandbox, &script);
    assert_eq!((&found[0]["rows"][0], &found[0]["columns"][0]), (&typed, &json!("a")));
    let reals = json!([0.0, 1.1 * 1.1, f64::MAX, 5e-324]);
    let script = format!("query select round($1, 2), 100 * $2, $3::float8, $4::float8 | {reals}");
    let found = answers(&mut sandbox, &script);
    assert_eq!(found[0]["rows"], json!([["0.00", "121.0000000000000200", f64::MAX, 5e-324]]));

    for (kind, text) in [
        ("numeric", "12345678901234567890.000000000000000000010"),
        ("timestamptz", "2026-01-31 09:00:00.123456+00"),
        ("date", "2026-01-31"),
        ("interval", "1 day 02:03:04"),
        ("uuid", "0e9a4c1e-7b7d-4f0e-8f55-0c1d2e3f4a5b"),
        ("jsonb", r#"{"a": [1, null]}"#),
        ("text[]", r#"{a,NULL,"b c"}"#),
        ("int4range", "[1,5)"),
    ] {
        let found = answers(&mut sandbox, &format!("query select $1::{kind} | {}", json!([text])));
        assert_eq!(found[0]["rows"], json!([[text]]));
    }
    assert_eq!(answers(&mut sandbox, "query select")[0]["rows"], json!([[]]));
    let script =
        r#"query insert into t values ($1, $2), (2, repeat('x', $3)) returning * | ["1", 5, 2]"#;
    let found = answers(&mut sandbox, script);
    assert_eq!(
        (&found[0]["rows"], &found[0]["affected"]),
        (&json!([[1, "5"], [2, "xx"]]), &json!(2))
    );
}

#[test]
fn a_refused_statement_is_undone_alone_and_none_ends_the_transaction() {
    let database = database();
    let mut sandbox = sandbox_at(&database.url(), AT_LEAST_ONCE);
    let script = "query insert into t values (9), (9); sql insert into t values (1); \
        query insert into t values (2), (1); query nonsense; query select $1; \
        sql insert into t values (3); query insert into t values (4), (3)";
    let errors = Vec::from_iter(answers(&mut sandbox, script).iter().map(|it| it["error"].clone()));
    assert_eq!(errors, ["23505", "23505", "42601", "08P01", "23505"]);
    assert_eq!(answers(&mut sandbox, "query select 1 / 0")[0]["error"], "22012");
    assert_eq!(numbers(&database), "1 3");

    database.run("CREATE PROCEDURE finish() LANGUAGE plpgsql AS 'BEGIN COMMIT; END'");
    for (statement, error) in [
        ("/* x */ COMMIT", "invalid"),
        ("SEMI end", "invalid"),
        ("rollback to caddis", "invalid"),
        ("copy t from stdin", "invalid"),
        ("select 1 SEMI commit", "42601"),
        ("do 'begin commit SEMI end'", "2D000"),
        ("call finish()", "2D000"),
        ("set client_encoding = 'LATIN1'", "invalid"),
    ] {
        assert_eq!(
            answers(&mut sandbox, &format!("query {statement}"))[0]["error"],
            error,
            "{statement}"
        );
        sandbox.failure(&format!("sql insert into t values (5); try {statement}; reject"));
    }
    assert_eq!(numbers(&database), "1 3");
    assert_has(
        &answers(&mut sandbox, "query@other select 1")[0]["reason"],
        "sql = [\\\"other\\\"]",
    );
}

#[test]
fn a_limit_or_a_refused_commit_fails_the_call_whatever_the_handler_says() {
    let database = database();
    database.run("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let settings = format!("{AT_LEAST_ONCE}instance = \"reuse\"\nlimits.memory = \"32MiB\"");
    let mut sandbox = sandbox_at(&database.url(), &settings);
    for (statement, code, reason) in [
        ("select generate_series(1, 100001)", "sql-too-large", "100,000 rows"),
        ("select repeat('x', 20000000)", "sql-too-large", "16 MiB"),
        ("select repeat('x', 1000000), generate_series(1, 90000)", "sql-too-large", "16 MiB"),
        ("insert into late values (1), (1)", "sql-23505", "late_n_key"),
        ("do 'begin raise sqlstate ''40001'' SEMI end'", "sql-40001", ""),
    ] {
        let failure = sandbox.failure(&format!("sql insert into t values (1); try {statement}"));
        assert_eq!((failure.cause, &*failure.code), (Cause::Retry, code));
        assert_has(failure.reason, reason);
    }
    assert_eq!(numbers(&database), "");
    assert_eq!(
        answers(&mut sandbox, "query select generate_series(1, 100000)")[0]["affected"],
        100_000
    );

    // The second runs out of memory for the first one's leak, and gets another instance.
    let mut sandbox = sandbox.sibling(&Sandbox::grants());
    sandbox.outputs("leak 14");
    sandbox.outputs("sql insert into t values (2); alloc 20");
    assert_eq!(numbers(&database), "2");
}

#[test]
fn a_deadlock_is_a_retry() {
    let database = database();
    let (sandbox, gate) = (sandbox_at(&database.url(), AT_LEAST_ONCE), close_gate(&database));
    let mut codes = std::thread::scope(|scope| {
        let calls = [(1, 2), (2, 1)].map(|(first, second)| {
            let mut sandbox = sandbox.sibling(&Sandbox::grants());
            let script =
                format!("sql insert into t values ({first}); sql select gate(); try insert into t values ({second})");
            scope.spawn(move || sandbox.run(&script))
        });
        wait_for_calls_at_gate(&database, 2);
        drop(gate);
        calls.map(|call| match call.join().unwrap() {
            Outcome::Failed(failure) => format!("{} {}", failure.cause, failure.code),
            other => matches!(other, Outcome::Outputs(..)).to_string(),
        })
    });
    codes.sort();
    assert_eq!(
        (codes, &*numbers(&database)),
        (["retry sql-40P01", "true"].map(String::from), "1 2")
    );
}

#[test]
fn a_batch_commits_together_or_is_split() {
    let database = database();
    let mut sandbox = sandbox_at(&database.url(), &format!("{BY_ID}batch.size = 10"));
    let mut run = |inputs: &[(Option<u8>, &str)]| {
        let payload = |(id, then): &(Option<u8>, &str)| {
            let insert = format!("sql insert into t values ({}, txid_current())", id.unwrap_or(0));
            json!({ "id": id, "script": format!("{insert}; {then}") }).to_string()
        };
        let payloads = Vec::from_iter(inputs.iter().map(payload));
        let name = |outcome: Outcome| match outcome {
            Outcome::Outputs(..) => "ok".to_owned(),
            Outcome::Failed(failure) => failure.code,
            other => format!("{other:?}"),
        };
        let outcomes = sandbox.run_batch(&Vec::from_iter(payloads.iter().map(String::as_str)));
        Vec::from_iter(outcomes.into_iter().map(name)).join(" ")
    };
    assert_eq!(run(&[(Some(1), "ok"), (None, "ok"), (Some(2), "ok")]), "ok no-key ok");
    assert_eq!(database.count("(SELECT DISTINCT note FROM t) transactions"), 1);
    let mixed = [
        (3, "ok"),
        (4, "reject"),
        (1, "ok"),
        (5, "panic"),
        (6, "ok"),
        (6, "ok"),
        (7, "output denied"),
    ];
    assert_eq!(
        run(&mixed.map(|(id, then)| (Some(id), then))),
        "ok asked Duplicate panic ok Duplicate denied"
    );
    assert_eq!(numbers(&database), "1 2 3 6");
    assert_eq!(database.count("caddis_handled"), 4);
}

#[test]
fn two_databases_each_have_a_transaction_at_their_own_level() {
    let database = database();
    let other =
        format!("[databases.other]\nurl = \"{}\"\nisolation = \"serializable\"", database.url());
    let settings = format!("allow.sql = [\"main\", \"other\"]\nonce = false\n{other}");
    let mut sandbox = sandbox_at(&database.url(), &settings);
    let both = "sql insert into t values (1); sql@other insert into t values (2)";
    sandbox.failure(&format!("{both}; reject"));
    assert_eq!(numbers(&database), "");
    let found = answers(
        &mut sandbox,
        &format!("{both}; query@other select n, current_setting('transaction_isolation') from t"),
    );
    assert_eq!((&found[0]["rows"], &*numbers(&database)), (&json!([[2, "serializable"]]), "1 2"));
}

//! Handlers' SQL, against real PostgreSQL and PgBouncer servers.

mod checking;
mod connecting;
mod isolation;
mod once;
mod operating;
mod rehearsing;
mod statements;

use caddis::model::{Failure, Outcome};
use serde_json::Value;

use crate::support::*;

const AT_LEAST_ONCE: &str = "allow.sql = [\"main\"]\nonce = false\n";
const BY_ID: &str = "allow.sql = [\"main\"]\nonce.key = \"json:/id\"\n";
/// The sessions of pipeline `p`.
const SESSIONS: &str = "pg_stat_activity WHERE application_name = 'caddis.p'";

/// With a table `t`, whose `n` is unique.
fn database() -> Postgres {
    let database = Postgres::start("deadlock_timeout = 50ms");
    database.run("CREATE TABLE t (n int PRIMARY KEY, note text)");
    database
}

fn numbers(database: &Postgres) -> String {
    database.run("SELECT n FROM t ORDER BY n").join(" ")
}

fn sandbox_at(url: &str, settings: &str) -> Sandbox {
    Sandbox::new(&format!("{settings}\n[databases.main]\nurl = \"{url}\""))
}

fn rig(database: &Postgres, settings: &str) -> Rig {
    Rig::new(&format!("{settings}{}", database.table()))
}

/// What each `query` of a script has found.
#[track_caller]
fn answers(sandbox: &mut Sandbox, script: &str) -> Vec<Value> {
    let result =
        |payload: &[u8]| serde_json::from_slice::<Value>(payload).unwrap()["result"].take();
    sandbox.outputs(script).iter().map(|output| result(&output.payload)).collect()
}

#[track_caller]
fn outage(outcome: Outcome) -> Failure {
    match outcome {
        Outcome::Unavailable(failure) => *failure,
        other => panic!("{other:?} is no outage"),
    }
}

/// Holds up every statement that has `gate()` in it, for as long as it is kept.
fn close_gate(database: &Postgres) -> tokio_postgres::Client {
    database.run(
        "CREATE OR REPLACE FUNCTION gate() RETURNS void RETURN pg_advisory_xact_lock_shared(1)",
    );
    database.hold_lock(1)
}

#[track_caller]
fn wait_for_calls_at_gate(database: &Postgres, count: usize) {
    database.wait_for_count("pg_locks WHERE locktype = 'advisory' AND NOT granted", count);
}

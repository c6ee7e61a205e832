//! The table `caddis_handled`, which has a row for each key that `once` has committed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::answer::Trouble;
use super::connection::Connection;
use super::pool::Pool;
use super::transaction::Transaction;
use crate::model::{Handled, Room, SqlError, SqlValue};

pub const CREATE: [&str; 2] = [
    "CREATE TABLE caddis_handled (pipeline text COLLATE \"C\" NOT NULL, \
     key text COLLATE \"C\" NOT NULL, message text NOT NULL, \
     handled_at timestamptz NOT NULL DEFAULT now(), version smallint NOT NULL, outputs bytea, \
     PRIMARY KEY (pipeline, key))",
    "CREATE INDEX caddis_handled_age ON caddis_handled (pipeline, handled_at)",
];
/// The advisory lock under which one host at a time creates it: "caddis" in ASCII.
const CREATION_LOCK: i64 = 0x6361_6464_6973;
/// The most that one call can leave is 64 MiB, which comes back as hex.
const MAX_FOUND_BYTES: usize = 160 << 20;
const PRUNED_AT_ONCE: u64 = 2_000;
const PRUNING_MAY_TAKE: Duration = Duration::from_secs(30);
const UNDEFINED_TABLE: &str = "42P01";

/// Its name with its schema, which no `search_path` or temporary table of a handler's can shadow.
pub async fn find(connection: &mut Connection) -> Result<Option<Arc<str>>, Trouble> {
    let question = "SELECT relnamespace::regnamespace || '.caddis_handled' FROM pg_class \
                    WHERE oid = to_regclass('caddis_handled')";
    Ok(match connection.run(question, &[]).await?.rows.concat().pop() {
        Some(SqlValue::Text(name)) => Some(name.into()),
        _ => None,
    })
}

/// `($2, $3), ($4, $5)` and so on, each with `more` in it, and the parameters from `$1`.
fn listed(owner: &str, rows: &[&Handled], more: &str) -> (String, Vec<SqlValue>) {
    let tuple = |index: usize| format!("(${}, ${}{more})", 2 * index + 2, 2 * index + 3);
    let values = rows.iter().flat_map(|row| [&*row.key, &*row.message]);
    let parameters = [owner].into_iter().chain(values).map(SqlValue::from).collect();
    (Vec::from_iter((0..rows.len()).map(tuple)).join(", "), parameters)
}

impl Transaction {
    /// Finds the table, or creates it, before the transaction begins.
    async fn find_table(&mut self) -> Result<Arc<str>, SqlError> {
        let pool = self.pool.clone();
        let mut known = pool.table.lock().clone();
        if known.is_none() {
            known = find(&mut self.connection).await.map_err(|trouble| pool.outage(trouble))?;
        }
        let fix = "`caddis check` prints the statements that make it";
        if known.is_none() && pool.access().may_create_table {
            // Statements of one exchange are one transaction.
            self.connection.command(&format!("SELECT pg_advisory_xact_lock({CREATION_LOCK})"));
            // With IF NOT EXISTS, the index would wait for every call that has a key.
            self.connection.command(&format!(
                "DO $$ BEGIN {}; EXCEPTION WHEN duplicate_table THEN NULL; END $$",
                CREATE.join("; ")
            ));
            known = find(&mut self.connection).await.map_err(|trouble| {
                pool.outage(format!("cannot create the table caddis_handled: {trouble}; {fix}"))
            })?;
        }
        pool.table.lock().clone_from(&known);
        known.ok_or_else(|| pool.outage(format!("it has no table caddis_handled; {fix}")))
    }

    pub(super) async fn insert_keys(
        &mut self,
        rows: &[Handled],
        room: &dyn Room,
    ) -> Result<Vec<Handled>, SqlError> {
        let pool = self.pool.clone();
        let inserting = async {
            let table = self.find_table().await?;
            self.table = Some(table.clone());
            let result = self.insert_into(&table, rows, room).await;
            if matches!(&result, Err(Trouble::Refused(it)) if it.sqlstate == UNDEFINED_TABLE) {
                *pool.table.lock() = None;
            }
            result.map_err(|trouble| match trouble {
                Trouble::TooLarge => SqlError::TooLarge("the stored outputs are too large".into()),
                trouble => pool.explain(trouble),
            })
        };
        // A call that has one of the keys ends within its own time.
        let limit = 2 * pool.access().timeout.max(pool.access().url.connect_timeout);
        let stuck = "a key in caddis_handled stays locked, or the server does not answer";
        timeout(limit, inserting).await.unwrap_or_else(|_| Err(pool.outage(stuck)))
    }

    async fn insert_into(
        &mut self,
        table: &str,
        rows: &[Handled],
        room: &dyn Room,
    ) -> Result<Vec<Handled>, Trouble> {
        let pool = self.pool.clone();
        // In one order, so that two batches cannot wait for each other.
        let mut rows = Vec::from_iter(rows);
        rows.sort_unstable_by_key(|row| &row.key);
        let version = rows.first().map_or(0, |row| row.version);
        let (values, parameters) = listed(&pool.access().owner, &rows, &format!(", $1, {version}"));
        let insert = format!(
            "INSERT INTO {table} (key, message, pipeline, version) VALUES {values} \
             ON CONFLICT DO NOTHING RETURNING key"
        );
        self.make_plain();
        let inserted = self.fetch(&insert, &parameters, room).await?;
        if inserted.len() == rows.len() {
            return Ok(Vec::new());
        }
        let inserted = BTreeSet::from_iter(inserted.iter().filter_map(|row| match &**row {
            [SqlValue::Text(key)] => Some(key),
            _ => None,
        }));
        rows.retain(|row| !inserted.contains(&row.key));

        let (values, parameters) = listed(&pool.access().owner, &rows, "");
        let select = format!(
            "SELECT key, h.message, version, CASE WHEN h.message = w.message THEN outputs END \
             FROM {table} h JOIN (VALUES {values}) w (key, message) USING (key) WHERE pipeline = $1"
        );
        let found = self.fetch(&select, &parameters, room).await?;
        let found = Vec::from_iter(found.into_iter().filter_map(|row| {
            use SqlValue::{Bytes, Integer, Text};
            let [Text(key), Text(message), Integer(version), outputs] =
                <[_; 4]>::try_from(row).ok()?
            else {
                return None;
            };
            let outputs = if let Bytes(outputs) = outputs { Some(outputs) } else { None };
            Some(Handled { key, message, version, outputs })
        }));
        if found.len() < rows.len() {
            return Err(std::io::Error::other(
                "a key was deleted from caddis_handled while Caddis was reading it",
            )
            .into());
        }
        Ok(found)
    }

    async fn fetch(
        &mut self,
        statement: &str,
        parameters: &[SqlValue],
        room: &dyn Room,
    ) -> Result<Vec<Vec<SqlValue>>, Trouble> {
        self.connection.queue(statement, parameters, Some(0));
        self.connection.sync();
        Ok(self.connection.answer(MAX_FOUND_BYTES, Some(room)).await?.into_rows()?.rows)
    }

    pub(super) fn queue_outputs(&mut self, rows: &[Handled]) {
        let Some(table) = self.table.as_ref().filter(|_| !rows.is_empty()) else { return };
        let update = format!("UPDATE {table} SET outputs = $3 WHERE pipeline = $1 AND key = $2");
        // The handler may have taken a role that cannot write the table.
        self.connection.command("RESET ROLE");
        for Handled { key, outputs, .. } in rows {
            let outputs = outputs.clone().map_or(SqlValue::Null, SqlValue::Bytes);
            let parameters =
                [self.pool.access().owner.as_str().into(), key.as_str().into(), outputs];
            self.connection.queue(&update, &parameters, None);
        }
    }
}

impl Pool {
    /// Deletes the pipeline's keys that are older than `keep`, a few at a time, and counts them.
    /// Hosts that do so at once take different rows.
    pub async fn prune(self: &Arc<Self>, keep: Duration) -> Result<u64, SqlError> {
        let parameters = [self.access().owner.as_str().into(), SqlValue::Real(keep.as_secs_f64())];
        let mut pruned = 0;
        loop {
            let mut transaction = self.transaction().await?;
            let deleting = async {
                let Some(table) = find(&mut transaction.connection).await? else { return Ok(0) };
                let delete = format!(
                    "DELETE FROM {table} WHERE pipeline = $1 AND key = ANY (ARRAY (SELECT key FROM {table} \
                     WHERE pipeline = $1 AND handled_at < now() - make_interval(secs => $2) \
                     ORDER BY handled_at LIMIT {PRUNED_AT_ONCE} FOR UPDATE SKIP LOCKED))"
                );
                Ok::<_, Trouble>(transaction.connection.run(&delete, &parameters).await?.affected)
            };
            let deleted = timeout(PRUNING_MAY_TAKE, deleting).await;
            let deleted = deleted.map_err(|_| self.outage("it does not answer"))?;
            let deleted = deleted.map_err(|trouble| self.outage(trouble))?;
            pruned += deleted;
            if deleted < PRUNED_AT_ONCE {
                return Ok(pruned);
            }
        }
    }
}

//! A real database on which nothing is ever committed, for `invoke`, `test` and `diff`.
//!
//! All calls share one transaction, so each sees what those before it would have committed. A call
//! is a savepoint in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::pool::Pool;
use super::transaction::Transaction;
use crate::model::{self, Handled, Room, Rows, SqlError, SqlValue};

pub struct Rehearsal {
    pool: Arc<Pool>,
    transaction: Arc<Mutex<Option<Transaction>>>,
    has_begun: AtomicBool,
}

struct Call(OwnedMutexGuard<Option<Transaction>>);

impl Rehearsal {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, transaction: Arc::default(), has_begun: false.into() }
    }

    /// Frees its locks before it returns. Dropping it rolls back too, a moment later.
    pub async fn end(&self) {
        if let Some(mut transaction) = self.transaction.lock().await.take() {
            transaction.abandon().await.ok();
        }
    }
}

#[async_trait]
impl model::Database for Rehearsal {
    fn name(&self) -> &str {
        &self.pool.access().name
    }

    async fn begin(self: Arc<Self>) -> Result<Box<dyn model::Transaction>, SqlError> {
        let mut call = Call(self.transaction.clone().lock_owned().await);
        if call.0.is_none() {
            if self.has_begun.load(Relaxed) {
                let lost = "an earlier statement was interrupted, and all changes before it are lost; \
                     end the case there";
                return Err(self.pool.outage(lost));
            }
            *call.0 = Some(self.pool.transaction().await?);
            self.has_begun.store(true, Relaxed);
        }
        let transaction = call.transaction()?;
        transaction.make_plain();
        transaction.connection.command("SAVEPOINT caddis_call");
        Ok(Box::new(call))
    }
}

impl Call {
    fn transaction(&mut self) -> Result<&mut Transaction, SqlError> {
        self.0.as_mut().ok_or(SqlError::Unavailable("the rehearsal has ended".into()))
    }

    async fn close(&mut self, is_kept: bool) -> Result<(), SqlError> {
        let transaction = self.transaction()?;
        if transaction.connection.awaited > 0 || transaction.connection.is_spoilt {
            let result = transaction.abandon().await;
            *self.0 = None;
            return result;
        }
        transaction.make_plain();
        if !is_kept {
            transaction.connection.command("ROLLBACK TO caddis_call");
        }
        transaction.connection.command("RELEASE caddis_call");
        // As much of a session's reset as a transaction allows.
        for reset in [
            "RESET ROLE",
            "RESET ALL",
            "SET client_encoding = 'UTF8'",
            "CLOSE ALL",
            "DEALLOCATE ALL",
            "DISCARD TEMP",
        ] {
            transaction.connection.command(reset);
        }
        Ok(())
    }
}

#[async_trait]
impl model::Transaction for Call {
    async fn query(
        &mut self,
        statement: &str,
        parameters: &[SqlValue],
        room: Option<&dyn Room>,
    ) -> Result<Rows, SqlError> {
        self.transaction()?.query(statement, parameters, room).await
    }

    /// A rehearsal runs every message, whether or not it has been handled.
    async fn claim(&mut self, _: &[Handled], _: &dyn Room) -> Result<Vec<Handled>, SqlError> {
        Ok(Vec::new())
    }

    /// Checks the deferred constraints, as a commit would.
    async fn commit(mut self: Box<Self>, _: &[Handled]) -> Result<(), SqlError> {
        let transaction = self.transaction()?;
        let limit = transaction.pool.access().timeout;
        let checking = transaction.query("SET CONSTRAINTS ALL IMMEDIATE", &[], None);
        let checked = tokio::time::timeout(limit, checking).await;
        let checked =
            checked.unwrap_or_else(|_| Err(transaction.pool.outage("it does not answer")));
        // Or they would stay immediate for the next call.
        transaction.undo_last();
        self.close(checked.is_ok()).await?;
        checked.map(drop)
    }

    async fn roll_back(mut self: Box<Self>) -> Result<(), SqlError> {
        self.close(false).await
    }
}

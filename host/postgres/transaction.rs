//! A call's transaction. Each statement takes one round trip, and so does the end.
//!
//! What has to come before a statement goes out with it: `BEGIN`, its savepoint, and the release or
//! the undoing of the statement before.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::answer::{Answer, Refusal, Trouble};
use super::dial::Canceller;
use super::pool::{Lease, Pool};
use crate::config::Isolation;
use crate::model::{self, Handled, Room, Rows, SqlError, SqlValue};

const MAX_ROWS: i32 = 100_000;
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// A server that takes longer to cancel a statement or to roll back counts as down.
const PATIENCE: Duration = Duration::from_secs(5);
/// A request that comes before its statement has begun does nothing.
const CANCEL_EVERY: Duration = Duration::from_millis(250);

pub struct Transaction {
    pub(super) pool: Arc<Pool>,
    pub(super) connection: Lease,
    /// The full name of `caddis_handled`, once keys are claimed in it.
    pub(super) table: Option<Arc<str>>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unbegun,
    /// Its only statement was refused. That needed no savepoint, since there was nothing to keep.
    Void,
    /// It has work to keep, and no savepoint.
    Plain,
    /// The statement after the savepoint has succeeded.
    Kept,
    /// The statement after the savepoint was refused.
    Refused,
}

impl Transaction {
    pub(super) fn new(pool: Arc<Pool>, lease: Lease) -> Self {
        Self { pool, connection: lease, table: None, stage: Stage::Unbegun }
    }

    /// Queues what leaves the transaction open and sound, with no savepoint.
    pub(super) fn make_plain(&mut self) {
        let (connection, stage) = (&mut *self.connection, self.stage);
        match stage {
            Stage::Unbegun => connection.command(match self.pool.access().isolation {
                None => "BEGIN",
                Some(Isolation::ReadCommitted) => "BEGIN ISOLATION LEVEL READ COMMITTED",
                Some(Isolation::RepeatableRead) => "BEGIN ISOLATION LEVEL REPEATABLE READ",
                Some(Isolation::Serializable) => "BEGIN ISOLATION LEVEL SERIALIZABLE",
            }),
            // With no gap, in which PgBouncer would take the server away.
            Stage::Void => connection.command("ROLLBACK AND CHAIN"),
            Stage::Plain => {}
            Stage::Kept => connection.command("RELEASE caddis"),
            Stage::Refused => {
                connection.command("ROLLBACK TO caddis");
                connection.command("RELEASE caddis");
            }
        }
        if matches!(stage, Stage::Unbegun | Stage::Void) {
            connection.safeguards.clone().iter().for_each(|setting| connection.command(setting));
            // Behind PgBouncer a reset brings back the database's own encoding.
            if !connection.is_utf8 {
                connection.command("SET client_encoding = 'UTF8'");
            }
        }
        self.stage = Stage::Plain;
    }

    /// For a statement that was not the first.
    pub(super) fn undo_last(&mut self) {
        self.stage = Stage::Refused;
    }

    fn refused(&mut self, refusal: Refusal) -> SqlError {
        if refusal.is_outage() {
            // A server that has become a standby stays one.
            self.connection.is_spoilt = true;
            return self.pool.outage(refusal);
        }
        self.pool.counts.refused.fetch_add(1, Relaxed);
        SqlError::Refused { sqlstate: refusal.sqlstate, reason: refusal.reason }
    }

    /// Sends the last statement with the reset. Also says whether that statement was reached.
    async fn end(&mut self, statement: &str, limit: Duration) -> Result<(Answer, bool), Trouble> {
        let connection = &mut *self.connection;
        connection.command(statement);
        let sent = connection.sync_and_reset();
        let late = || io::Error::other("it did not answer in time");
        let answer = timeout(limit, connection.short_answer()).await.map_err(|_| late())??;
        if connection.is_direct && answer.refusal.is_some() && !connection.is_in_transaction {
            connection.reset();
        }
        if connection.awaited > 0 {
            let reset = timeout(PATIENCE, connection.short_answer()).await;
            connection.is_spoilt |= !matches!(reset, Ok(Ok(Answer { refusal: None, .. })));
        }
        let was_reached = answer.completed + 1 >= sent;
        Ok((answer, was_reached))
    }

    /// Its error says only that a running statement could not be stopped.
    pub(super) async fn abandon(&mut self) -> Result<(), SqlError> {
        if !self.connection.is_spoilt && self.connection.awaited > 0 {
            // A request that is late would cancel another call's statement.
            self.connection.is_spoilt = true;
            let done = CancellationToken::new();
            let cancelling = keep_cancelling(self.connection.canceller.clone(), done.clone());
            let cancelling = AbortOnDropHandle::new(self.pool.io().spawn(cancelling));
            match timeout(PATIENCE, self.connection.short_answer()).await {
                Ok(Ok(_) | Err(Trouble::TooLarge)) => {}
                Ok(Err(trouble)) => return Err(self.pool.outage(trouble)),
                Err(_) => return Err(self.pool.outage("it does not answer")),
            }
            // Or one on its way might cancel the reset.
            done.cancel();
            if timeout(PATIENCE, cancelling).await.is_err() {
                return Ok(());
            }
        }
        if self.connection.awaited == 0 && self.connection.is_in_transaction {
            self.end("ROLLBACK", PATIENCE).await.ok();
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<(), SqlError> {
        let error = match self.end("COMMIT", self.pool.access().timeout.max(PATIENCE)).await {
            Ok((Answer { has_committed: true, .. }, _)) => return Ok(()),
            Ok((Answer { refusal: Some(refusal), .. }, true)) => self.refused(refusal),
            Ok((Answer { refusal: Some(refusal), .. }, false)) => {
                self.pool.explain(Trouble::Refused(refusal))
            }
            Ok(_) => self.pool.outage("it answered the commit with a rollback"),
            Err(trouble) => {
                let name = &self.pool.access().name;
                let doubt = format!("database `{name}` may or may not have committed: {trouble}");
                return Err(SqlError::InDoubt(doubt));
            }
        };
        self.abandon().await.and(Err(error))
    }
}

#[async_trait]
impl model::Transaction for Transaction {
    async fn query(
        &mut self,
        statement: &str,
        parameters: &[SqlValue],
        room: Option<&dyn Room>,
    ) -> Result<Rows, SqlError> {
        super::check_statement(statement, parameters)?;
        self.pool.counts.statements.fetch_add(1, Relaxed);
        let is_first = matches!(self.stage, Stage::Unbegun | Stage::Void);
        // After an undoing, the savepoint stands where it is needed.
        if self.stage == Stage::Refused {
            self.connection.command("ROLLBACK TO caddis");
        } else {
            self.make_plain();
            if !is_first {
                self.connection.command("SAVEPOINT caddis");
            }
        }
        self.stage = if is_first { Stage::Void } else { Stage::Refused };
        self.connection.queue(statement, parameters, Some(MAX_ROWS + 1));
        let sent = self.connection.sync();
        let too_large = |limit: &str| {
            let fix = "select less, or read it in pages";
            Err(SqlError::TooLarge(format!("the statement's answer has more than {limit}; {fix}")))
        };
        match self.connection.answer(MAX_ANSWER_BYTES, room).await {
            Err(Trouble::TooLarge) => too_large("16 MiB"),
            Err(trouble) => Err(self.pool.outage(trouble)),
            Ok(Answer { refusal: Some(refusal), completed, .. }) if completed + 1 < sent => {
                Err(self.pool.outage(refusal))
            }
            Ok(_) if !self.connection.is_in_transaction => {
                self.connection.is_spoilt = true;
                Err(self.pool.outage("it ended the transaction by itself"))
            }
            Ok(Answer { refusal: Some(refusal), .. }) => Err(self.refused(refusal)),
            Ok(answer) if answer.is_cut_short || answer.rows.rows.len() > MAX_ROWS as usize => {
                too_large("100,000 rows")
            }
            Ok(_) if !self.connection.is_utf8 => {
                Err(SqlError::Invalid("client_encoding must stay UTF8".into()))
            }
            Ok(answer) => {
                self.stage = if is_first { Stage::Plain } else { Stage::Kept };
                Ok(answer.rows)
            }
        }
    }

    async fn claim(&mut self, rows: &[Handled], room: &dyn Room) -> Result<Vec<Handled>, SqlError> {
        self.insert_keys(rows, room).await
    }

    async fn commit(mut self: Box<Self>, rows: &[Handled]) -> Result<(), SqlError> {
        let result = async {
            match self.stage {
                Stage::Unbegun | Stage::Void => return self.abandon().await,
                Stage::Refused => self.make_plain(),
                Stage::Plain | Stage::Kept => {}
            }
            // A handler's own would cut the reset short, or go off in the next call.
            self.connection.command("RESET statement_timeout");
            if !self.connection.is_direct {
                // A pooler lends out a server whose reset has failed.
                self.connection.command("RESET lock_timeout");
            }
            self.queue_outputs(rows);
            self.finish().await
        };
        let (result, counts) = (result.await, &self.pool.counts);
        let count = match result {
            Ok(()) => &counts.committed,
            Err(SqlError::InDoubt(_)) => &counts.in_doubt,
            Err(_) => &counts.rolled_back,
        };
        count.fetch_add(1, Relaxed);
        result
    }

    async fn roll_back(mut self: Box<Self>) -> Result<(), SqlError> {
        self.pool.counts.rolled_back.fetch_add(1, Relaxed);
        self.abandon().await
    }
}

impl Drop for Transaction {
    /// Closes a connection on which anything is left, so that the server rolls back at once.
    fn drop(&mut self) {
        let connection = &mut *self.connection;
        if connection.is_clean() {
            return;
        }
        let mut left = connection.take();
        if left.awaited > 0 {
            // PgBouncer cancels only for a client that is still there.
            self.pool.io().spawn(async move {
                if let Some(canceller) = left.canceller.take() {
                    timeout(PATIENCE, canceller.cancel()).await.ok();
                }
                drop(left);
            });
        }
    }
}

async fn keep_cancelling(canceller: Option<Arc<Canceller>>, done: CancellationToken) {
    while let Some(canceller) = &canceller {
        canceller.cancel().await.ok();
        if done.run_until_cancelled(sleep(CANCEL_EVERY)).await.is_none() {
            return;
        }
    }
}

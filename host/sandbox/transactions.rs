//! The transactions of one call: one for each database that it uses, begun on first use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::budget::Charge;
use super::watchdog::Watchdog;
use crate::model::{Database, Databases, Handled, Room, Rows, SqlError, SqlValue, Transaction};

/// Ten for each message of the largest batch.
const MAX_STATEMENTS: u32 = 100_000;
const MAX_CLAIMS: usize = 5;

/// Serves one sandbox, call after call.
pub struct Transactions {
    databases: Databases,
    /// Outside the guest's future, so that it outlives a call that is cut off.
    open: tokio::sync::Mutex<Vec<Open>>,
    statements: AtomicU32,
    fatal: Mutex<Option<SqlError>>,
}

type Open = (Arc<dyn Database>, Box<dyn Transaction>);

/// Why a call's transactions did not all commit.
pub struct Uncommitted {
    pub error: SqlError,
    pub may_have_committed: bool,
}

#[async_trait::async_trait]
impl Room for Charge {
    async fn make(&self, bytes: usize) {
        self.add(bytes);
    }
}

impl Transactions {
    /// `None` for a pipeline with no database.
    pub fn new(databases: Databases) -> Option<Arc<Self>> {
        let (open, statements, fatal) = Default::default();
        (!databases.is_empty()).then(|| Arc::new(Self { databases, open, statements, fatal }))
    }

    /// Also drops what a call has left that the host itself broke off.
    pub async fn begin_call(&self) {
        self.open.lock().await.clear();
        self.statements.store(0, Relaxed);
        *self.fatal.lock() = None;
    }

    pub(super) fn has_queried(&self) -> bool {
        self.statements.load(Relaxed) > 0
    }

    pub async fn has_begun(&self) -> bool {
        !self.open.lock().await.is_empty()
    }

    /// What rules out a commit, whatever the handler has returned.
    pub fn fatal_error(&self) -> Option<SqlError> {
        self.fatal.lock().clone()
    }

    pub(super) fn database(&self, name: &str) -> Option<&Arc<dyn Database>> {
        self.databases.iter().find(|database| database.name() == name)
    }

    pub(super) async fn query(
        &self,
        database: &Arc<dyn Database>,
        (statement, parameters): (&str, &[SqlValue]),
        room: &dyn Room,
        watchdog: &Watchdog,
    ) -> Result<Rows, SqlError> {
        self.fatal_error().map_or(Ok(()), Err)?;
        let result = async {
            if self.statements.fetch_add(1, Relaxed) >= MAX_STATEMENTS {
                let problem = "one call may run 100,000 statements; use fewer statements that each handle \
                     many rows";
                return Err(SqlError::TooLarge(problem.into()));
            }
            let mut open = self.open.lock().await;
            let place = open.iter().position(|(it, _)| Arc::ptr_eq(it, database));
            let place = match place {
                Some(place) => place,
                None => {
                    // Other calls' slow statements must not use up this one's time.
                    let _pause = watchdog.pause();
                    let transaction = database.clone().begin().await?;
                    open.push((database.clone(), transaction));
                    open.len() - 1
                }
            };
            open[place].1.query(statement, parameters, Some(room)).await
        };
        result.await.inspect_err(|error| {
            if error.is_fatal() {
                *self.fatal.lock() = Some(error.clone());
            }
        })
    }

    /// For a pipeline with one database, before its call. See [`Transaction::claim`].
    pub async fn claim(&self, rows: &[Handled], room: &dyn Room) -> Result<Vec<Handled>, SqlError> {
        let Some(database) = self.databases.first() else { return Ok(Vec::new()) };
        for _ in 0..MAX_CLAIMS {
            let mut transaction = database.clone().begin().await?;
            match transaction.claim(rows, room).await {
                // Above read-committed, a key that is committed during the wait shows only to a new
                // transaction. No handler has run, so that costs no attempt.
                Err(SqlError::Refused { .. }) => transaction.roll_back().await?,
                found => {
                    self.open.lock().await.push((database.clone(), transaction));
                    return found;
                }
            }
        }
        let name = database.name();
        Err(SqlError::Unavailable(format!(
            "the `once` key cannot be recorded in database `{name}`, since other transactions \
             keep conflicting with it"
        )))
    }

    /// In the order in which they began. `rows` are claimed ones, with their outputs.
    pub async fn commit(&self, rows: &[Handled]) -> Result<(), Uncommitted> {
        let open = std::mem::take(&mut *self.open.lock().await);
        let (mut open, mut has_committed) = (open.into_iter(), false);
        while let Some((_, transaction)) = open.next() {
            if let Err(error) = transaction.commit(rows).await {
                self.open.lock().await.extend(open);
                let may_have_committed = has_committed || matches!(error, SqlError::InDoubt(_));
                return Err(Uncommitted { error, may_have_committed });
            }
            has_committed = true;
        }
        Ok(())
    }

    /// Fails if a database has not answered about a statement that was still running.
    pub async fn roll_back(&self) -> Result<(), SqlError> {
        let mut result = Ok(());
        let open = std::mem::take(&mut *self.open.lock().await);
        for (_, transaction) in open {
            result = result.and(transaction.roll_back().await);
        }
        result
    }
}

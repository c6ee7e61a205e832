//! One pipeline's connections to one database. No other pipeline can use them up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use deadpool::managed::{self, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::answer::Trouble;
use super::connection::Connection;
use super::dial::Dialer;
use super::transaction::Transaction;
use crate::config::DatabaseAccess;
use crate::model::{self, PoolStatus, SqlError};

/// Two calls that each hold a connection which the other needs must not wait for ever.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_IDLE: Duration = Duration::from_secs(300);
/// After a failover, a name may lead to another server than the one that still answers.
const MAX_AGE: Duration = Duration::from_secs(3_600);

pub(super) type Lease = Object<Manager>;

pub struct Pool {
    connections: managed::Pool<Manager>,
    pub(super) counts: Counts,
    /// The full name of `caddis_handled`, once it is known to exist.
    pub(super) table: Mutex<Option<Arc<str>>>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub statements: AtomicU64,
    pub refused: AtomicU64,
    pub committed: AtomicU64,
    pub rolled_back: AtomicU64,
    pub in_doubt: AtomicU64,
}

pub(super) struct Manager {
    dialer: Arc<Dialer>,
    io: Handle,
    problem: Mutex<Option<String>>,
}

impl managed::Manager for Manager {
    type Type = Connection;
    type Error = String;

    async fn create(&self) -> Result<Connection, String> {
        let dialer = self.dialer.clone();
        let dialing = AbortOnDropHandle::new(self.io.spawn(async move { dialer.dial().await }));
        let dialed = dialing.await.unwrap_or_else(|_| Err("the host is stopping".into()));
        *self.problem.lock() = dialed.as_ref().err().cloned();
        dialed
    }

    async fn recycle(&self, connection: &mut Connection, used: &Metrics) -> RecycleResult<String> {
        let is_good = used.age() < MAX_AGE && connection.is_reusable();
        is_good.then_some(()).ok_or(RecycleError::message("closed"))
    }
}

impl Pool {
    /// The same settings get the same pool, so a reload, a deploy and a canary add no connections.
    /// It connects on first use. `io` watches its sockets.
    pub fn shared(access: &DatabaseAccess, io: &Handle) -> Arc<Self> {
        static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
        let mut pools = POOLS.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        if let Some(pool) = pools.iter().filter_map(Weak::upgrade).find(|it| it.access() == access)
        {
            return pool;
        }
        let dialer = Arc::new(Dialer::new(access.clone()));
        #[expect(
            clippy::expect_used,
            reason = "only a pool with timeouts of its own can fail to build"
        )]
        let connections =
            managed::Pool::builder(Manager { dialer, io: io.clone(), problem: None.into() })
                .max_size(access.max_connections)
                // So that those which a quiet pipeline does not need fall idle.
                .queue_mode(QueueMode::Lifo)
                .build()
                .expect("no timeouts are set");
        let pool = Arc::new(Self { connections, counts: Counts::default(), table: None.into() });
        pools.push(Arc::downgrade(&pool));
        pool
    }

    pub fn access(&self) -> &DatabaseAccess {
        &self.connections.manager().dialer.access
    }

    pub(super) fn io(&self) -> &Handle {
        &self.connections.manager().io
    }

    pub(super) async fn transaction(self: &Arc<Self>) -> Result<Transaction, SqlError> {
        let limit = MAX_WAIT.max(self.access().url.connect_timeout * 2);
        let problem = match timeout(limit, self.connections.get()).await {
            Ok(Ok(lease)) => return Ok(Transaction::new(self.clone(), lease)),
            Ok(Err(PoolError::Backend(problem))) => problem,
            _ => "no connection came free; raise its `max_connections`, or lower `concurrency`"
                .into(),
        };
        Err(self.outage(problem))
    }

    pub(super) fn outage(&self, problem: impl std::fmt::Display) -> SqlError {
        SqlError::Unavailable(format!(
            "database `{}` is unavailable: {problem}",
            self.access().name
        ))
    }

    /// For a statement of the host's own, whose refusal is no message's fault.
    pub(super) fn explain(&self, trouble: Trouble) -> SqlError {
        if let Trouble::Refused(refusal) = &trouble {
            let (sqlstate, reason) = (refusal.sqlstate.clone(), refusal.reason.clone());
            let refused = SqlError::Refused { sqlstate, reason };
            if refused.is_fatal() {
                return refused;
            }
        }
        self.outage(trouble)
    }

    /// Closes the connections that have long been idle, or that cannot be used again.
    pub fn trim(&self) {
        self.connections.retain(|it, used| used.last_used() < MAX_IDLE && it.is_clean());
    }

    pub fn status(&self) -> PoolStatus {
        let (status, counts) = (self.connections.status(), &self.counts);
        PoolStatus {
            database: self.access().name.clone(),
            max_connections: status.max_size,
            connections: status.size,
            in_use: status.size.saturating_sub(status.available),
            waiting: status.waiting,
            statements: counts.statements.load(Relaxed),
            refused: counts.refused.load(Relaxed),
            committed: counts.committed.load(Relaxed),
            rolled_back: counts.rolled_back.load(Relaxed),
            in_doubt: counts.in_doubt.load(Relaxed),
            problem: self.connections.manager().problem.lock().clone(),
        }
    }
}

#[async_trait]
impl model::Database for Pool {
    fn name(&self) -> &str {
        &self.access().name
    }

    async fn begin(self: Arc<Self>) -> Result<Box<dyn model::Transaction>, SqlError> {
        Ok(Box::new(self.transaction().await?))
    }
}

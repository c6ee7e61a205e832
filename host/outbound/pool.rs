//! The connections that wait for their next request, by origin.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::connection::{AnyError, Connection};

/// A connection whose request has found another gets this much longer to open, for the next one.
const SPARE_OPENS_WITHIN: Duration = Duration::from_secs(10);
/// No request's limit counts those, so the whole host has only this many. Others are given up.
static SPARES_OPENING: Semaphore = Semaphore::const_new(32);

#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

struct State {
    /// A task sweeps it while it is not empty, and only that task removes from it.
    origins: HashMap<String, Origin>,
    most_idle_seconds: u32,
}

#[derive(Default)]
struct Origin {
    /// Each with its idle seconds. The last is taken first, so that those which are not needed expire.
    idle: Vec<(Connection, u32)>,
    waiting: VecDeque<oneshot::Sender<Connection>>,
}

impl Pool {
    pub fn new(most_idle_seconds: u32) -> Self {
        Self(Arc::new(Mutex::new(State { origins: HashMap::new(), most_idle_seconds })))
    }

    /// The server may have closed it.
    pub fn take(&self, origin: &str) -> Option<Connection> {
        Some(self.0.lock().origins.get_mut(origin)?.idle.pop()?.0)
    }

    /// Opens a connection, but takes one that comes free sooner, since a busy server may accept no more.
    pub async fn open_or_take(
        &self,
        origin: &str,
        opening: impl Future<Output = Result<Connection, AnyError>> + Send + 'static,
    ) -> Result<Connection, AnyError> {
        let ((waiter, freed), mut opening) = (oneshot::channel(), Box::pin(opening));
        self.with(origin, |origin| {
            while origin.waiting.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            origin.waiting.push_back(waiter);
        });
        tokio::select! {
            biased;
            Ok(connection) = freed => {
                let Ok(permit) = SPARES_OPENING.try_acquire() else { return Ok(connection) };
                let (pool, origin) = (self.clone(), origin.to_owned());
                tokio::spawn(async move {
                    let _permit = permit;
                    if let Ok(Ok(spare)) = timeout(SPARE_OPENS_WITHIN, opening).await {
                        pool.put(&origin, spare);
                    }
                });
                Ok(connection)
            }
            opened = &mut opening => opened,
        }
    }

    pub fn put(&self, origin: &str, mut connection: Connection) {
        if !connection.is_usable() {
            return;
        }
        self.with(origin, |origin| {
            while let Some(waiter) = origin.waiting.pop_front() {
                match waiter.send(connection) {
                    Ok(()) => return,
                    Err(unwanted) => connection = unwanted,
                }
            }
            origin.idle.push((connection, 0));
        });
    }

    fn with(&self, origin: &str, change: impl FnOnce(&mut Origin)) {
        let origins = &mut self.0.lock().origins;
        if let Some(known) = origins.get_mut(origin) {
            return change(known);
        }
        if origins.is_empty() {
            tokio::spawn(sweep(Arc::downgrade(&self.0)));
        }
        change(origins.entry(origin.into()).or_default());
    }
}

async fn sweep(pool: Weak<Mutex<State>>) {
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(pool) = pool.upgrade() else { return };
        let State { origins, most_idle_seconds } = &mut *pool.lock();
        origins.retain(|_, Origin { idle, waiting }| {
            waiting.retain(|waiter| !waiter.is_closed());
            idle.retain_mut(|(connection, seconds)| {
                *seconds += 1;
                *seconds <= *most_idle_seconds && connection.is_usable()
            });
            !(idle.is_empty() && waiting.is_empty())
        });
        if origins.is_empty() {
            return;
        }
    }
}

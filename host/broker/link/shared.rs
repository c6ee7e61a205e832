//! The connections that a process shares, and the task that drives each.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt as _;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::broadcast;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Event};
use super::dial::{ConnectError, Dialed, Dialer};
use super::router::{Notice, Router};
use super::writer::Writer;
use crate::model::{Blocker, BlockerKind};

const RESTART_AFTER_PANIC: Duration = Duration::from_secs(1);

/// Closes when its last user drops it.
pub struct SharedConnection {
    router: Arc<Mutex<Router>>,
    _task: AbortOnDropHandle<()>,
}

pub struct Pool {
    /// API calls, leases and pauses, which must never queue behind a large write.
    pub control: Arc<SharedConnection>,
    /// Outputs, handlers' buckets and stored messages.
    pub bulk: Arc<SharedConnection>,
    /// For outputs alone, and open only while a writer is on it.
    second_bulk: Mutex<Weak<SharedConnection>>,
    dialer: Arc<Dialer>,
    pub notices: broadcast::Sender<Notice>,
}

impl Pool {
    pub async fn connect(dialer: &Arc<Dialer>) -> Result<Self, ConnectError> {
        let notices = broadcast::Sender::new(256);
        let connect = async |purpose: &'static str| {
            let dialed = dialer.dial(purpose).await?;
            Ok(SharedConnection::start(dialer, purpose, dialed.max_payload, Some(dialed), &notices))
        };
        let (control, bulk) = (connect("control").await?, connect("writes").await?);
        Ok(Self { control, bulk, second_bulk: Mutex::default(), dialer: dialer.clone(), notices })
    }

    pub fn trouble(&self) -> Option<Blocker> {
        let second = || self.second_bulk.lock().upgrade()?.trouble();
        self.control.trouble().or_else(|| self.bulk.trouble()).or_else(second)
    }

    /// On the bulk connection that has fewer writers.
    pub fn writer(&self) -> Writer {
        let writers = |connection: &SharedConnection| connection.router().writers.len();
        let mut second_bulk = self.second_bulk.lock();
        let second = second_bulk.upgrade();
        if writers(&self.bulk) <= second.as_deref().map_or(0, writers) {
            return Writer::new(self.bulk.clone());
        }
        let second = second.unwrap_or_else(|| {
            let max_payload = self.bulk.max_payload();
            SharedConnection::start(&self.dialer, "writes 2", max_payload, None, &self.notices)
        });
        *second_bulk = Arc::downgrade(&second);
        Writer::new(second)
    }
}

impl SharedConnection {
    fn start(
        dialer: &Arc<Dialer>,
        purpose: &'static str,
        max_payload: usize,
        first: Option<Dialed>,
        notices: &broadcast::Sender<Notice>,
    ) -> Arc<Self> {
        let router = Router::new(&dialer.new_inbox(), max_payload, notices.clone());
        let router = Arc::new(Mutex::new(router));
        let task = tokio::spawn(supervise(dialer.clone(), purpose, first, router.clone()));
        Arc::new(Self { router, _task: AbortOnDropHandle::new(task) })
    }

    pub(super) fn router(&self) -> MutexGuard<'_, Router> {
        self.router.lock()
    }

    /// Why nothing can be sent now, if that is so.
    pub fn trouble(&self) -> Option<Blocker> {
        self.router().trouble.clone()
    }

    pub fn max_payload(&self) -> usize {
        self.router().max_payload
    }

    /// Queues a message that nobody confirms. `reply` may be empty.
    pub fn publish(&self, subject: &str, reply: &str, payload: &[u8]) -> Result<(), Blocker> {
        self.router().publish(subject, reply, payload).map_err(|why| why.explain(subject))
    }
}

/// To the connection's users, a panic is one more loss.
async fn supervise(
    dialer: Arc<Dialer>,
    purpose: &'static str,
    mut first: Option<Dialed>,
    router: Arc<Mutex<Router>>,
) {
    loop {
        let connection = Connection::start(dialer.clone(), purpose.into(), first.take());
        AssertUnwindSafe(drive(connection, &router)).catch_unwind().await.ok();
        let problem = format!(
            "the `{purpose}` connection to the broker panicked and starts again; this is a bug in Caddis"
        );
        tracing::error!("{problem}");
        router.lock().on_event(Event::Lost(BlockerKind::Host.because(problem)));
        tokio::time::sleep(RESTART_AFTER_PANIC).await;
    }
}

/// Never returns. It holds the lock once for all the events of a read, and never during I/O.
async fn drive(mut connection: Connection, router: &Mutex<Router>) {
    poll_fn(|context| {
        loop {
            router.lock().hand_over(&mut connection, context.waker());
            let mut locked = None;
            let polled = connection.poll_receive(context, &mut |event| {
                locked.get_or_insert_with(|| router.lock()).on_event(event);
            });
            locked.unwrap_or_else(|| router.lock()).unsent_bytes = connection.unsent_bytes();
            if polled.is_pending() {
                return Poll::Pending;
            }
        }
    })
    .await
}

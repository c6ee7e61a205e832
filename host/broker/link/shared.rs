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
use super::dial::{Dialed, Dialer};
use super::failure::ConnectError;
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
    /// Outputs, handlers' buckets and requests, and stored messages.
    pub bulk: Arc<SharedConnection>,
    /// For outputs alone, and open only while a writer is on it. It only adds speed, so it gives
    /// way when it cannot be opened or the broker is short of connections.
    second_bulk: Mutex<Weak<SharedConnection>>,
    dialer: Arc<Dialer>,
    pub notices: broadcast::Sender<Notice>,
}

impl Pool {
    pub async fn connect(dialer: &Arc<Dialer>) -> Result<Self, ConnectError> {
        let notices = broadcast::Sender::new(256);
        let connect = async |purpose: &'static str| {
            let dialed = dialer.dial(purpose).await?;
            Ok(SharedConnection::start(dialer, dialed.max_payload, &notices, |router| {
                supervise(dialer.clone(), purpose, dialed, router)
            }))
        };
        let (control, bulk) = match dialer.settings.servers.len() {
            1 => tokio::try_join!(connect("control"), connect("writes"))?,
            // The second goes to the server that the first has found.
            _ => (connect("control").await?, connect("writes").await?),
        };
        Ok(Self { control, bulk, second_bulk: Mutex::default(), dialer: dialer.clone(), notices })
    }

    pub fn trouble(&self) -> Option<Blocker> {
        let second = || in_service(&self.second_bulk.lock())?.trouble();
        self.control.trouble().or_else(|| self.bulk.trouble()).or_else(second)
    }

    /// On the bulk connection that has fewer writers.
    pub fn writer(&self) -> Writer {
        let writers = |connection: &SharedConnection| connection.router().writers.len();
        let mut second_bulk = self.second_bulk.lock();
        let second = in_service(&second_bulk);
        if self.dialer.crowded.is_cancelled()
            || writers(&self.bulk) <= second.as_deref().map_or(0, writers)
        {
            return Writer::new(self.bulk.clone(), self.bulk.clone());
        }
        let second = second.unwrap_or_else(|| {
            SharedConnection::start(
                &self.dialer,
                self.bulk.max_payload(),
                &self.notices,
                |router| supervise_second(self.dialer.clone(), router),
            )
        });
        *second_bulk = Arc::downgrade(&second);
        Writer::new(second, self.bulk.clone())
    }
}

fn in_service(connection: &Weak<SharedConnection>) -> Option<Arc<SharedConnection>> {
    connection.upgrade().filter(|connection| !connection.router().is_retired)
}

impl SharedConnection {
    fn start<F: Future<Output = ()> + Send + 'static>(
        dialer: &Dialer,
        max_payload: usize,
        notices: &broadcast::Sender<Notice>,
        task: impl FnOnce(Arc<Mutex<Router>>) -> F,
    ) -> Arc<Self> {
        let inboxes = std::array::from_fn(|_| dialer.new_inbox());
        let router = Arc::new(Mutex::new(Router::new(inboxes, max_payload, notices.clone())));
        let task = tokio::spawn(task(router.clone()));
        Arc::new(Self { router, _task: AbortOnDropHandle::new(task) })
    }

    pub(super) fn router(&self) -> MutexGuard<'_, Router> {
        self.router.lock()
    }

    /// Why nothing can be sent now, if that is so.
    pub fn trouble(&self) -> Option<Blocker> {
        self.router().trouble.clone()
    }

    /// Whether some of its subscriptions get nothing, until it is dialled again.
    pub fn is_oversubscribed(&self) -> bool {
        self.router().is_oversubscribed
    }

    pub fn max_payload(&self) -> usize {
        self.router().max_payload
    }

    /// Queues a message that nobody confirms. `reply` may be empty.
    pub fn publish(&self, subject: &str, reply: &str, payload: &[u8]) -> Result<(), Blocker> {
        self.router().publish(subject, reply, payload).map_err(|why| why.explain(subject))
    }
}

async fn supervise_second(dialer: Arc<Dialer>, router: Arc<Mutex<Router>>) {
    const PURPOSE: &str = "writes 2";
    let serving = async {
        if let Ok(first) = dialer.dial(PURPOSE).await {
            supervise(dialer.clone(), PURPOSE, first, router.clone()).await;
        }
    };
    dialer.crowded.run_until_cancelled(serving).await;
    router.lock().retire();
}

/// To the connection's users, a panic is one more loss.
async fn supervise(
    dialer: Arc<Dialer>,
    purpose: &'static str,
    first: Dialed,
    router: Arc<Mutex<Router>>,
) {
    let mut first = Some(first);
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

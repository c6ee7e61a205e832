//! Accepts connections, on threads of its own, so that no sender can delay an ack or a lease.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Webhooks;
use super::body::{Counted, Room};
use super::connection::{self, Watch};
use super::damper::Damper;
use super::webhooks::Traffic;
use crate::broker::Broker;
use crate::config::Ingress;

/// A connection that has waited this long for its sender gives its place to a new one.
const GRACE: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(20);
const BACKLOG: u32 = 1_024;

/// The webhooks as they are now, and the broker once the host has it.
type Current = dyn Fn() -> (Arc<Webhooks>, Option<Broker>) + Send + Sync;

pub struct Server {
    runtime: Option<Runtime>,
    shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub settings: Ingress,
    pub current: Box<Current>,
    pub traffic: Arc<Traffic>,
    pub room: Room,
    pub damper: Damper,
    pub stopping: CancellationToken,
    places: Arc<Semaphore>,
    /// Connections that are accepted, and have no place yet.
    waiting: AtomicUsize,
    watches: Mutex<SlotMap<DefaultKey, Arc<Watch>>>,
    tasks: TaskTracker,
}

/// Half of the cores, so that pipelines keep the rest whatever is sent.
pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8))
}

impl Server {
    pub fn start(
        address: SocketAddr,
        settings: &Ingress,
        current: impl Fn() -> (Arc<Webhooks>, Option<Broker>) + Send + Sync + 'static,
    ) -> io::Result<(Self, SocketAddr)> {
        let traffic = current().0.traffic.clone();
        let shared = Arc::new(Shared {
            settings: settings.clone(),
            current: Box::new(current),
            room: Room::new(settings.max_buffered, traffic.clone()),
            traffic,
            damper: Damper::new(),
            stopping: CancellationToken::new(),
            places: Arc::new(Semaphore::new(settings.max_connections)),
            waiting: AtomicUsize::new(0),
            watches: Mutex::default(),
            tasks: TaskTracker::new(),
        });
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let address = socket.local_addr()?;

        let runtime = Builder::new_multi_thread()
            .worker_threads(threads())
            .thread_name("caddis-ingress")
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let server = Self { runtime: Some(runtime), shared: shared.clone() };
        let _inside = handle.enter();
        let listener = socket.listen(BACKLOG)?;
        shared.traffic.address.get_or_init(|| address);
        server.shared.tasks.spawn(async move {
            shared.stopping.run_until_cancelled(shared.accept(listener)).await;
        });
        Ok((server, address))
    }

    /// Takes no more connections, and returns once the requests that had begun are answered.
    pub async fn drain(&self) {
        self.shared.stopping.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Shared {
    pub fn is_crowded(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    async fn accept(self: &Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // Out of file descriptors, most likely.
                self.displace_slowest();
                sleep(LOOK_EVERY).await;
                continue;
            };
            let (place, shared) = (self.place().await, self.clone());
            self.tasks.spawn(async move {
                let _counted = Counted::new(&shared.traffic.connections, 1);
                let watch = Arc::new(Watch::new());
                let key = shared.watches.lock().insert(watch.clone());
                connection::serve(&shared, &watch, socket).await;
                shared.watches.lock().remove(key);
                drop(place);
            });
        }
    }

    async fn place(&self) -> OwnedSemaphorePermit {
        if let Ok(place) = self.places.clone().try_acquire_owned() {
            return place;
        }
        let _waiting = Counted::new(&self.waiting, 1);
        loop {
            self.displace_slowest();
            if let Ok(Ok(place)) = timeout(LOOK_EVERY, self.places.clone().acquire_owned()).await {
                return place;
            }
        }
    }

    fn displace_slowest(&self) {
        let watches = self.watches.lock();
        let waiting = watches.values().filter_map(|watch| Some((watch.waits_since()?, watch)));
        if let Some((since, watch)) = waiting.min_by_key(|(since, _)| *since)
            && since.elapsed() >= GRACE
        {
            watch.displaced.notify_waiters();
        }
    }
}

//! The threads that run guests, and how pipelines take turns on them.

use std::future::poll_fn;
use std::io;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use wasmtime::{Engine, EngineWeak};

use super::code::Refusal;
use super::library::Library;
use super::{Budget, Layout};

/// A guest is interrupted this often.
const SLICE: Duration = Duration::from_millis(2);
/// The clock stops after this many slices without a call, so that an idle host sleeps.
const IDLE_SLICES: u32 = 25;

/// Guests run apart from all I/O, so that no handler can delay an ack or the leader lease.
pub struct GuestRuntime {
    guests: Background,
    /// Runs the guests' HTTP requests. On the guests' threads a connection would wait for a core,
    /// and the service would seem slow.
    http: Background,
    clock: Arc<Clock>,
    clock_thread: Thread,
    pub threads: usize,
    pub budget: Arc<Budget>,
    library: Mutex<Option<Arc<Library>>>,
}

/// A runtime that may be dropped anywhere, since it does not wait for its tasks.
struct Background {
    handle: Handle,
    runtime: Option<Runtime>,
}

#[derive(Default)]
struct Clock {
    engines: Mutex<Vec<EngineWeak>>,
    slice: AtomicU64,
    /// The latest slice in which a guest thread ran out of work.
    idle_slice: AtomicU64,
    running_calls: AtomicUsize,
    was_used: AtomicBool,
    is_stopped: AtomicBool,
}

impl GuestRuntime {
    pub fn new(budget: Budget) -> io::Result<Self> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let clock = Arc::new(Clock::default());
        let noting = clock.clone();
        let guests = Background::start(
            Builder::new_multi_thread()
                .worker_threads(threads)
                .thread_name("caddis-guest")
                .on_thread_park(move || {
                    noting.idle_slice.store(noting.slice.load(Relaxed), Relaxed)
                })
                // Guests do no I/O here, and looking for it would take a system call after each poll.
                .enable_time()
                // One poll can take a whole slice, so look for other work and timers after each.
                .global_queue_interval(1)
                .event_interval(1),
        )?;
        let http = Background::start(
            Builder::new_multi_thread()
                .worker_threads(threads.div_ceil(2))
                .thread_name("caddis-http")
                .enable_all()
                // These resolve names.
                .max_blocking_threads(32),
        )?;
        let ticking = Arc::downgrade(&clock);
        let clock_thread =
            thread::Builder::new().name("caddis-epoch".into()).spawn(move || tick(&ticking))?;
        Ok(Self {
            guests,
            http,
            clock,
            clock_thread: clock_thread.thread().clone(),
            threads,
            budget: Arc::new(budget),
            library: Mutex::default(),
        })
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.guests.handle.spawn(task)
    }

    /// Where handlers' sockets are watched.
    pub fn io(&self) -> &Handle {
        &self.http.handle
    }

    /// The host's library, or a new one if a reload needs a larger pool.
    pub(super) fn library(&self, layout: Layout, calls: usize) -> Result<Arc<Library>, Refusal> {
        let mut current = self.library.lock();
        if let Some(library) = current.as_ref().filter(|library| library.serves(layout, calls)) {
            return Ok(library.clone());
        }
        let library = Library::new(layout, calls, &self.budget).map_err(|error| {
            (format!("cannot be loaded: {error:#}"), "give the host more memory")
        })?;
        // Without this, the engine's guests would never be interrupted.
        self.clock.engines.lock().push(library.engine().weak());
        Ok(current.insert(Arc::new(library)).clone())
    }

    pub(super) fn share(&self) -> Share {
        Share {
            clock: self.clock.clone(),
            clock_thread: self.clock_thread.clone(),
            places: Arc::new(Semaphore::new(self.threads)),
            http: self.http.handle.clone(),
        }
    }
}

impl Background {
    fn start(builder: &mut Builder) -> io::Result<Self> {
        let runtime = builder.build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A plain thread, since a timer on a runtime full of spinning guests would never fire.
fn tick(clock: &Weak<Clock>) {
    let mut idle_slices = 0;
    while let Some(clock) = clock.upgrade() {
        thread::sleep(SLICE);
        clock.slice.fetch_add(1, Relaxed);
        clock
            .engines
            .lock()
            .retain(|engine| engine.upgrade().inspect(Engine::increment_epoch).is_some());
        idle_slices = if clock.was_used.swap(false, Relaxed) { 0 } else { idle_slices + 1 };
        if idle_slices >= IDLE_SLICES {
            idle_slices = 0;
            clock.is_stopped.store(true, SeqCst);
            if clock.running_calls.load(SeqCst) == 0 {
                thread::park();
            }
            clock.is_stopped.store(false, SeqCst);
        }
    }
}

/// One pipeline's claim on the guest threads.
pub(super) struct Share {
    clock: Arc<Clock>,
    clock_thread: Thread,
    places: Arc<Semaphore>,
    pub http: Handle,
}

/// Keeps the clock going while it lives.
pub(super) struct RunningCall<'a>(&'a Clock);

impl Share {
    pub fn slice(&self) -> u64 {
        self.clock.slice.load(Relaxed)
    }

    /// Whether any call of any pipeline is under way, and no thread has had time to spare lately.
    pub fn is_contended(&self) -> bool {
        let Clock { running_calls, idle_slice, .. } = &*self.clock;
        running_calls.load(Relaxed) > 0 && idle_slice.load(Relaxed) + 1 < self.slice()
    }

    pub fn begin_call(&self) -> RunningCall<'_> {
        self.clock.was_used.store(true, Relaxed);
        self.clock.running_calls.fetch_add(1, SeqCst);
        if self.clock.is_stopped.load(SeqCst) {
            self.clock_thread.unpark();
        }
        RunningCall(&self.clock)
    }

    /// Goes to the back of the line. A pipeline has only one place in it for each thread, however
    /// many calls it runs, so time is shared between pipelines and not between calls.
    pub fn next_turn(&self) -> impl Future<Output = ()> + Send + use<> {
        let places = self.places.clone();
        async move {
            let _place = places.acquire().await;
            go_to_the_back().await;
        }
    }
}

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        self.0.running_calls.fetch_sub(1, SeqCst);
    }
}

/// A task that wakes itself joins the end of its thread's queue. Tokio's `yield_now` can put it
/// first, so that spinning guests would hand the thread to each other for ever.
async fn go_to_the_back() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

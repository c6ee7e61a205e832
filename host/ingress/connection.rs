//! One connection, and the time that its sender may take.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderValue, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWriteExt as _, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::refusal::Refusal;
use super::server::Shared;
use super::{Counts, request};
use crate::config::{Ingress, Size};
use crate::model::webhook::Ending;

/// The request line and the headers. It also bounds each read.
const MAX_HEAD: usize = 32 << 10;
const LINGER: Duration = Duration::from_secs(2);
const TOO_SLOW: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// No byte has come yet.
    New,
    Receiving,
    /// The sender waits for the host.
    Answering,
    /// Between two requests.
    Idle,
    /// A request's rest is read and thrown away.
    Closing,
}

/// What a connection is doing, and since when.
pub struct Watch {
    state: Mutex<State>,
    /// Tells it that a new connection needs its place.
    pub displaced: Notify,
}

struct State {
    phase: Phase,
    since: Instant,
    /// Of this request, with its framing.
    bytes_read: usize,
    /// While a body is arriving: its webhook's counts, and the most for `bytes_read`.
    body: Option<(Arc<Counts>, usize)>,
}

impl Watch {
    pub fn new() -> Self {
        let state = State { phase: Phase::New, since: Instant::now(), bytes_read: 0, body: None };
        Self { state: Mutex::new(state), displaced: Notify::new() }
    }

    pub fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        let bytes_read = if phase == Phase::Idle { 0 } else { state.bytes_read };
        *state = State { phase, since: Instant::now(), bytes_read, body: None };
    }

    pub fn bytes_read(&self) -> usize {
        self.state.lock().bytes_read
    }

    pub fn begin_body(&self, counts: &Arc<Counts>, max_body: Size) {
        // Its head may have come in one read with the request before it.
        self.heard(0).ok();
        // A chunk's size line can be endless, and hyper shows none of it as a body.
        let most = (max_body.0 as usize).saturating_mul(2).saturating_add(4 * MAX_HEAD);
        self.state.lock().body = Some((counts.clone(), most));
    }

    fn heard(&self, bytes: usize) -> io::Result<()> {
        let mut state = self.state.lock();
        match state.phase {
            Phase::New => state.phase = Phase::Receiving,
            Phase::Idle => {
                state.phase = Phase::Receiving;
                state.since = Instant::now();
            }
            _ => {}
        }
        state.bytes_read = state.bytes_read.saturating_add(bytes);
        match state.body {
            Some((_, most)) if state.bytes_read > most => Err(io::ErrorKind::InvalidData.into()),
            _ => Ok(()),
        }
    }

    /// Since when it is the sender's turn, if it is.
    pub fn waits_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.phase != Phase::Answering).then_some(state.since)
    }

    async fn overdue(&self, settings: &Ingress) {
        let (reading, idling) = (settings.read_timeout.0, settings.idle_timeout.0);
        loop {
            let deadline = match &*self.state.lock() {
                State { phase: Phase::Answering, .. } => None,
                State { phase: Phase::Idle, since, .. } => Some(*since + idling),
                State { since, .. } => Some(*since + reading),
            };
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return;
            }
            // No phase that begins from now on can end sooner, so a request need not wake this.
            let next = now + reading.min(idling);
            sleep_until(deadline.map_or(next, |deadline| deadline.min(next))).await;
        }
    }
}

/// Tells the watch of each byte.
struct Listening<'a>(ReadHalf<'a>, &'a Watch);

impl AsyncRead for Listening<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut self.0).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.1.heard(buffer.filled().len() - before)?;
        }
        polled
    }
}

pub async fn serve(shared: &Shared, watch: &Watch, mut socket: TcpStream) {
    socket.set_nodelay(true).ok();
    let was_cut = exchange(shared, watch, &mut socket).await;
    let (phase, counts) = {
        let state = watch.state.lock();
        (state.phase, state.body.as_ref().map(|(counts, _)| counts.clone()))
    };
    watch.enter(Phase::Closing);
    if was_cut && phase == Phase::Receiving {
        let refusal = Refusal::new(Ending::TooSlow, "the request did not arrive in time");
        counts.as_deref().unwrap_or(&shared.traffic.strays).refused(&refusal);
        socket.try_write(TOO_SLOW).ok();
    }
    if !was_cut {
        tokio::select! {
            _ = timeout(LINGER, linger(shared, &mut socket)) => {}
            () = watch.displaced.notified() => {}
        }
    }
}

/// Serves requests until the connection ends. Returns whether it was cut for waiting too long.
async fn exchange(shared: &Shared, watch: &Watch, socket: &mut TcpStream) -> bool {
    let service = service_fn(|request| async move {
        let mut reply = request::answer(shared, watch, request).await;
        // Otherwise busy connections could keep all the places for ever.
        if shared.is_crowded() {
            reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        watch.enter(Phase::Idle);
        Ok::<_, Infallible>(reply)
    });
    let (reading, writing) = socket.split();
    let io = TokioIo::new(tokio::io::join(Listening(reading, watch), writing));
    let mut builder = http1::Builder::new();
    builder.half_close(true).header_read_timeout(None).max_buf_size(MAX_HEAD);
    let mut serving = pin!(builder.serve_connection(io, service));
    let (mut overdue, mut stopping) =
        (pin!(watch.overdue(&shared.settings)), pin!(shared.stopping.cancelled()));
    let (mut displaced, mut is_stopping) = (pin!(watch.displaced.notified()), false);
    loop {
        tokio::select! {
            biased;
            // First, since a sender that is never silent would leave it none of the task's budget.
            () = &mut overdue => return true,
            ended = &mut serving => {
                // hyper has answered it with 400 or 431.
                if ended.is_err_and(|error| error.is_parse()) {
                    let refusal = Refusal::new(Ending::Malformed, "the request line or the headers are malformed or too large");
                    shared.traffic.strays.refused(&refusal);
                }
                return false;
            }
            () = &mut displaced => {
                // Its request may have come meanwhile, and then the answer closes it.
                if watch.waits_since().is_some() {
                    return true;
                }
                displaced.set(watch.displaced.notified());
            }
            () = &mut stopping, if !is_stopping => {
                is_stopping = true;
                if matches!(watch.state.lock().phase, Phase::New) {
                    return true;
                }
                serving.as_mut().graceful_shutdown();
            }
        }
    }
}

/// Closing a socket with unread bytes resets it, and the sender may then never see its refusal.
async fn linger(shared: &Shared, socket: &mut TcpStream) {
    socket.shutdown().await.ok();
    let mut waste = vec![0; MAX_HEAD];
    while let Ok(bytes @ 1..) = socket.read(&mut waste).await {
        shared.damper.charge(0, bytes).await;
    }
}

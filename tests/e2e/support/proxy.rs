//! Stands between a host and a server, and breaks their connections on request.

use std::io::{self, BufRead as _};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf, copy_bidirectional_with_sizes};
use tokio::net::tcp::ReadHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::RUNTIME;

const BUFFER_BYTES: usize = 64 << 10;

/// Is shown each whole line that a client sends.
type Tap = Arc<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone, Copy, Default)]
struct Orders {
    is_stalled: bool,
    stalling_line: Option<&'static str>,
    /// Each count goes up to strike the connections that exist at that moment.
    drops: u32,
    silences: u32,
}

pub struct Proxy {
    pub url: String,
    orders: watch::Sender<Orders>,
    _listening: AbortOnDropHandle<()>,
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        Self::tapped(port, |_| {})
    }

    pub fn tapped(port: u16, tap: impl Fn(&[u8]) + Send + Sync + 'static) -> Self {
        let tap: Tap = Arc::new(tap);
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("nats://{}", listener.local_addr().unwrap());
        let (orders, watched) = watch::channel(Orders::default());
        let listening = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, tap.clone(), watched.clone()));
            }
        });
        Self { url, orders, _listening: AbortOnDropHandle::new(listening) }
    }

    pub fn drop_connections(&self) {
        self.orders.send_modify(|orders| orders.drops += 1);
    }

    /// Leaves the present connections open at both ends, and never carries a byte on them again.
    pub fn half_open(&self) {
        self.orders.send_modify(|orders| orders.silences += 1);
    }

    pub fn stall(&self, is_stalled: bool) {
        self.orders.send_modify(|orders| orders.is_stalled = is_stalled);
    }

    /// Stalls each connection as it sends a line that begins like this. `None` frees them all.
    pub fn stall_senders_of(&self, line: Option<&'static str>) {
        self.orders.send_modify(|orders| orders.stalling_line = line);
    }
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    tap: Tap,
    mut orders: watch::Receiver<Orders>,
) -> Option<()> {
    let first = *orders.borrow_and_update();
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let (watched, has_sent_it) = (orders.clone(), CancellationToken::new());
    let sending = has_sent_it.clone();
    let tap: Tap = Arc::new(move |line| {
        tap(line);
        if watched.borrow().stalling_line.is_some_and(|start| line.starts_with(start.as_bytes())) {
            sending.cancel();
        }
    });
    let (reader, writer) = client.split();
    let mut client = tokio::io::join(Tapped { reader, line: Vec::new(), tap }, writer);
    let copying =
        copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES);
    let mut copying = std::pin::pin!(copying);
    loop {
        let now = *orders.borrow_and_update();
        if now.drops != first.drops {
            return None;
        }
        let is_marked = has_sent_it.is_cancelled();
        let is_stalled = now.is_stalled || is_marked && now.stalling_line.is_some();
        tokio::select! {
            biased;
            () = has_sent_it.cancelled(), if !is_marked => {}
            changed = orders.changed() => changed.ok()?,
            _ = &mut copying, if !is_stalled && now.silences == first.silences => return None,
        }
    }
}

struct Tapped<'a> {
    reader: ReadHalf<'a>,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
    tap: Tap,
}

impl AsyncRead for Tapped<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { reader, line, tap } = &mut *self;
        let before = buffer.filled().len();
        ready!(Pin::new(reader).poll_read(context, buffer))?;
        let mut fresh = &buffer.filled()[before..];
        while fresh.read_until(b'\n', line)? > 0 && line.ends_with(b"\n") {
            tap(line);
            line.clear();
        }
        Poll::Ready(Ok(()))
    }
}

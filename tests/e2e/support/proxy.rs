//! Stands between a host and a server, and breaks their connections on request.

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::RUNTIME;

#[derive(Clone, Copy, Default)]
struct Orders {
    is_stalled: bool,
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
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("nats://{}", listener.local_addr().unwrap());
        let (orders, watched) = watch::channel(Orders::default());
        let listening = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, watched.clone()));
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
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    mut orders: watch::Receiver<Orders>,
) -> Option<()> {
    let first = *orders.borrow_and_update();
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let mut copying = std::pin::pin!(copy_bidirectional(&mut client, &mut server));
    loop {
        let now = *orders.borrow_and_update();
        if now.drops != first.drops {
            return None;
        }
        tokio::select! {
            _ = &mut copying, if !now.is_stalled && now.silences == first.silences => return None,
            changed = orders.changed() => changed.ok()?,
        }
    }
}

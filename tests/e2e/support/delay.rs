//! A slow road to a server.

use std::time::Duration;

use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::RUNTIME;

pub struct Delay {
    pub url: String,
    pub port: u16,
    _listening: AbortOnDropHandle<()>,
}

impl Delay {
    pub fn to(port: u16, round_trip: Duration) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let listening = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)).await else { continue };
                client.set_nodelay(true).and(server.set_nodelay(true)).ok();
                let (client, server) = (client.into_split(), server.into_split());
                tokio::spawn(carry(client.0, server.1, round_trip / 2));
                tokio::spawn(carry(server.0, client.1, round_trip / 2));
            }
        });
        Self {
            url: format!("nats://{address}"),
            port: address.port(),
            _listening: AbortOnDropHandle::new(listening),
        }
    }
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut on_the_way) = mpsc::channel(1_000);
    let reading = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            sender.send((Instant::now() + delay, buffer[..length].to_vec())).await.ok();
        }
    };
    let writing = async move {
        while let Some((due, bytes)) = on_the_way.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await.ok();
        }
    };
    tokio::join!(reading, writing);
}

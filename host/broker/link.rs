//! A pipeline's own connection, on which deliveries arrive as bytes. See `wire` for why.

use std::net::IpAddr;

use anyhow::{Context as _, bail};
use bytes::{Buf as _, BytesMut};
use rustls::pki_types::ServerName;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::client::ANSWER_WITHIN;
use super::wire::{self, Frame};
use super::{Broker, identity, unreachable};
use crate::config::Tls;
use crate::model::Blocker;

const READ_BYTES: usize = 64 << 10;

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct Link {
    transport: Box<dyn Transport>,
    pub received: BytesMut,
    unsent: BytesMut,
    pub max_payload: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServerInfo {
    tls_required: bool,
    nonce: String,
    max_payload: usize,
}

struct Candidate {
    address: String,
    /// The name that its certificate must have.
    name: String,
}

impl Link {
    /// Tries the configured servers, then those that the cluster has announced.
    pub async fn dial(broker: &Broker, purpose: &str) -> Result<Self, Blocker> {
        let mut why = String::new();
        for candidate in candidates(broker) {
            match tokio::time::timeout(ANSWER_WITHIN, Self::open(broker, &candidate, purpose)).await
            {
                Ok(Ok(link)) => return Ok(link),
                Ok(Err(error)) => why = error.to_string(),
                Err(_) => why = "it did not answer".into(),
            }
        }
        Err(unreachable(&broker.0.settings, &why))
    }

    async fn open(broker: &Broker, candidate: &Candidate, purpose: &str) -> anyhow::Result<Self> {
        let socket = TcpStream::connect(&candidate.address).await?;
        socket.set_nodelay(true)?;
        let mut link = Self {
            transport: Box::new(socket),
            received: BytesMut::new(),
            unsent: BytesMut::new(),
            max_payload: 0,
        };
        let info = link.expect(|frame| {
            if let Frame::Info(json) = frame { Some(serde_json::from_slice(json)) } else { None }
        });
        let info: ServerInfo = info.await??;
        link.max_payload = info.max_payload;

        let identity = &broker.0.identity;
        let tls = match &identity.tls {
            None if info.tls_required => {
                Some(identity::tls_config(&Tls::default()).map_err(anyhow::Error::msg)?)
            }
            configured => configured.clone(),
        };
        if let Some(tls) = &tls {
            let name = ServerName::try_from(candidate.name.clone())
                .context("its name is not valid for TLS")?;
            // Nothing that came before the handshake is to be trusted after it.
            link.received.clear();
            link.transport =
                Box::new(TlsConnector::from(tls.clone()).connect(name, link.transport).await?);
        }

        let mut connect = identity.connect_fields(&info.nonce);
        for (field, value) in [
            ("verbose", false),
            ("headers", true),
            ("no_responders", true),
            ("tls_required", tls.is_some()),
        ] {
            connect[field] = value.into();
        }
        connect["name"] = format!("caddis {purpose}").into();
        link.send(format!("CONNECT {connect}\r\nPING\r\n"));
        link.expect(|frame| (frame == Frame::Pong).then_some(())).await?;
        Ok(link)
    }

    /// Reads frames until `pick` takes one.
    async fn expect<T>(&mut self, pick: impl Fn(Frame<'_>) -> Option<T>) -> anyhow::Result<T> {
        loop {
            while let Some((frame, length)) = wire::parse(&self.received)? {
                if let Frame::Error(text) = frame {
                    bail!("it said {}", String::from_utf8_lossy(text));
                }
                let picked = pick(frame);
                self.received.advance(length);
                if let Some(picked) = picked {
                    return Ok(picked);
                }
            }
            self.exchange().await?;
        }
    }

    /// Queues protocol text for the next [`Self::exchange`].
    pub fn send(&mut self, text: impl AsRef<[u8]>) {
        self.unsent.extend_from_slice(text.as_ref());
    }

    /// Writes what is queued, then waits for more to read. It may be cancelled at any point.
    pub async fn exchange(&mut self) -> std::io::Result<()> {
        self.transport.write_all_buf(&mut self.unsent).await?;
        self.transport.flush().await?;
        self.received.reserve(READ_BYTES);
        match self.transport.read_buf(&mut self.received).await? {
            0 => Err(std::io::Error::other("the connection was lost")),
            _ => Ok(()),
        }
    }
}

fn candidates(broker: &Broker) -> Vec<Candidate> {
    let unbracketed = |host: &str| host.trim_matches(['[', ']']).to_owned();
    let mut configured = broker.0.settings.servers.clone();
    let mut announced = broker.0.control.nats.server_info().connect_urls;
    fastrand::shuffle(&mut configured);
    fastrand::shuffle(&mut announced);
    let known_name = configured.first().map(|server| unbracketed(&server.host)).unwrap_or_default();
    let configured = configured.iter().map(|s| Candidate {
        address: format!("{}:{}", s.host, s.port),
        name: unbracketed(&s.host),
    });
    let announced = announced.into_iter().map(|address| {
        // Servers announce bare addresses, while certificates hold the name that clients are given.
        let host = unbracketed(address.rsplit_once(':').map_or("", |(host, _)| host));
        Candidate {
            name: if host.parse::<IpAddr>().is_ok() { known_name.clone() } else { host },
            address,
        }
    });
    configured.chain(announced).collect()
}

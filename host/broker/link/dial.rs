//! Finds a server and signs in.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Buf as _;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::identity::{self, Identity};
use super::socket::{self, Socket};
use super::wire::{self, Frame, Garbled, MAX_MESSAGE_BYTES};
use crate::config::{self, Tls};
use crate::model::{Blocker, BlockerKind, Id};

pub const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const OLDEST_SERVER: (u32, u32) = (2, 10);
const MAX_ANNOUNCED_SERVERS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// It may come up later.
    #[error("{0}")]
    Unreachable(Blocker),
    /// Waiting would not help.
    #[error("{0}")]
    Refused(String),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    pub version: String,
    pub jetstream: bool,
    pub cluster: Option<String>,
    max_payload: i64,
    tls_required: bool,
    tls_available: bool,
    nonce: String,
    connect_urls: Vec<String>,
}

/// What all the connections of a process know about the broker.
pub struct Dialer {
    pub settings: config::Connection,
    identity: Identity,
    /// Of the server that was signed in to last.
    server: Mutex<ServerInfo>,
    /// The cluster's addresses, the most recently announced first.
    announced: Mutex<Vec<String>>,
}

/// A socket that is signed in.
pub struct Dialed {
    pub socket: Socket,
    pub max_payload: usize,
}

struct Candidate {
    address: String,
    /// The name that its certificate must have.
    name: String,
}

/// Why one server could not be used.
enum Failure {
    Unreachable(String),
    SignIn,
    Tls(String),
    TooOld { version: String },
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        // With TLS 1.3 the server's verdict on our certificate comes only after the handshake.
        match error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) {
            true => Self::Tls(error.to_string()),
            false => Self::Unreachable(socket::describe(&error)),
        }
    }
}

impl From<Garbled> for Failure {
    fn from(garbled: Garbled) -> Self {
        Self::Unreachable(garbled.to_string())
    }
}

impl Dialer {
    pub fn new(settings: &config::Connection) -> Result<Self, ConnectError> {
        Ok(Self {
            settings: settings.clone(),
            identity: Identity::new(settings).map_err(ConnectError::Refused)?,
            server: Mutex::default(),
            announced: Mutex::default(),
        })
    }

    pub fn server(&self) -> ServerInfo {
        self.server.lock().clone()
    }

    pub fn new_inbox(&self) -> String {
        // Every write and its confirmation carry it, so it is no longer than it need be.
        format!("{}.{:.20}", self.settings.inbox_prefix, Id::random().to_string())
    }

    pub fn unreachable(&self, why: &str) -> Blocker {
        let place = self.settings.describe();
        BlockerKind::Broker.because(format!("cannot reach the broker at {place}: {why}"))
    }

    /// Tries the configured servers, then those that the cluster has announced, once each.
    pub async fn dial(&self, purpose: &str) -> Result<Dialed, ConnectError> {
        let mut failures = Vec::new();
        for candidate in self.candidates() {
            match tokio::time::timeout(ANSWER_WITHIN, self.open(&candidate, purpose)).await {
                Ok(Ok(dialed)) => return Ok(dialed),
                Ok(Err(failure)) => failures.push(failure),
                Err(_) => failures.push(Failure::Unreachable("it did not answer".into())),
            }
        }
        // A refusal says more than another server's silence.
        let telling = failures.into_iter().min_by_key(|f| matches!(f, Failure::Unreachable(_)));
        Err(self.explain(telling.unwrap_or(Failure::Unreachable("it has no address".into()))))
    }

    /// Takes in an INFO that follows the sign-in, and returns its `max_payload`.
    pub fn on_info(&self, json: &[u8]) -> Option<usize> {
        self.learn(&serde_json::from_slice(json).ok()?)
    }

    fn learn(&self, info: &ServerInfo) -> Option<usize> {
        let mut addresses = info.connect_urls.clone();
        fastrand::shuffle(&mut addresses);
        let mut announced = self.announced.lock();
        // A server that is no longer announced may be the first to come back.
        addresses.extend(announced.drain(..).filter(|old| !info.connect_urls.contains(old)));
        addresses.truncate(MAX_ANNOUNCED_SERVERS);
        *announced = addresses;
        let max_payload = usize::try_from(info.max_payload).ok().filter(|bytes| *bytes > 0);
        max_payload.map(|bytes| bytes.min(MAX_MESSAGE_BYTES))
    }

    async fn open(&self, candidate: &Candidate, purpose: &str) -> Result<Dialed, Failure> {
        let stream = TcpStream::connect(&candidate.address).await?;
        stream.set_nodelay(true)?;
        let mut socket = Socket::new(stream);
        let greeting = expect(&mut socket, |frame| match frame {
            Frame::Info(json) => Some(serde_json::from_slice::<ServerInfo>(json)),
            _ => None,
        });
        let info = greeting.await?.map_err(|_| Garbled)?;
        if !is_supported(&info.version) {
            return Err(Failure::TooOld { version: info.version });
        }
        let is_encrypted = info.tls_required || self.identity.tls.is_some();
        if is_encrypted {
            socket = self.encrypt(socket, candidate, &info).await?;
        }

        let mut connect = self.identity.connect_fields(&info.nonce);
        for (field, value) in [
            ("verbose", false),
            ("pedantic", false),
            ("headers", true),
            ("no_responders", true),
            ("tls_required", is_encrypted),
        ] {
            connect[field] = value.into();
        }
        connect["name"] = format!("caddis {purpose}").into();
        connect["lang"] = "rust".into();
        connect["version"] = env!("CARGO_PKG_VERSION").into();
        // Asks to be told of changes to the cluster.
        connect["protocol"] = 1.into();
        // An account's own max_payload comes in an INFO behind the first PONG.
        socket.unsent.put([b"CONNECT ", connect.to_string().as_bytes(), b"\r\nPING\r\nPING\r\n"]);
        let (mut pongs, mut update) = (0, None);
        let signed_in = expect(&mut socket, |frame| {
            match frame {
                Frame::Pong => pongs += 1,
                Frame::Info(json) => update = serde_json::from_slice(json).ok(),
                _ => {}
            }
            (pongs == 2).then_some(())
        });
        signed_in.await?;
        let of_server = self.learn(&info);
        let max_payload = update.and_then(|info| self.learn(&info)).or(of_server).ok_or(Garbled)?;
        *self.server.lock() = info;
        Ok(Dialed { socket, max_payload })
    }

    async fn encrypt(
        &self,
        plain: Socket,
        candidate: &Candidate,
        info: &ServerInfo,
    ) -> Result<Socket, Failure> {
        let config = match &self.identity.tls {
            Some(config) => config.clone(),
            None => identity::tls_config(&Tls::default()).map_err(Failure::Tls)?,
        };
        let name = ServerName::try_from(candidate.name.clone())
            .map_err(|_| Failure::Tls("its name is not valid for TLS".into()))?;
        // The buffers stay behind: nothing that came before the handshake is to be trusted.
        match TlsConnector::from(config).connect(name, plain.transport).await {
            Ok(stream) => Ok(Socket::new(stream)),
            Err(error) if info.tls_required || info.tls_available => Err(error.into()),
            Err(_) => Err(Failure::Tls("the server does not offer it".into())),
        }
    }

    fn explain(&self, failure: Failure) -> ConnectError {
        let place = self.settings.describe();
        ConnectError::Refused(match failure {
            Failure::Unreachable(why) => return ConnectError::Unreachable(self.unreachable(&why)),
            Failure::SignIn => format!(
                "the broker at {place} denied the sign-in; check the credentials, token, user or nkey under [nats]"
            ),
            Failure::Tls(why) => {
                format!("TLS with the broker at {place} failed: {why}; check `tls` under [nats]")
            }
            Failure::TooOld { version } => format!(
                "the broker at {place} is nats-server {:.40}, and Caddis needs 2.10 or later; upgrade it",
                version.escape_debug().to_string()
            ),
        })
    }

    fn candidates(&self) -> Vec<Candidate> {
        let unbracketed = |host: &str| host.trim_matches(['[', ']']).to_owned();
        let mut configured = self.settings.servers.clone();
        fastrand::shuffle(&mut configured);
        let known_name = configured.first().map(|s| unbracketed(&s.host)).unwrap_or_default();
        let mut candidates: Vec<_> = (configured.iter())
            .map(|s| Candidate {
                address: format!("{}:{}", s.host, s.port),
                name: unbracketed(&s.host),
            })
            .collect();
        for address in self.announced.lock().iter().cloned() {
            if candidates.iter().any(|known| known.address == address) {
                continue;
            }
            // Servers announce bare addresses, while certificates hold the name that clients are given.
            let host = unbracketed(address.rsplit_once(':').map_or("", |(host, _)| host));
            let name = if host.parse::<IpAddr>().is_ok() { known_name.clone() } else { host };
            candidates.push(Candidate { address, name });
        }
        candidates
    }
}

/// Reads frames until `pick` takes one.
async fn expect<T>(
    socket: &mut Socket,
    mut pick: impl FnMut(Frame<'_>) -> Option<T>,
) -> Result<T, Failure> {
    loop {
        while let Some((frame, length)) = wire::parse(&socket.received)? {
            if let Frame::Error(said) = frame {
                let said = wire::error_text(said);
                return Err(match said.eq_ignore_ascii_case("Authorization Violation") {
                    true => Failure::SignIn,
                    false => Failure::Unreachable(format!("it said '{said}'")),
                });
            }
            let picked = pick(frame);
            socket.received.advance(length);
            if let Some(picked) = picked {
                return Ok(picked);
            }
        }
        poll_fn(|context| socket.poll_exchange(context)).await?;
    }
}

fn is_supported(version: &str) -> bool {
    let mut numbers = version.trim_start_matches('v').split('.').map_while(|n| n.parse().ok());
    numbers.next().zip(numbers.next()).is_some_and(|release| release >= OLDEST_SERVER)
}

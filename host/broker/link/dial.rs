//! Finds a server and signs in.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs as _};
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf as _;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use super::addresses::{Addresses, Target};
use super::complaint::Complaint;
use super::failure::{ConnectError, Failure, Limiter};
use super::identity::{self, Identity};
use super::mentions::Mentions;
use super::socket::Socket;
use super::wire::{self, Frame, Garbled, MAX_MESSAGE_BYTES};
use crate::config::{self, LoginOrigin};
use crate::model::Id;

pub const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// Every write and its confirmation carry an inbox, so it is no longer than it need be.
pub(super) const INBOX_DIGITS: usize = 20;
const TRIAL_HANDSHAKE_WITHIN: Duration = Duration::from_secs(1);
const OLDEST_SERVER: (u32, u32) = (2, 10);
const MAX_ADDRESSES_OF_A_NAME: usize = 16;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    pub server_id: String,
    pub server_name: String,
    pub version: String,
    pub jetstream: bool,
    pub domain: String,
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
    /// Is cancelled once the broker has refused a connection for being one too many.
    pub crowded: CancellationToken,
    pub(super) resolve: fn(&str) -> io::Result<Vec<SocketAddr>>,
    /// As it was when it could last be read.
    identity: Mutex<Arc<Identity>>,
    /// Of the server that was signed in to last.
    server: Mutex<Option<ServerInfo>>,
    addresses: Mutex<Addresses>,
    mentions: Mutex<Mentions>,
}

/// A socket that is signed in.
pub struct Dialed {
    pub socket: Socket,
    pub max_payload: usize,
    pub address: SocketAddr,
    pub is_encrypted: bool,
}

/// One try at one address.
struct Attempt<'a> {
    target: &'a Target,
    address: SocketAddr,
    identity: &'a Identity,
    purpose: &'a str,
    deadline: Instant,
}

impl Dialer {
    pub fn new(settings: &config::Connection) -> Result<Self, ConnectError> {
        if settings.login.origin == LoginOrigin::FileOverUrl {
            tracing::warn!(
                "the credentials in the URL are not used, since [nats] has its own; remove one of \
                 the two"
            );
        }
        Ok(Self {
            settings: settings.clone(),
            crowded: CancellationToken::new(),
            resolve: |address| Ok(address.to_socket_addrs()?.collect()),
            identity: Mutex::new(Identity::new(settings).map_err(ConnectError::Refused)?.into()),
            server: Mutex::default(),
            addresses: Mutex::new(Addresses::new(&settings.servers)),
            mentions: Mutex::default(),
        })
    }

    pub fn server(&self) -> ServerInfo {
        self.server.lock().clone().unwrap_or_default()
    }

    pub fn new_inbox(&self) -> String {
        format!("{}.{:.INBOX_DIGITS$}", self.settings.inbox_prefix, Id::random().to_string())
    }

    /// Tries each server once. It leaves the other announced ones to the next dial when they have
    /// taken long, so that the configured ones get their turn again.
    pub async fn dial(&self, purpose: &str) -> Result<Dialed, ConnectError> {
        let identity = self.renew_identity().await;
        let (mut failures, mut spent_on_announced) = (Vec::new(), Duration::ZERO);
        let targets = self.addresses.lock().targets();
        for target in &targets {
            if !target.is_configured && spent_on_announced >= ANSWER_WITHIN {
                break;
            }
            let began = Instant::now();
            let resolved = self.addresses_of(target).await;
            for address in resolved.map_err(|failure| failures.push(failure)).unwrap_or_default() {
                let deadline = Instant::now() + ANSWER_WITHIN;
                let attempt = Attempt { target, address, identity: &identity, purpose, deadline };
                match self.open(&attempt).await {
                    Ok(dialed) => return Ok(dialed),
                    Err(Failure::SignIn) => {
                        failures
                            .push(identity.expired_at().map_or(Failure::SignIn, Failure::Expired));
                    }
                    Err(failure) => failures.push(failure),
                }
            }
            self.addresses.lock().failed(target);
            if !target.is_configured {
                spent_on_announced += began.elapsed();
            }
        }
        let telling = failures.into_iter().min_by_key(|failure| !failure.is_an_answer());
        Err(self.explain(telling.unwrap_or(Failure::Unreachable("it has no address".into()))))
    }

    /// Takes in an INFO that follows the sign-in, and returns its `max_payload`.
    pub fn on_info(&self, json: &[u8], is_encrypted: bool) -> Option<usize> {
        self.learn(&serde_json::from_slice(json).ok()?, is_encrypted)
    }

    pub fn on_loss(&self, address: SocketAddr, failure: Failure) -> ConnectError {
        if matches!(failure, Failure::Silent) {
            // To try it first would cost a whole timeout.
            self.addresses.lock().last_good.take_if(|(_, good)| *good == address);
        }
        self.explain(failure)
    }

    fn explain(&self, failure: Failure) -> ConnectError {
        if matches!(failure, Failure::Crowded(_)) {
            self.crowded.cancel();
        }
        let is_an_answer = failure.is_an_answer();
        let error = failure.explain(&self.settings);
        // The log gives only an outage's first reason, and none for a short one. Before any sign-in
        // the caller shows the error.
        if is_an_answer && self.server.lock().is_some() {
            self.mentions.lock().warn(&error.to_string());
        }
        error
    }

    /// Files that are being replaced may be missing or half written, and the old ones still good.
    async fn renew_identity(&self) -> Arc<Identity> {
        let settings = self.settings.clone();
        match off_thread(move || Identity::new(&settings.read_again()?)).await {
            Ok(identity) => *self.identity.lock() = identity.into(),
            Err(problem) => self.mentions.lock().warn(&format!(
                "signing in to the broker with the credentials that were read before: {problem}"
            )),
        }
        self.identity.lock().clone()
    }

    async fn addresses_of(&self, target: &Target) -> Result<Vec<SocketAddr>, Failure> {
        let (resolve, address) = (self.resolve, target.address.clone());
        let resolving = off_thread(move || resolve(&address).map_err(|error| error.to_string()));
        let mut resolved = resolving.await.map_err(Failure::Unreachable)?;
        let last_good = self.addresses.lock().last_good.as_ref().map(|(_, address)| *address);
        resolved.sort_by_key(|address| Some(*address) != last_good);
        resolved.truncate(MAX_ADDRESSES_OF_A_NAME);
        Ok(resolved)
    }

    fn learn(&self, info: &ServerInfo, is_trusted: bool) -> Option<usize> {
        self.addresses.lock().announce(&info.connect_urls, is_trusted);
        let max_payload = usize::try_from(info.max_payload).ok().filter(|bytes| *bytes > 0);
        max_payload.map(|bytes| bytes.min(MAX_MESSAGE_BYTES))
    }

    async fn open(&self, attempt: &Attempt<'_>) -> Result<Dialed, Failure> {
        let &Attempt { target, address, identity, .. } = attempt;
        let mut socket = attempt.connect().await?;
        let is_tls_first = identity.tls.as_ref().is_some_and(|tls| tls.first);
        if is_tls_first {
            socket = attempt.in_time(attempt.encrypt(socket)).await?;
        }
        let info = match attempt.in_time(read_greeting(&mut socket)).await {
            Err(Failure::Unreachable(_) | Failure::Stalled)
                if !is_tls_first && self.server.lock().is_none() && attempt.speaks_tls().await =>
            {
                Err(Failure::TlsFirst)
            }
            greeting => greeting,
        }?;
        let is_encrypted = info.tls_required || target.demands_tls || identity.tls.is_some();
        if is_encrypted && !is_tls_first {
            socket = attempt.in_time(attempt.upgrade(socket, &info)).await?;
        }
        let update = attempt.in_time(attempt.sign_in(&mut socket, &info, is_encrypted)).await?;

        self.addresses.lock().signed_in(target, address, is_encrypted);
        let of_server = self.learn(&info, is_tls_first);
        let of_account = update.and_then(|info| self.learn(&info, is_encrypted));
        let max_payload = of_account.or(of_server).ok_or(Garbled)?;
        *self.server.lock() = Some(info);
        Ok(Dialed { socket, max_payload, address, is_encrypted })
    }
}

impl Attempt<'_> {
    async fn in_time<T, E: Into<Failure>>(
        &self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        timeout_at(self.deadline, step).await.map_err(|_| Failure::Stalled)?.map_err(Into::into)
    }

    async fn connect(&self) -> Result<Socket, Failure> {
        let connecting = timeout_at(self.deadline, TcpStream::connect(self.address));
        let stream =
            connecting.await.map_err(|_| Failure::Unreachable("it did not answer".into()))??;
        stream.set_nodelay(true)?;
        Ok(Socket::new(stream))
    }

    async fn connector(&self) -> Result<(TlsConnector, ServerName<'static>), Failure> {
        let tls = self.identity.tls.clone().unwrap_or_default();
        let config = off_thread(move || identity::tls_config(&tls, crate::tls::system_authorities));
        let connector = TlsConnector::from(config.await.map_err(Failure::Tls)?);
        let name = ServerName::try_from(self.target.name.clone())
            .map_err(|_| Failure::Tls("its name is not valid for TLS".into()))?;
        Ok((connector, name))
    }

    async fn encrypt(&self, plain: Socket) -> Result<Socket, Failure> {
        let (connector, name) = self.connector().await?;
        // The buffers stay behind: nothing that came before the handshake is to be trusted.
        Ok(Socket::new(connector.connect(name, plain.transport).await?))
    }

    /// Tells a server that waits for a handshake from one that is frozen, since neither greets.
    async fn speaks_tls(&self) -> bool {
        let Ok((connector, name)) = self.connector().await else { return false };
        let shaking = async {
            let stream = TcpStream::connect(self.address).await?;
            connector.connect(name, stream).await.map_err(Failure::from)
        };
        let shaken = timeout(TRIAL_HANDSHAKE_WITHIN, shaking).await;
        matches!(shaken, Ok(Ok(_) | Err(Failure::Tls(_) | Failure::ClientCertificate(_))))
    }

    /// Encrypts a socket on which the server has sent its greeting.
    async fn upgrade(&self, plain: Socket, info: &ServerInfo) -> Result<Socket, Failure> {
        if let Some((Frame::Error(said), _)) = wire::parse(&plain.received)? {
            return Err(refusal(said));
        }
        // A proxy may end TLS for a server that knows nothing of it, so it is tried in any case.
        self.encrypt(plain).await.map_err(|failure| match failure {
            _ if !info.tls_required && !info.tls_available => {
                Failure::Tls("the server does not offer it".into())
            }
            // The handshake has swallowed an -ERR, which only its limits make it send so early.
            Failure::NotTls => Failure::Crowded(Limiter::Server),
            failure => failure,
        })
    }

    /// Returns the INFO that the server sent meanwhile, if any.
    async fn sign_in(
        &self,
        socket: &mut Socket,
        info: &ServerInfo,
        is_encrypted: bool,
    ) -> Result<Option<ServerInfo>, Failure> {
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
        connect["name"] = format!("caddis {}", self.purpose).into();
        connect["lang"] = "rust".into();
        connect["version"] = env!("CARGO_PKG_VERSION").into();
        // Asks to be told of changes to the cluster.
        connect["protocol"] = 1.into();
        // An account's own max_payload comes in an INFO behind the first PONG.
        socket.unsent.put([b"CONNECT ", connect.to_string().as_bytes(), b"\r\nPING\r\nPING\r\n"]);
        let (mut pongs, mut update) = (0, None);
        let signed_in = expect(socket, |frame| {
            match frame {
                Frame::Pong => pongs += 1,
                Frame::Info(json) => update = serde_json::from_slice(json).ok(),
                _ => {}
            }
            (pongs == 2).then_some(())
        });
        signed_in.await?;
        Ok(update)
    }
}

/// For files and names, which the system reads with calls that block.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    match timeout(ANSWER_WITHIN, spawn_blocking(work)).await {
        Ok(joined) => joined.map_err(|error| error.to_string())?,
        Err(_) => Err("reading a file or resolving the server's name took too long".into()),
    }
}

async fn read_greeting(socket: &mut Socket) -> Result<ServerInfo, Failure> {
    let greeting = expect(socket, |frame| match frame {
        Frame::Info(json) => Some(serde_json::from_slice::<ServerInfo>(json)),
        _ => None,
    });
    let info = greeting.await?.map_err(|_| Garbled)?;
    match is_supported(&info.version) {
        true => Ok(info),
        false => Err(Failure::TooOld { version: info.version }),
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
                return Err(refusal(said));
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

/// Until the sign-in is over, every error ends it.
fn refusal(said: &[u8]) -> Failure {
    match Complaint::read(said) {
        Complaint::Fatal(failure) => failure,
        Complaint::Denied { .. } => Failure::Said(wire::error_text(said)),
    }
}

fn is_supported(version: &str) -> bool {
    let mut numbers = version.trim_start_matches('v').split('.').map_while(|n| n.parse().ok());
    numbers.next().zip(numbers.next()).is_some_and(|release| release >= OLDEST_SERVER)
}

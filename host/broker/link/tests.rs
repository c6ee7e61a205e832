//! Dialing, against mock servers on loopback.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rcgen::{CertifiedKey, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::Dialer;
use super::socket::Transport;
use crate::config::Config;

/// Signs anyone in, while it is up.
struct Mock {
    port: u16,
    state: Arc<Mutex<State>>,
    _serving: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    is_down: bool,
    is_silent: bool,
    tls: Option<TlsAcceptor>,
    /// What it announces in its greeting, and after the sign-in.
    greets_with: Vec<String>,
    tells_of: Option<Vec<String>>,
    visits: usize,
    tokens: usize,
}

impl Mock {
    async fn start(state: State) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, state) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(state)));
        let shared = state.clone();
        let serving = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, shared.clone()));
            }
        });
        Self { port, state, _serving: AbortOnDropHandle::new(serving) }
    }

    fn at(&self, host: &str) -> String {
        format!("{host}:{}", self.port)
    }

    fn visits_and_tokens(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.visits, state.tokens)
    }
}

async fn serve(mut client: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let (tls, greeting, update, is_silent) = {
        let mut state = state.lock();
        state.visits += 1;
        let info = |urls: &Vec<String>| {
            let info = json!({
                "version": "2.10.0", "max_payload": 1, "tls_required": state.tls.is_some(), "connect_urls": urls,
            });
            format!("INFO {info}\r\n")
        };
        let greeting = (!state.is_down).then(|| info(&state.greets_with))?;
        (state.tls.clone(), greeting, state.tells_of.as_ref().map(info), state.is_silent)
    };
    if is_silent {
        return client.read_u8().await.ok().map(drop);
    }
    client.write_all(greeting.as_bytes()).await.ok()?;
    let client: Box<dyn Transport> = match tls {
        Some(acceptor) => Box::new(acceptor.accept(client).await.ok()?),
        None => Box::new(client),
    };
    let mut client = BufReader::new(client);
    // Anything but a CONNECT ends it at once.
    client.fill_buf().await.ok()?.starts_with(b"C").then_some(())?;
    let mut line = String::new();
    client.read_line(&mut line).await.ok()?;
    let connect: Value = serde_json::from_str(line.strip_prefix("CONNECT ")?).ok()?;
    state.lock().tokens += usize::from(connect["auth_token"] == "t");
    let answer = format!("PONG\r\n{}PONG\r\n", update.unwrap_or_default());
    client.write_all(answer.as_bytes()).await.ok()?;
    client.flush().await.ok()?;
    while client.read_line(&mut line).await.ok()? > 0 {}
    Some(())
}

fn certificate(name: &str) -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

fn with_tls(own: &CertifiedKey<KeyPair>) -> State {
    let key = own.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "the product uses ring too")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = config.with_single_cert(vec![own.cert.der().clone()], key).unwrap();
    State { tls: Some(Arc::new(config).into()), ..State::default() }
}

/// Every name is on loopback. `a+b.test` stands for a name whose addresses have the ports a and b.
fn dialer(folder: &Path, settings: &str) -> Dialer {
    let text = format!("[nats]\ntoken = 't'\n{settings}");
    let config = Config::parse(&folder.join("config.toml"), &text).unwrap();
    let mut dialer = Dialer::new(&config.connection().unwrap()).unwrap();
    dialer.resolve = |address| {
        let (host, port) = address.rsplit_once(':').unwrap();
        let ports = if host.contains('+') { host.trim_end_matches(".test") } else { port };
        let on_loopback = |port: &str| SocketAddr::from(([127, 0, 0, 1], port.parse().unwrap()));
        Ok(ports.split('+').map(on_loopback).collect())
    };
    dialer
}

#[tokio::test]
async fn a_name_that_was_announced_in_the_clear_is_not_trusted() {
    let [ours, theirs] = ["broker.test", "other.test"].map(certificate);
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("ca.pem"), ours.cert.pem() + &theirs.cert.pem()).unwrap();
    for (certificate, is_told_over_tls, tokens) in
        [(&theirs, false, 0), (&ours, false, 1), (&theirs, true, 1)]
    {
        let other = Mock::start(with_tls(certificate)).await;
        let greets_with = vec![other.at("other.test")];
        let tells_of = is_told_over_tls.then(|| greets_with.clone());
        let broker = Mock::start(State { greets_with, tells_of, ..with_tls(&ours) }).await;
        let settings = format!("url = '{}'\ntls.ca = 'ca.pem'", broker.at("broker.test"));
        let dialer = dialer(folder.path(), &settings);
        dialer.dial("test").await.unwrap();
        broker.state.lock().is_down = true;
        assert_eq!(dialer.dial("test").await.is_ok(), tokens == 1);
        assert_eq!(other.visits_and_tokens(), (1, tokens));
    }
}

#[tokio::test]
async fn each_address_of_a_name_is_tried_and_the_good_one_first() {
    let down = Mock::start(State { is_down: true, ..State::default() }).await;
    let up = Mock::start(State::default()).await;
    let dialer = dialer(Path::new(""), &format!("url = '{}+{}.test'", down.port, up.port));
    for _ in 0..2 {
        dialer.dial("test").await.unwrap();
    }
    assert_eq!((down.visits_and_tokens(), up.visits_and_tokens()), ((1, 0), (2, 2)));
}

#[tokio::test]
async fn an_announced_server_is_kept_while_it_works_and_forgotten_with_its_announcement() {
    let other = Mock::start(State::default()).await;
    let greets_with = vec![other.at("127.0.0.1")];
    other.state.lock().greets_with = greets_with.clone();
    let broker = Mock::start(State { greets_with, ..State::default() }).await;
    let dialer = dialer(Path::new(""), &format!("url = '{}'", broker.at("127.0.0.1")));
    dialer.dial("test").await.unwrap();
    broker.state.lock().is_down = true;
    for _ in 0..2 {
        dialer.dial("test").await.unwrap();
    }
    assert_eq!((broker.visits_and_tokens(), other.visits_and_tokens()), ((2, 1), (2, 2)));

    dialer
        .on_info(json!({ "connect_urls": [broker.at("127.0.0.1")] }).to_string().as_bytes(), false);
    assert!(dialer.dial("test").await.is_err());
    assert_eq!(other.visits_and_tokens(), (2, 2));
}

#[tokio::test]
async fn silent_announced_servers_take_turns_between_the_configured_ones() {
    let silent = || Mock::start(State { is_silent: true, ..State::default() });
    let others = [silent().await, silent().await];
    let greets_with = others.iter().map(|other| other.at("127.0.0.1")).collect();
    let broker = Mock::start(State { greets_with, ..State::default() }).await;
    let dialer = dialer(Path::new(""), &format!("url = '{}'", broker.at("127.0.0.1")));
    dialer.dial("test").await.unwrap();
    broker.state.lock().is_down = true;
    for dials in 1..=2 {
        assert!(dialer.dial("test").await.is_err());
        let visited = others.iter().filter(|other| other.visits_and_tokens().0 > 0).count();
        assert_eq!((broker.visits_and_tokens().0, visited), (1 + dials, dials));
    }
}

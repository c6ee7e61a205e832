//! A local HTTP service. Its paths are `/ok`, `/slow`, `/hang`, `/redirect`, `/huge`, `/never-up`,
//! `/encoded?STATUS&CODING&HEX` and `/charge`.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse as _, Redirect, Response};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::{Certificates, Port, RUNTIME};

/// Settings under which a message goes on trying, five times a second, for as long as a test runs.
pub const PATIENT_RETRIES: &str =
    "retry = { max_attempts = 1000, initial_delay = \"200ms\", factor = 1.0, jitter = 0.0 }";

#[derive(Default)]
pub struct Seen {
    pub requests: Vec<(Instant, HeaderMap, String)>,
    pub peers: HashSet<SocketAddr>,
    pub most_at_once: usize,
    at_once: usize,
    /// Answer everything with this status and Retry-After.
    pub outage: Option<(u16, Option<u64>)>,
}

pub struct Mock {
    pub seen: Arc<Mutex<Seen>>,
    pub port: Port,
    serving: Option<AbortOnDropHandle<()>>,
}

impl Mock {
    pub fn stopped() -> Self {
        Self { seen: Arc::default(), port: Port::reserve(), serving: None }
    }

    pub fn start() -> Self {
        let mut mock = Self::stopped();
        mock.serve(None);
        mock
    }

    /// Answers with this status and Retry-After until it recovers.
    pub fn failing(status: u16, retry_after: Option<u64>) -> Self {
        let mock = Self::start();
        mock.seen.lock().outage = Some((status, retry_after));
        mock
    }

    pub fn recover(&self) {
        self.seen.lock().outage = None;
    }

    pub fn serve(&mut self, tls: Option<&Certificates>) {
        let service = axum::Router::new().fallback(answer).with_state(self.seen.clone());
        let tls = tls.map(Certificates::acceptor);
        self.serving = Some(serve(&self.port, tls, self.seen.clone(), service));
    }

    pub fn origin(&self) -> String {
        format!("http://127.0.0.1:{}", self.port.number)
    }

    /// The line of a pipeline's config that allows this mock.
    pub fn grant(&self) -> String {
        format!("allow.http = [{:?}]\n", self.origin())
    }

    /// The guest's command that makes a request, and is unavailable while the mock fails.
    pub fn call(&self) -> String {
        format!("http {}/ok", self.origin())
    }

    /// The guest's command that makes a request, and asks for a retry while the mock is stopped.
    pub fn retry_until_served(&self) -> String {
        format!("http-or-retry {}/ok 200", self.origin())
    }

    pub fn calls(&self) -> usize {
        self.seen.lock().requests.len()
    }
}

pub fn serve(
    port: &Port,
    tls: Option<TlsAcceptor>,
    seen: Arc<Mutex<Seen>>,
    service: axum::Router,
) -> AbortOnDropHandle<()> {
    let socket = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port.number))).unwrap();
    let listener = Listener { socket, tls, seen };
    AbortOnDropHandle::new(RUNTIME.spawn(async { axum::serve(listener, service).await.unwrap() }))
}

async fn answer(State(seen): State<Arc<Mutex<Seen>>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body =
        String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    seen.lock().requests.push((Instant::now(), head.headers, body.clone()));
    if let Some((status, retry_after)) = seen.lock().outage {
        let headers = retry_after.map(|seconds| [("retry-after", seconds.to_string())]);
        return (StatusCode::from_u16(status).unwrap(), headers, "").into_response();
    }
    match head.uri.path() {
        "/slow" => {
            {
                let seen = &mut *seen.lock();
                seen.at_once += 1;
                seen.most_at_once = seen.most_at_once.max(seen.at_once);
            }
            tokio::time::sleep(Duration::from_millis(head.uri.query().unwrap().parse().unwrap()))
                .await;
            seen.lock().at_once -= 1;
            "late".into_response()
        }
        "/hang" => std::future::pending().await,
        "/redirect" => Redirect::temporary("/ok").into_response(),
        "/huge" => vec![0; 17 << 20].into_response(),
        "/encoded" => {
            let parts: Vec<&str> = head.uri.query().unwrap().split('&').collect();
            let status: StatusCode = parts[0].parse().unwrap();
            let headers = [("content-encoding", parts[1].to_owned())];
            (status, headers, hex::decode(parts[2]).unwrap()).into_response()
        }
        "/never-up" => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        "/charge" if body.contains("declined") => StatusCode::PAYMENT_REQUIRED.into_response(),
        "/charge" => r#"{"id":"ch_1"}"#.into_response(),
        _ => format!("{} {body}", head.method).into_response(),
    }
}

struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    seen: Arc<Mutex<Seen>>,
}

impl axum::serve::Listener for Listener {
    type Io = Either<TcpStream, tokio_rustls::server::TlsStream<TcpStream>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, peer) = self.socket.accept().await.unwrap();
            self.seen.lock().peers.insert(peer);
            let Some(tls) = &self.tls else { return (Either::Left(socket), peer) };
            if let Ok(secured) = tls.accept(socket).await {
                return (Either::Right(secured), peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

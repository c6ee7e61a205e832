//! Serves health, metrics and the console at the `[admin]` address.

mod console;
mod cron_metrics;
mod scrape;
mod sql_metrics;
mod webhook_metrics;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore, watch};
use tower::Layer as _;

pub use console::Console;

use crate::model::{BlockerKind, State as Doing};
use crate::pipeline::{Metrics, Roster};

const MAX_CONNECTIONS: usize = 256;
const LONGEST_HEAD: Duration = Duration::from_secs(5);
/// Enough for a large download over a slow link.
const LONGEST_REQUEST: Duration = Duration::from_secs(120);

pub struct Admin {
    roster: watch::Receiver<Roster>,
    metrics: Metrics,
    counts: Mutex<Option<scrape::Counts>>,
}

/// Who sent a request.
#[derive(Clone, Copy)]
struct Peer(SocketAddr);

impl Admin {
    pub fn new(roster: watch::Receiver<Roster>, metrics: Metrics) -> Self {
        Self { roster, metrics, counts: Mutex::default() }
    }

    /// Never returns.
    pub async fn serve(self, listener: TcpListener, console: Console) {
        let console = Arc::new(console);
        let routes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .fallback(move |request: Request| async move { console.answer(request).await })
            .with_state(Arc::new(self));
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((socket, peer)) = listener.accept().await else {
                // Out of file descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let service = TowerToHyperService::new(Extension(Peer(peer)).layer(routes.clone()));
            let serving = http1::Builder::new()
                .keep_alive(false)
                .timer(TokioTimer::new())
                .header_read_timeout(LONGEST_HEAD)
                .max_buf_size(32 << 10)
                .serve_connection(TokioIo::new(socket), service);
            tokio::spawn(
                async move { (tokio::time::timeout(LONGEST_REQUEST, serving).await, place) },
            );
        }
    }

    /// Another host would do no better against a full stream or a service that is down, so those do
    /// not count. A handler that has never loaded does, so that a rolling restart stops here.
    fn why_not_ready(&self) -> Option<String> {
        let roster = self.roster.borrow();
        let Some(services) = &roster.services else {
            return Some("waiting for the broker".into());
        };
        if services.drain.is_cancelled() {
            return Some("draining".into());
        }
        services.broker.trouble().map(|blocker| blocker.detail).or_else(|| {
            roster.pipelines.iter().find_map(|pipeline| match pipeline.health.status("") {
                status if status.state == Doing::Starting => {
                    Some(format!("pipeline `{}` is starting", pipeline.name))
                }
                status => status.blocker.and_then(|blocker| match blocker.kind {
                    BlockerKind::Broker => Some(blocker.detail),
                    // The detail names files and variables, and this page needs no sign-in.
                    BlockerKind::Handler => Some(format!(
                        "pipeline `{}` cannot load its handler or a secret; see `caddis status`",
                        pipeline.name
                    )),
                    _ => None,
                }),
            })
        })
    }
}

async fn ready(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    admin.why_not_ready().map_or((StatusCode::OK, "ok\n".into()), |why| {
        (StatusCode::SERVICE_UNAVAILABLE, why + "\n")
    })
}

async fn metrics(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        admin.scrape().await,
    )
}

//! The web console. It has a thread and connections of its own, so that it cannot slow a pipeline.

mod access;
mod attendance;
mod back;
mod catalogue;
mod chart;
mod concerns;
mod confirm;
mod crons;
mod databases;
mod diagram;
mod edit;
mod filter;
mod job;
mod jobs;
mod keys;
mod letter;
mod letters;
mod overview;
mod page;
mod pausing;
mod payload;
mod pipeline;
mod readings;
mod receipts;
mod search;
mod sessions;
mod throttle;
mod usage;
mod versions;
mod way;
mod webhooks;
mod widgets;
mod words;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse as _, Response};
use axum::routing::get;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OnceCell, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt as _;

use crate::broker::Broker;
use crate::config::{Config, Connection};
use crate::letter_store::Store;
use crate::model::{Blocker, BlockerKind, Namespace};
use crate::pipeline::Roster;
use page::Problem;

/// Beyond this many, requests are refused at once, which leaves connections for health checks.
const MAX_REQUESTS: usize = 64;
const MAX_PAGES_AT_ONCE: usize = 8;
const LONGEST_PAGE: Duration = Duration::from_secs(8);

const SAFETY_HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub struct Console {
    runtime: Option<Runtime>,
    routes: Router,
    places: Arc<Semaphore>,
}

/// What the pages share.
struct App {
    roster: watch::Receiver<Roster>,
    namespace: Namespace,
    connection: Connection,
    broker: OnceCell<Broker>,
    /// Browsers share cookies between ports, so the name holds this one.
    cookie_name: String,
    link_signs_in: bool,
    pages: Semaphore,
    sessions: sessions::Sessions,
    throttle: throttle::Throttle,
    readings: readings::Readings,
    catalogue: catalogue::Catalogue,
    jobs: jobs::Jobs,
    receipts: receipts::Receipts,
    searches: search::Searches,
}

type State = axum::extract::State<Arc<App>>;

impl App {
    fn config(&self) -> Arc<Config> {
        self.roster.borrow().config.clone()
    }

    async fn broker(&self) -> Result<&Broker, Blocker> {
        let broker = self.broker.get_or_try_init(|| Broker::connect(&self.connection)).await;
        let broker = broker.map_err(|error| BlockerKind::Broker.because(error.to_string()))?;
        broker.trouble().map_or(Ok(broker), Err)
    }

    async fn store(&self) -> Result<Store<'_>, Blocker> {
        Ok(Store { broker: self.broker().await?, namespace: &self.namespace })
    }
}

impl Console {
    /// It serves nothing while the roster has no token.
    pub fn start(
        roster: watch::Receiver<Roster>,
        connection: Connection,
        port: u16,
        link_signs_in: bool,
    ) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("caddis-console")
            .on_thread_start(give_way)
            .enable_all()
            .build()?;
        let namespace = roster.borrow().config.namespace.clone();
        let app = Arc::new(App {
            roster,
            namespace,
            connection,
            broker: OnceCell::new(),
            cookie_name: format!("caddis_{port}"),
            link_signs_in,
            pages: Semaphore::new(MAX_PAGES_AT_ONCE),
            sessions: Default::default(),
            throttle: Default::default(),
            readings: Default::default(),
            catalogue: Default::default(),
            jobs: Default::default(),
            receipts: Default::default(),
            searches: Default::default(),
        });
        runtime.spawn(readings::keep_reading(app.clone()));
        runtime.spawn(sessions::keep_saving(app.clone()));
        runtime.spawn(catalogue::keep_fresh(app.clone()));
        Ok(Self {
            runtime: Some(runtime),
            routes: routes(app),
            places: Arc::new(Semaphore::new(MAX_REQUESTS)),
        })
    }

    pub(super) async fn answer(&self, request: Request) -> Response {
        let answering = async {
            let (runtime, _place) = self.runtime.as_ref().zip(self.places.try_acquire().ok())?;
            AbortOnDropHandle::new(runtime.spawn(self.routes.clone().oneshot(request)))
                .await
                .ok()?
                .ok()
        };
        let busy = || {
            (StatusCode::SERVICE_UNAVAILABLE, "The console is busy, and did nothing. Try again.\n")
                .into_response()
        };
        let mut response = answering.await.unwrap_or_else(busy);
        for (name, value) in SAFETY_HEADERS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Elsewhere a priority is the whole process's.
fn give_way() {
    if cfg!(target_os = "linux") {
        rustix::process::nice(10).ok();
    }
}

fn routes(app: Arc<App>) -> Router {
    let asset =
        |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(overview::show))
        .route("/pipelines/{name}", get(pipeline::show))
        .route("/pipelines/{name}/{switch}", get(pausing::ask).post(pausing::carry_out))
        .route(
            "/pipelines/{name}/versions/{id}/{action}",
            get(versions::ask).post(versions::carry_out),
        )
        .route("/letters", get(letters::show))
        .route("/letters/confirm", get(confirm::ask).post(confirm::carry_out))
        .route("/letters/{seq}", get(letter::show))
        .route("/letters/{seq}/payload", get(letter::download_payload))
        .route("/letters/{seq}/original", get(letter::download_original))
        .route("/letters/{seq}/json", get(letter::download_json))
        .route("/letters/{seq}/edit", get(edit::ask).post(edit::carry_out))
        .route("/jobs/{id}", get(job::show).post(job::stop))
        .route("/trace", get(search::begin))
        .route("/trace/{id}", get(search::show).post(search::stop))
        .route("/sign-out", get(access::ask_to_sign_out).post(access::sign_out))
        .fallback(async || Problem::not_found("There is no such page"))
        .layer(axum::extract::DefaultBodyLimit::max(access::MAX_FORM_BYTES))
        .layer(from_fn_with_state(app.clone(), access::guard))
        .route("/sign-in", get(access::follow_link).post(access::sign_in))
        .route(
            "/assets/console.css",
            asset("text/css; charset=utf-8", include_str!("assets/console.css")),
        )
        .route(
            "/assets/console.js",
            asset("text/javascript; charset=utf-8", include_str!("assets/console.js")),
        )
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .layer(from_fn_with_state(app.clone(), access::only_with_token))
        .with_state(app)
}

//! The search box, which does what `caddis trace` does. A search goes on after its request has ended.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Path, RawQuery};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse as _, Redirect, Response};
use jiff::Timestamp;
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::access::Visitor;
use super::filter::decode;
use super::page::{Page, Problem};
use super::widgets::{self, plain, with_code};
use super::{App, State, way, words};
use crate::config::Config;
use crate::model::{Blocker, Id, text};
use crate::ops::trace::{Progress, Query, Report, Tracer, Wanted};

const MAX_AT_ONCE: usize = 2;
const MAX_KEPT: usize = 10;
const MAX_WORDS_BYTES: usize = 2_000;
/// A search that ends within this time never shows its progress.
const PATIENCE: Duration = Duration::from_millis(700);

#[derive(Default)]
pub struct Searches(Mutex<VecDeque<Arc<Search>>>);

struct Search {
    id: String,
    words: Words,
    query: Query,
    began_at: Timestamp,
    stop: CancellationToken,
    progress: Mutex<Progress>,
    result: SetOnce<Result<Report, Blocker>>,
}

/// What was typed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Words {
    q: String,
}

impl Words {
    fn of(query: Option<String>) -> Result<Self, Problem> {
        let Self { q } = decode(query.unwrap_or_default().as_bytes())?;
        if q.len() > MAX_WORDS_BYTES {
            return Err(Problem::invalid(format!("A search may have {MAX_WORDS_BYTES} bytes.")));
        }
        Ok(Self { q: q.trim().into() })
    }
}

/// The streams that pipelines read.
fn sources(config: &Config) -> Vec<&str> {
    let streams = config.pipelines.values().map(|pipeline| &*pipeline.stream);
    BTreeSet::from_iter(streams.filter(|stream| !stream.is_empty())).into_iter().collect()
}

impl Search {
    /// With the words, so that another host, or this one after a restart, can offer to search again.
    fn address(&self) -> String {
        format!(
            "/trace/{}?{}",
            self.id,
            serde_html_form::to_string(&self.words).unwrap_or_default()
        )
    }

    fn is_running(&self) -> bool {
        !self.result.initialized()
    }

    async fn redirect(&self) -> Redirect {
        tokio::time::timeout(PATIENCE, self.result.wait()).await.ok();
        Redirect::to(&self.address())
    }
}

impl Searches {
    fn find(&self, id: &str) -> Option<Arc<Search>> {
        self.0.lock().iter().find(|search| search.id == id).cloned()
    }

    /// Fails with those that are in its way.
    fn start(
        &self,
        app: &Arc<App>,
        words: &Words,
        query: Query,
    ) -> Result<Arc<Search>, Vec<Arc<Search>>> {
        let mut all = self.0.lock();
        let running = Vec::from_iter(all.iter().filter(|search| search.is_running()).cloned());
        if let Some(same) = running.iter().find(|it| it.words == *words && !it.stop.is_cancelled())
        {
            return Ok(same.clone());
        }
        if running.len() >= MAX_AT_ONCE {
            return Err(running);
        }
        if all.len() >= MAX_KEPT
            && let Some(oldest) = all.iter().position(|search| !search.is_running())
        {
            all.remove(oldest);
        }
        let search = Arc::new(Search {
            id: Id::random().to_string(),
            words: words.clone(),
            query,
            began_at: Timestamp::now(),
            stop: CancellationToken::new(),
            progress: Mutex::default(),
            result: SetOnce::new(),
        });
        all.push_back(search.clone());
        tokio::spawn(run(app.clone(), search.clone()));
        Ok(search)
    }
}

async fn run(app: Arc<App>, search: Arc<Search>) {
    let (config, watch) = (app.config(), |progress| *search.progress.lock() = progress);
    let result = match app.broker().await {
        Ok(broker) => {
            let tracer = Tracer { config: &config, broker, stop: &search.stop, watch: &watch };
            Box::pin(tracer.trace(&search.query)).await
        }
        Err(blocker) => Err(blocker),
    };
    search.result.set(result).ok();
}

/// In the header it has no text, and needs no button.
pub fn search_box(typed: Option<&str>) -> Markup {
    html! {
        form.find action="/trace" role="search" autocomplete="off" {
            input type="search" name="q" value=[typed] aria-label="Find a message" spellcheck="false"
                autocapitalize="off" placeholder="Find a message: STREAM json:/id=1234";
            @if typed.is_some() { button { "Find" } }
        }
    }
}

fn page(words: &Words, content: Markup) -> Page {
    let body = html! {
        div.heading #finding { h1 { "Find a message" } }
        (search_box(Some(&words.q)))
        div #found { (content) }
    };
    Page::new("Find a message", body)
}

fn help(config: &Config) -> Markup {
    let stream = sources(config).first().copied().unwrap_or("ORDERS");
    let examples = [
        ("42", "the message with this sequence"),
        ("json:/id=1234", "those with this value in their JSON"),
        ("header:Tenant=north", "those with this header"),
        ("subject:2=eu --since 2h", "those of the last two hours with this second token"),
    ];
    html! {
        dl.card.facts { @for (words, meaning) in examples { dt { code { (stream) " " (words) } } dd { (meaning) } } }
    }
}

/// How the words were read.
fn meaning(Query { stream, wanted }: &Query) -> Markup {
    html! {
        "stream " (plain(stream)) " for "
        @match wanted {
            Wanted::Sequence(sequence) => { "the message with the sequence " (sequence) },
            Wanted::Matching { matching, .. } => code { (plain(&matching.to_string())) },
        }
    }
}

pub async fn begin(
    app: State,
    headers: HeaderMap,
    RawQuery(query): RawQuery,
) -> Result<Response, Problem> {
    let (words, config) = (Words::of(query)?, app.config());
    if words.q.is_empty() {
        return Ok(page(&words, help(&config)).into_response());
    }
    // A link on another site comes with the cookie, and must not set a long search going.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
        return Ok(
            page(&words, html! { p.notice { "Press Find to run this search." } }).into_response()
        );
    }
    let query = words::query(&words.q, &sources(&config));
    let (status, content) = match query.map(|it| app.searches.start(&app, &words, it)) {
        Ok(Ok(search)) => return Ok(search.redirect().await.into_response()),
        Ok(Err(running)) => (
            StatusCode::TOO_MANY_REQUESTS,
            html! { section.notice.warning role="alert" {
                p { "This host is busy with other searches. Wait for one to end, or stop it." }
                @for search in running { p { a href=(search.address()) { (plain(&search.words.q)) } } }
            } },
        ),
        Err(complaint) => (
            StatusCode::BAD_REQUEST,
            html! { p.notice.danger role="alert" { (with_code(&complaint)) } (help(&config)) },
        ),
    };
    Ok((status, page(&words, content)).into_response())
}

pub async fn show(
    app: State,
    visitor: Extension<Visitor>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<(StatusCode, Page), Problem> {
    let Some(search) = app.searches.find(&id) else {
        let content = html! { p.notice { "This host does not have that search. Press Find to run it again." } };
        return Ok((StatusCode::NOT_FOUND, page(&Words::of(query)?, content)));
    };
    let result = search.result.get();
    let content = match result {
        None => {
            let Progress { stream, read, share } = search.progress.lock().clone();
            html! { section.notice #searching {
                p role="status" {
                    @if stream.is_empty() { "Searching." } @else {
                        "Reading stream " (plain(&stream)) ": " (text::count(text::grouped(read), "message")) " so far."
                    }
                }
                progress value=(format!("{share:.2}")) aria-label="Read so far" {}
                form method="post" action={ "/trace/" (search.id) } { (visitor.proof_field()) button.danger { "Stop" } }
            } }
        }
        Some(Err(blocker)) => html! {
            p.notice.danger role="alert" { "The search failed: " (with_code(&blocker.detail)) "." }
        },
        Some(Ok(report)) => html! {
            (way::draw(report))
            p.quiet { "Searched " (meaning(&search.query)) " at " (widgets::clock(search.began_at)) ". Press Find to look again." }
        },
    };
    Ok((StatusCode::OK, page(&search.words, content).live_if(result.is_none())))
}

pub async fn stop(app: State, Path(id): Path<String>) -> Result<Redirect, Problem> {
    let search = app.searches.find(&id);
    let search = search.ok_or_else(|| Problem::not_found("This host does not have that search"))?;
    search.stop.cancel();
    Ok(search.redirect().await)
}

//! Replays and drops, which go on after their request has ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Redirect;
use maud::{Markup, html};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::access::Visitor;
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain};
use super::{App, State, confirm};
use crate::model::text::{self, Line};
use crate::model::{Blocker, Id};
use crate::ops::dead_letters::{Listing, Selection};
use crate::ops::replay::{Deed, Run};
use crate::ops::results::{Listener, Results};

const MAX_AT_ONCE: usize = 4;
const MAX_KEPT: usize = 30;
const LONGEST_WAIT: Duration = Duration::from_secs(3_600);

#[derive(Default)]
pub struct Jobs(Mutex<VecDeque<Arc<Job>>>);

pub struct Order {
    pub deed: Deed,
    pub selection: Selection,
    pub up_to: u64,
    pub total: u64,
}

struct Job {
    id: String,
    order: Order,
    stop: CancellationToken,
    progress: Mutex<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    done: u64,
    taken: u64,
    passed_over: u64,
    stage: Stage,
}

#[derive(Clone, Default)]
enum Stage {
    #[default]
    Moving,
    /// For these pipelines to run the replays.
    Waiting(BTreeMap<String, u64>),
    /// With how the replays fared, if that is known.
    Done(Option<Results>),
    Stopped(Option<Blocker>),
}

impl Job {
    fn is_moving(&self) -> bool {
        matches!(self.progress.lock().stage, Stage::Moving)
    }

    /// Such as "Replaying" and "Replayed".
    fn verbs(&self) -> [&'static str; 2] {
        match self.order.deed {
            Deed::Replay { .. } => ["Replaying", "Replayed"],
            Deed::Drop => ["Dropping", "Dropped"],
        }
    }
}

pub fn start(app: &Arc<App>, visitor: &Visitor, order: Order) -> Result<Redirect, Problem> {
    let mut jobs = app.jobs.0.lock();
    // A second click, or a colleague's, would only race with the first.
    let what = |order: &Order| (order.deed.verb(), order.selection.to_string(), order.up_to);
    if let Some(same) = jobs.iter().find(|job| job.is_moving() && what(&job.order) == what(&order))
    {
        return Ok(Redirect::to(&format!("/jobs/{}", same.id)));
    }
    if jobs.iter().filter(|job| job.is_moving()).count() >= MAX_AT_ONCE {
        let advice = "Nothing was changed. Wait for one to end, or stop it; the dead letters’ page lists them.";
        return Err(Problem::new(
            StatusCode::TOO_MANY_REQUESTS,
            "Four replays or drops are under way",
            advice,
        ));
    }
    if jobs.len() >= MAX_KEPT
        && let Some(oldest) =
            jobs.iter().position(|job| !job.is_moving()).and_then(|index| jobs.remove(index))
    {
        oldest.stop.cancel();
    }
    let job = Arc::new(Job {
        id: Id::random().to_string(),
        order,
        stop: CancellationToken::new(),
        progress: Mutex::default(),
    });
    let Order { deed, selection, up_to, total } = &job.order;
    let edited = matches!(deed, Deed::Replay { payload: Some(_), .. });
    let (what, which) = (text::count(total, "dead letter"), selection.to_string());
    tracing::info!(peer = %visitor.peer, job = job.id, up_to, edited, "console: {} {what}: {}", deed.verb(), Line(&which));
    jobs.push_back(job.clone());
    tokio::spawn(run(app.clone(), job.clone()));
    Ok(Redirect::to(&format!("/jobs/{}", job.id)))
}

async fn run(app: Arc<App>, job: Arc<Job>) {
    let (mut run, order) = (Run::default(), &job.order);
    run.stop = job.stop.clone();
    let moving = async {
        let mut listing = Listing::new(app.store().await?, order.selection.clone()).await?;
        listing.range.1 = listing.range.1.min(order.up_to);
        let listener = match order.deed {
            Deed::Replay { .. } => Some(Listener::start(listing.store, &run, None).await?),
            Deed::Drop => None,
        };
        run.carry_out(&mut listing, &order.deed, |done| job.progress.lock().done = done).await?;
        Ok((listing.store, listener))
    };
    let result: Result<_, Blocker> = moving.await;
    let end = |stage| {
        let Run { taken, passed_over, .. } = run;
        *job.progress.lock() = Progress { done: run.total(), taken, passed_over, stage }
    };
    let summary =
        format!("{} {}", job.verbs()[1].to_lowercase(), text::count(run.total(), "dead letter"));
    let (store, listener) = match result {
        Ok(moved) if !job.stop.is_cancelled() => moved,
        stopped => {
            tracing::warn!(job = job.id, "console: {summary}, then stopped");
            return end(Stage::Stopped(stopped.err()));
        }
    };
    tracing::info!(job = job.id, "console: {summary}");
    let mut results = None;
    if let Some(listener) = listener {
        end(Stage::Waiting(run.done.clone()));
        let waiting = tokio::time::timeout(LONGEST_WAIT, listener.results(store, &run));
        results = job.stop.run_until_cancelled(waiting).await.and_then(|waited| waited.ok()?.ok());
    }
    end(Stage::Done(results));
}

fn outcome(Results { succeeded, skipped, failed, unknown, first_failure }: Results) -> Markup {
    let is_good = failed + unknown == 0;
    html! {
        p.notice.good[is_good].warning[!is_good] role="status" {
            (text::grouped(succeeded)) " succeeded"
            @if let Some(first) = first_failure {
                ", and " (text::grouped(failed)) " failed again. " a href={ "/letters/" (first) } { "See why" }
            }
            "."
            @if skipped > 0 { " Dedupe skipped " (text::grouped(skipped)) ", whose work was done already." }
            @if unknown > 0 { " No host reported on " (text::grouped(unknown)) "; the dead letters show any that failed." }
        }
    }
}

impl Jobs {
    fn find(&self, id: &str) -> Result<Arc<Job>, Problem> {
        let advice = "Only the host that began it knows it, until it restarts. The dead letters show what is left.";
        let unknown = || {
            Problem::new(
                StatusCode::NOT_FOUND,
                "This host does not know that replay or drop",
                advice,
            )
        };
        self.0.lock().iter().find(|job| job.id == id).cloned().ok_or_else(unknown)
    }

    pub fn under_way(&self) -> Markup {
        html! {
            @for job in self.0.lock().iter().filter(|job| job.is_moving()) {
                p.notice { a href={ "/jobs/" (job.id) } { (job.verbs()[0]) " " (widgets::letters(job.order.total)) } " is under way." }
            }
        }
    }
}

pub async fn show(
    app: State,
    visitor: Extension<Visitor>,
    Path(id): Path<String>,
) -> Result<Page, Problem> {
    let job = app.jobs.find(&id)?;
    let (Progress { done, taken, passed_over, stage }, [doing, did]) =
        (job.progress.lock().clone(), job.verbs());
    let title = match stage {
        Stage::Moving => format!("{doing} {}", widgets::letters(job.order.total)),
        Stage::Stopped(_) => format!("Stopped after {}", widgets::letters(done)),
        _ => format!("{did} {}", widgets::letters(done)),
    };
    let body = html! {
        div.dialog {
            h1 aria-live="polite" { (title) }
            div #outcome { @match &stage {
                Stage::Moving => {
                    progress value=(done) max=(job.order.total.max(1)) aria-label=(doing) {}
                    p { (text::grouped(done)) " so far. It goes on if you leave this page." }
                }
                Stage::Waiting(pipelines) => {
                    progress aria-label="Waiting" {}
                    p { "Queued. Waiting for the result." }
                    (confirm::warnings(&app, pipelines).await?)
                }
                Stage::Done(_) if done == 0 => p.notice.warning role="status" { "Nothing was " (did.to_lowercase()) " here." },
                Stage::Done(Some(results)) => (outcome(*results)),
                Stage::Done(None) => p.notice { @if did == "Dropped" { "That is done, for good." } @else { "Whatever fails again becomes a new dead letter." } },
                Stage::Stopped(why) => p.notice.warning {
                    @if let Some(why) = why { (plain(&why.detail)) ". " }
                    "The rest are still dead letters, and it is safe to start again."
                },
            } }
            @if taken > 0 { p.notice { "Another replay or drop took " (widgets::letters(taken)) " first." } }
            @if passed_over > 0 { p.notice.warning { (widgets::letters(passed_over)) " stayed: damaged, empty, or claimed by another replay or drop." } }
            div.actions {
                a.button href="/letters" { "Back to the dead letters" }
                @if matches!(stage, Stage::Moving) {
                    form method="post" action={ "/jobs/" (job.id) } { (visitor.proof_field()) button.danger { "Stop" } }
                }
            }
        }
    };
    Ok(Page::new(title, body)
        .under(Section::Letters)
        .live_if(matches!(stage, Stage::Moving | Stage::Waiting(_))))
}

pub async fn stop(
    app: State,
    visitor: Extension<Visitor>,
    Path(id): Path<String>,
) -> Result<Redirect, Problem> {
    let job = app.jobs.find(&id)?;
    tracing::info!(peer = %visitor.peer, job = job.id, "console: stop");
    job.stop.cancel();
    Ok(Redirect::to(&format!("/jobs/{}", job.id)))
}

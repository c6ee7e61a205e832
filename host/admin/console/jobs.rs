//! Replays and drops, which go on after their request has ended.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Redirect;
use jiff::Timestamp;
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::access::Visitor;
use super::back::Back;
use super::filter::decode;
use super::page::Problem;
use super::{App, widgets};
use crate::model::text::{self, Line};
use crate::model::{Blocker, Id, IdBuilder};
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
    /// How many the confirmation showed, of which others may have taken some since.
    pub confirmed: u64,
    /// The sequences of its letters, or of the newest if there are many.
    pub newest: Vec<u64>,
    pub ticket: Ticket,
    pub back: Back,
}

/// The same for a form that is sent twice, as by a double click, and for no other.
#[derive(Clone, Copy)]
pub struct Ticket(Option<Id>);

impl Ticket {
    pub fn field() -> Markup {
        html! { input type="hidden" name="ticket" value=(Id::random()); }
    }

    pub fn of(form: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Fields {
            ticket: String,
        }
        let fields = decode::<Fields>(form).ok().filter(|fields| !fields.ticket.is_empty());
        Self(fields.map(|_| IdBuilder::default().bytes(form).finish()))
    }
}

pub struct Job {
    pub id: String,
    pub order: Order,
    began_at: Timestamp,
    by: IpAddr,
    pub stop: CancellationToken,
    pub progress: Mutex<Progress>,
}

#[derive(Clone, Default)]
pub struct Progress {
    pub done: u64,
    pub taken: u64,
    pub passed_over: u64,
    pub stage: Stage,
}

#[derive(Clone, Default)]
pub enum Stage {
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

    /// One that has stopped may be started again with the same form.
    fn has(&self, ticket: Ticket) -> bool {
        ticket.0.is_some()
            && self.order.ticket.0 == ticket.0
            && !matches!(self.progress.lock().stage, Stage::Stopped(_))
    }

    pub fn address(&self) -> String {
        self.order.back.carry(&format!("/jobs/{}", self.id))
    }

    fn mention(&self) -> Markup {
        html! {
            a href=(self.address()) { "A " (self.order.deed.verb()) " of " (widgets::letters(self.order.total)) }
            " began " (widgets::ago(self.began_at)) ", from " (self.by) "."
        }
    }

    /// Such as "Replaying" and "Replayed".
    pub fn verbs(&self) -> [&'static str; 2] {
        match self.order.deed {
            Deed::Replay { .. } => ["Replaying", "Replayed"],
            Deed::Drop => ["Dropping", "Dropped"],
        }
    }
}

pub fn start(app: &Arc<App>, visitor: &Visitor, order: Order) -> Result<Redirect, Problem> {
    let mut jobs = app.jobs.0.lock();
    if let Some(first) = jobs.iter().find(|job| job.has(order.ticket)) {
        return Ok(Redirect::to(&first.address()));
    }
    // A colleague's would only race with the first, and double its pace.
    let what = |order: &Order| (order.deed.verb(), order.selection.to_string(), order.up_to);
    if let Some(same) = jobs.iter().find(|job| job.is_moving() && what(&job.order) == what(&order))
    {
        let title = format!("A {} of the same letters is under way", order.deed.verb());
        let problem = Problem::new(StatusCode::CONFLICT, title, "Follow that one, or stop it.");
        return Err(problem.with(html! { p { (same.mention()) } }));
    }
    if jobs.iter().filter(|job| job.is_moving()).count() >= MAX_AT_ONCE {
        let advice = "Wait for one to end, or stop it. The page of dead letters lists them.";
        let title = "Four replays or drops are under way";
        return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, title, advice));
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
        began_at: Timestamp::now(),
        by: visitor.peer.ip(),
        stop: CancellationToken::new(),
        progress: Mutex::default(),
    });
    let Order { deed, selection, up_to, total, .. } = &job.order;
    let edited = matches!(deed, Deed::Replay { payload: Some(_), .. });
    let (what, which) = (text::count(total, "dead letter"), selection.to_string());
    tracing::info!(peer = %visitor.peer, job = job.id, up_to, edited, "console: {} {what}: {}", deed.verb(), Line(&which));
    jobs.push_back(job.clone());
    tokio::spawn(run(app.clone(), job.clone()));
    Ok(Redirect::to(&job.address()))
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

impl Jobs {
    pub fn find(&self, id: &str) -> Result<Arc<Job>, Problem> {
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

    /// Leads to the job that an earlier sending of the same form began.
    pub fn begun_with(&self, ticket: Ticket) -> Option<Redirect> {
        self.0.lock().iter().find(|job| job.has(ticket)).map(|job| Redirect::to(&job.address()))
    }

    /// Names the latest job on this host, other than `except`, that had some of these letters.
    pub fn that_had(&self, selection: &Selection, up_to: u64, except: Option<&str>) -> Markup {
        let had_them = |Order { selection: own, newest, up_to: reached, .. }: &Order| {
            own.to_string() == selection.to_string() && *reached >= up_to
                || newest.iter().any(|sequence| selection.sequences.contains(sequence))
        };
        let jobs = self.0.lock();
        let mut others =
            jobs.iter().rev().filter(|job| Some(&*job.id) != except && job.order.total > 0);
        html! { @if let Some(job) = others.find(|job| had_them(&job.order)) { p #other { (job.mention()) } } }
    }

    pub fn under_way(&self) -> Markup {
        html! {
            @for job in self.0.lock().iter().filter(|job| job.is_moving()) {
                p.notice { a href=(job.address()) { (job.verbs()[0]) " " (widgets::letters(job.order.total)) } " is under way." }
            }
        }
    }
}

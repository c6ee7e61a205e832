//! The page of one replay or drop: how far it is, and what it did.

use axum::Extension;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};

use super::access::Visitor;
use super::back::Back;
use super::jobs::{Progress, Stage};
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain};
use super::{State, confirm};
use crate::model::text;
use crate::ops::replay::{Deed, hitches};
use crate::ops::results::Results;

fn outcome(
    Results { succeeded, skipped, failed, unknown, first_failure }: Results,
    back: &Back,
) -> Markup {
    let is_good = failed + unknown == 0;
    html! {
        p.notice.good[is_good].warning[!is_good] role="status" {
            (text::grouped(succeeded)) " succeeded"
            @if let Some(first) = first_failure {
                ", and " (text::grouped(failed)) " failed again. " a href=(back.letter(first)) { "See why" }
            }
            "."
            @if skipped > 0 { " Dedupe skipped " (text::grouped(skipped)) ", whose work was done already." }
            @if unknown > 0 { " No host reported on " (text::grouped(unknown)) "; the dead letters show any that failed." }
        }
    }
}

pub async fn show(
    app: State,
    visitor: Extension<Visitor>,
    Path(id): Path<String>,
) -> Result<Page, Problem> {
    let job = app.jobs.find(&id)?;
    let Progress { done, taken, passed_over, stage } = job.progress.lock().clone();
    let (order, [doing, did]) = (&job.order, job.verbs());
    let title = match stage {
        Stage::Moving => format!("{doing} {}", widgets::letters(order.total)),
        Stage::Stopped(_) => format!("Stopped after {}", widgets::letters(done)),
        _ if done == 0 => format!("Nothing was {}", did.to_lowercase()),
        _ => format!("{did} {}", widgets::letters(done)),
    };
    let gone = match stage {
        Stage::Moving | Stage::Stopped(_) => order.confirmed.saturating_sub(order.total) + taken,
        _ => order.confirmed.saturating_sub(done + passed_over),
    };
    let body = html! {
        div.dialog {
            h1 aria-live="polite" { (title) }
            div #outcome {
                @match &stage {
                    Stage::Moving => {
                        progress value=(done) max=(order.total.max(1)) aria-label=(doing) {}
                        p { (text::grouped(done)) " so far. " @if job.stop.is_cancelled() { "It is stopping." } @else { "It goes on if you leave this page." } }
                    }
                    Stage::Stopped(why) => p.notice.warning {
                        @if let Some(why) = why { "It could not go on: " (plain(&why.detail)) ". " }
                        "The rest are still dead letters, and it is safe to start again."
                    },
                    _ if done == 0 => {},
                    Stage::Waiting(pipelines) => {
                        progress aria-label="Waiting" {}
                        p { "Queued. Waiting for the result." }
                        (confirm::warnings(&hitches(app.store().await?, pipelines).await?))
                    }
                    Stage::Done(Some(results)) => (outcome(*results, &order.back)),
                    Stage::Done(None) if matches!(order.deed, Deed::Drop) => p.notice { "They are deleted for good." },
                    Stage::Done(None) => p.notice.warning {
                        "They were queued, but this host did not learn how they ended. Any that fails again becomes a new dead letter."
                    },
                }
                @if gone > 0 {
                    div.notice.warning role="status" {
                        p { "Another replay or drop took " (text::grouped(gone)) " of your " (widgets::letters(order.confirmed)) " first, or they expired." }
                        (app.jobs.that_had(&order.selection, order.up_to, Some(&job.id)))
                    }
                }
                @if passed_over > 0 {
                    p.notice.warning { (widgets::letters(passed_over)) " stayed: damaged, empty, or claimed by another replay or drop. The host’s log says which." }
                }
            }
            div.actions {
                a.button href=(order.back.href()) { "Back to the dead letters" }
                @if matches!(stage, Stage::Moving) {
                    form method="post" action=(job.address()) { (visitor.proof_field()) button.danger { "Stop" } }
                }
            }
        }
    };
    let is_live = matches!(stage, Stage::Moving | Stage::Waiting(_));
    Ok(Page::new(title, body).under(Section::Letters).live_if(is_live))
}

pub async fn stop(
    app: State,
    visitor: Extension<Visitor>,
    Path(id): Path<String>,
) -> Result<Redirect, Problem> {
    let job = app.jobs.find(&id)?;
    tracing::info!(peer = %visitor.peer, job = job.id, "console: stop");
    job.stop.cancel();
    Ok(Redirect::to(&job.address()))
}

//! Pauses and resumes a pipeline.

use std::time::Duration;

use axum::Extension;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};
use tokio::time::timeout;

use super::access::Visitor;
use super::page::{Page, Problem, Section};
use super::widgets::Tone;
use super::{App, State, pipeline, receipts};
use crate::config::Mode;
use crate::model::{self, text};
use crate::ops::pause::await_paused;
use crate::ops::status::PipelineStatus;

/// Well within the time that a page may take.
const AGREE_WITHIN: Duration = Duration::from_secs(4);

fn is_core(app: &App, status: &PipelineStatus) -> bool {
    status.hosts.iter().any(|host| host.is_core)
        || app.config().pipelines.get(&*status.pipeline).is_some_and(|it| it.mode == Mode::Core)
}

/// Each keeps its place, or a refresh would put the opposite under a finger.
pub fn buttons(app: &App, visitor: &Visitor, status: &PipelineStatus) -> Markup {
    let (name, is_paused) = (&status.pipeline, status.state == model::State::Paused);
    let asks_first = is_core(app, status);
    html! {
        form method=(if asks_first { "get" } else { "post" }) action={ "/pipelines/" (name) "/pause" } {
            @if !asks_first { (visitor.proof_field()) }
            button disabled[is_paused] { "Pause" @if asks_first { "…" } }
        }
        form method="post" action={ "/pipelines/" (name) "/resume" } {
            (visitor.proof_field())
            button.primary[is_paused] disabled[!is_paused] { "Resume" }
        }
    }
}

fn is_pause(switch: &str) -> Result<bool, Problem> {
    match switch {
        "pause" | "resume" => Ok(switch == "pause"),
        _ => Err(Problem::not_found("There is no such page")),
    }
}

/// For a pause that loses messages, and for a switch that is offered again after a sign-in.
pub async fn ask(
    app: State,
    visitor: Extension<Visitor>,
    Path((name, switch)): Path<(String, String)>,
) -> Result<Page, Problem> {
    let (is_pause, reading) = (is_pause(&switch)?, app.readings.latest(&app).await);
    let loses_messages = is_pause && is_core(&app, pipeline::find(&reading, &name)?);
    let title = format!("{} {name}", if is_pause { "Pause" } else { "Resume" });
    let body = html! {
        form.dialog method="post" action={ "/pipelines/" (name) "/" (switch) } {
            (visitor.proof_field())
            h1 { (title) "?" }
            @if is_pause {
                p { "Every host stops taking its messages until someone resumes it, even after a restart." }
            } @else {
                p { "Every host takes its messages again." }
            }
            @if loses_messages {
                p.notice.danger { "It reads core NATS, where nothing stores a message. Messages that come during the pause are discarded." }
            }
            div.actions { button.primary.danger[loses_messages] { (title) } a.button href={ "/pipelines/" (name) } { "Cancel" } }
        }
    };
    Ok(Page::new(format!("{title}?"), body).under(Section::Pipelines))
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    Path((name, switch)): Path<(String, String)>,
) -> Result<Redirect, Problem> {
    let (is_pause, config, broker) = (is_pause(&switch)?, app.config(), app.broker().await?);
    if !config.pipelines.contains_key(&*name) {
        pipeline::find(&*app.readings.latest(&app).await, &name)?;
    }
    let was_paused = broker.is_paused(&app.namespace, &name).await?;
    tracing::info!(peer = %visitor.peer, pipeline = name, "console: {switch}");
    broker.set_paused(&app.namespace, &name, is_pause).await.map_err(Problem::of_write)?;
    let did = match (was_paused, is_pause) {
        (false, true) => format!("You paused `{name}`."),
        (true, false) => format!("You resumed `{name}`."),
        (true, true) => format!("`{name}` was paused already, so nothing changed."),
        (false, false) => format!("`{name}` was not paused, so nothing changed."),
    };
    let agreed = timeout(AGREE_WITHIN, await_paused(&config, broker, &name, is_pause)).await;
    let (tone, hosts) = match agreed {
        Ok(Ok(0)) => (Tone::Warning, "No host runs it now. The setting is stored.".into()),
        Ok(Ok(hosts)) => (Tone::Neutral, format!("{} confirmed it.", text::count(hosts, "host"))),
        _ => (Tone::Warning, "The setting is stored, but not every host had taken it up.".into()),
    };
    Ok(receipts::issue(&app, &name, tone, format!("{did} {hosts}")))
}

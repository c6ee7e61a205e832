//! A pipeline's deployed versions, a canary beside the live one, and the buttons that change them.

use axum::Extension;
use axum::extract::{Path, RawQuery};
use axum::http::StatusCode;
use axum::response::Redirect;
use jiff::Timestamp;
use maud::{Markup, html};

use super::access::Visitor;
use super::page::{Page, Problem, Section};
use super::widgets::{self, Tone, plain};
use super::{App, State, receipts};
use crate::broker::VersionStore;
use crate::model::{Blocker, Id, text};
use crate::ops::deploy::Deployer;
use crate::stored::tally::Tally;
use crate::stored::versions::{Canary, Change, Record, Standing, Version};

async fn store(app: &App, name: &str) -> Result<VersionStore, Blocker> {
    Ok(VersionStore::new(app.broker().await?, &app.namespace, name))
}

fn digest(version: &Version) -> Markup {
    let digest = plain(&version.component.digest);
    html! { code title=(digest) { (format!("{digest:.12}")) } }
}

/// An action names its version and how that stands, so a page that is out of date cannot hit a
/// later one, or go back to a canary that it meant to end.
fn address(name: &str, version: &Version, standing: Standing, action: Action) -> String {
    format!("/pipelines/{name}/versions/{}/{action}?as={standing}", version.id)
}

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
enum Action {
    Promote,
    /// Ends a canary, or goes back to an earlier version.
    RollBack,
}

pub async fn section(app: &App, name: &str) -> Markup {
    let read = async {
        let store = store(app, name).await?;
        let record = store.read().await?;
        let tally = match &record.canary {
            Some(canary) => store.tally(canary.version.id).await?,
            None => Tally::default(),
        };
        Ok::<_, Blocker>((record, tally))
    };
    let read = read.await;
    html! {
        @if let Ok((Record { canary: Some(canary), live, .. }, tally)) = &read {
            section { h2 { "Canary" } div.card { (comparison(name, canary, live.as_ref(), tally)) } }
        }
        section { h2 { "Versions" } div.card { @match &read {
            Ok((record, _)) => (list(name, record)),
            Err(blocker) => p.padded.bad { "They cannot be read: " (plain(&blocker.detail)) },
        } } }
    }
}

fn comparison(name: &str, canary: &Canary, live: Option<&Version>, tally: &Tally) -> Markup {
    let left = canary.until.duration_since(Timestamp::now()).as_secs().try_into().unwrap_or(0);
    let row = |label: &str, version: Markup, share: u8, messages: u64, failed: u64| {
        html! { tr {
            th scope="row" { (label) " " (version) }
            td.number data-label="Share" { (share) "%" }
            td.number data-label="Messages" { (text::grouped(messages)) }
            td.number data-label="Failed" { (text::grouped(failed)) }
        } }
    };
    let (live_share, failed) = (
        100_u8.saturating_sub(canary.percent),
        tally.canary_failed.saturating_add(tally.both_failed),
    );
    html! {
        table.stack #canary {
            thead { tr { th { "Version" } th.number { "Share" } th.number { "Messages" } th.number { "Failed" } } }
            tbody {
                (row("Canary", digest(&canary.version), canary.percent, tally.of_canary(), failed))
                (row("Live", live.map(digest).unwrap_or_default(), live_share, tally.of_live(), tally.live_failed))
            }
        }
        p.quiet.footnote {
            "The hosts decide within " (widgets::span(left)) ". "
            @if failed > 0 { "Of the canary’s failures, " (text::grouped(tally.both_failed)) " failed with the live version too. " }
            @if !tally.example.is_empty() { "The last of its own was " (plain(&tally.example)) }
        }
        p.actions.padded {
            a.button href=(address(name, &canary.version, Standing::Canary, Action::Promote)) { "Promote…" }
            a.button href=(address(name, &canary.version, Standing::Canary, Action::RollBack)) { "Roll back…" }
        }
    }
}

fn list(name: &str, record: &Record) -> Markup {
    html! {
        @if record.versions().next().is_none() {
            p.padded { "Nothing is deployed yet. " code { "caddis deploy " (name) " FILE" } " does that." }
        } @else {
            table.stack #versions {
                thead { tr { th { "Version" } th { "State" } th { "Deployed" } th { "Note" } td {} } }
                tbody { @for (standing, version) in record.versions() { tr {
                    th scope="row" { (digest(version)) }
                    td { span.tag { (standing) } }
                    td.wide.when { (widgets::ago(version.deployed_at)) " by " (plain(&version.by)) }
                    td.wide {
                        (plain(&version.note))
                        @if let Some(reason) = &version.rolled_back { " " span.quiet { (plain(reason)) } }
                    }
                    td { @if !matches!(standing, Standing::Live | Standing::Canary) {
                        a.button href=(address(name, version, standing, Action::RollBack)) { "Roll back to this…" }
                    } }
                } } }
            }
        }
    }
}

type Address = Path<(String, String, String)>;

/// The version as it stands now, if the action can still be taken.
async fn find(
    app: &App,
    Path((name, id, action)): &Address,
    RawQuery(query): RawQuery,
) -> Result<(Action, Standing, Version), Problem> {
    let takes_deploys = app.config().pipelines.get(&**name).is_some_and(|it| it.deploy);
    let (Ok(id), Ok(action), true) = (id.parse::<Id>(), action.parse(), takes_deploys) else {
        return Err(Problem::not_found("There is no such version"));
    };
    match store(app, name).await?.read().await?.find(id) {
        Some((standing, version))
            if query == Some(format!("as={standing}"))
                && (standing == Standing::Canary
                    || action == Action::RollBack && standing != Standing::Live) =>
        {
            Ok((action, standing, version.clone()))
        }
        Some((standing, version)) => Err(changed(name)
            .because(format!("Version {:.12} is now {standing}.", version.component.digest))),
        None => Err(changed(name)),
    }
}

fn changed(name: &str) -> Problem {
    let advice = "Someone else changed them, or the hosts decided on the canary.";
    Problem::new(StatusCode::CONFLICT, "The versions have changed meanwhile", advice)
        .with(html! { p { a href={ "/pipelines/" (name) } { "See what is live now" } } })
}

pub async fn ask(
    app: State,
    visitor: Extension<Visitor>,
    path: Address,
    query: RawQuery,
) -> Result<Page, Problem> {
    let (action, standing, version) = find(&app, &path, query).await?;
    let name = &path.0.0;
    let (title, effect) = match (action, standing) {
        (Action::Promote, _) => ("Promote the canary", "gets all the messages, on every host."),
        (_, Standing::Canary) => {
            ("Roll back the canary", "gets no more messages, and the live version stays.")
        }
        _ => (
            "Roll back to this version",
            "becomes the live version on every host, and any canary ends.",
        ),
    };
    let body = html! {
        form.dialog method="post" action=(address(name, &version, standing, action)) {
            (visitor.proof_field())
            h1 { (title) "?" }
            p { "In " strong { (name) } ", version " (digest(&version)) " " (effect) }
            div.actions { button.primary { (title) } a.button href={ "/pipelines/" (name) } { "Cancel" } }
        }
    };
    Ok(Page::new(title, body).under(Section::Pipelines))
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    path: Address,
    query: RawQuery,
) -> Result<Redirect, Problem> {
    let (action, standing, version) = find(&app, &path, query).await?;
    let did = match (action, standing) {
        (Action::Promote, _) => "You promoted the canary",
        (_, Standing::Canary) => "You rolled back the canary",
        _ => "You rolled back to version",
    };
    let did = format!("{did} `{:.12}`.", version.component.digest);
    let (name, id, by) = (path.0.0.clone(), version.id, format!("console at {}", visitor.peer));
    tracing::info!(peer = %visitor.peer, pipeline = name, "console: {action} {:.12}", version.component.digest);
    let store = store(&app, &name).await?;
    if standing == Standing::Canary {
        let change = match action {
            Action::Promote => Change::Promote { id },
            Action::RollBack => Change::RollBack { id, reason: format!("rolled back by {by}") },
        };
        store.change(&change).await.map_err(Problem::of_write)?.map_err(|_| changed(&name))?;
    } else {
        let mut deployer = Deployer::new(&store.broker, &app.namespace, &name);
        // A host may have to compile for longer than a page may take, and it must go on then.
        let rolling = tokio::spawn(async move {
            deployer.roll_back(Some(&version.component.digest), &by, &|_| {}).await
        });
        rolling.await.map_err(anyhow::Error::from).flatten().map_err(|error| {
            let advice = "The pipeline’s page shows what is live now.";
            Problem::new(StatusCode::BAD_GATEWAY, "The rollback did not finish", advice)
                .because(format!("{error:#}"))
                .in_doubt()
        })?;
    }
    Ok(receipts::issue(&app, &name, Tone::Neutral, did))
}

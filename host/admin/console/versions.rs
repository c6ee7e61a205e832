//! A pipeline's deployed versions, a canary beside the live one, and the buttons that change them.

use axum::Extension;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Redirect;
use jiff::Timestamp;
use maud::{Markup, html};

use super::access::Visitor;
use super::page::{Page, Problem, Section};
use super::widgets::{self, plain};
use super::{App, State};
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

/// An action names its version, so a page that is out of date cannot hit a later one.
fn address(name: &str, version: &Version, action: Action) -> String {
    format!("/pipelines/{name}/versions/{}/{action}", version.id)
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
            Err(blocker) => p.padded.bad.sentence { "They cannot be read: " (plain(&blocker.detail)) },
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
            a.button href=(address(name, &canary.version, Action::Promote)) { "Promote" }
            a.button href=(address(name, &canary.version, Action::RollBack)) { "Roll back" }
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
                    td data-label="Deployed" { (widgets::ago(version.deployed_at)) " by " (plain(&version.by)) }
                    td data-label="Note" {
                        (plain(&version.note))
                        @if let Some(reason) = &version.rolled_back { " " span.quiet { (plain(reason)) } }
                    }
                    td { @if !matches!(standing, Standing::Live | Standing::Canary) {
                        a href=(address(name, version, Action::RollBack)) { "Roll back to this" }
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
) -> Result<(Action, Standing, Version), Problem> {
    let takes_deploys = app.config().pipelines.get(&**name).is_some_and(|it| it.deploy);
    let (Ok(id), Ok(action), true) = (id.parse::<Id>(), action.parse(), takes_deploys) else {
        return Err(Problem::not_found("There is no such version"));
    };
    match store(app, name).await?.read().await?.find(id) {
        Some((standing, version))
            if standing == Standing::Canary
                || action == Action::RollBack && standing != Standing::Live =>
        {
            Ok((action, standing, version.clone()))
        }
        _ => Err(changed()),
    }
}

fn changed() -> Problem {
    let advice = "Nothing was changed by this. The pipeline’s page shows what is live now.";
    Problem::new(StatusCode::CONFLICT, "The versions have changed meanwhile", advice)
}

pub async fn ask(app: State, visitor: Extension<Visitor>, path: Address) -> Result<Page, Problem> {
    let (action, standing, version) = find(&app, &path).await?;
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
        p.crumb { a href={ "/pipelines/" (name) } { (name) } }
        h1 { (title) "?" }
        p { (digest(&version)) " " (effect) }
        form.actions method="post" action={ (address(name, &version, action)) "?as=" (standing) } {
            (visitor.proof_field())
            button.primary { (title) }
            a.button href={ "/pipelines/" (name) } { "Cancel" }
        }
    };
    Ok(Page::new(title, body).under(Section::Pipelines))
}

pub async fn carry_out(
    app: State,
    visitor: Extension<Visitor>,
    path: Address,
    axum::extract::RawQuery(query): axum::extract::RawQuery,
) -> Result<Redirect, Problem> {
    let (action, standing, version) = find(&app, &path).await?;
    // To roll back a canary that has been rolled back since must not mean to go back to it.
    if query != Some(format!("as={standing}")) {
        return Err(changed());
    }
    let (name, id, by) = (path.0.0.clone(), version.id, format!("console at {}", visitor.peer));
    tracing::info!(peer = %visitor.peer, pipeline = name, "console: {action} {:.12}", version.component.digest);
    let store = store(&app, &name).await?;
    if standing == Standing::Canary {
        let change = match action {
            Action::Promote => Change::Promote { id },
            Action::RollBack => Change::RollBack { id, reason: format!("rolled back by {by}") },
        };
        store.change(&change).await?.map_err(|_| changed())?;
    } else {
        let mut deployer = Deployer::new(&store.broker, &app.namespace, &name);
        // A host may have to compile for longer than a page may take, and it must go on then.
        let rolling = tokio::spawn(async move {
            deployer.roll_back(Some(&version.component.digest), &by, &|_| {}).await
        });
        rolling.await.map_err(anyhow::Error::from).flatten().map_err(|error| {
            Problem::new(
                StatusCode::BAD_GATEWAY,
                "The rollback did not finish",
                format!("{error:#}"),
            )
        })?;
    }
    app.readings.outdate();
    Ok(Redirect::to(&format!("/pipelines/{name}")))
}

//! `caddis dev`

mod note;
mod server;
mod watch;

use std::net::SocketAddr;
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

pub use note::{running_url, wait_for_url};

use super::{Context, output};
use crate::config::{Config, Connection};
use crate::daemon::{Arrival, Daemon, Signals};
use crate::flow::Event;
use crate::model::text::{self, Line};
use crate::model::{Failure, Message, Secret};
use note::Note;
use server::PrivateServer;
use watch::Watcher;

pub async fn run(context: &Context) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    signals.hang_up_stops = true;
    let token = Secret::random()?;
    // Every scheme takes this form.
    let secret = Secret::new(format!("whsec_{}", Secret::random()?.expose()));
    let read = || {
        let mut config = context.load()?.for_private_broker().with_console(&token);
        config.stand_in_secret = Some(secret.clone());
        config.is_under_dev = true;
        Ok(config)
    };
    let mut watcher = Watcher::new(read()?);
    let mut note = Note::claim(context.path())?;
    let starting = async {
        // First, so that a missing program is not found only after a long build.
        let server = PrivateServer::start().await?;
        watcher.build_until_it_works().await;
        anyhow::Ok((Daemon::load(read()?).await?, server))
    };
    let (mut daemon, server) = tokio::select! {
        started = starting => started?,
        () = signals.stop() => return Ok(()),
    };
    daemon.link_signs_in = true;
    daemon.observer = Some(Arc::new(|pipeline, event| {
        _ = output::line(format!("{pipeline}  {}", describe(event)))
    }));
    let ready = |console: Option<SocketAddr>| {
        if let Some(address) = console {
            tracing::info!("console: http://{address}/sign-in?token={}", token.expose());
        }
        if read().is_ok_and(|config| config.webhooks.values().any(|it| it.signed().is_some())) {
            tracing::info!("each webhook also takes the secret {}", secret.expose());
        }
        for name in read().iter().flat_map(|config| config.databases.keys()) {
            tracing::warn!(
                "only the broker is temporary: calls really commit to database `{name}`, and so \
                 do their `once` keys"
            );
        }
        let mut options = String::new();
        if context.path() != Config::DEFAULT_FILE {
            options += &format!(" -c {}", context.path().display());
        }
        if !note.announce(&server.url) {
            options += &format!(" --nats-url {}", server.url);
        }
        tracing::info!("ready; in another terminal: caddis{options} publish SUBJECT FILE");
    };
    let arrival = Arrival::begin(&read()?, Connection::to(&server.url)?);
    let reload = signals.reload.clone();
    let _watching = AbortOnDropHandle::new(tokio::spawn(watcher.watch(reload)));
    let result = daemon.run(arrival, &mut signals, read, ready).await;
    server.stop().await;
    result
}

fn describe(event: &Event) -> String {
    let name = |message: &Message| {
        let sequence = message.position.as_ref().map(|position| format!(" #{}", position.sequence));
        format!("{}{}", Line(&message.subject), sequence.unwrap_or_default())
    };
    let why = |Failure { cause, code, reason, .. }: &Failure| {
        Line(&text::failure(cause.name(), code, reason)).to_string()
    };
    match event {
        Event::Published(write) => {
            format!("output  {} {}", write.subject, text::preview(&write.payload, 400))
        }
        Event::Handled(message) => {
            format!("ok      {} on attempt {}", name(message), message.attempt)
        }
        Event::Skipped(message) if message.is_delete_marker() => {
            format!("skipped {}, a delete marker", name(message))
        }
        Event::Skipped(message) => format!(
            "skipped {}, since it is a duplicate or the pipeline does not read its subject",
            name(message)
        ),
        Event::Undelivered(count) => format!("gone    {} from the backlog", count.certain),
        Event::Trial(_, seen) => format!("canary  {}", <&str>::from(seen)),
        Event::Shed => "shed    a message".into(),
        Event::Gone { key, .. } => format!("gone    #{}", key.sequence),
        Event::Retrying { message, failure, delay } => {
            format!("retry   {} in {}; {}", name(message), text::duration(*delay), why(failure))
        }
        Event::DeadLettered { message, failure, sequence } => {
            format!("dead    {} is dead letter {sequence}; {}", name(message), why(failure))
        }
    }
}

//! `caddis dev`

mod note;
mod server;

use std::sync::Arc;

pub use note::running_url;

use super::{Context, output};
use crate::config::Connection;
use crate::daemon::{Daemon, Signals};
use crate::model::text::{self, Line};
use crate::model::{Failure, Message};
use crate::policy::Event;
use note::Note;
use server::PrivateServer;

pub async fn run(context: &Context) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    signals.hang_up_stops = true;
    let config = Arc::new(context.load()?.for_private_broker());
    let mut note = Note::claim(config.path())?;
    let starting =
        async { anyhow::Ok((Daemon::load(config.clone()).await?, PrivateServer::start().await?)) };
    let (mut daemon, server) = tokio::select! {
        started = starting => started?,
        () = signals.stop() => return Ok(()),
    };
    daemon.observer = Some(Arc::new(|pipeline, event| {
        _ = output::line(format!("{pipeline}  {}", describe(event)))
    }));
    let ready = || {
        let option = if note.announce(&server.url) {
            String::new()
        } else {
            format!(" --nats-url {}", server.url)
        };
        let file = config.path().display();
        tracing::info!("ready; in another terminal: caddis -c {file}{option} publish SUBJECT FILE");
    };
    let result = daemon.run(&Connection::to(&server.url)?, &mut signals, ready).await;
    server.stop().await;
    result
}

fn describe(event: &Event) -> String {
    let name = |message: &Message| {
        let sequence = message.position.as_ref().map(|position| format!(" #{}", position.sequence));
        format!("{}{}", Line(&message.subject), sequence.unwrap_or_default())
    };
    let why = |failure: &Failure| {
        let code = if failure.code.is_empty() {
            String::new()
        } else {
            format!(" [{}]", Line(&failure.code))
        };
        format!("{}{code}: {}", failure.cause, Line(&failure.reason))
    };
    match event {
        Event::Published(write) => {
            format!("output  {} {}", write.subject, output::preview(&write.payload, 400))
        }
        Event::Handled(message) => {
            format!("ok      {} on attempt {}", name(message), message.attempt)
        }
        Event::Skipped(message) => format!("skipped {}, whose dedupe key is taken", name(message)),
        Event::Shed => "shed    a message".into(),
        Event::Vanished(ticket) => format!("gone    #{}", ticket.sequence),
        Event::Retrying { message, failure, delay } => {
            format!("retry   {} in {}; {}", name(message), text::duration(*delay), why(failure))
        }
        Event::DeadLettered { message, failure, sequence } => {
            format!("dead    {} is dead letter {sequence}; {}", name(message), why(failure))
        }
    }
}

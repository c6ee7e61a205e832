//! `caddis trace`

use std::io;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::progress::Meter;
use super::{Context, output};
use crate::config::StreamName;
use crate::model::text::{self, Line};
use crate::ops::dead_letters::parse_time;
use crate::ops::matching::Match;
use crate::ops::trace::{
    DEFAULT_MATCHES, MAX_MATCHES, Progress, Query, Report, Traced, Tracer, Wanted,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).args(["sequence", "matching"]))]
#[command(override_usage = "caddis trace [OPTIONS] <STREAM> <SEQ | --match <KEY=VALUE>>")]
pub struct Args {
    /// The stream that has the message
    #[arg(value_parser = |name: &str| StreamName::try_from(name.to_owned()))]
    stream: StreamName,
    /// The message's sequence in that stream
    #[arg(value_name = "SEQ", value_parser = parse_sequence)]
    sequence: Option<u64>,
    /// Search for the messages with this key, such as json:/id=1234, header:Tenant=north or subject:2=eu
    #[arg(long = "match", value_name = "KEY=VALUE")]
    matching: Option<Match>,
    /// Search only what was stored from this time on: how long ago (2h), a date or a time (UTC unless it has a zone)
    #[arg(long, value_name = "WHEN", value_parser = parse_time, conflicts_with = "sequence")]
    since: Option<Timestamp>,
    /// End the search after this many matches
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MATCHES, conflicts_with = "sequence")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_MATCHES)))]
    limit: u16,
    /// Print one JSON object for each message and pipeline
    #[arg(long)]
    json: bool,
}

fn parse_sequence(written: &str) -> Result<u64, &'static str> {
    let sequence = written.parse().ok().filter(|sequence| *sequence > 0);
    sequence.ok_or("write a sequence, from 1 on; to search by a key, put --match before it")
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let Args { stream, sequence, matching, since, limit, json } = args;
    let wanted = match matching {
        Some(matching) => Wanted::Matching { matching, since, limit },
        None => Wanted::Sequence(sequence.unwrap_or_default()),
    };
    let query = Query { stream, wanted };
    let (config, broker) = context.visit_with(context.load()?).await?;
    let (stop, mut interrupts) = (CancellationToken::new(), signal(SignalKind::interrupt())?);
    let report = {
        let meter = Meter::default();
        let watch = |Progress { stream, read, share }| {
            let read = text::count(text::grouped(read), "message");
            meter.show(
                "reading",
                format!("stream {}, {:.0}%, {read}", Line(&stream), share * 100.0),
            );
        };
        let tracer = Tracer { config: &config, broker: &broker, stop: &stop, watch: &watch };
        // The first Ctrl-C lets it delete its consumer and report. The second does not wait for that.
        let twice = async {
            interrupts.recv().await;
            stop.cancel();
            interrupts.recv().await;
        };
        tokio::select! {
            report = Box::pin(tracer.trace(&query)) => report?,
            () = twice => bail!("stopped"),
        }
    };
    if json {
        report.rows().try_for_each(|row| output::json(&row))?;
    } else {
        for (index, message) in report.matches().enumerate() {
            if index > 0 {
                output::line("")?;
            }
            show(&report, message)?;
        }
    }
    if report.messages.is_empty() && !report.is_stopped {
        eprintln!("No message matches. {}", report.extent());
    }
    report.notices.iter().for_each(|notice| eprintln!("Note: {}.", Line(notice)));
    ensure!(!report.is_stopped, "stopped before the end, so there may be more");
    ensure!(!report.has_failed, "the search failed before the end, so there may be more");
    Ok(())
}

/// Prints a message, under it each pipeline that reads it, and under that its outputs.
fn show(report: &Report, message: &Traced) -> io::Result<()> {
    let line = |level: usize, text: &str| {
        output::line(format!("{}{}", "  ".repeat(2 * message.depth + level), Line(text)))
    };
    line(0, &heading(message))?;
    if !message.preview.is_empty() {
        line(1, &message.preview)?;
    }
    if let Some(lack) = message.lack_of_steps() {
        line(1, lack)?;
    }
    for step in &message.steps {
        let letter = step.letter.as_ref().map(|it| {
            format!(", letter {}, {}", it.seq, text::failure(&it.cause, &it.code, &it.reason))
        });
        line(1, &format!("-> {}: {}{}", step.pipeline, step.state, letter.unwrap_or_default()))?;
        step.notes.iter().try_for_each(|note| line(2, &format!("({note})")))?;
        step.timers.iter().try_for_each(|timer| line(2, &timer.describe()))?;
        for output in report.outputs(step) {
            match output.is_match() {
                true => line(2, &format!("{}  (a match too)", heading(output)))?,
                false => show(report, output)?,
            }
        }
    }
    Ok(())
}

fn heading(message: &Traced) -> String {
    let mut parts = vec![format!("{} {}", message.stream, message.seq)];
    parts.extend(message.subject.clone());
    parts.extend(message.stored_at.map(|time| format!("{time:.3}")));
    parts.extend(message.is_gone.then(|| "(no longer in its stream)".into()));
    parts.join("  ")
}

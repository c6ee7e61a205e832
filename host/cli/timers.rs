//! `caddis timers`

use std::io::Write as _;

use anyhow::{bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde_json::json;

use super::output::{self, Rows};
use super::state::{ResetArgs, reset};
use super::{Context, examples};
use crate::config::ConfigError;
use crate::model::{Id, Timer, text};
use crate::ops::stores::timers::Found;
use crate::ops::stores::{StoreKind, Stores};
use crate::stored::timer::Scheduled;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the timers that have not fired yet, in the order in which they were set
    #[command(after_help = examples(&["timers list remind --limit 20", "timers list remind --key order-7 --json"]))]
    List(ListArgs),
    /// Cancel timers before they fire
    #[command(after_help = examples(&[
        "timers cancel remind --key order-7 --name unpaid",
        "timers cancel remind 5f0e3c1a9b7d4e2f8a6c0b1d3e5f7a9c",
    ]))]
    Cancel(CancelArgs),
    /// Delete all of a pipeline's timers, or let it start with none after its timer stream was lost
    #[command(after_help = examples(&["timers reset remind"]))]
    Reset(ResetArgs),
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// The pipeline's name in the config
    pipeline: String,
    /// List only this key's named timers and reminders
    #[arg(long, allow_negative_numbers = true)]
    key: Option<String>,
    /// List only timers with this name
    #[arg(long)]
    name: Option<String>,
    /// List at most this many timers
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Print one JSON object for each timer
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct CancelArgs {
    /// The pipeline's name in the config
    pipeline: String,
    /// The ids of the timers, as `timers list` shows them
    #[arg(value_name = "ID", value_parser = parse_id, required_unless_present = "key")]
    ids: Vec<Id>,
    /// Cancel all of this key's named timers and reminders
    #[arg(long, conflicts_with = "ids", allow_negative_numbers = true)]
    key: Option<String>,
    /// With --key, cancel only the timer with this name
    #[arg(long, requires = "key")]
    name: Option<String>,
    /// Has no effect, since this command never asks for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn parse_id(written: &str) -> Result<Id, &'static str> {
    written.parse().map_err(|_| "an id is 32 hex digits; for a key's timers, write --key KEY")
}

pub async fn run(context: &Context, command: Command) -> anyhow::Result<()> {
    let (name, key) = match &command {
        Command::List(args) => (&args.pipeline, &args.key),
        Command::Cancel(args) => (&args.pipeline, &args.key),
        Command::Reset(args) => (&args.pipeline, &None),
    };
    let (config, broker) = context.visit_with(context.load()?).await?;
    let stores = Stores::open(&config, &broker, name, StoreKind::Timers)?;
    if key.is_some() && !stores.pipeline.has_records() {
        let problem = format!("pipeline `{name}` has no order key, so its timers have no keys");
        bail!(ConfigError::plain(&problem, "leave out --key"));
    }
    match &command {
        Command::List(args) => list(stores, args).await,
        Command::Cancel(args) => cancel(stores, args).await,
        Command::Reset(args) => reset(stores, StoreKind::Timers, args).await,
    }
}

async fn list(stores: Stores<'_>, args: &ListArgs) -> anyhow::Result<()> {
    let mut rows = Rows::new(&["ID", "DUE", "IN", "KEY", "NAME", "SUBJECT", "PAYLOAD"]);
    let (mut out, mut shown, now) = (output::bulk(), 0, Timestamp::now());
    let mut timers = stores.timers(args.key.as_deref(), args.name.as_deref()).await?;
    while args.limit.is_none_or(|limit| shown < limit)
        && let Some(found) = timers.next().await?
    {
        shown += 1;
        match args.json {
            true => output::write_json(&mut out, &as_json(&found)),
            false => rows.push(row(found.scheduled, now)),
        }?;
    }
    if shown == 0 && !args.json {
        eprintln!("No timers found.");
    }
    Ok(out.flush().and_then(|()| rows.flush())?)
}

fn as_json(Found { scheduled: Scheduled { timer, key }, is_due }: &Found) -> serde_json::Value {
    json!({
        "id": timer.id.to_string(),
        "due": timer.due,
        "fired": is_due,
        "key": key,
        "name": timer.name,
        "reminder": timer.is_reminder(),
        "subject": timer.output.subject,
        "headers": timer.output.headers,
        "payload_base64": BASE64_STANDARD.encode(&timer.output.payload),
    })
}

fn row(Scheduled { timer, key }: Scheduled, now: Timestamp) -> Vec<String> {
    let Timer { id, due, name, output } = timer;
    let left = u64::try_from(due.duration_since(now).as_secs()).ok().filter(|left| *left > 0);
    let left = left.map(|left| text::duration(std::time::Duration::from_secs(left)).to_string());
    vec![
        id.to_string(),
        format!("{due:.0}"),
        left.unwrap_or("due".into()),
        key.unwrap_or("-".into()),
        name.unwrap_or("-".into()),
        if output.subject.is_empty() { "(reminder)".into() } else { output.subject },
        text::preview(&output.payload, 40),
    ]
}

async fn cancel(stores: Stores<'_>, args: &CancelArgs) -> anyhow::Result<()> {
    let (mut cancelled, mut missed) = (0, Vec::new());
    if let Some(key) = &args.key {
        let ids = stores.timers_of(key, args.name.as_deref()).await?;
        cancelled = stores.cancel(Some(key), &ids).await?;
        missed.extend((cancelled == 0).then(|| format!("key `{key}` has no such timer")));
    }
    for id in &args.ids {
        let count = match stores.timer(*id).await? {
            Some(scheduled) => stores.cancel(scheduled.key.as_deref(), &[*id]).await?,
            None => 0,
        };
        cancelled += count;
        missed.extend((count == 0).then(|| format!("timer {id} is unknown, or has fired")));
    }
    let said = format!("cancelled {}", text::count(cancelled, "timer"));
    output::report(args.json, &json!({ "cancelled": cancelled }), said)?;
    let name = stores.name;
    ensure!(missed.is_empty(), "{}; see `caddis timers list {name}`", missed.join(", "));
    Ok(())
}

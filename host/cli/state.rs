//! `caddis state`

use std::collections::HashSet;
use std::io::Write as _;
use std::path::PathBuf;

use anyhow::Context as _;
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::json;

use super::output::{self, Rows};
use super::{Context, backup, examples, input, prompt};
use crate::config::{ConfigError, Size};
use crate::model::text;
use crate::ops::stores::{Entry, StoreKind, Stores};
use crate::stored::record::Name;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a key's value, exactly as it is stored
    #[command(after_help = examples(&["state get balance acct-7", "state get balance acct-7 --json"]))]
    Get(KeyArgs),
    /// List the keys that have a value, the least recently changed first
    #[command(after_help = examples(&["state list balance --limit 20", "state list balance --prefix acct- --json"]))]
    List(ListArgs),
    /// Set a key's value
    #[command(after_help = examples(&["state set balance acct-7 1200", "state set balance acct-7 --file value.bin"]))]
    Set(SetArgs),
    /// Delete a key's value
    #[command(after_help = examples(&["state delete balance acct-7"]))]
    Delete(KeyArgs),
    /// Write all of a pipeline's state as JSON Lines
    #[command(after_help = examples(&["state export balance", "state export balance backup.jsonl"]))]
    Export(backup::ExportArgs),
    /// Set the keys that are in a file, and leave other keys as they are
    #[command(after_help = examples(&["state import balance backup.jsonl", "state import balance backup.jsonl --dry-run"]))]
    Import(backup::ImportArgs),
    /// Delete all of a pipeline's state, or let it start empty after its state stream was lost
    #[command(after_help = examples(&["state reset balance"]))]
    Reset(ResetArgs),
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The pipeline's name in the config
    pipeline: String,
    /// The key, such as acct-7, as the pipeline's `order` takes it from a message
    #[arg(allow_negative_numbers = true)]
    key: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct SetArgs {
    #[command(flatten)]
    which: KeyArgs,
    /// The value [default: standard input]
    #[arg(allow_negative_numbers = true)]
    value: Option<String>,
    /// Read the value from this file
    #[arg(long, conflicts_with = "value")]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// The pipeline's name in the config
    pipeline: String,
    /// List only keys that begin with this text
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
    /// List at most this many keys
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Print one JSON object for each key
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ResetArgs {
    /// The pipeline's name in the config
    pub pipeline: String,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, command: Command) -> anyhow::Result<()> {
    let name = match &command {
        Command::Get(args) | Command::Delete(args) => &args.pipeline,
        Command::List(args) => &args.pipeline,
        Command::Set(args) => &args.which.pipeline,
        Command::Export(args) => &args.pipeline,
        Command::Import(args) => &args.pipeline,
        Command::Reset(args) => &args.pipeline,
    };
    let (config, broker) = context.visit_with(context.load()?).await?;
    let stores = Stores::open(&config, &broker, name, StoreKind::State)?;
    match &command {
        Command::Get(args) => get(stores, args).await,
        Command::List(args) => list(stores, args).await,
        Command::Set(args) => {
            change(stores, &args.which, Some(read_value(stores, args).await?)).await
        }
        Command::Delete(args) => change(stores, args, None).await,
        Command::Export(args) => backup::export(stores, args).await,
        Command::Import(args) => backup::import(stores, args).await,
        Command::Reset(args) => reset(stores, StoreKind::State, args).await,
    }
}

async fn get(stores: Stores<'_>, KeyArgs { pipeline, key, json }: &KeyArgs) -> anyhow::Result<()> {
    let record = stores.record(key).await?.unwrap_or_default();
    let value = record.value_at(Timestamp::now(), stores.ttl()).with_context(|| {
        format!(
            "key `{key}` has no value; `caddis state list {pipeline}` shows the keys that have one"
        )
    })?;
    Ok(if *json { output::json(&Entry::new(&record, Some(value))) } else { output::bytes(value) }?)
}

async fn list(stores: Stores<'_>, args: &ListArgs) -> anyhow::Result<()> {
    let (mut walk, now) = (stores.walk().await?, Timestamp::now());
    let mut rows = Rows::new(&["KEY", "SET", "BYTES", "VALUE"]);
    let (mut out, mut shown) = (output::bulk(), HashSet::new());
    while args.limit.is_none_or(|limit| shown.len() < limit)
        && let Some((name, record)) = walk.next().await?
    {
        let (Name::Key(id), Some(value)) = (name, record.value_at(now, stores.ttl())) else {
            continue;
        };
        if !record.key.starts_with(args.prefix.as_deref().unwrap_or("")) || !shown.insert(id) {
            continue;
        }
        if args.json {
            output::write_json(&mut out, &Entry::new(&record, Some(value)))?;
            continue;
        }
        let set_at = Timestamp::from_millisecond(record.set_at_ms).unwrap_or_default();
        let (key, bytes) = (record.key.to_string(), value.len().to_string());
        rows.push(vec![key, format!("{set_at:.0}"), bytes, text::preview(value, 60)])?;
    }
    walk.close().await;
    if shown.is_empty() && !args.json {
        eprintln!("No keys found.");
    }
    Ok(out.flush().and_then(|()| rows.flush())?)
}

async fn read_value(stores: Stores<'_>, args: &SetArgs) -> anyhow::Result<Bytes> {
    if let Some(value) = &args.value {
        return Ok(value.clone().into());
    }
    let most = stores.pipeline.state.unwrap_or_default().max_value;
    let value = input::read_whole(input::open(args.file.clone()).await?, most.0 as usize).await?;
    let problem = format!("the value is over the {most} that `state.max_value` allows");
    Ok(value.ok_or_else(|| ConfigError::plain(&problem, ""))?)
}

async fn change(stores: Stores<'_>, args: &KeyArgs, value: Option<Bytes>) -> anyhow::Result<()> {
    let (key, size) = (text::Line(&args.key), value.as_ref().map(|it| Size(it.len() as u64)));
    let had_value = stores.set(&args.key, value).await?;
    let said = match size {
        Some(size) => format!("set `{key}` to a value of {size}"),
        None if had_value => format!("deleted the value of `{key}`"),
        None => format!("`{key}` had no value"),
    };
    Ok(output::report(args.json, &json!({ "key": args.key, "had_value": had_value }), said)?)
}

pub async fn reset(stores: Stores<'_>, kind: StoreKind, args: &ResetArgs) -> anyhow::Result<()> {
    let (name, stream) = (stores.name, kind.stream(&stores.config.namespace, stores.name));
    let held = stores.broker.stream(&stream).await?.map_or(0, |it| it.state.messages);
    let what = text::count(held, if kind == StoreKind::State { "record" } else { "timer" });
    if !args.yes {
        prompt::ask(&format!("delete {what} and leave `{name}` with no {kind}"))?;
    }
    stores.reset(kind).await?;
    let said = format!("deleted {what}; `{name}` continues with no {kind}");
    Ok(output::report(args.json, &json!({ "deleted": held }), said)?)
}

//! `caddis dlq replay` and `caddis dlq drop`

use std::collections::BTreeMap;
use std::io::{self, IsTerminal as _};
use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use futures_util::future::OptionFuture;
use serde_json::json;
use tokio::io::AsyncReadExt as _;

use super::filters::Choice;
use super::{Letters, follow};
use crate::cli::input;
use crate::cli::outcome::Outcome;
use crate::cli::output::report;
use crate::cli::prompt::{ask, bar};
use crate::config::{ConfigError, Rate};
use crate::letter_store::{Detail, ReadError};
use crate::model::Blocker;
use crate::model::text::{self, Line};
use crate::ops::dead_letters::Listing;
use crate::ops::export::Archive;
use crate::ops::replay::{Deed, Hitch, Run, hitches};
use crate::ops::results::Listener;

#[derive(clap::Args)]
struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Do not ask
    #[arg(short, long, help_heading = None)]
    yes: bool,
    /// Only count them
    #[arg(long, help_heading = None)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long, help_heading = None)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// The pace, such as 100/s or 20/min
    #[arg(long, value_parser = Rate::parse_or_per_second)]
    rate: Option<Rate>,
    /// Wait for the replays, report how they ended, and exit 1 unless all went well
    #[arg(long)]
    wait: bool,
    /// A corrected payload, for one SEQ; - reads standard input
    #[arg(long, value_name = "FILE")]
    payload: Option<PathBuf>,
    #[command(flatten)]
    common: Args,
}

#[derive(clap::Args)]
pub struct DropArgs {
    /// Add each letter to this file, as `export` writes it, and sync that before the letter is deleted
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    #[command(flatten)]
    common: Args,
}

pub async fn drop(
    letters: Letters<'_>,
    DropArgs { export, common: args }: DropArgs,
) -> anyhow::Result<()> {
    // One that is named can be dropped even if it cannot be read, but then not saved.
    let (mut damaged, store) = (Vec::new(), letters.store);
    for sequence in args.choice.sequences.iter().filter(|_| export.is_none()) {
        if let Err(ReadError::Unreadable(..) | ReadError::PartsGone(_)) =
            store.get(*sequence, Detail::Summary).await
        {
            damaged.push(*sequence);
        }
    }
    let Some(mut agreed) = agree(letters, &args, &Deed::Drop, damaged.len() as u64).await? else {
        return Ok(());
    };
    let mut archive = export.as_deref().map(open_archive).transpose()?;
    let (mut run, mut dropped) = (Run::default(), 0);
    for sequence in damaged {
        dropped += u64::from(store.delete(sequence).await?);
    }
    let bar = agreed.bar("dropped");
    let progress = move |done| bar.set_position(done);
    let result = run.drop(&mut agreed.listing, archive.as_mut(), progress).await;
    check_end(&run, result, "dropped")?;
    dropped += run.total();
    report(
        args.json,
        &json!({ "dropped": dropped }),
        format!("dropped {}", text::count(dropped, "dead letter")),
    )?;
    fail_if_passed_over(&run)
}

fn open_archive(path: &std::path::Path) -> Result<Archive, ConfigError> {
    Archive::open(path).map_err(|error| {
        let problem = format!("cannot export to {}: {error}", path.display());
        ConfigError::plain(&problem, "name another file; nothing was dropped")
    })
}

pub async fn replay(
    letters: Letters<'_>,
    ReplayArgs { rate, wait, payload, common: args }: ReplayArgs,
) -> anyhow::Result<()> {
    let payload = payload.map(|path| read_payload(path, letters, &args));
    let payload = OptionFuture::from(payload).await.transpose()?;
    let deed = Deed::Replay { rate, payload };
    let Some(mut agreed) = agree(letters, &args, &deed, 0).await? else { return Ok(()) };
    let (mut run, store, bar) = (Run::default(), letters.store, agreed.bar("replayed"));
    let listener = if wait { Some(Listener::start(store, &run, None).await?) } else { None };
    let progress = move |done| bar.set_position(done);
    let result = run.carry_out(&mut agreed.listing, &deed, progress).await;
    check_end(&run, result, "replayed")?;
    let summary = format!("replayed {}", text::count(run.total(), "dead letter"));
    let outcome = Outcome { noun: "replay", field: "replayed", summary, is_json: args.json };
    let results = outcome.wait(store, &run, listener).await?;
    outcome.show(&run, results)?;
    fail_if_passed_over(&run)
}

async fn read_payload(
    path: PathBuf,
    letters: Letters<'_>,
    args: &Args,
) -> Result<bytes::Bytes, ConfigError> {
    if args.choice.sequences.len() != 1 {
        return Err(ConfigError::plain("--payload corrects one message", "name exactly one SEQ"));
    }
    let (mut payload, most) = (Vec::new(), letters.store.broker.max_payload());
    let input = input::open(Some(path.clone())).await?;
    let reading = input.take(most as u64 + 1).read_to_end(&mut payload).await;
    match reading {
        Err(error) => {
            Err(ConfigError::plain(&format!("cannot read {}: {error}", path.display()), ""))
        }
        Ok(size) if size > most => Err(ConfigError::plain(
            &format!("{} is over the {most} bytes that the broker takes", path.display()),
            "",
        )),
        Ok(_) => Ok(payload.into()),
    }
}

struct Agreed<'a> {
    listing: Listing<'a>,
    /// Zero if nobody would have seen it.
    count: u64,
}

impl Agreed<'_> {
    fn bar(&self, verb: &str) -> indicatif::ProgressBar {
        bar(self.count, &format!("{verb} {{pos}} of {{len}} {{wide_bar}} {{eta}} left"))
    }
}

/// Counts and asks, unless told not to. `None` means that there is nothing more to do.
async fn agree<'a>(
    letters: Letters<'a>,
    args: &Args,
    deed: &Deed,
    also: u64,
) -> anyhow::Result<Option<Agreed<'a>>> {
    let listing = args.choice.select(letters).await?;
    let is_paced = matches!(deed, Deed::Replay { rate: Some(_), .. });
    if args.yes && !args.dry_run && !is_paced && !io::stderr().is_terminal() {
        return Ok(Some(Agreed { listing, count: 0 }));
    }
    let (mut counting, mut counts) = (listing.again(), BTreeMap::<String, u64>::new());
    let bar = follow(&mut counting);
    while let Some((_, letter)) = counting.next(Detail::Summary).await? {
        *counts.entry(letter.pipeline).or_default() += 1;
    }
    std::mem::drop(bar);
    let (count, verb) = (counts.values().sum::<u64>(), deed.verb());
    let shares: Vec<String> =
        counts.iter().map(|(name, count)| format!("{count} of `{name}`")).collect();
    let what = text::count(count + also, "dead letter")
        + &match counts.keys().next() {
            Some(name) if counts.len() == 1 => format!(" of `{name}`"),
            Some(_) => format!(" ({})", shares.join(", ")),
            None => String::new(),
        };
    if args.dry_run || (count + also == 0 && !args.yes) {
        report(args.json, &json!({ "selected": count + also }), format!("would {verb} {what}"))?;
        return Ok(None);
    }
    if is_paced {
        for (hitch, why) in hitches(letters.store, &counts).await? {
            ensure!(
                hitch != Hitch::Paused,
                "{why}, so its replays would pile up and then run all at once; resume it first"
            );
            eprintln!("Note: {}; only a second's worth of replays will wait for it.", Line(&why));
        }
    }
    if !args.yes {
        ask(&format!("{verb} {what}"))?;
    }
    Ok(Some(Agreed { listing, count }))
}

fn check_end(run: &Run, result: Result<(), Blocker>, verb: &str) -> anyhow::Result<()> {
    if run.taken > 0 {
        let taken = text::count(run.taken, "dead letter");
        eprintln!("Note: another replay or drop took {taken} first.");
    }
    result.with_context(|| {
        format!(
            "{verb} {}, then stopped; it is safe to run this again",
            text::count(run.total(), "dead letter")
        )
    })
}

fn fail_if_passed_over(run: &Run) -> anyhow::Result<()> {
    ensure!(run.passed_over == 0, "passed over {}", text::count(run.passed_over, "dead letter"));
    Ok(())
}

//! `caddis dlq replay` and `caddis dlq drop`

use std::collections::BTreeMap;
use std::io::{self, IsTerminal as _};
use std::path::PathBuf;

use anyhow::{Context as _, bail, ensure};
use serde_json::json;

use super::filters::Choice;
use super::{Letters, progress};
use crate::cli::output;
use crate::config::{ConfigError, Rate};
use crate::dead_letter::{Detail, ReadError};
use crate::model::State;
use crate::model::text::{self, Line};
use crate::ops::dead_letters::Listing;
use crate::ops::replay::{Deed, Run};

#[derive(clap::Args)]
pub struct Args {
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
    #[arg(long, value_parser = parse_rate)]
    rate: Option<Rate>,
    /// Wait for the replays, and report how many succeeded
    #[arg(long)]
    wait: bool,
    /// A corrected payload, for one SEQ
    #[arg(long, value_name = "FILE")]
    payload: Option<PathBuf>,
    #[command(flatten)]
    common: Args,
}

fn parse_rate(written: &str) -> Result<Rate, String> {
    Rate::parse(&if written.contains('/') { written.into() } else { format!("{written}/s") })
}

pub async fn drop(letters: Letters<'_>, args: Args) -> anyhow::Result<()> {
    // One that is named can be dropped even if it cannot be read.
    let (mut damaged, store) = (Vec::new(), letters.store);
    for sequence in &args.choice.sequences {
        if let Err(ReadError::Unreadable(..) | ReadError::PartsGone(_)) =
            store.get(*sequence, Detail::Summary).await
        {
            damaged.push(*sequence);
        }
    }
    let Some(mut listing) = agree(letters, &args, "drop", damaged.len() as u64).await? else {
        return Ok(());
    };
    for sequence in &damaged {
        store.drop(*sequence, None).await?;
    }
    let run = carry_out(&mut listing, &Deed::Drop, "dropped").await?;
    let dropped = run.total() + damaged.len() as u64;
    report(
        args.json,
        &json!({ "dropped": dropped }),
        format!("dropped {}", text::count(dropped, "dead letter")),
    )?;
    fail_if_passed_over(&run)
}

pub async fn replay(
    letters: Letters<'_>,
    ReplayArgs { rate, wait, payload, common: args }: ReplayArgs,
) -> anyhow::Result<()> {
    let payload = payload.map(|path| read_payload(&path, letters, &args)).transpose()?;
    let Some(mut listing) = agree(letters, &args, "replay", 0).await? else { return Ok(()) };
    let run = carry_out(&mut listing, &Deed::Replay { rate, payload }, "replayed").await?;
    let (replayed, mut hosts) =
        (run.total(), letters.store.broker.gather_status(&letters.config.namespace).await?);
    let mut will_run = true;
    for pipeline in run.done.keys() {
        let why = match hosts.remove(pipeline).unwrap_or_default() {
            hosts if hosts.is_empty() => "no running host has",
            hosts if hosts.iter().all(|host| host.state == State::Paused) => "someone has paused",
            _ => continue,
        };
        eprintln!(
            "Note: {why} pipeline `{}`, so its replays are stored and wait for it.",
            Line(pipeline)
        );
        will_run = false;
    }
    let summary = format!("replayed {}", text::count(replayed, "dead letter"));
    if !(wait && will_run) {
        report(args.json, &json!({ "replayed": replayed }), summary)?;
        ensure!(!wait, "there is nothing to wait for until the pipeline runs");
        return fail_if_passed_over(&run);
    }
    let failed = run
        .failures(letters.store, listing.range.1)
        .await
        .with_context(|| format!("{summary}, but cannot wait"))?;
    let succeeded = replayed.saturating_sub(failed);
    let outcome = json!({ "replayed": replayed, "succeeded": succeeded, "failed": failed });
    report(
        args.json,
        &outcome,
        format!("{summary}: {succeeded} succeeded, {failed} failed again"),
    )?;
    fail_if_passed_over(&run)
}

fn read_payload(
    path: &std::path::Path,
    letters: Letters<'_>,
    args: &Args,
) -> Result<bytes::Bytes, ConfigError> {
    if args.choice.sequences.len() != 1 {
        return Err(ConfigError::plain("--payload corrects one message", "name exactly one SEQ"));
    }
    let (mut payload, most) = (Vec::new(), letters.store.broker.max_payload());
    let reading = std::fs::File::open(path).and_then(|file| {
        io::Read::read_to_end(&mut io::Read::take(file, most as u64 + 1), &mut payload)
    });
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

/// Counts and asks, unless told not to. `None` means that there is nothing more to do.
async fn agree<'a>(
    letters: Letters<'a>,
    args: &Args,
    verb: &str,
    also: u64,
) -> anyhow::Result<Option<Listing<'a>>> {
    let listing = args.choice.select(letters).await?;
    if args.yes && !args.dry_run {
        return Ok(Some(listing));
    }
    let (mut counting, mut counts) = (listing.clone(), BTreeMap::<String, u64>::new());
    let reached = progress(&counting, "counting");
    while let Some((sequence, letter)) = counting.next(Detail::Summary).await? {
        *counts.entry(letter.pipeline).or_default() += 1;
        reached(sequence);
    }
    std::mem::drop(reached);
    let total = counts.values().sum::<u64>() + also;
    let shares: Vec<String> =
        counts.iter().map(|(pipeline, count)| format!("{count} of `{}`", Line(pipeline))).collect();
    let what = text::count(total, "dead letter")
        + &if shares.is_empty() { String::new() } else { format!(" ({})", shares.join(", ")) };
    if args.dry_run || total == 0 {
        report(args.json, &json!({ "selected": total }), format!("would {verb} {what}"))?;
        return Ok(None);
    }
    if !io::stdin().is_terminal() {
        bail!(ConfigError::plain(
            &format!("this would {verb} {what}, and there is no terminal to ask on"),
            "add --yes to go ahead"
        ));
    }
    eprint!("This will {verb} {what}. Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
    Ok(Some(listing))
}

async fn carry_out(
    listing: &mut Listing<'_>,
    deed: &Deed,
    verb: &'static str,
) -> anyhow::Result<Run> {
    let (mut run, reached) = (Run::default(), progress(listing, verb));
    let result = run.carry_out(listing, deed, reached).await;
    result.with_context(|| {
        format!(
            "{verb} {}, then stopped; it is safe to run this again",
            text::count(run.total(), "dead letter")
        )
    })?;
    Ok(run)
}

fn report(as_json: bool, json: &serde_json::Value, text: String) -> io::Result<()> {
    if as_json { output::json(json) } else { output::line(text) }
}

fn fail_if_passed_over(run: &Run) -> anyhow::Result<()> {
    ensure!(run.passed_over == 0, "passed over {}", text::count(run.passed_over, "dead letter"));
    Ok(())
}

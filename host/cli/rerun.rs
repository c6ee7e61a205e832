//! `caddis rerun`

use anyhow::Context as _;
use serde_json::json;

use super::outcome::Outcome;
use super::progress::Meter;
use super::prompt::ask;
use super::{Context, output};
use crate::config::{Filter, Rate};
use crate::letter_store::Store;
use crate::model::text;
use crate::ops::rerun::{Rerun, Selection, When};
use crate::ops::results::Listener;

#[derive(clap::Args)]
pub struct Args {
    /// The pipeline's name in the config
    pipeline: String,
    /// Select messages stored at or after this time: how long ago (2h), a date or a time (UTC
    /// unless it has a zone)
    #[arg(long, value_name = "WHEN", value_parser = When::parse)]
    since: When,
    /// Select only messages stored before this time [default: now]
    #[arg(long, value_name = "WHEN", value_parser = When::parse)]
    until: Option<When>,
    /// Select only messages whose subject matches this filter; it may have wildcards
    #[arg(long, value_parser = |filter: &str| Filter::try_from(filter.to_owned()))]
    subject: Option<Filter>,
    /// Send the messages no faster than this, such as 100/s or 20/min
    #[arg(long, value_parser = Rate::parse_or_per_second)]
    rate: Option<Rate>,
    /// Wait until the messages have run, report the results, and exit with 1 if any failed
    #[arg(long)]
    wait: bool,
    /// Count the selected messages, and run none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let Args { pipeline, since, until, subject, rate, wait, dry_run, yes, json } = args;
    let (config, broker) = context.visit_with(context.load()?).await?;
    let store = Store { broker: &broker, namespace: &config.namespace };
    let mut rerun =
        Rerun::plan(store, &config, &pipeline, &Selection { since, until, subject }).await?;
    if let Some(at) = rerun.stopped_at {
        eprintln!("Note: this continues the rerun that stopped at {at:.0}.");
    }
    let range @ (first, last) = rerun.range();
    let percent = |at: u64| at.saturating_sub(first) * 100 / (last.saturating_sub(first) + 1);
    if dry_run || !yes {
        let meter = Meter::default();
        let count =
            rerun.count(move |at| meter.show("counting", format!("{}%", percent(at)))).await?;
        let deed = format!("run {} through `{pipeline}` again", text::count(count, "message"));
        if dry_run || count == 0 && rerun.stopped_at.is_none() {
            return Ok(output::report(
                json,
                &json!({ "selected": count }),
                format!("would {deed}"),
            )?);
        }
        ask(&deed)?;
    }
    let listener =
        if wait { Some(Listener::start(store, &rerun.run, Some(range)).await?) } else { None };
    let meter = Meter::default();
    let progress = move |count, at| meter.show("queueing", format!("{count}, {}%", percent(at)));
    let result = rerun.carry_out(rate, progress).await;
    let summary = format!("queued {} for `{pipeline}`", text::count(rerun.run.total(), "message"));
    result.with_context(|| {
        format!("{summary}, then stopped; run the same command again to continue from there")
    })?;
    let outcome = Outcome { noun: "rerun", field: "queued", summary, is_json: json };
    if wait && rerun.stopped_at.is_some() {
        rerun.outlast_queue().await?;
    }
    let results = outcome.wait(store, &rerun.run, listener).await?;
    rerun.finish().await?;
    outcome.show(&rerun.run, results)
}

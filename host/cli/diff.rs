//! `caddis diff`

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use serde_json::json;

use super::{Context, output};
use crate::broker::{Broker, Buckets, Records};
use crate::config::{ConfigError, Mode, Size};
use crate::daemon::Loader;
use crate::letter_store::{Detail, Store};
use crate::model::Message;
use crate::model::text::{self, Line};
use crate::ops::dead_letters::{Listing, Selection};
use crate::ops::recent::Recent;
use crate::rehearse::compare::{Comparison, Costs, Totals};
use crate::rehearse::{Keys, Snapshot, as_received};
use crate::stored::timer::Fired;

const MAX_SHOWN_MESSAGES: u64 = 20;
/// Of state and timers. Then they start again.
const MAX_CARRIED_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The pipeline's name in the config; its live version, or else its `handler`, is the old
    /// version
    pipeline: String,
    /// The new version of the handler
    #[arg(value_name = "NEW.wasm")]
    new: PathBuf,
    /// Compare on the pipeline's dead letters, oldest first, in place of its latest messages
    #[arg(long)]
    dlq: bool,
    /// Compare at most this many messages
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
    /// Start each key with no value, in place of the one that is stored
    #[arg(long)]
    empty_state: bool,
    /// Exit with 1 if anything differs, or if too few messages could be compared
    #[arg(long)]
    exit_code: bool,
    /// With --exit-code, the percentage of messages that must be compared in full; a comparison
    /// stops where the handler sends a request
    #[arg(long, value_name = "PERCENT", default_value = "50", requires = "exit_code", value_parser = clap::value_parser!(u64).range(..=100))]
    min_compared: u64,
    /// Print one JSON object for each message that differs, and then the totals
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    let (name, pipeline) = (&args.pipeline, config.pipeline(&args.pipeline)?);
    if pipeline.mode == Mode::Core && !args.dlq {
        bail!(ConfigError::plain(
            "a core pipeline has no stored messages",
            "compare on its dead letters, with --dlq"
        ));
    }
    let (mut loader, secrets) = (Loader::new(config.clone())?, config.guest_config(name)?);
    loader.use_live(&broker, name).await?;
    let mut old = loader.stage(name, secrets.clone(), None).await?;
    let mut new = loader.stage(name, secrets, Some(&args.new)).await?;
    if old.plan.handler.digest == new.plan.handler.digest {
        eprintln!(
            "Note: {} is the pipeline's own handler, so any difference comes from the handler \
             behaving differently between runs.",
            args.new.display()
        );
    }
    let hosts = broker.gather_status(&config.namespace).await?.remove(name).unwrap_or_default();
    let mut running = hosts.into_iter().filter_map(|host| host.handler_digest);
    if let Some(other) = running.find(|digest| *digest != old.plan.handler.digest) {
        eprintln!(
            "Note: a host runs handler {:.12}, which is not the old version in this comparison.",
            Line(&other).to_string()
        );
    }
    old.sizes = broker.size_limits(&pipeline.allow.publish).await;
    new.sizes = old.sizes.clone();
    let records = Records::new(broker.clone(), &config.namespace, name);
    let is_stored = pipeline.has_records()
        && !args.empty_state
        && broker.stream(&records.stream).await?.is_some();
    if pipeline.state.is_some() {
        let start = if is_stored { "the state that is stored now" } else { "no state" };
        eprintln!(
            "Note: each key starts with {start}, and its later messages see the value that the \
             old version left. Nothing is stored."
        );
    }
    if pipeline.has_databases() {
        eprintln!("Note: statements run on the databases as they are now, and are rolled back.");
    }
    let mut run = Run {
        comparison: Comparison::new(old, new, Keys::new(&config.namespace, name, pipeline)),
        records: is_stored.then_some(records),
        has_clock: pipeline.has_state_or_timers(),
        reminders_left: if args.dlq { 0 } else { args.limit },
        broker: &broker,
        args: &args,
    };
    if args.dlq {
        let store = Store { broker: &broker, namespace: &config.namespace };
        let selection = Selection {
            pipeline: Some(name.clone()),
            limit: Some(args.limit.into()),
            ..Selection::default()
        };
        let mut listing = Listing::new(store, selection).await?;
        while let Some((sequence, letter)) = listing.next(Detail::Whole).await? {
            run.message(sequence, as_received(pipeline, letter.message())).await?;
        }
    } else {
        let mut recent = Recent::find(&broker, name, pipeline, args.limit as usize).await?;
        while let Some(stored) = recent.next().await? {
            let (sequence, message) = (stored.sequence, stored.into_message(&pipeline.stream, 1));
            run.message(sequence, message).await?;
        }
    }
    let totals = run.comparison.totals;
    if args.json { output::json(&totals) } else { show(&totals) }?;
    if args.exit_code { judge(&totals, args.min_compared) } else { Ok(()) }
}

fn judge(totals: &Totals, min_percent: u64) -> anyhow::Result<()> {
    let (compared, all) = (totals.compared(), totals.compared() + totals.not_compared);
    ensure!(all > 0, "nothing was compared");
    ensure!(compared == totals.same, "the versions differ");
    ensure!(
        100 * compared >= min_percent * all,
        "only {compared} of {} could be compared to the end, which is under {min_percent}%; a \
         comparison stops at the handler's first request, so test the rest with `caddis test`, \
         and lower --min-compared",
        text::count(all, "message")
    );
    Ok(())
}

struct Run<'a> {
    comparison: Comparison<'a>,
    records: Option<Records>,
    /// Whether the handlers' clock stands at the time when each message was stored.
    has_clock: bool,
    reminders_left: u32,
    broker: &'a Broker,
    args: &'a Args,
}

impl Run<'_> {
    /// First runs the reminders that were due when it was stored.
    async fn message(&mut self, sequence: u64, message: Message) -> anyhow::Result<()> {
        // A timer that could not be published never came to a handler.
        if Fired::of(&message).is_some_and(|fired| fired.output().is_some()) {
            return Ok(());
        }
        let now = message.position.as_ref().map_or_else(Timestamp::now, |it| it.stored_at());
        while let Some(fired) = self.comparison.keys.fire(now) {
            if fired.timer.is_reminder() && self.reminders_left > 0 {
                self.reminders_left -= 1;
                let reminder = self.comparison.keys.remind(&fired, 1, fired.timer.due);
                let key = Line(fired.key.as_deref().unwrap_or_default());
                let title = format!("reminder for key {key}, before message {sequence}");
                self.compare(sequence, title, reminder, fired.timer.due).await?;
            }
        }
        let kind = if self.args.dlq { "dead letter" } else { "message" };
        let title = format!("{kind} {sequence} on {}", Line(&message.subject));
        self.compare(sequence, title, message, now).await
    }

    async fn compare(
        &mut self,
        sequence: u64,
        title: String,
        message: Message,
        now: Timestamp,
    ) -> anyhow::Result<()> {
        let comparison = &mut self.comparison;
        if comparison.keys.intake > MAX_CARRIED_BYTES {
            eprintln!(
                "Note: the comparison has no more memory for state and timers, so it forgets \
                 their changes so far."
            );
            comparison.keys.clear();
        }
        if let Some(records) = &self.records {
            comparison.keys.load(&message, records, now).await?;
        }
        let (subject, buckets) =
            (message.subject.clone(), Snapshot::of(Buckets::bulk(self.broker.clone())));
        let changes =
            comparison.add(sequence, message, buckets, self.has_clock.then_some(now)).await?;
        if changes.is_empty() {
            return Ok(());
        }
        if self.args.json {
            output::json(&json!({ "seq": sequence, "subject": subject, "changes": changes }))?;
        } else if comparison.totals.compared() - comparison.totals.same <= MAX_SHOWN_MESSAGES {
            output::line(title)?;
            output::changes(&changes, ["old", "new"])?;
        }
        Ok(())
    }
}

fn show(totals: &Totals) -> io::Result<()> {
    let Totals { same, changed_verdicts, changed_outputs, not_compared, old, new, .. } = totals;
    let compared = totals.compared();
    if compared + not_compared == 0 {
        return output::line("There is no stored message to compare on.");
    }
    if let more @ 1.. = (compared - same).saturating_sub(MAX_SHOWN_MESSAGES) {
        output::line(format!("{more} more differ; --json lists all"))?;
    }
    output::line(format!(
        "{}: {same} the same, {changed_verdicts} with another verdict, {changed_outputs} with other outputs, {not_compared} not compared",
        text::count(compared + not_compared, "message")
    ))?;
    if let Some((sequence, why)) = &totals.not_compared_sample {
        output::line(format!(
            "For example, number {sequence} was not compared to its end: {}.",
            Line(why)
        ))?;
    }
    if compared == 0 {
        return Ok(());
    }
    let row = |name: &str, costs: &Costs| {
        let time = Duration::from_secs_f64(costs.total_seconds / compared as f64);
        let memory = Size(costs.most_memory_bytes as u64);
        [
            name.into(),
            text::grouped(costs.total_fuel / compared),
            format!("{time:.1?}"),
            memory.to_string(),
        ]
    };
    output::line("")?;
    output::table(
        &["", "MEAN FUEL", "MEAN TIME", "MOST MEMORY"],
        [row("old", old), row("new", new)],
    )
}

//! `caddis invoke`

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::{Context, input, output};
use crate::broker::Buckets;
use crate::config::{Config, ConfigError, Mode, Pipeline, Retry, Size};
use crate::daemon::Loader;
use crate::flow::{Backoff, Verdict};
use crate::letter_store::{Detail, Store};
use crate::model::text::{self, Line};
use crate::model::{Header, Http, Message, SizeLimits};
use crate::rehearse::{Canned, Performance, Snapshot, as_received, sample};

const SHOWN_PAYLOAD_BYTES: usize = 4_000;

#[derive(clap::Args)]
pub struct Args {
    /// The component; with --dlq, the default is the pipeline's own
    #[arg(value_name = "HANDLER.wasm", required_unless_present = "dlq")]
    handler: Option<PathBuf>,
    /// The payload, byte for byte; standard input if it is left out or `-`
    file: Option<PathBuf>,
    /// Run this dead letter's message, under its pipeline's limits and config
    #[arg(long, value_name = "SEQ", conflicts_with_all = ["file", "pipeline", "subject", "headers", "attempt"])]
    dlq: Option<u64>,
    /// Use this pipeline's limits, config and grants [default: the one with this handler]
    #[arg(long)]
    pipeline: Option<String>,
    /// [default: one that the pipeline reads]
    #[arg(long, value_parser = input::parse_subject)]
    subject: Option<String>,
    /// A header; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME:VALUE", value_parser = input::parse_header)]
    headers: Vec<Header>,
    /// The attempt that the handler sees
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: u32,
    /// Really send the handler's HTTP requests
    #[arg(long)]
    http: bool,
    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,
}

/// A message, and the world that it runs in.
struct Scene {
    config: Arc<Config>,
    pipeline: String,
    message: Message,
    buckets: Snapshot,
    sizes: SizeLimits,
    /// The digest of the handler that a dead letter failed in.
    failed_in: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let Scene { config, pipeline, message, buckets, sizes, failed_in } = match args.dlq {
        Some(sequence) => of_dead_letter(context, sequence).await?,
        None => of_file(context, &args).await?,
    };
    let loader = Loader::new(config.clone())?;
    let mut stage =
        loader.stage(&pipeline, config.guest_config(&pipeline)?, args.handler.as_deref()).await?;
    stage.sizes = sizes;
    let handler = &stage.plan.handler;
    if let Some(digest) = failed_in.filter(|digest| *digest != handler.digest) {
        eprintln!(
            "Note: it failed in handler {:.12}, and this is {:.12}.",
            Line(&digest).to_string(),
            handler.digest
        );
    }
    let (canned, attempt) = (Arc::new(Canned::default()), message.attempt);
    let http: Arc<dyn Http> = if args.http { loader.http.clone() } else { canned.clone() };
    let performance = stage.perform(Arc::new(message), Arc::new(buckets), http).await?;
    let unsent = canned.take_record().unanswered;
    let unsent = unsent.map(|request| handler.settings.config.mask.head(request.to_string(), 300));
    let verdict = match &unsent {
        // What the handler did next follows from an outage that is not real.
        Some(request) => ("stopped", format!("none: it stopped at a request, {request}")),
        None => verdict(config.pipeline(&pipeline)?, &performance, attempt),
    };
    if args.json {
        output::json(&to_json(&performance, verdict.0, unsent.as_deref()))?;
    } else {
        show(&performance, &verdict.1)?;
    }
    ensure!(unsent.is_none(), "it stopped at a request, which was not sent; --http sends requests");
    ensure!(performance.failure.is_none(), "the handler did not succeed");
    Ok(())
}

async fn of_dead_letter(context: &Context, sequence: u64) -> anyhow::Result<Scene> {
    let (config, broker) = context.visit().await?;
    let store = Store { broker: &broker, namespace: &config.namespace };
    let letter = store.get(sequence, Detail::Whole).await?.with_context(|| {
        format!("there is no dead letter {sequence}; `caddis dlq list` shows those there are")
    })?;
    ensure!(!letter.subject.is_empty(), "dead letter {sequence} holds no message");
    let pipeline = config.pipeline(&letter.pipeline)?;
    Ok(Scene {
        message: as_received(pipeline, letter.message()),
        sizes: broker.size_limits(&pipeline.allow.publish).await,
        buckets: Snapshot::of(Buckets::bulk(broker)),
        pipeline: letter.pipeline,
        failed_in: Some(letter.handler_digest),
        config,
    })
}

async fn of_file(context: &Context, args: &Args) -> anyhow::Result<Scene> {
    let file =
        (context.has_file() || args.pipeline.is_some()).then(|| context.load()).transpose()?;
    let name = match (&args.pipeline, file.as_ref().zip(args.handler.as_deref())) {
        (None, Some((config, handler))) => pipeline_of(config, handler)?,
        (named, _) => named.clone(),
    };
    let (config, name) = match file.zip(name) {
        Some(found) => found,
        None => {
            eprintln!(
                "Note: no pipeline has this handler, so it gets default limits and no config."
            );
            (Config::permissive("invoke")?, "invoke".into())
        }
    };
    let (pipeline, sizes) = (config.pipeline(&name)?, SizeLimits::default());
    let payload = input::read_whole(input::open(args.file.clone()).await?, 64 << 20).await?;
    let payload = payload.context("the payload is over the 64 MiB that any broker takes")?;
    let subject = args.subject.clone().unwrap_or_else(|| config.sample_subject(pipeline));
    let message = sample(pipeline, &subject, args.headers.clone(), payload, args.attempt);
    let (config, buckets) = (Arc::new(config), Snapshot::default());
    Ok(Scene { config, pipeline: name, message, buckets, sizes, failed_in: None })
}

/// The pipeline with this very file, or else with one of the same name.
fn pipeline_of(config: &Config, handler: &Path) -> Result<Option<String>, anyhow::Error> {
    let those = |is_it: &dyn Fn(&Path) -> bool| -> Vec<&str> {
        let found = config
            .pipelines
            .iter()
            .filter(|(_, pipeline)| is_it(&config.locate(&pipeline.handler)));
        found.map(|(name, _)| &**name).collect()
    };
    let mut names = those(&|path| {
        path.canonicalize().is_ok_and(|path| handler.canonicalize().is_ok_and(|it| it == path))
    });
    if names.is_empty() {
        names = those(&|path| path.file_name() == handler.file_name());
    }
    if names.len() > 1 {
        let problem = format!("several pipelines have this handler: {}", names.join(", "));
        bail!(ConfigError::plain(&problem, "choose one with --pipeline"));
    }
    Ok(names.pop().map(String::from))
}

/// What a host would do, as a word and as a phrase.
fn verdict(pipeline: &Pipeline, performance: &Performance, attempt: u32) -> (&'static str, String) {
    let Some(failure) = &performance.failure else { return ("ack", "ack".into()) };
    let mut backoff = Backoff::new(Retry { jitter: 0.0, ..pipeline.retry.clone() }, 0);
    match backoff.verdict(failure, attempt) {
        _ if performance.is_unavailable && pipeline.mode != Mode::Core => {
            ("pause", "pause, and spend no attempt".into())
        }
        Verdict::Retry(delay) if pipeline.has_retries() => {
            ("retry", format!("retry in about {}", text::duration(delay)))
        }
        _ => ("dead-letter", "dead-letter".into()),
    }
}

fn show(performance: &Performance, verdict: &str) -> io::Result<()> {
    let row = |label: &str, text: &str| output::line(format!("{label:<8} {}", Line(text)));
    for line in &performance.log {
        row("log", &format!("{}: {}", line.level, line.text))?;
    }
    for ((bucket, key), value) in &performance.kv_writes {
        let value = value
            .as_ref()
            .map_or("(deleted)".into(), |value| text::preview(value, SHOWN_PAYLOAD_BYTES));
        row("kv", &format!("{bucket} {key} {value}"))?;
    }
    for output in &performance.outputs {
        row(
            "output",
            &format!("{} {}", output.subject, text::preview(&output.payload, SHOWN_PAYLOAD_BYTES)),
        )?;
        output
            .headers
            .iter()
            .try_for_each(|Header { name, value }| row("", &format!("{name}: {value}")))?;
    }
    row("outcome", &performance.describe())?;
    let backtrace = performance.failure.iter().flat_map(|failure| failure.backtrace.lines());
    backtrace.into_iter().try_for_each(|line| row("", line))?;
    row("verdict", verdict)?;
    let Performance { cost, time, .. } = performance;
    let (fuel, memory) = (text::grouped(cost.fuel), Size(cost.memory_bytes as u64));
    row("used", &format!("{fuel} fuel, {memory} of memory, {time:.1?}"))
}

fn to_json(performance: &Performance, verdict: &str, unsent: Option<&str>) -> Value {
    let outputs = performance.outputs.iter().map(|output| {
        json!({
            "subject": output.subject,
            "headers": output.headers,
            "payload": str::from_utf8(&output.payload).ok(),
            "payload_base64": BASE64_STANDARD.encode(&output.payload),
        })
    });
    let kv_writes = performance.kv_writes.iter().map(|((bucket, key), value)| {
        json!({ "bucket": bucket, "key": key, "value_base64": value.as_ref().map(|value| BASE64_STANDARD.encode(value)) })
    });
    let failure = performance.failure.as_ref();
    json!({
        "outcome": performance.ending(),
        "verdict": verdict,
        "stopped_at": unsent,
        "code": failure.map(|failure| &failure.code),
        "reason": failure.map(|failure| &failure.reason),
        "backtrace": failure.map(|failure| &failure.backtrace),
        "outputs": outputs.collect::<Value>(),
        "kv_writes": kv_writes.collect::<Value>(),
        "logs": performance.log,
        "fuel": performance.cost.fuel,
        "memory_bytes": performance.cost.memory_bytes,
        "seconds": performance.time.as_secs_f64(),
    })
}

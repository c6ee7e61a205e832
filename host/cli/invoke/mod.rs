//! `caddis invoke`

mod report;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use bytes::Bytes;
use jiff::Timestamp;

use super::{Context, input, output};
use crate::broker::{Asker, Buckets, Records};
use crate::config::cases::Moment;
use crate::config::{Config, ConfigError};
use crate::daemon::Loader;
use crate::letter_store::{Detail, Store};
use crate::model::text::Line;
use crate::model::{Header, Message, SizeLimits};
use crate::rehearse::sql::Sql;
use crate::rehearse::{Canned, Keys, Sample, Snapshot, World, as_received};
use crate::stored::timer::{Fired, Scheduled};
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The handler to run; with --dlq or --pipeline, the default is the one that the pipeline runs
    #[arg(value_name = "HANDLER.wasm", required_unless_present_any = ["dlq", "pipeline"])]
    handler: Option<PathBuf>,
    /// The file that holds the payload, or - for standard input [default: standard input]
    file: Option<PathBuf>,
    /// Run the message of this dead letter, with its pipeline's limits and config
    #[arg(long, value_name = "SEQ", conflicts_with_all = ["file", "pipeline", "subject", "headers", "attempt", "reminder"])]
    dlq: Option<u64>,
    /// Use this pipeline's `limits`, `config` and `allow` [default: the pipeline that has this
    /// handler]
    #[arg(long)]
    pipeline: Option<String>,
    /// The message's subject [default: one that the pipeline reads]
    #[arg(long, value_parser = input::parse_subject)]
    subject: Option<String>,
    /// A header of the message; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME:VALUE", value_parser = input::parse_header)]
    headers: Vec<Header>,
    /// The attempt number that the handler sees
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: u32,
    /// The stored value that the handler finds for the message's key [default: none, or with --dlq
    /// the real one]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    state: Option<String>,
    /// Like --state, but read the value from this file
    #[arg(long, value_name = "FILE", conflicts_with = "state")]
    state_file: Option<PathBuf>,
    /// Fix the handler's clock at this time, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_hyphen_values = true)]
    now: Option<Moment>,
    /// Give the payload to the handler as a reminder that is due now, for this order key
    #[arg(long, value_name = "KEY", conflicts_with = "subject")]
    reminder: Option<String>,
    /// The reminder's name
    #[arg(long, value_name = "NAME", requires = "reminder")]
    timer_name: Option<String>,
    /// Really send the handler's HTTP requests
    #[arg(long)]
    http: bool,
    /// Really send the handler's requests to NATS services
    #[arg(long)]
    requests: bool,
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
    records: Option<Records>,
    sizes: SizeLimits,
    /// The digest of the handler that a dead letter failed in.
    failed_in: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let real = Timestamp::now();
    let clock = args.now.map(|now| now.at(real));
    let now = clock.unwrap_or(real);
    let Scene { config, pipeline, message, buckets, records, sizes, failed_in } = match args.dlq {
        Some(sequence) => of_dead_letter(context, sequence).await?,
        None => of_file(context, &args, now).await?,
    };
    let settings = config.pipeline(&pipeline)?;
    let mut keys = Keys::new(&config.namespace, &pipeline, settings);
    if let Some(records) = &records {
        keys.load(&message, records, now).await?;
    }
    if let Some(value) = given_state(&args).await? {
        let problem = format!("pipeline `{pipeline}` has no state");
        ensure!(settings.state.is_some(), ConfigError::plain(&problem, "give it `state = true`"));
        if let Some(key) = keys.key_of(&message) {
            keys.put(&key, Some(value), now);
        }
    }
    let message = Arc::new(keys.prepare(message, now));
    let mut loader = Loader::new(config.clone())?;
    if settings.deploy && args.handler.is_none() {
        loader.use_live(&context.visit().await?.1, &pipeline).await?;
    }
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
    let canned = Arc::new(Canned::default());
    let mut world = World::new(Arc::new(buckets), canned.clone(), clock);
    if args.http {
        world.http = loader.http.clone();
    }
    if args.requests {
        world.requests = Arc::new(Asker::new(context.visit().await?.1));
    }
    world.sql = Sql::real(&stage.plan.pools);
    let began = clock.unwrap_or_else(Timestamp::now);
    let performance = stage.perform(message.clone(), &world).await?;
    let unsent = canned.take_record().unanswered;
    let flag = if unsent.as_ref().is_some_and(|it| it.is_http) { "http" } else { "requests" };
    let unsent = unsent.map(|request| handler.settings.config.mask.head(request.name, 300));
    let report = Report {
        performance: &performance,
        kv_writes: world.kv_writes(),
        statements: world.sql.end().await,
        mask: &handler.settings.config.mask,
        key: message.state.as_ref().map_or("", |state| &state.key),
        began,
        delay: performance.delay(settings, message.attempt),
        unsent: unsent.as_deref(),
    };
    if args.json { output::json(&report.to_json()) } else { report.show() }?;
    ensure!(
        unsent.is_none(),
        "it stopped at a request, which was not sent; --{flag} sends requests"
    );
    ensure!(performance.failure.is_none(), "the handler did not succeed");
    Ok(())
}

async fn given_state(args: &Args) -> anyhow::Result<Option<Bytes>> {
    let Some(file) = &args.state_file else { return Ok(args.state.clone().map(Bytes::from)) };
    let value = input::read_whole(input::open(Some(file.clone())).await?, 64 << 20).await?;
    value.context("the file of --state-file is over 64 MiB").map(Some)
}

async fn of_dead_letter(context: &Context, sequence: u64) -> anyhow::Result<Scene> {
    let (config, broker) = context.visit().await?;
    let store = Store { broker: &broker, namespace: &config.namespace };
    let letter = store.get(sequence, Detail::Whole).await?.with_context(|| {
        format!("there is no dead letter {sequence}; `caddis dlq list` shows the ones that exist")
    })?;
    let (pipeline, message) = (config.pipeline(&letter.pipeline)?, letter.message());
    let is_reminder = Fired::of(&message).is_some_and(|fired| fired.output().is_none());
    ensure!(is_reminder || !letter.subject.is_empty(), "dead letter {sequence} holds no message");
    let records = Records::new(broker.clone(), &config.namespace, &letter.pipeline);
    let is_stored = pipeline.has_records() && broker.stream(&records.stream).await?.is_some();
    Ok(Scene {
        message: as_received(pipeline, message),
        records: is_stored.then_some(records),
        sizes: broker.size_limits(&pipeline.allow.publish).await,
        buckets: Snapshot::of(Buckets::bulk(broker)),
        pipeline: letter.pipeline,
        failed_in: Some(letter.handler_digest),
        config,
    })
}

async fn of_file(context: &Context, args: &Args, now: Timestamp) -> anyhow::Result<Scene> {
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
    let payload =
        payload.context("the payload is over 64 MiB, which is more than any broker takes")?;
    let (headers, attempt) = (args.headers.clone(), args.attempt);
    let message = if let Some(key) = &args.reminder {
        let problem = format!("pipeline `{name}` gets no reminders");
        let error = ConfigError::plain(&problem, "give it `timers = true` and an order key");
        ensure!(pipeline.timers.is_some() && pipeline.has_records(), error);
        let keys = Keys::new(&config.namespace, &name, pipeline);
        let timer = keys.make_up(args.timer_name.clone(), now, String::new(), headers, payload);
        keys.remind(&Scheduled { timer, key: Some(key.clone()) }, attempt, now)
    } else {
        let subject = &args.subject.clone().unwrap_or_else(|| config.sample_subject(pipeline));
        Sample { subject, headers, payload, attempt, sequence: 1, stored_at: now }
            .received_by(pipeline)
    };
    let (config, buckets) = (Arc::new(config), Snapshot::default());
    Ok(Scene { config, pipeline: name, message, buckets, records: None, sizes, failed_in: None })
}

/// The pipeline with this very file, or else with one of the same name.
fn pipeline_of(config: &Config, handler: &Path) -> Result<Option<String>, anyhow::Error> {
    let those = |is_it: &dyn Fn(&Path) -> bool| -> Vec<&str> {
        let found = config
            .pipelines
            .iter()
            .filter(|(_, pipeline)| config.handler_file(pipeline).is_some_and(|it| is_it(&it)));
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

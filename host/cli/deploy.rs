//! `caddis deploy`, `promote`, `rollback` and `versions`

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use bytes::Bytes;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::progress::Meter;
use super::{Context, input, output};
use crate::broker::deploy_inbox;
use crate::config::{ConfigError, Name, Size};
use crate::model::{Namespace, text};
use crate::ops::deploy::{Deployer, Ended, Progress, Release};
use crate::ops::registry::{self, Reference};
use crate::sandbox;
use crate::stored::versions::{MAX_COMPONENT_BYTES, MAX_TEXT_BYTES, Standing, Trial, Version};

#[derive(clap::Args)]
pub struct Target {
    /// The pipeline's name in the hosts' config
    #[arg(value_parser = |name: &str| Name::try_from(name.to_owned()))]
    pipeline: Name,
    /// The `namespace` in the hosts' config [default: the one in your config, or `caddis`]
    #[arg(long, env = "CADDIS_NAMESPACE", value_parser = |name: &str| Namespace::try_from(name.to_owned()))]
    namespace: Option<Namespace>,
    /// Print one JSON object for each version
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The new handler: a .wasm file, - for standard input, or an oci:// reference
    source: String,
    /// Refuse the handler unless it has this SHA-256 digest
    #[arg(long, value_name = "SHA256", value_parser = parse_digest)]
    digest: Option<String>,
    /// A note to keep with this version, such as its commit
    #[arg(long, value_name = "TEXT", value_parser = parse_text)]
    note: Option<String>,
    #[command(flatten)]
    author: Author,
    /// Try the new version on this percentage of the messages first; Caddis then promotes it or
    /// rolls it back
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    canary: Option<u8>,
    /// How long the canary runs
    #[arg(long = "for", value_name = "DURATION", default_value = "5m", requires = "canary", value_parser = humantime::parse_duration)]
    lasts: Duration,
    /// Allow a canary in a pipeline with `state`; you confirm that each version can read the values
    /// that the other writes
    #[arg(long, requires = "canary")]
    state_compatible: bool,
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    #[command(flatten)]
    target: Target,
    /// The digest of the version to go back to, or its first digits [default: the previous version]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    digest: Option<String>,
    #[command(flatten)]
    author: Author,
}

#[derive(clap::Args)]
struct Author {
    /// The name to record as the author of this change [default: user@machine]
    #[arg(long, value_name = "NAME", value_parser = parse_text)]
    by: Option<String>,
}

/// The command exits with 3.
#[derive(Debug, thiserror::Error)]
#[error("the canary was rolled back: {0}")]
pub struct RolledBack(String);

fn parse_text(text: &str) -> Result<String, String> {
    let too_long = || format!("it may have at most {MAX_TEXT_BYTES} bytes");
    (text.len() <= MAX_TEXT_BYTES).then(|| text.into()).ok_or_else(too_long)
}

fn parse_digest(text: &str) -> Result<String, &'static str> {
    let digest = hex::decode(text.trim_start_matches("sha256:")).ok().filter(|it| it.len() == 32);
    digest.map(hex::encode).ok_or("give all 64 digits, as `sha256sum` prints them")
}

fn parse_percent(text: &str) -> Result<u8, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|it| (1..=100).contains(it));
    percent.ok_or("write a whole percentage from 1 to 100, such as 10")
}

impl Author {
    fn name(&self) -> String {
        self.by.clone().unwrap_or_else(|| {
            let machine = gethostname::gethostname().to_string_lossy().into_owned();
            std::env::var("USER").map_or(machine.clone(), |user| format!("{user}@{machine}"))
        })
    }
}

impl Target {
    async fn deployer(&self, context: &Context) -> anyhow::Result<Deployer> {
        let mut config = context.load_for_visit()?;
        config.namespace = self.namespace.clone().unwrap_or(config.namespace);
        let inbox = deploy_inbox(&config.namespace, &self.pipeline);
        let (config, broker) = context.visit_with_inbox(config, Some(inbox)).await?;
        Ok(Deployer::new(&broker, &config.namespace, &self.pipeline))
    }

    fn show(&self, Ended { version, standing, hosts }: &Ended) -> anyhow::Result<()> {
        let (digest, pipeline) = (&version.component.digest, &self.pipeline);
        let mut object = to_json(*standing, version);
        object["hosts"] = json!(hosts);
        let hosts = text::count(hosts, "host");
        let words = match standing {
            Standing::RolledBack => format!("rolled back {digest:.12} of `{pipeline}` on {hosts}"),
            _ => format!("{digest:.12} of `{pipeline}` is {standing} on {hosts}"),
        };
        Ok(output::report(self.json, &object, words)?)
    }
}

pub async fn deploy(context: &Context, args: Args) -> anyhow::Result<()> {
    let Args { target, source, state_compatible: is_state_compatible, lasts, .. } = &args;
    let trial = args.canary.map(|percent| Trial {
        percent,
        lasts: *lasts,
        is_state_compatible: *is_state_compatible,
    });
    let wasm = read_source(source).await?;
    if let Err((problem, help)) = sandbox::check_whole(&wasm) {
        bail!(ConfigError::plain(&format!("{source} {problem}"), help));
    }
    if let Some(expected) = &args.digest {
        let digest = hex::encode(Sha256::digest(&wasm));
        let problem = format!("{source} has the digest {digest}, which differs from --digest");
        ensure!(
            digest == *expected,
            ConfigError::plain(&problem, "it was altered or is another build; fetch it again")
        );
    }
    let (by, note) = (&args.author.name(), args.note.as_deref().unwrap_or_default());
    let mut deployer = target.deployer(context).await?;
    let ended = deployer.deploy(Release { wasm: &wasm, by, note, trial }, &watcher()).await?;
    target.show(&ended)?;
    ended.version.rolled_back.map_or(Ok(()), |reason| Err(RolledBack(reason).into()))
}

async fn read_source(source: &str) -> anyhow::Result<Bytes> {
    if source.starts_with(registry::SCHEME) {
        return pull(source).await;
    }
    let file = input::open(Some(source.into())).await?;
    let wasm = input::read_whole(file, MAX_COMPONENT_BYTES as usize).await?;
    wasm.with_context(|| format!("{source} is larger than {}", Size(MAX_COMPONENT_BYTES)))
}

async fn pull(source: &str) -> anyhow::Result<Bytes> {
    let reference = Reference::parse(source).map_err(|problem| {
        ConfigError::plain(
            &format!("the reference is not valid: {problem}"),
            "write oci://REGISTRY/REPOSITORY:TAG or oci://REGISTRY/REPOSITORY@sha256:DIGEST",
        )
    })?;
    let meter = Meter::default();
    let show = |received, bytes| meter.show("pulling", share(received, bytes));
    registry::pull(&reference, show).await.with_context(|| format!("cannot pull {source}"))
}

fn share(done: u64, bytes: u64) -> String {
    format!("{}% of {}", done * 100 / bytes.max(1), Size(bytes))
}

pub async fn promote(context: &Context, target: Target) -> anyhow::Result<()> {
    let ended = target.deployer(context).await?.promote(&watcher()).await?;
    target.show(&ended)
}

pub async fn roll_back(context: &Context, args: RollbackArgs) -> anyhow::Result<()> {
    let (mut deployer, by) = (args.target.deployer(context).await?, args.author.name());
    let ended = deployer.roll_back(args.digest.as_deref(), &by, &watcher()).await?;
    args.target.show(&ended)
}

pub async fn versions(context: &Context, target: Target) -> anyhow::Result<()> {
    let record = target.deployer(context).await?.record().await?;
    if let Err(lost) = record.to_run() {
        eprintln!("Note: {lost}.");
    }
    if target.json {
        let mut objects = record.versions().map(|(standing, it)| to_json(standing, it));
        return Ok(objects.try_for_each(|object| output::json(&object))?);
    }
    if record.versions().next().is_none() {
        return Ok(output::line(format!("nothing is deployed to `{}`", target.pipeline))?);
    }
    let rows = record.versions().map(|(standing, version)| {
        let Version { component, deployed_at, by, note, rolled_back, .. } = version;
        let reason = rolled_back.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
        [
            format!("{:.12}", component.digest),
            standing.to_string(),
            format!("{deployed_at:.0}"),
            by.clone(),
            format!("{note}{reason}").trim().into(),
        ]
    });
    Ok(output::table(&["DIGEST", "STATE", "DEPLOYED", "BY", "NOTE"], rows)?)
}

fn to_json(standing: Standing, version: &Version) -> Value {
    json!({
        "digest": version.component.digest,
        "state": standing,
        "deployed_at": version.deployed_at,
        "by": version.by,
        "note": version.note,
        "bytes": version.component.bytes,
        "reason": version.rolled_back,
    })
}

fn watcher() -> impl Fn(Progress) + Sync {
    let meter = Meter::default();
    move |progress| match progress {
        Progress::Uploading { sent, bytes } => meter.show("uploading", share(sent, bytes)),
        Progress::Loading { ready, hosts } => {
            meter.show("loading", format!("{ready} of {} ready", text::count(hosts, "host")))
        }
        Progress::Switching { ready, hosts } => {
            meter.show("switching", format!("{ready} of {} done", text::count(hosts, "host")))
        }
        Progress::Canary { percent, left } => {
            let left = text::duration(Duration::from_secs(left.as_secs()));
            meter.show("canary", format!("{percent}% of messages, {left} left"))
        }
    }
}

//! `caddis check`

use std::io;
use std::sync::Arc;

use anyhow::bail;
use serde_json::json;

use super::context::connect;
use super::{Context, output};
use crate::broker::deploy_permissions;
use crate::broker::provision::{Needs, Permissions};
use crate::config::{Config, ConfigError, GuestConfig};
use crate::daemon::Loader;
use crate::execute::Purpose;
use crate::model::text::{self, Line};
use crate::model::{Blocker, BlockerKind};
use crate::ops::check::{Finding, Level, Survey};
use crate::ops::{cron, databases, webhooks};

#[derive(clap::Args)]
pub struct Args {
    /// Check only the config and the handlers, without connecting to the broker or to databases
    #[arg(long)]
    offline: bool,
    /// Print one JSON object for each finding
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let config = Arc::new(context.load()?);
    config.require_work()?;
    for error in config.check_addresses()?.into_iter().chain(config.admin_token().err()) {
        show(&Level::Warning.says(error.summary()), args.json)?;
    }
    config.warnings().into_iter().try_for_each(|it| show(&Level::Warning.says(it), args.json))?;
    check_handlers(&config, &args).await?;
    cron::next_ticks(&config).try_for_each(|finding| show(&finding, args.json))?;
    webhooks::findings(&config).iter().try_for_each(|finding| show(finding, args.json))?;

    let mut survey = Survey::new(config.clone());
    let asked = if args.offline { Ok(()) } else { ask_broker(&config, &mut survey).await };
    survey.find_loops();
    if !args.offline {
        survey.findings.extend(databases::check(&config).await);
    }
    survey.findings.iter().try_for_each(|finding| show(finding, args.json))?;
    if !config.provision {
        show_needs(&survey.needs()?, args.json)?;
    }
    for (name, _) in config.pipelines.iter().filter(|(_, pipeline)| pipeline.deploy) {
        show_deployer(name, &deploy_permissions(&config.namespace, name), args.json)?;
    }
    asked?;
    if let errors @ 1.. =
        survey.findings.iter().filter(|finding| finding.level == Level::Error).count()
    {
        bail!(ConfigError::plain(
            &format!("{} has {}", config.path().display(), text::count(errors, "problem")),
            ""
        ));
    }
    Ok(show(&Level::Ok.says(format!("{} is valid", config.path().display())), args.json)?)
}

async fn check_handlers(config: &Arc<Config>, args: &Args) -> anyhow::Result<()> {
    let (mut loader, json) = (Loader::new(config.clone())?, args.json);
    let mut mistakes = Vec::new();
    // What is wrong with the broker is said later.
    let broker = match !args.offline && config.pipelines.values().any(|it| it.deploy) {
        true => connect(&config.connection()?).await.ok(),
        false => None,
    };
    for (name, pipeline) in &config.pipelines {
        // A check often runs where the secrets are not.
        if let Err(error) = config.guest_config(name) {
            show(&Level::Warning.says(error.summary()), json)?;
        }
        let is_live = match &broker {
            Some(broker) => loader.use_live(broker, name).await,
            None => Ok(false),
        };
        let is_live = match is_live {
            Ok(is_live) => is_live,
            Err(error) => {
                let problem = format!("pipeline `{name}`: {error:#}");
                match error.downcast_ref::<Blocker>().map(|blocker| blocker.kind) {
                    Some(BlockerKind::Handler) => mistakes.push(ConfigError::plain(&problem, "")),
                    _ => show(&Level::Warning.says(problem), json)?,
                }
                continue;
            }
        };
        if !is_live && pipeline.handler.is_none() {
            let state =
                if broker.is_some() { "waits for its first deploy" } else { "takes deploys" };
            show(&Level::Ok.says(format!("pipeline `{name}` {state}")), json)?;
            continue;
        }
        let kind = if is_live { "live version" } else { "handler" };
        match loader.load_with(name, GuestConfig::default(), Purpose::Production).await {
            Ok(plan) => show(
                &Level::Ok
                    .says(format!("pipeline `{name}` has {kind} {}", &plan.handler.digest[..12])),
                json,
            )?,
            Err(mistake) => mistakes.push(mistake),
        }
    }
    ConfigError::join(mistakes).map_or(Ok(()), |mistakes| Err(mistakes.into()))
}

async fn ask_broker(config: &Config, survey: &mut Survey) -> anyhow::Result<()> {
    let connection = config.connection()?;
    let broker = connect(&connection).await?;
    survey.findings.push(Level::Ok.says(format!(
        "the broker at {} is nats-server {}",
        broker.describe(),
        broker.version()
    )));
    survey.ask(&broker).await?;
    Ok(survey.check_permissions(&broker).await?)
}

fn show(finding: &Finding, json: bool) -> io::Result<()> {
    if json {
        return output::json(finding);
    }
    output::line(format!(
        "{}: {}",
        json!(finding.level).as_str().unwrap_or_default(),
        Line(&finding.message)
    ))
}

fn show_needs(needs: &Needs, json: bool) -> io::Result<()> {
    if json {
        return output::json(&json!({ "needs": needs }));
    }
    output::line(
        "\nWith provision = false, an administrator provides these.\n\nStreams, for `nats stream add --config FILE`:",
    )?;
    needs.streams.iter().try_for_each(|stream| output::line(format!("  {stream}")))?;
    output::line("\nConsumers, for `nats consumer add STREAM --config FILE`:")?;
    needs
        .consumers
        .iter()
        .try_for_each(|need| output::line(format!("  {}: {}", need.stream, need.config)))?;
    output::line("\nPermissions, for the user in the server's config:")?;
    show_permissions(&needs.permissions)
}

fn show_deployer(pipeline: &str, permissions: &Permissions, json: bool) -> io::Result<()> {
    if json {
        let deployer = json!({ "pipeline": pipeline, "permissions": permissions });
        return output::json(&json!({ "deployer": deployer }));
    }
    output::line(format!("\nA user with these can deploy to `{pipeline}`, and do nothing else:"))?;
    show_permissions(permissions)
}

fn show_permissions(permissions: &Permissions) -> io::Result<()> {
    output::line("  permissions: {")?;
    for (verb, subjects) in
        [("publish", &permissions.publish), ("subscribe", &permissions.subscribe)]
    {
        output::line(format!("    {verb}: ["))?;
        subjects
            .iter()
            .try_for_each(|subject| output::line(format!("      {}", json!(subject))))?;
        output::line("    ]")?;
    }
    output::line("  }\n")
}

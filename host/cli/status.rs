//! `caddis status`

use super::{Context, output};
use crate::model::text::Line;
use crate::ops::status::status;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object for each pipeline
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    config.require_pipelines()?;
    let statuses = status(&config, &broker).await?;
    if args.json {
        return Ok(statuses.iter().try_for_each(output::json)?);
    }
    let known = |count: Option<u64>| count.map_or("-".into(), |count| count.to_string());
    let rows = statuses.iter().map(|s| {
        [
            s.pipeline.clone(),
            s.state.to_string(),
            known(s.backlog),
            known(s.unacked),
            s.dead.to_string(),
            s.hosts.len().to_string(),
        ]
    });
    output::table(["PIPELINE", "STATE", "BACKLOG", "UNACKED", "DEAD", "HOSTS"], rows)?;
    for status in statuses.iter().filter(|status| !status.detail.is_empty()) {
        output::line(format!("\n{}: {}", status.pipeline, Line(&status.detail)))?;
    }

    let hosts =
        statuses.iter().flat_map(|status| status.hosts.iter().map(move |host| (status, host)));
    let rows = hosts.map(|(status, host)| {
        let digest = host.handler_digest.as_deref().unwrap_or("-").chars().take(12).collect();
        let blocker =
            host.blocker.as_ref().map(|blocker| crate::model::text::clip(&blocker.detail, 60));
        [
            status.pipeline.clone(),
            host.host.clone(),
            host.state.to_string(),
            host.held.to_string(),
            digest,
            blocker.unwrap_or_default(),
        ]
    });
    let rows: Vec<_> = rows.collect();
    if !rows.is_empty() {
        output::line("")?;
        output::table(["PIPELINE", "HOST", "STATE", "HELD", "HANDLER", "BLOCKER"], rows)?;
    }
    Ok(())
}

//! `caddis pause` and `caddis resume`

use super::{Context, output};
use crate::model::text;
use crate::ops::pause::set_paused;

#[derive(clap::Args)]
pub struct Args {
    /// Its name in the config
    pipeline: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(
    context: &Context,
    Args { pipeline, json }: Args,
    is_paused: bool,
) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    let hosts = set_paused(&config, &broker, &pipeline, is_paused).await?;
    if json {
        return Ok(output::json(
            &serde_json::json!({ "pipeline": pipeline, "paused": is_paused, "hosts": hosts }),
        )?);
    }
    let verb = if is_paused { "paused" } else { "resumed" };
    Ok(output::line(format!("{verb} `{pipeline}`, which runs on {}", text::count(hosts, "host")))?)
}

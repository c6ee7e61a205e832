//! `caddis pause` and `caddis resume`

use super::{Context, output};
use crate::model::text;
use crate::ops::pause::{set_key_paused, set_paused};

#[derive(clap::Args)]
pub struct Args {
    /// The pipeline's name in the config
    pipeline: String,
    /// Only this key; the pipeline needs `per_key`
    #[arg(long)]
    key: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(
    context: &Context,
    Args { pipeline, key, json }: Args,
    is_paused: bool,
) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    let hosts = match &key {
        Some(key) => set_key_paused(&config, &broker, &pipeline, key, is_paused).await?,
        None => set_paused(&config, &broker, &pipeline, is_paused).await?,
    };
    if json {
        let mut result =
            serde_json::json!({ "pipeline": pipeline, "paused": is_paused, "hosts": hosts });
        key.into_iter().for_each(|key| result["key"] = key.into());
        return Ok(output::json(&result)?);
    }
    let verb = if is_paused { "paused" } else { "resumed" };
    let key = key.map(|key| format!("key `{}` of ", text::Line(&key))).unwrap_or_default();
    let hosts = text::count(hosts, "host");
    Ok(output::line(format!("{verb} {key}`{pipeline}`, which runs on {hosts}"))?)
}

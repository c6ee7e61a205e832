//! `caddis dlq`

mod filters;
mod list;
mod show;

use super::Context;
use crate::dead_letter::Store;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, oldest first
    List(list::Args),
    /// Show one dead letter's whole story, or its payload
    Show(show::Args),
}

pub async fn run(context: &Context, command: Command) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    let store = Store { broker: &broker, namespace: &config.namespace };
    match command {
        Command::List(args) => list::run(store, args).await,
        Command::Show(args) => show::run(store, args).await,
    }
}

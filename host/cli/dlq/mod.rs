//! `caddis dlq`

mod change;
mod export;
mod filters;
mod list;
mod show;
mod summary;

use std::sync::Arc;

use indicatif::ProgressBar;

use super::prompt::bar;
use super::{Context, examples};
use crate::config::Config;
use crate::letter_store::Store;
use crate::ops::dead_letters::{Listing, Selection};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Count dead letters by pipeline, cause and code
    #[command(after_help = examples(&["dlq summary", "dlq summary --pipeline price --since 2h"]))]
    Summary(summary::Args),
    /// List dead letters, oldest first
    #[command(after_help = examples(&["dlq list --limit 20", "dlq list --code bad-currency --json"]))]
    List(list::Args),
    /// Show one dead letter's whole story, or its payload
    #[command(after_help = examples(&["dlq show 42", "dlq show 42 --payload"]))]
    Show(show::Args),
    /// Send dead letters back to the pipeline that they failed in
    #[command(after_help = examples(&["dlq replay 42 --wait", "dlq replay --all --code bad-currency --rate 100/s"]))]
    Replay(change::ReplayArgs),
    /// Delete dead letters for good
    #[command(after_help = examples(&["dlq drop 42 43", "dlq drop --all --until 30d --export old.jsonl"]))]
    Drop(change::DropArgs),
    /// Write dead letters, whole, as JSON Lines
    #[command(after_help = examples(&["dlq export --all --pipeline price"]))]
    Export(export::Args),
}

/// What each of the commands works on.
#[derive(Clone, Copy)]
struct Letters<'a> {
    config: &'a Config,
    store: Store<'a>,
}

pub async fn run(context: &Context, command: Command) -> anyhow::Result<()> {
    let (config, broker) = context.visit().await?;
    let letters =
        Letters { config: &config, store: Store { broker: &broker, namespace: &config.namespace } };
    match command {
        Command::Summary(args) => summary::run(letters, args).await,
        Command::List(args) => list::run(letters, args).await,
        Command::Show(args) => show::run(letters.store, args).await,
        Command::Replay(args) => change::replay(letters, args).await,
        Command::Drop(args) => change::drop(letters, args).await,
        Command::Export(args) => export::run(letters, args).await,
    }
}

impl<'a> Letters<'a> {
    async fn select(self, mut selection: Selection) -> anyhow::Result<Listing<'a>> {
        // A pipeline that has left the file may still have letters; otherwise the name is a slip.
        if let Some(name) = &selection.pipeline
            && !self.config.pipelines.is_empty()
            && !self.store.counts().await?.contains_key(name)
        {
            self.config.pipeline(name)?;
        }
        selection.content.matching = selection.content.matching.map(|it| it.within(self.config));
        Ok(Listing::new(self.store, selection).await?)
    }
}

/// Shows how far through the stream a listing is.
fn follow(listing: &mut Listing<'_>) -> ProgressBar {
    let (first, last) = listing.range;
    let bar = bar(last.saturating_sub(first), "reading {wide_bar} {percent}%, {eta} left");
    let shown = bar.downgrade();
    listing.on_progress = Arc::new(move |sequence| {
        shown.upgrade().iter().for_each(|bar| bar.set_position(sequence.saturating_sub(first)));
    });
    bar
}

//! `caddis dlq`

mod change;
mod export;
mod filters;
mod list;
mod show;
mod summary;

use indicatif::{ProgressBar, ProgressStyle};

use super::Context;
use crate::config::Config;
use crate::dead_letter::Store;
use crate::ops::dead_letters::{Listing, Selection};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Count dead letters by pipeline, cause and code
    Summary(summary::Args),
    /// List dead letters, oldest first
    List(list::Args),
    /// Show one dead letter's whole story, or its payload
    Show(show::Args),
    /// Send dead letters back to the pipeline that they failed in
    Replay(change::ReplayArgs),
    /// Delete dead letters for good
    Drop(change::Args),
    /// Write dead letters, whole, as JSON Lines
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
    async fn select(self, selection: Selection) -> anyhow::Result<Listing<'a>> {
        // A pipeline that has left the file may still have letters; otherwise the name is a slip.
        if let Some(name) = &selection.pipeline
            && !self.config.pipelines.is_empty()
            && !self.store.counts().await?.contains_key(name)
        {
            self.config.pipeline(name)?;
        }
        Ok(Listing::new(self.store, selection).await?)
    }
}

/// Shows how far through the stream a listing is, if standard error is a terminal. Call the result
/// with each sequence; the bar goes when it is dropped.
fn progress(listing: &Listing<'_>, verb: &'static str) -> impl Fn(u64) + use<> {
    let (first, last) = listing.range;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
        .unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(last.saturating_sub(first)).with_style(style).with_message(verb);
    move |sequence| bar.set_position(sequence.saturating_sub(first))
}

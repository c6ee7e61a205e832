//! `caddis dlq export`

use std::io::Write as _;

use anyhow::ensure;

use super::Letters;
use super::filters::Choice;
use crate::cli::output;
use crate::letter_store::Detail;
use crate::model::text;
use crate::ops::export::whole;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Only count them
    #[arg(long)]
    dry_run: bool,
    /// Changes nothing: an export asks no question
    #[arg(short, long)]
    yes: bool,
    /// Print the count of a dry run as JSON; an export always is
    #[arg(long)]
    json: bool,
}

pub async fn run(letters: Letters<'_>, args: Args) -> anyhow::Result<()> {
    let (mut listing, mut count) = (args.choice.select(letters).await?, 0);
    let mut out = output::bulk();
    while let Some((sequence, letter)) = listing.next(Detail::Whole).await? {
        count += 1;
        if !args.dry_run {
            output::write_json(&mut out, &whole(sequence, &letter))?;
        }
    }
    out.flush()?;
    if args.dry_run && args.json {
        output::json(&serde_json::json!({ "selected": count }))?;
    } else if args.dry_run {
        output::line(format!("would export {}", text::count(count, "dead letter")))?;
    }
    ensure!(
        listing.unreadable.count == 0,
        "the export lacks {} that could not be read",
        text::count(listing.unreadable.count, "dead letter")
    );
    Ok(())
}

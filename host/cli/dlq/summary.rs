//! `caddis dlq summary`

use super::filters::Filters;
use super::{Letters, follow};
use crate::cli::output;
use crate::letter_store::Detail;
use crate::model::text;
use crate::ops::dead_letters::Summary;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object for each group
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filters: Filters,
}

pub async fn run(letters: Letters<'_>, args: Args) -> anyhow::Result<()> {
    let none_found = args.filters.none_found();
    let (mut listing, mut summary) =
        (letters.select(args.filters.into()).await?, Summary::default());
    let bar = follow(&mut listing);
    while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
        summary.add(sequence, letter);
    }
    drop(bar);
    let groups = summary.groups();
    if args.json {
        return Ok(groups.iter().try_for_each(output::json)?);
    }
    if groups.is_empty() {
        eprintln!("{none_found}");
        return Ok(());
    }
    let rows = groups.into_iter().map(|group| {
        let [first, last] =
            [group.first_failed_at, group.last_failed_at].map(|time| format!("{time:.0}"));
        let (sample, reason) = (group.sample_seq.to_string(), text::clip(&group.sample_reason, 70));
        [
            group.count.to_string(),
            group.pipeline,
            group.cause,
            group.code,
            first,
            last,
            sample,
            reason,
        ]
    });
    Ok(output::table(
        &["COUNT", "PIPELINE", "CAUSE", "CODE", "FIRST", "LAST", "SAMPLE", "REASON"],
        rows,
    )?)
}

//! `caddis dlq list`

use std::io::{self, IsTerminal as _, Write as _};

use super::filters::Filters;
use super::{Letters, follow};
use crate::cli::output;
use crate::dead_letter::DeadLetter;
use crate::letter_store::Detail;
use crate::model::text;
use crate::ops::export::Brief;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object for each dead letter
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filters: Filters,
}

fn row(sequence: u64, letter: &DeadLetter) -> [String; 8] {
    [
        sequence.to_string(),
        format!("{:.0}", letter.failed_at),
        letter.pipeline.clone(),
        letter.cause.clone(),
        text::clip(&letter.code, 24),
        letter.attempts.to_string(),
        text::clip(&letter.subject_text(), 40),
        text::clip(&letter.reason, 70),
    ]
}

pub async fn run(letters: Letters<'_>, args: Args) -> anyhow::Result<()> {
    const HEADER: [&str; 8] =
        ["SEQ", "FAILED", "PIPELINE", "CAUSE", "CODE", "ATTEMPTS", "SUBJECT", "REASON"];
    let none_found = args.filters.none_found();
    let mut listing = letters.select(args.filters.into()).await?;
    let (mut rows, bar) = (output::Rows::new(&HEADER), follow(&mut listing));
    let mut out = output::bulk();
    let is_shown = io::stdout().is_terminal();
    while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
        if args.json {
            let mut write = || output::write_json(&mut out, &Brief::new(sequence, &letter));
            if is_shown { bar.suspend(write) } else { write() }?;
            continue;
        }
        if rows.is_full() {
            bar.suspend(|| rows.flush())?;
        }
        rows.push(row(sequence, &letter).into())?;
    }
    drop(bar);
    out.flush()?;
    if !rows.is_empty() {
        rows.flush()?;
    } else if !args.json {
        eprintln!("{none_found}");
    }
    Ok(())
}

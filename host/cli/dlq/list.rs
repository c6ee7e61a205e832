//! `caddis dlq list`

use jiff::Timestamp;
use serde::Serialize;

use super::Letters;
use super::filters::Filters;
use crate::cli::output;
use crate::dead_letter::{DeadLetter, Detail};
use crate::model::text;

/// A long list is printed as several tables, so that memory stays small.
const ROWS_IN_A_TABLE: usize = 1_000;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object for each dead letter
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    seq: u64,
    pipeline: &'a str,
    cause: &'a str,
    code: &'a str,
    reason: &'a str,
    attempts: u32,
    subject: String,
    id: &'a str,
    failed_at: Timestamp,
}

impl<'a> Summary<'a> {
    pub fn new(seq: u64, letter: &'a DeadLetter) -> Self {
        let DeadLetter { pipeline, cause, code, reason, id, .. } = letter;
        Self {
            seq,
            pipeline,
            cause,
            code,
            reason,
            attempts: letter.attempts,
            subject: letter.subject_text(),
            id,
            failed_at: letter.failed_at,
        }
    }

    fn row(&self) -> [String; 8] {
        [
            self.seq.to_string(),
            format!("{:.0}", self.failed_at),
            self.pipeline.into(),
            self.cause.into(),
            text::clip(self.code, 24),
            self.attempts.to_string(),
            text::clip(&self.subject, 40),
            text::clip(self.reason, 70),
        ]
    }
}

pub async fn run(letters: Letters<'_>, args: Args) -> anyhow::Result<()> {
    const HEADER: [&str; 8] =
        ["SEQ", "FAILED", "PIPELINE", "CAUSE", "CODE", "ATTEMPTS", "SUBJECT", "REASON"];
    let mut listing = letters.select(args.filters.into()).await?;
    let mut rows = Vec::new();
    while let Some((sequence, letter)) = listing.next(Detail::Summary).await? {
        let summary = Summary::new(sequence, &letter);
        if args.json {
            output::json(&summary)?;
            continue;
        }
        if rows.len() == ROWS_IN_A_TABLE {
            output::table(&HEADER, rows.drain(..))?;
        }
        rows.push(summary.row());
    }
    if !rows.is_empty() {
        output::table(&HEADER, rows)?;
    } else if !args.json {
        eprintln!("No dead letters found.");
    }
    Ok(())
}

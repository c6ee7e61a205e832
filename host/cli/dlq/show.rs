//! `caddis dlq show`

use std::io;

use anyhow::Context as _;

use crate::cli::output::{self, SHOWN_PAYLOAD_BYTES};
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Store};
use crate::model::Position;
use crate::model::RERUN;
use crate::model::text::{self, Line, escaped};
use crate::ops::export::whole;

#[derive(clap::Args)]
pub struct Args {
    /// The number that `dlq list` shows
    #[arg(value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    sequence: u64,
    /// Write only the payload, byte for byte
    #[arg(long, conflicts_with = "json")]
    payload: bool,
    /// Print everything as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(store: Store<'_>, args: Args) -> anyhow::Result<()> {
    let sequence = args.sequence;
    let letter = store.get(sequence, Detail::Whole).await?;
    let letter = letter.with_context(|| {
        format!("there is no dead letter {sequence}; `caddis dlq list` shows those there are")
    })?;
    if args.payload {
        output::bytes(&letter.payload)?;
    } else if args.json {
        output::json(&whole(sequence, &letter))?;
    } else {
        tell_story(sequence, &letter)?;
    }
    Ok(())
}

fn tell_story(sequence: u64, letter: &DeadLetter) -> io::Result<()> {
    let place = |position: &Position| {
        format!("{} #{} at {:.3}", position.stream, position.sequence, position.stored_at())
    };
    output::line(format!("Dead letter {sequence}"))?;
    for (label, value) in [
        ("pipeline", letter.pipeline.clone()),
        ("cause", letter.cause.clone()),
        ("code", letter.code.clone()),
        ("reason", letter.reason.clone()),
        ("attempts", letter.attempts.to_string()),
        ("replays", letter.replays.to_string()),
        ("failed at", format!("{:.3}", letter.failed_at)),
        ("subject", escaped(&letter.subject)),
        ("id", letter.id.clone()),
        ("stored", letter.position.as_ref().map(place).unwrap_or_default()),
        ("handler", letter.handler_digest.clone()),
    ] {
        if !value.is_empty() {
            output::line(format!("  {label:<10} {}", Line(&value)))?;
        }
    }
    let block = letter.header_block.strip_prefix(b"NATS/1.0\r\n").unwrap_or(&letter.header_block);
    let past = letter.history.iter().map(|past| {
        if past.cause == RERUN {
            return format!("sent again by `caddis rerun` at {:.0}\n", past.failed_at);
        }
        let attempts = text::count(past.attempts, "attempt");
        format!(
            "#{} at {:.0}, after {attempts}: {}\n",
            past.seq,
            past.failed_at,
            Line(&text::failure(&past.cause, &past.code, &past.reason))
        )
    });
    section("Earlier dead letters", past.collect::<String>().as_bytes())?;
    payload("Original payload", &letter.original_payload, "--json")?;
    section("Headers", block)?;
    section("Backtrace", letter.backtrace.as_bytes())?;
    section("Handler output", letter.guest_output.as_bytes())?;
    payload("Payload", &letter.payload, "--payload")
}

/// `flag` is the one that gives all of it.
fn payload(title: &str, bytes: &[u8], flag: &str) -> io::Result<()> {
    let (size, shown) = (bytes.len(), bytes.len().min(SHOWN_PAYLOAD_BYTES));
    let rest = if shown < size { format!("; {flag} gives all") } else { String::new() };
    section(&format!("{title} ({}{rest})", text::count(size, "byte")), &bytes[..shown])
}

fn section(title: &str, content: &[u8]) -> io::Result<()> {
    if content.is_empty() {
        return Ok(());
    }
    output::line(format!("\n{title}"))?;
    let mut lines = content.trim_ascii_end().split(|byte| *byte == b'\n');
    lines.try_for_each(|line| {
        output::line(format!("  {}", escaped(line.strip_suffix(b"\r").unwrap_or(line))))
    })
}

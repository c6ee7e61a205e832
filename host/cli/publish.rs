//! `caddis publish`

use std::path::PathBuf;

use anyhow::{Context as _, bail};
use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _};

use super::input::{Input, open, parse_header, parse_subject, read_whole};
use super::{Context, output};
use crate::config::ConfigError;
use crate::model::{Header, headers, text};
use crate::ops::publish::Publisher;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(clap::Args)]
pub struct Args {
    /// A subject that a stream stores, or that a core pipeline of the file listens on
    #[arg(value_parser = parse_subject)]
    subject: String,
    /// The payload, byte for byte; standard input if it is left out or `-`
    file: Option<PathBuf>,
    /// Send each line that is not blank as a message, without its line ending
    #[arg(long)]
    lines: bool,
    /// A header for every message; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME:VALUE", value_parser = parse_header)]
    headers: Vec<Header>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    if args.lines && args.headers.iter().any(|header| header.name == headers::MESSAGE_ID) {
        bail!(ConfigError::plain(
            "with one Nats-Msg-Id for all lines, the stream would keep only the first",
            "leave the header out"
        ));
    }
    let input = open(args.file).await?;
    let (config, broker) = context.visit().await?;
    let mut publisher = Publisher::new(config, &broker, args.subject.clone(), args.headers).await?;
    let sent = if args.lines {
        send_lines(input, &mut publisher).await
    } else {
        send_whole(input, &mut publisher).await
    };
    let finished = publisher.finish().await;
    let summary = format!(
        "published {} to {} on {}",
        text::count(publisher.stored, "message"),
        args.subject,
        broker.describe()
    );
    match sent.and(finished) {
        Err(error) if publisher.stored > 0 => bail!("{error:#}; {summary}"),
        Err(error) => Err(error),
        Ok(()) if args.json => Ok(output::json(
            &serde_json::json!({ "subject": args.subject, "published": publisher.stored }),
        )?),
        Ok(()) => Ok(output::line(summary)?),
    }
}

async fn send_whole(input: Input, publisher: &mut Publisher) -> anyhow::Result<()> {
    let most = publisher.most_payload_bytes;
    let payload = read_whole(input, most).await?.with_context(|| {
        format!("the payload is over the {most} bytes that the broker takes; if it holds a message on each line, add --lines")
    })?;
    publisher.send(1, payload).await
}

async fn send_lines(mut input: Input, publisher: &mut Publisher) -> anyhow::Result<()> {
    let most = publisher.most_payload_bytes;
    for number in 1.. {
        let mut line = Vec::new();
        let reading = (&mut input)
            .take((most + BYTE_ORDER_MARK.len() + "\r\n".len() + 1) as u64)
            .read_until(b'\n', &mut line)
            .await;
        if reading.context("cannot read the lines")? == 0 {
            break;
        }
        let mut payload = line.strip_suffix(b"\n").unwrap_or(&line);
        payload = payload.strip_suffix(b"\r").unwrap_or(payload);
        payload = payload.strip_prefix(BYTE_ORDER_MARK).unwrap_or(payload);
        if payload.len() > most {
            bail!(
                "line {number} is over the {most} bytes that the broker takes, so it and later lines were not sent"
            );
        }
        // Splitting such a file would cut its characters in two, or not split it at all.
        if payload.contains(&0) || payload.contains(&b'\r') {
            bail!(
                "line {number} holds a zero byte or a lone carriage return; save the file as UTF-8 with LF or CRLF line endings"
            );
        }
        if !payload.trim_ascii().is_empty() {
            publisher.send(number, payload.to_vec().into()).await?;
        }
    }
    Ok(())
}

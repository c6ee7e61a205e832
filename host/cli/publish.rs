//! `caddis publish`

use std::path::PathBuf;

use anyhow::{Context as _, anyhow, bail};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _};

use super::input::{Input, open, parse_header, parse_subject, read_whole};
use super::{Context, output};
use crate::config::ConfigError;
use crate::model::{Header, headers, text};
use crate::ops::publish::Publisher;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MAX_DOCUMENT_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A subject that a stream stores, or that a pipeline with mode = "core" subscribes to
    #[arg(value_parser = parse_subject)]
    subject: String,
    /// The file that holds the payload, or - for standard input [default: standard input]
    file: Option<PathBuf>,
    /// Send each non-blank line as a message; if the file is a JSON array that spans lines, send
    /// each element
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
    let (mut has_begun, mut has_json, mut first_other) = (false, false, None);
    // A first line that is held back until another shows that the file is not one array.
    let mut array = None;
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
        if payload.trim_ascii().is_empty() {
            continue;
        }
        let is_first = !std::mem::replace(&mut has_begun, true);
        if is_first && is_unfinished_json(payload) {
            // With the blank lines before it, so that an error names the right line.
            let start = [&b"\n".repeat(number as usize - 1), payload, b"\n"].concat();
            return send_document(start, input, publisher).await;
        }
        if matches!(payload.trim_ascii(), b"{" | b"[") {
            bail!(
                "line {number} begins JSON that spans lines, so it and later lines were not sent; put each message on one line, as `jq -c .` does"
            );
        }
        if serde_json::from_slice::<IgnoredAny>(payload).is_ok() {
            has_json |= opens_json(payload);
        } else {
            first_other.get_or_insert(number);
        }
        if let Some((number, payload)) = array.take() {
            publisher.send(number, payload).await?;
        }
        match is_first && is_array_of_objects(payload) {
            true => array = Some((number, payload.to_vec().into())),
            false => publisher.send(number, payload.to_vec().into()).await?,
        }
    }
    if array.is_some() {
        bail!(
            "the only line is a JSON array; leave out --lines to send it as one message, or pass it through `jq -c '.[]'` to send each element"
        );
    }
    if let Some(number) = first_other.filter(|_| has_json) {
        eprintln!("Note: line {number} is not JSON, though others are. It was sent as it is.");
    }
    Ok(())
}

fn opens_json(line: &[u8]) -> bool {
    matches!(line.trim_ascii_start(), [b'[' | b'{', ..])
}

fn is_unfinished_json(line: &[u8]) -> bool {
    opens_json(line)
        && serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

fn is_array_of_objects(line: &[u8]) -> bool {
    serde_json::from_slice::<Vec<&RawValue>>(line)
        .is_ok_and(|all| !all.is_empty() && all.iter().all(|one| one.get().starts_with('{')))
}

/// Sends each element of an array, or each of several values. If one is faulty, none is sent.
async fn send_document(
    mut text: Vec<u8>,
    rest: Input,
    publisher: &mut Publisher,
) -> anyhow::Result<()> {
    text.extend(read_whole(rest, MAX_DOCUMENT_BYTES).await?.context(
        "the JSON spans lines and is over 256 MiB; put each message on one line, as `jq -c '.[]'` does",
    )?);
    let values = serde_json::Deserializer::from_slice(&text).into_iter();
    let mut values: Vec<&RawValue> = values.collect::<Result<_, _>>().map_err(|error| {
        anyhow!(
            "the first line begins JSON that spans lines, and that JSON is invalid: {error}; fix \
             it, or leave out --lines to send the file as it is"
        )
    })?;
    if let [only] = values[..]
        && only.get().starts_with('[')
    {
        values = serde_json::from_str(only.get())?;
    }
    let most = publisher.most_payload_bytes;
    if let Some(index) = values.iter().position(|value| value.get().len() > most) {
        bail!(
            "element {} is over the {most} bytes that the broker takes, so none was sent",
            index + 1
        );
    }
    for (number, value) in (1..).zip(values) {
        publisher.send(number, value.get().to_owned().into()).await?;
    }
    Ok(())
}

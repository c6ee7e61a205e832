//! NATS headers: what is valid, and how a block of them reads.

use serde::{Deserialize, Serialize};

/// The largest block that JetStream stores.
pub const MAX_BLOCK_BYTES: usize = 65_535;
/// A stream stores one message for each value of this header within its duplicate window.
pub const MESSAGE_ID: &str = "Nats-Msg-Id";
/// A stream refuses a write unless this is the last sequence on its subject.
pub const EXPECTED_LAST_ON_SUBJECT: &str = "Nats-Expected-Last-Subject-Sequence";
/// Likewise, unless this is the last sequence of the whole stream.
pub const EXPECTED_LAST: &str = "Nats-Expected-Last-Sequence";
/// Marks a key as deleted or purged.
pub const KV_OPERATION: &str = "KV-Operation";
/// Marks the empty message that a stream leaves when it removes a subject's last one.
pub const MARKER_REASON: &str = "Nats-Marker-Reason";
/// How many pipelines a message has passed through.
pub const HOPS: &str = "Caddis-Hops";
/// What goes along with a trace, apart from its context.
pub const BAGGAGE: &str = "baggage";

const VERSION_LINE: &str = "NATS/1.0";
/// Not part of a value at either of its ends.
const BLANK: [char; 2] = [' ', '\t'];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    pub value: String,
}

impl Header {
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into() }
    }

    pub fn validate(&self) -> Result<(), &'static str> {
        let allowed = |byte: u8| byte.is_ascii_graphic() && byte != b':';
        if self.name.is_empty() || !self.name.bytes().all(allowed) {
            return Err("a header name must be visible ASCII, with no space or colon");
        }
        if self.value.contains(['\r', '\n']) {
            return Err("a header value holds a carriage return or a line feed");
        }
        Ok(())
    }
}

/// The first value with this name, in any case.
pub fn find<'a>(headers: &'a [Header], name: &str) -> Option<&'a str> {
    headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case(name))
        .map(|header| header.value.as_str())
}

/// Such headers steer the broker or other pipelines.
pub fn is_hosts(name: &str) -> bool {
    let begins = |prefix: &str| {
        name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    begins("Nats-") || begins("Caddis-")
}

/// Adds a trace's context, unless the guest has set its own, and likewise its baggage.
pub fn add_trace(headers: &mut Vec<Header>, trace: &[Header]) {
    let Some(first) = trace.first() else { return };
    let has_context = find(headers, &first.name).is_some();
    for header in trace.iter().filter(|header| !has_context || header.name == BAGGAGE) {
        if find(headers, &header.name).is_none() {
            headers.push(header.clone());
        }
    }
}

/// These headers as they are on the wire.
pub fn block(headers: &[Header]) -> bytes::Bytes {
    let lines = headers.iter().flat_map(|header| [&header.name, ": ", &header.value, "\r\n"]);
    String::from_iter([VERSION_LINE, "\r\n"].into_iter().chain(lines).chain(["\r\n"])).into()
}

/// The size of these headers on the wire.
pub fn block_len(headers: &[Header]) -> usize {
    wire_len(headers.iter().map(|header| (&*header.name, header.value.len())))
}

/// The same, from each header's name and the length of its value.
pub(super) fn wire_len<'a>(lines: impl Iterator<Item = (&'a str, usize)>) -> usize {
    match lines.map(|(name, value)| name.len() + ": \r\n".len() + value).sum() {
        0 => 0,
        lines => VERSION_LINE.len() + "\r\n\r\n".len() + lines,
    }
}

/// Their size in memory.
pub fn weight(headers: &[Header]) -> usize {
    block_len(headers) + size_of_val(headers)
}

/// Reads a block in its order. A status on the first line is ignored.
pub fn parse(block: &[u8]) -> Result<Vec<Header>, &'static str> {
    let mut headers: Vec<Header> = Vec::new();
    if block.is_empty() {
        return Ok(headers);
    }
    let mut lines = str::from_utf8(block).map_err(|_| "the headers are not UTF-8")?.lines();
    if lines.next().is_some_and(|l| !l.starts_with(VERSION_LINE)) {
        return Err("the headers do not begin with NATS/1.0");
    }
    for line in lines.filter(|line| !line.is_empty()) {
        match headers.last_mut() {
            Some(Header { value, .. }) if line.starts_with(BLANK) => {
                let more = if value.is_empty() { line.trim_start_matches(BLANK) } else { line };
                value.push_str(more.trim_end_matches(BLANK));
            }
            _ => {
                let (name, value) = line.split_once(':').ok_or("a header line has no colon")?;
                headers.push(Header::new(name, value.trim_matches(BLANK)));
            }
        }
    }
    headers.iter().try_for_each(Header::validate)?;
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_order_repeats_and_folded_lines() {
        let block = b"NATS/1.0 409 Consumer Deleted\r\nB: 1\r\nA:2 \r\nB: x:\r\n y\r\n\r\n";
        let expected = [("B", "1"), ("A", "2"), ("B", "x: y")].map(|(n, v)| Header::new(n, v));
        assert_eq!(parse(block).unwrap(), expected);
        assert_eq!(parse(b"").unwrap(), []);
    }

    #[test]
    fn names_each_flaw() {
        let cases: [(&[u8], &str); 5] = [
            (b"NATS/1.0\r\nA: caf\xe9\r\n\r\n", "not UTF-8"),
            (b"A: 1\r\n\r\n", "do not begin"),
            (b"NATS/1.0\r\nA\r\n\r\n", "no colon"),
            (b"NATS/1.0\r\nA B: 1\r\n\r\n", "header name"),
            (b"NATS/1.0\r\nA: 1\r2\r\n\r\n", "carriage return"),
        ];
        for (block, reason) in cases {
            assert!(parse(block).unwrap_err().contains(reason), "{reason}");
        }
    }

    #[test]
    fn measures_the_wire_form() {
        let block = b"NATS/1.0\r\nA: 1\r\nBb: 22\r\n\r\n";
        assert_eq!(block_len(&parse(block).unwrap()), block.len());
    }

    const BLOCKS: [&str; 3] = [
        "NATS/1.0\r\nA: 1\r\nBb: two words\r\nA:\r\n\r\n",
        "NATS/1.0 409 Consumer Deleted\r\nFolded: x\r\n y\r\n\tz\r\nLast: é:1\r\n\r\n",
        "NATS/1.0\r\n\r\n",
    ];

    #[test]
    fn fuzz_what_parses_is_written_and_read_again_unchanged() {
        crate::fuzz::bytes(&BLOCKS, |block| {
            let Ok(headers) = parse(block) else { return };
            let kept: usize = headers.iter().map(|h| h.name.len() + h.value.len()).sum();
            assert!(kept <= block.len());
            let lines: String =
                headers.iter().map(|h| format!("{}: {}\r\n", h.name, h.value)).collect();
            let written = format!("NATS/1.0\r\n{lines}\r\n");
            assert_eq!(parse(written.as_bytes()).unwrap(), headers);
            assert_eq!(block_len(&headers), if headers.is_empty() { 0 } else { written.len() });
        });
    }

    #[test]
    fn fuzz_a_valid_header_is_exactly_one_line() {
        crate::fuzz::text(&["Name=value", "a=b: c"], |text| {
            let (name, value) = text.split_once('=').unwrap_or((text, ""));
            let read =
                parse(format!("NATS/1.0\r\nFirst: 1\r\n{name}: {value}|\r\n\r\n").as_bytes());
            let value = format!("{}|", value.trim_start_matches([' ', '\t']));
            let header = Header::new(name, value);
            let is_valid = header.validate().is_ok();
            assert_eq!(read == Ok(vec![Header::new("First", "1"), header]), is_valid);
        });
    }
}

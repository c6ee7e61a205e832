//! Reads a stored letter. A listing does so a million times, so it looks at each header once and
//! copies only what it keeps.

use std::borrow::Cow;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use memchr::memchr;
use percent_encoding::percent_decode_str;

use super::DeadLetter;
use super::format::{Bulky, Parts, VERSION, name};
use crate::config::Name;
use crate::model::Position;
use crate::model::headers::MESSAGE_ID;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(String);

/// How much of a letter to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Enough to list and filter it.
    Summary,
    Whole,
}

impl Detail {
    fn has(self, field: Bulky) -> bool {
        self == Self::Whole
            || matches!(field, Bulky::Subject | Bulky::Code | Bulky::Reason | Bulky::History)
    }
}

/// The headers of a block.
struct Lines<'a> {
    /// The fingerprint of each name, the name, and the value.
    all: Vec<(u64, &'a str, &'a str)>,
    has_escapes: bool,
}

/// The same for a name in any case, and quicker to compare.
#[inline]
fn fingerprint(name: &str) -> u64 {
    let end = name.as_bytes().last_chunk().map_or(0, |end| u64::from_le_bytes(*end));
    (end | u64::from_le_bytes([b'a' - b'A'; 8])) ^ name.len() as u64
}

impl<'a> Lines<'a> {
    fn of(block: &'a [u8]) -> Result<Self, Unreadable> {
        let text =
            str::from_utf8(block).map_err(|_| Unreadable("the headers are not UTF-8".into()))?;
        let (mut all, mut start) = (Vec::with_capacity(24), 0);
        for end in memchr::memchr_iter(b'\n', block) {
            let line = &text[std::mem::replace(&mut start, end + 1)..end];
            if let Some(colon) = line.bytes().position(|byte| byte == b':') {
                let (name, value) = (&line[..colon], line[colon + 1..].trim_ascii());
                all.push((fingerprint(name), name, value));
            }
        }
        Ok(Self { all, has_escapes: memchr(b'%', block).is_some() })
    }

    /// The first value with this name, in any case.
    #[inline]
    fn find(&self, name: &str) -> Option<&'a str> {
        let wanted = fingerprint(name);
        let mut alike = self.all.iter().filter(|line| line.0 == wanted);
        alike.find(|line| line.1 == name || line.1.eq_ignore_ascii_case(name)).map(|line| line.2)
    }

    fn unescape(&self, value: &'a str) -> Cow<'a, [u8]> {
        let is_escaped = self.has_escapes && memchr(b'%', value.as_bytes()).is_some();
        if is_escaped { percent_decode_str(value).into() } else { value.as_bytes().into() }
    }

    #[inline]
    fn text(&self, name: &str) -> Result<Cow<'a, str>, Unreadable> {
        let value = self.find(name).ok_or_else(|| invalid(name))?;
        Ok(match self.unescape(value) {
            Cow::Borrowed(_) => value.into(),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
        })
    }

    /// An id, as it is shown.
    fn id(&self, name: &str) -> Result<String, Unreadable> {
        let digits = self.text(name)?;
        // With no branch for each digit, which the processor could not predict.
        let is_hex = digits.bytes().fold(true, |all, digit| all & digit.is_ascii_hexdigit());
        (is_hex && digits.len() == 32)
            .then(|| digits.to_ascii_lowercase())
            .ok_or_else(|| invalid(name))
    }

    #[inline]
    fn parse<T: FromStr>(&self, name: &str) -> Result<T, Unreadable> {
        self.text(name)?.parse().map_err(|_| invalid(name))
    }

    fn position(&self) -> Result<Position, Unreadable> {
        Ok(Position {
            stream: (*self.text(name::STREAM)?).into(),
            sequence: self.parse(name::SEQUENCE)?,
            stored_at_ns: self.parse(name::STORED_AT_NS)?,
        })
    }
}

fn invalid(header: &str) -> Unreadable {
    Unreadable(format!("its header {header} is missing or invalid"))
}

impl DeadLetter {
    /// The letter, and the parts that are still to be fetched for this much detail. Their fields are
    /// empty, as are those that the detail leaves out.
    pub(crate) fn decode(
        header_block: &[u8],
        payload: &Bytes,
        detail: Detail,
    ) -> Result<(Self, Vec<Parts>), Unreadable> {
        let lines = Lines::of(header_block)?;
        match lines.find(name::VERSION) {
            Some(VERSION) => {}
            Some(other) => {
                return Err(Unreadable(format!(
                    "it has format version {other}; upgrade Caddis to read it"
                )));
            }
            None => return Err(Unreadable("Caddis did not write it".into())),
        }
        let pipeline = Name::try_from(lines.text(name::PIPELINE)?.into_owned());
        let mut letter = Self {
            key: lines.id(MESSAGE_ID)?,
            parts: None,
            history: Vec::new(),
            stored_outputs: Vec::new(),
            pipeline: (*pipeline.map_err(|_| invalid(name::PIPELINE))?).to_owned(),
            cause: lines.text(name::CAUSE)?.into(),
            attempts: lines.parse(name::ATTEMPTS)?,
            replays: lines.parse(name::REPLAYS)?,
            failed_at: lines.parse(name::FAILED_AT)?,
            handler_digest: lines.text(name::HANDLER)?.into(),
            id: lines.text(name::ID)?.into(),
            position: lines.find(name::STREAM).map(|_| lines.position()).transpose()?,
            payload: if detail.has(Bulky::Payload) { payload.clone() } else { Bytes::new() },
            code: String::new(),
            reason: String::new(),
            backtrace: String::new(),
            guest_output: String::new(),
            subject: Bytes::new(),
            header_block: Bytes::new(),
            original_payload: Bytes::new(),
        };
        for field in Bulky::IN_HEADERS.into_iter().filter(|field| detail.has(*field)) {
            let Some(value) = lines.find(field.header()) else { continue };
            let bytes = match field {
                Bulky::Headers | Bulky::OriginalPayload => {
                    BASE64_STANDARD.decode(value).map_err(|_| invalid(field.header()))?
                }
                _ => lines.unescape(value).into(),
            };
            field.set(&mut letter, bytes);
        }
        let mut parts = Vec::new();
        if !lines.all.iter().any(|(_, name, _)| name.ends_with("-Parts")) {
            return Ok((letter, parts));
        }
        for field in Bulky::IN_HEADERS.into_iter().chain([Bulky::Payload]) {
            let name = field.parts_header();
            let Some(reference) = lines.find(&name) else { continue };
            let (id, found) = Parts::parse(field, reference).ok_or_else(|| invalid(&name))?;
            // Parts are freed by this id, so a letter has only one.
            if *letter.parts.get_or_insert(id) != id {
                return Err(invalid(&name));
            }
            parts.extend(detail.has(field).then_some(found));
        }
        Ok((letter, parts))
    }
}

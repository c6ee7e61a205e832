//! JSON whose numbers are written as they were read.
//!
//! `serde_json::Value` rounds a long decimal, or an integer beyond 64 bits, to an `f64`. The
//! crate's `arbitrary_precision` would keep them, but breaks floats in tagged enums and flattened
//! structs. So a call remembers the text of each `f64` that it has read, and writes that again.
//!
//! An `f64` does not say which message of a batch it came from. A batch therefore uses a text only
//! where the number would otherwise change, and has itself halved where its owner is in doubt.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

use crate::message::without_bom;
use crate::{Error, ErrorKind};

/// Up to here, copying a document is cheaper than searching it.
const MAX_COPIED_BYTES: usize = 64 << 10;
/// The most text of numbers that one call remembers.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// No double needs more.
const DOUBLE_DIGITS: usize = 17;
/// A double with no more digits may well be computed, where a longer one was read.
const ROUND_DIGITS: usize = 12;

thread_local! {
    static READ: RefCell<Read> = const { RefCell::new(Read::nothing(None)) };
}

struct Read {
    /// How many messages a batch handler has.
    batch: Option<usize>,
    /// Documents, or only their floats. Most calls write no float, so they are searched on demand.
    text: Vec<u8>,
    searched: usize,
    /// A number that a double changes came after `text` was full.
    has_overflowed: bool,
    /// By the bits of the `f64`.
    spellings: BTreeMap<u64, Spelling>,
}

struct Spelling {
    text: Box<[u8]>,
    /// What else was read as this double.
    others: Others,
}

#[derive(Clone, Copy, PartialEq)]
enum Others {
    None,
    SameNumber,
    OtherNumbers,
}

/// While it lives, JSON is written with what has been read since it began, and nothing else.
pub struct NumberScope(Read);

impl NumberScope {
    /// `batch` counts the messages of a batch handler.
    pub fn begin(batch: Option<usize>) -> Self {
        Self(READ.replace(Read::nothing(batch)))
    }
}

impl Drop for NumberScope {
    fn drop(&mut self) {
        READ.with_borrow_mut(|read| std::mem::swap(read, &mut self.0));
    }
}

pub(crate) fn from_json<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<T> {
    let value = serde_json::from_slice(without_bom(bytes))?;
    READ.with_borrow_mut(|read| read.keep(bytes));
    Ok(value)
}

pub(crate) fn to_json<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    let mut writer = Serializer::with_formatter(Vec::with_capacity(128), AsRead);
    value.serialize(&mut writer).map_err(|error| {
        Error::new(ErrorKind::Invalid, "json-encode", format!("cannot write JSON: {error}"))
    })?;
    Ok(writer.into_inner())
}

struct AsRead;

impl Formatter for AsRead {
    fn write_f64<W: io::Write + ?Sized>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        READ.with_borrow_mut(|read| {
            let is_shared = read.is_shared();
            match read.text_of(value) {
                Ok(Some(text)) => writer.write_all(text),
                Ok(None) => CompactFormatter.write_f64(writer, value),
                // The host halves a batch that traps, and the messages spend no attempt on that.
                Err(doubt) if is_shared => panic!("this batch must be halved: {doubt}"),
                Err(doubt) => {
                    Err(io::Error::other(format!("{doubt}; read them as u128 or RawValue")))
                }
            }
        })
    }
}

impl Read {
    const fn nothing(batch: Option<usize>) -> Self {
        let spellings = BTreeMap::new();
        Self { batch, text: Vec::new(), searched: 0, has_overflowed: false, spellings }
    }

    fn is_shared(&self) -> bool {
        self.batch.is_some_and(|messages| messages > 1)
    }

    fn keep(&mut self, document: &[u8]) {
        let is_small = self.text.len() + document.len() < MAX_COPIED_BYTES;
        let mut keep = |part: &[u8]| {
            if self.text.len() + part.len() < MAX_KEPT_BYTES {
                self.text.reserve(part.len() + 1);
                self.text.extend_from_slice(part);
                self.text.push(b' ');
            } else if part.len() > DOUBLE_DIGITS && !self.has_overflowed {
                self.has_overflowed = is_whole(part) || digits(part).len() > DOUBLE_DIGITS;
            }
        };
        if is_small { keep(document) } else { floats(document).for_each(keep) }
    }

    /// `None` stands for the shortest. The error says why no text is sure to be right.
    fn text_of(&mut self, value: f64) -> Result<Option<&[u8]>, String> {
        if self.has_overflowed {
            return Err("over 4 MiB of numbers were read, some too long for an f64".into());
        }
        self.search();
        let Some(Spelling { text, others }) = self.spellings.get(&value.to_bits()) else {
            return Ok(None);
        };
        let is_round = || digits(format!("{value:e}").as_bytes()).len() <= ROUND_DIGITS;
        match others {
            Others::OtherNumbers => {
                Err(format!("different numbers were all read as the f64 {value}"))
            }
            Others::None if self.batch.is_none() => Ok(Some(text)),
            _ if fits(value, text) => Ok(None),
            _ if self.is_shared() && (*others == Others::SameNumber || is_round()) => {
                Err(format!("the f64 {value} may be one message's long number, or another's own"))
            }
            _ => Ok(Some(text)),
        }
    }

    fn search(&mut self) {
        for text in floats(&self.text[self.searched..]) {
            let Ok(double) = serde_json::from_slice::<f64>(text) else { continue };
            (self.spellings.entry(double.to_bits()))
                .and_modify(|known| known.meet(double, text))
                .or_insert_with(|| Spelling { text: text.into(), others: Others::None });
        }
        self.searched = self.text.len();
    }
}

impl Spelling {
    fn meet(&mut self, double: f64, text: &[u8]) {
        if *self.text == *text || self.others == Others::OtherNumbers {
            return;
        }
        let is_needed = !fits(double, text);
        let is_same = digits(&self.text) == digits(text) || !is_needed && fits(double, &self.text);
        self.others = if is_same { Others::SameNumber } else { Others::OtherNumbers };
        if is_needed {
            self.text = text.into();
        }
    }
}

/// Whether the text is only another way to write the double. Many programs print one in 17 digits.
fn fits(double: f64, text: &[u8]) -> bool {
    if is_whole(text) {
        // Its readers expect an integer, and a double would be written with an exponent.
        return double == 0.0;
    }
    let is_like = |printed: String| digits(text) == digits(printed.as_bytes());
    text.len() <= f64::DIGITS as usize && double.is_normal()
        || is_like(format!("{double:e}"))
        || is_like(format!("{double:.16e}"))
}

fn is_whole(number: &[u8]) -> bool {
    !number.iter().any(|byte| b".eE".contains(byte))
}

/// The significant ones.
fn digits(number: &[u8]) -> String {
    let mantissa = number.iter().take_while(|byte| !b"eE".contains(byte));
    let all: String = mantissa.map(|&byte| char::from(byte)).filter(char::is_ascii_digit).collect();
    all.trim_matches('0').to_owned()
}

/// The numbers in valid JSON that `serde_json` reads as an `f64`.
fn floats(json: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let start = at;
            at += 1;
            match json.get(start)? {
                b'"' => {
                    while *json.get(at)? != b'"' {
                        at += if json[at] == b'\\' { 2 } else { 1 };
                    }
                    at += 1;
                }
                b'-' | b'0'..=b'9' => {
                    while let Some(b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-') = json.get(at) {
                        at += 1;
                    }
                    if !is_integer(&json[start..at]) {
                        return Some(&json[start..at]);
                    }
                }
                _ => {}
            }
        }
    })
}

fn is_integer(number: &[u8]) -> bool {
    let text = str::from_utf8(number).unwrap_or_default();
    text.parse::<u64>().is_ok() || text.parse::<i64>().is_ok_and(|number| number != 0)
}

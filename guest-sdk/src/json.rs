//! JSON whose numbers are written as they were read.
//!
//! `serde_json::Value` rounds a long decimal, or an integer beyond 64 bits, to an `f64`. The
//! crate's `arbitrary_precision` would keep them, but breaks floats in tagged enums and flattened
//! structs. So a call remembers the text of each `f64` that it has read, and writes that again.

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

thread_local! {
    static READ: RefCell<Read> = const { RefCell::new(Read::NOTHING) };
}

struct Read {
    /// Documents, or only their floats. Most calls write no float, so they are searched on demand.
    text: Vec<u8>,
    searched: usize,
    /// By the bits of the `f64`.
    spellings: BTreeMap<u64, Spelling>,
}

enum Spelling {
    One(Box<[u8]>),
    /// Several ways to write one double, of which this is the first.
    Alike(Box<[u8]>),
    /// Different numbers have become one double.
    Lost,
}

/// Starts a call, so that in a reused instance it depends on no earlier one.
pub fn forget_numbers() {
    READ.set(Read::NOTHING);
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
        READ.with_borrow_mut(|read| match read.spelling(value) {
            Some(Spelling::One(text)) => writer.write_all(text),
            Some(Spelling::Lost) => Err(io::Error::other(format!(
                "different numbers were all read as the f64 {value}; read them as u128 or RawValue"
            ))),
            Some(Spelling::Alike(_)) | None => CompactFormatter.write_f64(writer, value),
        })
    }
}

impl Read {
    const NOTHING: Self = Self { text: Vec::new(), searched: 0, spellings: BTreeMap::new() };

    fn keep(&mut self, document: &[u8]) {
        let is_small = self.text.len() + document.len() < MAX_COPIED_BYTES;
        let mut keep = |part: &[u8]| {
            if self.text.len() + part.len() < MAX_KEPT_BYTES {
                self.text.reserve(part.len() + 1);
                self.text.extend_from_slice(part);
                self.text.push(b' ');
            }
        };
        if is_small { keep(document) } else { floats(document).for_each(keep) }
    }

    fn spelling(&mut self, value: f64) -> Option<&Spelling> {
        for text in floats(&self.text[self.searched..]) {
            let Ok(double) = serde_json::from_slice::<f64>(text) else { continue };
            let known = self.spellings.entry(double.to_bits());
            known.and_modify(|it| it.meet(text)).or_insert_with(|| Spelling::One(text.into()));
        }
        self.searched = self.text.len();
        self.spellings.get(&value.to_bits())
    }
}

impl Spelling {
    fn meet(&mut self, text: &[u8]) {
        let (Self::One(first) | Self::Alike(first)) = self else { return };
        if **first != *text {
            let (old, new) = (digits(first), digits(text));
            let is_alike = old == new || old.len().max(new.len()) <= DOUBLE_DIGITS;
            *self = if is_alike { Self::Alike(std::mem::take(first)) } else { Self::Lost };
        }
    }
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

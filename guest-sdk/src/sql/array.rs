//! PostgreSQL's notation for arrays, and for the bytes in them.

use super::{ToValue, Value};
use crate::Error;

pub fn write<T: ToValue>(items: &[T]) -> Result<String, Error> {
    let write_item = |item: &T| {
        Ok(match item.to_value()? {
            Value::Null => "NULL".into(),
            Value::Boolean(value) => value.to_string(),
            Value::Integer(value) => value.to_string(),
            Value::Real(value) => format!("{value:?}"),
            Value::Text(inner) if item.is_array() => inner,
            Value::Text(text) => format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")),
            Value::Bytes(bytes) => {
                let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
                let digits = digits.filter_map(|digit| char::from_digit(digit.into(), 16));
                r"\\x".chars().chain(digits).collect()
            }
        })
    };
    let items: Result<Vec<String>, Error> = items.iter().map(write_item).collect();
    Ok(format!("{{{}}}", items?.join(",")))
}

/// The items of the outermost dimension, as null or text. An inner array keeps its notation.
pub fn read(text: &str) -> Option<Vec<Value>> {
    // Bounds come first if an index does not start at 1, as in `[0:1]={7,8}`.
    let text = if text.starts_with('[') { text.split_once('=')?.1 } else { text };
    let inner = text.strip_prefix('{')?.strip_suffix('}')?;
    let (mut items, mut start, mut depth, mut is_quoted) = (Vec::new(), 0, 0_usize, false);
    let mut bytes = inner.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' => depth += 1,
            b'}' => depth = depth.checked_sub(1)?,
            b',' if depth == 0 => {
                items.push(read_item(&inner[start..at])?);
                start = at + 1;
            }
            _ => {}
        }
    }
    if !inner.is_empty() {
        items.push(read_item(&inner[start..])?);
    }
    Some(items)
}

fn read_item(item: &str) -> Option<Value> {
    let Some(quoted) = item.strip_prefix('"') else {
        return Some(if item == "NULL" { Value::Null } else { Value::Text(item.into()) });
    };
    let (mut text, mut rest) = (String::new(), quoted.chars());
    loop {
        match rest.next()? {
            '"' => return rest.next().is_none().then_some(Value::Text(text)),
            '\\' => text.push(rest.next()?),
            other => text.push(other),
        }
    }
}

pub fn read_bytes(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix(r"\x")?;
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    (0..digits.len()).step_by(2).map(byte).collect()
}

//! Values on the wire. Every result comes as text.

use std::fmt::Write as _;

use bytes::BytesMut;
use postgres_protocol::{IsNull, Oid};

use crate::model::SqlValue;

/// The server infers the type from the statement.
const UNKNOWN: Oid = 0;
const BOOL: Oid = 16;
const BYTEA: Oid = 17;
const INT8: Oid = 20;
const INT2: Oid = 21;
const INT4: Oid = 23;
const OID: Oid = 26;
const FLOAT4: Oid = 700;
const FLOAT8: Oid = 701;
const NUMERIC: Oid = 1700;

/// A number has the type that it would have as a literal. No function that takes an `integer`
/// accepts a `bigint`, and a `numeric` keeps only 15 digits of a `double precision`.
pub fn type_of(value: &SqlValue) -> Oid {
    match value {
        SqlValue::Null | SqlValue::Text(_) => UNKNOWN,
        SqlValue::Boolean(_) => BOOL,
        SqlValue::Integer(number) if i32::try_from(*number).is_ok() => INT4,
        SqlValue::Integer(_) => INT8,
        // Before version 14, a `numeric` cannot be infinite.
        SqlValue::Real(number) if number.is_infinite() => FLOAT8,
        SqlValue::Real(_) => NUMERIC,
        SqlValue::Bytes(_) => BYTEA,
    }
}

/// 0 is text, and 1 binary.
pub fn format_of(value: &SqlValue) -> i16 {
    matches!(value, SqlValue::Bytes(_)).into()
}

pub fn encode(value: &SqlValue, to: &mut BytesMut) -> IsNull {
    match value {
        SqlValue::Null => return IsNull::Yes,
        SqlValue::Boolean(value) => to.extend_from_slice(if *value { b"t" } else { b"f" }),
        SqlValue::Integer(number) => _ = write!(to, "{number}"),
        SqlValue::Real(number) => _ = write!(to, "{number:e}"),
        SqlValue::Text(text) => to.extend_from_slice(text.as_bytes()),
        SqlValue::Bytes(bytes) => to.extend_from_slice(bytes),
    }
    IsNull::No
}

pub fn decode(kind: Oid, written: &[u8]) -> SqlValue {
    let text = String::from_utf8_lossy(written);
    let value = match kind {
        BOOL => Some(SqlValue::Boolean(text == "t")),
        INT2 | INT4 | INT8 | OID => text.parse().ok().map(SqlValue::Integer),
        FLOAT4 | FLOAT8 => text.parse().ok().map(SqlValue::Real),
        BYTEA => bytes(written).map(SqlValue::Bytes),
        _ => None,
    };
    value.unwrap_or_else(|| SqlValue::Text(text.into_owned()))
}

/// In either form of `bytea_output`.
fn bytes(mut written: &[u8]) -> Option<Vec<u8>> {
    if let Some(digits) = written.strip_prefix(b"\\x") {
        return hex::decode(digits).ok();
    }
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match written {
            [] => return Some(bytes),
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', rest @ ..] => {
                let (digits, rest) = rest.split_at_checked(3)?;
                (u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        written = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_bytes_in_both_forms() {
        for written in [r"\x005c41ff", r"\000\\A\377"] {
            assert_eq!(
                decode(BYTEA, written.as_bytes()),
                SqlValue::Bytes(vec![0, b'\\', b'A', 255])
            );
        }
        assert_eq!(decode(BYTEA, br"\37"), SqlValue::Text(r"\37".into()));
    }
}

//! A payload as JSON laid out, as text or as hex.

use std::fmt::Write as _;

use serde::Deserialize;

use crate::model::text;

const MAX_TEXT_BYTES: usize = 256 << 10;
const MAX_HEX_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    Json,
    Text,
    Hex,
}

impl View {
    /// Those that suit the payload, the best first.
    pub fn all_for(payload: &[u8]) -> &'static [Self] {
        // Parsing refuses deep nesting, which would take a vast indentation.
        if payload.len() <= MAX_TEXT_BYTES
            && serde_json::from_slice::<serde_json::Value>(payload).is_ok()
        {
            &[Self::Json, Self::Text, Self::Hex]
        } else if str::from_utf8(payload).is_ok_and(|text| !text.contains('\0')) {
            &[Self::Text, Self::Hex]
        } else {
            &[Self::Hex, Self::Text]
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Json => "JSON",
            Self::Text => "Text",
            Self::Hex => "Hex",
        }
    }

    /// The text, and whether it is only the beginning.
    pub fn show(self, payload: &[u8]) -> (String, bool) {
        let laid_out;
        let (bytes, most) = match self {
            Self::Json => {
                // This changes only white space, so the order of keys and every digit stay.
                laid_out = jsonformat::format(
                    &String::from_utf8_lossy(payload),
                    jsonformat::Indentation::TwoSpace,
                );
                (laid_out.as_bytes(), 2 * MAX_TEXT_BYTES)
            }
            Self::Text => (payload, MAX_TEXT_BYTES),
            Self::Hex => (payload, MAX_HEX_BYTES),
        };
        let shown = &bytes[..bytes.len().min(most)];
        (if self == Self::Hex { dump(shown) } else { lines(shown) }, shown.len() < bytes.len())
    }
}

/// Keeps line breaks, and escapes every other control character.
pub fn lines(bytes: &[u8]) -> String {
    let lines = bytes
        .split(|byte| *byte == b'\n')
        .map(|line| text::escaped(line.strip_suffix(b"\r").unwrap_or(line)));
    lines.collect::<Vec<_>>().join("\n")
}

fn dump(bytes: &[u8]) -> String {
    let mut dump = String::new();
    for (row, chunk) in bytes.chunks(16).enumerate() {
        let digits: String = chunk.iter().map(|byte| format!("{byte:02x} ")).collect();
        let readable = chunk
            .iter()
            .map(|byte| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '.' });
        writeln!(dump, "{:06x}  {digits:48} {}", row * 16, readable.collect::<String>()).ok();
    }
    dump
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn laying_json_out_keeps_its_order_digits_and_strings() {
        let (shown, _) =
            View::Json.show(br#"{"z":1.10,"a":[12345678901234567890123,"x, {\"y\": \\"]}"#);
        let expected = "{\n  \"z\": 1.10,\n  \"a\": [\n    12345678901234567890123,\n    \"x, {\\\"y\\\": \\\\\"\n  ]\n}";
        assert_eq!(shown.trim_end(), expected);
    }
}

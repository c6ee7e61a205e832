//! Showing text that others wrote, and amounts.

use std::fmt::{self, Write as _};
use std::time::Duration;

/// Shows text on one line, with nothing in it that a terminal or a log reader would act on.
pub struct Line<'a>(pub &'a str);

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_active(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// Control characters, line separators and changes of writing direction.
pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text on one line, and other bytes as escapes.
pub fn escaped(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| format!("{}{}", Line(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

/// The start of a payload on one line: its text, or hex if it is not text.
pub fn preview(payload: &[u8], max_bytes: usize) -> String {
    match str::from_utf8(payload) {
        Ok(text) => Line(&clip(text, max_bytes)).to_string(),
        Err(_) => {
            format!(
                "hex {}",
                clip(&hex::encode(&payload[..payload.len().min(max_bytes)]), max_bytes)
            )
        }
    }
}

/// "reject [no-name]: there is no name".
pub fn failure(cause: &str, code: &str, reason: &str) -> String {
    match code {
        "" => format!("{cause}: {reason}"),
        code => format!("{cause} [{code}]: {reason}"),
    }
}

/// At most `max_bytes` of the text, and an ellipsis if there was more.
pub fn clip(text: &str, max_bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    let mark = if kept.len() < text.len() { "…" } else { "" };
    format!("{kept}{mark}")
}

/// A duration as the config would spell it, to the millisecond.
pub fn duration(duration: Duration) -> impl fmt::Display {
    let millis = duration.subsec_millis() * 1_000_000;
    humantime::format_duration(Duration::new(duration.as_secs(), millis))
}

/// "12,345".
pub fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// "1 message", "2 messages".
pub fn count(number: impl fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    let plural = if number == "1" { "" } else { "s" };
    format!("{number} {noun}{plural}")
}

/// "0-3, 7", for numbers in rising order.
pub fn ranges(numbers: impl IntoIterator<Item = u16>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        one => one.iter().map(u16::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_no_breaks_or_escape_codes() {
        let shown = Line("é\n\x1b[2J\u{9b}\u{202e}\"").to_string();
        assert_eq!(shown, r#"é\n\u{1b}[2J\u{9b}\u{202e}""#);
    }

    #[test]
    fn clips_between_characters() {
        assert_eq!(clip("aéb", 2), "a…");
        assert_eq!(clip("aéb", 4), "aéb");
    }
}

//! How two results differ. JSON is compared by value, so neither key order nor spacing counts.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{KvWrites, Unsent};
use crate::config::cases::Part;
use crate::model::{Changes, Header, Mask, Timer, Write, headers, text};

/// For one payload.
const MAX_CHANGES: usize = 20;
/// Each level is parsed again, so what lies deeper is compared as text.
const MAX_DEPTH: usize = 32;
const SHOWN_BYTES: usize = 200;

/// One place where they differ. A side is absent if it has nothing there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    pub at: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Change {
    /// `None` if they are the same.
    pub fn between(at: impl Into<String>, old: Option<&str>, new: Option<&str>) -> Option<Self> {
        let same_start = old.zip(new).map_or(0, |(old, new)| {
            old.floor_char_boundary(
                old.bytes().zip(new.bytes()).take_while(|(a, b)| a == b).count(),
            )
        });
        // Shows long texts from a little before where they part.
        let show = |side: &str| match side
            .floor_char_boundary(same_start.saturating_sub(SHOWN_BYTES / 2))
        {
            0 => text::clip(side, SHOWN_BYTES),
            from => format!("…{}", text::clip(&side[from..], SHOWN_BYTES)),
        };
        (old != new).then(|| Self {
            at: text::clip(&at.into(), SHOWN_BYTES),
            old: old.map(show),
            new: new.map(show),
        })
    }
}

fn of_bytes(at: &str, old: Option<&[u8]>, new: Option<&[u8]>) -> Option<Change> {
    let show = |bytes: &[u8]| {
        match str::from_utf8(bytes) {
            // Quotes show a difference in white space.
            Ok(text) if old.is_some() && new.is_some() => format!("{text:?}"),
            Ok(text) => text.to_owned(),
            Err(_) => format!("hex {}", hex::encode(bytes)),
        }
    };
    if old == new {
        return None;
    }
    Change::between(at, old.map(show).as_deref(), new.map(show).as_deref())
}

pub fn of_payloads(at: &str, old: Option<&[u8]>, new: Option<&[u8]>) -> Vec<Change> {
    let mut changes = Vec::new();
    match (old.map(serde_json::from_slice), new.map(serde_json::from_slice)) {
        (Some(Ok(old)), Some(Ok(new))) => of_json(&format!("{at} "), old, new, 0, &mut changes),
        _ => changes.extend(of_bytes(at, old, new)),
    }
    changes
}

/// The members of an object or a list. Raw values keep every digit of a number.
fn members(value: &RawValue) -> Option<BTreeMap<(usize, String), &RawValue>> {
    Some(if value.get().starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
        items
            .into_iter()
            .enumerate()
            .map(|(index, item)| ((index, index.to_string()), item))
            .collect()
    } else {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(value.get()).ok()?;
        fields.into_iter().map(|(key, value)| ((0, key), value)).collect()
    })
}

fn of_json(at: &str, old: &RawValue, new: &RawValue, depth: usize, changes: &mut Vec<Change>) {
    let (old_text, new_text) = (old.get(), new.get());
    if old_text == new_text || changes.len() >= MAX_CHANGES || is_same_scalar(old_text, new_text) {
        return;
    }
    let is_same_kind = depth < MAX_DEPTH && old_text.chars().next() == new_text.chars().next();
    let Some((old, new)) = is_same_kind.then(|| members(old).zip(members(new))).flatten() else {
        return changes.extend(Change::between(at.trim_end(), Some(old_text), Some(new_text)));
    };
    for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        if changes.len() >= MAX_CHANGES {
            return;
        }
        let at = format!(
            "{at}/{}",
            text::clip(&key.1, SHOWN_BYTES).replace('~', "~0").replace('/', "~1")
        );
        match (old.get(key), new.get(key)) {
            (Some(old), Some(new)) => of_json(&at, old, new, depth + 1, changes),
            (old, new) => {
                changes.extend(Change::between(at, old.map(|v| v.get()), new.map(|v| v.get())))
            }
        }
    }
}

/// Such as 1 and 1.0, or one text with and without escapes.
fn is_same_scalar(old: &str, new: &str) -> bool {
    // A float tells apart all numbers of up to 15 digits.
    let number = |json: &str| {
        json.parse::<f64>().ok().filter(|number| json.len() <= 15 && number.is_finite())
    };
    let text = |json: &str| serde_json::from_str::<String>(json).ok();
    number(old).is_some_and(|old| number(new) == Some(old))
        || text(old).is_some_and(|old| text(new) == Some(old))
}

/// Compares only what the part gives.
pub fn of_part(at: &str, expected: &Part, found: &[Header], body: &[u8]) -> Vec<Change> {
    let header = |Header { name, value }: Header| {
        Change::between(format!("{at} header {name}"), Some(&value), headers::find(found, &name))
    };
    let mut changes: Vec<Change> = expected.headers().into_iter().filter_map(header).collect();
    match expected.body.as_deref() {
        None => {}
        wanted if expected.is_json() => changes.extend(of_payloads(at, wanted, Some(body))),
        wanted => changes.extend(of_bytes(at, wanted, Some(body))),
    }
    changes
}

/// An output in a few words.
pub fn summary(on: &str, payload: &[u8]) -> String {
    format!("{} {}", subject(on), text::preview(payload, SHOWN_BYTES))
}

pub fn subject(subject: &str) -> &str {
    if subject.is_empty() { "(a reminder)" } else { subject }
}

/// A due time, and how far ahead it is.
pub fn due(due: Timestamp, now: Timestamp) -> String {
    match due.duration_since(now).try_into() {
        Ok(ahead) => format!("{due} (in {})", text::duration(ahead)),
        Err(_) => format!("{due} (past)"),
    }
}

/// Pairs them by label, since their order may differ from call to call.
fn paired<T>(
    sides: [&[T]; 2],
    label: impl Fn(&T) -> String,
    compare: impl Fn(&str, Option<&T>, Option<&T>) -> Vec<Change>,
) -> Vec<Change> {
    let mut by_label: BTreeMap<String, [Vec<&T>; 2]> = BTreeMap::new();
    for (side, items) in sides.into_iter().enumerate() {
        items.iter().for_each(|item| by_label.entry(label(item)).or_default()[side].push(item));
    }
    let mut changes = Vec::new();
    for (label, [old, new]) in by_label {
        let count = old.len().max(new.len());
        for index in 0..count {
            let at = if count > 1 { format!("{label} #{}", index + 1) } else { label.clone() };
            changes.extend(compare(&at, old.get(index).copied(), new.get(index).copied()));
        }
    }
    changes
}

pub fn of_outputs(old: &[Write], new: &[Write]) -> Vec<Change> {
    paired([old, new], |output| output.subject.clone(), of_output)
}

fn of_output(at: &str, old: Option<&Write>, new: Option<&Write>) -> Vec<Change> {
    let mut changes = of_payloads(at, old.map(|it| &*it.payload), new.map(|it| &*it.payload));
    changes.extend(old.zip(new).into_iter().flat_map(|(old, new)| of_envelopes(at, old, new)));
    changes
}

/// `before` is the value that both calls began with.
pub fn of_changes(before: Option<&[u8]>, old: &Changes, new: &Changes) -> Vec<Change> {
    let [was, is] = [old, new].map(|side| side.value.as_ref().map_or(before, Option::as_deref));
    let mut changes = of_payloads("state", was, is);
    changes.extend(paired(
        [&old.cancelled, &new.cancelled],
        |name| format!("timer {name}"),
        |at, old, new| {
            Vec::from_iter(Change::between(
                at,
                old.and(Some("cancelled")),
                new.and(Some("cancelled")),
            ))
        },
    ));
    let label = |timer: &Timer| match &timer.name {
        Some(name) => format!("timer {name}"),
        None if timer.is_reminder() => "reminder".into(),
        None => format!("timer on {}", timer.output.subject),
    };
    changes.extend(paired([&old.timers, &new.timers], label, |at, old, new| {
        let [was, is] = [old, new].map(|side| side.map(|timer| timer.due.to_string()));
        let due = Change::between(format!("{at} due"), was.as_deref(), is.as_deref());
        due.into_iter()
            .chain(of_output(at, old.map(|it| &it.output), new.map(|it| &it.output)))
            .collect()
    }));
    changes
}

fn of_headers(at: &str, old: &[Header], new: &[Header]) -> Vec<Change> {
    let mut by_name: BTreeMap<&str, [Option<String>; 2]> = BTreeMap::new();
    for (side, headers) in [old, new].into_iter().enumerate() {
        for Header { name, value } in headers {
            let all = &mut by_name.entry(name).or_default()[side];
            *all = Some(all.take().map_or(value.clone(), |all| all + ", " + value));
        }
    }
    let change = |(name, [old, new]): (&str, [Option<String>; 2])| {
        Change::between(format!("{at} header {name}"), old.as_deref(), new.as_deref())
    };
    by_name.into_iter().filter_map(change).collect()
}

fn of_envelopes(at: &str, old: &Write, new: &Write) -> Vec<Change> {
    let mut changes = of_headers(at, &old.headers, &new.headers);
    let [was, is] = [old, new].map(|output| Some(subject(&output.subject)));
    changes.extend(Change::between(format!("{at} subject"), was, is));
    // An id can derive from the payload, whose change is reported already.
    if old.payload == new.payload {
        let [old, new] = [old, new].map(|output| output.stamp.map(|stamp| stamp.id.to_string()));
        changes.extend(Change::between(
            format!("{at} id for deduplication"),
            old.as_deref(),
            new.as_deref(),
        ));
    }
    changes
}

/// Requests often carry secrets, which the changes do not show.
pub fn of_requests(sides: [Option<&Unsent>; 2], mask: &Mask) -> Vec<Change> {
    let compare = |show: &dyn Fn(&[u8]) -> Vec<u8>| {
        let text = |text: &str| String::from_utf8_lossy(&show(text.as_bytes())).into_owned();
        let [old, new] = sides.map(|side| side.map(|request| text(&request.name)));
        let mut changes =
            Vec::from_iter(Change::between("request", old.as_deref(), new.as_deref()));
        if let [Some(old), Some(new)] = sides {
            let header = |it: &Header| Header::new(it.name.to_ascii_lowercase(), text(&it.value));
            let headers = [old, new].map(|side| Vec::from_iter(side.headers.iter().map(header)));
            changes.extend(of_headers("request", &headers[0], &headers[1]));
            changes.extend(of_payloads(
                "request body",
                Some(&show(&old.body)),
                Some(&show(&new.body)),
            ));
        }
        changes
    };
    let mut unmasked = compare(&<[u8]>::to_vec);
    if !unmasked.is_empty() {
        let masked = compare(&|bytes| mask.head(bytes, bytes.len()).into());
        if !masked.is_empty() {
            return masked;
        }
    }
    for change in &mut unmasked {
        let hidden = || Some("(a secret, or bytes that are not text)".to_owned());
        *change = Change { at: mask.head(&change.at, SHOWN_BYTES), old: hidden(), new: hidden() };
    }
    unmasked
}

pub fn of_kv_writes(old: &KvWrites, new: &KvWrites) -> Vec<Change> {
    fn value<'a>(writes: &'a KvWrites, key: &(String, String)) -> Option<&'a [u8]> {
        writes.get(key).map(|value| value.as_deref().unwrap_or(b"(deleted)"))
    }
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let changes = |key: &(String, String)| {
        of_payloads(&format!("kv {} {}", key.0, key.1), value(old, key), value(new, key))
    };
    keys.into_iter().flat_map(changes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(old: &str, new: &str) -> Vec<String> {
        let side = |side: Option<String>| side.unwrap_or("-".into());
        let found = of_payloads("p", Some(old.as_bytes()), Some(new.as_bytes()));
        found
            .into_iter()
            .map(|Change { at, old, new }| format!("{at}: {} {}", side(old), side(new)))
            .collect()
    }

    #[test]
    fn the_spelling_of_json_is_no_change() {
        assert!(changes(r#"{"a":1,"b":["é"]}"#, r#" { "b": ["\u00e9"], "a": 1.0 }"#).is_empty());
    }

    #[test]
    fn names_each_place_that_differs() {
        assert_eq!(
            changes(
                r#"{"a/b":{"c":1},"d":[1,2],"e":{}}"#,
                r#"{"a/b":{"c":"1"},"d":[1],"e":[],"f":null}"#
            ),
            [r#"p /a~1b/c: 1 "1""#, "p /d/1: 2 -", "p /e: {} []", "p /f: - null"]
        );
        assert_eq!(changes("one ", "one"), [r#"p: "one " "one""#]);
    }

    #[test]
    fn sees_the_last_digit_of_a_long_number_and_the_end_of_a_long_text() {
        assert_eq!(changes("[123456789012345678901]", "[123456789012345678902]").len(), 1);
        let long = "é".repeat(5_000);
        assert!(changes(&format!("{long}a"), &format!("{long}b"))[0].ends_with("éb\""));
    }

    #[test]
    fn deep_nesting_is_compared_as_text() {
        let nest = |core: &str| format!("{}{core}{}", "[".repeat(50_000), "]".repeat(50_000));
        assert_eq!(changes(&nest("1"), &nest("2")).len(), 1);
    }
}

//! Reads what was typed into the search box, which takes the arguments of `caddis trace`.

use crate::config::StreamName;
use crate::ops::dead_letters::parse_time;
use crate::ops::trace::{DEFAULT_MATCHES, MAX_MATCHES, Query, Wanted};

/// The stream may be left out if `sources` has only one. A value may hold spaces without quotes.
pub fn query(typed: &str, sources: &[&str]) -> Result<Query, String> {
    let typed = format!(" {}", typed.strip_prefix("caddis trace ").unwrap_or(typed));
    let mut parts = typed.split(" --").map(str::trim);
    let start = parts.next().unwrap_or_default();
    let (mut key, mut since, mut limit) = (None, None, None);
    for option in parts {
        let (name, value) = option.split_once([' ', '=']).unwrap_or((option, ""));
        let (value, plain) = (value.trim(), unquoted(value.trim()));
        match name {
            "match" if key.is_none() => key = Some(value),
            "since" => {
                since = Some(parse_time(plain).map_err(|fix| format!("After --since, {fix}."))?)
            }
            "limit" => {
                let number = plain.parse().ok().filter(|it| (1..=MAX_MATCHES).contains(it));
                let fix = || format!("After --limit, write a number from 1 to {MAX_MATCHES}.");
                limit = Some(number.ok_or_else(fix)?);
            }
            _ => {
                return Err(format!(
                    "Leave out --{name}. A search takes one key, --since and --limit."
                ));
            }
        }
    }
    let (stream, wanted) = match (key, start.split_once(' ')) {
        (Some(key), _) => (start, key),
        (None, Some((first, rest))) if !first.contains('=') => (first, rest.trim()),
        (None, _) => ("", start),
    };
    let stream = match (stream, sources) {
        ("", [only]) => only,
        ("", all) => return Err(format!("Begin with a stream, such as {}.", all.join(" or "))),
        _ => stream,
    };
    let wanted = match wanted.parse::<u64>() {
        Ok(0) => return Err("Sequences begin at 1.".into()),
        Ok(_) if since.is_some() || limit.is_some() => {
            return Err("A sequence needs no --since and no --limit.".into());
        }
        Ok(sequence) => Wanted::Sequence(sequence),
        Err(_) => {
            let matching = without_quotes(wanted).parse();
            let matching = matching.map_err(|fix| format!("That is no sequence or key: {fix}."))?;
            Wanted::Matching { matching, since, limit: limit.unwrap_or(DEFAULT_MATCHES) }
        }
    };
    let stream =
        StreamName::try_from(stream.to_owned()).map_err(|fix| format!("Stream: {fix}."))?;
    Ok(Query { stream, wanted })
}

fn unquoted(text: &str) -> &str {
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or_else(|| within('\'')).unwrap_or(text)
}

/// As a shell does, it takes off one pair of quotes: around the whole, or around the value.
fn without_quotes(matching: &str) -> String {
    match matching.split_once('=') {
        Some((key, value)) if unquoted(matching) == matching => {
            format!("{key}={}", unquoted(value))
        }
        _ => unquoted(matching).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_option_and_no_quote_becomes_part_of_the_value() {
        let read = |typed| match query(typed, &["IN"]).map(|it| it.wanted) {
            Ok(Wanted::Matching { matching, since, limit }) => {
                format!("{matching} {} {limit}", since.is_some())
            }
            Ok(Wanted::Sequence(sequence)) => sequence.to_string(),
            Err(complaint) => complaint,
        };
        for (typed, expected) in [
            ("IN 42", "42"),
            ("IN --match json:/id=1234 --limit 500", "json:/id=1234 false 500"),
            ("caddis trace IN --since=2h --match=json:/id=\"12\"", "json:/id=12 true 100"),
            ("--match 'header:A=\"b c\"'", "header:A=\"b c\" false 100"),
            ("json:/name=Ann Lee --since 2027-01-02 17:56:11 UTC", "json:/name=Ann Lee true 100"),
            ("IN json:/id=1 --json", "Leave out --json."),
            ("IN json:/id=1 --limit 1001", "After --limit"),
            ("IN json:/id=1 --match json:/id=2", "Stream:"),
        ] {
            assert!(read(typed).starts_with(expected), "{typed}: {}", read(typed));
        }
    }
}

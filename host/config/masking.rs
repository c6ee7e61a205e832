//! Hides what could be a secret in the lines of a file that an error shows.

use std::ops::Range;

/// The text with every value that could be a password starred out, byte for byte. It goes by
/// words in the line and in its table's name, since a line with a mistake may not parse.
pub(super) fn masked(text: &str) -> String {
    let (mut masked, mut in_telling_table) = (String::with_capacity(text.len()), false);
    for line in text.split_inclusive(['\n', '\r']) {
        let is_header = line.trim_start().starts_with('[');
        if is_header {
            in_telling_table = is_telling_table(line);
        }
        if is_header || !(in_telling_table || is_telling_line(line)) {
            masked.push_str(line);
            continue;
        }
        let value_from = line.find(['=', ':']).map_or(0, |sign| sign + 1);
        let mut keys = inline_keys(line).into_iter().peekable();
        for (at, c) in line.char_indices() {
            keys.next_if(|key| key.end <= at);
            let is_key = at < value_from || keys.peek().is_some_and(|key| key.contains(&at));
            if is_key || c.is_whitespace() || "\"'{}[]=,".contains(c) {
                masked.push(c);
            } else {
                masked.extend(std::iter::repeat_n('*', c.len_utf8()));
            }
        }
    }
    masked
}

/// The keys of inline tables: each word outside quotes that follows `{` or `,` and precedes ` =`
/// or `="`. A password that lacks its quotes may hold `=`, but hardly so.
fn inline_keys(line: &str) -> Vec<Range<usize>> {
    let (mut keys, mut quote, mut is_escaped) = (Vec::new(), None, false);
    for (at, c) in line.char_indices() {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (Some('"'), '\\') => is_escaped = true,
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') => quote = Some(c),
            (None, '#') => break,
            (None, '{' | ',') => {
                let word = line[at + 1..].trim_start();
                let rest = word
                    .trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_-.".contains(c));
                if rest.starts_with(" =") || rest.starts_with("=\"") {
                    keys.push(line.len() - word.len()..line.len() - rest.len());
                }
            }
            _ => {}
        }
    }
    keys
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c)).filter(|word| !word.is_empty())
}

fn is_telling(text: &str) -> bool {
    has_any(text, &["nats", "admin", "config", "databases", "postgres"]) || may_be_secret(text)
}

/// The name of a pipeline, a stream or a bucket says nothing about what is in its table.
fn is_telling_table(header: &str) -> bool {
    let path = Vec::from_iter(words(header.split(']').next().unwrap_or_default()));
    let is_named = matches!(path[..], ["pipelines" | "streams" | "buckets", ..]);
    path.iter()
        .skip(if is_named { 2 } else { 0 })
        .any(|word| *word != "per_key" && is_telling(word))
}

fn is_telling_line(line: &str) -> bool {
    const HARMLESS: &[&str] = &[
        "order",
        "dedupe",
        "once",
        "per_key",
        "handler",
        "stream",
        "subjects",
        "consumer",
        "allow",
        "publish",
        "publish_core",
        "request",
        "kv",
        "name",
        "pipeline",
        "failure",
        "cache_dir",
        "watch",
    ];
    let mut words = Vec::from_iter(words(line));
    // A whole pipeline may stand on one line.
    if words.contains(&"config") {
        return true;
    }
    // Its `@` begins a word such as `@daily`.
    if words.first() == Some(&"schedule") {
        return false;
    }
    if words.first().is_some_and(|first| HARMLESS.contains(first)) {
        return line.contains('@');
    }
    let is_message_key =
        |pair: &[&str]| matches!(pair, ["key", "id" | "subject" | "header" | "json"]);
    if let Some(at) = words.windows(2).position(is_message_key) {
        words.truncate(at);
    }
    line.contains('@') || words.into_iter().any(is_telling)
}

fn has_any(text: &str, words: &[&str]) -> bool {
    let text = text.to_ascii_lowercase();
    words.iter().any(|word| text.contains(word))
}

pub(super) fn may_be_secret(text: &str) -> bool {
    has_any(text, &["pass", "pwd", "token", "key", "cred", "secret", "auth", "bearer", "hook", "@"])
}

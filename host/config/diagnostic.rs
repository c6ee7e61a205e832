//! Shows a mistake with its file, line, key and a likely fix.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use toml::de::{DeTable, DeValue};

use crate::model::text;

const MAX_SHOWN: usize = 10;

/// A mistake in the config, ready to print. It means exit status 2.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{rendered}")]
pub struct ConfigError {
    summary: String,
    /// The file and the line of the first mistake.
    place: Option<String>,
    rendered: String,
}

impl ConfigError {
    pub fn plain(problem: &str, help: &str) -> Self {
        Self::render(problem, None, help)
    }

    /// The problem and the fix on one line, for a log.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// The summary, for those who cannot see the rest.
    pub fn located(&self) -> String {
        self.place.iter().map(|place| format!("{place}: ")).collect::<String>() + &self.summary
    }

    pub fn join(errors: impl IntoIterator<Item = Self>) -> Option<Self> {
        errors.into_iter().reduce(|all, next| Self {
            summary: format!("{}; {}", all.summary, next.summary),
            rendered: format!("{}\n\n{}", all.rendered, next.rendered),
            place: all.place,
        })
    }

    fn render(problem: &str, place: Option<(&Source, Range<usize>)>, help: &str) -> Self {
        let shown =
            place.map(|(source, span)| (source.path.to_string_lossy(), source.masked(), span));
        let mut group = Group::with_title(Level::ERROR.primary_title(problem));
        if let Some((path, text, span)) = &shown {
            let mark = AnnotationKind::Primary.span(span.clone());
            group = group.element(Snippet::source(text).path(&**path).annotation(mark));
        }
        let mut summary = problem.to_owned();
        if !help.is_empty() {
            group = group.element(Level::HELP.message(text::Line(help).to_string()));
            summary = format!("{problem}; {help}");
        }
        let place = shown.as_ref().map(|(path, text, span)| {
            let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
            format!("{path}:{line}")
        });
        Self { summary, place, rendered: Renderer::plain().render(&[group]) }
    }
}

/// A problem with the value at a key.
#[derive(Clone, Debug)]
pub struct Mistake {
    key: Vec<String>,
    problem: String,
    help: String,
}

impl Mistake {
    pub fn new(key: &[&str], problem: impl fmt::Display, help: impl fmt::Display) -> Self {
        Self {
            key: key.iter().map(ToString::to_string).collect(),
            problem: problem.to_string(),
            help: help.to_string(),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Source {
    path: PathBuf,
    text: String,
    places: BTreeMap<Vec<String>, Place>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// Where a key and its value stand in the text.
#[derive(Clone)]
struct Place {
    name: Range<usize>,
    value: Range<usize>,
}

impl Source {
    pub fn new(path: &Path, text: &str) -> Self {
        // Or a string of several lines would depend on where the file was saved.
        let text = text.replace("\r\n", "\n");
        let mut places = BTreeMap::new();
        find_places(DeTable::parse_recoverable(&text).0.get_ref(), &[], &mut places);
        Self { path: path.to_owned(), text, places }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn states(&self, key: &[&str]) -> bool {
        self.written(key).is_some()
    }

    /// A value as it stands in the file.
    pub fn written(&self, key: &[&str]) -> Option<&str> {
        self.text.get(
            self.places
                .get(&key.iter().map(ToString::to_string).collect::<Vec<_>>())?
                .value
                .clone(),
        )
    }

    pub fn explain(&self, mistakes: &[Mistake]) -> ConfigError {
        let shown = mistakes.iter().take(MAX_SHOWN).map(|mistake| {
            let nearest = (1..=mistake.key.len())
                .rev()
                .find_map(|depth| self.places.get(&mistake.key[..depth]));
            let problem = format!("{}: {}", mistake.key.join("."), mistake.problem);
            let place = nearest.map(|place| (self, place.name.clone()));
            ConfigError::render(&problem, place, &mistake.help)
        });
        ConfigError::join(shown).unwrap_or_else(|| ConfigError::plain("the config is invalid", ""))
    }

    pub fn explain_at(&self, span: Range<usize>, problem: &str, help: &str) -> ConfigError {
        ConfigError::render(problem, Some((self, span)), help)
    }

    pub fn explain_toml(&self, error: &toml::de::Error) -> ConfigError {
        let span = error.span().unwrap_or_default();
        let within = |outer: &Range<usize>| outer.start <= span.start && span.end <= outer.end;
        let around =
            self.places.iter().filter(|(_, place)| within(&place.name) || within(&place.value));
        let key = around
            .max_by_key(|(key, place)| (within(&place.name), key.len()))
            .map(|(key, _)| key.join("."));
        let (problem, help) = if DeTable::parse(&self.text).is_ok() {
            reword(error.message())
        } else {
            let start = self.text[..self.text.floor_char_boundary(span.start)]
                .rfind('\n')
                .map_or(0, |at| at + 1);
            let line = self.text[start..].lines().next().unwrap_or_default();
            (error.message().to_owned(), syntax_help(error.message(), line).to_owned())
        };
        let problem = key.map_or(problem.clone(), |key| format!("{key}: {problem}"));
        ConfigError::render(&problem, Some((self, span)), &help)
    }

    /// The text with every value that could be a password starred out, byte for byte. It goes by
    /// words in the line and in its table's name, since a line with a mistake may not parse.
    fn masked(&self) -> String {
        let (mut masked, mut in_telling_table) = (String::with_capacity(self.text.len()), false);
        for line in self.text.split_inclusive(['\n', '\r']) {
            let is_header = line.trim_start().starts_with('[');
            if is_header {
                in_telling_table = is_telling_table(line);
            }
            let hide_from = (!is_header && (in_telling_table || is_telling_line(line)))
                .then(|| line.find(['=', ':']).map_or(0, |sign| sign + 1));
            for (at, c) in line.char_indices() {
                if hide_from.is_some_and(|from| at >= from)
                    && !c.is_whitespace()
                    && !"\"'{}[]=,".contains(c)
                {
                    masked.extend(std::iter::repeat_n('*', c.len_utf8()));
                } else {
                    masked.push(c);
                }
            }
        }
        masked
    }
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

fn find_places(table: &DeTable<'_>, parent: &[String], places: &mut BTreeMap<Vec<String>, Place>) {
    for (name, value) in table {
        let key = [parent, &[name.get_ref().to_string()]].concat();
        if let DeValue::Table(inner) = value.get_ref() {
            find_places(inner, &key, places);
        }
        places.insert(key, Place { name: name.span(), value: value.span() });
    }
}

/// Turns serde's wording into a problem and a fix. Our own messages separate the two with "; ".
fn reword(message: &str) -> (String, String) {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    let suggest = |noun: &str, given: &str, known: &[&str]| match closest(given, known) {
        Some(likely) => format!("did you mean `{likely}`?"),
        None => format!("the {noun} here are: {}", known.join(", ")),
    };
    match quoted.as_slice() {
        [given, known @ ..] if message.starts_with("unknown field") => {
            let is_case = known.contains(&"kv_after") || known.contains(&"due");
            let help = match home_of(given).filter(|_| !is_case) {
                Some(table) => format!("`{given}` belongs under {table}"),
                None if known.contains(&"no_answer")
                    && (["outputs", "failure", "timers", "cancelled", "state_cleared"]
                        .contains(given)
                        || given.ends_with("_after")) =>
                {
                    "move it above [[case.http]], whose table it is in now".into()
                }
                None => suggest("keys", given, known),
            };
            ("unknown key".into(), help)
        }
        [given, known @ ..] if message.starts_with("unknown variant") => {
            (format!("`{given}` is not a choice"), suggest("choices", given, known))
        }
        [key] if message.starts_with("missing field") => (
            format!("the key `{key}` is missing"),
            format!("add a line `{key} = ...` to this table"),
        ),
        _ if message.starts_with("invalid type") => {
            // serde quotes the value, which could be a secret.
            let (found, wanted) = message.rsplit_once(", expected ").unwrap_or((message, ""));
            let found = found.split([' ', ',']).nth(2).unwrap_or("value");
            let found = found.replace("sequence", "list").replace("map", "table");
            let wanted = match wanted {
                "a sequence" => "a list, such as [\"a\", \"b\"]",
                "a boolean" => "true or false, without quotes",
                "a map" => "a table",
                "path string" => "a path in quotes",
                other => other,
            };
            (format!("this {found} is the wrong kind of value"), format!("write {wanted}"))
        }
        _ => {
            let (problem, help) = message.rsplit_once("; ").unwrap_or((message, ""));
            (problem.into(), help.into())
        }
    }
}

/// The table of each key that is often put in another.
fn home_of(key: &str) -> Option<&'static str> {
    Some(match key {
        "namespace" | "provision" | "drain_timeout" | "memory_budget" | "cache_dir" => {
            "no table: move it to the top"
        }
        "url" => "[nats]",
        "handler" | "concurrency" | "ack_wait" | "max_ack_pending" => "[pipelines.NAME]",
        "fuel" | "memory" | "timeout" | "http_timeout" | "request_timeout" => {
            "[pipelines.NAME.limits]"
        }
        "max_attempts" | "initial_delay" | "max_delay" | "jitter" => "[pipelines.NAME.retry]",
        "publish" | "publish_core" | "request" | "kv" => "[pipelines.NAME.allow]",
        _ => return None,
    })
}

fn syntax_help(message: &str, line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line endings"
    } else if line.contains(|c: char| !c.is_ascii() && c.is_whitespace() || c == '\u{200b}') {
        "the line holds a non-breaking or other unusual space; type it again with plain ones"
    } else if message.contains("duplicate") {
        "a key or a table may stand only once; remove or rename one"
    } else if message.contains("escape") {
        "write a path with forward slashes, or in 'single quotes'"
    } else {
        "this is not valid TOML; a line reads `key = \"text\"`, with durations and sizes in quotes"
    }
}

/// The known word that `given` is most likely a slip for.
pub(super) fn closest<'a>(given: &str, known: &[&'a str]) -> Option<&'a str> {
    let given = text::clip(given, 100).to_lowercase();
    known
        .iter()
        .map(|word| (strsim::jaro_winkler(&given, &word.to_lowercase()), *word))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

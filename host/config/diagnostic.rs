//! Shows a mistake with its file, line, key and a likely fix.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use toml::de::{DeTable, DeValue};

use super::masking::masked;
use super::{habits, unknown_key};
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
            place.map(|(source, span)| (source.path.to_string_lossy(), masked(&source.text), span));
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
        let nearest = around.max_by_key(|(key, place)| (within(&place.name), key.len()));
        let key = nearest.map_or(&[][..], |(key, _)| key);
        let (problem, help) = if DeTable::parse(&self.text).is_ok() {
            let written = nearest.and_then(|(_, place)| self.text.get(place.value.clone()));
            let (problem, help) = reword(error.message(), key, written.unwrap_or_default());
            let habit = self.text.get(span.clone()).and_then(|value| habits::for_value(key, value));
            (problem, habit.map_or(help, Into::into))
        } else {
            let start = self.text[..self.text.floor_char_boundary(span.start)]
                .rfind('\n')
                .map_or(0, |at| at + 1);
            let line = self.text[start..].lines().next().unwrap_or_default();
            (error.message().to_owned(), syntax_help(error.message(), line).to_owned())
        };
        let problem =
            if key.is_empty() { problem } else { format!("{}: {problem}", key.join(".")) };
        ConfigError::render(&problem, Some((self, span)), &help)
    }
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
fn reword(message: &str, key: &[String], written: &str) -> (String, String) {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    match quoted.as_slice() {
        [given, known @ ..] if message.starts_with("unknown field") => {
            ("unknown key".into(), unknown_key::help(key, given, written, known))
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
            let found = found
                .replace("sequence", "list")
                .replace("map", "table")
                .replace("floating", "number");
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

pub(super) fn suggest(noun: &str, given: &str, known: &[&str]) -> String {
    match closest(given, known) {
        Some(likely) => format!("did you mean `{likely}`?"),
        None => format!("the {noun} here are: {}", known.join(", ")),
    }
}

fn syntax_help(message: &str, line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line endings"
    } else if line.contains(|c: char| !c.is_ascii() && c.is_whitespace() || c == '\u{200b}') {
        "the line holds a non-breaking or other unusual space; type it again with plain ones"
    } else if message.contains("duplicate") {
        "a key or a table may appear only once; remove or rename one"
    } else if message.contains("escape") {
        "write a path with forward slashes, or in 'single quotes'"
    } else {
        "this is not valid TOML; write each setting as `key = \"text\"`, with durations and sizes \
         in quotes"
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

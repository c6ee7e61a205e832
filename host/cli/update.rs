//! `caddis update`

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};

use super::output;
use super::project::{self, Language, Record};
use crate::config::ConfigError;
use crate::model::text::Line;

/// A file that every version of each SDK has. TypeScript has JavaScript's SDK.
const MARKS: [(&str, Language); 4] = [
    ("sdk/wit/handler.wit", Language::Rust),
    ("caddis/component.wat", Language::Go),
    ("src/caddis/_component.py", Language::Python),
    ("src/caddis/component.js", Language::Js),
];
/// These are the author's, and also hold what the build needs.
const SETTINGS: [&str; 4] =
    [".cargo/config.toml", "requirements.txt", "package.json", "tsconfig.json"];

#[derive(clap::Args)]
pub struct Args {
    /// The project, as `caddis new` made it
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also replace the SDK's files that you have edited, and keep each of yours as FILE.orig
    #[arg(long)]
    force: bool,
}

struct Change {
    path: String,
    /// `None` removes the file.
    text: Option<String>,
    found: Found,
}

#[derive(Clone, Copy, PartialEq)]
enum Found {
    Nothing,
    AsWritten,
    Edited,
    /// Edited, but the same in both versions of the SDK, so it can stay.
    Kept,
}

pub fn run(Args { folder, dry_run, force }: Args) -> anyhow::Result<()> {
    let language = find_language(&folder)?;
    let (old, new) = (Record::read(&folder, language)?, Record::of(&language.sdk_files()));
    if old.is_newer_than(&new) {
        let problem = format!("the project has the SDK of Caddis {}", Line(&old.caddis));
        bail!(ConfigError::plain(
            &problem,
            &format!("this is {}, so install a newer one", new.caddis)
        ));
    }
    let changes = plan(&folder, language, &old, &new)?;
    let edited = changes.iter().filter(|change| change.found == Found::Edited);
    let edited = Vec::from_iter(edited.map(|change| change.path.as_str()));
    if !(edited.is_empty() || force) {
        bail!(
            "nothing was changed, because the update would replace your edits in {}; \
             with --force it does, and keeps each of your files as FILE.orig",
            edited.join(", ")
        );
    }
    // Nothing is printed before the end, so that a closed pipe cannot leave half an update.
    let mut lines = Vec::new();
    for change in &changes {
        let backup = (change.found == Found::Edited).then(|| backup_of(&folder, &change.path));
        if !dry_run {
            change.apply(&folder, backup.as_deref())?;
        }
        lines.push(change.describe(backup.as_deref()));
    }
    // Last, so that an update which was cut short can run again.
    if !dry_run && old != new {
        new.write(&folder)?;
    }
    let version = &new.caddis;
    lines.push(match (changes.iter().all(|change| change.found == Found::Kept), dry_run) {
        (true, _) => format!("The project has the SDK of Caddis {version} already."),
        (false, true) => "This was a dry run, so nothing was changed.".into(),
        (false, false) => {
            format!("The project now has the SDK of Caddis {version}. Next: caddis test")
        }
    });
    if old != new {
        lines.extend(advice(&folder, language)?);
    }
    Ok(output::line(lines.join("\n"))?)
}

fn find_language(folder: &Path) -> Result<Language, ConfigError> {
    match MARKS.into_iter().find(|(mark, _)| folder.join(mark).exists()) {
        Some((_, Language::Js)) if folder.join("src/handler.ts").exists() => Ok(Language::Ts),
        Some((_, language)) => Ok(language),
        None => Err(ConfigError::plain(
            &format!(
                "{:?} has no copy of the SDK in sdk/, caddis/ or src/caddis/",
                folder.display()
            ),
            "name a folder that `caddis new` made, or run this in one",
        )),
    }
}

fn plan(
    folder: &Path,
    language: Language,
    old: &Record,
    new: &Record,
) -> anyhow::Result<Vec<Change>> {
    let (mut files, mut changes) = (language.sdk_files(), Vec::new());
    for path in BTreeSet::from_iter(old.files.keys().chain(new.files.keys())) {
        let present = project::read(&folder.join(path))?.map(|text| Record::fingerprint(&text));
        let (before, after) = (old.files.get(path), new.files.get(path));
        let found = match present.as_ref() {
            present if present == after => continue,
            None => Found::Nothing,
            present if present == before => Found::AsWritten,
            _ if before == after => Found::Kept,
            _ => Found::Edited,
        };
        changes.push(Change { path: path.clone(), text: files.remove(path), found });
    }
    // It is generated, so it has no edits to keep. A project that has deleted it does not get it back.
    let schema = project::schema()?;
    let present = project::read(&folder.join(project::SCHEMA))?;
    if present.is_some_and(|text| Record::fingerprint(&text) != Record::fingerprint(&schema)) {
        let path = project::SCHEMA.into();
        changes.push(Change { path, text: Some(schema), found: Found::AsWritten });
    }
    Ok(changes)
}

/// A name that no file has, so that an earlier backup stays too.
fn backup_of(folder: &Path, path: &str) -> String {
    let mut name = format!("{path}.orig");
    while folder.join(&name).symlink_metadata().is_ok() {
        name += ".orig";
    }
    name
}

impl Change {
    fn apply(&self, folder: &Path, backup: Option<&str>) -> anyhow::Result<()> {
        let path = folder.join(&self.path);
        if let Some(backup) = backup {
            fs::copy(&path, folder.join(backup))
                .with_context(|| format!("cannot write {backup}"))?;
        }
        match &self.text {
            _ if self.found == Found::Kept => Ok(()),
            Some(text) => project::write(&path, text),
            None => {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
            }
        }
    }

    fn describe(&self, backup: Option<&str>) -> String {
        let (verb, remark) = match (self.found, &self.text) {
            (Found::Kept, _) => ("kept", ", with your edits"),
            (Found::Nothing, _) => ("added", ""),
            (_, Some(_)) => ("replaced", ""),
            (_, None) => ("removed", ""),
        };
        let yours = backup.map(|name| format!("; yours is {}", Line(name))).unwrap_or_default();
        format!("{verb:8}  {}{remark}{yours}", Line(&self.path))
    }
}

/// The lines of a new project's settings that the author's lack.
fn advice(folder: &Path, language: Language) -> anyhow::Result<Vec<String>> {
    let bare = |text: &str| text.replace(|c: char| c.is_whitespace() || c == ',', "");
    let (files, mut advice) = (language.files("{{name}}"), Vec::new());
    for (path, template) in SETTINGS.iter().filter_map(|path| files.get_key_value(*path)) {
        let own = bare(&project::read(&folder.join(path))?.unwrap_or_default());
        let is_setting =
            |line: &&str| !(line.starts_with('#') || line.starts_with("//") || line.contains("{{"));
        let settings = template.lines().map(str::trim).filter(is_setting);
        let lacking = Vec::from_iter(settings.filter(|line| !own.contains(&bare(line))));
        if !lacking.is_empty() {
            let lines = lacking.join("\n  ");
            advice.push(format!("\n{path} is yours to edit. A new project's also has:\n  {lines}"));
        }
    }
    Ok(advice)
}

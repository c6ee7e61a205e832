//! `caddis state export` and `caddis state import`

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal as _, Write};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{output, prompt};
use crate::config::ConfigError;
use crate::model::text::{self, Line};
use crate::ops::stores::export::Sink;
use crate::ops::stores::{BadFile, Stores};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The pipeline's name in the config
    pub pipeline: String,
    /// The file to write; it appears only when the export is complete [default: standard output]
    file: Option<PathBuf>,
    /// Has no effect, since an export is always JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// The pipeline's name in the config
    pub pipeline: String,
    /// A file from `state export`, or one with lines such as {"key": "a", "value": "1"} [default:
    /// standard input]
    file: Option<PathBuf>,
    /// Check the file, and import nothing
    #[arg(long)]
    dry_run: bool,
    /// Has no effect, since an import never asks for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

struct Lines<W: Write> {
    out: W,
    bar: ProgressBar,
}

impl<W: Write> Sink for Lines<W> {
    fn write(&mut self, line: &impl Serialize) -> io::Result<()> {
        output::write_json(&mut self.out, line)
    }

    fn progress(&mut self, read: u64, length: u64) {
        if read % 256 == 1 {
            self.bar.set_length(length.max(read));
            self.bar.set_position(read);
        }
    }
}

fn bar(verb: &str, length: u64) -> ProgressBar {
    prompt::bar(length, &format!("{verb} {{human_pos}} of {{human_len}} {{wide_bar}} {{eta}} left"))
}

fn named(file: &Option<PathBuf>) -> Option<&Path> {
    file.as_deref().filter(|path| path.as_os_str() != "-")
}

pub async fn export(stores: Stores<'_>, args: &ExportArgs) -> anyhow::Result<()> {
    let Some(path) = named(&args.file) else {
        let is_shown = io::stdout().is_terminal();
        let bar = if is_shown { ProgressBar::hidden() } else { bar("exported", 0) };
        let mut lines = Lines { out: output::bulk(), bar };
        stores.export(&mut lines).await?;
        return Ok(lines.out.flush()?);
    };
    let unwritable = |error: io::Error| {
        ConfigError::plain(
            &format!("cannot write {}: {error}", path.display()),
            "name another file",
        )
    };
    // An export that fails must not cost the backup before it.
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = NamedTempFile::new_in(folder).map_err(unwritable)?;
    let mut lines = Lines { out: BufWriter::new(draft.as_file()), bar: bar("exported", 0) };
    let values = stores.export(&mut lines).await?;
    lines.out.flush().and_then(|()| draft.as_file().sync_all()).map_err(unwritable)?;
    drop(lines);
    draft.persist(path).map_err(|it| unwritable(it.error))?;
    let said = format!("exported {} to {}", text::count(values, "value"), path.display());
    Ok(output::report(args.json, &json!({ "exported": values }), said)?)
}

/// The file is read twice, so what comes through a pipe is kept in a temporary one.
fn open(path: Option<&Path>) -> io::Result<File> {
    let mut source: Box<dyn io::Read> = match path.map(File::open).transpose()? {
        Some(file) if file.metadata()?.is_file() => return Ok(file),
        Some(pipe) => Box::new(pipe),
        None => Box::new(io::stdin()),
    };
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut source, &mut copy).map(|_| copy)
}

pub async fn import(stores: Stores<'_>, args: &ImportArgs) -> anyhow::Result<()> {
    let path = named(&args.file);
    let shown = path.map_or("standard input".into(), |path| path.display().to_string());
    let file = open(path).map_err(|error| {
        ConfigError::plain(&format!("cannot read {shown}: {error}"), "name a file, or pipe it in")
    })?;
    let mut file = BufReader::with_capacity(1 << 16, file);
    let contents =
        stores.examine(&mut file).map_err(|error| match error.downcast::<BadFile>() {
            Ok(bad) => {
                let problem = format!("{shown}, {bad}");
                ConfigError::plain(&Line(&problem).to_string(), "nothing was imported").into()
            }
            Err(error) => error,
        })?;
    if contents.records == 0 && contents.settled.is_none() {
        // It would end the outage of a store that has gone, with nothing in its place.
        return Err(ConfigError::plain(&format!("{shown} is empty"), "nothing was imported").into());
    }
    let values = text::count(contents.values, "value");
    if args.dry_run {
        let json = json!({ "selected": contents.values });
        return Ok(output::report(args.json, &json, format!("would import {values}"))?);
    }
    let bar = bar("imported", contents.records);
    let imported = stores.import(&mut file, &contents, move |done| bar.set_position(done)).await;
    imported.with_context(|| format!("cannot import {shown}"))?;
    let (mut json, mut said) =
        (json!({ "imported": contents.values }), format!("imported {values}"));
    if let Some((stream, settled)) = &contents.settled {
        let (stream, next) = (Line(stream), settled.saturating_add(1));
        json["start"] = next.into();
        said += &format!(
            "; to apply the messages that stream {stream} has stored since the export, give the \
             pipeline a new `consumer` name and `start = {next}`"
        );
    }
    Ok(output::report(args.json, &json, said)?)
}

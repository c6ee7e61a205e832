//! `caddis new`

use std::fs;
use std::path::PathBuf;

use anyhow::bail;

use super::output;
use super::project::{self, Language, Record};
use crate::config::ConfigError;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to make, whose name is also the pipeline's
    #[arg(value_name = "NAME")]
    folder: PathBuf,
    /// The handler's language
    #[arg(long, default_value = "rust")]
    lang: Language,
}

pub fn run(Args { folder, lang }: Args) -> anyhow::Result<()> {
    let whole = std::path::absolute(&folder)?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    check_name(&name)?;
    if fs::read_dir(&folder).map_or(folder.exists(), |mut entries| entries.next().is_some()) {
        let problem = format!("{} exists already", folder.display());
        bail!(ConfigError::plain(&problem, "choose another name, or an empty folder"));
    }
    for (path, text) in lang.files(&name) {
        project::write(&folder.join(path), &text)?;
    }
    project::write(&folder.join(project::SCHEMA), &project::schema()?)?;
    Record::of(&lang.sdk_files()).write(&folder)?;
    Ok(output::line(format!(
        "Created {0}. Next:\n\n  cd {0}\n  caddis dev\n\nand in another terminal there:\n\n  caddis publish names.new sample.json",
        folder.display()
    ))?)
}

/// It must do for a pipeline, a crate and an npm package.
fn check_name(name: &str) -> Result<(), ConfigError> {
    const TAKEN: [&str; 8] =
        ["caddis_sdk", "caddis_sdk_macros", "serde", "serde_json", "std", "core", "alloc", "test"];
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    let help = if name.len() > 64
        || !name.starts_with(|c: char| c.is_ascii_lowercase())
        || !name.chars().all(allowed)
    {
        "use up to 64 lower-case letters, digits, `-` or `_`, and begin with a letter"
    } else if TAKEN.contains(&&*name.replace('-', "_")) {
        "a library that the project uses has that name"
    } else {
        return Ok(());
    };
    Err(ConfigError::plain(&format!("{name:?} cannot name a project"), help))
}

//! What `caddis new` writes into a project, and `caddis update` renews.

mod record;
mod template;

use std::fs;
use std::path::Path;

use anyhow::Context as _;
pub use record::Record;
pub use template::Language;

use crate::config::Config;

pub const SCHEMA: &str = "config.schema.json";

pub fn schema() -> serde_json::Result<String> {
    serde_json::to_string_pretty(&Config::schema())
}

/// Makes the file's folders too.
pub fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, text))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> anyhow::Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

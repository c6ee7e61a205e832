//! How other commands find the broker of a running `caddis dev`: a file that it keeps locked.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write as _;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, bail};

use crate::model::IdBuilder;

/// The lock ends with the process, however that ends, so a note is never stale.
pub struct Note(Option<(PathBuf, File)>);

fn path_for(config: &Path) -> Option<PathBuf> {
    let name = IdBuilder::default()
        .bytes(config.canonicalize().ok()?.as_os_str().as_encoded_bytes())
        .finish();
    Some(dirs::cache_dir()?.join("caddis").join(format!("dev-{name}")))
}

/// Empty until it is ready.
pub fn running_url(config: &Path) -> Option<String> {
    let path = path_for(config)?;
    let is_held =
        matches!(File::open(&path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
    is_held.then(|| fs::read_to_string(path).unwrap_or_default())
}

/// A `dev` that is still starting must not send a command to the file's real broker.
pub async fn wait_for_url(config: &Path) -> anyhow::Result<Option<String>> {
    let Some(mut url) = running_url(config) else { return Ok(None) };
    if url.is_empty() {
        tracing::info!("waiting for `caddis dev` to be ready");
    }
    while url.is_empty() {
        tokio::time::sleep(Duration::from_millis(100)).await;
        url = running_url(config).context("`caddis dev` stopped before it was ready")?;
    }
    Ok(Some(url))
}

impl Note {
    /// Where there is no cache folder, the note is blank and users pass the URL themselves.
    pub fn claim(config: &Path) -> anyhow::Result<Self> {
        let open = |path: PathBuf| {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent()?).ok()?;
            let file = File::options().append(true).create(true).open(&path).ok()?;
            Some((path, file))
        };
        let Some((path, file)) = path_for(config).and_then(open) else { return Ok(Self(None)) };
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("`caddis dev` is already running {}", config.display());
        }
        file.set_len(0)?;
        Ok(Self(Some((path, file))))
    }

    /// Whether other commands can now find the URL.
    pub fn announce(&mut self, url: &str) -> bool {
        self.0.as_mut().is_some_and(|(_, file)| file.write_all(url.as_bytes()).is_ok())
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        if let Some((path, _)) = &self.0 {
            fs::remove_file(path).ok();
        }
    }
}

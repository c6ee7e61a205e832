//! Compiled handlers on disk. An entry is native code, so only our own, undamaged, is trusted.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read as _, Write as _};
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _};
use std::path::PathBuf;
use std::time::SystemTime;

use sha2::{Digest as _, Sha256};

const EXTENSION: &str = "compiled";
const MAX_BYTES: u64 = 1 << 30;
const CHECKSUM_BYTES: usize = 32;

pub struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(Self { folder })
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key).with_extension(EXTENSION)
    }

    /// The key is part of the sum, so that an entry cannot stand in for another.
    fn checksum(key: &str, artifact: &[u8]) -> [u8; CHECKSUM_BYTES] {
        Sha256::new().chain_update(key).chain_update(artifact).finalize().into()
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.path(key);
        let file = File::open(&path).ok()?;
        Self::read_trusted(file, key)
            .inspect_err(|problem| tracing::warn!("rebuilding {}: {problem}", path.display()))
            .ok()
    }

    fn read_trusted(mut file: File, key: &str) -> io::Result<Vec<u8>> {
        let metadata = file.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other("another user could have written it"));
        }
        let mut artifact = Vec::new();
        file.read_to_end(&mut artifact)?;
        let stored = artifact.split_off(artifact.len().saturating_sub(CHECKSUM_BYTES));
        if stored != Self::checksum(key, &artifact) {
            return Err(io::Error::other("it is damaged"));
        }
        // What is in use stays, as an interpreter must while the versions of its handler come and go.
        file.set_modified(SystemTime::now()).ok();
        Ok(artifact)
    }

    pub fn write(&self, key: &str, artifact: &[u8]) -> io::Result<()> {
        self.evict_oldest()?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(artifact)?;
        file.write_all(&Self::checksum(key, artifact))?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn evict_oldest(&self) -> io::Result<()> {
        let mut entries: Vec<(SystemTime, u64, PathBuf)> = fs::read_dir(&self.folder)?
            .filter_map(|entry| {
                let path = entry.ok()?.path();
                let metadata = path
                    .metadata()
                    .ok()
                    .filter(|_| path.extension() == Some(EXTENSION.as_ref()))?;
                Some((metadata.modified().ok()?, metadata.len(), path))
            })
            .collect();
        entries.sort();
        let mut kept = 0;
        for (_, bytes, path) in entries.iter().rev() {
            kept += bytes;
            if kept > MAX_BYTES {
                // Another host may have been quicker.
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }
}

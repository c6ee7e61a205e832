//! A project's record of the SDK's files as Caddis wrote them, which shows what its author has edited.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::template::{Files, Language, TEMPLATES};

const FILE: &str = ".caddis-sdk.json";
const FORMAT: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The version of Caddis that wrote the files.
    pub caddis: String,
    /// Fingerprints, by path.
    pub files: BTreeMap<String, String>,
}

impl Record {
    pub fn of(files: &Files) -> Self {
        let files = files.iter().map(|(path, text)| (path.clone(), Self::fingerprint(text)));
        Self { version: FORMAT, caddis: env!("CARGO_PKG_VERSION").into(), files: files.collect() }
    }

    /// Git may have changed a file's line endings.
    pub fn fingerprint(text: &str) -> String {
        hex::encode(&Sha256::digest(text.replace("\r\n", "\n"))[..8])
    }

    /// Caddis 0.1.0 wrote no record, so a project without one is compared with that version's files.
    pub fn read(folder: &Path, language: Language) -> anyhow::Result<Self> {
        let path = folder.join(FILE);
        let first = match language {
            Language::Rust => TEMPLATES.get_file("records-0.1.0/rust.json"),
            Language::Python => TEMPLATES.get_file("records-0.1.0/python.json"),
            Language::Js | Language::Ts => TEMPLATES.get_file("records-0.1.0/js.json"),
            Language::Go => None,
        };
        let own = super::read(&path)?;
        let Some(text) = own.as_deref().or(first.and_then(|file| file.contents_utf8())) else {
            return Ok(Self::default());
        };
        Self::parse(text).with_context(|| {
            format!("cannot use {}; restore it, or delete it and pass --force", path.display())
        })
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let record: Self = serde_json::from_str(text)?;
        ensure!(record.version == FORMAT, "a newer Caddis wrote it");
        for path in record.files.keys() {
            let is_inside =
                Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
            ensure!(is_inside, "{path:?} is outside the project");
        }
        Ok(record)
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        let numbers = |it: &Self| -> Vec<u32> {
            it.caddis.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
        };
        numbers(self) > numbers(other)
    }

    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        super::write(&folder.join(FILE), &(serde_json::to_string_pretty(self)? + "\n"))
    }
}

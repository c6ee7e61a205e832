//! A message as the command line gives it.

use std::path::PathBuf;

use anyhow::Context as _;
use bytes::Bytes;
use tokio::io::{AsyncBufRead, AsyncReadExt as _, BufReader};

use crate::config::ConfigError;
use crate::model::{Header, subject};

pub fn parse_subject(written: &str) -> Result<String, &'static str> {
    subject::validate(written).map(|()| written.to_owned())
}

pub fn parse_header(written: &str) -> Result<Header, &'static str> {
    let (name, value) = written.split_once(':').ok_or("write it as NAME:VALUE")?;
    let header = Header::new(name.trim(), value.trim());
    header.validate().map(|()| header)
}

pub type Input = Box<dyn AsyncBufRead + Unpin>;

pub async fn open(file: Option<PathBuf>) -> Result<Input, ConfigError> {
    let Some(path) = file.filter(|path| path.as_os_str() != "-") else {
        return Ok(Box::new(BufReader::with_capacity(1 << 16, tokio::io::stdin())));
    };
    let file = if path.is_dir() {
        Err(std::io::ErrorKind::IsADirectory.into())
    } else {
        tokio::fs::File::open(&path).await
    };
    let file = file.map_err(|error| {
        ConfigError::plain(
            &format!("cannot read {}: {error}", path.display()),
            "name a file, or write - and pipe the content to standard input",
        )
    })?;
    Ok(Box::new(BufReader::with_capacity(1 << 16, file)))
}

/// `None` if there is more than `most`.
pub async fn read_whole(input: Input, most: usize) -> anyhow::Result<Option<Bytes>> {
    let mut payload = Vec::new();
    input
        .take(most as u64 + 1)
        .read_to_end(&mut payload)
        .await
        .context("cannot read the payload")?;
    Ok((payload.len() <= most).then(|| payload.into()))
}

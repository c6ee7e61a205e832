//! Dead letters as JSON.

use std::fs::File;
use std::io::{self, BufWriter, Write as _};
use std::os::unix::fs::{FileExt as _, OpenOptionsExt as _};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde::Serialize;

use crate::dead_letter::DeadLetter;
use crate::letter_store::Letter;
use crate::model::{Blocker, BlockerKind, Header, PastFailure, Position, headers};

#[derive(Serialize)]
pub struct Brief<'a> {
    seq: u64,
    pipeline: &'a str,
    cause: &'a str,
    code: &'a str,
    reason: &'a str,
    attempts: u32,
    subject: String,
    id: &'a str,
    failed_at: Timestamp,
}

impl<'a> Brief<'a> {
    pub fn new(seq: u64, letter: &'a DeadLetter) -> Self {
        let DeadLetter { pipeline, cause, code, reason, id, .. } = letter;
        Self {
            seq,
            pipeline,
            cause,
            code,
            reason,
            attempts: letter.attempts,
            subject: letter.subject_text(),
            id,
            failed_at: letter.failed_at,
        }
    }
}

/// Holds every byte of a letter.
#[derive(Serialize)]
pub struct Whole<'a> {
    #[serde(flatten)]
    brief: Brief<'a>,
    replays: u32,
    history: &'a [PastFailure],
    stored_outputs: Vec<String>,
    stream: Option<&'a str>,
    stream_seq: Option<u64>,
    stored_at: Option<Timestamp>,
    handler_digest: &'a str,
    backtrace: &'a str,
    guest_output: &'a str,
    /// Empty if they are malformed; the block has them as they were.
    headers: Vec<Header>,
    subject_base64: String,
    header_block_base64: String,
    payload_base64: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    original_payload_base64: String,
}

pub fn whole(sequence: u64, letter: &DeadLetter) -> Whole<'_> {
    Whole {
        brief: Brief::new(sequence, letter),
        replays: letter.replays,
        history: &letter.history,
        stored_outputs: letter.stored_outputs.iter().map(ToString::to_string).collect(),
        stream: letter.position.as_ref().map(|position| &*position.stream),
        stream_seq: letter.position.as_ref().map(|position| position.sequence),
        stored_at: letter.position.as_ref().map(Position::stored_at),
        handler_digest: &letter.handler_digest,
        backtrace: &letter.backtrace,
        guest_output: &letter.guest_output,
        headers: headers::parse(&letter.header_block).unwrap_or_default(),
        subject_base64: BASE64_STANDARD.encode(&letter.subject),
        header_block_base64: BASE64_STANDARD.encode(&letter.header_block),
        payload_base64: BASE64_STANDARD.encode(&letter.payload),
        original_payload_base64: BASE64_STANDARD.encode(&letter.original_payload),
    }
}

/// A file that letters are added to before they are dropped.
pub struct Archive {
    file: File,
    path: PathBuf,
}

impl Archive {
    /// Keeps what the file holds, since that may be the only copy of an earlier drop's letters.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other(
                "it is not a regular file, so Caddis cannot make sure that the dead letters are \
                 on disk",
            ));
        }
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        file.try_lock().map_err(|error| match error {
            std::fs::TryLockError::WouldBlock => {
                io::Error::other("another `caddis dlq drop` is writing to it")
            }
            std::fs::TryLockError::Error(error) => error,
        })?;
        // A drop that was killed may have left half a line.
        let mut last = *b"\n";
        file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
        if last != *b"\n" {
            file.write_all(b"\n")?;
        }
        // A new file's name is on the disk only once its folder is synced.
        let path = path.canonicalize()?;
        File::open(path.parent().unwrap_or(&path))?.sync_all()?;
        Ok(Self { file, path })
    }

    /// Returns once the letters are on the disk. If that fails, the file holds none of them.
    pub(super) fn save(&mut self, letters: &[&Letter]) -> Result<(), Blocker> {
        let saved = self.file.metadata().and_then(|before| {
            self.append(letters).inspect_err(|_| _ = self.file.set_len(before.len()))
        });
        saved.map_err(|error| {
            BlockerKind::Host.because(format!("cannot write to {}: {error}", self.path.display()))
        })
    }

    fn append(&self, letters: &[&Letter]) -> io::Result<()> {
        let mut writer = BufWriter::with_capacity(256 << 10, &self.file);
        for (sequence, letter) in letters {
            serde_json::to_writer(&mut writer, &whole(*sequence, letter))?;
            writer.write_all(b"\n")?;
        }
        writer.flush()?;
        self.file.sync_all()
    }
}

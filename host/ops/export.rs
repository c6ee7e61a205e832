//! Dead letters as JSON.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde::Serialize;

use crate::dead_letter::DeadLetter;
use crate::model::{Header, PastFailure, Position, headers};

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
}

pub fn whole(sequence: u64, letter: &DeadLetter) -> Whole<'_> {
    Whole {
        brief: Brief::new(sequence, letter),
        replays: letter.replays,
        history: &letter.history,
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
    }
}

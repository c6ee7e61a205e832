//! Reads by direct get. Any replica or mirror may answer, with the message's own bytes and a few
//! more headers.

use bytes::Bytes;
use tokio::time::Instant;

use super::{Lookup, StoredMessage, read_reply, unserved};
use crate::broker::Broker;
use crate::broker::link::{ANSWER_WITHIN, Received};
use crate::model::{Blocker, Route, Write};

/// What a direct get adds to a message is less than this and its subject.
const ADDED_BYTES: usize = 400;

/// The largest message, counted with its subject, whose answer is within `max_payload`.
pub(super) fn max_bytes(max_payload: usize) -> usize {
    max_payload.saturating_sub(ADDED_BYTES)
}

impl Broker {
    pub(super) async fn read_directly(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let subject = self.api_subject(&format!("DIRECT.GET.{stream}"));
        let request =
            Write::new(subject, Vec::new(), lookup.query().to_string().into(), Route::Stored);
        let mut replies = self.0.pool.bulk.gather(&request);
        match replies.next(Instant::now() + ANSWER_WITHIN).await {
            Ok(reply) => read_reply(stream, reply, StoredMessage::from_direct),
            Err(why) => Err(unserved(why, &request.subject)),
        }
    }
}

impl StoredMessage {
    /// The server puts its own headers after the message's, which may be any bytes.
    fn from_direct(Received { header_block, payload, .. }: Received) -> Option<Self> {
        const FIRST: &[u8] = b"Nats-Stream: ";
        let at = (0..header_block.len()).rfind(|at| header_block[*at..].starts_with(FIRST))?;
        let added = String::from_utf8_lossy(&header_block[at..]);
        let field = |name: &str| added.lines().find_map(|line| line.strip_prefix(name));
        Some(Self {
            sequence: field("Nats-Sequence: ")?.parse().ok()?,
            stored_at: field("Nats-Time-Stamp: ")?.parse().ok()?,
            subject: field("Nats-Subject: ")?.into(),
            header_block: match &header_block[..at] {
                b"NATS/1.0\r\n" => Bytes::new(),
                own => [own, b"\r\n"].concat().into(),
            },
            payload,
        })
    }
}

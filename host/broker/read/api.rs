//! Reads through the API, which gives the leader's answer, but in base64.

use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use super::{Lookup, StoredMessage};
use crate::broker::Broker;
use crate::broker::link::SharedConnection;
use crate::model::{Blocker, BlockerKind};

/// The answer also holds the subject, whose every byte may be escaped.
const ENVELOPE: usize = 8 << 10;

/// The largest message whose answer is within `max_payload`.
pub(super) fn max_bytes(max_payload: usize) -> usize {
    max_payload.saturating_sub(ENVELOPE) / 4 * 3
}

impl Broker {
    /// Always the leader's answer. It is for messages that are known to be small.
    pub(in crate::broker) async fn read_by_api(
        &self,
        connection: &Arc<SharedConnection>,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        #[derive(Deserialize)]
        struct Answer {
            message: Encoded,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Encoded {
            seq: u64,
            time: Timestamp,
            subject: String,
            hdrs: String,
            data: String,
        }
        let message = match self
            .call_on::<Answer>(connection, &format!("STREAM.MSG.GET.{stream}"), &lookup.query())
            .await?
        {
            Ok(answer) => answer.message,
            Err(error) if error.err_code == ErrorCode::NO_MESSAGE_FOUND => return Ok(None),
            Err(error) => {
                let kind = if error.err_code == ErrorCode::STREAM_NOT_FOUND {
                    BlockerKind::Missing
                } else {
                    BlockerKind::Broker
                };
                return Err(kind
                    .because(format!("cannot read from stream {stream}: {}", error.description)));
            }
        };
        let decode = |text: &str| {
            let bytes = BASE64_STANDARD.decode(text).map(Bytes::from);
            bytes.map_err(|error| {
                BlockerKind::Broker.because(format!("a message of {stream} is unreadable: {error}"))
            })
        };
        Ok(Some(StoredMessage {
            sequence: message.seq,
            stored_at: message.time,
            subject: message.subject,
            header_block: decode(&message.hdrs)?,
            payload: decode(&message.data)?,
        }))
    }
}

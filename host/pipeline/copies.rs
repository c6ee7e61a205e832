//! Reads stored copies for a flow.

use crate::broker::{Broker, Lookup};
use crate::model::{Blocker, Message, Position};
use crate::stored::copy::{self, Content};

/// The message that the copy at this position carries. `None` if the copy is gone, or its parts are,
/// which happens when it has been handled and only its ack was lost.
pub async fn fetch(
    broker: &Broker,
    position: &Position,
    attempt: u32,
) -> Result<Option<Message>, Blocker> {
    let stream = &*position.stream;
    let stored = broker.stored_message(stream, Lookup::Sequence(position.sequence)).await?;
    // In a stream that was made again, the sequence is another copy's.
    match stored.filter(|stored| stored.position(stream) == *position) {
        Some(stored) => open(broker, stream, &stored.into_message(stream, attempt)).await,
        None => Ok(None),
    }
}

pub async fn open(
    broker: &Broker,
    stream: &str,
    copy: &Message,
) -> Result<Option<Message>, Blocker> {
    let parts = match copy::decode(copy) {
        Content::Whole(message) => return Ok(Some(*message)),
        Content::InParts(parts) => parts,
        Content::Blank => return Ok(None),
    };
    let (mut payloads, mut bytes) = (Vec::new(), 0);
    for subject in parts.subjects() {
        let part = broker.stored_message(stream, Lookup::Last { subject: &subject }).await?;
        let Some(part) = part else { return Ok(None) };
        bytes += part.payload.len();
        payloads.push(part.payload);
        if bytes > parts.bytes {
            break;
        }
    }
    Ok(Some(parts.join(copy, &payloads)))
}

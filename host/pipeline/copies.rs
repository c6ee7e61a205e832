//! Reads stored copies, and the state of their queue, for a flow.

use super::PipelineSpec;
use crate::broker::{Broker, Lookup, StreamInfo};
use crate::config::Storage;
use crate::flow::{Census, Queue};
use crate::model::{Amount, Blocker, Message, Position};
use crate::stored::copy::{self, Content};

/// The message that the copy at this position carries. `None` if the copy is gone, or its parts are,
/// which happens when it has been handled and only its ack was lost.
pub async fn fetch(
    broker: &Broker,
    position: &Position,
    member: Option<usize>,
    attempt: u32,
) -> Result<Option<Message>, Blocker> {
    let stream = &*position.stream;
    let stored = broker.stored_message(stream, Lookup::Sequence(position.sequence)).await?;
    // In a stream that was made again, the sequence is another copy's.
    match stored.filter(|stored| stored.position(stream) == *position) {
        Some(stored) => open(broker, stream, &stored.into_message(stream, attempt), member).await,
        None => Ok(None),
    }
}

async fn open(
    broker: &Broker,
    stream: &str,
    copy: &Message,
    member: Option<usize>,
) -> Result<Option<Message>, Blocker> {
    let parts = match copy::decode(copy) {
        Content::Whole(message) => return Ok(Some(*message)),
        Content::InParts(parts) => parts,
        Content::Pack(pack) => return Ok(pack.select(copy, member)),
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

/// A pipeline's queue as its leader has it.
pub async fn look_at_queue(spec: &PipelineSpec, has_census: bool) -> Result<Queue, Blocker> {
    let (broker, namespace) = (&spec.services.broker, &spec.services.config.namespace);
    let StreamInfo { config, created, state, .. } =
        broker.led_stream(&namespace.queue_stream(&spec.pipeline.name)).await?;
    let limit = |most: i64| usize::try_from(most).ok().filter(|most| *most > 0);
    // A stated size would be reserved, so by default the copier alone keeps to one.
    let bytes = match config.storage {
        Storage::File => 1 << 30,
        Storage::Memory => 128 << 20,
    };
    let census = match has_census {
        true => Some(take_census(spec, &config.name).await?),
        false => None,
    };
    Ok(Queue {
        created,
        last_sequence: state.last_seq,
        held: Amount { messages: state.messages as usize, bytes: state.bytes as usize },
        limit: Amount {
            messages: limit(config.max_msgs).unwrap_or(usize::MAX),
            bytes: limit(config.max_bytes).unwrap_or(bytes),
        },
        census,
    })
}

async fn take_census(spec: &PipelineSpec, stream: &str) -> Result<Census, Blocker> {
    let PipelineSpec { pipeline, services, .. } = spec;
    let (broker, namespace) = (&services.broker, &services.config.namespace);
    let counts = broker.count_queued(namespace, &pipeline.name).await?;
    let fullest = counts.into_iter().map(|(partition, it)| (it.copies as usize, partition)).max();
    let Some((messages, partition)) = fullest else { return Ok(Census::default()) };
    let filter = namespace.copy_subject(&pipeline.name, partition, "*");
    // It only adds a key to a blocker's words.
    let oldest = async {
        let stored = broker.stored_message(stream, Lookup::Next { filter: &filter, from: 1 }).await;
        open(broker, stream, &stored.ok()??.into_message(stream, 1), Some(0)).await.ok()?
    };
    Ok(Census { partition, messages, oldest: oldest.await })
}

//! A copy carries a whole message through a stream of Caddis's own. This is version 1.
//!
//! All of it is in the payload, so the broker never acts on a publisher's `Nats-*` headers. Numbers
//! are big-endian, and a field is a length of four bytes and then its content.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 1 | the version |
//! | 1 | 0 if the body follows, 1 if it is in parts, 2 for a blank, which stands for no message, 3 for a pack |
//! | 4 | the attempt |
//! | the rest | the body, or the parts' id as 32 digits, their number (4) and the body's length (8), or a field for each body of a pack |
//!
//! The body is the id as 32 digits, the replays (4), the sequence (8) and the time (8); then fields
//! for the stream, the subject, the header block and the JSON of [`Extras`]; and then the payload.
//! Parts are on `<the copy's subject>.<their id>.<0 and up>`, and are stored before their copy.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::{Buf as _, BufMut as _, Bytes};
use serde::{Deserialize, Serialize};

use crate::model::{Cause, Failure, Id, Message, PastFailure, Position, Replayed, Route, Write};

const VERSION: u8 = 1;
const WHOLE: u8 = 0;
const IN_PARTS: u8 = 1;
const BLANK: u8 = 2;
const PACK: u8 = 3;
/// The most messages in a pack.
pub const MAX_PACKED: usize = 31;
/// The smallest pull of a partition has room for this, and a member that is fetched again brings it all.
const MAX_PACK_BYTES: usize = 8 << 10;
const HEAD_BYTES: usize = 6;
/// Of a body, without the content of its fields and its payload.
const FIXED_BYTES: usize = 32 + 4 + 8 + 8 + 4 * 4;
const MAX_PART_BYTES: usize = 512 << 10;
/// No broker takes a message that would need more.
const MAX_BODY_BYTES: usize = 128 << 20;
pub const MAX_PARTS: usize = 4_096;
const CUT_SHORT: &str = "it is cut short";

/// What a stored copy holds.
#[derive(Debug)]
pub enum Content {
    Whole(Box<Message>),
    InParts(Parts),
    Blank,
    Pack(Pack),
}

/// Several small messages of one partition, in their order.
#[derive(Debug)]
pub struct Pack {
    bodies: Vec<Bytes>,
    attempt: u32,
}

/// Where the body of a large copy is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts {
    prefix: String,
    count: usize,
    attempt: u32,
    /// Of all of them together.
    pub bytes: usize,
}

/// What few messages have. The field is empty for the others.
#[derive(Default, Serialize, Deserialize)]
struct Extras {
    /// The cause, the code and the reason.
    flaw: Option<(String, String, String)>,
    replayed: Option<Replay>,
}

#[derive(Serialize, Deserialize)]
struct Replay {
    delivery: String,
    history: Vec<PastFailure>,
    parts: Option<String>,
    stored_outputs: Vec<String>,
    /// In base64.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    original_payload: String,
}

/// The caller's headers must fit too, and those that a direct get adds.
fn room(max_payload: usize) -> usize {
    (max_payload - (max_payload / 4).min(1 << 10)).max(1)
}

/// What the [`size`]s of a pack's members may add up to.
pub fn room_in_a_pack(max_payload: usize) -> usize {
    room(max_payload).min(MAX_PACK_BYTES).saturating_sub(HEAD_BYTES)
}

/// How many parts the message needs on a broker with this `max_payload`. Nearly always none.
pub fn parts_needed(message: &Message, max_payload: usize) -> usize {
    let room = room(max_payload);
    match size(message) {
        bytes if bytes <= room => 0,
        bytes => bytes.div_ceil(room.min(MAX_PART_BYTES)),
    }
}

/// The bytes of its copy, if that has no parts.
pub fn size(message: &Message) -> usize {
    HEAD_BYTES + body_len(message, &extras(message))
}

/// The writes that store a copy, in order: `parts` parts, and then the copy itself. `parts_id` is
/// asked for only if there are any, and must be no other copy's on this subject.
pub fn encode(
    message: &Message,
    attempt: u32,
    subject: String,
    parts: usize,
    parts_id: impl FnOnce() -> Id,
) -> Vec<Write> {
    let extras = extras(message);
    let length = body_len(message, &extras);
    if parts == 0 {
        let mut bytes = head(WHOLE, attempt, length);
        put_body(&mut bytes, message, &extras);
        return vec![stored(subject, bytes.into())];
    }
    let (id, mut body) = (parts_id(), Vec::with_capacity(length));
    put_body(&mut body, message, &extras);
    let (mut body, each) = (Bytes::from(body), length.div_ceil(parts));
    let part =
        |index| stored(format!("{subject}.{id}.{index}"), body.split_to(each.min(body.len())));
    let mut writes: Vec<Write> = (0..parts).map(part).collect();
    let mut bytes = head(IN_PARTS, attempt, 44);
    bytes.put_slice(&id.hex());
    bytes.put_u32(parts as u32);
    bytes.put_u64(length as u64);
    writes.push(stored(subject, bytes.into()));
    writes
}

/// Each is on its first attempt.
pub fn pack(messages: &[&Message], subject: String) -> Write {
    let mut bytes = head(PACK, 1, messages.iter().map(|message| size(message)).sum());
    for message in messages {
        let extras = extras(message);
        bytes.put_u32(body_len(message, &extras) as u32);
        put_body(&mut bytes, message, &extras);
    }
    stored(subject, bytes.into())
}

pub fn blank(subject: String) -> Write {
    stored(subject, head(BLANK, 0, 0).into())
}

/// Reads a copy as it was delivered or fetched. The message has the copy's attempt or the delivery's,
/// whichever is later. What cannot be read is itself the message, with a flaw.
pub fn decode(copy: &Message) -> Content {
    try_decode(copy).unwrap_or_else(|problem| Content::Whole(Box::new(unreadable(copy, problem))))
}

impl Pack {
    /// Each has bytes of its own, so that one that waits does not keep the others' in memory.
    pub fn messages(&self, copy: &Message) -> impl Iterator<Item = Message> {
        self.bodies.iter().map(move |body| {
            read_body(Bytes::copy_from_slice(body), self.attempt)
                .unwrap_or_else(|problem| unreadable(copy, problem))
        })
    }

    /// That member of `copy`, or else the pack itself.
    pub fn select(&self, copy: &Message, member: Option<usize>) -> Option<Message> {
        member.map_or_else(|| Some(copy.clone()), |member| self.messages(copy).nth(member))
    }
}

impl Parts {
    pub fn subjects(&self) -> impl Iterator<Item = String> {
        (0..self.count).map(|index| format!("{}.{index}", self.prefix))
    }

    /// Matches them all, and nothing else.
    pub fn filter(&self) -> String {
        format!("{}.*", self.prefix)
    }

    /// The message of `copy`, from the payloads of [`Self::subjects`].
    pub fn join(&self, copy: &Message, payloads: &[Bytes]) -> Message {
        let body = Some(Bytes::from(payloads.concat())).filter(|body| body.len() == self.bytes);
        (body.ok_or("its parts have another length"))
            .and_then(|body| read_body(body, self.attempt))
            .unwrap_or_else(|problem| unreadable(copy, problem))
    }
}

fn stored(subject: String, payload: Bytes) -> Write {
    Write::new(subject, Vec::new(), payload, Route::Stored)
}

fn head(kind: u8, attempt: u32, more: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(HEAD_BYTES + more);
    bytes.put_slice(&[VERSION, kind]);
    bytes.put_u32(attempt);
    bytes
}

fn extras(Message { flaw, replayed, .. }: &Message) -> Vec<u8> {
    if flaw.is_none() && replayed.is_none() {
        return Vec::new();
    }
    let failure = flaw.as_ref().map(|flaw| &flaw.failure);
    let extras = Extras {
        flaw: failure.map(|it| (it.cause.to_string(), it.code.clone(), it.reason.clone())),
        replayed: replayed.as_ref().map(|it| Replay {
            delivery: it.delivery.to_string(),
            history: it.history.clone(),
            parts: it.parts.as_ref().map(Id::to_string),
            stored_outputs: it.stored_outputs.iter().map(Id::to_string).collect(),
            original_payload: BASE64_STANDARD.encode(&it.original_payload),
        }),
    };
    serde_json::to_vec(&extras).unwrap_or_default()
}

fn fields<'a>(message: &'a Message, extras: &'a [u8]) -> [&'a [u8]; 4] {
    let stream = message.position.as_ref().map_or("", |position| &position.stream);
    [stream.as_bytes(), message.raw_subject(), &message.header_block, extras]
}

fn body_len(message: &Message, extras: &[u8]) -> usize {
    let fields: usize = fields(message, extras).iter().map(|field| field.len()).sum();
    FIXED_BYTES + fields + message.payload.len()
}

fn put_body(bytes: &mut Vec<u8>, message: &Message, extras: &[u8]) {
    bytes.put_slice(&message.id.hex());
    bytes.put_u32(message.replays);
    bytes.put_u64(message.position.as_ref().map_or(0, |position| position.sequence));
    bytes.put_u64(message.position.as_ref().map_or(0, |position| position.stored_at_ns));
    for field in fields(message, extras) {
        bytes.put_u32(field.len() as u32);
        bytes.put_slice(field);
    }
    bytes.put_slice(&message.payload);
}

fn unreadable(copy: &Message, problem: &str) -> Message {
    let reason = format!("the copy of a message cannot be read: {problem}");
    copy.clone().with_flaw(Failure::new(Cause::Malformed, "unreadable-copy", reason))
}

fn take(bytes: &mut Bytes, length: usize) -> Result<Bytes, &'static str> {
    (length <= bytes.len()).then(|| bytes.split_to(length)).ok_or(CUT_SHORT)
}

fn number(bytes: &mut Bytes, length: usize) -> Result<u64, &'static str> {
    bytes.try_get_uint(length).map_err(|_| CUT_SHORT)
}

fn field(bytes: &mut Bytes) -> Result<Bytes, &'static str> {
    let length = number(bytes, 4)?;
    take(bytes, length as usize)
}

fn id(digits: impl AsRef<[u8]>) -> Result<Id, &'static str> {
    str::from_utf8(digits.as_ref()).ok().and_then(|it| it.parse().ok()).ok_or("an id is damaged")
}

fn try_decode(copy: &Message) -> Result<Content, &'static str> {
    let bytes = &mut copy.payload.clone();
    if number(bytes, 1)? != u64::from(VERSION) {
        return Err("a newer version of Caddis wrote it, or something else did");
    }
    let (kind, attempt) = (number(bytes, 1)? as u8, copy.attempt.max(number(bytes, 4)? as u32));
    match kind {
        WHOLE => Ok(Content::Whole(Box::new(read_body(std::mem::take(bytes), attempt)?))),
        IN_PARTS => {
            let prefix = format!("{}.{}", copy.subject, id(take(bytes, 32)?)?);
            let (count, bytes) = (number(bytes, 4)? as usize, number(bytes, 8)? as usize);
            let is_possible = count <= MAX_PARTS && bytes <= MAX_BODY_BYTES;
            let parts = Content::InParts(Parts { prefix, count, attempt, bytes });
            is_possible.then_some(parts).ok_or("it claims to be larger than any message")
        }
        BLANK => Ok(Content::Blank),
        PACK => {
            let mut bodies = Vec::new();
            while !bytes.is_empty() && bodies.len() < MAX_PACKED {
                bodies.push(field(bytes)?);
            }
            let pack = Content::Pack(Pack { bodies, attempt });
            bytes.is_empty().then_some(pack).ok_or("it has more messages than any pack")
        }
        _ => Err("it is of an unknown kind"),
    }
}

fn read_body(mut body: Bytes, attempt: u32) -> Result<Message, &'static str> {
    let bytes = &mut body;
    let (own_id, replays) = (id(take(bytes, 32)?)?, number(bytes, 4)? as u32);
    let (sequence, stored_at_ns) = (number(bytes, 8)?, number(bytes, 8)?);
    let (stream, subject) = (field(bytes)?, field(bytes)?);
    let (header_block, extras) = (field(bytes)?, field(bytes)?);
    let stream = str::from_utf8(&stream).map_err(|_| "its stream's name is damaged")?;
    // With no position, so that no id is worked out only to be replaced.
    let mut message = Message::decode(None, attempt, &subject, header_block, body);
    (message.id, message.replays) = (own_id, replays);
    message.position =
        (!stream.is_empty()).then(|| Position { stream: stream.into(), sequence, stored_at_ns });
    if extras.is_empty() {
        return Ok(message);
    }
    let Extras { flaw, replayed } =
        serde_json::from_slice(&extras).map_err(|_| "its history is damaged")?;
    if let Some(Replay { delivery, history, parts, stored_outputs, original_payload }) = replayed {
        let original_payload = BASE64_STANDARD.decode(original_payload);
        message.replayed = Some(Arc::new(Replayed {
            delivery: id(delivery)?,
            history,
            parts: parts.map(id).transpose()?,
            stored_outputs: stored_outputs.iter().map(id).collect::<Result<_, _>>()?,
            original_payload: original_payload.map_err(|_| "its history is damaged")?.into(),
        }));
    }
    Ok(match flaw {
        Some((cause, code, reason)) => {
            message.with_flaw(Failure::new(cause.parse().unwrap_or(Cause::Malformed), code, reason))
        }
        None => message,
    })
}

#[cfg(test)]
mod tests;

//! Version 1 of the stored format. What a released version wrote must always stay readable.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::DeadLetter;
use crate::model::headers::{self, MESSAGE_ID};
use crate::model::{Header, Id, IdBuilder, Namespace, Route, Write};

pub(super) const VERSION: &str = "1";
/// Parts stay small even on a broker that takes far larger messages.
const MAX_PART_BYTES: usize = 512 << 10;

/// The headers that are never stored in parts.
pub(super) mod name {
    pub const VERSION: &str = "Caddis-Version";
    pub const PIPELINE: &str = "Caddis-Pipeline";
    pub const CAUSE: &str = "Caddis-Cause";
    pub const ATTEMPTS: &str = "Caddis-Attempts";
    pub const REPLAYS: &str = "Caddis-Replays";
    pub const FAILED_AT: &str = "Caddis-Failed-At";
    pub const HANDLER: &str = "Caddis-Handler";
    pub const ID: &str = "Caddis-Id";
    pub const STREAM: &str = "Caddis-Stream";
    pub const SEQUENCE: &str = "Caddis-Sequence";
    pub const STORED_AT_NS: &str = "Caddis-Stored-At-Ns";
}

/// A field that is stored in parts when the letter would be too large with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bulky {
    Subject,
    Code,
    Reason,
    Backtrace,
    GuestOutput,
    History,
    StoredOutputs,
    Headers,
    OriginalPayload,
    Payload,
}

/// Where the parts of one field are: on `<parts subject>.<key>.<0 to count - 1>`.
pub(crate) struct Parts {
    pub field: Bulky,
    pub key: String,
    pub count: usize,
}

/// Where a letter is stored: with the dead letters, or as a replay.
pub(super) struct Envelope {
    pub subject: String,
    pub id: String,
    pub headers: Vec<Header>,
}

impl Bulky {
    pub(super) const IN_HEADERS: [Self; 9] = [
        Self::Subject,
        Self::Code,
        Self::Reason,
        Self::Backtrace,
        Self::GuestOutput,
        Self::History,
        Self::StoredOutputs,
        Self::Headers,
        Self::OriginalPayload,
    ];

    pub(super) fn header(self) -> &'static str {
        match self {
            Self::Subject => "Caddis-Subject",
            Self::Code => "Caddis-Code",
            Self::Reason => "Caddis-Reason",
            Self::Backtrace => "Caddis-Backtrace",
            Self::GuestOutput => "Caddis-Guest-Output",
            Self::History => "Caddis-History",
            Self::StoredOutputs => "Caddis-Stored-Outputs",
            Self::Headers => "Caddis-Headers",
            Self::OriginalPayload => "Caddis-Original-Payload",
            Self::Payload => "Caddis-Payload",
        }
    }

    pub(super) fn parts_header(self) -> String {
        format!("{}-Parts", self.header())
    }

    fn of(self, letter: &DeadLetter) -> Bytes {
        match self {
            Self::Subject => letter.subject.clone(),
            Self::Code => letter.code.clone().into(),
            Self::Reason => letter.reason.clone().into(),
            Self::Backtrace => letter.backtrace.clone().into(),
            Self::GuestOutput => letter.guest_output.clone().into(),
            Self::History if letter.history.is_empty() => Bytes::new(),
            Self::History => serde_json::to_vec(&letter.history).unwrap_or_default().into(),
            Self::StoredOutputs => letter.stored_outputs.iter().flat_map(|id| id.hex()).collect(),
            Self::Headers => letter.header_block.clone(),
            Self::OriginalPayload => letter.original_payload.clone(),
            Self::Payload => letter.payload.clone(),
        }
    }

    pub fn set(self, letter: &mut DeadLetter, bytes: Vec<u8>) {
        let text = |bytes| {
            String::from_utf8(bytes)
                .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into())
        };
        match self {
            Self::Subject => letter.subject = bytes.into(),
            Self::Code => letter.code = text(bytes),
            Self::Reason => letter.reason = text(bytes),
            Self::Backtrace => letter.backtrace = text(bytes),
            Self::GuestOutput => letter.guest_output = text(bytes),
            Self::History => letter.history = serde_json::from_slice(&bytes).unwrap_or_default(),
            Self::StoredOutputs => {
                let parse = |digits| str::from_utf8(digits).ok()?.parse().ok();
                letter.stored_outputs = bytes.chunks(32).filter_map(parse).collect();
            }
            Self::Headers => letter.header_block = bytes.into(),
            Self::OriginalPayload => letter.original_payload = bytes.into(),
            Self::Payload => letter.payload = bytes.into(),
        }
    }

    fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Headers | Self::OriginalPayload => BASE64_STANDARD.encode(bytes),
            _ => escape(bytes),
        }
    }
}

impl Parts {
    /// Reads `<id>.<hash> <count>`. The key goes into subjects, so it may hold nothing else.
    pub(super) fn parse(field: Bulky, reference: &str) -> Option<(Id, Self)> {
        let (key, count) = reference.split_once(' ')?;
        let (id, hash) = key.split_once('.')?;
        let (id, hash): (Id, Id) = (id.parse().ok()?, hash.parse().ok()?);
        Some((id, Self { field, key: format!("{id}.{hash}"), count: count.parse().ok()? }))
    }

    fn references(headers: &[Header]) -> impl Iterator<Item = (Id, Self)> {
        let references = headers.iter().filter(|header| header.name.ends_with("-Parts"));
        references.filter_map(|header| Self::parse(Bulky::Payload, &header.value))
    }

    /// The ids of the parts that a letter or a replay refers to, even if the rest is unreadable.
    pub fn named_in(header_block: &[u8]) -> Vec<Id> {
        if memchr::memmem::find(header_block, b"-Parts:").is_none() {
            return Vec::new();
        }
        let headers = headers::parse(header_block).unwrap_or_default();
        Self::references(&headers).map(|(id, _)| id).collect()
    }

    /// The most that the parts of a letter with these headers hold.
    pub fn most_bytes(headers: &[Header]) -> usize {
        // No broker takes a larger message.
        const MAX_COUNT: usize = (64 << 20) / MAX_PART_BYTES;
        let counts = Self::references(headers).map(|(_, parts)| parts.count);
        counts.fold(0, usize::saturating_add).min(MAX_COUNT) * MAX_PART_BYTES
    }

    /// The key ends in this hash of the content.
    pub fn hash(content: &[u8]) -> Id {
        IdBuilder::default().bytes(content).finish()
    }
}

/// Percent-encodes what a header cannot hold, and spaces at the ends, which readers trim.
fn escape(bytes: &[u8]) -> String {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b'%');
    let mut value = percent_encode(bytes, UNSAFE).to_string();
    if value.ends_with(' ') {
        value.replace_range(value.len() - 1.., "%20");
    }
    if value.starts_with(' ') {
        value.replace_range(..1, "%20");
    }
    value
}

impl DeadLetter {
    /// The writes that store the letter, in order: any parts, then the letter itself.
    pub fn encode(&self, namespace: &Namespace, max_payload: usize) -> Vec<Write> {
        let envelope = Envelope {
            subject: namespace.dead_letter_subject(&self.pipeline),
            id: self.key.clone(),
            headers: Vec::new(),
        };
        self.encode_as(envelope, namespace, max_payload)
    }

    pub(super) fn parts_id(&self) -> Id {
        self.parts.unwrap_or_else(|| {
            IdBuilder::default().bytes(&self.key).bytes(self.failed_at.to_string()).finish()
        })
    }

    pub(super) fn encode_as(
        &self,
        envelope: Envelope,
        namespace: &Namespace,
        max_payload: usize,
    ) -> Vec<Write> {
        // A direct get adds headers, with which the letter must still fit through a leaf link.
        let max_payload = max_payload - (max_payload / 16).min(1 << 10);
        let stored =
            |subject, headers, payload| Write::new(subject, headers, payload, Route::Stored);
        let mut headers = Vec::from(
            [
                (MESSAGE_ID, envelope.id),
                (name::VERSION, VERSION.into()),
                (name::PIPELINE, self.pipeline.clone()),
                (name::CAUSE, escape(self.cause.as_bytes())),
                (name::ATTEMPTS, self.attempts.to_string()),
                (name::REPLAYS, self.replays.to_string()),
                (name::FAILED_AT, self.failed_at.to_string()),
                (name::HANDLER, escape(self.handler_digest.as_bytes())),
                (name::ID, escape(self.id.as_bytes())),
            ]
            .map(|(name, value)| Header::new(name, value)),
        );
        headers.extend(envelope.headers);
        if let Some(position) = &self.position {
            headers.extend([
                Header::new(name::STREAM, escape(position.stream.as_bytes())),
                Header::new(name::SEQUENCE, position.sequence.to_string()),
                Header::new(name::STORED_AT_NS, position.stored_at_ns.to_string()),
            ]);
        }
        let mut writes = Vec::new();
        let mut set_apart = |field: Bulky| {
            let content = field.of(self);
            let key = format!("{}.{}", self.parts_id(), Parts::hash(&content));
            let chunks = content.chunks(max_payload.clamp(1, MAX_PART_BYTES));
            let reference = Header::new(field.parts_header(), format!("{key} {}", chunks.len()));
            for (index, chunk) in chunks.enumerate() {
                writes.push(stored(
                    namespace.parts_subject(&format!("{key}.{index}")),
                    Vec::new(),
                    content.slice_ref(chunk),
                ));
            }
            reference
        };

        let mut bulky: Vec<(Bulky, Header)> = Bulky::IN_HEADERS
            .into_iter()
            .map(|field| (field, Header::new(field.header(), field.encode(&field.of(self)))))
            .filter(|(_, header)| !header.value.is_empty())
            .collect();
        bulky.sort_by_key(|(_, header)| header.value.len());
        // The payload stays in place, for any client to read, unless it leaves no room for the rest.
        const REFERENCE_BYTES: usize = 100;
        let line = |header: &Header| header.name.len() + header.value.len() + 4;
        let least = |rest: &[(Bulky, Header)]| {
            rest.iter().map(|(_, h)| line(h).min(REFERENCE_BYTES)).sum::<usize>()
        };
        let mut payload = self.payload.clone();
        if headers::block_len(&headers) + least(&bulky) + payload.len() > max_payload {
            headers.push(set_apart(Bulky::Payload));
            payload.clear();
        }
        let room = headers::MAX_BLOCK_BYTES.min(max_payload.saturating_sub(payload.len()));
        for (index, (field, header)) in bulky.iter().enumerate() {
            let fits =
                headers::block_len(&headers) + line(header) + least(&bulky[index + 1..]) <= room;
            headers.push(if fits || line(header) <= REFERENCE_BYTES {
                header.clone()
            } else {
                set_apart(*field)
            });
        }
        writes.push(stored(envelope.subject, headers, payload));
        writes
    }
}

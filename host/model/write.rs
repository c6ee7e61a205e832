//! Messages on their way to the broker.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::text::{self, Line};
use super::{Cause, Failure, Header, Id, IdBuilder, headers, subject};

/// Names a write in every try, so that a late confirmation still counts.
pub type WriteId = u64;

/// An output, a dead letter or a part of one. Records store it field by field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    pub subject: String,
    pub headers: Vec<Header>,
    /// Not yet text, which would cost each output five more allocations.
    pub stamp: Option<Stamp>,
    pub payload: Bytes,
    pub route: Route,
}

/// The headers that the host adds to an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub id: Id,
    pub hops: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Route {
    /// A stream must confirm it.
    Stored,
    /// Core NATS: sent and forgotten.
    Core,
}

impl Write {
    pub fn new(subject: String, headers: Vec<Header>, payload: Bytes, route: Route) -> Self {
        Self { subject, headers, stamp: None, payload, route }
    }

    /// Tells a requester of a failure, as NATS services do.
    pub fn service_error(subject: String, failure: &Failure) -> Self {
        let code = match failure.cause {
            Cause::Reject | Cause::Malformed => "400",
            Cause::Retry => "503",
            Cause::Timeout => "504",
            _ => "500",
        };
        let reason = text::clip(&Line(failure.reason_without_place()).to_string(), 500);
        let headers = vec![
            Header::new("Nats-Service-Error", reason),
            Header::new("Nats-Service-Error-Code", code),
        ];
        Self::new(subject, headers, Bytes::new(), Route::Core)
    }

    /// Tells an output from any that says something else. Its trace context differs in each call.
    pub fn fingerprint(&self) -> Id {
        let is_trace = |name: &str| {
            let name = name.to_ascii_lowercase();
            matches!(&*name, "traceparent" | "tracestate" | "b3") || name.starts_with("x-b3-")
        };
        let content = IdBuilder::default().bytes(&self.subject).bytes(&self.payload);
        let headers = self.headers.iter().filter(|header| !is_trace(&header.name));
        headers.fold(content, |id, header| id.bytes(&header.name).bytes(&header.value)).finish()
    }

    /// The size of its headers on the wire.
    fn block_len(&self) -> usize {
        let stamped = |stamp: Stamp| {
            [(headers::MESSAGE_ID, 32), (headers::HOPS, stamp.hops.max(1).ilog10() as usize + 1)]
        };
        let own = self.headers.iter().map(|header| (&*header.name, header.value.len()));
        headers::wire_len(own.chain(self.stamp.map(stamped).into_iter().flatten()))
    }

    /// What the broker's size limits count.
    pub fn size(&self) -> usize {
        self.block_len() + self.payload.len()
    }

    /// The memory that holding it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.subject.len() + headers::weight(&self.headers) + self.payload.len()
    }
}

/// The sizes past which a write can never be stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeLimits {
    pub max_payload: usize,
    pub streams: Vec<StreamLimit>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamLimit {
    pub stream: String,
    pub subjects: Vec<String>,
    pub max_message_bytes: Option<usize>,
    pub max_bytes: Option<usize>,
    /// For an interest stream, the filters of its consumers. It keeps nothing else.
    pub read: Option<Vec<String>>,
}

impl Default for SizeLimits {
    /// Those of a server with default settings.
    fn default() -> Self {
        Self { max_payload: 1 << 20, streams: Vec::new() }
    }
}

impl SizeLimits {
    /// What a file store adds to each message.
    const RECORD_OVERHEAD: usize = 34;

    fn stream_of(&self, write: &Write) -> Option<&StreamLimit> {
        self.streams.iter().find(|limit| {
            write.route == Route::Stored && subject::any_covers(&limit.subjects, &write.subject)
        })
    }

    /// The interest stream that would confirm the write and keep nothing, if there is one.
    pub fn dropped_by(&self, write: &Write) -> Option<&str> {
        let limit = self.stream_of(write)?;
        (!subject::any_covers(limit.read.as_ref()?, &write.subject)).then_some(&limit.stream)
    }

    pub fn check(&self, write: &Write) -> Result<(), String> {
        let (size, block) = (write.size(), write.block_len());
        if block > headers::MAX_BLOCK_BYTES {
            let most = headers::MAX_BLOCK_BYTES;
            return Err(format!("its headers take {block} bytes, and NATS stores at most {most}"));
        }
        let over = |limit: String| Err(format!("it takes {size} bytes with its headers, {limit}"));
        if size > self.max_payload {
            return over(format!("and the broker's max_payload is {}", self.max_payload));
        }
        let Some(limit) = self.stream_of(write) else {
            return Ok(());
        };
        let record = size + write.subject.len() + Self::RECORD_OVERHEAD;
        match (limit.max_message_bytes, limit.max_bytes) {
            (Some(most), _) if size > most => {
                over(format!("and stream {} has a max_msg_size of {most}", limit.stream))
            }
            (_, Some(most)) if record >= most => {
                over(format!("and all of stream {} holds only {most}", limit.stream))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Dead letters store fingerprints, so the recipe never changes.
    #[test]
    fn a_fingerprint_covers_all_but_the_trace_context() {
        let headers = ["traceparent", "tracestate", "Tenant", "b3", "X-B3-SpanId"];
        let headers = headers.map(|name| Header::new(name, "blue")).into();
        let write = Write::new("out.a".into(), headers, "x".into(), Route::Stored);
        assert_eq!(write.fingerprint().to_string(), "43b98e64d1e80f6c40a37c4763b2ce43");
    }
}

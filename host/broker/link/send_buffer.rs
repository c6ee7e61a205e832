//! Encodes what a client sends, and holds it until the socket takes it.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};

use super::wire::Decimal;
use crate::model::headers::{HOPS, MESSAGE_ID};
use crate::model::{Header, Write};

/// Text is cut into chunks of this size, so that a backlog is freed as it is sent.
const CHUNK_BYTES: usize = 64 << 10;
/// A payload of this size is queued by reference.
const LARGE_PAYLOAD_BYTES: usize = 4 << 10;
const VERSION_LINE: &[u8] = b"NATS/1.0\r\n";

#[derive(Default)]
pub struct SendBuffer {
    /// None is empty.
    chunks: VecDeque<Bytes>,
    bytes_in_chunks: usize,
    /// Follows the chunks.
    tail: BytesMut,
}

impl SendBuffer {
    #[inline]
    pub fn put<const N: usize>(&mut self, parts: [&[u8]; N]) {
        for part in parts {
            self.tail.extend_from_slice(part);
        }
    }

    pub fn subscribe(&mut self, sid: usize, subject: &str, queue_group: Option<&str>) {
        self.put([b"SUB ", subject.as_bytes(), b" "]);
        if let Some(group) = queue_group {
            self.put([group.as_bytes(), b" "]);
        }
        self.put([&Decimal::of(sid as u64), b"\r\n"]);
    }

    pub fn unsubscribe(&mut self, sid: usize) {
        self.put([b"UNSUB ", &Decimal::of(sid as u64), b"\r\n"]);
    }

    pub fn publish(&mut self, subject: &[u8], reply: &[u8], payload: &[u8]) {
        self.begin(b"PUB ", subject, &[reply]);
        self.put([&Decimal::of(payload.len() as u64), b"\r\n", payload, b"\r\n"]);
    }

    /// `reply` is the reply subject in pieces. Skips invalid headers, which callers have refused
    /// already.
    pub fn write(&mut self, write: &Write, reply: &[&[u8]]) {
        let stamp = write.stamp.map(|stamp| (stamp.id.hex(), Decimal::of(stamp.hops.into())));
        let own = |is_id: bool| {
            let wanted = move |header: &&Header| {
                (header.name == MESSAGE_ID) == is_id && header.validate().is_ok()
            };
            write.headers.iter().filter(wanted).map(|h| (&*h.name, h.value.as_bytes()))
        };
        // Before 2.11.11 the server misses the id if its name occurs earlier in the block.
        let lines = (stamp.iter().map(|(id, _)| (MESSAGE_ID, &id[..])))
            .chain(own(true))
            .chain(stamp.iter().map(|(_, hops)| (HOPS, &hops[..])))
            .chain(own(false));
        let line_bytes: usize =
            lines.clone().map(|(name, value)| name.len() + ": \r\n".len() + value.len()).sum();

        let (subject, payload) = (write.subject.as_bytes(), &write.payload);
        if line_bytes == 0 {
            self.begin(b"PUB ", subject, reply);
            self.put([&Decimal::of(payload.len() as u64), b"\r\n"]);
        } else {
            let block = (VERSION_LINE.len() + line_bytes + "\r\n".len()) as u64;
            let total = block + payload.len() as u64;
            self.begin(b"HPUB ", subject, reply);
            self.put([&Decimal::of(block), b" ", &Decimal::of(total), b"\r\n", VERSION_LINE]);
            lines.for_each(|(name, value)| self.put([name.as_bytes(), b": ", value, b"\r\n"]));
            self.put([b"\r\n"]);
        }
        if payload.len() < LARGE_PAYLOAD_BYTES {
            self.put([payload]);
        } else {
            self.seal();
            self.push(payload.clone());
        }
        self.put([b"\r\n"]);
    }

    /// Moves all of `other` to the end, without copying.
    pub fn append(&mut self, other: &mut Self) {
        if other.has_remaining() {
            self.seal();
            other.seal();
            self.bytes_in_chunks += std::mem::take(&mut other.bytes_in_chunks);
            self.chunks.append(&mut other.chunks);
        }
    }

    #[inline]
    fn begin(&mut self, verb: &[u8], subject: &[u8], reply: &[&[u8]]) {
        if self.tail.len() >= CHUNK_BYTES {
            self.seal();
        }
        self.put([verb, subject, b" "]);
        if reply.iter().any(|piece| !piece.is_empty()) {
            reply.iter().for_each(|piece| self.put([piece]));
            self.put([b" "]);
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            let text = self.tail.split().freeze();
            self.push(text);
        }
    }

    fn push(&mut self, chunk: Bytes) {
        self.bytes_in_chunks += chunk.len();
        self.chunks.push_back(chunk);
    }
}

impl Buf for SendBuffer {
    fn remaining(&self) -> usize {
        self.bytes_in_chunks + self.tail.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail[..], |chunk| &chunk[..])
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let tail = Some(&self.tail[..]).filter(|tail| !tail.is_empty());
        let chunks = self.chunks.iter().map(|chunk| &chunk[..]).chain(tail);
        let mut filled = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(chunk) = self.chunks.front_mut() {
            let taken = count.min(chunk.len());
            chunk.advance(taken);
            self.bytes_in_chunks -= taken;
            count -= taken;
            if !chunk.is_empty() {
                return;
            }
            self.chunks.pop_front();
        }
        self.tail.advance(count);
    }
}

//! Seeded fuzzing of the framing, in both directions.

use bytes::Buf as _;
use fastrand::Rng;

use super::send_buffer::SendBuffer;
use super::wire::{self, Frame, Garbled, RawMessage};
use crate::fuzz::{generate, rounds};
use crate::model::Answer;
use crate::model::headers::{self, HOPS, MESSAGE_ID};
use crate::model::{Header, IdBuilder, Route, Stamp, Write};

const FRAMES: [&[u8]; 5] = [
    b"MSG a.b 3 2\r\nhi\r\n",
    b"HMSG a.b 3 reply 12 14\r\nNATS/1.0\r\n\r\nhi\r\n",
    b"INFO {}\r\n",
    b"-ERR 'no'\r\n",
    b"PING\r\nPONG\r\n+OK\r\n",
];

/// Bytes that look much like the protocol.
fn noise(random: &mut Rng) -> Vec<u8> {
    generate(random, &FRAMES)
}

fn word(random: &mut Rng) -> String {
    (0..random.usize(1..12)).map(|_| random.alphanumeric()).collect()
}

/// Each frame as text, the error that ended them if any, and the bytes that were used.
fn read(stream: &[u8], mut read_size: impl FnMut() -> usize) -> (Vec<String>, usize) {
    let (mut frames, mut start, mut end) = (Vec::new(), 0, 0);
    loop {
        match wire::parse(&stream[start..end]) {
            Ok(Some((frame, length))) => {
                assert!((1..=end - start).contains(&length));
                if let Frame::Message(message) = &frame {
                    message.decode(None, 1);
                    Answer::read(message.payload);
                }
                frames.push(format!("{frame:?}"));
                start += length;
            }
            Ok(None) if end < stream.len() => end = stream.len().min(end + read_size()),
            Ok(None) => return (frames, start),
            Err(Garbled) => return ([frames, vec![Garbled.to_string()]].concat(), start),
        }
    }
}

fn read_in_any_split(stream: &[u8], random: &mut Rng) -> (Vec<String>, usize) {
    let whole = read(stream, || stream.len());
    let longest = random.usize(1..40);
    assert_eq!(read(stream, || random.usize(1..=longest)), whole, "{}", stream.escape_ascii());
    whole
}

/// What a server might send, and its frames.
fn valid_stream(random: &mut Rng) -> (Vec<u8>, Vec<String>) {
    let (mut stream, mut frames) = (Vec::new(), Vec::new());
    for _ in 0..random.usize(1..6) {
        let mut subject = noise(random);
        subject.retain(|byte| !byte.is_ascii_whitespace());
        subject.push(b's');
        let reply = if random.bool() { word(random) } else { String::new() };
        let header_block = if random.bool() { noise(random) } else { Vec::new() };
        let (payload, subscription) = (noise(random), random.usize(..));
        let total = header_block.len() + payload.len();
        let (verb, sizes) = match header_block.len() {
            0 => (&b"MSG "[..], total.to_string()),
            block => (&b"HMSG "[..], format!("{block} {total}")),
        };
        let line = format!(" {subscription} {reply} {sizes}\r\n");
        let (bytes, frame) = match random.u8(..10) {
            0 => (b"PING\r\n".to_vec(), Frame::Ping),
            1 => (b"PONG\r\n".to_vec(), Frame::Pong),
            2 => ([b"-ERR ", &subject[..], b"\r\n"].concat(), Frame::Error(&subject)),
            3 => ([b"INFO ", &subject[..], b"\r\n"].concat(), Frame::Info(&subject)),
            _ => (
                [verb, &subject, line.as_bytes(), &header_block, &payload, b"\r\n"].concat(),
                Frame::Message(RawMessage {
                    subject: &subject,
                    subscription,
                    reply: reply.as_bytes(),
                    header_block: &header_block,
                    payload: &payload,
                }),
            ),
        };
        stream.extend(bytes);
        frames.push(format!("{frame:?}"));
    }
    (stream, frames)
}

#[test]
fn a_valid_stream_gives_its_frames_however_it_is_split() {
    rounds(|random| {
        let (stream, frames) = valid_stream(random);
        assert_eq!(read_in_any_split(&stream, random), (frames, stream.len()));
    });
}

#[test]
fn noise_and_damaged_streams_read_the_same_however_they_are_split() {
    rounds(|random| {
        read_in_any_split(&noise(random), random);
        let (stream, _) = valid_stream(random);
        read_in_any_split(&generate(random, &[&stream]), random);
    });
}

/// A write, and the headers that must arrive.
fn any_write(random: &mut Rng) -> (Write, Vec<Header>) {
    let mut payload = noise(random);
    if random.u8(..8) == 0 {
        payload.resize(random.usize(..80_000), b'x');
    }
    let mut write = Write::new(word(random), Vec::new(), payload.into(), Route::Stored);
    let mut expected = Vec::new();
    if random.bool() {
        let id = IdBuilder::default().number(random.u64(..)).finish();
        let hops = random.u32(..) >> random.u32(..32);
        write.stamp = Some(Stamp { id, hops });
        expected.push(Header::new(MESSAGE_ID, id.to_string()));
        expected.push(Header::new(HOPS, hops.to_string()));
    }
    for _ in 0..random.usize(..4) {
        let name = if random.u8(..4) == 0 { MESSAGE_ID.into() } else { word(random) };
        if random.u8(..8) == 0 {
            write.headers.push(Header::new(name, "a\r\nInjected: 1"));
        } else {
            write.headers.push(Header::new(name, word(random)));
            expected.extend(write.headers.last().cloned());
        }
    }
    expected.sort_by_key(|header| header.name != MESSAGE_ID);
    (write, expected)
}

/// Takes some bytes, as a socket does.
fn send_some(buffer: &mut SendBuffer, sent: &mut Vec<u8>, random: &mut Rng) {
    let mut slices = [std::io::IoSlice::new(&[]); 3];
    let filled = buffer.chunks_vectored(&mut slices);
    let offered = slices[..filled].iter().map(|slice| &**slice).collect::<Vec<_>>().concat();
    assert!(offered.starts_with(buffer.chunk()));
    assert_eq!(offered.is_empty(), !buffer.has_remaining());
    let taken = if random.bool() { offered.len() } else { random.usize(..=offered.len()) };
    sent.extend(&offered[..taken]);
    buffer.advance(taken);
}

#[test]
fn what_is_encoded_parses_back() {
    rounds(|random| {
        let (mut queued, mut unsent) = (SendBuffer::default(), SendBuffer::default());
        let (mut sent, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..6) {
            let (write, mut headers) = any_write(random);
            let reply = if random.bool() { word(random) } else { String::new() };
            if random.u8(..4) == 0 {
                unsent.append(&mut queued);
                unsent.publish(write.subject.as_bytes(), reply.as_bytes(), &write.payload);
                headers.clear();
            } else {
                let (front, back) = reply.as_bytes().split_at(random.usize(..=reply.len()));
                queued.write(&write, &[front, back]);
            }
            expected.push((write, reply, headers));
            send_some(&mut unsent, &mut sent, random);
        }
        unsent.append(&mut queued);
        while unsent.has_remaining() {
            send_some(&mut unsent, &mut sent, random);
        }

        let mut rest = &sent[..];
        for (write, reply, headers) in expected {
            // A server passes a message on under another verb, with a subscription's number.
            let (verb, sent_verb) =
                if headers.is_empty() { ("MSG", "PUB") } else { ("HMSG", "HPUB") };
            let after = rest.strip_prefix(format!("{sent_verb} {} ", write.subject).as_bytes());
            let after = after.unwrap();
            let relayed = [format!("{verb} {} 1 ", write.subject).as_bytes(), after].concat();
            let Ok(Some((Frame::Message(message), length))) = wire::parse(&relayed) else {
                panic!("{write:?}")
            };
            assert_eq!((message.reply, message.payload), (reply.as_bytes(), &write.payload[..]));
            assert_eq!(headers::parse(message.header_block), Ok(headers));
            assert!(message.header_block.len() + message.payload.len() <= write.size());
            assert!(relayed[..length].ends_with(b"\r\n"));
            rest = &after[after.len() - (relayed.len() - length)..];
        }
        assert_eq!(rest, b"");
    });
}

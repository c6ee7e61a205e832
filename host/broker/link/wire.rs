//! Reads what a server sends.
//!
//! async-nats drops its connection on a subject or a header that is not well-formed text, with
//! every delivery behind it, and silently alters some that it accepts. A stream stores such bytes
//! from any publisher, so deliveries are framed here, where nothing is decoded.

use std::ops::Deref;

use bytes::Bytes;
use memchr::memchr;

use crate::model::{Message, Position};

const MAX_LINE_BYTES: usize = 1 << 20;
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message(RawMessage<'a>),
    Info(&'a [u8]),
    Error(&'a [u8]),
    Ping,
    Pong,
    Ok,
}

#[derive(Debug, PartialEq, Eq)]
pub struct RawMessage<'a> {
    pub subject: &'a [u8],
    pub subscription: usize,
    /// Empty if there is none.
    pub reply: &'a [u8],
    pub header_block: &'a [u8],
    pub payload: &'a [u8],
}

impl RawMessage<'_> {
    /// Copies, so that a small message that is held for long does not pin the read buffer.
    pub fn decode(&self, position: Option<Position>, attempt: u32) -> Message {
        Message::decode(
            position,
            attempt,
            self.subject,
            Bytes::copy_from_slice(self.header_block),
            Bytes::copy_from_slice(self.payload),
        )
    }

    pub(super) fn is_no_responders(&self) -> bool {
        self.payload.is_empty() && self.header_block.starts_with(b"NATS/1.0 503")
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server sent something that is not the NATS protocol")]
pub struct Garbled;

/// The first frame and its length, or `None` until all of it has arrived.
pub fn parse(buffer: &[u8]) -> Result<Option<(Frame<'_>, usize)>, Garbled> {
    let Some(end) = memchr(b'\n', buffer) else {
        return if buffer.len() > MAX_LINE_BYTES { Err(Garbled) } else { Ok(None) };
    };
    let (line, after) = (buffer[..end].strip_suffix(b"\r").ok_or(Garbled)?, end + 1);
    let (verb, arguments) =
        memchr(b' ', line).map_or((line, &[][..]), |at| (&line[..at], &line[at + 1..]));
    let frame = match verb {
        b"MSG" | b"HMSG" => {
            let message = parse_message(arguments, verb == b"HMSG", &buffer[after..])?;
            return Ok(message.map(|(message, length)| (Frame::Message(message), after + length)));
        }
        b"INFO" => Frame::Info(arguments),
        b"-ERR" => Frame::Error(arguments),
        b"PING" => Frame::Ping,
        b"PONG" => Frame::Pong,
        b"+OK" => Frame::Ok,
        _ => return Err(Garbled),
    };
    Ok(Some((frame, after)))
}

/// The arguments are `subject sid [reply] [header bytes] all bytes`. They are read from the right,
/// so that nothing in the subject can shift them.
fn parse_message<'a>(
    mut arguments: &'a [u8],
    has_headers: bool,
    body: &'a [u8],
) -> Result<Option<(RawMessage<'a>, usize)>, Garbled> {
    let total = take_last(&mut arguments).and_then(number).ok_or(Garbled)?;
    let headers =
        if has_headers { take_last(&mut arguments).and_then(number).ok_or(Garbled)? } else { 0 };
    let last = take_last(&mut arguments).ok_or(Garbled)?;
    let (subscription, reply) = match take_last(&mut arguments) {
        Some(subscription) => (subscription, last),
        None => (last, &[][..]),
    };
    if headers > total || total > MAX_MESSAGE_BYTES {
        return Err(Garbled);
    }
    let subscription = number(subscription).ok_or(Garbled)?;
    Ok(body.get(..total + 2).map(|body| {
        let (header_block, payload) = body[..total].split_at(headers);
        (RawMessage { subject: arguments, subscription, reply, header_block, payload }, body.len())
    }))
}

fn take_last<'a>(arguments: &mut &'a [u8]) -> Option<&'a [u8]> {
    let at = arguments.iter().rposition(|byte| *byte == b' ')?;
    let (mut rest, last) = (&arguments[..at], &arguments[at + 1..]);
    while let Some(shorter) = rest.strip_suffix(b" ") {
        rest = shorter;
    }
    *arguments = rest;
    Some(last)
}

/// Seven are read for each delivery, so this skips the detour through text.
pub fn number<T: TryFrom<u64>>(digits: &[u8]) -> Option<T> {
    let append = |number: u64, digit: &u8| {
        number.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    };
    digits.iter().try_fold(0, append).filter(|_| !digits.is_empty())?.try_into().ok()
}

/// The reverse of [`number`], on the stack.
pub(super) struct Decimal {
    digits: [u8; 20],
    start: usize,
}

impl Decimal {
    pub fn of(mut number: u64) -> Self {
        let (mut digits, mut start) = ([0; 20], 20);
        loop {
            start -= 1;
            digits[start] = b'0' + (number % 10) as u8;
            number /= 10;
            if number == 0 {
                return Self { digits, start };
            }
        }
    }
}

impl Deref for Decimal {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.digits[self.start..]
    }
}

/// The text of an `-ERR`, without its quotes and fit for a log.
pub(super) fn error_text(said: &[u8]) -> String {
    String::from_utf8_lossy(said).trim_matches('\'').replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELIVERY: &[u8] = b"HMSG caf\xe9 x 2 $JS.ACK.1 4 7\r\n\xff\r\n\na\r\n\r\n";

    #[test]
    fn frames_any_bytes_and_waits_for_all_of_them() {
        let message = RawMessage {
            subject: b"caf\xe9 x",
            subscription: 2,
            reply: b"$JS.ACK.1",
            header_block: b"\xff\r\n\n",
            payload: b"a\r\n",
        };
        let buffer = [DELIVERY, b"PING\r\n"].concat();
        assert_eq!(parse(&buffer), Ok(Some((Frame::Message(message), DELIVERY.len()))));
        for cut in 0..DELIVERY.len() {
            assert_eq!(parse(&DELIVERY[..cut]), Ok(None));
        }
    }

    #[test]
    fn a_status_has_no_reply() {
        let Ok(Some((Frame::Message(status), _))) = parse(b"HMSG inbox.1 1  2 2\r\nab\r\n") else {
            panic!()
        };
        assert_eq!(
            (status.subject, status.subscription, status.reply),
            (&b"inbox.1"[..], 1, &b""[..])
        );
    }

    #[test]
    fn refuses_what_would_fill_the_memory() {
        assert_eq!(parse(b"MSG a 1 99999999999\r\n"), Err(Garbled));
        assert_eq!(parse(&vec![b'a'; MAX_LINE_BYTES + 1]), Err(Garbled));
    }
}

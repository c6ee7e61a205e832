//! Undoes the `Content-Encoding` of an HTTP response.

use std::io::{self, Cursor, ErrorKind, Read};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use super::calls::MAX_BODY_BYTES;
use crate::model::{CapabilityError, Header, HttpResponse, Room};

/// A proxy may compress what a service has compressed already. More is never meant.
const MAX_LAYERS: usize = 3;
/// Other requests get a turn after this many bytes.
const STEP_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, strum::EnumString)]
#[strum(ascii_case_insensitive)]
enum Coding {
    #[strum(serialize = "gzip", serialize = "x-gzip")]
    Gzip,
    Deflate,
    Br,
    Zstd,
}

/// Gives the response as if it had been sent plain. One with an unknown coding stays as it is.
pub async fn decode(
    mut response: HttpResponse,
    room: &dyn Room,
) -> Result<HttpResponse, CapabilityError> {
    // A range is cut from the encoded bytes, so it does not decode alone.
    let is_whole = !response.body.is_empty() && response.status != 206;
    let Some(codings) = codings(&response.headers).filter(|_| is_whole) else {
        return Ok(response);
    };
    let mut plain: Option<Vec<u8>> = None;
    for coding in codings.into_iter().rev() {
        match undo(coding, plain.as_ref().unwrap_or(&response.body), room).await {
            Ok(body) if body.len() > MAX_BODY_BYTES => {
                let most = bytesize::ByteSize(MAX_BODY_BYTES as u64);
                let problem = format!("the answer is larger than {most} once it is decompressed");
                return Err(CapabilityError::Other(problem));
            }
            Ok(body) => plain = Some(body),
            // An error's status matters more than its body, and text was only labelled wrongly.
            Err(_) if response.status >= 300 || str::from_utf8(&response.body).is_ok() => {
                return Ok(response);
            }
            Err(error) => {
                let problem = format!("the answer does not match its Content-Encoding: {error}");
                return Err(CapabilityError::Other(problem));
            }
        }
    }
    if let Some(body) = plain {
        response.headers.retain(|it| !is(it, "content-encoding") && !is(it, "content-length"));
        response.headers.push(Header::new("content-length", body.len().to_string()));
        response.body = body;
    }
    Ok(response)
}

fn is(header: &Header, name: &str) -> bool {
    header.name.eq_ignore_ascii_case(name)
}

/// In the order in which they were applied.
fn codings(headers: &[Header]) -> Option<Vec<Coding>> {
    let lists = headers.iter().filter(|header| is(header, "content-encoding"));
    let names = lists.flat_map(|header| header.value.split(',')).map(str::trim);
    let names = names.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("identity"));
    let codings: Vec<Coding> = names.map(|name| name.parse().ok()).collect::<Option<_>>()?;
    (codings.len() <= MAX_LAYERS).then_some(codings)
}

/// Stops soon after the limit.
async fn undo(coding: Coding, encoded: &[u8], room: &dyn Room) -> io::Result<Vec<u8>> {
    let (mut rest, mut plain) = (Cursor::new(encoded), Vec::new());
    loop {
        let mut decoder = decoder(coding, &mut rest)?;
        loop {
            let read = decoder.by_ref().take(STEP_BYTES).read_to_end(&mut plain)?;
            // The decoder keeps as much again, as its window.
            room.make(2 * read).await;
            tokio::task::yield_now().await;
            if plain.len() > MAX_BODY_BYTES {
                return Ok(plain);
            } else if read == 0 {
                break;
            }
        }
        drop(decoder);
        // The zstd decoder ends with its frame, and a body may have several.
        if !matches!(coding, Coding::Zstd) || rest.position() >= encoded.len() as u64 {
            return Ok(plain);
        }
    }
}

fn decoder<'a>(
    coding: Coding,
    encoded: &'a mut Cursor<&[u8]>,
) -> io::Result<Box<dyn Read + Send + 'a>> {
    Ok(match (coding, *encoded.get_ref()) {
        (Coding::Gzip, _) => Box::new(MultiGzDecoder::new(encoded)),
        (Coding::Deflate, &[method, flags, ..])
            if method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31) =>
        {
            Box::new(ZlibDecoder::new(encoded))
        }
        // Some servers leave out the zlib wrapper.
        (Coding::Deflate, _) => Box::new(DeflateDecoder::new(encoded)),
        // This start asks for a window of up to 1 GiB, an extension that HTTP does not have.
        (Coding::Br, [0x11, ..]) => {
            return Err(io::Error::new(ErrorKind::InvalidData, "its window is too large"));
        }
        (Coding::Br, _) => Box::new(brotli_decompressor::Decompressor::new(encoded, 8 << 10)),
        (Coding::Zstd, _) => {
            let mut frame = FrameDecoder::new();
            frame.set_max_window_size(MAX_BODY_BYTES as u64);
            Box::new(StreamingDecoder::new_with_decoder(encoded, frame).map_err(io::Error::other)?)
        }
    })
}

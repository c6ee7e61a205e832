//! Posts webhooks over one connection that stays open.

use std::io::{BufRead as _, BufReader, Read as _, Write as _};
use std::net::TcpStream;
use std::time::Duration;

use ring::hmac;

use super::{PATIENCE, Reply};

pub const HOOK_SECRET: &str = "a secret of the tests";

/// The header with which GitHub would sign the body.
pub fn github_signature(secret: &str, body: &[u8]) -> String {
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body);
    format!("X-Hub-Signature-256: sha256={}", hex::encode(mac))
}

/// A request as it is on the wire.
pub fn post_request(path: &str, headers: &[&str], body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let length = body.len();
    let head =
        format!("POST {path} HTTP/1.1\r\nHost: h\r\n{headers}Content-Length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// A request with a good signature under [`HOOK_SECRET`].
pub fn signed_request(path: &str, headers: &[&str], body: &[u8]) -> Vec<u8> {
    post_request(path, &[&[&*github_signature(HOOK_SECRET, body)], headers].concat(), body)
}

pub struct Poster(BufReader<TcpStream>);

impl Poster {
    #[track_caller]
    pub fn to(port: u16) -> Self {
        Self::try_to(port, PATIENCE).expect("the port is open")
    }

    pub fn try_to(port: u16, patience: Duration) -> Option<Self> {
        let socket = TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), patience).ok()?;
        socket.set_read_timeout(Some(patience)).ok()?;
        socket.set_write_timeout(Some(patience)).ok()?;
        socket.set_nodelay(true).ok()?;
        Some(Self(BufReader::new(socket)))
    }

    /// Whether all of it was taken.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.0.get_mut().write_all(bytes.as_ref()).is_ok()
    }

    /// `None` if the connection ends or stays silent.
    pub fn reply(&mut self) -> Option<Reply> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            self.0.read_line(&mut head).ok().filter(|bytes| *bytes > 0)?;
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).ok()?;
        Some(Reply { status: head.split(' ').nth(1)?.parse().ok()?, head, body })
    }

    /// Sends all of a request before it reads, as simple clients do.
    #[track_caller]
    pub fn ask(&mut self, request: impl AsRef<[u8]>) -> Reply {
        assert!(self.send(request), "the request was cut off");
        self.reply().expect("an answer")
    }

    /// Waits until the other side closes, and is false if it says more.
    pub fn is_closed(&mut self) -> bool {
        self.0
            .read(&mut [0])
            .map_or_else(|it| it.kind() == std::io::ErrorKind::ConnectionReset, |it| it == 0)
    }
}

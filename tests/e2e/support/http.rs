//! Requests to a host's admin port, exactly as they are written.

use std::io::{Read as _, Write as _};
use std::net::TcpStream;

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

/// `line` is the method and the path. `None` if nothing answers.
pub fn request(port: u16, line: &str, headers: &[&str], body: &str) -> Option<Reply> {
    let (mut socket, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, Vec::new());
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    // A server that refuses a request need not read it to its end.
    let text = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(text.as_bytes()).ok();
    socket.read_to_end(&mut answer).ok();
    let end = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n")?;
    let head = String::from_utf8_lossy(&answer[..end]).into_owned();
    Some(Reply {
        status: head.split(' ').nth(1)?.parse().ok()?,
        head,
        body: answer.split_off(end + 4),
    })
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let found = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        found.unwrap_or_else(|| panic!("no {name} in {}", self.head))
    }
}

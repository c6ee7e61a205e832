//! Health, metrics, traces and logs.

mod metrics;
mod prometheus;
mod traces;

use std::io::{Read as _, Write as _};
use std::net::TcpStream;

use crate::support::*;

/// The status and the body, or `None` if nothing listens.
fn get(port: &Port, path: &str) -> Option<(u16, String)> {
    let (mut socket, mut answer) =
        (TcpStream::connect(("127.0.0.1", port.number)).ok()?, String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    socket.read_to_string(&mut answer).ok()?;
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.into()))
}

fn with_admin(settings: &str) -> (Rig, Port) {
    let port = Port::reserve();
    (Rig::new(&format!("{settings}\n[admin]\nlisten = \"127.0.0.1:{}\"", port.number)), port)
}

//! Health, metrics, traces and logs.

mod metrics;
mod prometheus;
mod traces;

use crate::support::*;

/// The status and the body, or `None` if nothing listens.
pub fn get(port: &Port, path: &str) -> Option<(u16, String)> {
    request(port.number, &format!("GET {path}"), &[], "").map(|reply| (reply.status, reply.text()))
}

fn with_admin(settings: &str) -> (Rig, Port) {
    let port = Port::reserve();
    (Rig::new(&format!("{settings}\n[admin]\nlisten = \"127.0.0.1:{}\"", port.number)), port)
}

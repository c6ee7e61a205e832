//! The web console: over plain HTTP, and in a real browser.

mod access;
mod browser;
mod databases;
mod letters;
mod on_call;
mod slips;
mod stores;
mod versions;

use crate::support::*;

const TOKEN: &str = "correct-horse-battery-staple";
const BEARER: &str = "Authorization: Bearer correct-horse-battery-staple";

/// A running host with a console.
struct Site {
    host: Process,
    rig: Rig,
    port: Port,
}

fn admin(port: &Port) -> String {
    format!("\n[admin]\nlisten = \"127.0.0.1:{}\"\ntoken.env = \"TOKEN\"\n", port.number)
}

impl Site {
    fn new(config: &str) -> Self {
        let port = Port::reserve();
        let mut rig = Rig::with_config(Version::Newest, &(config.to_owned() + &admin(&port)));
        rig.project.environment.push(("TOKEN".into(), TOKEN.into()));
        Self { host: rig.run(), rig, port }
    }

    /// Pipeline `p`, with this many rejected messages.
    fn with_letters(count: usize) -> Self {
        let site = Self::new(&format!("{STREAMS}{}", pipeline("p", "")));
        site.rig.nats.publish_numbered("in.p", "reject no", count);
        site.rig.nats.wait_for_count("CADDIS_DLQ", count);
        site.rig.nats.wait_until_settled("IN", "p");
        site
    }

    fn send(&self, line: &str, headers: &[&str], body: &str) -> Reply {
        request(self.port.number, line, headers, body).unwrap()
    }

    fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), &[BEARER], "")
    }

    #[track_caller]
    fn wait_for_page(&self, path: &str, part: &str) -> String {
        wait_for(&format!("{part:?} on {path}"), || {
            Some(self.get(path).text()).filter(|page| page.contains(part))
        })
    }
}

/// The value of the attribute that begins so.
#[track_caller]
fn attribute(page: &str, start: &str) -> String {
    let rest = page.split_once(start).unwrap_or_else(|| panic!("no {start} in {page}")).1;
    rest.split('"').next().unwrap().replace("&amp;", "&")
}

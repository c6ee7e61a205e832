//! The web console: over plain HTTP, and in a real browser.

mod access;
mod actions;
mod browser;
mod features;
mod finding;
mod health;
mod letters;
mod on_call;
mod proxy;
mod slips;
mod versions;

use sha2::{Digest as _, Sha512};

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
        Self::on(Server::start(Version::Newest, ""), config)
    }

    fn on(server: Server, config: &str) -> Self {
        let port = Port::reserve();
        let mut rig = Rig::on(server, &(config.to_owned() + &admin(&port)));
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

    fn post(&self, path: &str, form: &str) -> Reply {
        self.send(&format!("POST {path}"), &[BEARER], form)
    }

    /// Returns where the answer leads.
    #[track_caller]
    fn submit(&self, path: &str, form: &str) -> String {
        self.post(path, form).header("location").into()
    }

    /// Opens a confirmation, and returns where its form leads.
    #[track_caller]
    fn confirmation(&self, query: &str, title: &str) -> String {
        let page = self.wait_for_page(&format!("/letters/confirm?{query}"), title);
        attribute(&page, "class=\"dialog\" method=\"post\" action=\"")
    }

    /// Returns the header with the cookie.
    fn sign_in(&self) -> String {
        let reply = self.send("POST /sign-in", &[], &format!("token={TOKEN}&next=/letters"));
        assert_eq!((reply.status, reply.header("location")), (303, "/letters"));
        ["HttpOnly", "SameSite=Lax"]
            .iter()
            .for_each(|flag| assert_has(reply.header("set-cookie"), flag));
        assert_lacks(&reply.head, TOKEN);
        format!("Cookie: other=1; {}", reply.header("set-cookie").split(';').next().unwrap())
    }

    /// The name and the value of a cookie like the host's own, for a session that ends at this second.
    fn session_until(&self, second: i64) -> (String, String) {
        let key = cookie::Key::from(&Sha512::digest(format!("session key of {TOKEN}")));
        let (name, mut jar) = (format!("caddis_{}", self.port.number), cookie::CookieJar::new());
        jar.signed_mut(&key).add((name.clone(), format!("{second}.some-id")));
        let value = jar.get(&name).unwrap().value().into();
        (name, value)
    }

    /// Another host on the same broker.
    fn beside(&self, config: &str) -> (Process, Project) {
        let project = Project::at(&self.rig.server.url(), config).with("TOKEN", TOKEN);
        (project.run(), project)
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

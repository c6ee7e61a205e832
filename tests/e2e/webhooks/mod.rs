//! Webhooks, on real hosts and servers.

mod bounds;
mod commands;
mod makers;
mod running;
mod storing;

use serde_json::Value;

use crate::support::*;

const PATH: &str = "/hooks/w";
const TOKEN: &str = "0123456789abcdef";

/// A server, and a project whose webhook `w` takes GitHub's signatures and stores in stream IN.
struct Site {
    rig: Rig,
    port: Port,
    admin: Port,
}

impl Site {
    /// `ingress` has more lines for that table, and `rest` follows those of `w`.
    fn new(version: Version, ingress: &str, rest: &str) -> Self {
        let (rig, port, admin) = (Rig::with_config(version, ""), Port::reserve(), Port::reserve());
        let site = Self { rig, port, admin };
        site.write("secret", HOOK_SECRET);
        site.write("config.toml", site.config(ingress, rest));
        site
    }

    fn config(&self, ingress: &str, rest: &str) -> String {
        format!(
            "{STREAMS}[admin]\nlisten = \"127.0.0.1:{}\"\ntoken = \"{TOKEN}\"\n\
             [ingress]\nlisten = \"127.0.0.1:{}\"\n{ingress}\n\
             [webhooks.w]\nsubject = \"in.p\"\n\
             verify = {{ scheme = \"github\", secret.file = \"secret\" }}\n{rest}\n",
            self.admin.number, self.port.number
        )
    }

    fn connect(&self) -> Poster {
        Poster::to(self.port.number)
    }

    #[track_caller]
    fn ask(&self, request: impl AsRef<[u8]>) -> Reply {
        self.connect().ask(request)
    }

    /// Posts to `w` with a good signature.
    #[track_caller]
    fn post(&self, headers: &[&str], body: impl AsRef<[u8]>) -> Reply {
        self.ask(signed_request(PATH, headers, body.as_ref()))
    }

    fn page(&self, path: &str) -> String {
        let bearer = format!("Authorization: Bearer {TOKEN}");
        request(self.admin.number, &format!("GET {path}"), &[&bearer], "").unwrap().text()
    }

    #[track_caller]
    fn wait_for_metric(&self, line: &str) {
        wait_until(line, || self.page("/metrics").contains(&format!("caddis_{line}\n")));
    }

    fn webhook_status(&self) -> Value {
        self.caddis("status --json").json().into_iter().find(|it| it["webhook"] == "w").unwrap()
    }
}

impl std::ops::Deref for Site {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

/// The head of a request to `w` whose signature is well-formed, and wrong.
fn head(framing: &str) -> String {
    format!("POST {PATH} HTTP/1.1\r\n{}\r\n{framing}\r\n\r\n", github_signature("other", b""))
}

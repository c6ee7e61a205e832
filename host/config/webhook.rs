//! The tables `[ingress]` and `[webhooks.NAME]`.

use std::net::SocketAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::validate::too_short;
use super::values::between;
use super::verify::Verify;
use super::{Config, ConfigError, Filter, Key, Mistake, Period, Setting, Size};
use crate::model::{subject, webhook};

const SHORTEST_WAIT: Period = Period(Duration::from_millis(100));

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Ingress {
    /// The address and port to listen on. The default is "127.0.0.1:8080".
    pub(super) listen: Option<Setting>,
    /// A path that answers 200 while the host is connected to the broker, and 503 otherwise.
    pub health_path: String,
    /// The most open connections. At the limit, the one that has waited longest for its sender is
    /// closed.
    #[serde(deserialize_with = "between::<_, _, 1, 100_000>")]
    #[schemars(range(min = 1, max = 100_000))]
    pub max_connections: usize,
    /// The most memory that request bodies over 32 KiB may use together.
    pub max_buffered: Size,
    /// How long a request may take to arrive, from its first byte to its last.
    pub read_timeout: Period,
    /// How long a connection stays open between two requests.
    pub idle_timeout: Period,
}

impl Default for Ingress {
    fn default() -> Self {
        Self {
            listen: None,
            health_path: "/healthz".into(),
            max_connections: 1_024,
            max_buffered: Size(64 << 20),
            read_timeout: Period::from_secs(10),
            // Above the minute that proxies usually keep theirs, so that they are the ones to close.
            idle_timeout: Period::from_secs(75),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [webhooks.github]")]
pub struct Webhook {
    /// The path that senders post to. The default is "/hooks/NAME".
    path: Option<String>,
    /// The subject that each request is published on. A stream must store it.
    pub subject: Filter,
    /// How the sender's signature is checked, or "none" to accept every request. It is required.
    pub(super) verify: Option<Verify>,
    /// The part of a request that identifies it, so that a repeated request is stored once. "id"
    /// stands for the whole body.
    pub id: Option<Key>,
    /// The headers to store. By default all are stored, except credentials and those about the
    /// connection.
    pub headers: Option<Vec<String>>,
    /// The largest body that is accepted. The default is 1 MiB.
    pub max_body: Option<Size>,
}

impl Webhook {
    pub fn path(&self, name: &str) -> String {
        self.path.clone().unwrap_or_else(|| format!("/hooks/{name}"))
    }

    pub fn max_body(&self) -> Size {
        self.max_body.unwrap_or(Size(1 << 20))
    }

    /// As the file spells it.
    pub fn scheme(&self) -> &'static str {
        match &self.verify {
            Some(Verify::Signed(signed)) => signed.scheme.into(),
            _ => "none",
        }
    }

    fn mistakes(&self, config: &Config, name: &str) -> Vec<Mistake> {
        let mut found = Vec::new();
        let mut at = |key: &[&str], problem: &str, help: &str| {
            found.push(Mistake::new(&[&["webhooks", name], key].concat(), problem, help));
        };
        let path = self.path(name);
        let earlier = config.webhooks.iter().take_while(|(other, _)| ***other != *name);
        if !is_path(&path) {
            at(&["path"], NOT_A_PATH, "write one such as \"/hooks/github\"");
        } else if let Some((other, _)) = earlier.into_iter().find(|(n, it)| it.path(n) == path) {
            at(&["path"], &format!("webhook `{other}` has this path too"), "choose another");
        }
        match &config.ingress {
            None => at(
                &[],
                "the config has no HTTP server for this webhook",
                "add a table [ingress], with a line such as `listen = \"127.0.0.1:8080\"`",
            ),
            Some(ingress) if ingress.health_path == path => {
                at(&["path"], "this is `ingress.health_path`", "change one of the two")
            }
            Some(ingress) if self.max_body() > ingress.max_buffered => at(
                &["max_body"],
                &format!("a body of {} would not fit in `ingress.max_buffered`", self.max_body()),
                "lower it, or raise `ingress.max_buffered`",
            ),
            Some(_) => {}
        }
        if let Err(problem) = subject::validate(&self.subject) {
            at(&["subject"], problem, "name one subject, such as \"github.events\"");
        } else if subject::is_reserved(&self.subject, &config.namespace.own_subjects()) {
            at(&["subject"], "this subject belongs to NATS or to Caddis", "choose another");
        }
        match &self.verify {
            None => at(
                &[],
                "the webhook does not say how senders are verified",
                "add `verify = { scheme = \"github\", secret = { env = \"NAME\" } }`, \
                 or `verify = \"none\"` to take anyone's requests",
            ),
            Some(Verify::Signed(signed)) => {
                if let Some((key, problem, help)) = signed.mistake() {
                    at(&["verify", key], problem, help);
                }
            }
            Some(Verify::None) => {}
        }
        match &self.id {
            Some(Key::Subject | Key::Token(_)) => at(
                &["id"],
                "every request has the same subject, so all but the first would be dropped as \
                 duplicates",
                "write \"header:Name\", \"json:/id\", or \"id\" for the whole body",
            ),
            Some(Key::Header(header)) if !is_header(header) => {
                at(&["id"], "this is not a valid name for an HTTP header", "mend it")
            }
            _ => {}
        }
        for header in self.headers.iter().flatten() {
            if !is_header(header) {
                at(&["headers"], &format!("{header:?} is not a header's name"), "mend it");
            } else if !webhook::may_store(&header.to_ascii_lowercase()) {
                at(&["headers"], &format!("a sender's `{header}` is never stored"), "remove it");
            }
        }
        found
    }
}

const NOT_A_PATH: &str = "a path begins with `/`, and has only letters, digits and `/-._~`";

fn is_path(path: &str) -> bool {
    path.starts_with('/') && path.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~".contains(c))
}

pub(super) fn is_header(name: &str) -> bool {
    http::HeaderName::try_from(name).is_ok()
}

pub(super) fn mistakes(config: &Config) -> Vec<Mistake> {
    let mut found = Vec::new();
    if let Some(ingress) = &config.ingress {
        if !is_path(&ingress.health_path) {
            let help = "write one such as \"/healthz\"";
            found.push(Mistake::new(&["ingress", "health_path"], NOT_A_PATH, help));
        }
        for (key, wait) in
            [("read_timeout", ingress.read_timeout), ("idle_timeout", ingress.idle_timeout)]
        {
            found.extend(too_short(&["ingress", key], Some(wait), SHORTEST_WAIT));
        }
    }
    found.extend(config.webhooks.iter().flat_map(|(name, it)| it.mistakes(config, name)));
    found
}

impl Config {
    /// Where to take webhooks, if anywhere.
    pub fn ingress_address(&self) -> Result<Option<SocketAddr>, ConfigError> {
        let address = |it: &Ingress| self.address("ingress", it.listen.as_ref(), 8080);
        self.ingress.as_ref().map(address).transpose()
    }
}

#[test]
fn a_mistake_in_a_webhook_names_its_key_and_the_fix() {
    let signed = |more: &str| format!("verify = {{ secret = 'hunter2', {more} }}");
    let rest = [
        ("verify = 'github'", "webhooks.w.verify", "{ scheme = "),
        ("verify.scheme = 'github'", "webhooks.w.verify", "secret"),
        ("verify = { scheme = 'github', secret = [] }", "webhooks.w.verify.secret", "empty"),
        ("verify = { scheme = 'github', secret = '' }", "webhooks.w.verify.secret", "empty"),
        ("verify = { scheme = 'github', secret = '$A' }", "webhooks.w.verify.secret", "{ env = "),
        ("[webhooks.w.verify]\nsecret = [\n'hunter2', 7]", "webhooks.w.verify.secret", "quotes"),
        ("path = 'hooks'", "webhooks.w.path", "begins with `/`"),
        ("path = '/healthz'", "webhooks.w.path", "health_path"),
        ("[webhooks.x]\nsubject = 'a'\npath = '/hooks/w'", "webhooks.x.path", "`w` has this path"),
        ("subject = 'a.*'", "webhooks.w.subject", "one subject"),
        ("subject = 'caddis.dlq.p'", "webhooks.w.subject", "choose another"),
        ("id = 'subject:2'", "webhooks.w.id", "json:/id"),
        ("headers = ['Nats-Rollup']", "webhooks.w.headers", "never stored"),
        ("max_body = '65MiB'", "webhooks.w.max_body", "max_buffered"),
        ("", "webhooks.w", "verify = \"none\""),
    ];
    let of_schemes = [
        (signed("scheme = 'githup'"), "webhooks.w.verify.scheme", "`github`?"),
        (signed("scheme = 'hmac-sha256'"), "webhooks.w.verify.header", "X-Signature"),
        (signed("scheme = 'stripe', header = 'A'"), "webhooks.w.verify.header", "remove"),
        (signed("scheme = 'github', tolerance = '1m'"), "webhooks.w.verify.tolerance", "no time"),
        (signed("scheme = 'stripe', tolerance = '0s'"), "webhooks.w.verify.tolerance", "\"1s\""),
    ];
    let refusal = |text: &str| Config::parse("config.toml".as_ref(), text).unwrap_err().to_string();
    for (lines, key, fix) in rest.map(|(a, b, c)| (a.into(), b, c)).into_iter().chain(of_schemes) {
        let subject = if lines.starts_with("subject") { "" } else { "subject = 'a'" };
        let shown = refusal(&format!("[ingress]\n[webhooks.w]\n{subject}\n{lines}\n"));
        assert!(shown.contains(&format!("error: {key}:")) && shown.contains(fix), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    assert!(refusal("webhooks.w = { subject = 'a', verify = 'none' }").contains("[ingress]"));
    assert!(refusal("ingress.read_timeout = '0s'").contains("\"100ms\" or more"));
}

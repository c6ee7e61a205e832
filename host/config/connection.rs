//! Everything needed to reach the broker, with its secrets read.

use std::fmt;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use url::Url;

use super::{Config, ConfigError};
use crate::model::Secret;

pub(super) const URL_HELP: &str =
    "write one such as nats://127.0.0.1:4222, and percent-encode a password inside it";

#[derive(Clone)]
pub struct Connection {
    pub servers: Vec<Server>,
    pub login: Login,
    /// If there is one, TLS is demanded.
    pub tls: Option<Tls>,
    pub api_prefix: String,
    pub inbox_prefix: String,
    /// The name of the `nats` context that applies.
    pub(super) context: Option<String>,
    /// Says where to read the secrets again.
    pub(super) config: Option<Arc<Config>>,
}

/// An address with no password in it.
#[derive(Clone)]
pub struct Server {
    pub host: String,
    pub port: u16,
    /// It came from a secret, so even the address is not shown.
    hidden: bool,
}

/// An auth callout takes a key and a token or password together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    pub key: Option<UserKey>,
    pub token: Option<Secret>,
    pub user_and_password: Option<(Secret, Secret)>,
    pub origin: LoginOrigin,
}

/// Where a sign-in was written, which is where a refused one must be mended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LoginOrigin {
    #[default]
    Nowhere,
    /// Only in the file's `url`, which another address replaces.
    ReplacedUrl,
    Url,
    File,
    /// In the file, though the URL has one too.
    FileOverUrl,
    /// The `nats` command's variables or context.
    Environment,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UserKey {
    Seed(Secret),
    /// The contents of a .creds file.
    Credentials(Secret),
    /// A JWT that needs no signature.
    Bearer(Secret),
}

/// PEM texts.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    pub ca: Option<Secret>,
    /// A certificate and its key.
    pub identity: Option<(Secret, Secret)>,
    /// The handshake comes before the server's greeting.
    pub first: bool,
}

impl Login {
    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.token.is_none() && self.user_and_password.is_none()
    }
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.host.eq_ignore_ascii_case(&other.host) && self.port == other.port
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.hidden {
            f.write_str("the secret nats.url")
        } else {
            write!(f, "nats://{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe())
    }
}

impl Connection {
    pub const DEFAULT_API_PREFIX: &str = "$JS.API";
    pub(super) const DEFAULT_INBOX_PREFIX: &str = "_INBOX";

    /// A connection to these URLs, separated by commas, with no other setting.
    pub fn to(urls: &str) -> Result<Self, ConfigError> {
        Self::parse(urls).map_err(|problem| {
            ConfigError::plain(&format!("--nats-url or NATS_URL: {problem}"), URL_HELP)
        })
    }

    pub(super) fn parse(urls: &str) -> Result<Self, &'static str> {
        let mut connection = Self::blank();
        connection.add_servers(urls, false).map(|()| connection)
    }

    pub(super) fn blank() -> Self {
        Self {
            servers: Vec::new(),
            login: Login::default(),
            tls: None,
            api_prefix: Self::DEFAULT_API_PREFIX.into(),
            inbox_prefix: Self::DEFAULT_INBOX_PREFIX.into(),
            context: None,
            config: None,
        }
    }

    /// Errors never quote the URL, which may hold a password.
    pub(super) fn add_servers(&mut self, urls: &str, hidden: bool) -> Result<(), &'static str> {
        let pieces: Vec<&str> = urls.split(',').map(str::trim).collect();
        let is_cut = |pair: &[&str]| {
            !pair[0].contains('@') && pair[1].contains('@') && !pair[1].contains("://")
        };
        if pieces.windows(2).any(is_cut) {
            return Err("the password or token has a comma, which separates one URL from the next");
        }
        for written in pieces {
            let scheme = if written.contains("://") { "" } else { "nats://" };
            let url = Url::parse(&format!("{scheme}{written}"))
                .ok()
                .filter(|url| url.path().len() <= 1 && url.query().or(url.fragment()).is_none())
                .ok_or("this is not a server's URL")?;
            match url.scheme() {
                "nats" => {}
                "tls" => self.tls = Some(Tls::default()),
                _ => return Err("the scheme must be nats:// or tls://"),
            }
            let decode = |part: &str| Secret::new(percent_decode_str(part).decode_utf8_lossy());
            let mut login = Login { origin: LoginOrigin::Url, ..Login::default() };
            match (url.username(), url.password()) {
                ("", None) => {}
                (token, None) => login.token = Some(decode(token)),
                (user, Some(password)) => {
                    login.user_and_password = Some((decode(user), decode(password)));
                }
            }
            if self.login.is_empty() && !login.is_empty() {
                self.login = login;
            } else if !login.is_empty() && login != self.login {
                return Err(
                    "the URLs hold different credentials, but Caddis uses the same for every \
                     server; keep only one set",
                );
            }
            self.servers.push(Server {
                host: url.host_str().ok_or("the URL has no host")?.to_owned(),
                port: url.port().unwrap_or(4222),
                hidden,
            });
        }
        Ok(())
    }

    /// The same connection, with the credentials and certificates that its files hold now.
    pub fn read_again(&self) -> Result<Self, String> {
        let Some(config) = &self.config else { return Ok(self.clone()) };
        let mut fresh = config.read_connection().map_err(|error| error.summary().to_owned())?;
        // Credentials for another broker must not go to this one.
        if fresh.servers != self.servers {
            return Err(
                "the config now names another server, and changing servers takes a restart".into(),
            );
        }
        if self.tls.is_some() {
            fresh.tls.get_or_insert_default();
        }
        Ok(fresh)
    }

    /// The JetStream domain that the API's prefix names.
    pub fn stated_domain(&self) -> Option<&str> {
        self.api_prefix.strip_prefix("$JS.")?.strip_suffix(".API")
    }

    /// Where the broker is, fit to show.
    pub fn describe(&self) -> String {
        let mut servers: Vec<String> = self.servers.iter().map(Server::to_string).collect();
        servers.dedup();
        let context = self.context.iter().map(|name| format!(" (nats context `{name}`)"));
        servers.join(", ") + &context.collect::<String>()
    }
}

//! The `[nats]` table, and the connection that it describes.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Value;
use url::Url;

use super::{Config, ConfigError, Mistake, Setting};
use crate::model::{Secret, subject};

#[derive(Clone, Debug, Default, Deserialize, PartialEq, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Nats {
    /// One URL or a list; the default is "nats://127.0.0.1:4222".
    url: Option<Urls>,
    /// The path of a .creds file.
    credentials_file: Option<Setting>,
    /// The contents of a .creds file.
    credentials: Option<Setting>,
    token: Option<Setting>,
    user: Option<Setting>,
    password: Option<Setting>,
    /// A user's seed.
    nkey: Option<Setting>,
    /// Paths of PEM files. Setting this demands TLS.
    tls: Option<TlsFiles>,
    /// A JetStream domain.
    domain: Option<Setting>,
    /// In place of `domain`, for an imported API.
    api_prefix: Option<Setting>,
    /// Where replies arrive.
    inbox_prefix: Option<Setting>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Urls(Vec<Setting>);

impl TryFrom<Value> for Urls {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let values = match value {
            Value::Array(list) if list.is_empty() => return Err("the list is empty; add a URL"),
            Value::Array(list) => list,
            one => vec![one],
        };
        values.into_iter().map(Setting::try_from).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as { ca = \"ca.pem\" }")]
struct TlsFiles {
    ca: Option<Setting>,
    cert: Option<Setting>,
    key: Option<Setting>,
}

/// Everything needed to reach the broker, with secrets read.
#[derive(Clone, Debug)]
pub struct Connection {
    pub servers: Vec<Server>,
    pub login: Option<Login>,
    pub tls: Option<Tls>,
    pub api_prefix: String,
    pub inbox_prefix: String,
}

/// An address with no password in it.
#[derive(Clone)]
pub struct Server {
    pub host: String,
    pub port: u16,
    /// It came from a secret, so even the address is not shown.
    hidden: bool,
}

#[derive(Clone, Debug)]
pub enum Login {
    Token(Secret),
    Password {
        user: Secret,
        password: Secret,
    },
    Nkey(Secret),
    /// The contents of a .creds file.
    Credentials(Secret),
}

/// PEM texts.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    pub ca: Option<Secret>,
    /// A certificate and its key.
    pub identity: Option<(Secret, Secret)>,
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

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

const URL_HELP: &str =
    "write one such as nats://127.0.0.1:4222, and percent-encode a password inside it";

impl Connection {
    pub const DEFAULT_API_PREFIX: &str = "$JS.API";
    const DEFAULT_INBOX_PREFIX: &str = "_INBOX";

    /// A connection to these URLs, separated by commas, with no other setting.
    pub fn to(urls: &str) -> Result<Self, ConfigError> {
        let mut connection = Self::blank();
        connection.add_servers(urls, false).map_err(|problem| {
            ConfigError::plain(&format!("--nats-url or NATS_URL: {problem}"), URL_HELP)
        })?;
        Ok(connection)
    }

    fn blank() -> Self {
        Self {
            servers: Vec::new(),
            login: None,
            tls: None,
            api_prefix: Self::DEFAULT_API_PREFIX.into(),
            inbox_prefix: Self::DEFAULT_INBOX_PREFIX.into(),
        }
    }

    /// Errors never quote the URL, which may hold a password.
    fn add_servers(&mut self, urls: &str, hidden: bool) -> Result<(), &'static str> {
        let pieces: Vec<&str> = urls.split(',').map(str::trim).collect();
        let is_cut = |pair: &[&str]| {
            !pair[0].contains('@') && pair[1].contains('@') && !pair[1].contains("://")
        };
        if pieces.windows(2).any(is_cut) {
            return Err("a comma in a password or token reads as the end of the URL");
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
            match (url.username(), url.password()) {
                ("", None) => {}
                (token, None) => self.login = Some(Login::Token(decode(token))),
                (user, Some(password)) => {
                    let (user, password) = (decode(user), decode(password));
                    self.login = Some(Login::Password { user, password });
                }
            }
            self.servers.push(Server {
                host: url.host_str().ok_or("the URL has no host")?.to_owned(),
                port: url.port().unwrap_or(4222),
                hidden,
            });
        }
        Ok(())
    }

    /// Where the broker is, fit to show.
    pub fn describe(&self) -> String {
        let mut servers: Vec<String> = self.servers.iter().map(Server::to_string).collect();
        servers.dedup();
        servers.join(", ")
    }
}

impl Nats {
    pub(super) fn mistakes(&self) -> Vec<Mistake> {
        let mut mistakes = Vec::new();
        let mut at = |key: &str, problem: &str, help: &str| {
            mistakes.push(Mistake::new(&["nats", key], problem, help));
        };
        let logins = [
            ("credentials_file", &self.credentials_file),
            ("credentials", &self.credentials),
            ("token", &self.token),
            ("user", &self.user),
            ("nkey", &self.nkey),
        ];
        let mut given = logins.iter().filter(|(_, value)| value.is_some());
        if let (Some((first, _)), Some((second, _))) = (given.next(), given.next()) {
            at(second, &format!("`{first}` is set too"), "keep one way to sign in");
        }
        match (&self.user, &self.password) {
            (Some(_), None) => at("user", "there is no `password`", "add it"),
            (None, Some(_)) => at("password", "there is no `user`", "add it"),
            _ => {}
        }
        if self.domain.is_some() && self.api_prefix.is_some() {
            at("api_prefix", "`domain` is set too", "keep one: a domain implies its prefix");
        }
        if self.tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) {
            at("tls", "`cert` and `key` go together", "set both, or neither");
        }
        for url in self.url.iter().flat_map(|urls| &urls.0) {
            if let Setting::Plain(url) = url
                && let Err(problem) = Connection::blank().add_servers(url, false)
            {
                at("url", problem, URL_HELP);
            }
        }
        mistakes
    }
}

impl Config {
    /// `urls`, from the command line or the environment, replaces the file's.
    pub fn connection(&self, urls: Option<&str>) -> Result<Connection, ConfigError> {
        let nats = &self.nats;
        let mut connection = match (urls, &nats.url) {
            (Some(urls), _) => Connection::to(urls)?,
            (None, None) => Connection::to("127.0.0.1")?,
            (None, Some(urls)) => self.listed_servers(urls)?,
        };
        connection.login = self.login()?.or(connection.login);
        if let Some(tls) = &nats.tls {
            let pem =
                |key, file: &Option<Setting>| self.contents(&["nats", "tls", key], file.as_ref());
            connection.tls = Some(Tls {
                ca: pem("ca", &tls.ca)?,
                identity: pem("cert", &tls.cert)?.zip(pem("key", &tls.key)?),
            });
        }
        Ok(Connection {
            api_prefix: self.api_prefix()?,
            inbox_prefix: self.inbox_prefix()?,
            ..connection
        })
    }

    pub fn api_prefix(&self) -> Result<String, ConfigError> {
        let of_domain = self
            .prefix("domain", self.nats.domain.as_ref())?
            .map(|domain| format!("$JS.{domain}.API"));
        let written = self.prefix("api_prefix", self.nats.api_prefix.as_ref())?;
        Ok(written.or(of_domain).unwrap_or(Connection::DEFAULT_API_PREFIX.into()))
    }

    pub fn inbox_prefix(&self) -> Result<String, ConfigError> {
        let written = self.prefix("inbox_prefix", self.nats.inbox_prefix.as_ref())?;
        Ok(written.unwrap_or(Connection::DEFAULT_INBOX_PREFIX.into()))
    }

    fn listed_servers(&self, urls: &Urls) -> Result<Connection, ConfigError> {
        const KEY: &[&str] = &["nats", "url"];
        let mut connection = Connection::blank();
        for url in &urls.0 {
            connection
                .add_servers(self.resolve(KEY, url)?.expose(), url.is_secret())
                .map_err(|problem| self.explain(Mistake::new(KEY, problem, URL_HELP)))?;
        }
        Ok(connection)
    }

    fn login(&self) -> Result<Option<Login>, ConfigError> {
        let nats = &self.nats;
        let read = |key, setting: &Option<Setting>| self.optional(&["nats", key], setting.as_ref());
        let file = self.contents(&["nats", "credentials_file"], nats.credentials_file.as_ref())?;
        let pair = read("user", &nats.user)?.zip(read("password", &nats.password)?);
        Ok(file
            .or(read("credentials", &nats.credentials)?)
            .map(Login::Credentials)
            .or(read("token", &nats.token)?.map(Login::Token))
            .or(read("nkey", &nats.nkey)?.map(Login::Nkey))
            .or(pair.map(|(user, password)| Login::Password { user, password })))
    }

    fn optional(
        &self,
        key: &[&str],
        setting: Option<&Setting>,
    ) -> Result<Option<Secret>, ConfigError> {
        setting.map(|setting| self.resolve(key, setting)).transpose()
    }

    /// The text of the file that a setting names.
    fn contents(
        &self,
        key: &[&str],
        path: Option<&Setting>,
    ) -> Result<Option<Secret>, ConfigError> {
        let Some(path) = path else { return Ok(None) };
        let file = Setting::File(PathBuf::from(self.resolve(key, path)?.expose()));
        self.resolve(key, &file).map(Some).map_err(|error| {
            if !path.is_secret() {
                return error;
            }
            // The usual slip is a secret that holds the contents, which must not be echoed.
            let problem = "the secret does not name a file that can be read";
            self.explain(Mistake::new(key, problem, "it must hold a path, not the contents"))
        })
    }

    fn prefix(&self, key: &str, setting: Option<&Setting>) -> Result<Option<String>, ConfigError> {
        let key = ["nats", key];
        let Some(written) = self.optional(&key, setting)? else {
            return Ok(None);
        };
        let prefix = written.expose().trim_end_matches('.');
        subject::validate(prefix)
            .map(|()| Some(prefix.to_owned()))
            .map_err(|problem| self.explain(Mistake::new(&key, problem, "write part of a subject")))
    }
}

//! The `[nats]` table, and the connection that it describes.

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Value;

use super::connection::{Connection, Login, LoginOrigin, Tls, URL_HELP, UserKey};
use super::environment::{Environment, Profile};
use super::{Config, ConfigError, Mistake, Setting};
use crate::model::{Secret, subject};

#[derive(Clone, Debug, Default, Deserialize, PartialEq, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Nats {
    /// The server's URL, or a list of URLs. The default is "nats://127.0.0.1:4222".
    url: Option<Urls>,
    /// The path of a .creds file.
    credentials_file: Option<Setting>,
    /// The contents of a .creds file.
    credentials: Option<Setting>,
    /// The token, for a server that uses token authentication.
    token: Option<Setting>,
    /// The user name, which goes with `password`.
    user: Option<Setting>,
    /// The password of `user`.
    password: Option<Setting>,
    /// A user's NKey seed.
    nkey: Option<Setting>,
    /// The certificates for TLS. With this table, Caddis refuses to connect without TLS.
    tls: Option<TlsFiles>,
    /// The JetStream domain.
    domain: Option<Setting>,
    /// The prefix of a JetStream API that the account imports. Use it in place of `domain`.
    api_prefix: Option<Setting>,
    /// The prefix of the subjects on which replies arrive. The default is "_INBOX".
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

#[derive(Clone, Debug, Default, Deserialize, PartialEq, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as { ca = \"ca.pem\" }")]
struct TlsFiles {
    /// The path of a PEM file of certificate authorities, which replace the system's.
    ca: Option<Setting>,
    /// The path of the client's PEM certificate, for mutual TLS.
    cert: Option<Setting>,
    /// The path of the PEM private key of `cert`.
    key: Option<Setting>,
    /// Starts TLS before the server sends INFO, for a server with `handshake_first`.
    first: Option<bool>,
}

impl Nats {
    /// The ways to sign in. An auth callout takes one of each group.
    fn logins(&self) -> [Vec<&'static str>; 2] {
        let given = |all: &[(&'static str, &Option<Setting>)]| {
            all.iter().filter(|(_, value)| value.is_some()).map(|(key, _)| *key).collect()
        };
        [
            given(&[
                ("credentials_file", &self.credentials_file),
                ("credentials", &self.credentials),
                ("nkey", &self.nkey),
            ]),
            given(&[("token", &self.token), ("user", &self.user)]),
        ]
    }

    fn has_login(&self) -> bool {
        self.logins().iter().any(|group| !group.is_empty())
    }

    pub(super) fn mistakes(&self) -> Vec<Mistake> {
        let mut mistakes = Vec::new();
        let mut at = |key: &str, problem: &str, help: &str| {
            mistakes.push(Mistake::new(&["nats", key], problem, help));
        };
        for group in self.logins() {
            if let [first, second, ..] = group[..] {
                at(second, &format!("`{first}` is set too"), "keep one way to sign in");
            }
        }
        match (&self.user, &self.password) {
            (Some(_), None) => at("user", "there is no `password`", "add it"),
            (None, Some(_)) => at("password", "there is no `user`", "add it"),
            _ => {}
        }
        if self.domain.is_some() && self.api_prefix.is_some() {
            at(
                "api_prefix",
                "`domain` is set too",
                "keep only one, since `domain` sets the API prefix too",
            );
        }
        if self.tls.as_ref().is_some_and(|tls| tls.cert.is_some() != tls.key.is_some()) {
            at("tls", "`cert` and `key` go together", "set both, or neither");
        }
        for url in self.url.iter().flat_map(|urls| &urls.0) {
            if let Setting::Plain(url) = url
                && let Err(problem) = Connection::parse(url)
            {
                at("url", problem, URL_HELP);
            }
        }
        mistakes
    }
}

impl Config {
    /// Lets the `nats` command's variables and context fill in what the file leaves out. `urls`,
    /// from the command line or the environment, replaces the file's.
    pub fn in_environment(self, urls: Option<&str>) -> Self {
        Self { environment: Environment::of_process(urls), ..self }
    }

    pub fn connection(&self) -> Result<Connection, ConfigError> {
        Ok(Connection { config: Some(Arc::new(self.clone())), ..self.read_connection()? })
    }

    pub(super) fn read_connection(&self) -> Result<Connection, ConfigError> {
        let profile = self.environment.apply(self.context()?);
        profile.refuse_unsupported()?;
        let mut connection = self.given_servers()?.map_or_else(|| profile.servers(), Ok)?;
        let is_url_from_file = self.environment.urls.is_none() && self.nats.url.is_some();
        let file_signs_in =
            self.nats.has_login() || is_url_from_file && !connection.login.is_empty();
        if self.nats.has_login() {
            let in_url = std::mem::replace(&mut connection.login, self.login()?);
            if !in_url.is_empty() {
                connection.login.origin = LoginOrigin::FileOverUrl;
            }
        } else if connection.login.is_empty() {
            connection.login = profile.login()?;
        }
        let signs_in = |urls| self.listed_servers(urls).is_ok_and(|it| !it.login.is_empty());
        if connection.login.is_empty() && self.nats.url.as_ref().is_some_and(signs_in) {
            connection.login.origin = LoginOrigin::ReplacedUrl;
        }
        // The variables' certificates belong with their sign-in, which may be for another server.
        let tls = if file_signs_in { self.tls(&self.context()?) } else { self.tls(&profile) };
        let tls = tls?.or(connection.tls);
        Ok(Connection {
            tls: match tls {
                None if self.replaced_url_demands_tls(&profile)? => Some(Tls::default()),
                tls => tls,
            },
            api_prefix: self.api_prefix()?,
            inbox_prefix: self.inbox_prefix()?,
            context: profile.name,
            ..connection
        })
    }

    pub fn api_prefix(&self) -> Result<String, ConfigError> {
        let (domain, prefix) = match (&self.nats.domain, &self.nats.api_prefix) {
            (None, None) => {
                let context = self.context()?;
                (stated(context.jetstream_domain), stated(context.jetstream_api_prefix))
            }
            (domain, prefix) => (domain.clone(), prefix.clone()),
        };
        let of_domain = self.prefix("domain", domain)?.map(|domain| format!("$JS.{domain}.API"));
        let written = self.prefix("api_prefix", prefix)?;
        Ok(of_domain.or(written).unwrap_or(Connection::DEFAULT_API_PREFIX.into()))
    }

    pub fn inbox_prefix(&self) -> Result<String, ConfigError> {
        let setting = match &self.nats.inbox_prefix {
            None => stated(self.context()?.inbox_prefix),
            setting => setting.clone(),
        };
        let written = self.prefix("inbox_prefix", setting)?;
        Ok(written.unwrap_or(Connection::DEFAULT_INBOX_PREFIX.into()))
    }

    /// The context that applies, or an empty one. Its credentials go to a server that it does not
    /// list only if the caller names both.
    fn context(&self) -> Result<Profile, ConfigError> {
        let Environment { context, urls, .. } = &self.environment;
        let Some(file) = context.as_ref().filter(|_| !self.nats.has_login()) else {
            return Ok(Profile::default());
        };
        let has_url = urls.is_some() || self.nats.url.is_some();
        if !has_url || file.is_named && urls.is_some() {
            return file.read();
        }
        let lists_ours = |context: &Profile| match (self.given_servers(), context.servers()) {
            (Ok(Some(ours)), Ok(its)) => ours.servers.iter().all(|it| its.servers.contains(it)),
            _ => false,
        };
        match file.read() {
            Ok(context) if lists_ours(&context) => Ok(context),
            _ if !file.is_named => Ok(Profile::default()),
            Ok(_) => Err(self.explain(Mistake::new(
                &["nats", "url"],
                format!("NATS_CONTEXT names `{}`, which is for another server", file.name),
                "unset NATS_CONTEXT, remove `url`, or choose the server with --nats-url",
            ))),
            Err(error) => Err(error),
        }
    }

    fn given_servers(&self) -> Result<Option<Connection>, ConfigError> {
        match (&self.environment.urls, &self.nats.url) {
            (Some(urls), _) => Connection::to(urls.expose()).map(Some),
            (None, urls) => urls.as_ref().map(|urls| self.listed_servers(urls)).transpose(),
        }
    }

    /// Another address must not send in the clear what was meant to be encrypted.
    fn replaced_url_demands_tls(&self, profile: &Profile) -> Result<bool, ConfigError> {
        let in_file = match self.nats.url.as_ref().map(|urls| self.listed_servers(urls)) {
            Some(Ok(listed)) => listed.tls.is_some(),
            Some(Err(unreadable)) if self.nats.has_login() => return Err(unreadable),
            _ => false,
        };
        Ok(in_file || profile.servers().is_ok_and(|listed| listed.tls.is_some()))
    }

    fn tls(&self, profile: &Profile) -> Result<Option<Tls>, ConfigError> {
        let files = self.nats.tls.clone().unwrap_or_default();
        let pem = |key, file: &Option<Setting>| self.contents(&["nats", "tls", key], file.as_ref());
        let identity = pem("cert", &files.cert)?.zip(pem("key", &files.key)?);
        let tls = Tls {
            ca: pem("ca", &files.ca)?.map_or_else(|| profile.ca(), |ca| Ok(Some(ca)))?,
            identity: identity.map_or_else(|| profile.identity(), |pair| Ok(Some(pair)))?,
            first: files.first.unwrap_or(profile.tls_first),
        };
        let is_set = tls.ca.is_some() || tls.identity.is_some() || tls.first;
        Ok((is_set || self.nats.tls.is_some()).then_some(tls))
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

    fn login(&self) -> Result<Login, ConfigError> {
        let nats = &self.nats;
        let read = |key, setting: &Option<Setting>| self.optional(&["nats", key], setting.as_ref());
        let file = self.contents(&["nats", "credentials_file"], nats.credentials_file.as_ref())?;
        let credentials = file.or(read("credentials", &nats.credentials)?);
        Ok(Login {
            key: credentials
                .map(UserKey::Credentials)
                .or(read("nkey", &nats.nkey)?.map(UserKey::Seed)),
            token: read("token", &nats.token)?,
            user_and_password: read("user", &nats.user)?.zip(read("password", &nats.password)?),
            origin: LoginOrigin::File,
        })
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

    fn prefix(&self, key: &str, setting: Option<Setting>) -> Result<Option<String>, ConfigError> {
        let key = ["nats", key];
        let Some(written) = self.optional(&key, setting.as_ref())? else {
            return Ok(None);
        };
        let prefix = written.expose().trim_end_matches('.');
        subject::validate(prefix).map(|()| Some(prefix.to_owned())).map_err(|problem| {
            self.explain(Mistake::new(
                &key,
                problem,
                "write one or more subject tokens, with no wildcard",
            ))
        })
    }
}

fn stated(field: String) -> Option<Setting> {
    (!field.is_empty()).then_some(Setting::Plain(field))
}

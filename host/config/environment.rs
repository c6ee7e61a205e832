//! What the `nats` command's variables and contexts say about the broker.

use std::env;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;

use super::connection::{Connection, Login, LoginOrigin, URL_HELP, UserKey};
use super::{ConfigError, read_text};
use crate::model::Secret;

/// The default is an environment that says nothing.
#[derive(Clone, Debug, Default)]
pub(super) struct Environment {
    /// From `--nats-url` or `NATS_URL`.
    pub urls: Option<Secret>,
    /// Chosen once, so that `nats context select` does not move a running host.
    pub context: Option<ContextFile>,
    has_variables: bool,
}

#[derive(Clone, Debug)]
pub(super) struct ContextFile {
    pub name: String,
    path: PathBuf,
    /// By `NATS_CONTEXT`. Otherwise it is the selected one.
    pub is_named: bool,
}

/// The fields of a context. An empty one is not set.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Profile {
    /// Of the context, if there is one.
    #[serde(skip)]
    pub name: Option<String>,
    url: String,
    token: String,
    user: String,
    password: String,
    creds: String,
    nkey: String,
    user_jwt: String,
    user_seed: String,
    ca: String,
    cert: String,
    key: String,
    pub tls_first: bool,
    pub jetstream_domain: String,
    pub jetstream_api_prefix: String,
    pub inbox_prefix: String,
    nsc: String,
    socks_proxy: String,
    windows_cert_store: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Environment {
    pub fn of_process(urls: Option<&str>) -> Self {
        Self { urls: urls.map(Secret::new), context: ContextFile::find(), has_variables: true }
    }

    /// Lets each variable replace its field.
    pub fn apply(&self, mut profile: Profile) -> Profile {
        let variable = |name| variable(name).filter(|_| self.has_variables);
        let (user, token) = match (variable("NATS_USER"), variable("NATS_PASSWORD")) {
            // A user with no password is a token.
            (Some(token), None) => (None, Some(token)),
            (user, _) => (user, variable("NATS_TOKEN")),
        };
        profile.user = user.unwrap_or(profile.user);
        profile.token = token.unwrap_or(profile.token);
        for (name, field) in [
            ("NATS_PASSWORD", &mut profile.password),
            ("NATS_CREDS", &mut profile.creds),
            ("NATS_NKEY", &mut profile.nkey),
            ("NATS_JWT", &mut profile.user_jwt),
            ("NATS_SEED", &mut profile.user_seed),
            ("NATS_CA", &mut profile.ca),
            ("NATS_CERT", &mut profile.cert),
            ("NATS_KEY", &mut profile.key),
        ] {
            if let Some(value) = variable(name) {
                *field = value;
            }
        }
        profile
    }
}

impl ContextFile {
    fn find() -> Option<Self> {
        let named = variable("NATS_CONTEXT");
        if let Some(file) =
            named.as_ref().filter(|it| it.ends_with(".json") && Path::new(it).exists())
        {
            return Some(Self { name: file.clone(), path: file.into(), is_named: true });
        }
        // The `nats` command looks here on macOS too.
        let folder = variable("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::home_dir()?.join(".config")))
            .unwrap_or_default()
            .join("nats");
        let is_named = named.is_some();
        let name =
            named.or_else(|| Some(read_text(&folder.join("context.txt")).ok()?.trim().into()));
        let name = name.filter(|name| !name.is_empty())?;
        Some(Self { path: folder.join("context").join(format!("{name}.json")), name, is_named })
    }

    pub fn read(&self) -> Result<Profile, ConfigError> {
        let fail = |problem: String| {
            let (name, path) = (&self.name, self.path.display());
            ConfigError::plain(
                &format!("cannot read the nats context `{name}` from {path}: {problem}"),
                "fix it, choose another with NATS_CONTEXT, or set `url` and credentials under \
                 [nats]",
            )
        };
        let text = read_text(&self.path).map_err(fail)?;
        // The parser's own words may quote a secret.
        let profile: Profile = serde_json::from_str(&text).map_err(|error| {
            fail(format!(
                "line {}, column {} is not valid JSON for a context",
                error.line(),
                error.column()
            ))
        })?;
        Ok(Profile { name: Some(self.name.clone()), ..profile })
    }
}

impl Profile {
    pub fn servers(&self) -> Result<Connection, ConfigError> {
        Connection::parse(if self.url.is_empty() { "127.0.0.1" } else { &self.url })
            .map_err(|problem| ConfigError::plain(&self.about("`url`", problem), URL_HELP))
    }

    /// To pass over one of these would be to connect in another way than the context says.
    pub fn refuse_unsupported(&self) -> Result<(), ConfigError> {
        let fields = [
            ("`nsc`", &self.nsc),
            ("`socks_proxy`", &self.socks_proxy),
            ("`windows_cert_store`", &self.windows_cert_store),
        ];
        match fields.into_iter().find(|(_, value)| !value.is_empty()) {
            Some((field, _)) => Err(self.mistake(field, "Caddis does not support it")),
            None => Ok(()),
        }
    }

    /// A token goes with any other way. Of those, the first that is set is used.
    pub fn login(&self) -> Result<Login, ConfigError> {
        let token = self.text("NATS_TOKEN or `token`", &self.token)?;
        let mut login = Login { token, ..Login::default() };
        if !self.user.is_empty() {
            let password = self.text("NATS_PASSWORD or `password`", &self.password)?;
            login.user_and_password =
                Some((Secret::new(&self.user), password.unwrap_or(Secret::new(""))));
        } else if let Some(text) = self.file("NATS_CREDS or `creds`", &self.creds)? {
            login.key = Some(UserKey::Credentials(text));
        } else if let Some(seed) = self.file("NATS_NKEY or `nkey`", &self.nkey)? {
            login.key = Some(UserKey::Seed(seed));
        } else if let Some(jwt) = self.text("NATS_JWT or `user_jwt`", &self.user_jwt)? {
            login.key = Some(match self.text("NATS_SEED or `user_seed`", &self.user_seed)? {
                Some(seed) => {
                    UserKey::Credentials(Secret::new([jwt.expose(), seed.expose()].join("\n")))
                }
                None => UserKey::Bearer(jwt),
            });
        }
        if !login.is_empty() {
            login.origin = LoginOrigin::Environment;
        }
        Ok(login)
    }

    pub fn ca(&self) -> Result<Option<Secret>, ConfigError> {
        self.file("NATS_CA or `ca`", &self.ca)
    }

    pub fn identity(&self) -> Result<Option<(Secret, Secret)>, ConfigError> {
        const CERT: &str = "NATS_CERT or `cert`";
        if self.cert.is_empty() != self.key.is_empty() {
            return Err(self.mistake(CERT, "it goes together with NATS_KEY or `key`"));
        }
        Ok(self.file(CERT, &self.cert)?.zip(self.file("NATS_KEY or `key`", &self.key)?))
    }

    /// For a field that holds its value, or a reference to it.
    fn text(&self, field: &str, value: &str) -> Result<Option<Secret>, ConfigError> {
        self.resolve(field, value, |text| Ok(text.into()))
    }

    /// For a field that holds a path, or a reference to the contents.
    fn file(&self, field: &str, value: &str) -> Result<Option<Secret>, ConfigError> {
        self.resolve(field, value, read_file)
    }

    fn resolve(
        &self,
        field: &str,
        value: &str,
        read_plain: fn(&str) -> Result<String, String>,
    ) -> Result<Option<Secret>, ConfigError> {
        if value.is_empty() {
            return Ok(None);
        }
        let text = match value.split_once("://").or_else(|| value.split_once(':')) {
            Some(("file", path)) => read_file(path),
            Some(("env", name)) => {
                variable(name).ok_or("the variable that it names is not set".into())
            }
            Some(("data", rest)) => decode_data(rest).ok_or("it is not text in base64".into()),
            Some((scheme @ ("op" | "nsc"), _)) => Err(format!("Caddis does not run `{scheme}`")),
            _ => read_plain(value),
        };
        let text = text.map_err(|problem| self.mistake(field, &problem))?;
        Ok(Some(Secret::new(text.trim_end_matches(['\r', '\n']))))
    }

    fn about(&self, field: &str, problem: &str) -> String {
        match &self.name {
            Some(name) => format!("{field} of the nats context `{name}`: {problem}"),
            None => format!("{}: {problem}", field.split(' ').next().unwrap_or(field)),
        }
    }

    fn mistake(&self, field: &str, problem: &str) -> ConfigError {
        let help = "fix or unset it, or set the credentials and `tls` under [nats]";
        ConfigError::plain(&self.about(field, problem), help)
    }
}

/// The error leaves out the path, since the usual slip is to give the contents in its place.
fn read_file(written: &str) -> Result<String, String> {
    let path = expand_variables(written);
    let path = match path.strip_prefix("~/").zip(dirs::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => path.into(),
    };
    read_text(&path).map_err(|problem| format!("cannot read the file that it names: {problem}"))
}

/// Replaces `$NAME` and `${NAME}`.
fn expand_variables(path: &str) -> String {
    let mut pieces = path.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        match braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len()))) {
            ("", rest) => done + "$" + rest,
            (name, rest) => done + &variable(name).unwrap_or_default() + rest,
        }
    })
}

/// Takes a `data:` URI without its scheme.
fn decode_data(uri: &str) -> Option<String> {
    let (header, encoded) = uri.split_once(',')?;
    header.split(';').find(|part| part.trim() == "base64")?;
    String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
}

//! The config file, from TOML to validated types.

mod allow;
mod combinations;
mod diagnostic;
mod nats;
mod patterns;
mod pipeline;
mod private;
mod setting;
mod stream;
#[cfg(test)]
mod tests;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read as _;
use std::net::{SocketAddr, ToSocketAddrs as _};
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use allow::{Allow, Origin};
pub use combinations::MOST_PENDING_FOR_ONE_HOST;
pub use diagnostic::{ConfigError, Mistake};
pub use nats::{Connection, Login, Nats, Server, Tls};
pub use patterns::{Ack, Batch, Dedupe, Key, Mode, Order, Rate, Redrive};
pub use pipeline::{Limits, Pipeline, Retry, Start};
pub use setting::{GuestConfig, Setting};
pub use stream::{Bucket, DeadLetters, Discard, Retention, Storage, Stream};
pub use values::{Filter, Name, Period, Size, StreamName};

use crate::model::Namespace;
use diagnostic::Source;
use values::Unsupported;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub namespace: Namespace,
    pub provision: bool,
    pub drain_timeout: Period,
    cache_dir: Option<PathBuf>,
    nats: Nats,
    http: HttpClient,
    admin: Option<Admin>,
    pub dlq: DeadLetters,
    pub streams: BTreeMap<StreamName, Stream>,
    pub buckets: BTreeMap<Name, Bucket>,
    pub pipelines: BTreeMap<Name, Pipeline>,
    #[serde(skip)]
    source: Source,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct HttpClient {
    ca: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct Admin {
    listen: Option<Setting>,
    /// For the console.
    #[serde(rename = "token")]
    _token: Option<Unsupported>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            namespace: Namespace::default(),
            provision: true,
            drain_timeout: Period::from_secs(25),
            cache_dir: None,
            nats: Nats::default(),
            http: HttpClient::default(),
            admin: None,
            dlq: DeadLetters::default(),
            streams: BTreeMap::new(),
            buckets: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            source: Source::new(Path::new(Self::DEFAULT_FILE), ""),
        }
    }
}

impl Config {
    pub const DEFAULT_FILE: &str = "config.toml";

    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = read_text(path).map_err(|problem| {
            ConfigError::plain(
                &format!("cannot read the config file {}: {problem}", path.display()),
                "name a UTF-8 TOML file with `-c FILE`; the default is config.toml",
            )
        })?;
        Self::parse(path, &text)
    }

    /// `path` is for messages, and is what paths in the file are relative to.
    pub fn parse(path: &Path, text: &str) -> Result<Self, ConfigError> {
        let source = Source::new(path, text);
        let config = match toml::from_str(source.text()) {
            Ok(config) => Self { source, ..config },
            Err(error) => return Err(source.explain_toml(&error)),
        };
        match validate::mistakes(&config).as_slice() {
            [] => Ok(config.with_implied_settings()),
            mistakes => Err(config.source.explain(mistakes)),
        }
    }

    fn with_implied_settings(mut self) -> Self {
        for (name, pipeline) in &mut self.pipelines {
            if pipeline.mode == Mode::Ephemeral {
                pipeline.consumer = format!("{name}-{:016x}", fastrand::u64(..)).try_into().ok();
            }
            if pipeline.order == Some(Order::Strict) {
                pipeline.max_ack_pending = 1;
            }
        }
        self
    }

    /// Whether the file sets this key of a pipeline.
    pub fn states(&self, pipeline: &str, key: &str) -> bool {
        self.source.states(&["pipelines", pipeline, key])
    }

    /// The pipelines that read a stream.
    pub fn consumers(&self) -> impl Iterator<Item = (&Name, &Pipeline)> + Clone {
        self.pipelines.iter().filter(|(_, pipeline)| pipeline.mode != Mode::Core)
    }

    /// For a command that has nothing to do without one.
    pub fn require_pipelines(&self) -> Result<(), ConfigError> {
        if !self.pipelines.is_empty() {
            return Ok(());
        }
        let problem = format!("{} has no pipeline", self.path().display());
        Err(ConfigError::plain(
            &problem,
            "add a table [pipelines.NAME] with a `handler` and a `stream`",
        ))
    }

    /// Shows a mistake at its line of the file.
    pub fn explain(&self, mistake: Mistake) -> ConfigError {
        self.source.explain(&[mistake])
    }

    pub fn pipeline(&self, name: &str) -> Result<&Pipeline, ConfigError> {
        self.pipelines.get(name).ok_or_else(|| {
            let known: Vec<&str> = self.pipelines.keys().map(|name| &**name).collect();
            let problem = format!("{} has no pipeline `{name}`", self.path().display());
            let likely =
                diagnostic::closest(name, &known).map(|likely| format!("did you mean `{likely}`?"));
            ConfigError::plain(
                &problem,
                &likely.unwrap_or(format!("its pipelines are: {}", known.join(", "))),
            )
        })
    }

    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// Makes a path from the file usable from the working directory.
    pub fn locate(&self, path: &Path) -> PathBuf {
        self.path().parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn cache_dir(&self) -> Option<PathBuf> {
        self.cache_dir.as_ref().map(|dir| self.locate(dir))
    }

    /// Where to serve health and metrics, if anywhere.
    pub fn admin_address(&self) -> Result<Option<SocketAddr>, ConfigError> {
        const KEY: &[&str] = &["admin", "listen"];
        let Some(admin) = &self.admin else { return Ok(None) };
        let written = self.resolve(
            KEY,
            admin.listen.as_ref().unwrap_or(&Setting::Plain("127.0.0.1:9464".into())),
        )?;
        let address =
            written.expose().to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        let help = "write one such as \"127.0.0.1:9464\", or \"0.0.0.0:9464\" for every interface";
        address.map(Some).ok_or_else(|| {
            self.explain(Mistake::new(KEY, "this is not an address and a port", help))
        })
    }

    pub fn has_admin(&self) -> bool {
        self.admin.is_some()
    }

    /// More certificate authorities for handlers' HTTPS calls.
    pub fn http_ca(&self) -> Option<PathBuf> {
        self.http.ca.as_ref().map(|file| self.locate(file))
    }
}

/// Reads a small text file, without the byte-order mark that some editors add.
fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is larger than 4 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|byte| *byte == b'\n').count();
        format!("line {line} is not UTF-8; save the file with the encoding UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

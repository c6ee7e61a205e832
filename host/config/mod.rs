//! The config file, from TOML to validated types.

mod admin;
mod allow;
pub mod cases;
mod combinations;
mod connection;
mod cron;
mod database;
mod describe;
mod diagnostic;
mod environment;
mod habits;
mod masking;
mod nats;
mod partitions;
mod patterns;
mod per_key;
mod pipeline;
mod postgres_url;
mod private;
mod reload;
mod requests;
mod schema;
mod setting;
mod stores;
mod stream;
#[cfg(test)]
mod tests;
mod timetable;
mod unknown_key;
mod validate;
mod values;
mod variables;
mod verify;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read as _;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

pub use allow::{Allow, Origin};
pub use combinations::MAX_PENDING_FOR_ONE_HOST;
pub use connection::{Connection, Login, LoginOrigin, Server, Tls, UserKey};
pub use cron::{Cron, Missed};
pub use database::{DatabaseAccess, Isolation, Once};
pub use diagnostic::{ConfigError, Mistake};
pub use nats::Nats;
pub use partitions::{Layout, MAX_PARTITIONS};
pub use patterns::{Ack, Batch, Dedupe, Key, Mode, Order, Rate, Redrive};
pub use per_key::PerKey;
pub use pipeline::{Limits, Pipeline, Retry, Start};
pub use postgres_url::{ChannelBinding, PostgresUrl, SslMode};
pub use requests::{Barred, stored_by};
pub use setting::{GuestConfig, Setting};
pub use stores::{StateSettings, TimerSettings};
pub use stream::{Bucket, DeadLetters, Discard, Retention, Storage, Stream};
pub use timetable::Timetable;
pub use values::{Filter, Name, Period, Size, StreamName};
pub use verify::{Scheme, Signed};
pub use webhook::{Ingress, Webhook};

use crate::model::{Namespace, Secret};
use admin::Admin;
use diagnostic::Source;
use environment::Environment;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The prefix of the streams, buckets and subjects that Caddis keeps for itself.
    #[schemars(with = "String", regex(pattern = "^[a-z0-9_-]{1,64}$"))]
    pub namespace: Namespace,
    /// Whether Caddis creates and edits streams, consumers and buckets. With false, an
    /// administrator provides them.
    pub provision: bool,
    /// Where new streams and buckets are stored, including dead letters. What is in memory is lost
    /// when the servers stop.
    pub storage: Storage,
    /// How long a host goes on finishing its messages after SIGTERM.
    pub drain_timeout: Period,
    /// The most memory that all handlers and messages on a host may use together. The default is
    /// three quarters of what the machine or the container has.
    pub memory_budget: Option<Size>,
    /// The folder for compiled handlers.
    cache_dir: Option<PathBuf>,
    /// How to connect to NATS.
    nats: Nats,
    /// Settings for the HTTP requests that handlers send.
    http: HttpClient,
    /// The HTTP server for health checks, metrics and the console. No port opens without this
    /// table.
    admin: Option<Admin>,
    /// How to build the handlers during development.
    pub dev: Option<Dev>,
    /// Limits of the stream of dead letters, which are the messages that failed for good. By
    /// default nothing expires.
    pub dlq: DeadLetters,
    /// Streams that Caddis creates, by name.
    pub streams: BTreeMap<StreamName, Stream>,
    /// Key-value buckets that handlers use, by name.
    pub buckets: BTreeMap<Name, Bucket>,
    /// PostgreSQL databases, by name.
    pub databases: BTreeMap<Name, database::Database>,
    /// Pipelines, by name. Each one reads messages and runs a handler on them.
    pub pipelines: BTreeMap<Name, Pipeline>,
    /// Schedules, by name. Each one publishes a message to a stream at set times.
    pub cron: BTreeMap<Name, Cron>,
    /// The HTTP server for webhooks. No port opens without this table.
    pub ingress: Option<Ingress>,
    /// Webhooks, by name. Each one stores the HTTP requests that are posted to its path in a
    /// stream.
    pub webhooks: BTreeMap<Name, Webhook>,
    /// Under `caddis dev`, every webhook takes this secret beside its own.
    #[serde(skip)]
    pub stand_in_secret: Option<Secret>,
    #[serde(skip)]
    pub is_under_dev: bool,
    /// The streams that `caddis dev` added.
    #[serde(skip)]
    pub stand_ins: BTreeSet<StreamName>,
    #[serde(skip)]
    source: Source,
    #[serde(skip)]
    environment: Environment,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct HttpClient {
    /// A PEM file of certificate authorities to trust, in addition to the system's.
    ca: Option<PathBuf>,
}

/// How `caddis dev` and `caddis test` build the handlers. `caddis run` never runs it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Dev {
    /// A shell command that builds the handlers. It runs in this file's folder.
    pub build: String,
    /// The files and folders that `caddis dev` watches. A change starts a build.
    #[serde(default = "source_folder")]
    pub watch: Vec<PathBuf>,
}

fn source_folder() -> Vec<PathBuf> {
    vec!["src".into()]
}

impl Default for Config {
    fn default() -> Self {
        Self {
            namespace: Namespace::default(),
            provision: true,
            storage: Storage::File,
            drain_timeout: Period::from_secs(25),
            memory_budget: None,
            cache_dir: None,
            nats: Nats::default(),
            http: HttpClient::default(),
            admin: None,
            dev: None,
            dlq: DeadLetters::default(),
            streams: BTreeMap::new(),
            buckets: BTreeMap::new(),
            databases: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            cron: BTreeMap::new(),
            ingress: None,
            webhooks: BTreeMap::new(),
            stand_in_secret: None,
            is_under_dev: false,
            stand_ins: BTreeSet::new(),
            source: Source::new(Path::new(Self::DEFAULT_FILE), ""),
            environment: Environment::default(),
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

    /// Stands in for a file: one pipeline, with default limits, that is allowed all that can be.
    pub fn permissive(pipeline: &str) -> Result<Self, ConfigError> {
        let text = format!(
            r#"[pipelines.{pipeline}]
            handler = ""
            stream = "TEST"
            order.key = "subject"
            state = true
            timers = true
            allow = {{ publish = [">"], request = [">"], http = ["http://*:*", "https://*:*"] }}"#
        );
        let mut config = Self::parse(Path::new(Self::DEFAULT_FILE), &text)?;
        config.pipelines.values_mut().for_each(|pipeline| pipeline.allow.any_bucket = true);
        Ok(config)
    }

    /// A subject that a pipeline reads, for a message that is given none.
    pub fn sample_subject(&self, pipeline: &Pipeline) -> String {
        let stored = self.streams.get(&pipeline.stream).and_then(|stream| stream.subjects.first());
        pipeline
            .subjects
            .first()
            .or(stored)
            .map_or("*", |filter| filter)
            .replace(['*', '>'], "test")
    }

    fn with_implied_settings(mut self) -> Self {
        for (name, pipeline) in &mut self.pipelines {
            if pipeline.mode == Mode::Ephemeral {
                pipeline.consumer =
                    format!("{name}-{:016x}", rand::random::<u64>()).try_into().ok();
            }
            if pipeline.order == Some(Order::Strict) {
                pipeline.max_ack_pending = 1;
            }
            let key_concurrency = pipeline.key_concurrency() as u64;
            if let Some(per_key) = &mut pipeline.per_key {
                per_key.concurrency = Some(key_concurrency);
            }
        }
        self
    }

    /// What is valid, and probably not what was meant.
    pub fn warnings(&self) -> Vec<String> {
        validate::warnings(self)
    }

    /// Whether the file sets this key of a pipeline.
    pub fn states(&self, pipeline: &str, key: &str) -> bool {
        self.source.states(&["pipelines", pipeline, key])
    }

    /// The pipelines that read a stream.
    pub fn consumers(&self) -> impl Iterator<Item = (&Name, &Pipeline)> + Clone {
        self.pipelines.iter().filter(|(_, pipeline)| pipeline.mode != Mode::Core)
    }

    /// For a host, which has something to do with crons or webhooks alone.
    pub fn require_work(&self) -> Result<(), ConfigError> {
        let has_other_work = !self.cron.is_empty() || !self.webhooks.is_empty();
        if has_other_work { Ok(()) } else { self.require_pipelines() }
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

    /// Where the pipeline's `handler` is, if it has one.
    pub fn handler_file(&self, pipeline: &Pipeline) -> Option<PathBuf> {
        pipeline.handler.as_ref().map(|file| self.locate(file))
    }

    /// More certificate authorities for handlers' HTTPS calls.
    pub fn http_ca(&self) -> Option<PathBuf> {
        self.http.ca.as_ref().map(|file| self.locate(file))
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is larger than 4 MiB".into());
    }
    Ok(bytes)
}

/// Reads a small text file, without the byte-order mark that some editors add.
fn read_text(path: &Path) -> Result<String, String> {
    let text = String::from_utf8(read_bytes(path)?).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|byte| *byte == b'\n').count();
        format!("line {line} is not UTF-8; save the file with the encoding UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

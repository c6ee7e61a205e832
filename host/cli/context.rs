//! The options that every command takes, and the config and broker that they lead to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;

use super::dev;
use crate::broker::{Broker, ConnectError};
use crate::config::{Config, ConfigError, Connection};

#[derive(clap::Args)]
pub struct Context {
    /// The config file [default: config.toml]
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The broker, in place of the file's `url`; separate several with commas
    #[arg(long, global = true, value_name = "URL", env = "NATS_URL", hide_env_values = true)]
    nats_url: Option<String>,
}

impl Context {
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(Config::DEFAULT_FILE))
    }

    pub fn url(&self) -> Option<&str> {
        self.nats_url.as_deref().filter(|url| !url.is_empty())
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.path())
    }

    /// Whether a file is named, or the default one exists.
    pub fn has_file(&self) -> bool {
        self.config.is_some() || self.path().exists()
    }

    /// With a URL, a visit to the broker needs no file.
    pub fn load_for_visit(&self) -> Result<Config, ConfigError> {
        if self.url().is_some() && !self.has_file() { Ok(Config::default()) } else { self.load() }
    }

    pub async fn visit(&self) -> anyhow::Result<(Arc<Config>, Broker)> {
        self.visit_with(self.load_for_visit()?).await
    }

    /// While `caddis dev` runs the same file, the broker is its private one, unless a URL is given.
    pub async fn visit_with(&self, mut config: Config) -> anyhow::Result<(Arc<Config>, Broker)> {
        let private = match self.url() {
            Some(url) => dev::running_url(self.path()).filter(|private| url == private),
            None => dev::wait_for_url(self.path()).await?,
        };
        if private.is_some() {
            config = config.for_private_broker();
        }
        let broker = connect(&config.connection(private.as_deref().or(self.url()))?).await?;
        Ok((Arc::new(config), broker))
    }
}

pub async fn connect(connection: &Connection) -> anyhow::Result<Broker> {
    match Broker::connect(connection).await {
        Err(ConnectError::Unreachable(blocker)) => {
            bail!(
                "{blocker}; start nats-server or `caddis dev`, or set `url` under [nats], --nats-url or NATS_URL"
            )
        }
        result => Ok(result?),
    }
}

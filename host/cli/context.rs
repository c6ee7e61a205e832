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
    fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(Config::DEFAULT_FILE))
    }

    pub fn url(&self) -> Option<&str> {
        self.nats_url.as_deref().filter(|url| !url.is_empty())
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.path())
    }

    /// For a command that visits the broker. While `caddis dev` runs the same file, that is its
    /// private one, unless a URL is given.
    pub async fn visit(&self) -> anyhow::Result<(Arc<Config>, Broker)> {
        let needs_no_file = self.config.is_none() && self.url().is_some() && !self.path().exists();
        let mut config = if needs_no_file { Config::default() } else { self.load()? };
        let private = dev::running_url(self.path())
            .filter(|private| self.url().is_none_or(|url| url == private));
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

//! The options that every command takes, and the config and broker that they lead to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;

use super::dev;
use crate::broker::{Broker, ConnectError};
use crate::config::{Config, ConfigError, Connection};

/// The heading in `--help` that keeps these options apart from a command's own.
pub const GLOBAL: &str = "Options of every command";

#[derive(clap::Args)]
pub struct Context {
    /// The config file [default: config.toml]
    #[arg(short, long, global = true, help_heading = GLOBAL, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The NATS server, in place of `url` in the config; separate several with commas
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "URL", env = "NATS_URL", hide_env_values = true)]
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
        Ok(Config::load(self.path())?.in_environment(self.url()))
    }

    /// Whether a file is named, or the default one exists.
    pub fn has_file(&self) -> bool {
        self.config.is_some() || self.path().exists()
    }

    /// With a URL or a named context, a visit to the broker needs no file.
    pub fn load_for_visit(&self) -> Result<Config, ConfigError> {
        let names_context = std::env::var_os("NATS_CONTEXT").is_some_and(|name| !name.is_empty());
        if (self.url().is_some() || names_context) && !self.has_file() {
            Ok(Config::default())
        } else {
            self.load()
        }
    }

    pub async fn visit(&self) -> anyhow::Result<(Arc<Config>, Broker)> {
        self.visit_with(self.load_for_visit()?).await
    }

    /// While `caddis dev` runs the same file, the broker is its private one, unless a URL is given.
    pub async fn visit_with(&self, config: Config) -> anyhow::Result<(Arc<Config>, Broker)> {
        self.visit_with_inbox(config, None).await
    }

    /// `inbox` takes the place of the config's inbox prefix.
    pub async fn visit_with_inbox(
        &self,
        config: Config,
        inbox: Option<String>,
    ) -> anyhow::Result<(Arc<Config>, Broker)> {
        let private = match self.url() {
            Some(url) => dev::running_url(self.path()).filter(|private| url == private),
            None => dev::wait_for_url(self.path()).await?,
        };
        let (mut connection, config) = match private {
            Some(url) => (Connection::to(&url)?, config.for_private_broker()),
            None => {
                let config = config.in_environment(self.url());
                (config.connection()?, config)
            }
        };
        connection.inbox_prefix = inbox.unwrap_or(connection.inbox_prefix);
        Ok((Arc::new(config), connect(&connection).await?))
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

//! The webhooks of one reading of the config.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use super::{Counts, Hook};
use crate::config::{Config, ConfigError};

pub struct Webhooks {
    by_path: BTreeMap<String, Hook>,
    pub traffic: Arc<Traffic>,
    /// Under `caddis dev`, every request is logged.
    pub(super) is_watched: bool,
}

/// What belongs to the server, and so outlasts a reload.
#[derive(Default)]
pub struct Traffic {
    pub address: OnceLock<SocketAddr>,
    pub connections: AtomicUsize,
    /// The part of `max_buffered` that is taken.
    pub buffered: AtomicUsize,
    /// Requests that were refused before they were known to be any webhook's.
    pub strays: Counts,
}

impl Webhooks {
    pub fn load(config: &Config, before: Option<&Self>) -> Result<Self, ConfigError> {
        let mut by_path = BTreeMap::new();
        for (name, settings) in &config.webhooks {
            let old = before.and_then(|all| all.iter().find(|hook| hook.name == **name));
            by_path.insert(settings.path(name), Hook::load(config, name, settings, old)?);
        }
        Ok(Self {
            by_path,
            traffic: before.map(|it| it.traffic.clone()).unwrap_or_default(),
            is_watched: config.stand_in_secret.is_some(),
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Hook> {
        self.by_path.values()
    }

    pub(super) fn at(&self, path: &str) -> Option<&Hook> {
        self.by_path.get(path)
    }
}

//! What operators and hosts do to the stores of state and timers, beside a pipeline's own work.

mod backup;
pub mod export;
mod figures;
pub mod import;
pub mod revive;
pub mod state;
pub mod sweep;
pub mod timers;

use std::sync::Arc;

use anyhow::bail;

pub use backup::{BadFile, Entry};
pub use figures::{Figures, Fill};

pub use crate::broker::provision::StoreKind;
use crate::broker::provision::{Pass, Provisioner, StoreSpec};
use crate::broker::{Broker, StreamInfo};
use crate::config::{Config, ConfigError, Pipeline};
use crate::model::{Answer, Blocker, BlockerKind, Refusal, Write};

/// The stores of one pipeline.
#[derive(Clone, Copy)]
pub struct Stores<'a> {
    pub config: &'a Arc<Config>,
    pub broker: &'a Broker,
    pub name: &'a str,
    pub pipeline: &'a Pipeline,
}

impl<'a> Stores<'a> {
    /// For a command about this kind of store.
    pub fn open(
        config: &'a Arc<Config>,
        broker: &'a Broker,
        name: &'a str,
        kind: StoreKind,
    ) -> Result<Self, ConfigError> {
        let pipeline = config.pipeline(name)?;
        if !kind.is_used_by(pipeline) {
            let fix = format!("name another, or set `{kind} = true` under [pipelines.{name}]");
            return Err(ConfigError::plain(&format!("pipeline `{name}` has no {kind}"), &fix));
        }
        Ok(Self { config, broker, name, pipeline })
    }

    fn stream(self, kind: StoreKind) -> String {
        kind.stream(&self.config.namespace, self.name)
    }

    fn spec(self, kind: StoreKind) -> StoreSpec {
        StoreSpec::new(kind, self.name, self.pipeline)
    }

    fn provisioner(self) -> Provisioner {
        Provisioner::new(self.broker.clone(), self.config.clone())
    }

    /// `None` if no host has made it yet. One that has gone must not pass for empty.
    pub async fn find(self, kind: StoreKind) -> Result<Option<StreamInfo>, Blocker> {
        self.spec(kind).find(self.broker, &self.config.namespace).await
    }

    /// For a command that writes, and may come before any host.
    async fn make(self, kind: StoreKind, pass: Pass) -> Result<(), Blocker> {
        if self.broker.stream(&self.stream(kind)).await?.is_none() {
            super::twins::refuse(self.config, self.broker).await?;
        }
        self.provisioner().visit().make_store(&self.spec(kind), pass).await
    }

    /// Lets the hosts go on with what the store holds now.
    async fn accept(self, kind: StoreKind) -> Result<(), Blocker> {
        self.provisioner().visit().accept_store(&self.spec(kind)).await?;
        self.announce();
        Ok(())
    }

    /// Has the hosts forget the records that they keep. One that misses it meets a conflict instead.
    fn announce(self) {
        self.broker.announce_change(&self.config.namespace, self.name);
    }

    /// Empties a store, or makes an empty one in place of one that has gone.
    pub async fn reset(self, kind: StoreKind) -> anyhow::Result<()> {
        let stream = self.stream(kind);
        let last = self.broker.stream(&stream).await?.map(|it| it.state.last_seq);
        if kind == StoreKind::Timers {
            self.unlist_all_timers().await?;
        }
        if let Some(last) = last {
            self.broker.purge(&stream, "", Some(last + 1)).await?;
        }
        self.make(kind, Pass::Remake(kind)).await?;
        Ok(self.accept(kind).await?)
    }

    /// Returns its sequence, or `None` if its subject's last sequence was not the expected one.
    async fn store(self, write: &Write) -> Result<Option<u64>, Blocker> {
        match self.broker.store(write).await {
            Answer::Conflict => Ok(None),
            answer => answer.into_result(&write.subject).map(Some).map_err(|why| match why {
                Refusal::ForNow(blocker) => blocker,
                Refusal::Never(reason) => BlockerKind::Conflict.because(reason),
            }),
        }
    }

    fn require_values(self) -> anyhow::Result<crate::config::StateSettings> {
        let Some(settings) = self.pipeline.state else {
            let name = self.name;
            let fix = format!("set `state = true` under [pipelines.{name}]");
            bail!(ConfigError::plain(&format!("pipeline `{name}` keeps no values"), &fix));
        };
        Ok(settings)
    }
}

//! Everything that a host needs to load and run handlers, before it has a broker.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context as _;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::broker::{Broker, VersionStore};
use crate::config::{Config, ConfigError, GuestConfig, Mistake};
use crate::execute::{Plan, Purpose};
use crate::ingress::Webhooks;
use crate::model::SizeLimits;
use crate::outbound::{Sender, SystemResolver};
use crate::pipeline::{Health, Metrics, Pipeline, Roster};
use crate::rehearse::Stage;
use crate::sandbox::{Budget, Compiler, GuestRuntime};
use crate::stored::versions::Component;

const SHORTEST_SAFE_TOKEN: usize = 16;

pub struct Loader {
    pub config: Arc<Config>,
    pub guests: Arc<GuestRuntime>,
    pub http: Arc<Sender>,
    pub compiler: Arc<Compiler>,
    /// By pipeline, the deployed versions that take the place of their `handler`.
    live: BTreeMap<String, (VersionStore, Component)>,
}

impl Loader {
    pub fn new(config: Arc<Config>) -> anyhow::Result<Self> {
        // Each pipeline and each HTTP call takes a socket, and the usual soft limit is 1,024.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();

        let guests = GuestRuntime::new(Budget::new(config.memory_budget))
            .context("cannot start the threads for handlers")?;
        Self::with_guests(config, Arc::new(guests))
    }

    pub(super) fn with_guests(
        config: Arc<Config>,
        guests: Arc<GuestRuntime>,
    ) -> anyhow::Result<Self> {
        let http = Sender::new(config.http_ca().as_deref(), Arc::new(SystemResolver)).map_err(
            |error| {
                config.explain(Mistake::new(
                    &["http", "ca"],
                    format!("{error:#}"),
                    "name a PEM file, relative to the config file",
                ))
            },
        )?;
        let compiler = compiler(&config)?;
        let compiler = Arc::new(if config.is_under_dev { compiler.for_edits() } else { compiler });
        Ok(Self { compiler, guests, http: Arc::new(http), config, live: BTreeMap::new() })
    }

    /// From now on the pipeline's own handler is its live version. Returns whether it has one.
    pub async fn use_live(&mut self, broker: &Broker, pipeline: &str) -> anyhow::Result<bool> {
        if !self.config.pipeline(pipeline)?.deploy {
            return Ok(false);
        }
        let store = VersionStore::new(broker, &self.config.namespace, pipeline);
        let Some(component) = store.read().await?.to_run()?.cloned() else { return Ok(false) };
        self.live.insert(pipeline.into(), (store, component));
        Ok(true)
    }

    /// Loads every pipeline. Those that are `running` already keep their health and counts.
    pub(super) async fn roster(
        &self,
        running: Option<&Roster>,
        metrics: &Metrics,
    ) -> Result<Roster, ConfigError> {
        let config = self.config.clone();
        config.require_work()?;
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let console_token = config.admin_token()?;
        if console_token.as_ref().is_some_and(|token| token.expose().len() < SHORTEST_SAFE_TOKEN) {
            tracing::warn!(
                "admin.token is short enough to guess; make one with `openssl rand -hex 24`"
            );
        }
        let webhooks = Arc::new(Webhooks::load(&config, running.map(|it| &*it.webhooks))?);
        let running = running.map_or(&[][..], |it| &it.pipelines);
        let mut pipelines = Vec::new();
        for (name, settings) in &config.pipelines {
            let (health, meters) = match running.iter().find(|pipeline| pipeline.name == **name) {
                Some(before) => (before.health.clone(), before.meters.clone()),
                None => (
                    Arc::new(Health::new(name)),
                    config.has_admin().then(|| Arc::new(metrics.for_pipeline(name))),
                ),
            };
            let plan = match settings.deploy {
                true => Err(ConfigError::plain(
                    "waiting for the broker to say which version is deployed",
                    "",
                )),
                false => self.load(name).await,
            };
            let settings = settings.clone();
            pipelines.push(Arc::new(Pipeline {
                name: name.to_string(),
                settings,
                plan,
                canary: None,
                health,
                meters,
            }));
        }
        Ok(Roster { config, pipelines, console_token, webhooks, services: None })
    }

    pub async fn load(&self, pipeline: &str) -> Result<Arc<Plan>, ConfigError> {
        self.load_with(pipeline, self.config.guest_config(pipeline)?, Purpose::Production).await
    }

    /// `file` takes the place of the pipeline's handler.
    pub async fn stage(
        &self,
        pipeline: &str,
        secrets: GuestConfig,
        file: Option<&Path>,
    ) -> Result<Stage, ConfigError> {
        let plan = self.load_with(pipeline, secrets, Purpose::Rehearsal(file)).await?;
        Ok(Stage { plan, guests: self.guests.clone(), sizes: SizeLimits::default() })
    }

    pub async fn load_with(
        &self,
        pipeline: &str,
        secrets: GuestConfig,
        purpose: Purpose<'_>,
    ) -> Result<Arc<Plan>, ConfigError> {
        if let Some((store, component)) = self.live.get(pipeline)
            && !matches!(purpose, Purpose::Rehearsal(Some(_)))
        {
            let Self { config, compiler, guests, .. } = self;
            let deployed = (&*component.digest, store.fetch(component));
            let plan =
                Plan::load_deployed(config, pipeline, secrets, purpose, deployed, compiler, guests);
            let explain = |why| ConfigError::plain(&format!("pipeline `{pipeline}`: {why}"), "");
            return plan.await.map(Arc::new).map_err(explain);
        }
        Plan::load(&self.config, pipeline, secrets, purpose, &self.compiler, &self.guests)
            .await
            .map(Arc::new)
    }
}

fn compiler(config: &Config) -> anyhow::Result<Compiler> {
    // On Linux this still names the running program after an upgrade has replaced its file.
    let program = match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe().context("cannot find the caddis program itself")?,
    };
    let uncached = || Compiler::new(program.clone());
    if let Some(folder) = config.cache_dir() {
        let mistake = |error| {
            Mistake::new(
                &["cache_dir"],
                format!("cannot create it: {error}"),
                "name a folder that this user may write",
            )
        };
        return Ok(uncached()
            .with_cache(folder)
            .map_err(|error| config.explain(mistake(error)))?);
    }
    let cached =
        dirs::cache_dir().and_then(|folder| uncached().with_cache(folder.join("caddis")).ok());
    Ok(cached.unwrap_or_else(|| {
        tracing::warn!(
            "this user has no cache folder, so every start compiles the handlers; set `cache_dir`"
        );
        uncached()
    }))
}

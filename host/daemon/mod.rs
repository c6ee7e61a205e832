//! Wires a host together, keeps its pipelines running, and shuts it down.

mod loader;
mod signals;
mod supervise;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use loader::Loader;
pub use signals::Signals;

use crate::admin::Admin;
use crate::broker::provision::{Pass, Provisioner};
use crate::broker::{Broker, Buckets, ConnectError};
use crate::config::{Config, ConfigError, Connection};
use crate::dead_letter::Store;
use crate::execute::Plan;
use crate::model::{Blocker, BlockerKind, text};
use crate::ops::redrive::keep_redriving;
use crate::pipeline::{Metrics, Observer, Pipeline, Services};
use crate::sandbox::Grants;
use crate::telemetry::Tracer;

const RETRY_EVERY: Duration = Duration::from_millis(500);

pub struct Daemon {
    loader: Arc<Loader>,
    pipelines: Vec<Loaded>,
    metrics: Metrics,
    tracer: Option<Tracer>,
    pub observer: Option<Observer>,
}

struct Loaded {
    pipeline: Arc<Pipeline>,
    plan: Result<Arc<Plan>, ConfigError>,
}

impl Daemon {
    /// Compiles the handlers. One that is broken does not stop the others, unless none is left.
    pub async fn load(config: Arc<Config>) -> anyhow::Result<Self> {
        config.require_pipelines()?;
        let loader = Arc::new(Loader::new(config.clone())?);
        let (mut pipelines, metrics, tracer) =
            (Vec::new(), Metrics::default(), Tracer::from_environment()?);
        for (name, settings) in &config.pipelines {
            pipelines.push(Loaded {
                pipeline: Arc::new(Pipeline::new(
                    name,
                    settings.clone(),
                    config.has_admin().then(|| metrics.for_pipeline(name)),
                )),
                plan: loader.load(name).await,
            });
        }
        refuse_if_all_broken(pipelines.iter().map(|loaded| loaded.plan.as_ref().err().cloned()))?;
        Ok(Self { loader, pipelines, metrics, tracer, observer: None })
    }

    /// Returns once a signal has come and the pipelines have drained. `on_ready` is called when
    /// they have started.
    pub async fn run(
        self,
        connection: &Connection,
        signals: &mut Signals,
        on_ready: impl FnOnce(),
    ) -> anyhow::Result<()> {
        let pipelines: Vec<Arc<Pipeline>> =
            self.pipelines.iter().map(|loaded| loaded.pipeline.clone()).collect();
        let admin = Arc::new(Admin::new(pipelines.clone(), self.metrics.clone()));
        let _serving = serve_admin(&self.loader.config, &admin).await?;
        let (services, mut tasks) = tokio::select! {
            started = self.start(connection) => started?,
            () = signals.stop() => return Ok(()),
        };
        admin.services.get_or_init(|| services.clone());
        tracing::info!(
            "running {} on {}",
            text::count(pipelines.len(), "pipeline"),
            connection.describe()
        );
        on_ready();

        let host =
            format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        let report = || {
            pipelines
                .iter()
                .map(|pipeline| (pipeline.name.clone(), pipeline.health.status(&host)))
                .collect()
        };
        let answering = async {
            services.broker.serve_status(&services.config.namespace, report).await;
            std::future::pending().await
        };
        let running = async {
            signals.stop().await;
            tracing::info!(
                "draining, for up to {}; a second signal exits at once",
                services.config.drain_timeout
            );
            services.drain.cancel();
            tokio::select! {
                () = async { while tasks.join_next().await.is_some() {} } => tracing::info!("stopped"),
                () = signals.stop() => bail!("stopped without draining; unsettled messages come again after ack_wait"),
            }
            services.tracer.iter().for_each(Tracer::flush);
            Ok(())
        };
        tokio::select! {
            result = running => result,
            result = answering => result,
        }
    }

    async fn start(self, connection: &Connection) -> anyhow::Result<(Arc<Services>, JoinSet<()>)> {
        let (broker, config) = (wait_for_broker(connection).await?, self.loader.config.clone());
        let services = Arc::new(Services {
            provisioner: Provisioner::new(broker.clone(), config.clone()),
            guests: self.loader.guests.clone(),
            grants: Grants {
                kv: Arc::new(Buckets(broker.clone())),
                http: self.loader.http.clone(),
            },
            observer: self.observer,
            tracer: self.tracer,
            drain: CancellationToken::new(),
            config,
            broker,
        });
        let problems = services.provisioner.prepare_all(Pass::Start).await;
        let prepared = join_all(self.pipelines.iter().map(|Loaded { pipeline, .. }| {
            services.provisioner.prepare(&pipeline.name, &pipeline.settings, Pass::Start)
        }));
        let blockers: Vec<Option<Blocker>> = prepared.await.into_iter().map(Result::err).collect();
        refuse_if_all_broken(self.pipelines.iter().zip(&blockers).map(|(loaded, blocker)| {
            let conflict = blocker.as_ref().filter(|blocker| blocker.kind == BlockerKind::Conflict);
            loaded
                .plan
                .as_ref()
                .err()
                .cloned()
                .or(conflict.map(|blocker| ConfigError::plain(&blocker.detail, "")))
        }))?;

        let mut tasks = JoinSet::new();
        for problem in problems {
            if problem.kind == BlockerKind::Broker {
                tasks.spawn(finish_provisioning(services.clone()));
            } else if !blockers.iter().flatten().any(|reported| *reported == problem) {
                tracing::warn!("{problem}");
            }
        }
        for (Loaded { pipeline, plan }, blocker) in self.pipelines.into_iter().zip(blockers) {
            tasks.spawn(redrive(pipeline.clone(), services.clone()));
            let pass = if blocker.is_some() { Pass::Start } else { Pass::Repair };
            tasks.spawn(supervise::keep_running(
                pipeline,
                plan,
                pass,
                self.loader.clone(),
                services.clone(),
            ));
        }
        Ok((services, tasks))
    }
}

fn refuse_if_all_broken(
    problems: impl Iterator<Item = Option<ConfigError>>,
) -> Result<(), ConfigError> {
    problems.collect::<Option<Vec<_>>>().and_then(ConfigError::join).map_or(Ok(()), Err)
}

/// Starts before the broker is there, so that a host which waits for it is seen to be alive.
async fn serve_admin(
    config: &Config,
    admin: &Arc<Admin>,
) -> anyhow::Result<Option<AbortOnDropHandle<()>>> {
    let Some(address) = config.admin_address()? else { return Ok(None) };
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address}; choose another `listen` under [admin]")
    })?;
    tracing::info!("serving /healthz, /readyz and /metrics on http://{}", listener.local_addr()?);
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(admin.clone().serve(listener)))))
}

async fn redrive(pipeline: Arc<Pipeline>, services: Arc<Services>) {
    if let Some(redrive) = &pipeline.settings.redrive {
        let store = Store { broker: &services.broker, namespace: &services.config.namespace };
        services.drain.run_until_cancelled(keep_redriving(store, &pipeline.name, redrive)).await;
    }
}

async fn wait_for_broker(connection: &Connection) -> Result<Broker, ConnectError> {
    let mut remind_at = Instant::now();
    loop {
        match Broker::connect(connection).await {
            Err(ConnectError::Unreachable(blocker)) if Instant::now() >= remind_at => {
                tracing::warn!("{blocker}; waiting for it");
                remind_at += Duration::from_secs(60);
            }
            Err(ConnectError::Unreachable(_)) => sleep(RETRY_EVERY).await,
            result => return result,
        }
    }
}

/// Streams that no pipeline uses have nobody else to make them once JetStream is ready.
async fn finish_provisioning(services: Arc<Services>) {
    let retrying = async {
        while services
            .provisioner
            .prepare_all(Pass::Repair)
            .await
            .iter()
            .any(|problem| problem.kind == BlockerKind::Broker)
        {
            sleep(2 * RETRY_EVERY).await;
        }
    };
    services.drain.run_until_cancelled(retrying).await;
}

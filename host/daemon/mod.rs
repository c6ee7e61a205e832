//! Wires a host together, keeps its pipelines running, reloads them, and shuts it down.

mod crons;
mod databases;
mod deploys;
mod keep_alive;
mod layout;
mod loader;
mod signals;
mod stores;
mod supervisor;
mod tasks;
mod webhooks;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use keep_alive::Arrival;
pub use loader::Loader;
pub use signals::Signals;

use crate::admin::{Admin, Console};
use crate::broker::provision::Provisioner;
use crate::broker::{Asker, Broker, Buckets, ConnectError};
use crate::config::{Config, ConfigError, Connection};
use crate::model::{HostStatus, text};
use crate::ops::subscriptions;
use crate::pipeline::{Metrics, Observer, Pipeline, Roster, Services};
use crate::sandbox::Grants;
use crate::telemetry::Tracer;
use supervisor::Supervisor;

const RETRY_EVERY: Duration = Duration::from_millis(500);

pub struct Daemon {
    loader: Loader,
    roster: Roster,
    metrics: Metrics,
    tracer: Tracer,
    pub observer: Option<Observer>,
    /// Whether a link may carry the console's token, which would end up in logs and histories.
    pub link_signs_in: bool,
}

impl Daemon {
    /// Compiles the handlers. One that is broken does not stop the others, unless none is left.
    pub async fn load(config: Config) -> anyhow::Result<Self> {
        let (metrics, tracer) = (Metrics::default(), Tracer::from_environment()?);
        let loader = Loader::new(Arc::new(config))?;
        let roster = loader.roster(None, &metrics).await?;
        refuse_if_all_broken(roster.pipelines.iter().map(|it| it.mistake()))?;
        Ok(Self { loader, roster, metrics, tracer, observer: None, link_signs_in: false })
    }

    /// Returns once a signal has come and the pipelines have drained. `reread` gives the config for
    /// a reload. `on_ready` is called when they have started, with the admin address.
    pub async fn run(
        self,
        arrival: Arrival,
        signals: &mut Signals,
        reread: impl Fn() -> Result<Config, ConfigError>,
        on_ready: impl FnOnce(Option<SocketAddr>),
    ) -> anyhow::Result<()> {
        let connection = &arrival.connection.clone();
        let (sender, roster) = watch::channel(self.roster.clone());
        let (address, _serving) = self.serve_admin(connection, &roster).await?.unzip();
        let ingress = webhooks::serve(&roster)?;
        let starting = async {
            // It keeps consumers alive until their pipelines do.
            let mut arrival = arrival;
            let broker = arrival.broker().await?;
            // Ahead of the pipelines, so that a limit on subscriptions leaves the host able to tell of it.
            let answering = tokio::spawn(answer_status(broker.clone(), roster.clone()));
            anyhow::Ok((AbortOnDropHandle::new(answering), self.start(broker, sender).await?))
        };
        let (_answering, mut supervisor) = tokio::select! {
            started = starting => started?,
            () = signals.stop() => return Ok(()),
        };
        let sweeping = tasks::keep_sweeping(supervisor.services.broker.clone(), roster.clone());
        let _sweeping = AbortOnDropHandle::new(tokio::spawn(sweeping));
        let _tending = ingress
            .as_ref()
            .map(|_| AbortOnDropHandle::new(tokio::spawn(webhooks::keep_tending(roster.clone()))));
        let config = &supervisor.services.config;
        let mut count = text::count(config.pipelines.len(), "pipeline");
        if !config.cron.is_empty() {
            count = format!("{count} and {}", text::count(config.cron.len(), "cron"));
        }
        if !config.webhooks.is_empty() {
            count = format!("{count} and {}", text::count(config.webhooks.len(), "webhook"));
        }
        tracing::info!("running {count} on {}", connection.describe());
        let mut shown = Default::default();
        webhooks::show_samples(&roster.borrow(), &mut shown);
        on_ready(address);

        // Loading handlers blocks this thread, which is the process's own and serves no pipeline.
        let reload = signals.reload.clone();
        let reloading = async {
            loop {
                reload.notified().await;
                supervisor.reload(reread()).await;
                webhooks::show_samples(&roster.borrow(), &mut shown);
            }
        };
        tokio::select! {
            () = reloading => {}
            () = signals.stop() => {}
        }
        let limit = supervisor.services.config.drain_timeout;
        tracing::info!("draining, for up to {limit}; a second signal exits at once");
        let answering = async {
            if let Some(ingress) = &ingress {
                timeout(limit.0, ingress.drain()).await.ok();
            }
        };
        tokio::select! {
            _ = async { tokio::join!(supervisor.drain(), answering) } => tracing::info!("stopped"),
            () = signals.stop() => bail!("stopped without draining; the broker redelivers unacked messages after ack_wait"),
        }
        supervisor.services.tracer.flush();
        Ok(())
    }

    async fn start(
        self,
        broker: Broker,
        roster: watch::Sender<Roster>,
    ) -> anyhow::Result<Supervisor> {
        let loader = &self.loader;
        let services = Arc::new(Services {
            provisioner: Provisioner::new(broker.clone(), loader.config.clone()),
            compiler: loader.compiler.clone(),
            guests: loader.guests.clone(),
            grants: Grants {
                kv: Arc::new(Buckets::bulk(broker.clone())),
                http: loader.http.clone(),
                requests: Arc::new(Asker::new(broker.clone())),
                fence: Default::default(),
                clock: None,
                sql: None,
            },
            observer: self.observer,
            tracer: self.tracer,
            crons: Default::default(),
            drain: CancellationToken::new(),
            config: loader.config.clone(),
            broker,
        });
        Ok(Supervisor::start(self.roster, services, roster, self.metrics).await?)
    }

    /// Starts before the broker is there, so that a host which waits for it is seen to be alive.
    async fn serve_admin(
        &self,
        connection: &Connection,
        roster: &watch::Receiver<Roster>,
    ) -> anyhow::Result<Option<(SocketAddr, AbortOnDropHandle<()>)>> {
        let Some(address) = self.loader.config.admin_address()? else { return Ok(None) };
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address}; choose another `listen` under [admin]")
        })?;
        let address = listener.local_addr()?;
        let console =
            Console::start(roster.clone(), connection.clone(), address.port(), self.link_signs_in)?;
        let also = if roster.borrow().console_token.is_some() { "the console, " } else { "" };
        tracing::info!("serving {also}/healthz, /readyz and /metrics on http://{address}");
        let serving = Admin::new(roster.clone(), self.metrics.clone()).serve(listener, console);
        Ok(Some((address, AbortOnDropHandle::new(tokio::spawn(serving)))))
    }
}

fn refuse_if_all_broken(
    problems: impl Iterator<Item = Option<ConfigError>>,
) -> Result<(), ConfigError> {
    problems.collect::<Option<Vec<_>>>().and_then(ConfigError::join).map_or(Ok(()), Err)
}

fn host_name() -> String {
    format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id())
}

async fn answer_status(broker: Broker, roster: watch::Receiver<Roster>) {
    let host = host_name();
    let namespace = roster.borrow().config.namespace.clone();
    let report = || {
        let roster = roster.borrow();
        let subscriptions_needed =
            broker.is_oversubscribed().then(|| subscriptions::needed(&roster.config));
        let entry = |it: &Arc<Pipeline>| {
            (it.name.clone(), HostStatus { subscriptions_needed, ..it.status(&host) })
        };
        roster.pipelines.iter().map(entry).collect()
    };
    let seal_of = |name: &str| {
        roster.borrow().pipelines.iter().find(|pipeline| pipeline.name == name)?.health.seal()
    };
    tokio::join!(
        broker.serve_status(&namespace, report),
        broker.serve_comparisons(&namespace, seal_of)
    );
}

async fn wait_for_broker(connection: &Connection) -> Result<Broker, ConnectError> {
    let mut remind_at = Instant::now();
    loop {
        match Broker::connect(connection).await {
            Err(ConnectError::Unreachable(blocker) | ConnectError::Unready(blocker))
                if Instant::now() >= remind_at =>
            {
                tracing::warn!("{blocker}; waiting for it");
                remind_at += Duration::from_secs(60);
            }
            Err(ConnectError::Unreachable(_) | ConnectError::Unready(_)) => {
                sleep(RETRY_EVERY).await
            }
            result => return result,
        }
    }
}

//! The running pipelines of a host: starts them, and hands them each reload.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use super::{Loader, crons, databases, deploys, keep_alive, refuse_if_all_broken, stores, tasks};
use crate::broker::provision::Pass;
use crate::config::{Config, ConfigError};
use crate::model::{Blocker, BlockerKind, text};
use crate::pipeline::{Metrics, Pipeline, Roster, Services};
use crate::sandbox::Grants;

type VersionSender = watch::Sender<(Arc<Pipeline>, Arc<Services>)>;

pub struct Supervisor {
    pub services: Arc<Services>,
    roster: watch::Sender<Roster>,
    metrics: Metrics,
    versions: BTreeMap<String, VersionSender>,
    tasks: JoinSet<()>,
    provisioning: Option<AbortHandle>,
}

impl Supervisor {
    /// A pipeline that is broken does not stop the others, unless none is left.
    pub async fn start(
        loaded: Roster,
        services: Arc<Services>,
        roster: watch::Sender<Roster>,
        metrics: Metrics,
    ) -> Result<Self, ConfigError> {
        let (mut problems, blockers) = services.provisioner.visit().start().await;
        refuse_if_all_broken(loaded.pipelines.iter().zip(&blockers).map(|(pipeline, blocker)| {
            let conflict = blocker.as_ref().filter(|blocker| blocker.kind == BlockerKind::Conflict);
            let conflict = conflict.map(|blocker| ConfigError::plain(&blocker.detail, ""));
            pipeline.mistake().or(conflict)
        }))?;
        problems.retain(|problem| {
            problem.kind == BlockerKind::Broker || !blockers.iter().flatten().any(|b| b == problem)
        });
        let passes = blockers.iter().map(|b| if b.is_some() { Pass::Start } else { Pass::Repair });
        let (versions, tasks) = Default::default();
        let mut supervisor =
            Self { services, roster, metrics, versions, tasks, provisioning: None };
        supervisor.assign(loaded, problems, passes);
        supervisor.tasks.spawn(crons::keep_ticking(supervisor.roster.subscribe()));
        Ok(supervisor)
    }

    /// Applies all of a file, or none of it.
    pub async fn reload(&mut self, config: Result<Config, ConfigError>) {
        let error = async { self.try_reload(config?).await }.await.err().map(|error| {
            error.downcast_ref::<ConfigError>().map_or(format!("{error:#}"), ConfigError::located)
        });
        let pipelines = self.roster.borrow().pipelines.clone();
        pipelines.iter().for_each(|pipeline| pipeline.health.set_reload_error(error.as_deref()));
        match error {
            None => tracing::info!("reloaded {}", text::count(pipelines.len(), "pipeline")),
            Some(error) => tracing::error!(
                "the reload failed, so the old version keeps running: {}",
                text::Line(&error)
            ),
        }
    }

    async fn try_reload(&mut self, config: Config) -> anyhow::Result<()> {
        let (old, running) = (self.services.clone(), self.roster.borrow().clone());
        let config = Arc::new(config.succeeding(&old.config)?);
        let _keeping = keep_alive::while_reloading(&old.broker, &old.config, &config);
        let loader = Loader::with_guests(config.clone(), old.guests.clone())?;
        let mut loaded = loader.roster(Some(&running), &self.metrics).await?;
        let services = Arc::new(Services {
            provisioner: old.provisioner.succeeded_by(config.clone()),
            grants: Grants { http: loader.http.clone(), ..old.grants.clone() },
            compiler: loader.compiler.clone(),
            broker: old.broker.clone(),
            guests: old.guests.clone(),
            observer: old.observer.clone(),
            tracer: old.tracer.clone(),
            crons: old.crons.clone(),
            drain: old.drain.clone(),
            config,
        });
        match self.prepare(&mut loaded, &services).await {
            Ok(problems) => {
                self.services = services;
                self.assign(loaded, problems, std::iter::repeat(Pass::Start));
                Ok(())
            }
            Err(refusal) => {
                let names = loaded.pipelines.iter().map(|pipeline| &pipeline.name);
                names
                    .filter(|name| !self.versions.contains_key(*name))
                    .for_each(|name| self.metrics.forget(name));
                Err(refusal.into())
            }
        }
    }

    /// Makes what a reload needs, unless it would block a pipeline. What is blocked already is no
    /// reason to refuse, or it would hold up every other change. Returns the problems that are left.
    async fn prepare(
        &self,
        loaded: &mut Roster,
        next: &Services,
    ) -> Result<Vec<Blocker>, ConfigError> {
        let running = self.roster.borrow().pipelines.clone();
        let before = |name: &str| running.iter().find(|pipeline| pipeline.name == name);
        let mut judged = Vec::new();
        for pipeline in &mut loaded.pipelines {
            if pipeline.settings.deploy {
                let Some(vetted) = deploys::vet(pipeline, next).await else { continue };
                *pipeline = Arc::new(vetted);
            }
            judged.push(pipeline.clone());
        }
        let newly_broken = judged.iter().filter_map(|pipeline| {
            let never_ran =
                before(&pipeline.name).is_some_and(|old| old.status("").handler_digest.is_none());
            pipeline.plan.as_ref().err().filter(|_| !never_ran).cloned()
        });
        ConfigError::join(newly_broken).map_or(Ok(()), Err)?;

        let known: Vec<Blocker> =
            running.iter().filter_map(|pipeline| pipeline.status("").blocker).collect();
        let refuse_new = |problems: &[Blocker]| {
            let new = problems
                .iter()
                .filter(|problem| problem.kind != BlockerKind::Broker && !known.contains(problem));
            ConfigError::join(new.map(|problem| ConfigError::plain(&problem.detail, "")))
                .map_or(Ok(()), Err)
        };
        next.provisioner.refit_stand_ins(&self.services.config).await;
        let visit = next.provisioner.visit();
        match visit.obstacles().await {
            Ok(obstacles) => refuse_new(&obstacles)?,
            Err(blocker) => {
                let reads_as_before = |pipeline: &Arc<Pipeline>| {
                    before(&pipeline.name)
                        .is_some_and(|old| pipeline.settings.can_hot_swap(&old.settings))
                };
                if !loaded.pipelines.iter().all(reads_as_before) {
                    return Err(ConfigError::plain(
                        &blocker.detail,
                        "this change needs the broker, so reload again later",
                    ));
                }
            }
        }
        // Some things the broker refuses only when it is asked to do them.
        let problems = visit.prepare_all(Pass::Start).await;
        refuse_new(&problems).map(|()| problems)
    }

    fn assign(
        &mut self,
        loaded: Roster,
        problems: Vec<Blocker>,
        passes: impl Iterator<Item = Pass>,
    ) {
        while self.tasks.try_join_next().is_some() {}
        if let Some(provisioning) = self.provisioning.take() {
            provisioning.abort();
        }
        for problem in problems {
            if problem.kind == BlockerKind::Broker {
                self.provisioning =
                    Some(self.tasks.spawn(finish_provisioning(self.services.clone())));
            } else {
                tracing::warn!("{problem}");
            }
        }
        let services = Some(self.services.clone());
        self.roster.send_replace(Roster { services, ..loaded.clone() });
        let mut before = std::mem::take(&mut self.versions);
        for (pipeline, pass) in loaded.pipelines.into_iter().zip(passes) {
            let (name, version) = (pipeline.name.clone(), (pipeline, self.services.clone()));
            let sender = match before.remove(&name) {
                Some(sender) => {
                    sender.send_replace(version);
                    sender
                }
                None => {
                    let (sender, versions) = watch::channel(version);
                    self.tasks.spawn(tasks::keep_redriving(versions.clone()));
                    self.tasks.spawn(stores::keep_tending(versions.clone()));
                    self.tasks.spawn(databases::keep_tending(versions.clone()));
                    self.tasks.spawn(keep_alive::while_blocked(versions.clone()));
                    let (to, deployed) = watch::channel(versions.borrow().clone());
                    self.tasks.spawn(deploys::keep_following(versions, to));
                    self.tasks.spawn(tasks::keep_running(deployed, pass));
                    sender
                }
            };
            self.versions.insert(name, sender);
        }
        for pipeline in before.into_keys() {
            tracing::info!(
                pipeline,
                "removed; it finishes the messages that it has received, and its consumer stays \
                 on the broker"
            );
            self.metrics.forget(&pipeline);
        }
    }

    /// Returns once every pipeline has stopped.
    pub async fn drain(&mut self) {
        self.services.drain.cancel();
        while self.tasks.join_next().await.is_some() {}
    }
}

/// Streams that no pipeline uses have nobody else to make them once JetStream is ready.
async fn finish_provisioning(services: Arc<Services>) {
    let is_waiting = |problem: &Blocker| problem.kind == BlockerKind::Broker;
    let retrying = async {
        while services.provisioner.visit().prepare_all(Pass::Repair).await.iter().any(is_waiting) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    services.drain.run_until_cancelled(retrying).await;
}

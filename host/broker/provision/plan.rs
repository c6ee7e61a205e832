//! What each stream needs. `check` shows this plan, and `run` carries it out.

use futures_util::future::{OptionFuture, join_all};
use serde_json::json;

use super::account::Account;
use super::source::check_confirms;
use super::stream::StreamSpec;
use super::{Pass, Resource, Step, Visit, adopt, fit_streams, keep_going, stream};
use crate::broker::StreamInfo;
use crate::config::Mode;
use crate::model::{Blocker, BlockerKind};

pub struct Planned {
    /// Its config is the one that the stream will have.
    pub spec: StreamSpec,
    pub live: Option<StreamInfo>,
    /// What differs from the live stream, or for a new one from the defaults.
    pub changes: Vec<String>,
    pub refusal: Option<Blocker>,
}

impl Planned {
    pub fn is_creation(&self) -> bool {
        self.refusal.is_none() && self.live.is_none()
    }

    pub fn is_update(&self) -> bool {
        self.refusal.is_none() && self.live.is_some() && !self.changes.is_empty()
    }

    pub fn refuse(&mut self, problem: String) {
        self.refusal.get_or_insert(BlockerKind::Conflict.because(problem));
    }

    pub fn step(&self) -> Result<Step, Blocker> {
        let (what, config) = (self.spec.what.clone(), &self.spec.config);
        let (name, body, changes) = (&config.name, json!(config), self.changes.clone());
        let resource = Resource::Stream(name.clone());
        match &self.refusal {
            Some(refusal) => Err(refusal.clone()),
            None if self.is_creation() => {
                let caution = (!changes.is_empty()).then(|| changes.join("; "));
                Ok(Step::Create {
                    resource,
                    what,
                    call: format!("STREAM.CREATE.{name}"),
                    body,
                    caution,
                })
            }
            None if self.is_update() => Ok(Step::Update {
                resource,
                what,
                call: format!("STREAM.UPDATE.{name}"),
                body,
                changes,
            }),
            None => Ok(Step::Nothing),
        }
    }

    /// The stream as it will be.
    pub fn outcome(&self) -> StreamInfo {
        match &self.live {
            Some(live) if !self.is_update() => live.clone(),
            live => {
                StreamInfo { config: self.spec.config.clone(), ..live.clone().unwrap_or_default() }
            }
        }
    }
}

impl Visit<'_> {
    /// For every stream, or those that one pipeline uses. They share the account's limits, so they
    /// are planned together.
    pub(super) async fn plan_streams(
        &self,
        user: Option<&str>,
        pass: Pass,
    ) -> Result<Vec<Planned>, Blocker> {
        let is_due = |name: &str| pass == Pass::Start && !self.host.started.lock().contains(name);
        let names = stream::specs(self.config, user, 1).into_iter().map(|spec| spec.config.name);
        let names: Vec<String> = names.collect();
        let may_change = self.config.provision && names.iter().any(|name| is_due(name));
        // The names do not depend on the sources, so all can be asked for at once.
        let (specs, _, _) = tokio::join!(
            self.specs(user),
            join_all(names.iter().map(|name| self.stream(name))),
            OptionFuture::from(may_change.then(|| self.account()))
        );
        let mut plan = self.look_up(specs?).await?;
        let mut account = Account::default();
        if may_change || plan.iter().any(Planned::is_creation) {
            account = self.account().await?;
            // What another host has made meanwhile must not count as both there and missing.
            for missing in plan.iter().filter(|planned| planned.is_creation()) {
                self.forget(&Resource::Stream(missing.spec.config.name.clone()));
            }
            plan = self.look_up(plan.into_iter().map(|planned| planned.spec).collect()).await?;
        }
        for planned in plan.iter_mut().filter(|planned| is_due(&planned.spec.config.name)) {
            let Some(live) = &planned.live else { continue };
            // A declared stream may be only read. Caddis writes to all the others.
            if !self.config.streams.contains_key(&*live.config.name) && live.config.is_on("no_ack")
            {
                planned.refusal = check_confirms(&live.config, "").err();
                continue;
            }
            fit_streams::keep_what_was_fitted(&mut planned.spec, &live.config, &account);
            match planned.spec.change(live, self.config) {
                Ok((next, changes)) => (planned.spec.config, planned.changes) = (next, changes),
                Err(refusal) => planned.refusal = Some(refusal),
            }
        }
        self.guard_stores(&mut plan, pass).await?;
        self.fit_streams(&mut plan, &account).await?;
        Ok(plan)
    }

    /// The streams that the file declares or implies, or those of them that one pipeline uses.
    async fn specs(&self, user: Option<&str>) -> Result<Vec<StreamSpec>, Blocker> {
        let readers =
            self.config.consumers().filter(|(name, _)| user.is_none_or(|user| user == &***name));
        let readers: Vec<_> = readers.collect();
        let adopted: Vec<_> = readers.iter().filter(|(_, it)| it.mode == Mode::Adopt).collect();
        let subjects = adopted.iter().map(|(name, it)| adopt::advisory_subject(name, it));
        let subjects: Vec<String> = subjects.collect();
        let (sources, _) = tokio::join!(
            join_all(readers.iter().map(|(_, pipeline)| self.stream(&pipeline.stream))),
            join_all(subjects.iter().map(|subject| self.stream_names(subject)))
        );
        let mut replicas = stream::declared_replicas(self.config);
        for source in sources {
            let live = keep_going(source, &mut Vec::new())?.flatten();
            if let Some(live) = live.filter(|_| self.config.provision) {
                replicas = replicas.max(live.config.num_replicas);
            }
        }
        let mut specs = stream::specs(self.config, user, replicas);
        for (name, pipeline) in adopted {
            let spec = self.advisory_spec(name, pipeline, replicas).await;
            specs.extend(keep_going(spec, &mut Vec::new())?.flatten());
        }
        Ok(specs)
    }

    async fn look_up(&self, specs: Vec<StreamSpec>) -> Result<Vec<Planned>, Blocker> {
        let found = join_all(specs.iter().map(|spec| self.stream(&spec.config.name))).await;
        let planned = |(spec, found): (StreamSpec, Result<_, Blocker>)| {
            let (live, refusal) = match found {
                Ok(live) => (live, None),
                Err(blocker) if blocker.kind == BlockerKind::Broker => return Err(blocker),
                Err(blocker) => (None, Some(blocker)),
            };
            Ok(Planned { spec, live, changes: Vec::new(), refusal })
        };
        specs.into_iter().zip(found).map(planned).collect()
    }
}

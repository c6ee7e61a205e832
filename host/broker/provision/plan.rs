//! What each stream needs. `check` shows this plan, and `run` carries it out.

use futures_util::future::join_all;
use serde_json::json;

use super::account::Account;
use super::source::check_confirms;
use super::stream::StreamSpec;
use super::{Pass, Provisioner, Step, fit_streams};
use crate::broker::StreamInfo;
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
        match &self.refusal {
            Some(refusal) => Err(refusal.clone()),
            None if self.is_creation() => {
                let caution = (!changes.is_empty()).then(|| changes.join("; "));
                Ok(Step::Create { what, call: format!("STREAM.CREATE.{name}"), body, caution })
            }
            None if self.is_update() => {
                Ok(Step::Update { what, call: format!("STREAM.UPDATE.{name}"), body, changes })
            }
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

impl Provisioner {
    /// For every stream, or those that one pipeline uses. They share the account's limits, so they
    /// are planned together.
    pub(super) async fn plan_streams(
        &self,
        user: Option<&str>,
        pass: Pass,
    ) -> Result<Vec<Planned>, Blocker> {
        let specs = self.specs(user).await?;
        let is_due = |planned: &Planned| {
            pass == Pass::Start && !self.started.lock().contains(&planned.spec.config.name)
        };
        let mut plan = self.look_up(specs).await?;
        let mut account = Account::default();
        if plan.iter().any(|it| it.is_creation() || self.config.provision && is_due(it)) {
            account = self.broker.account().await?;
            // What another host has made meanwhile must not count as both there and missing.
            if plan.iter().any(Planned::is_creation) {
                plan = self.look_up(plan.into_iter().map(|planned| planned.spec).collect()).await?;
            }
        }
        for planned in plan.iter_mut().filter(|planned| is_due(planned)) {
            let Some(live) = &planned.live else { continue };
            // A declared stream may be only read. Caddis writes to all the others.
            if !self.config.streams.contains_key(&*live.config.name) && live.config.is_on("no_ack")
            {
                planned.refusal = check_confirms(&live.config, "").err();
                continue;
            }
            fit_streams::keep_what_was_fitted(&mut planned.spec, &live.config, &account);
            match planned.spec.change(live, &self.config) {
                Ok((next, changes)) => (planned.spec.config, planned.changes) = (next, changes),
                Err(refusal) => planned.refusal = Some(refusal),
            }
        }
        self.fit_streams(&mut plan, &account).await?;
        Ok(plan)
    }

    async fn look_up(&self, specs: Vec<StreamSpec>) -> Result<Vec<Planned>, Blocker> {
        let found = join_all(specs.iter().map(|spec| self.broker.stream(&spec.config.name))).await;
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

//! Finds what would go wrong if a config ran, and changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;
use serde_json::Value;

use super::topology::Topology;
use super::{request_grants, subscriptions, webhooks};
use crate::broker::provision::{
    Lack, Needs, Provisioner, Shortage, Step, Visit, adoption_notes, cautions,
};
use crate::broker::{Broker, StreamInfo};
use crate::config::{Config, ConfigError, Cron, Mode, Pipeline};
use crate::cron::Claim;
use crate::model::{Blocker, BlockerKind, concealed, subject};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub level: Level,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Note,
    Warning,
    Error,
}

impl Level {
    pub fn says(self, message: impl Into<String>) -> Finding {
        Finding { level: self, message: concealed::hide(message.into()).into() }
    }
}

/// What a file would do to a broker, and the broker to it.
pub struct Survey {
    config: Arc<Config>,
    /// The subjects of each stream: the file's where it declares one, otherwise the broker's.
    streams: BTreeMap<String, Vec<String>>,
    pub findings: Vec<Finding>,
    /// Streams made elsewhere that store outputs, or that requests must keep out of.
    foreign_outputs: Vec<StreamInfo>,
    /// The requests that would create what is missing.
    creations: Vec<Value>,
    is_beyond_leaf: bool,
}

impl Survey {
    pub fn new(config: Arc<Config>) -> Self {
        let declared = config.streams.iter();
        let streams = declared.map(|(name, stream)| {
            (name.to_string(), stream.subjects.iter().map(ToString::to_string).collect())
        });
        Self {
            streams: streams.collect(),
            config,
            findings: Vec::new(),
            foreign_outputs: Vec::new(),
            creations: Vec::new(),
            is_beyond_leaf: false,
        }
    }

    fn add(&mut self, level: Level, message: impl Into<String>) {
        let finding = level.says(message);
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Reports a denial, and passes on a broker that is down.
    fn allowed<T: Default>(&mut self, result: Result<T, Blocker>) -> Result<T, Blocker> {
        match result {
            Err(blocker) if blocker.kind != BlockerKind::Broker => {
                self.add(Level::Error, blocker.detail);
                Ok(T::default())
            }
            result => result,
        }
    }

    pub async fn ask(&mut self, broker: &Broker) -> Result<(), Blocker> {
        let config = self.config.clone();
        let provisioner = Provisioner::new(broker.clone(), config.clone());
        let visit = &provisioner.visit();
        let mut filters = config.namespace.own_subjects();
        filters.extend(self.streams.values().flatten().cloned());
        // The visit keeps its answers, so what follows waits for no more.
        let (preview, layouts, twins, _) = tokio::join!(
            visit.preview(),
            join_all(config.pipelines.keys().map(|name| broker.layout(&config.namespace, name))),
            super::twins::find(&config, broker),
            join_all(filters.iter().map(|filter| visit.stream_names(filter)))
        );
        let preview = preview?;
        self.is_beyond_leaf = broker.may_be_beyond_leaf();
        for Shortage { is_full, problem } in self.allowed(visit.shortages(&preview).await)? {
            self.add(if is_full { Level::Error } else { Level::Warning }, problem);
        }
        for step in preview.steps {
            if let Ok(Step::Create { body, .. }) = &step {
                self.creations.push(body.clone());
            }
            match self.allowed(step.map(Some))? {
                None | Some(Step::Nothing) => {}
                Some(Step::Create { what, caution: Some(caution), .. }) if config.provision => {
                    self.add(Level::Warning, format!("will create {what}: {caution}"));
                }
                Some(Step::Create { what, .. }) if config.provision => {
                    self.add(Level::Note, format!("will create {what}"))
                }
                Some(Step::Create { what, .. }) => {
                    self.add(Level::Error, format!("{what} does not exist, and provision = false"))
                }
                Some(Step::Update { what, changes, .. }) => {
                    self.add(Level::Note, format!("will update {what}: {}", changes.join(", ")))
                }
                Some(Step::Leave { what, changes }) => {
                    self.add(
                        Level::Warning,
                        format!(
                            "{what} keeps its own settings; the file would change {}",
                            changes.join(", ")
                        ),
                    );
                }
            }
        }
        for ((name, pipeline), recorded) in config.pipelines.iter().zip(layouts) {
            let own = pipeline.layout();
            if let Some(recorded) = self.allowed(recorded)?.filter(|it| *it != own) {
                self.add(
                    Level::Warning,
                    format!("pipeline `{name}`: {}", recorded.disagreement(&own)),
                );
            }
        }
        self.find_overlaps(visit).await?;
        self.find_stranded(visit).await;
        for blocker in self.allowed(twins)? {
            self.add(Level::Error, blocker.detail);
        }
        for (name, pipeline) in config.consumers() {
            let Some(source) = preview.streams.get(&*pipeline.stream) else { continue };
            self.check_source(name, pipeline, source.clone());
            let live =
                self.allowed(visit.consumer(&pipeline.stream, pipeline.consumer(name)).await)?;
            if let Some(live) = live.as_ref().filter(|_| pipeline.mode == Mode::Adopt) {
                for note in adoption_notes(pipeline, live) {
                    self.add(Level::Note, format!("pipeline `{name}`: {note}"));
                }
            }
            for caution in
                cautions(pipeline, source, live.as_ref(), &broker.version(), config.provision)
            {
                self.add(Level::Warning, format!("pipeline `{name}`: {caution}"));
            }
        }
        for (name, pipeline) in &config.pipelines {
            for grant in &pipeline.allow.publish {
                if let Some(stores) = self.allowed(visit.streams_storing(grant).await.map(Some))? {
                    self.check_grant(name, grant, stores);
                }
            }
            for grant in &pipeline.allow.request {
                for live in self.allowed(visit.streams_storing(grant).await)? {
                    let stream = &*live.config.name;
                    if !config.streams.contains_key(stream)
                        && !config.namespace.is_own_stream(stream)
                    {
                        if let Some((level, text)) = request_grants::finding(name, grant, &live) {
                            self.add(level, text);
                        }
                        self.foreign_outputs.push(live);
                    }
                }
            }
        }
        for (name, cron) in &config.cron {
            self.check_cron(visit, broker, name, cron).await?;
        }
        for (name, webhook) in &config.webhooks {
            let subject = &webhook.subject;
            let live = self.check_keeper(visit, &format!("webhook `{name}`"), subject).await?;
            let limits = broker.size_limits(&[subject]).await;
            self.findings.extend(webhooks::stream_findings(
                &config,
                name,
                webhook,
                live.as_ref(),
                &limits,
            ));
        }
        Ok(())
    }

    /// What an administrator must provide, fitted to the broker if that has been asked.
    pub fn needs(&self) -> Result<Needs, ConfigError> {
        let mut needs = Needs::of(&self.config, &self.foreign_outputs, self.is_beyond_leaf)?;
        self.creations.iter().for_each(|request| needs.follow(request));
        Ok(needs)
    }

    /// No call can try a pull, an ack or an output without doing it, so this reads the user's rules.
    pub async fn check_permissions(&mut self, broker: &Broker) -> Result<(), ConfigError> {
        let needed = subscriptions::needed(&self.config);
        if !subscriptions::are_allowed(needed, broker).await {
            self.add(Level::Warning, subscriptions::shortage(needed));
        }
        let Some(granted) = broker.granted().await else {
            let note = "the server does not report this user's permissions, so those for pulls, acks and \
                 outputs are unchecked";
            self.add(Level::Note, note);
            return Ok(());
        };
        for Lack { verb, subject, is_vital } in self.needs()?.lacking(&granted) {
            let (level, result) = match is_vital {
                true => (Level::Error, "a pipeline would block"),
                false => (Level::Warning, "a command or a safeguard may fail"),
            };
            let problem = format!("permission to {verb} to `{subject}` is denied");
            self.add(level, format!("{problem}, so {result}; grant it"));
        }
        Ok(())
    }

    async fn find_stranded(&mut self, visit: &Visit<'_>) {
        let config = self.config.clone();
        for (name, pipeline) in &config.pipelines {
            let found = visit.refuse_stranded(&config.namespace, name, pipeline).await;
            if let Some(blocker) = found.err().filter(|it| it.kind == BlockerKind::Conflict) {
                self.add(Level::Error, blocker.detail);
            }
        }
    }

    /// A subject belongs to one stream, so one made elsewhere can stand in the way of ours.
    async fn find_overlaps(&mut self, visit: &Visit<'_>) -> Result<(), Blocker> {
        let namespace = self.config.namespace.clone();
        for filter in namespace.own_subjects() {
            for other in self
                .allowed(visit.stream_names(&filter).await)?
                .iter()
                .filter(|name| !namespace.is_own_stream(name))
            {
                let problem = format!(
                    "stream {other} would capture `{filter}`, which Caddis needs for itself"
                );
                self.add(
                    Level::Error,
                    format!("{problem}; narrow its subjects, or set another `namespace`"),
                );
            }
        }
        for (name, filters) in self.streams.clone() {
            for filter in filters {
                for other in self
                    .allowed(visit.stream_names(&filter).await)?
                    .iter()
                    .filter(|other| **other != name)
                {
                    self.add(Level::Error, format!("stream {name} cannot have `{filter}`, since that overlaps the subjects \
                         of stream {other}"));
                }
            }
        }
        Ok(())
    }

    fn check_source(&mut self, name: &str, pipeline: &Pipeline, source: StreamInfo) {
        let stream = &pipeline.stream;
        let is_fed_by_streams = ["sources", "mirror", "subject_transform"]
            .iter()
            .any(|key| source.config.rest.contains_key(*key));
        let stored =
            self.streams.entry(stream.to_string()).or_insert(source.config.subjects).clone();
        if !is_fed_by_streams {
            for (setting, problem) in pipeline.keys_beyond(&stored) {
                self.add(Level::Error, format!("`{setting}` of pipeline `{name}`: {problem}"));
            }
        }
        for filter in pipeline
            .subjects
            .iter()
            .filter(|filter| !is_fed_by_streams && !subject::any_overlap(&stored, &[filter]))
        {
            self.add(
                Level::Error,
                format!(
                    "pipeline `{name}` reads `{filter}`, but stream {stream} stores only {}",
                    stored.join(", ")
                ),
            );
        }
    }

    fn check_grant(&mut self, name: &str, grant: &str, stores: Vec<StreamInfo>) {
        for live in stores {
            if !self.config.streams.contains_key(&*live.config.name) {
                self.streams.insert(live.config.name.clone(), live.config.subjects.clone());
                self.foreign_outputs.push(live);
            }
        }
        if !self.streams.values().any(|stored| subject::any_overlap(stored, &[grant])) {
            let problem = format!(
                "pipeline `{name}` may publish on `{grant}`, but no stream stores that, so it would block"
            );
            self.add(
                Level::Error,
                format!("{problem}; declare a stream for it, or move it to `publish_core`"),
            );
        }
    }

    /// Returns the stream that would keep what `owner` stores, if that exists yet.
    async fn check_keeper(
        &mut self,
        visit: &Visit<'_>,
        owner: &str,
        subject: &str,
    ) -> Result<Option<StreamInfo>, Blocker> {
        let mut declared = self.config.streams.values();
        let is_declared = declared.any(|it| subject::any_covers(&it.subjects, subject));
        let found = visit.keeping_stream(subject).await;
        match &found {
            Ok(live) if !is_declared => self.foreign_outputs.push(live.clone()),
            Ok(_) => {}
            Err(blocker) if blocker.kind == BlockerKind::Broker => return Err(blocker.clone()),
            // A host makes the stream and its consumers first.
            Err(blocker) if blocker.kind == BlockerKind::Missing && is_declared => {}
            Err(blocker) => self.add(Level::Error, format!("{owner}: {blocker}")),
        }
        Ok(found.ok())
    }

    async fn check_cron(
        &mut self,
        visit: &Visit<'_>,
        broker: &Broker,
        name: &str,
        cron: &Cron,
    ) -> Result<(), Blocker> {
        self.check_keeper(visit, &format!("cron `{name}`"), &cron.subject).await?;
        let limits = broker.size_limits(&[&cron.subject]).await;
        if let Err(problem) = limits.check(&Claim::largest(&cron.subject).message(name, cron)) {
            self.add(Level::Error, format!("a tick of cron `{name}` is too large: {problem}"));
        }
        Ok(())
    }

    /// Reports each pipeline whose outputs can come back to it, by the shortest way.
    pub fn find_loops(&mut self) {
        let (config, mut foreign) = (self.config.clone(), self.streams.clone());
        foreign.retain(|name, _| !config.streams.contains_key(&**name));
        let topology = Topology::new(&config, &foreign);
        let mut reported = BTreeSet::new();
        for start in config.pipelines.keys().map(|name| &**name) {
            let Some(way) = topology.way_back(start).filter(|_| !reported.contains(start)) else {
                continue;
            };
            let problem = format!(
                "pipeline `{start}` can receive its own outputs ({} -> {start})",
                way.join(" -> ")
            );
            self.add(
                Level::Warning,
                format!("{problem}; unless that is meant, narrow `subjects` or `allow.publish`"),
            );
            reported.extend(way);
        }
    }
}

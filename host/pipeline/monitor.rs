//! Takes snapshots of a pipeline's consumer and streams, and makes again what has been deleted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::skips::Skips;
use super::{Pipeline, PipelineSpec};
use crate::broker::provision::{self, Pass, Sources, Visit};
use crate::broker::{Broker, ConsumerInfo, StreamInfo};
use crate::config::{Mode, Retention};
use crate::flow::Depth;
use crate::model::{Blocker, BlockerKind, Share, SizeLimits, Snapshot, Source, subject};

const OUTPUTS_LAST: Duration = Duration::from_secs(5);
/// A stream with more subjects than this is taken for shared, since their list would be large.
const MAX_SUBJECTS_LISTED: u64 = 1_000;

pub struct Monitor {
    /// As of the last look.
    pipeline: Arc<Pipeline>,
    pass: Pass,
    /// From the last look, if it worked.
    known: Option<Sources>,
    /// From the last look that worked.
    consumer: Option<ConsumerInfo>,
    sizes: Arc<SizeLimits>,
    /// When to look at the output streams again. `None` once the account has turned out not to be
    /// allowed to.
    outputs_due: Option<Instant>,
    /// Whether the stream has been seen to hold a subject that the pipeline does not read.
    is_stream_shared: bool,
    skips: Skips,
}

impl Monitor {
    pub fn new(spec: &PipelineSpec, first_pass: Pass) -> Self {
        let max_payload = spec.services.broker.max_payload();
        Self {
            pipeline: spec.pipeline.clone(),
            pass: first_pass,
            known: None,
            consumer: None,
            sizes: Arc::new(SizeLimits { max_payload, streams: Vec::new() }),
            outputs_due: Some(Instant::now()),
            is_stream_shared: false,
            skips: Skips::default(),
        }
    }

    pub async fn look(
        &mut self,
        spec: &PipelineSpec,
        depth: Depth,
        is_busy: bool,
    ) -> Result<Snapshot, Blocker> {
        if !Arc::ptr_eq(&spec.pipeline, &self.pipeline) {
            self.pipeline = spec.pipeline.clone();
            self.pass = Pass::Start;
            self.known = None;
        }
        let (name, services) = (&spec.pipeline.name, &*spec.services);
        let known = self.known.take().filter(|_| depth == Depth::Quick);
        let visit = services.provisioner.visit();
        let ask_if_paused = || services.broker.is_paused(&services.config.namespace, name);
        // A later message would overtake a parked one, which its key's record would then take for applied.
        let refuse_stranded = async {
            let settings = &spec.pipeline.settings;
            match settings.has_records()
                || settings.order_key().is_some() && self.consumer.is_none()
            {
                true => visit.refuse_stranded(&services.config.namespace, name, settings).await,
                false => Ok(()),
            }
        };
        let (sources, is_paused, stranded) =
            tokio::join!(self.sources(spec, &visit, known), ask_if_paused(), refuse_stranded);
        let (sources, stream) = sources?;
        stranded?;
        self.pass = Pass::Repair;
        let is_paused = match is_paused {
            // The bucket has just been made again.
            Err(blocker) if blocker.kind == BlockerKind::Missing => ask_if_paused().await,
            answer => answer,
        }?;
        let paused_keys = match spec.pipeline.settings.per_key {
            Some(_) => services.broker.paused_keys(&services.config.namespace, name).await?,
            None => Default::default(),
        };
        let stream_created = sources.stream.as_ref().map(|it| it.created).unwrap_or_default();
        // While a stream has no leader, any replica answers, however far it lags.
        let stream = stream.filter(|it| it.created == stream_created && it.has_leader());
        let mut share = Share::Part;
        if let Some(consumer) = &sources.consumer {
            self.log_foreign_change(consumer);
            if let Some(stream) = &stream {
                let broker = &services.broker;
                let skipped = self.skips.since_last_look(broker, stream, consumer).await;
                match provision::unless_denied(skipped)?.flatten() {
                    // Under a share of all, they would count as deleted too.
                    Some(skipped) => self.pipeline.health.count_skipped(&skipped),
                    None => share = self.share(broker, stream, consumer).await?,
                }
            }
        }
        // A limit that was lifted must not go on dead-lettering outputs after a quiet spell.
        let may_matter = is_busy || self.consumer.is_none() || !self.sizes.streams.is_empty();
        let is_due = |due| depth == Depth::Full || may_matter && Instant::now() >= due;
        let outputs = match self.outputs_due.is_some_and(is_due) {
            true => self.look_at_outputs(spec, &visit).await?,
            false => None,
        };
        let consumers = [
            (Source::Stream, &sources.consumer),
            (Source::Replay, &sources.replays),
            (Source::Advisory, &sources.advisories),
            (Source::Timer, &sources.stores.timers),
        ];
        let consumers = consumers
            .into_iter()
            .filter_map(|(source, info)| Some((source, info.as_ref()?.snapshot())));
        let snapshot = Snapshot {
            consumers: consumers.collect(),
            stream_created,
            stream: stream.map(|stream| stream.snapshot(self.sizes.max_payload, share)),
            is_paused,
            timer_room: sources.stores.timer_room(),
            copied_to: 0,
            paused_keys,
            sizes: self.sizes.clone(),
            outputs,
            domain: services.broker.domain().await?.map(String::from),
        };
        self.consumer = sources.consumer.clone();
        self.known = Some(sources);
        Ok(snapshot)
    }

    /// The consumers, and the stream as it was just before them.
    async fn sources(
        &self,
        spec: &PipelineSpec,
        visit: &Visit<'_>,
        known: Option<Sources>,
    ) -> Result<(Sources, Option<StreamInfo>), Blocker> {
        let Pipeline { name, settings, .. } = &*spec.pipeline;
        let mut stream = None;
        if known.is_some() && settings.mode != Mode::Core {
            stream = spec.services.broker.stream(&settings.stream).await?;
            stream.as_ref().map_or(Ok(()), |it| provision::check_source(name, settings, it))?;
        }
        if let Some(sources) = self.observe(spec, known).await? {
            return Ok((sources, stream));
        }
        let sources = visit.prepare(name, settings, self.pass).await?;
        let stream = sources.stream.clone();
        Ok((sources, stream))
    }

    /// What is known, with the consumer and the stores as they are now, unless one is gone or is another.
    async fn observe(
        &self,
        spec: &PipelineSpec,
        known: Option<Sources>,
    ) -> Result<Option<Sources>, Blocker> {
        let (Some(known), provisioner) = (known, &spec.services.provisioner) else {
            return Ok(None);
        };
        let Some(stores) = provisioner.observe_stores(&known.stores).await? else {
            return Ok(None);
        };
        let known = Sources { stores, ..known };
        let Some(before) = &known.consumer else { return Ok(Some(known)) };
        let now = provisioner.observe(&spec.pipeline.name, &spec.pipeline.settings).await?;
        // A consumer that is not the same one may be on another stream of the same name.
        let same = now.filter(|now| now.created == before.created);
        Ok(same.map(|now| Sources { consumer: Some(now), ..known }))
    }

    /// Learns the output streams' size limits, and returns their names and subjects.
    async fn look_at_outputs(
        &mut self,
        spec: &PipelineSpec,
        visit: &Visit<'_>,
    ) -> Result<Option<Vec<(String, Vec<String>)>>, Blocker> {
        let broker = &spec.services.broker;
        self.outputs_due = Some(Instant::now() + OUTPUTS_LAST);
        let streams = visit.outputs(&self.pipeline.settings).await;
        if let Some(denial) = streams.as_ref().err().filter(|it| it.kind == BlockerKind::Denied) {
            self.outputs_due = None;
            let pipeline = &self.pipeline.name;
            tracing::warn!(pipeline, "cannot learn the output streams' size limits: {denial}");
        }
        self.sizes = Arc::new(broker.limits_of(streams.as_deref().unwrap_or_default()));
        let Ok(streams) = streams else { return Ok(None) };
        provision::check_outputs(&self.pipeline.name, &self.pipeline.settings, &streams)?;
        Ok(Some(
            streams.into_iter().map(|it| (it.info.config.name, it.info.config.subjects)).collect(),
        ))
    }

    fn log_foreign_change(&self, now: &ConsumerInfo) {
        let (Some(before), settings) = (&self.consumer, &self.pipeline.settings) else { return };
        let is_own = before.config.filters() == now.config.filters()
            && now.ack_wait() == settings.ack_wait.0
            && now.max_ack_pending() == Some(settings.max_ack_pending);
        let changes = provision::differences(before, now);
        if !is_own && !changes.is_empty() {
            tracing::warn!(
                pipeline = self.pipeline.name,
                "the consumer was changed elsewhere, and this host follows it: {}",
                changes.join(", ")
            );
        }
    }

    /// Looks after the consumer was read, so that it sees any other subject which that has passed.
    async fn share(
        &mut self,
        broker: &Broker,
        source: &StreamInfo,
        consumer: &ConsumerInfo,
    ) -> Result<Share, Blocker> {
        let StreamInfo { config, state, .. } = source;
        // A mirror keeps its origin's sequences, with their gaps.
        if config.rest.contains_key("mirror") {
            return Ok(Share::Part);
        }
        if consumer.reads_all(if config.is_fed() { &[] } else { &config.subjects }) {
            return Ok(Share::All);
        }
        // Where acks remove messages, another pipeline's leave before anyone sees them.
        self.is_stream_shared |=
            config.retention != Retention::Limits || state.num_subjects > MAX_SUBJECTS_LISTED;
        if !self.is_stream_shared {
            let filters = consumer.config.filters();
            self.is_stream_shared = match broker.count_by_subject(&config.name, ">").await {
                Ok(held) => held.keys().any(|held| !subject::any_covers(&filters, held)),
                Err(too_many) if too_many.kind == BlockerKind::Conflict => true,
                Err(blocker) => return Err(blocker),
            };
        }
        Ok(if self.is_stream_shared { Share::Part } else { Share::AllSoFar })
    }
}

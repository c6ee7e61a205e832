//! Makes and changes the consumers that a pipeline pulls from.

use super::consumer::{self, ConsumerSpec};
use super::{
    Pass, Progress, Resource, Sources, Step, Visit, adopt, check_source, difference, no_source,
    not_ready,
};
use crate::broker::resources::ConsumerConfig;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Mode, Pipeline, Retention, Start};
use crate::model::Blocker;

/// One of the product's own consumers, which are made once and never changed.
pub struct Reader {
    pub stream: String,
    pub settings: ConsumerConfig,
    /// Refuses one that was made or edited elsewhere. It is given the filter that is wanted.
    pub check: Option<Check>,
}

type Check = fn(&ConsumerInfo, &str) -> Result<(), Blocker>;

impl Visit<'_> {
    /// All are planned at once. The pipeline's own is made first, so that one which cannot have it
    /// uses up no consumer that a limited account could give to another.
    pub(super) async fn prepare_consumers(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        let replays = self.replay_reader(name, pipeline);
        let advisories = self.advisory_reader(name, pipeline).await?;
        let own = async {
            match pipeline.mode {
                Mode::Core => Ok(Sources::default()),
                _ => self.prepare_consumer(name, pipeline, pass).await,
            }
        };
        let (sources, replay_step, advisory_step) = tokio::join!(
            own,
            self.plan_reader(Some(&replays)),
            self.plan_reader(advisories.as_ref())
        );
        let sources = sources?;
        self.prepare_queue(name, pipeline, pass).await?;
        let (replays, advisories) = tokio::join!(
            self.prepare_reader(Some(&replays), replay_step),
            self.prepare_reader(advisories.as_ref(), advisory_step)
        );
        Ok(Sources { replays: replays?, advisories: advisories?, ..sources })
    }

    pub(super) async fn prepare_consumer(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<Sources, Blocker> {
        let (stream, consumer) = (&*pipeline.stream, pipeline.consumer(name));
        let mut source = self.stream(stream).await?.ok_or_else(|| no_source(stream))?;
        let was_seen = self.host.progress.lock().contains_key(name);
        let has_vanished = self.consumer(stream, consumer).await?.is_none() && was_seen;
        if has_vanished {
            // It may have gone with its stream, and where it begins again depends on that.
            self.forget(&Resource::Stream(stream.into()));
            source = self.stream(stream).await?.ok_or_else(|| no_source(stream))?;
        }
        self.apply(self.consumer_step(name, pipeline, &source, pass).await?).await?;
        if has_vanished && pipeline.mode == Mode::Durable {
            let loss = match source.config.retention {
                Retention::Interest => "; an interest stream kept no messages for it meanwhile",
                _ => "",
            };
            let what = self.spec(name, pipeline).what();
            tracing::warn!(
                pipeline = name,
                "{what} had vanished, so Caddis created it again{loss}"
            );
        }
        let live = self.consumer(stream, consumer).await?.ok_or_else(not_ready)?;
        consumer::check_hazards(pipeline, &live, source.config.retention)?;
        let mut progress = self.host.progress.lock();
        let seen = progress.get(name).filter(|seen| seen.is_of(&source));
        let floor = seen.map_or(0, |seen| seen.floor).max(live.floor());
        progress.insert(name.into(), Progress { stream_created: source.created, floor });
        Ok(Sources { consumer: Some(live), stream: Some(source), ..Sources::default() })
    }

    pub(super) fn spec<'a>(&'a self, name: &'a str, pipeline: &'a Pipeline) -> ConsumerSpec<'a> {
        ConsumerSpec { config: self.config, name, pipeline }
    }

    pub(super) async fn consumer_step(
        &self,
        name: &str,
        pipeline: &Pipeline,
        source: &StreamInfo,
        pass: Pass,
    ) -> Result<Step, Blocker> {
        check_source(name, pipeline, source)?;
        let (spec, retention) = (self.spec(name, pipeline), source.config.retention);
        let live = self.consumer(&pipeline.stream, pipeline.consumer(name)).await?;
        if live.is_some() && pass == Pass::Repair {
            return Ok(Step::Nothing);
        }
        if pipeline.mode == Mode::Adopt {
            return spec.adoption(live.as_ref(), retention);
        }
        let restart = self.restart(name, pipeline, source).filter(|_| live.is_none());
        let mut wanted = spec.settings(restart.unwrap_or(pipeline.start));
        if self.config.provision {
            wanted.widen_if_exposed(&source.config, &self.broker.version());
        }
        let mut caution = None;
        if live.as_ref().is_none_or(|live| !difference::all(&live.config, &wanted).is_empty()) {
            caution = self.fit_consumer(&mut wanted, source, Some(name)).await?;
            self.check_rivals(&wanted, source).await?;
        }
        let Some(live) = live else {
            let cautions = [caution, spec.caution(source).filter(|_| restart.is_none())];
            let caution = cautions.into_iter().flatten().reduce(|a, b| format!("{a}; {b}"));
            return Ok(consumer::creation(&pipeline.stream, &wanted, caution));
        };
        Ok(match (spec.change(&live, wanted, retention, self.broker).await?, caution) {
            (Step::Nothing, Some(caution)) => Step::Leave {
                what: spec.what(),
                changes: vec![format!("max_ack_pending, but {caution}")],
            },
            (step, _) => step,
        })
    }

    /// Where a consumer that this host has seen before begins, if it is made again.
    fn restart(&self, name: &str, pipeline: &Pipeline, source: &StreamInfo) -> Option<Start> {
        let seen = *self.host.progress.lock().get(name)?;
        // A sequence would bring every value that was superseded since.
        if pipeline.mode == Mode::Ephemeral && pipeline.start == Start::LastPerSubject {
            return None;
        }
        let goes_on = seen.is_of(source) && source.config.retention != Retention::Workqueue;
        Some(if goes_on { Start::Sequence(seen.floor + 1) } else { Start::All })
    }

    pub(super) fn replay_reader(&self, name: &str, pipeline: &Pipeline) -> Reader {
        let settings = consumer::replay_reader(self.config, name, pipeline);
        Reader { stream: self.config.namespace.replay_stream(), settings, check: None }
    }

    /// Only an adopted consumer has one.
    pub(super) async fn advisory_reader(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<Option<Reader>, Blocker> {
        if pipeline.mode != Mode::Adopt {
            return Ok(None);
        }
        let settings = adopt::advisory_reader(self.config, name, pipeline);
        Ok(Some(Reader {
            stream: self.advisory_stream(name, pipeline).await?,
            settings,
            check: None,
        }))
    }

    pub(super) async fn reader_step(
        &self,
        reader: &Reader,
        stream: &StreamInfo,
    ) -> Result<Step, Blocker> {
        if self.find_reader(reader).await?.is_some() {
            return Ok(Step::Nothing);
        }
        let mut settings = reader.settings.clone();
        self.fit_consumer(&mut settings, stream, None).await?;
        Ok(consumer::creation(&reader.stream, &settings, None))
    }

    async fn find_reader(&self, reader: &Reader) -> Result<Option<ConsumerInfo>, Blocker> {
        let live = self.consumer(&reader.stream, &reader.settings.name).await?;
        if let Some((check, live)) = reader.check.zip(live.as_ref()) {
            check(live, &reader.settings.filter_subject)?;
        }
        Ok(live)
    }

    pub(super) async fn plan_reader(&self, reader: Option<&Reader>) -> Result<Step, Blocker> {
        let Some(reader) = reader else { return Ok(Step::Nothing) };
        // The user may have no right to look at a stream of advisories that was made elsewhere.
        if self.find_reader(reader).await?.is_some() {
            return Ok(Step::Nothing);
        }
        self.reader_step(reader, &self.stream(&reader.stream).await?.ok_or_else(not_ready)?).await
    }

    pub(super) async fn prepare_reader(
        &self,
        reader: Option<&Reader>,
        step: Result<Step, Blocker>,
    ) -> Result<Option<ConsumerInfo>, Blocker> {
        let Some(reader) = reader else { return Ok(None) };
        self.apply(step?).await?;
        self.find_reader(reader).await?.ok_or_else(not_ready).map(Some)
    }
}

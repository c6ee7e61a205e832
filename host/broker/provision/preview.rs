//! What starting a host would do or refuse, found without changing anything.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::fit_consumers::count_consumers;
use super::{OutputStream, Pass, Step, Visit, check_outputs, keep_going, no_source, unless_denied};
use crate::broker::StreamInfo;
use crate::config::{Mode, Pipeline, Retention};
use crate::model::{Blocker, subject};

#[derive(Default)]
pub struct Preview {
    pub steps: Vec<Result<Step, Blocker>>,
    /// The streams that the file makes or reads, as they will be.
    pub streams: BTreeMap<String, StreamInfo>,
    /// Those of them that Caddis makes for itself.
    pub(super) own: Vec<String>,
}

/// The stream of a consumer, and what that consumer needs.
type ConsumerStep = (String, Result<Step, Blocker>);

impl Visit<'_> {
    pub async fn preview(&self) -> Result<Preview, Blocker> {
        let (config, mut preview) = (self.config, Preview::default());
        let (plan, ()) = tokio::join!(self.plan_streams(None, Pass::Start), self.look_ahead(None));
        for planned in plan? {
            preview.steps.push(planned.step());
            if matches!(&*planned.spec.table, "" | "[dlq]") || planned.spec.store.is_some() {
                preview.own.push(planned.spec.config.name.clone());
            }
            preview.streams.insert(planned.spec.config.name.clone(), planned.outcome());
        }
        let streams = &preview.streams;
        let each = join_all(config.pipelines.iter().map(|(name, pipeline)| async move {
            tokio::join!(
                self.consumer_steps(name, pipeline, streams),
                self.foresee_outputs(name, pipeline, streams)
            )
        }));
        let mut new_consumers = BTreeMap::<String, usize>::new();
        for (consumers, outputs) in each.await {
            for (stream, step) in consumers? {
                if let Ok(live) = self.foresee(&preview.streams, &stream).await {
                    preview.streams.insert(stream.clone(), live);
                }
                if matches!(step, Ok(Step::Create { .. })) {
                    *new_consumers.entry(stream).or_default() += 1;
                }
                preview.steps.push(step);
            }
            preview.steps.extend(outputs.err().map(Err));
        }
        if !new_consumers.is_empty() {
            let account = self.account().await?;
            let counted = new_consumers.iter().filter_map(|(stream, new)| {
                count_consumers(preview.streams.get(stream)?, *new, &account).err()
            });
            preview.steps.extend(counted.map(Err));
        }
        Ok(preview)
    }

    async fn consumer_steps(
        &self,
        name: &str,
        pipeline: &Pipeline,
        streams: &BTreeMap<String, StreamInfo>,
    ) -> Result<Vec<ConsumerStep>, Blocker> {
        let mut readers = vec![self.replay_reader(name, pipeline)];
        readers.extend(self.timer_reader(name, pipeline));
        let advisories = self.advisory_reader(name, pipeline).await;
        readers.extend(keep_going(advisories, &mut Vec::new())?.flatten());
        let own = async {
            let source = self.foresee(streams, &pipeline.stream).await?;
            self.consumer_step(name, pipeline, &source, Pass::Start).await
        };
        let own = async {
            if pipeline.mode == Mode::Core {
                return None;
            }
            Some((pipeline.stream.to_string(), own.await))
        };
        let readers = join_all(readers.iter().map(|reader| async move {
            let step = async {
                self.reader_step(reader, &self.foresee(streams, &reader.stream).await?).await
            };
            (reader.stream.clone(), step.await)
        }));
        let (own, readers) = tokio::join!(own, readers);
        let mut steps = Vec::from_iter(own.into_iter().chain(readers));
        let queue = self.config.namespace.queue_stream(name);
        if let Some(info) = streams.get(&queue).filter(|_| pipeline.partitions.is_some()) {
            match self.partition_steps(name, pipeline, info, Pass::Start).await {
                Ok(found) => steps.extend(found.into_iter().map(|step| (queue.clone(), Ok(step)))),
                Err(blocker) => steps.push((queue, Err(blocker))),
            }
        }
        Ok(steps)
    }

    /// Checks the outputs against the streams and consumers as they will be.
    async fn foresee_outputs(
        &self,
        name: &str,
        pipeline: &Pipeline,
        streams: &BTreeMap<String, StreamInfo>,
    ) -> Result<(), Blocker> {
        let Some(mut outputs) = unless_denied(self.outputs(pipeline).await)? else { return Ok(()) };
        for (stream, info) in streams {
            if subject::any_overlap(&info.config.subjects, &pipeline.allow.publish)
                && outputs.iter().all(|live| live.info.config.name != *stream)
            {
                let is_unread =
                    info.config.retention == Retention::Interest && info.state.consumer_count == 0;
                outputs.push(OutputStream { info: info.clone(), read: is_unread.then(Vec::new) });
            }
        }
        for OutputStream { info, read } in &mut outputs {
            let Some(read) = read else { continue };
            for (name, reader) in
                self.config.consumers().filter(|(_, it)| *it.stream == info.config.name)
            {
                read.extend(self.spec(name, reader).settings(reader.start).filters());
            }
        }
        check_outputs(name, pipeline, &outputs)
    }

    async fn foresee(
        &self,
        streams: &BTreeMap<String, StreamInfo>,
        name: &str,
    ) -> Result<StreamInfo, Blocker> {
        match streams.get(name) {
            Some(planned) => Ok(planned.clone()),
            None => self.stream(name).await?.ok_or_else(|| no_source(name)),
        }
    }
}

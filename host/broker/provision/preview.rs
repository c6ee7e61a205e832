//! What starting a host would do or refuse, found without changing anything.

use std::collections::BTreeMap;

use super::consumer::replay_reader;
use super::fit_consumers::count_consumers;
use super::{Pass, Provisioner, Step, adopt, keep_going, no_source};
use crate::broker::StreamInfo;
use crate::config::Mode;
use crate::model::Blocker;

#[derive(Default)]
pub struct Preview {
    pub steps: Vec<Result<Step, Blocker>>,
    /// The streams that the file makes or reads, as they will be.
    pub streams: BTreeMap<String, StreamInfo>,
    new_consumers: BTreeMap<String, usize>,
}

impl Preview {
    fn add_consumer(&mut self, stream: &str, step: Result<Step, Blocker>) {
        if matches!(step, Ok(Step::Create { .. })) {
            *self.new_consumers.entry(stream.into()).or_default() += 1;
        }
        self.steps.push(step);
    }
}

impl Provisioner {
    pub async fn preview(&self) -> Result<Preview, Blocker> {
        let (config, mut preview) = (&self.config, Preview::default());
        for planned in self.plan_streams(None, Pass::Start).await? {
            preview.steps.push(planned.step());
            preview.streams.insert(planned.spec.config.name.clone(), planned.outcome());
        }
        for (name, pipeline) in &config.pipelines {
            if pipeline.mode != Mode::Core {
                let step = async {
                    let source = self.foresee(&mut preview, &pipeline.stream).await?;
                    self.consumer_step(name, pipeline, &source, Pass::Start).await
                };
                let step = step.await;
                preview.add_consumer(&pipeline.stream, step);
            }
            let mut readers =
                vec![(config.namespace.replay_stream(), replay_reader(config, name, pipeline))];
            if pipeline.mode == Mode::Adopt
                && let Some(stream) =
                    keep_going(self.advisory_stream(name, pipeline).await, &mut Vec::new())?
            {
                readers.push((stream, adopt::advisory_reader(config, name, pipeline)));
            }
            for (stream, reader) in readers {
                let step = async {
                    self.reader_step(&self.foresee(&mut preview, &stream).await?, reader).await
                };
                let step = step.await;
                preview.add_consumer(&stream, step);
            }
            preview.steps.extend(self.check_outputs(name, pipeline).await.err().map(Err));
        }
        if !preview.new_consumers.is_empty() {
            let account = self.broker.account().await?;
            let counted = preview.new_consumers.iter().filter_map(|(stream, new)| {
                count_consumers(preview.streams.get(stream)?, *new, &account).err()
            });
            preview.steps.extend(counted.map(Err));
        }
        Ok(preview)
    }

    async fn foresee(&self, preview: &mut Preview, name: &str) -> Result<StreamInfo, Blocker> {
        if let Some(stream) = preview.streams.get(name) {
            return Ok(stream.clone());
        }
        let live = self.broker.stream(name).await?.ok_or_else(|| no_source(name))?;
        preview.streams.insert(name.into(), live.clone());
        Ok(live)
    }
}

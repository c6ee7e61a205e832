//! The queue of a pipeline with partitions, and its consumer for each of them.

use futures_util::future::try_join_all;
use serde_json::json;

use super::stream::StreamSpec;
use super::{Pass, Resource, Step, Visit, consumer, difference, no_source};
use crate::broker::resources::ConsumerConfig;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Config, Discard, Pipeline, Retention};
use crate::model::{Blocker, BlockerKind, Namespace};

/// The queue holds this many times `max_ack_pending` copies. One partition may fill all of it, so the others
/// wait for a stuck one later than they would with no partitions.
const DEPTH: usize = 5;
/// Room for the parts of the largest message.
const FEWEST_MESSAGES: usize = 256;

impl StreamSpec {
    pub(super) fn queue(config: &Config, name: &str, pipeline: &Pipeline, replicas: u64) -> Self {
        let namespace = &config.namespace;
        let mut spec =
            Self::new(namespace.queue_stream(name), vec![namespace.queue_subject(name, ">")]);
        spec.config.description = "Caddis messages on their way to their partitions".into();
        spec.config.num_replicas = replicas;
        spec.config.max_msgs = (DEPTH * pipeline.max_ack_pending).max(FEWEST_MESSAGES) as i64;
        (spec.config.retention, spec.config.discard) = (Retention::Workqueue, Discard::New);
        // A copy that expired would be lost.
        spec.stated.extend(["retention", "discard", "max_age"]);
        spec
    }
}

pub fn partition_readers(config: &Config, name: &str, pipeline: &Pipeline) -> Vec<ConsumerConfig> {
    let reader = |partition| ConsumerConfig {
        filter_subject: config.namespace.copy_subject(name, partition, "*"),
        max_ack_pending: pipeline.partition_max_ack_pending() as i64,
        ..ConsumerConfig::own(config, Namespace::queue_consumer(partition), pipeline)
    };
    (0..pipeline.partitions.unwrap_or(0)).map(reader).collect()
}

impl Visit<'_> {
    pub(super) async fn prepare_queue(
        &self,
        name: &str,
        pipeline: &Pipeline,
        pass: Pass,
    ) -> Result<(), Blocker> {
        if pipeline.partitions.is_none() {
            return Ok(());
        }
        let stream = self.config.namespace.queue_stream(name);
        if self.stream(&stream).await?.is_none() {
            // The file has no partitions any more, but they end only once their queue is seen empty.
            let spec = StreamSpec::queue(self.config, name, pipeline, 1).marked(self.config);
            let (what, body) = (spec.what, json!(spec.config));
            let (resource, call) =
                (Resource::Stream(stream.clone()), format!("STREAM.CREATE.{stream}"));
            self.apply(Step::Create { resource, what, call, body, caution: None }).await?;
        }
        let queue = self.stream(&stream).await?.ok_or_else(|| no_source(&stream))?;
        let steps = self.partition_steps(name, pipeline, &queue, pass).await?;
        try_join_all(steps.into_iter().map(|step| self.apply(step))).await.map(drop)
    }

    pub(super) async fn partition_steps(
        &self,
        name: &str,
        pipeline: &Pipeline,
        queue: &StreamInfo,
        pass: Pass,
    ) -> Result<Vec<Step>, Blocker> {
        let stream = &queue.config.name;
        let listed = match queue.state.consumer_count {
            0 => None,
            _ => self.consumers_of(stream).await?,
        };
        let (mut steps, mut fitted) = (Vec::new(), None);
        for mut wanted in partition_readers(self.config, name, pipeline) {
            let live = match listed.iter().flat_map(|all| &**all).find(|it| it.name == wanted.name)
            {
                // A list leaves out a consumer that has no leader.
                None if queue.state.consumer_count > 0 => {
                    self.consumer(stream, &wanted.name).await?
                }
                found => found.cloned(),
            };
            live.iter().try_for_each(|live| check_reader(live, &wanted))?;
            let changes = |live: &ConsumerInfo, wanted: &ConsumerConfig| {
                Vec::from_iter(difference::tuning(&live.config, wanted).into_iter().map(|it| it.1))
            };
            if live
                .as_ref()
                .is_some_and(|it| pass == Pass::Repair || changes(it, &wanted).is_empty())
            {
                continue;
            }
            // The same limits bind them all.
            if fitted.is_none() {
                self.fit_consumer(&mut wanted, queue, None).await?;
            }
            wanted.max_ack_pending = *fitted.get_or_insert(wanted.max_ack_pending);
            let Some(live) = live else {
                steps.push(consumer::creation(stream, &wanted, None));
                continue;
            };
            let (what, changes) =
                (format!("consumer `{}` of stream {stream}", live.name), changes(&live, &wanted));
            if !changes.is_empty() && self.config.provision {
                let ConsumerConfig { ack_wait, max_ack_pending, max_deliver, backoff, .. } = wanted;
                let next = ConsumerConfig {
                    ack_wait,
                    max_ack_pending,
                    max_deliver,
                    backoff,
                    ..live.config
                };
                steps.push(Step::Update {
                    resource: Resource::consumer(stream, &live.name),
                    call: format!("CONSUMER.CREATE.{stream}.{}", live.name),
                    body: json!({ "stream_name": stream, "config": next, "action": "update" }),
                    what,
                    changes,
                });
            }
        }
        Ok(steps)
    }
}

/// Refuses a consumer, made by hand, that would lose or mix up a partition's messages.
fn check_reader(live: &ConsumerInfo, wanted: &ConsumerConfig) -> Result<(), Blocker> {
    let config = &live.config;
    let is_sound = config.filters() == wanted.filters()
        && config.deliver_subject.is_empty()
        && config.max_deliver <= 0
        && !config.headers_only;
    is_sound.then_some(()).ok_or_else(|| {
        let (stream, name, filter) = (&live.stream_name, &live.name, &wanted.filter_subject);
        BlockerKind::Conflict.because(format!(
            "consumer `{name}` of stream {stream} must be a pull consumer on `{filter}`, with no \
             max_deliver and no headers_only; delete it with `nats consumer rm {stream} {name}`, \
             which loses no message"
        ))
    })
}

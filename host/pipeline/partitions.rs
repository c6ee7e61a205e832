//! Takes one snapshot for a host's copier and its partitions.

use super::PipelineSpec;
use super::monitor::Monitor;
use crate::flow::Depth;
use crate::model::{Blocker, BlockerKind, Namespace, PartitionsSnapshot, Share};

pub async fn look(
    monitor: &mut Monitor,
    spec: &PipelineSpec,
    partitions: &[u16],
    depth: Depth,
    is_busy: bool,
) -> Result<PartitionsSnapshot, Blocker> {
    let first = look_once(monitor, spec, partitions, depth, is_busy).await?;
    let is_missing =
        |it: &Result<_, Blocker>| it.as_ref().is_err_and(|it| it.kind == BlockerKind::Missing);
    match depth == Depth::Quick && first.consumers.iter().any(is_missing) {
        true => look_once(monitor, spec, partitions, Depth::Full, is_busy).await,
        false => Ok(first),
    }
}

async fn look_once(
    monitor: &mut Monitor,
    spec: &PipelineSpec,
    partitions: &[u16],
    depth: Depth,
    is_busy: bool,
) -> Result<PartitionsSnapshot, Blocker> {
    let pipeline = monitor.look(spec, depth, is_busy).await?;
    let (broker, name) = (&spec.services.broker, &spec.pipeline.name);
    let stream = spec.services.config.namespace.queue_stream(name);
    let queue = if partitions.is_empty() { None } else { broker.stream(&stream).await? };
    let names = Vec::from_iter(partitions.iter().map(|it| Namespace::queue_consumer(*it)));
    let consumers = match &queue {
        Some(queue) => broker.consumers(queue, &names).await,
        None => names.iter().map(|_| Ok(None)).collect(),
    };
    let consumers = consumers.into_iter().zip(&names).map(|(consumer, name)| {
        let missing =
            || BlockerKind::Missing.because(format!("stream {stream} has no consumer `{name}`"));
        Ok(consumer?.ok_or_else(missing)?.snapshot())
    });
    Ok(PartitionsSnapshot {
        queue: queue
            .as_ref()
            .filter(|it| it.has_leader())
            .map(|queue| queue.snapshot(pipeline.sizes.max_payload, Share::Part)),
        queue_created: queue.as_ref().map(|queue| queue.created).unwrap_or_default(),
        consumers: consumers.collect(),
        pipeline,
    })
}

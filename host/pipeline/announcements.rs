//! Listens for what the broker and the commands announce about a pipeline.

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt as _};

use super::PipelineSpec;
use crate::broker::Notice;
use crate::config::Mode;
use crate::flow::Announcement;

const AT_ONCE: usize = 4_096;

pub enum Heard {
    ForTheFlow(Announcement),
    /// A deletion that was told to this host alone, so that it is counted once.
    ToCount(u64),
}

pub fn listen(
    PipelineSpec { pipeline, services, .. }: &PipelineSpec,
) -> impl Stream<Item = Vec<Heard>> + Unpin + use<> {
    let (broker, stream) = (&services.broker, &pipeline.settings.stream);
    let connections = stream::unfold(broker.notices(), async |mut notices| {
        while matches!(notices.recv().await, Ok(Notice::Denied { .. })) {}
        Some(((), notices))
    });
    let pauses = broker.pause_changes(&services.config.namespace, &pipeline.name);
    let changes = stream::select(connections, pauses).map(|()| Announcement::Changed);
    let mut all: Vec<BoxStream<'static, Heard>> = vec![changes.map(Heard::ForTheFlow).boxed()];
    if pipeline.settings.mode != Mode::Core {
        let deleted = |group| broker.deleted_messages(stream, pipeline.consumer(), group);
        all.extend([
            deleted(None).map(Announcement::MessageDeleted).map(Heard::ForTheFlow).boxed(),
            deleted(Some("caddis")).map(Heard::ToCount).boxed(),
            broker
                .stream_deletions(stream)
                .map(Announcement::StreamDeleted)
                .map(Heard::ForTheFlow)
                .boxed(),
        ]);
    }
    stream::select_all(all).ready_chunks(AT_ONCE)
}

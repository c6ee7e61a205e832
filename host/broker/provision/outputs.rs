//! The streams that store a pipeline's outputs, and whether they would keep them.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::Value;

use super::Visit;
use super::source::check_confirms;
use super::widen::is_before;
use crate::broker::StreamInfo;
use crate::config::{Pipeline, Retention};
use crate::model::{Blocker, BlockerKind, subject};

/// A list of consumers is costly, and every pipeline that writes to the stream wants it.
const LIST_LASTS: Duration = Duration::from_secs(5);
/// The first nats-server known to list the consumer through which one stream copies another.
const LISTS_COPIERS: [u64; 3] = [2, 15, 0];

pub struct OutputStream {
    pub info: StreamInfo,
    /// For an interest stream, the filters of its consumers, if they are known. It confirms a write
    /// on any other subject too, and keeps nothing.
    pub read: Option<Vec<String>>,
}

/// What the consumers of an interest stream read, when it had this many.
#[derive(Clone)]
pub struct Interest {
    consumers: u64,
    read: Option<Vec<String>>,
    /// `None` after a denial, which would only repeat.
    until: Option<Instant>,
    may_list_streams: bool,
}

impl Visit<'_> {
    pub async fn outputs(&self, pipeline: &Pipeline) -> Result<Vec<OutputStream>, Blocker> {
        let each = self.output_streams(pipeline).await?.into_iter().map(|info| async move {
            Ok(OutputStream { read: self.read_subjects(&info).await?, info })
        });
        join_all(each).await.into_iter().collect()
    }

    pub(super) async fn output_streams(
        &self,
        pipeline: &Pipeline,
    ) -> Result<Vec<StreamInfo>, Blocker> {
        let each = join_all(pipeline.allow.publish.iter().map(|grant| self.streams_storing(grant)));
        Ok(each.await.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    pub(super) async fn read_subjects(
        &self,
        stream: &StreamInfo,
    ) -> Result<Option<Vec<String>>, Blocker> {
        let (name, consumers) = (&stream.config.name, stream.state.consumer_count);
        if stream.config.retention != Retention::Interest {
            return Ok(None);
        }
        let known = self.host.interests.lock().get(name).cloned();
        let mut may_list_streams = known.as_ref().is_none_or(|known| known.may_list_streams);
        let known = known.filter(|known| {
            known.consumers == consumers && known.until.is_none_or(|until| Instant::now() < until)
        });
        if let Some(known) = known {
            return Ok(known.read);
        }
        let listed = self.consumers_of(name).await?;
        let mut read = match &listed {
            // A cluster leaves out a consumer that has no leader.
            Some(listed) if (listed.len() as u64) < consumers => None,
            // Filters apply to the subject that is stored.
            Some(listed)
                if !listed.is_empty() && stream.config.rest.contains_key("subject_transform") =>
            {
                None
            }
            Some(listed) => Some(listed.iter().flat_map(|it| it.config.filters()).collect()),
            // This visit may have made a consumer since it read the stream.
            None => {
                let now = self.broker.stream(name).await?;
                now.filter(|now| now.state.consumer_count == 0).map(|_| Vec::new())
            }
        };
        let until = (listed.is_some() || read.is_some()).then(|| Instant::now() + LIST_LASTS);
        if let Some(filters) = &read
            && may_list_streams
            && is_before(&self.broker.version(), LISTS_COPIERS)
            && !stream.config.subjects.iter().all(|it| subject::any_covers(filters, it))
        {
            let streams = self.broker.all_streams().await?;
            may_list_streams = streams.is_some();
            if streams.iter().flatten().any(|other| copies(other, name)) {
                read = None;
            }
        }
        let interest = Interest { consumers, read: read.clone(), until, may_list_streams };
        self.host.interests.lock().insert(name.clone(), interest);
        Ok(read)
    }
}

/// Whether the stream sources or mirrors `origin`, and not a namesake in another domain or account.
fn copies(StreamInfo { config, .. }: &StreamInfo, origin: &str) -> bool {
    let sources = config.rest.get("sources").and_then(Value::as_array).into_iter().flatten();
    sources
        .chain(config.rest.get("mirror"))
        .any(|it| it["name"] == origin && it["external"].is_null())
}

/// Refuses a stream that can confirm no output of the pipeline called `name`, and a grant of which
/// nothing would be kept.
pub fn check_outputs(
    name: &str,
    pipeline: &Pipeline,
    streams: &[OutputStream],
) -> Result<(), Blocker> {
    let to_core = format!("from pipelines.{name}.allow.publish to `publish_core`");
    for stream in streams {
        check_confirms(&stream.info.config, &format!(", or move its subjects {to_core}"))?;
    }
    for grant in &pipeline.allow.publish {
        let mut stores =
            streams.iter().filter(|it| subject::any_overlap(&it.info.config.subjects, &[grant]));
        let is_unread = |stream: &OutputStream| {
            stream.read.as_ref().is_some_and(|read| !subject::any_overlap(read, &[grant]))
        };
        if stores.clone().all(is_unread)
            && let Some(stream) = stores.next()
        {
            return Err(BlockerKind::Missing.because(format!(
                "interest stream {} has no consumer for `{grant}`, so it would confirm outputs \
                 and then discard them; create the consumer, or if the outputs may be lost, move \
                 that subject {to_core}",
                stream.info.config.name
            )));
        }
    }
    Ok(())
}

//! What the broker may do to a pipeline that runs, and Caddis cannot prevent.

use super::widen;
use crate::broker::resources::duration;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Mode, Pipeline, Retention};
use crate::model::text;

/// `live` is the pipeline's consumer, if it exists.
pub fn cautions(
    pipeline: &Pipeline,
    source: &StreamInfo,
    live: Option<&ConsumerInfo>,
    version: &str,
    provisions: bool,
) -> Vec<String> {
    let (stream, mut cautions) = (&source.config, Vec::new());
    let inherited = stream.consumer_limits().inactive_threshold;
    let threshold = live.map_or(inherited, |live| live.config.inactive_threshold);
    if threshold > 0 && pipeline.mode != Mode::Ephemeral {
        let result = match stream.retention {
            Retention::Interest => {
                "and the interest stream then drops its backlog and every later message"
            }
            _ if pipeline.mode == Mode::Adopt => "and there is then nothing to adopt",
            Retention::Workqueue => "and the next host makes it again",
            Retention::Limits => "and the next host begins at `start` again",
        };
        let owner = if inherited > 0 { "stream's consumer_limits" } else { "consumer" };
        cautions.push(format!(
            "its consumer has an inactive_threshold of {}. If no host runs for that long, the \
             broker deletes it, {result}; raise inactive_threshold in the {owner}",
            text::duration(duration(threshold))
        ));
    }
    let filters = match live.filter(|_| pipeline.mode == Mode::Adopt) {
        Some(adopted) => adopted.config.filters().len(),
        None => pipeline.subjects.len(),
    };
    let is_widened = live.is_some_and(|live| live.config.widened_filters().is_some())
        || provisions
            && pipeline.mode != Mode::Adopt
            && widen::is_possible(&pipeline.subjects, stream);
    if widen::is_exposed(filters, stream, version) && !is_widened {
        let or_rollup = if stream.is_on("allow_rollup_hdrs") { " or a rollup" } else { "" };
        cautions.push(format!(
            "on nats-server {version}, a purge{or_rollup} of one of its `subjects` makes the consumer skip the \
             backlog of the others; use one filter for each pipeline, or nats-server 2.15.1"
        ));
    }
    if live.is_some_and(|live| live.paused) {
        cautions.push(
            "its consumer is paused on the broker; resume it with `nats consumer resume`".into(),
        );
    }
    cautions
}

//! The way forward from a consumer that cannot be used or changed.

use crate::broker::ConsumerInfo;
use crate::config::{Mode, Pipeline, Retention};

/// How to give the pipeline a new consumer in place of `live`. `skipped` is a stored message that
/// the new one should get too.
pub fn replacement(
    pipeline: &Pipeline,
    live: &ConsumerInfo,
    retention: Retention,
    skipped: Option<u64>,
) -> String {
    let remove = format!("`nats consumer rm {} {}`", live.stream_name, live.name);
    let also = if pipeline.mode == Mode::Adopt { "remove `mode`, and " } else { "" };
    // A work queue takes no second consumer for a subject, and none that starts in the middle.
    if retention == Retention::Workqueue {
        return format!(
            "{also}stop whatever reads it, delete it with {remove}, and start again. \
             The work queue keeps every unfinished job for the consumer that Caddis then makes"
        );
    }
    let next = live.floor() + 1;
    let mut advice = format!(
        "{also}give the pipeline a new `consumer` name; with `start = {next}` the new consumer \
         continues where this one is"
    );
    if let Some(sequence) = skipped.filter(|sequence| *sequence < next) {
        advice += &format!(
            ", and with `start = {sequence}` it also gets that message, but runs the later ones \
             again"
        );
    }
    if retention == Retention::Interest {
        advice += &format!(
            ". Once the new one exists, delete the old one with {remove}, or the stream will keep \
             every message for it"
        );
    }
    advice
}

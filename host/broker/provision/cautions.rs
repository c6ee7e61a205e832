//! What the broker may do to a pipeline that runs, and Caddis cannot prevent.

use crate::broker::resources::duration;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Mode, Pipeline, Retention};
use crate::model::text;

/// The first nats-server known not to skip a consumer's other subjects when one is purged.
const PURGES_SAFELY: [u64; 3] = [2, 15, 1];

pub fn skips_on_purge(version: &str) -> bool {
    let numbers = version.split(['.', '-']).map_while(|number| number.parse::<u64>().ok());
    numbers.lt(PURGES_SAFELY)
}

/// `live` is the pipeline's consumer, if it exists.
pub fn cautions(
    pipeline: &Pipeline,
    source: &StreamInfo,
    live: Option<&ConsumerInfo>,
    version: &str,
) -> Vec<String> {
    let (stream, mut cautions) = (&source.config, Vec::new());
    let inherited = stream.consumer_limits().inactive_threshold;
    let threshold = live.map_or(inherited, |live| live.config.inactive_threshold);
    if threshold > 0 && pipeline.mode != Mode::Ephemeral {
        let result = match stream.retention {
            Retention::Interest => "and the stream then drops its backlog and all that follows",
            _ if pipeline.mode == Mode::Adopt => "and there is then nothing to adopt",
            Retention::Workqueue => "and the next host makes it again",
            Retention::Limits => "and the next host begins at `start` again",
        };
        let owner = if inherited > 0 { "stream's consumer_limits" } else { "consumer" };
        cautions.push(format!(
            "its consumer has an inactive_threshold of {}. If no host runs for that long, the broker deletes it, \
             {result}; raise that in the {owner}",
            text::duration(duration(threshold))
        ));
    }
    let filters = match live.filter(|_| pipeline.mode == Mode::Adopt) {
        Some(adopted) => adopted.config.filters().len(),
        None => pipeline.subjects.len(),
    };
    if filters > 1 && skips_on_purge(version) && !stream.is_on("deny_purge") {
        let or_rollup = if stream.is_on("allow_rollup_hdrs") { " or a rollup" } else { "" };
        cautions.push(format!(
            "on nats-server {version}, a purge{or_rollup} of one of its `subjects` makes the consumer skip the \
             backlog of the others; use one filter for each pipeline, or nats-server 2.15.1"
        ));
    }
    if live.is_some_and(|live| live.paused) {
        cautions
            .push("its consumer is paused on the broker; `nats consumer resume` ends that".into());
    }
    cautions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(["2.10.27", "2.14.12", "2.15.0", "2.15.0-RC.1"].into_iter().all(skips_on_purge));
        assert!(!["2.15.1", "2.15.10", "2.16.0-dev", "3.0.0"].into_iter().any(skips_on_purge));
    }
}

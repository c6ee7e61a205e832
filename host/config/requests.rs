//! The subjects on which a pipeline may never ask, whatever `allow.request` says.

use super::{Config, Mode, Pipeline};

/// Where replies travel between accounts, and between clusters.
const ROUTED_REPLIES: [&str; 2] = ["_R_.>", "_GR_.>"];

pub struct Barred {
    pub filter: String,
    pub reason: String,
}

/// A request has no message id, and goes out even if its call fails.
pub fn stored_by(stream: &str) -> String {
    format!("stream {stream} would store it; return an output, under `allow.publish`, instead")
}

impl Config {
    /// What no grant of any kind reaches, beside the subjects that begin with `$` or `_INBOX`.
    pub fn reserved_subjects(&self) -> Vec<String> {
        let mut reserved = self.namespace.own_subjects();
        // In another account, JetStream's prefix need not begin with `$`.
        let prefixes = [self.inbox_prefix(), self.api_prefix()];
        reserved.extend(prefixes.into_iter().flatten().map(|prefix| format!("{prefix}.>")));
        reserved
    }

    /// Beside these, no handler reaches a reserved subject, or one of a stream that is made elsewhere.
    pub fn barred_requests(&self, pipeline: &Pipeline) -> Vec<Barred> {
        let mut barred = Vec::new();
        if pipeline.allow.request.is_empty() {
            return barred;
        }
        let mut bar = |filter: &str, reason: &str| {
            barred.push(Barred { filter: filter.into(), reason: reason.into() });
        };
        ROUTED_REPLIES.iter().for_each(|filter| bar(filter, "it belongs to NATS"));
        for (name, stream) in &self.streams {
            stream.subjects.iter().for_each(|filter| bar(filter, &stored_by(name)));
        }
        // Calls that wait for their own pipeline can take all its workers.
        for filter in pipeline.subjects.iter().filter(|_| pipeline.mode == Mode::Core) {
            bar(filter, "the pipeline would ask itself");
        }
        barred
    }
}

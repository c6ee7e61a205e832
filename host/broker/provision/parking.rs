//! The stream of a pipeline's parked messages.

use super::stream::StreamSpec;
use crate::config::{Config, Discard, PerKey, Retention};

impl StreamSpec {
    /// It has the only copy of each message, so it never evicts one.
    pub(super) fn parking(config: &Config, name: &str, per_key: &PerKey, replicas: u64) -> Self {
        let namespace = &config.namespace;
        let subjects = vec![namespace.parked_subject(name, ">")];
        let mut spec = Self::new(namespace.parked_stream(name), subjects);
        spec.table = format!("[pipelines.{name}]");
        spec.size_key = "per_key.max_parked_bytes";
        spec.config.description = "Caddis messages that wait for their key".into();
        spec.config.num_replicas = replicas;
        spec.config.retention = Retention::Limits;
        spec.config.discard = Discard::New;
        spec.stated.extend(["retention", "discard", "max_age", "max_messages"]);
        spec.state_limits(None, None, per_key.max_parked_bytes);
        spec
    }
}

//! The streams that hold a pipeline's state and its timers, and the settings that they must have.

use super::stream::StreamSpec;
use crate::broker::resources::{ConsumerConfig, StreamConfig, limit};
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::{Config, Discard, Pipeline, Retention};
use crate::model::{Blocker, BlockerKind, Namespace};

/// Metadata with the order key under which a stream's records were written.
pub(super) const ORDER_KEY: &str = "caddis.order_key";
const SCHEDULES: &str = "allow_msg_schedules";
const TIMER_FLAGS: [&str; 2] = [SCHEDULES, "allow_msg_ttl"];
/// The level of the JetStream API that brought schedules.
pub(super) const SCHEDULES_LEVEL: u32 = 2;
const MAX_TIMERS_UNACKED: i64 = 10_000;

/// Shown as its key in the config, which is also its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum StoreKind {
    State,
    Timers,
}

/// Which store a stream is.
#[derive(Clone, Debug)]
pub struct StoreSpec {
    pub kind: StoreKind,
    pub pipeline: String,
    /// The order key, for the store of state.
    pub key: Option<String>,
}

impl StoreKind {
    pub fn stream(self, namespace: &Namespace, pipeline: &str) -> String {
        match self {
            Self::State => namespace.state_stream(pipeline),
            Self::Timers => namespace.timer_stream(pipeline),
        }
    }

    pub fn is_used_by(self, pipeline: &Pipeline) -> bool {
        match self {
            Self::State => pipeline.has_records(),
            Self::Timers => pipeline.timers.is_some(),
        }
    }
}

impl StoreSpec {
    pub fn new(kind: StoreKind, name: &str, pipeline: &Pipeline) -> Self {
        let key = pipeline.order_key().filter(|_| kind == StoreKind::State);
        Self { kind, pipeline: name.into(), key: key.map(ToString::to_string) }
    }

    pub fn all_of(name: &str, pipeline: &Pipeline) -> impl Iterator<Item = Self> {
        let kinds = [StoreKind::State, StoreKind::Timers].into_iter();
        kinds.filter(|kind| kind.is_used_by(pipeline)).map(|kind| Self::new(kind, name, pipeline))
    }

    pub fn stream(&self, namespace: &Namespace) -> String {
        self.kind.stream(namespace, &self.pipeline)
    }

    pub(super) fn spec(self, config: &Config, pipeline: &Pipeline, replicas: u64) -> StreamSpec {
        let (namespace, name) = (&config.namespace, &self.pipeline);
        let subjects = match self.kind {
            StoreKind::State => namespace.state_subject(name, ">"),
            StoreKind::Timers => namespace.timer_subject(name, ">"),
        };
        let mut spec = StreamSpec::new(self.stream(namespace), vec![subjects]);
        spec.table = format!("[pipelines.{name}]");
        spec.config.description = format!("The {} of Caddis pipeline {name}", self.kind);
        spec.config.num_replicas = replicas;
        spec.config.rest.insert("allow_direct".into(), true.into());
        spec.config.metadata.extend(self.key.clone().map(|key| (ORDER_KEY.into(), key)));
        match self.kind {
            StoreKind::State => {
                spec.config.discard = Discard::New;
                spec.config.max_msgs_per_subject = 1;
                spec.size_key = "state.max_bytes";
                spec.state_limits(None, None, pipeline.state.and_then(|it| it.max_bytes));
            }
            StoreKind::Timers => {
                spec.config.retention = Retention::Workqueue;
                // The server allows schedules with no other, so the hosts stop before it is full.
                spec.config.discard = Discard::Old;
                spec.stated.push("discard");
                let flags = TIMER_FLAGS.into_iter().chain(["allow_rollup_hdrs"]);
                spec.config.rest.extend(flags.map(|flag| (flag.into(), true.into())));
                spec.size_key = "timers.max_bytes";
                spec.state_limits(None, None, pipeline.timers.and_then(|it| it.max_bytes));
            }
        }
        spec.store = Some(self);
        spec
    }

    /// Refuses settings under which the stream could lose what it holds.
    pub(super) fn check_settings(&self, stream: &StreamConfig) -> Result<(), Blocker> {
        let name = &stream.name;
        let is_state = self.kind == StoreKind::State;
        let edit = |setting: &str, flag: &str| {
            format!("has {setting}; correct that with `nats stream edit {name} {flag}`")
        };
        let replace = |setting: &str| {
            format!("has {setting}; create it again with the settings that `caddis check` prints")
        };
        let per_subject = limit(stream.max_msgs_per_subject);
        let problem = if stream.max_age > 0 {
            edit("a max_age", "--max-age=0")
        } else if limit(stream.max_msgs).is_some() {
            edit("a max_msgs", "--max-msgs=-1")
        } else if is_state && stream.discard == Discard::Old {
            edit("discard = old", "--discard=new")
        } else if is_state && stream.is_on("discard_new_per_subject") {
            edit("discard_new_per_subject", "--no-discard-per-subject")
        } else if is_state && per_subject != Some(1) {
            edit("a max_msgs_per_subject other than 1", "--max-msgs-per-subject=1")
        } else if !is_state && per_subject.is_some() {
            edit("a max_msgs_per_subject", "--max-msgs-per-subject=-1")
        } else if is_state && stream.retention != Retention::Limits {
            replace("a retention other than limits")
        } else if !is_state && stream.retention != Retention::Workqueue {
            replace("a retention other than workqueue")
        } else if let Some(flag) = TIMER_FLAGS.iter().find(|it| !is_state && !stream.is_on(it)) {
            format!("lacks {flag}; turn that on, which needs nats-server 2.12 or later")
        } else {
            return Ok(());
        };
        let Self { kind, pipeline, .. } = self;
        Err(BlockerKind::Conflict.because(format!(
            "the {kind} of pipeline `{pipeline}` would not be safe, since stream {name} {problem}"
        )))
    }

    /// `version` is known only if JetStream runs where this process is connected.
    pub(super) fn too_old(&self, version: Option<String>) -> Blocker {
        let server = version.map_or("JetStream here is older".into(), |it| format!("this is {it}"));
        BlockerKind::Conflict.because(format!(
            "pipelines.{}.timers needs nats-server 2.12 or later, and {server}; upgrade every server, or remove `timers`",
            self.pipeline
        ))
    }
}

impl StreamConfig {
    pub(super) fn has_schedules(&self) -> bool {
        self.is_on(SCHEDULES)
    }
}

impl StreamInfo {
    /// The bytes that it may still take, if it has a size. One with schedules evicts at that size, so
    /// an eighth is kept back for timers that are firing or on their way.
    pub fn room(&self) -> Option<u64> {
        let most = limit(self.config.max_bytes)? as u64;
        let kept_back = if self.config.has_schedules() { most / 8 } else { 0 };
        Some((most - kept_back).saturating_sub(self.state.bytes))
    }
}

/// The consumer through which hosts get the timers that are due.
pub fn timer_reader(config: &Config, name: &str, pipeline: &Pipeline) -> ConsumerConfig {
    ConsumerConfig {
        filter_subject: config.namespace.timer_subject(name, "due"),
        max_ack_pending: MAX_TIMERS_UNACKED,
        ..ConsumerConfig::own(config, name.into(), pipeline)
    }
}

/// One that got the schedules too would cancel each with its ack.
pub(super) fn check_timer_reader(live: &ConsumerInfo, due: &str) -> Result<(), Blocker> {
    let (config, stream, name) = (&live.config, &live.stream_name, &live.name);
    let problem = if config.filters() != [due] {
        format!("reads other subjects than `{due}`")
    } else if config.max_deliver > 0 {
        "has a max_deliver".into()
    } else if config.headers_only || !config.deliver_subject.is_empty() {
        "is a push consumer, or delivers headers only".into()
    } else {
        return Ok(());
    };
    Err(BlockerKind::Conflict.because(format!(
        "consumer `{name}` of stream {stream} {problem}, so it could lose timers; delete it with \
         `nats consumer rm {stream} {name}`, which loses no timer, so that it can be created again"
    )))
}

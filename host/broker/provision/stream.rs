//! The streams that a config asks for.

use std::time::Duration;

use super::stores::StoreSpec;
use crate::broker::kv::{bucket_stream, key_subject};
use crate::broker::resources::{OWNER, StreamConfig, nanoseconds};
use crate::config::{Ack, Bucket, Config, Discard, Period, Retention, Size, Storage, Stream};
use crate::model::subject;

const DEFAULT_WINDOW: Duration = Duration::from_secs(120);
/// Long enough for a crash and a takeover between a dead letter and its term.
const DEAD_LETTER_WINDOW: Duration = Duration::from_secs(600);

/// Leases, pauses and hand-backs are few and small.
const CONTROL_BYTES: u64 = 16 << 20;

pub struct StreamSpec {
    pub config: StreamConfig,
    /// The keys that the file sets or Caddis depends on. The others have their defaults.
    pub stated: Vec<&'static str>,
    /// What the file calls it, and its limits.
    pub what: String,
    pub age_key: &'static str,
    pub size_key: &'static str,
    /// The table of the file that has its settings. Empty if none has.
    pub table: String,
    /// Present if it holds a pipeline's state or timers.
    pub store: Option<StoreSpec>,
    /// The largest size that it gets where the account requires one.
    largest_default: u64,
}

/// The most replicas that the file gives a source stream.
pub fn declared_replicas(config: &Config) -> u64 {
    let sources =
        config.pipelines.values().filter_map(|pipeline| config.streams.get(&pipeline.stream));
    sources.filter_map(|stream| stream.replicas).max().unwrap_or(1)
}

/// Every stream, or those that the pipeline called `user` touches.
pub fn specs(config: &Config, user: Option<&str>, source_replicas: u64) -> Vec<StreamSpec> {
    let users =
        config.pipelines.iter().filter(|(name, _)| user.is_none_or(|user| user == &***name));
    let users: Vec<_> = users.collect();
    let users = || users.iter();
    let mut specs = Vec::new();
    for (name, stream) in &config.streams {
        if user.is_none()
            || users().any(|(_, p)| {
                p.stream == *name || subject::any_overlap(&stream.subjects, &p.allow.publish)
            })
        {
            specs.push(StreamSpec::declared(name, stream));
        }
    }
    for (name, bucket) in &config.buckets {
        let stream = bucket_stream(name);
        if user.is_none() || users().any(|(_, p)| p.allow.has_bucket(name) || *p.stream == stream) {
            specs.push(StreamSpec::bucket(name, bucket));
        }
    }
    let own_bucket = |name: String, ttl| {
        let mut spec = StreamSpec::bucket(&name, &Bucket { ttl, ..Bucket::default() });
        spec.table.clear();
        spec.config.num_replicas = source_replicas;
        spec
    };
    for (name, pipeline) in users() {
        specs.extend(
            pipeline.partitions.map(|_| StreamSpec::queue(config, name, pipeline, source_replicas)),
        );
        specs.extend(
            pipeline
                .dedupe
                .as_ref()
                .map(|dedupe| own_bucket(config.namespace.dedupe_bucket(name), Some(dedupe.ttl))),
        );
        specs.extend(pipeline.deploy.then(|| StreamSpec::code(config, name, source_replicas)));
        let stores = StoreSpec::all_of(name, pipeline);
        specs.extend(stores.map(|store| store.spec(config, pipeline, source_replicas)));
    }
    for (name, pipeline) in users() {
        let parking = |per_key| StreamSpec::parking(config, name, per_key, source_replicas);
        specs.extend(pipeline.per_key.as_ref().map(parking));
    }
    let control = own_bucket(config.namespace.control_bucket(), None);
    specs.push(StreamSpec { largest_default: CONTROL_BYTES, ..control });
    specs.extend(StreamSpec::dead_letters(config, source_replicas));
    specs.into_iter().map(|spec| spec.marked(config)).collect()
}

impl StreamSpec {
    pub(super) fn new(name: String, subjects: Vec<String>) -> Self {
        let what = format!("stream {name}");
        let config = StreamConfig {
            name,
            subjects,
            num_replicas: 1,
            max_msgs: -1,
            max_bytes: -1,
            max_msgs_per_subject: -1,
            max_msg_size: -1,
            duplicate_window: nanoseconds(DEFAULT_WINDOW),
            ..StreamConfig::default()
        };
        let (stated, table) = (vec!["subjects"], String::new());
        Self {
            config,
            stated,
            what,
            age_key: "max_age",
            size_key: "max_bytes",
            table,
            store: None,
            largest_default: u64::MAX,
        }
    }

    pub fn states(&self, key: &str) -> bool {
        self.stated.contains(&key)
    }

    /// Its size where the account requires one and has room for it.
    pub fn default_bytes(&self) -> u64 {
        self.largest_default.min(match self.config.storage {
            Storage::File => 1 << 30,
            Storage::Memory => 128 << 20,
        })
    }

    pub(super) fn marked(mut self, config: &Config) -> Self {
        // Across a leaf link, that is how a large message is read from these.
        if self.config.retention == Retention::Workqueue
            || config.namespace.own_streams().contains(&self.config.name)
        {
            self.config.rest.insert("allow_direct".into(), true.into());
        }
        // The broker allows no rollups without purges, and `ack = "all"` is refused on those anyway.
        if config.consumers().any(|(_, it)| it.ack == Ack::All && *it.stream == self.config.name)
            && !self.config.is_on("allow_rollup_hdrs")
        {
            self.config
                .rest
                .extend(super::source::NO_DELETIONS.map(|flag| (flag.into(), true.into())));
        }
        if !self.states("storage") {
            self.config.storage = config.storage;
        }
        self.config.metadata.insert(OWNER.into(), config.namespace.to_string());
        self
    }

    /// Keeps an adopted consumer's advisories until a host has made dead letters of them.
    pub fn advisories(config: &Config, pipeline: &str, subject: &str, replicas: u64) -> Self {
        let mut spec = Self::new(config.namespace.advisory_stream(pipeline), vec![subject.into()]);
        (spec.config.retention, spec.config.discard, spec.config.num_replicas) =
            (Retention::Workqueue, Discard::New, replicas);
        spec.marked(config)
    }

    /// Holds the components that are deployed to a pipeline. The hosts prune it.
    fn code(config: &Config, pipeline: &str, replicas: u64) -> Self {
        let subjects = vec![config.namespace.code_subject(pipeline, ">")];
        let mut spec = Self::new(config.namespace.code_stream(pipeline), subjects);
        spec.config.description = format!("The deployed versions of Caddis pipeline {pipeline}");
        spec.config.num_replicas = replicas;
        // A chunk that is sent again replaces itself.
        spec.config.max_msgs_per_subject = 1;
        spec.config.rest.insert("allow_direct".into(), true.into());
        spec.state("retention", Some(Retention::Limits), |c| &mut c.retention);
        spec.state("discard", Some(Discard::New), |c| &mut c.discard);
        spec.stated.push("max_age");
        spec
    }

    fn state<T>(
        &mut self,
        key: &'static str,
        value: Option<T>,
        field: impl FnOnce(&mut StreamConfig) -> &mut T,
    ) {
        if let Some(value) = value {
            *field(&mut self.config) = value;
            self.stated.push(key);
        }
    }

    pub(super) fn state_limits(
        &mut self,
        replicas: Option<u64>,
        max_age: Option<Period>,
        max_bytes: Option<Size>,
    ) {
        self.state("replicas", replicas, |c| &mut c.num_replicas);
        self.state("max_bytes", max_bytes.map(|size| size.0 as i64), |c| &mut c.max_bytes);
        let max_age = max_age.map(|age| nanoseconds(age.0)).filter(|age| *age > 0);
        self.state(self.age_key, max_age, |c| &mut c.max_age);
        self.config.duplicate_window =
            self.config.duplicate_window.min(max_age.unwrap_or(i64::MAX));
    }

    fn declared(name: &str, stream: &Stream) -> Self {
        let mut spec =
            Self::new(name.into(), stream.subjects.iter().map(ToString::to_string).collect());
        spec.table = format!("[streams.{name}]");
        spec.state("retention", stream.retention, |c| &mut c.retention);
        // Where a stream holds only unhandled messages, evicting one would lose it.
        if spec.config.retention != Retention::Limits {
            spec.config.discard = Discard::New;
        }
        spec.state_limits(stream.replicas, stream.max_age, stream.max_bytes);
        spec.state("storage", stream.storage, |c| &mut c.storage);
        spec.state("discard", stream.discard, |c| &mut c.discard);
        spec.state("max_messages", stream.max_messages.map(|most| most as i64), |c| {
            &mut c.max_msgs
        });
        spec.state("duplicate_window", stream.duplicate_window.map(|w| nanoseconds(w.0)), |c| {
            &mut c.duplicate_window
        });
        spec.state("description", stream.description.clone(), |c| &mut c.description);
        spec
    }

    fn bucket(name: &str, bucket: &Bucket) -> Self {
        let mut spec = Self::new(bucket_stream(name), vec![key_subject(name, ">")]);
        (spec.what, spec.age_key) = (format!("bucket `{name}`"), "ttl");
        (spec.config.discard, spec.config.max_msgs_per_subject) = (Discard::New, 1);
        spec.config.rest.extend(
            ["allow_rollup_hdrs", "deny_delete", "allow_direct"]
                .map(|flag| (flag.into(), true.into())),
        );
        spec.table = format!("[buckets.{name}]");
        spec.state_limits(bucket.replicas, bucket.ttl, bucket.max_bytes);
        spec.state("history", bucket.history.map(|most| most as i64), |c| {
            &mut c.max_msgs_per_subject
        });
        spec
    }

    fn dead_letters(config: &Config, source_replicas: u64) -> [Self; 3] {
        let (namespace, dlq) = (&config.namespace, &config.dlq);
        let own = |name: String, subjects: String, description: &str, max_age: Option<Period>| {
            let mut spec = Self::new(name, vec![subjects]);
            spec.table = "[dlq]".into();
            spec.config.description = description.into();
            spec.config.num_replicas = source_replicas;
            spec.config.duplicate_window = nanoseconds(DEAD_LETTER_WINDOW);
            spec.state("retention", Some(Retention::Limits), |c| &mut c.retention);
            spec.state("discard", Some(Discard::New), |c| &mut c.discard);
            spec.state_limits(dlq.replicas, max_age, dlq.max_bytes);
            spec
        };
        let letters = own(
            namespace.dead_letter_stream(),
            namespace.dead_letter_subject("*"),
            "Caddis dead letters",
            dlq.max_age,
        );
        let mut parts = own(
            namespace.parts_stream(),
            namespace.parts_subject(">"),
            "Parts of large Caddis dead letters",
            None,
        );
        // Parts must last for as long as a replay waits. The hosts delete those of expired letters.
        parts.stated.push("max_age");
        // A part that is written again replaces itself.
        parts.config.max_msgs_per_subject = 1;
        let mut replays =
            Self::new(namespace.replay_stream(), vec![namespace.replay_subject("*", "*")]);
        replays.config.description = "Caddis dead letters on their way back".into();
        (replays.config.num_replicas, replays.config.duplicate_window) =
            (letters.config.num_replicas, nanoseconds(DEAD_LETTER_WINDOW));
        replays.state("retention", Some(Retention::Workqueue), |c| &mut c.retention);
        replays.state("discard", Some(Discard::New), |c| &mut c.discard);
        replays.table = "[dlq]".into();
        replays.size_key = "max_replay_bytes";
        replays.state_limits(None, None, dlq.max_replay_bytes);
        [letters, parts, replays]
    }
}

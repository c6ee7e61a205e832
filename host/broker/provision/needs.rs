//! What an administrator must provide for a host that may create nothing.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::adopt::advisory_reader;
use super::consumer::{ConsumerSpec, replay_reader};
use super::permissions::USER_INFO;
use super::queue::partition_readers;
use super::stores::timer_reader;
use super::stream::{self, StreamSpec};
use crate::broker::StreamInfo;
use crate::broker::advisories::{stream_deleted_subject, terminated_subject};
use crate::broker::key_reads::direct_get_call;
use crate::broker::kv::{bucket_stream, write_subject};
use crate::broker::pull::{ack_subjects, pull_call};
use crate::broker::read::reader_calls;
use crate::broker::resources::ConsumerConfig;
use crate::config::{Config, ConfigError, Connection, Mode, Pipeline, Retention, Webhook};
use crate::model::subject;

#[derive(Debug, Default, Serialize)]
pub struct Needs {
    /// As `nats stream add --config` takes them.
    pub streams: Vec<Value>,
    pub consumers: Vec<ConsumerNeed>,
    pub permissions: Permissions,
    /// The subjects without which a pipeline would block.
    #[serde(skip)]
    pub(super) vital: BTreeSet<String>,
    /// Subjects of which the server checks only one or the other.
    #[serde(skip)]
    pub(super) forms: Vec<[String; 2]>,
}

#[derive(Debug, Serialize)]
pub struct ConsumerNeed {
    pub stream: String,
    pub config: Value,
}

#[derive(Debug, Default, Serialize)]
pub struct Permissions {
    pub publish: BTreeSet<String>,
    pub subscribe: BTreeSet<String>,
}

impl Needs {
    /// `outputs` are the streams made elsewhere under the pipelines' grants, where known.
    /// `is_beyond_leaf` is whether the broker has shown that JetStream may be on another server.
    pub fn of(
        config: &Config,
        outputs: &[StreamInfo],
        is_beyond_leaf: bool,
    ) -> Result<Self, ConfigError> {
        let (api_prefix, inbox_prefix, namespace) =
            (config.api_prefix()?, config.inbox_prefix()?, &config.namespace);
        let reads_raw = is_beyond_leaf || api_prefix != Connection::DEFAULT_API_PREFIX;
        let mut needs = Gathering { needs: Self::default(), api_prefix, reads_raw };
        needs.call("INFO");
        needs.call("STREAM.NAMES");
        needs.publish([namespace.parts_subject(">"), namespace.status_subject(">")]);
        needs.subscribe([format!("{inbox_prefix}.>"), namespace.status_subject(">")]);
        let replicas = stream::declared_replicas(config);
        let specs = stream::specs(config, None, replicas);
        specs.iter().for_each(|spec| needs.stream(spec));
        outputs.iter().for_each(|it| needs.call(&format!("STREAM.INFO.{}", it.config.name)));
        for stream in specs.iter().map(|it| &it.config).chain(outputs.iter().map(|it| &it.config)) {
            let is_fed = |it: &Pipeline| subject::any_overlap(&stream.subjects, &it.allow.publish);
            let is_posted_to = |it: &Webhook| subject::any_covers(&stream.subjects, &it.subject);
            // `caddis trace` and the console look for outputs there.
            if config.pipelines.values().any(is_fed) {
                needs.read_large(&stream.name, false);
            }
            if stream.retention == Retention::Interest
                && (config.pipelines.values().any(is_fed)
                    || config.webhooks.values().any(is_posted_to))
            {
                needs.call(&format!("CONSUMER.LIST.{}", stream.name));
            }
            if config.cron.values().any(|it| subject::any_covers(&stream.subjects, &it.subject)) {
                needs.read_large(&stream.name, false);
                if stream.retention == Retention::Interest {
                    needs.call(&format!("CONSUMER.LIST.{}", stream.name));
                }
                needs
                    .needs
                    .vital
                    .insert(format!("{}.STREAM.MSG.GET.{}", needs.api_prefix, stream.name));
            }
        }
        namespace.own_streams().iter().for_each(|stream| needs.read_large(stream, true));
        namespace.own_streams().iter().for_each(|it| needs.call(&format!("STREAM.PURGE.{it}")));
        reader_calls(&namespace.dead_letter_stream()).iter().for_each(|call| needs.call(call));
        needs.call(&format!("STREAM.MSG.DELETE.{}", namespace.dead_letter_stream()));
        needs.call(&format!("STREAM.MSG.DELETE.{}", namespace.replay_stream()));
        needs.publish([namespace.drop_subject("*"), namespace.intent_subject()]);
        needs.bucket(&namespace.control_bucket());

        for (name, pipeline) in &config.pipelines {
            let allow = &pipeline.allow;
            needs.publish(allow.publish.iter().chain(&allow.publish_core).map(ToString::to_string));
            needs.publish(allow.request.iter().map(ToString::to_string));
            needs.publish([
                namespace.dead_letter_subject(name),
                namespace.replay_subject(name, "*"),
            ]);
            for bucket in &allow.kv {
                needs.bucket(bucket);
                needs.call(&direct_get_call(bucket, ">"));
                needs.read_large(&bucket_stream(bucket), true);
            }
            pipeline.dedupe.iter().for_each(|_| needs.bucket(&namespace.dedupe_bucket(name)));
            needs.consumer(&namespace.replay_stream(), &replay_reader(config, name, pipeline));
            if pipeline.partitions.is_some() {
                let readers = partition_readers(config, name, pipeline);
                needs.queue(
                    &namespace.queue_stream(name),
                    namespace.queue_subject(name, ">"),
                    &readers,
                );
            }
            needs.stores(config, name, pipeline);
            if pipeline.deploy {
                let (stream, talk) =
                    (namespace.code_stream(name), namespace.deploy_subject(name, ">"));
                needs.read_large(&stream, true);
                needs.call(&format!("STREAM.PURGE.{stream}"));
                needs.publish([namespace.code_subject(name, ">"), talk.clone()]);
                needs.subscribe([talk]);
            }
            if pipeline.mode == Mode::Core {
                needs.subscribe(pipeline.subjects.iter().map(ToString::to_string));
                // Answers go to the requesters' inboxes.
                needs.publish(["_INBOX.>".to_owned()]);
                continue;
            }
            let stream = &pipeline.stream;
            let settings = ConsumerSpec { config, name, pipeline }.settings(pipeline.start);
            needs.call(&format!("STREAM.INFO.{stream}"));
            needs.read_large(stream, false);
            needs.subscribe([
                terminated_subject(stream, &settings.name),
                stream_deleted_subject(stream),
            ]);
            if pipeline.per_key.is_some() {
                needs.parking(&namespace.parked_stream(name), namespace.parked_subject(name, ">"));
            }
            if pipeline.mode == Mode::Adopt {
                let reader = advisory_reader(config, name, pipeline);
                let spec = StreamSpec::advisories(config, name, &reader.filter_subject, replicas);
                needs.stream(&spec);
                needs.consumer(&spec.config.name, &reader);
                needs.pull(stream, &settings.name);
            } else {
                needs.consumer(stream, &settings);
            }
        }
        let ticks = config.cron.values().map(|cron| &cron.subject);
        for subject in ticks.chain(config.webhooks.values().map(|webhook| &webhook.subject)) {
            needs.publish([subject.to_string()]);
            needs.needs.vital.insert(subject.to_string());
        }
        needs.publish([USER_INFO.to_owned()]);
        needs.needs.add_checked_forms(&needs.api_prefix);
        needs.needs.vital.extend(config.pipelines.iter().flat_map(|(name, pipeline)| {
            let allow = &pipeline.allow;
            let outputs = allow.publish.iter().chain(&allow.publish_core).chain(&allow.request);
            let inputs = pipeline.subjects.iter().filter(|_| pipeline.mode == Mode::Core);
            let subjects = outputs.chain(inputs).map(ToString::to_string);
            subjects.chain([namespace.dead_letter_subject(name)])
        }));
        Ok(needs.needs)
    }

    /// Takes the settings of a stream or consumer from the request that would create it, which fits
    /// the broker's limits.
    pub fn follow(&mut self, request: &Value) {
        for stream in self.streams.iter_mut().filter(|it| it["name"] == request["name"]) {
            stream.clone_from(request);
        }
        for ConsumerNeed { stream, config } in &mut self.consumers {
            if request["stream_name"] == **stream && request["config"]["name"] == config["name"] {
                config.clone_from(&request["config"]);
            }
        }
    }
}

struct Gathering {
    needs: Needs,
    api_prefix: String,
    reads_raw: bool,
}

impl Gathering {
    fn publish(&mut self, subjects: impl IntoIterator<Item = String>) {
        self.needs.permissions.publish.extend(subjects);
    }

    fn subscribe(&mut self, subjects: impl IntoIterator<Item = String>) {
        self.needs.permissions.subscribe.extend(subjects);
    }

    fn call(&mut self, call: &str) {
        self.publish([format!("{}.{call}", self.api_prefix)]);
    }

    fn stream(&mut self, spec: &StreamSpec) {
        self.needs.streams.push(json!(spec.config));
        self.call(&format!("STREAM.INFO.{}", spec.config.name));
    }

    fn parking(&mut self, stream: &str, subjects: String) {
        let calls = ["INFO", "MSG.GET", "MSG.DELETE", "PURGE"];
        let calls = calls.map(|call| format!("{}.STREAM.{call}.{stream}", self.api_prefix));
        self.needs.vital.extend(calls.iter().chain([&subjects]).cloned());
        self.publish(calls.into_iter().chain([subjects]));
    }

    fn read(&mut self, stream: &str) {
        self.call(&format!("STREAM.MSG.GET.{stream}"));
    }

    /// `is_direct` is whether the stream is known to allow direct get.
    fn read_large(&mut self, stream: &str, is_direct: bool) {
        self.read(stream);
        self.call(&format!("STREAM.INFO.{stream}"));
        if self.reads_raw {
            self.call(&format!("DIRECT.GET.{stream}"));
        }
        if self.reads_raw && !is_direct {
            reader_calls(stream).iter().for_each(|call| self.call(call));
        }
    }

    fn bucket(&mut self, bucket: &str) {
        self.read(&bucket_stream(bucket));
        let writes = write_subject(&self.api_prefix, bucket, ">");
        self.needs.vital.insert(writes.clone());
        self.publish([writes]);
    }

    fn queue(&mut self, stream: &str, subjects: String, readers: &[ConsumerConfig]) {
        let need = |settings| ConsumerNeed { stream: stream.into(), config: json!(settings) };
        self.needs.consumers.extend(readers.iter().map(need));
        self.pull(stream, "*");
        self.call(&format!("CONSUMER.LIST.{stream}"));
        self.call(&format!("STREAM.PURGE.{stream}"));
        self.read_large(stream, true);
        self.subscribe([terminated_subject(stream, "*"), stream_deleted_subject(stream)]);
        self.needs.vital.insert(subjects.clone());
        self.publish([subjects]);
    }

    /// For hosts, and for `caddis state` and `caddis timers`.
    fn stores(&mut self, config: &Config, name: &str, pipeline: &Pipeline) {
        let namespace = &config.namespace;
        let mut store = |stream: &str, writes: String| {
            self.read_large(stream, true);
            self.call(&format!("STREAM.PURGE.{stream}"));
            self.needs.vital.insert(writes.clone());
            self.publish([writes]);
        };
        let (state, timers) = (namespace.state_stream(name), namespace.timer_stream(name));
        if pipeline.timers.is_some() {
            store(&timers, namespace.timer_subject(name, ">"));
        }
        if pipeline.has_records() {
            store(&state, namespace.state_subject(name, ">"));
            self.needs.vital.insert(format!("{}.STREAM.MSG.GET.{state}", self.api_prefix));
            self.call(&format!("STREAM.MSG.DELETE.{state}"));
            reader_calls(&state).iter().for_each(|call| self.call(call));
        }
        if pipeline.timers.is_some() {
            self.consumer(&timers, &timer_reader(config, name, pipeline));
        }
    }

    fn consumer(&mut self, stream: &str, settings: &ConsumerConfig) {
        self.needs.consumers.push(ConsumerNeed { stream: stream.into(), config: json!(settings) });
        self.pull(stream, &settings.name);
    }

    fn pull(&mut self, stream: &str, consumer: &str) {
        self.call(&format!("CONSUMER.INFO.{stream}.{consumer}"));
        self.call(&pull_call(stream, consumer));
        let acks = ack_subjects(stream, consumer);
        self.needs.vital.insert(format!("{}.{}", self.api_prefix, pull_call(stream, consumer)));
        self.needs.vital.extend(acks.clone());
        self.needs.forms.push(acks.clone());
        self.publish(acks);
    }
}

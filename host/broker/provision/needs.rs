//! What an administrator must provide for a host that may create nothing.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::consumer::ConsumerSpec;
use super::stream;
use crate::broker::api::deletions_subject;
use crate::broker::kv::{bucket_stream, write_subject};
use crate::broker::pull::pull_call;
use crate::broker::settle::ack_subjects;
use crate::config::{Config, ConfigError};

#[derive(Debug, Serialize)]
pub struct Needs {
    /// As `nats stream add --config` takes them.
    pub streams: Vec<Value>,
    pub consumers: Vec<ConsumerNeed>,
    pub permissions: Permissions,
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
    /// `outputs` are the streams made elsewhere that store the pipelines' outputs, where known.
    pub fn of(config: &Config, outputs: &[String]) -> Result<Self, ConfigError> {
        let (api_prefix, inbox_prefix) = (&config.api_prefix()?, config.inbox_prefix()?);
        let namespace = &config.namespace;
        let specs = stream::specs(config, None, stream::declared_replicas(config));
        let mut calls = vec!["STREAM.NAMES".to_owned()];
        let sources = config.pipelines.values().map(|pipeline| &*pipeline.stream);
        let streams = specs
            .iter()
            .map(|spec| &*spec.config.name)
            .chain(sources)
            .chain(outputs.iter().map(String::as_str));
        calls.extend(streams.map(|stream| format!("STREAM.INFO.{stream}")));
        let read = config.buckets.keys().map(|bucket| bucket_stream(bucket));
        let read = read.chain([namespace.dead_letter_stream(), namespace.parts_stream()]);
        calls.extend(read.map(|stream| format!("STREAM.MSG.GET.{stream}")));

        let mut permissions = Permissions::default();
        permissions.publish.extend([namespace.parts_subject(">"), namespace.status_subject(">")]);
        permissions.subscribe.extend([format!("{inbox_prefix}.>"), namespace.status_subject(">")]);
        let mut consumers = Vec::new();
        for (name, pipeline) in &config.pipelines {
            let (stream, consumer, allow) =
                (&pipeline.stream, pipeline.consumer(name), &pipeline.allow);
            let settings = ConsumerSpec { config, name, pipeline }.settings(pipeline.start);
            consumers.push(ConsumerNeed { stream: stream.to_string(), config: json!(settings) });
            calls.extend([
                format!("CONSUMER.INFO.{stream}.{consumer}"),
                pull_call(stream, consumer),
            ]);
            permissions.publish.extend(ack_subjects(stream, consumer));
            permissions.publish.insert(namespace.dead_letter_subject(name));
            permissions
                .publish
                .extend(allow.publish.iter().chain(&allow.publish_core).map(ToString::to_string));
            permissions
                .publish
                .extend(allow.kv.iter().map(|bucket| write_subject(api_prefix, bucket, ">")));
            permissions.subscribe.insert(deletions_subject(stream, consumer));
        }
        permissions.publish.extend(calls.iter().map(|call| format!("{api_prefix}.{call}")));
        Ok(Self {
            streams: specs.iter().map(|spec| json!(spec.config)).collect(),
            consumers,
            permissions,
        })
    }
}

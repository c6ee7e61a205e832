//! What the pipelines count and time. No label comes from a message.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use strum::VariantNames as _;

use super::request_meters::RequestMetrics;
use super::usage::Gauge;
use crate::flow::Event;
use crate::model::{Cause, Cost, Requester};
use crate::stored::tally::Seen;

pub type Labels = Vec<(&'static str, String)>;
pub(super) type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// The families of one host.
#[derive(Clone)]
pub struct Metrics {
    messages: Family<Labels, Counter>,
    trials: Family<Labels, Counter>,
    outputs: Family<Labels, Counter>,
    instances: Family<Labels, Counter>,
    handler_seconds: Histograms,
    queue_seconds: Histograms,
    fuel: Histograms,
    memory: Histograms,
    requests: RequestMetrics,
}

/// One pipeline's members of them, looked up once.
pub struct Meters {
    handled: Counter,
    skipped: Counter,
    shed: Counter,
    retried: [Counter; Cause::ALL.len()],
    dead_lettered: [Counter; Cause::ALL.len()],
    /// Its members come with the first canary.
    trials: (Family<Labels, Counter>, Labels),
    outputs: Counter,
    instances: Counter,
    handler_seconds: Histogram,
    queue_seconds: Histogram,
    fuel: Histogram,
    memory: Histogram,
    pub(super) gauge: Mutex<Gauge>,
    /// Its members come with `allow.request`.
    requests: (RequestMetrics, Labels),
}

pub(super) fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(1e-5, 4.0, 13))
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            messages: Family::default(),
            trials: Family::default(),
            requests: RequestMetrics::default(),
            outputs: Family::default(),
            instances: Family::default(),
            handler_seconds: Family::new_with_constructor(seconds),
            queue_seconds: Family::new_with_constructor(seconds),
            fuel: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1e4, 10.0, 8))
            }),
            memory: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1_048_576.0, 2.0, 13))
            }),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self {
            messages,
            trials,
            outputs,
            instances,
            handler_seconds,
            queue_seconds,
            fuel,
            memory,
            requests,
        } = self.clone();
        requests.register(registry);
        registry.register("messages", "Attempts that ended, by outcome and cause", messages);
        registry.register(
            "canary_messages",
            "First calls while a canary ran, by version and result",
            trials,
        );
        registry.register("outputs", "Outputs stored or sent", outputs);
        registry.register(
            "handler_instances",
            "Instances made, where none could be reset or reused",
            instances,
        );
        registry.register("handler_duration_seconds", "The time of a call", handler_seconds);
        registry.register(
            "queue_duration_seconds",
            "The time that a call waited in this host",
            queue_seconds,
        );
        registry.register("handler_fuel", "The fuel of a call", fuel);
        registry.register("handler_memory_bytes", "The sandbox's memory after a call", memory);
    }

    /// Every series starts at zero, so that its first increase shows.
    pub fn for_pipeline(&self, pipeline: &str) -> Meters {
        let labels = vec![("pipeline", pipeline.to_owned())];
        let count = |outcome, cause| {
            self.messages.get_or_create_owned(&with_outcome(&labels, outcome, cause))
        };
        Meters {
            handled: count("handled", ""),
            skipped: count("skipped", ""),
            shed: count("shed", ""),
            retried: Cause::ALL.map(|cause| count("retried", cause.name())),
            dead_lettered: Cause::ALL.map(|cause| count("dead_lettered", cause.name())),
            trials: (self.trials.clone(), labels.clone()),
            outputs: self.outputs.get_or_create_owned(&labels),
            instances: self.instances.get_or_create_owned(&labels),
            handler_seconds: self.handler_seconds.get_or_create_owned(&labels),
            queue_seconds: self.queue_seconds.get_or_create_owned(&labels),
            fuel: self.fuel.get_or_create_owned(&labels),
            memory: self.memory.get_or_create_owned(&labels),
            gauge: Mutex::default(),
            requests: (self.requests.clone(), labels.clone()),
        }
    }

    /// For a pipeline that a reload has removed.
    pub fn forget(&self, pipeline: &str) {
        let labels = vec![("pipeline", pipeline.to_owned())];
        let failures = ["retried", "dead_lettered"].into_iter();
        let failures = failures.flat_map(|outcome| Cause::ALL.map(|cause| (outcome, cause.name())));
        for (outcome, cause) in failures.chain([("handled", ""), ("skipped", ""), ("shed", "")]) {
            self.messages.remove(&with_outcome(&labels, outcome, cause));
        }
        for result in Seen::VARIANTS {
            self.trials.remove(&with_result(&labels, result));
        }
        self.requests.forget(&labels);
        self.outputs.remove(&labels);
        self.instances.remove(&labels);
        for family in [&self.handler_seconds, &self.queue_seconds, &self.fuel, &self.memory] {
            family.remove(&labels);
        }
    }
}

fn with_outcome(labels: &Labels, outcome: &str, cause: &str) -> Labels {
    [&labels[..], &[("outcome", outcome.into()), ("cause", cause.into())]].concat()
}

pub(super) fn with_result(labels: &Labels, result: &str) -> Labels {
    [&labels[..], &[("result", result.into())]].concat()
}

impl Meters {
    pub(super) fn meter_requests(&self, requester: Arc<dyn Requester>) -> Arc<dyn Requester> {
        let (metrics, labels) = &self.requests;
        metrics.meter(labels, requester)
    }

    pub(super) fn count(&self, event: &Event) {
        let counter = match event {
            Event::Published(_) => &self.outputs,
            Event::Handled(_) => &self.handled,
            Event::Skipped(_) => &self.skipped,
            Event::Shed => &self.shed,
            Event::Retrying { failure, .. } => &self.retried[failure.cause as usize],
            Event::DeadLettered { failure, .. } => &self.dead_lettered[failure.cause as usize],
            Event::Trial(_, seen) => {
                let (family, labels) = &self.trials;
                &family.get_or_create_owned(&with_result(labels, seen.into()))
            }
            Event::Gone { .. } | Event::Undelivered(_) => return,
        };
        counter.inc();
    }

    pub(super) fn time(&self, queued: Duration, took: Duration, cost: Cost) {
        self.queue_seconds.observe(queued.as_secs_f64());
        self.handler_seconds.observe(took.as_secs_f64());
        self.instances.inc_by(cost.new_instances.into());
        self.fuel.observe(cost.fuel as f64);
        self.memory.observe(cost.memory_bytes as f64);
    }
}

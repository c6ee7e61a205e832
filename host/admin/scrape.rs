//! One scrape: the host's own counts, and the broker's as they are now.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::VariantArray as _;
use tokio::time::timeout;

use super::Admin;
use crate::config::Mode;
use crate::letter_store::Store;
use crate::model::text::Line;
use crate::model::{BlockerKind, State};
use crate::ops::partitions::{self, PartitionStatus};
use crate::ops::stores::{Figures, Fill};
use crate::pipeline::{Labels, Pipeline, Services};

/// However many scrape, the broker is asked at most this often.
const COUNTS_LAST: Duration = Duration::from_millis(500);
const BROKER_MAY_TAKE: Duration = Duration::from_secs(3);

pub(super) type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

/// What the broker did not say is left out, since a zero would read as good news.
pub struct Counts {
    taken_at: Instant,
    /// What waits in each one's stream, and in the queue of replays.
    pipelines: BTreeMap<String, (Option<Waiting>, Option<u64>)>,
    stores: BTreeMap<String, Figures>,
    dead: Option<BTreeMap<String, u64>>,
}

struct Waiting {
    backlog: u64,
    unacked: u64,
    oldest_age: Option<f64>,
    partitions: Vec<PartitionStatus>,
}

impl Admin {
    pub(super) async fn scrape(&self) -> String {
        let mut registry = Registry::with_prefix("caddis");
        self.metrics.register(&mut registry);
        let mut gauges = |name: &str, help: &str| {
            let family = Gauges::default();
            registry.register(name, help, family.clone());
            move |labels: &Labels, value: Option<f64>| {
                _ = value.map(|value| family.get_or_create(labels).set(value))
            }
        };
        let backlog = gauges("backlog_messages", "Messages never delivered, over all hosts");
        let unacked =
            gauges("unacked_messages", "Messages delivered and not settled, over all hosts");
        let age = gauges(
            "oldest_message_age_seconds",
            "The age of the oldest message that is not settled",
        );
        let dead = gauges("dead_letters", "Dead letters in the stream");
        let replaying = gauges("replaying_messages", "Replays that are queued or under way");
        let timers = gauges("timers", "Timers that are set, and not yet published or run");
        let timers_due = gauges("timers_due", "Those of them whose time has come");
        let state_keys = gauges("state_keys", "Records in the store of state");
        let state_bytes = gauges("state_bytes", "The size of the store of state");
        let fill = gauges("store_fill_ratio", "How full a store with a size is; at 1 it blocks");
        let reload_failed = gauges("reload_failed", "1 while the last reload was refused");
        let handler = gauges("handler_info", "1 for the digest of the handler that this host runs");
        let held = gauges("held_messages", "Messages that this host holds");
        let lag = gauges("partition_lag_messages", "Messages that are in the partition");
        let owned = gauges("partition_owned", "1 while this host has the partition");
        let parked = gauges("parked_messages", "Parked messages of the keys that this host owns");
        let parked_keys = gauges("parked_keys", "Parked keys that this host owns");
        let key_waiting =
            gauges("key_waiting_messages", "What waits for each of this host's ten worst keys");
        let blocked = gauges("blocked", "1 while this kind of blocker stops the pipeline");
        let paused = gauges("paused", "1 while the pipeline is paused");
        let connected = gauges("broker_connected", "1 while this host has its broker");
        let for_calls =
            gauges("memory_for_calls_bytes", "The part of memory_budget that is for calls");
        let charged = gauges("memory_charged_bytes", "How much of that part is taken");
        let short = gauges("memory_waiting_calls", "Calls that wait for memory");
        let deleted = Family::<Labels, Counter>::default();
        registry.register(
            "deleted_messages",
            "Messages that the stream deleted before they were handled",
            deleted.clone(),
        );

        let flag = |is_so: bool| Some(f64::from(u8::from(is_so)));
        let roster = self.roster.borrow().clone();
        let services =
            roster.services.as_ref().filter(|services| services.broker.trouble().is_none());
        connected(&Labels::new(), flag(services.is_some()));
        if let Some(budget) = roster.services.as_ref().map(|services| &services.guests.budget) {
            for_calls(&Labels::new(), Some(budget.for_calls() as f64));
            charged(&Labels::new(), Some(budget.charged() as f64));
        }
        let mut counts = self.counts.lock().await;
        if counts.as_ref().is_none_or(|counts| counts.taken_at.elapsed() >= COUNTS_LAST) {
            *counts = futures_util::future::OptionFuture::from(
                services.map(|services| count(&roster.pipelines, services)),
            )
            .await;
        }
        for pipeline in &roster.pipelines {
            let (labels, status) =
                (&vec![("pipeline", pipeline.name.clone())], pipeline.health.status(""));
            let with = |name, value: &str| [&labels[..], &[(name, value.to_owned())]].concat();
            let own = counts.as_ref().and_then(|counts| counts.pipelines.get(&pipeline.name));
            let waiting = own.and_then(|(waiting, _)| waiting.as_ref());
            replaying(labels, own.and_then(|(_, replays)| Some((*replays)? as f64)));
            let stores = counts.as_ref().and_then(|counts| counts.stores.get(&pipeline.name));
            let stores = stores.copied().unwrap_or_default();
            timers(labels, stores.timers.map(|it| it as f64));
            timers_due(labels, stores.timers_due.map(|it| it as f64));
            state_keys(labels, stores.state_keys.map(|it| it as f64));
            state_bytes(labels, stores.state_bytes.map(|it| it as f64));
            for Fill { kind, share } in stores.fills.into_iter().flatten() {
                fill(&with("store", &kind.to_string()), Some(share));
            }
            if let Some(digest) = &status.handler_digest {
                handler(&with("digest", digest), flag(true));
            }
            reload_failed(labels, flag(status.reload_error.is_some()));
            backlog(labels, waiting.map(|waiting| waiting.backlog as f64));
            unacked(labels, waiting.map(|waiting| waiting.unacked as f64));
            age(labels, waiting.and_then(|waiting| waiting.oldest_age));
            let letters = counts.as_ref().and_then(|counts| counts.dead.as_ref());
            dead(
                labels,
                letters.map(|letters| letters.get(&pipeline.name).copied().unwrap_or(0) as f64),
            );
            short(labels, Some(status.waiting_for_memory as f64));
            held(labels, Some(status.held as f64));
            let of_partition = |partition: u16| with("partition", &partition.to_string());
            for partition in waiting.iter().flat_map(|waiting| &waiting.partitions) {
                lag(&of_partition(partition.partition), Some(partition.lag as f64));
            }
            for partition in 0..pipeline.settings.partitions.unwrap_or(0) {
                let is_owned =
                    status.partitions.as_ref().is_some_and(|own| own.contains(&partition));
                owned(&of_partition(partition), flag(is_owned));
            }
            if let Some(keys) = &status.keys {
                parked(labels, keys.parked.map(|count| count as f64));
                parked_keys(labels, keys.parked.map(|_| keys.parked_keys as f64));
                for key in &keys.waiting_keys {
                    let mut labels = with("key", &Line(key.name()).to_string());
                    labels.push(("why", key.why.to_string()));
                    key_waiting(&labels, Some(key.waiting as f64));
                }
            }
            paused(labels, flag(status.state == State::Paused));
            let blocker = if roster.services.is_none() {
                Some(BlockerKind::Broker)
            } else {
                status.blocker.map(|blocker| blocker.kind)
            };
            for &kind in BlockerKind::VARIANTS {
                blocked(&with("kind", &kind.to_string()), flag(blocker == Some(kind)));
            }
            for (stage, count) in [
                ("backlog", status.deleted_backlog),
                ("unacked", status.deleted_unacked),
                ("unseen", status.deleted_unseen),
                ("passed_over", status.passed_over),
            ] {
                deleted.get_or_create(&with("stage", stage)).inc_by(count);
            }
        }
        if let Some(services) = &roster.services {
            super::cron_metrics::register(&services.crons, &mut registry);
        }
        super::sql_metrics::register(&roster.pipelines, &mut registry);
        super::webhook_metrics::register(&roster, &mut registry);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        text
    }
}

async fn count(pipelines: &[Arc<Pipeline>], services: &Services) -> Counts {
    let store = Store { broker: &services.broker, namespace: &services.config.namespace };
    let each = join_all(pipelines.iter().map(async |pipeline| {
        let asking = async {
            let (waiting, replaying) =
                tokio::join!(waiting(pipeline, services), store.replaying(&pipeline.name));
            (waiting, replaying.ok())
        };
        (pipeline.name.clone(), timeout(BROKER_MAY_TAKE, asking).await.unwrap_or_default())
    }));
    let stores = join_all(pipelines.iter().map(async |it| {
        let figures = Figures::of(store.broker, store.namespace, &it.name, &it.settings);
        (it.name.clone(), timeout(BROKER_MAY_TAKE, figures).await.unwrap_or_default())
    }));
    let (each, stores, dead) = tokio::join!(each, stores, timeout(BROKER_MAY_TAKE, store.counts()));
    let (pipelines, dead) = (each.into_iter().collect(), dead.ok().and_then(Result::ok));
    Counts { taken_at: Instant::now(), pipelines, stores: stores.into_iter().collect(), dead }
}

async fn waiting(pipeline: &Pipeline, services: &Services) -> Option<Waiting> {
    let (settings, broker) = (
        Some(&pipeline.settings).filter(|settings| settings.mode != Mode::Core)?,
        &services.broker,
    );
    let mut consumer = broker.consumer(&settings.stream, pipeline.consumer()).await.ok()??;
    let mut oldest_age = Some(0.0);
    for filter in
        consumer.config.filters().iter().filter(|_| consumer.backlog + consumer.unacked > 0)
    {
        let oldest =
            broker.first_stored_at(&settings.stream, filter, consumer.floor() + 1).await.ok();
        let age = oldest.map(|oldest| {
            oldest.map_or(0.0, |oldest| Timestamp::now().duration_since(oldest).as_secs_f64())
        });
        oldest_age = oldest_age.zip(age).map(|(most, age)| f64::max(most, age));
    }
    let mut partitions = Vec::new();
    if let Some(count) = settings.partitions {
        let (namespace, name) = (&services.config.namespace, &pipeline.name);
        partitions =
            partitions::add_to(&mut consumer, broker, namespace, name, count).await.ok()?;
        let queue = broker.stream(&namespace.queue_stream(name)).await.ok()??.state;
        let age = Timestamp::now().duration_since(queue.first_ts).as_secs_f64();
        oldest_age = oldest_age.map(|most| if queue.messages > 0 { most.max(age) } else { most });
    }
    Some(Waiting { backlog: consumer.backlog, unacked: consumer.unacked, oldest_age, partitions })
}

//! The `per_key` setting: limits that keep one key from delaying the others.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{between, some_between};
use super::{Ack, Key, Mistake, Mode, Order, Pipeline, Rate, Size};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table, such as { key = \"subject:2\", concurrency = 4, rate = \"5/s\" }"
)]
pub struct PerKey {
    /// The part of a message that is its key. The default is the order key.
    pub key: Option<Key>,
    /// How many messages of one key may run at once. The default is a quarter of the pipeline's
    /// `concurrency`, or 1 with `order`.
    #[serde(deserialize_with = "some_between::<_, 1, 10_000>")]
    #[schemars(range(min = 1, max = 10_000))]
    pub concurrency: Option<u64>,
    /// The most messages of one key in a period, evenly spaced.
    pub rate: Option<Rate>,
    /// How many messages of one key may wait in a host. Further ones are parked in a stream until
    /// the key catches up.
    #[serde(deserialize_with = "between::<_, _, 1, 50_000>")]
    #[schemars(range(min = 1, max = 50_000))]
    pub max_waiting: usize,
    /// The size limit of the stream of parked messages.
    pub max_parked_bytes: Option<Size>,
}

impl Default for PerKey {
    fn default() -> Self {
        Self {
            key: None,
            concurrency: None,
            rate: None,
            max_waiting: 1_000,
            max_parked_bytes: None,
        }
    }
}

impl Pipeline {
    /// What groups messages for `order` or `per_key`.
    pub fn key(&self) -> Option<&Key> {
        self.order_key().or_else(|| self.per_key.as_ref()?.key.as_ref())
    }

    /// How many of one key's messages may be in calls at once, under `per_key`.
    pub fn key_concurrency(&self) -> usize {
        let stated = self.per_key.as_ref().and_then(|per_key| per_key.concurrency);
        let default = if self.order.is_some() { 1 } else { (self.concurrency / 4).max(1) };
        stated.map_or(default, |stated| stated as usize)
    }

    pub(super) fn describe_per_key(&self) -> Option<String> {
        let (per_key, key) = (self.per_key.as_ref()?, self.key()?);
        let pace = per_key.rate.map(|rate| format!(", one every {:?}", rate.interval));
        Some(format!(
            "by {key}, {} at once{}, parked beyond {}",
            self.key_concurrency(),
            pace.unwrap_or_default(),
            per_key.max_waiting
        ))
    }
}

pub(super) fn mistake(name: &str, pipeline: &Pipeline) -> Option<Mistake> {
    let per_key = pipeline.per_key.as_ref()?;
    let at = |inner: &[&str], problem: &str, help: &str| {
        Some(Mistake::new(&[&["pipelines", name, "per_key"], inner].concat(), problem, help))
    };
    let concurrency = pipeline.key_concurrency();
    match (&pipeline.order, &per_key.key) {
        _ if pipeline.mode != Mode::Durable => at(
            &[],
            &format!(
                "all messages of a key must reach one owner, and mode = \"{}\" cannot ensure that",
                pipeline.mode
            ),
            "remove `mode`, or `per_key`",
        ),
        _ if pipeline.ack != Ack::Explicit => at(
            &[],
            "keys finish at their own pace, so each message needs its own ack",
            "remove `ack`, or `per_key`",
        ),
        (Some(Order::Strict), _) => at(
            &[],
            "with order = \"strict\" every message waits for the one before it",
            "order by a key, such as { key = \"subject:2\" }, or remove `per_key`",
        ),
        (None, None) => at(
            &[],
            "the pipeline has no order key, so `per_key` needs a `key`",
            "add one, as in per_key = { key = \"subject:2\" }",
        ),
        (Some(Order::By(ordered)), Some(key)) if ordered != key => at(
            &["key"],
            &format!("a pipeline has one key, and its order key is `{ordered}`"),
            "remove this `key`, or make the two the same",
        ),
        (Some(_), _) if concurrency > 1 => at(
            &["concurrency"],
            "with an order, a key's messages run one at a time",
            "remove this `concurrency`, or `order`",
        ),
        _ if concurrency > pipeline.concurrency * pipeline.batch_size() => at(
            &["concurrency"],
            "this is more messages than the whole pipeline runs at once",
            "lower it, or raise the pipeline's `concurrency`",
        ),
        _ => None,
    }
}

//! Looks at the broker from outside, with none of the product's code.

use std::time::Duration;

use async_nats::jetstream::{self, consumer::pull};
use async_nats::{ConnectOptions, HeaderMap, Message, Request, Subscriber};
use futures_util::{StreamExt as _, TryStreamExt as _};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{PATIENCE, RUNTIME, wait_for, wait_until};

#[derive(Clone)]
pub struct Client(pub async_nats::Client);

impl Client {
    pub fn connect(urls: &str) -> Self {
        Self::connect_with(urls, ConnectOptions::new())
    }

    pub fn connect_with(urls: &str, options: ConnectOptions) -> Self {
        let options = options.reconnect_delay_callback(|_| Duration::from_millis(50));
        Self(RUNTIME.block_on(options.connect(urls.split(',').collect::<Vec<_>>())).unwrap())
    }

    pub fn try_api(&self, call: &str, body: Value) -> Option<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = Request::new().payload(body.into()).timeout(Some(Duration::from_secs(2)));
        let answer =
            RUNTIME.block_on(self.0.send_request(format!("$JS.API.{call}"), request)).ok()?;
        serde_json::from_slice(&answer.payload)
            .ok()
            .filter(|answer: &Value| answer["error"].is_null())
    }

    /// Tries until it works, since a stream may be new or between leaders.
    #[track_caller]
    pub fn api(&self, call: &str, body: Value) -> Value {
        wait_for(call, || self.try_api(call, body.clone()))
    }

    pub fn create_stream(&self, config: Value) {
        self.api(&format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config);
    }

    pub fn edit_stream(&self, name: &str, key: &str, value: Value) {
        let mut config = self.stream(name)["config"].take();
        config[key] = value;
        self.api(&format!("STREAM.UPDATE.{name}"), config);
    }

    /// Creates or updates it.
    pub fn put_consumer(&self, stream: &str, config: Value) {
        let call = format!("CONSUMER.CREATE.{stream}.{}", config["durable_name"].as_str().unwrap());
        self.api(&call, json!({ "stream_name": stream, "config": config }));
    }

    #[track_caller]
    pub fn stream(&self, name: &str) -> Value {
        self.api(&format!("STREAM.INFO.{name}"), Value::Null)
    }

    #[track_caller]
    pub fn consumer(&self, stream: &str, name: &str) -> Value {
        self.api(&format!("CONSUMER.INFO.{stream}.{name}"), Value::Null)
    }

    #[track_caller]
    pub fn count(&self, stream: &str) -> usize {
        self.stream(stream)["state"]["messages"].as_u64().unwrap() as usize
    }

    #[track_caller]
    pub fn wait_for_count(&self, stream: &str, count: usize) {
        wait_until(&format!("{count} messages in {stream}"), || self.count(stream) >= count);
    }

    /// Waits until the consumer has nothing left, and returns how many deliveries it made.
    #[track_caller]
    pub fn wait_until_settled(&self, stream: &str, consumer: &str) -> u64 {
        // A consumer hears of a message a little after its stream has confirmed it. One that is behind
        // its stream may only have a filter, so it is believed once it has said the same for a while.
        let (last, mut agreeing) = (self.stream(stream)["state"]["last_seq"].as_u64(), 0);
        wait_for(&format!("consumer {consumer} to settle everything"), || {
            let reached = self.consumer(stream, consumer)["delivered"]["stream_seq"].as_u64();
            let deliveries = self.deliveries_if_settled(stream, consumer);
            agreeing = if deliveries.is_some() { agreeing + 1 } else { 0 };
            deliveries.filter(|_| reached >= last || agreeing > 20)
        })
    }

    #[track_caller]
    pub fn deliveries_if_settled(&self, stream: &str, consumer: &str) -> Option<u64> {
        let info = self.consumer(stream, consumer);
        info["delivered"]["consumer_seq"]
            .as_u64()
            .filter(|_| info["num_pending"] == 0 && info["num_ack_pending"] == 0)
    }

    pub fn publish(&self, subject: &str, payload: impl Into<Vec<u8>>) {
        self.publish_all([(subject.to_owned(), payload.into())]);
    }

    /// Publishes `count` messages that run `script`, each with its number after a `#`.
    pub fn publish_numbered(&self, subject: &str, script: &str, count: usize) {
        self.publish_all(
            (0..count).map(|number| (subject.to_owned(), format!("{script} #{number}").into())),
        );
    }

    /// Stores each message exactly once, through any outage, and returns their sequences.
    pub fn publish_all(&self, messages: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u64> {
        let bare = |(subject, payload)| (subject, HeaderMap::new(), payload);
        self.publish_all_with_headers(messages.into_iter().map(bare))
    }

    pub fn publish_all_with_headers(
        &self,
        messages: impl IntoIterator<Item = (String, HeaderMap, Vec<u8>)>,
    ) -> Vec<u64> {
        RUNTIME.block_on(super::publish::store_all(&self.0, messages))
    }

    /// Shows every message of a stream, in order.
    pub fn read_each(&self, stream: &str, mut visit: impl FnMut(u64, Message)) {
        self.read_each_delivery(stream, |it| visit(it.info().unwrap().stream_sequence, it.message));
    }

    pub fn read_each_delivery(&self, stream: &str, mut visit: impl FnMut(jetstream::Message)) {
        let count = self.count(stream);
        // A reader lands on any replica, and on 2.10 a restarted one may never catch up.
        let consumer = wait_for(&format!("a replica that has all of {stream}"), || {
            let consumer = RUNTIME.block_on(async {
                jetstream::new(self.0.clone())
                    .create_consumer_on_stream(pull::OrderedConfig::default(), stream)
                    .await
            });
            consumer.ok().filter(|consumer| consumer.cached_info().num_pending >= count as u64)
        });
        RUNTIME.block_on(async {
            let mut messages = consumer.messages().await.unwrap().take(count);
            while let Some(message) =
                tokio::time::timeout(PATIENCE, messages.try_next()).await.unwrap().unwrap()
            {
                visit(message);
            }
        });
    }

    pub fn read(&self, stream: &str) -> Vec<Message> {
        let mut messages = Vec::new();
        self.read_each(stream, |_, message| messages.push(message));
        messages
    }

    /// Waits for that many of the guest's echoes in OUT, and returns all that there are.
    #[track_caller]
    pub fn echoes(&self, count: usize) -> Vec<Value> {
        self.wait_for_count("OUT", count);
        self.read("OUT")
            .iter()
            .map(|message| serde_json::from_slice(&message.payload).unwrap())
            .collect()
    }

    pub fn subscribe(&self, subject: &str) -> Subscription {
        let subscriber = RUNTIME.block_on(self.0.subscribe(subject.to_owned())).unwrap();
        // The answer shows that the server has the subscription.
        self.api("INFO", Value::Null);
        Subscription(Some(subscriber))
    }

    /// Answers every request on `subject`, for as long as the result is kept.
    pub fn answer_all(&self, subject: &str, body: Value) -> AbortOnDropHandle<()> {
        let (nats, mut requests) = (self.0.clone(), self.subscribe(subject).0.take().unwrap());
        AbortOnDropHandle::new(RUNTIME.spawn(async move {
            while let Some(request) = requests.next().await {
                nats.publish(request.reply.unwrap(), body.to_string().into()).await.unwrap();
            }
        }))
    }

    pub fn reply(&self, to: &Message, body: Value) {
        RUNTIME
            .block_on(self.0.publish(to.reply.clone().unwrap(), body.to_string().into()))
            .unwrap();
    }
}

pub struct Subscription(Option<Subscriber>);

impl Subscription {
    pub fn next(&mut self) -> Message {
        let subscriber = self.0.as_mut().unwrap();
        RUNTIME
            .block_on(async { tokio::time::timeout(PATIENCE, subscriber.next()).await })
            .unwrap()
            .unwrap()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let _inside = RUNTIME.enter();
        self.0 = None;
    }
}

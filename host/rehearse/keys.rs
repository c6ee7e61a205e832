//! State and timers in memory, carried from one call to the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;

use super::position;
use crate::broker::Records;
use crate::config::Pipeline;
use crate::flow::key;
use crate::model::{
    Blocker, Changes, Header, Id, IdBuilder, KeyState, Message, Namespace, Route, Timer, TimerName,
    Write,
};
use crate::stored::record::{Name, Record};
use crate::stored::timer::Scheduled;

pub struct Keys<'a> {
    pipeline: &'a Pipeline,
    timer_stream: String,
    records: HashMap<Arc<str>, Record>,
    /// By due time, and then in the order in which they were set.
    waiting: BTreeMap<(Timestamp, u64), Scheduled>,
    timers_set: u64,
    /// The bytes that it has taken in, also those that have gone since.
    pub intake: usize,
}

impl<'a> Keys<'a> {
    pub fn new(namespace: &Namespace, name: &str, pipeline: &'a Pipeline) -> Self {
        let (records, waiting, timers_set, intake) = Default::default();
        let timer_stream = namespace.timer_stream(name);
        Self { pipeline, timer_stream, records, waiting, timers_set, intake }
    }

    pub fn clear(&mut self) {
        (self.records, self.waiting, self.intake) = Default::default();
    }

    /// `None` if it has none, or the pipeline keeps no records.
    pub fn key_of(&self, message: &Message) -> Option<String> {
        let order = self.pipeline.order_key().filter(|_| self.pipeline.has_records())?;
        key::of_record(order, message).ok().map(Into::into)
    }

    /// Reads the stored record of the message's key, unless it knows that key.
    pub async fn load(
        &mut self,
        message: &Message,
        stored: &Records,
        now: Timestamp,
    ) -> Result<(), Blocker> {
        let key = self.key_of(message).filter(|key| !self.knows(key));
        let Some((key, order)) = key.zip(self.pipeline.order_key()) else { return Ok(()) };
        if let Some(found) = stored.read(Name::Key(key::hash_text(order, &key))).await? {
            self.put(&key, self.unexpired(&found.record, Timestamp::now()), now);
            self.record(&key).timers = found.record.timers;
        }
        Ok(())
    }

    pub fn knows(&self, key: &str) -> bool {
        self.records.contains_key(key)
    }

    pub fn value(&self, key: &str, now: Timestamp) -> Option<Bytes> {
        self.unexpired(self.records.get(key)?, now)
    }

    fn unexpired(&self, record: &Record, now: Timestamp) -> Option<Bytes> {
        record.value_at(now, self.pipeline.state.and_then(|state| Some(state.ttl?.0))).cloned()
    }

    pub fn put(&mut self, key: &str, value: Option<Bytes>, now: Timestamp) {
        self.intake += value.as_ref().map_or(0, Bytes::len);
        self.record(key).set_value(value, now);
    }

    fn record(&mut self, key: &str) -> &mut Record {
        self.records.entry(key.into()).or_insert_with_key(|key| {
            self.intake += 2 * size_of::<Record>() + key.len();
            Record { key: key.clone(), ..Record::default() }
        })
    }

    fn listed(&mut self, key: &str) -> &mut BTreeMap<TimerName, Id> {
        Arc::make_mut(&mut self.record(key).timers)
    }

    /// The message as a host would hand it to the handler, or with the flaw that it would find.
    pub fn prepare(&mut self, message: Message, now: Timestamp) -> Message {
        let order = self.pipeline.order_key().filter(|_| self.pipeline.has_records());
        let Some(order) = order.filter(|_| message.flaw.is_none()) else { return message };
        let key: Arc<str> = match key::of_record(order, &message).map(Into::into) {
            Ok(key) => key,
            Err(failure) if self.pipeline.state.is_some() => return message.with_flaw(*failure),
            Err(_) => return message,
        };
        let (value, timers) = (self.value(&key, now), self.record(&key).timers.clone());
        Message { state: Some(Box::new(KeyState { key, value, timers })), ..message }
    }

    /// `key` is that of the prepared message.
    pub fn apply(&mut self, key: Option<&str>, changes: &Changes, now: Timestamp) {
        if let Some(key) = key {
            if let Some(value) = &changes.value {
                self.put(key, value.clone(), now);
            }
            for name in &changes.cancelled {
                self.listed(key).remove(&TimerName::Named(name.clone()));
            }
        }
        for timer in &changes.timers {
            self.schedule(key, timer.clone());
        }
    }

    pub fn schedule(&mut self, key: Option<&str>, timer: Timer) {
        let key = key.zip(timer.listed_as()).map(|(key, name)| {
            self.listed(key).insert(name, timer.id);
            key.to_owned()
        });
        self.timers_set += 1;
        self.intake += 2 * timer.weight();
        self.waiting.insert((timer.due, self.timers_set), Scheduled { timer, key });
    }

    /// A timer that no call has set.
    pub fn make_up(
        &self,
        name: Option<String>,
        due: Timestamp,
        subject: String,
        headers: Vec<Header>,
        payload: Bytes,
    ) -> Timer {
        let id = IdBuilder::default().bytes(&self.timer_stream).number(self.timers_set).finish();
        Timer { id, due, name, output: Write::new(subject, headers, payload, Route::Stored) }
    }

    /// Takes out the first timer that is due by then, and was neither cancelled nor replaced.
    pub fn fire(&mut self, until: Timestamp) -> Option<Scheduled> {
        loop {
            let next = self.waiting.first_entry().filter(|next| next.key().0 <= until)?.remove();
            let Some((key, name)) = next.key.as_deref().zip(next.timer.listed_as()) else {
                return Some(next);
            };
            let listed = self.listed(key);
            if listed.get(&name) == Some(&next.timer.id) {
                listed.remove(&name);
                return Some(next);
            }
        }
    }

    /// The message of a reminder that fires at this time.
    pub fn remind(&self, reminder: &Scheduled, attempt: u32, now: Timestamp) -> Message {
        let position = Some(position(&self.timer_stream, self.timers_set, now));
        Message { position, attempt, ..reminder.message() }
    }
}
